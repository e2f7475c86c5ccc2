"""The errors that the plot tool reports in one line."""


class InputError(Exception):
    """Runs or flags that no report can be made from. The message gives the cause and the remedy."""


class ReadError(InputError):
    """A file that cannot be read with certainty."""
