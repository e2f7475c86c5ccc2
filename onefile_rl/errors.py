"""The errors of the package. A script that finds the package raises these too, and shows each as one message."""

import sys

from tqdm import tqdm


class UsageError(Exception):
    """A mistake in the request. The message names the cause and the remedy."""


class EnvError(Exception):
    """The environment broke its contract."""


def warn(message: str) -> None:
    """Above the progress bar."""
    tqdm.write(f"Warning: {message}", sys.stderr)
