"""The package's errors. A script shows them as it shows its own: as one message, with no traceback."""


class UsageError(Exception):
    """A mistake in the request. The message names the cause and the remedy."""


class EnvError(Exception):
    """The environment broke its contract."""
