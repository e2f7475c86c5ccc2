"""Tells a run that the disk failed from one that failed by itself."""

import errno
import os
import tempfile
from pathlib import Path

from onefile_rl.launch.jobs import last_lines

FULL = errno.ENOSPC, errno.EDQUOT
REMEDY = "free some space, and run the same command to continue"


def check_disk(log: Path) -> None:
    """Raises OSError if the failed run with this log met a full disk."""
    output = "\n".join(last_lines(log, 20))
    for number in FULL:
        if os.strerror(number) in output:
            raise OSError(number, f"{os.strerror(number)}, as {log} says")
    with tempfile.TemporaryFile(dir=log.parent) as probe:  # the run may have had no room to say so
        probe.write(os.urandom(2**20))  # zeros would take no room on a disk that compresses
        probe.flush()
        os.fsync(probe.fileno())


def explain(error: OSError, out: Path) -> str:
    if error.errno in FULL:
        return f"the disk is full ({error}): {REMEDY}"
    return f"cannot use --out {out} ({error}): make it writable, or use another"
