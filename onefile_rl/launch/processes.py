"""Starts and stops the processes of runs on this machine."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock

from onefile_rl.launch.jobs import run_environment, shell_command


def catch_signals() -> list[int]:
    """A list that will gain the number of each signal to stop."""
    signals: list[int] = []
    for name in "SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP":
        if not hasattr(signal, name):
            continue
        if name == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as it is under nohup
            continue
        signal.signal(getattr(signal, name), lambda number, frame: signals.append(number))
    return signals


def start_run(command: list[str], log: Path, gpu: str | None, at_once: int) -> subprocess.Popen:
    environment = run_environment(command[1])
    environment["LOCAL_WORLD_SIZE"] = str(at_once)  # scripts divide the cores by this
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    with log.open("a") as file:
        print(f"$ {shell_command(command)}", file=file, flush=True)
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,  # so a run gets each signal once: from us, and not from the terminal too
            preexec_fn=stop_with_parent if sys.platform == "linux" else None,
        )


def stop_with_parent() -> None:
    """A launcher that is killed cannot tell its runs to save and stop, so the kernel does."""
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def stop_runs(processes: list[subprocess.Popen], signals: list[int]) -> None:
    """Give them time to save, unless a second signal comes."""
    deadline = time.monotonic() + 30
    for process in processes:
        process.terminate()
    while any(x.poll() is None for x in processes) and len(signals) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in processes:
        process.kill()
        process.wait()


class Orphans:
    """Runs that outlived their launcher. A second process in the same folder would be refused, and look failed."""

    def __init__(self) -> None:
        self.announced: set[Path] = set()

    def hold(self, folder: Path) -> bool:
        if not is_locked(folder / ".lock"):
            return False
        if folder not in self.announced:
            self.announced.add(folder)
            print(f"Waiting for the process that is still using {folder}", flush=True)
        return True


def is_locked(path: Path) -> bool:
    if not os.path.exists(path):
        return False
    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except (OSError, NotImplementedError):  # the file system may have no flock
        return False
