"""What the tools ask of the machine: its cores, the installed scripts, and a file that is written whole."""

import math
import os
from contextlib import suppress
from pathlib import Path

SCRIPTS = "ppo", "ppg", "a2c_gae", "ppo_multigpu"


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may have a quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever this is killed, and whenever the disk fills, `path` holds the old content or the new."""
    unfinished = path.with_name(path.name + ".partial")
    unfinished.unlink(missing_ok=True)  # in someone else's folder, it could be a link
    try:
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
