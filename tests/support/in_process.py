"""Calls the `main` of a tool or a script as its command would, without the cost of starting Python."""

import io
import os
import signal
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from harness import Folder, words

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


def run(script, *flags, code=None):
    """A script's command line. Returns all that it printed."""
    return "".join(call(script.module.main, *flags, code=code))


def train(script, *flags, folder=None):
    """A small run, which has its `output` too."""
    return again(script, Folder(folder or tempfile.mkdtemp(dir=".")), script.small(), *flags)


def again(script, folder, *flags):
    """Continues or evaluates a run, with no other flags than these."""
    folder.output = run(script, *flags, "--run-dir", folder.path)
    return folder


def refusal(script, *flags):
    """The message, after checking that the exit code is 2 and that no file has changed."""
    before = Folder(".").contents(), os.listdir()
    output = run(script, *flags, code=2)
    assert (Folder(".").contents(), os.listdir()) == before
    return output
