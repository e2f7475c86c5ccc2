"""Calls a tool's `main` as its command would, without the cost of starting Python."""

import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from harness import words

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1


def call(main, *flags, code=0):
    """Checks the exit code, and returns what the tool wrote to stdout and to stderr."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    stdout, stderr = io.StringIO(), io.StringIO()
    try:
        with mock.patch.object(sys, "argv", ["tool", *words(flags)]), redirect_stdout(stdout), redirect_stderr(stderr):
            result = main()
    except SystemExit as error:  # as argparse raises
        result = error.code
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert result == code, stdout.getvalue() + stderr.getvalue()
    return stdout.getvalue(), stderr.getvalue()
