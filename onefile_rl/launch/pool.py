"""Runs jobs on this machine, several at a time."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Self

import filelock

from onefile_rl.launch.jobs import Job, import_variables, shell_line

SECONDS_TO_SAVE = 60


class Stopped(Exception):
    """A signal has come. The argument is its number."""


class Pool(ExitStack):
    """A context with a slot for each job that may run at once. On leaving it, the jobs save and stop."""

    def __init__(self, size: int, gpus: list[str]) -> None:
        super().__init__()
        self.slots: list[Job | None] = [None] * size
        self.gpus = gpus
        self.processes: dict[Job, subprocess.Popen] = {}
        self.blocked: set[Job] = set()
        self.signals: list[int] = []

    def __enter__(self) -> Self:
        for number in signal.Signals:
            is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") and not is_under_nohup:
                previous = signal.signal(number, lambda number, frame: self.signals.append(number))
                self.callback(signal.signal, number, previous)
        self.callback(self.stop, self.processes)
        return self

    def run(self, jobs: list[Job]) -> Iterator[Job]:
        """Yields each job as it ends."""
        remaining = list(jobs)
        while remaining:
            self.fill(remaining)
            for job in self.poll():
                remaining.remove(job)
                yield job

    def fill(self, jobs: Iterable[Job]) -> None:
        """Starts the first of these jobs that are not running, until the slots are full."""
        for job in jobs:
            if self.signals or all(self.slots):
                return
            if job not in self.processes and not self.is_blocked(job):
                self.start(job)

    def is_blocked(self, job: Job) -> bool:
        """Whether a run that outlived its launcher holds the folder. A second would be refused, and look failed."""
        lock = job.folder / ".lock"
        try:
            if lock.exists():
                with filelock.FileLock(lock, timeout=0):
                    pass
        except filelock.Timeout:
            if job not in self.blocked:
                self.blocked.add(job)
                print(f"Waiting for the process that is still using {job.folder}", flush=True)
            return True
        return False

    def start(self, job: Job) -> None:
        slot = self.slots.index(None)
        self.slots[slot] = job
        variables = os.environ | import_variables(job.script)
        variables["LOCAL_WORLD_SIZE"] = str(len(self.slots))  # scripts divide the cores by this
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)]
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("a") as log:
            print(f"$ {shell_line(job.command)}", file=log, flush=True)
            self.processes[job] = subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,  # so a job gets each signal once: from us, and not from the terminal too
                preexec_fn=stop_with_parent if sys.platform == "linux" else None,
            )

    def poll(self) -> list[Job]:
        """Lets a moment pass, and returns the jobs that have ended."""
        time.sleep(0.02)
        ended = [job for job, process in self.processes.items() if process.poll() is not None]
        if self.signals:
            raise Stopped(self.signals[0])
        for job in ended:
            job.exit_code = self.release(job)
            if job.exit_code:
                check_disk(job)
        return ended

    def stop(self, jobs: Iterable[Job]) -> None:
        """Gives them time to save, unless a second signal comes."""
        running = {job: self.processes[job] for job in jobs if job in self.processes}
        for process in running.values():
            process.terminate()
        deadline = time.monotonic() + SECONDS_TO_SAVE
        for job, process in running.items():
            while process.poll() is None and len(self.signals) < 2 and time.monotonic() < deadline:
                time.sleep(0.02)
            process.kill()
            self.release(job)

    def release(self, job: Job) -> int:
        """Frees its slot, and returns its exit code."""
        self.slots[self.slots.index(job)] = None
        return self.processes.pop(job).wait()


def stop_with_parent() -> None:
    """A launcher that is killed cannot tell its jobs to save and stop, so the kernel does."""
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def check_disk(job: Job) -> None:
    """Raises OSError if there is no room for another checkpoint. A job that failed for that is not at fault."""
    size = 2**20
    with suppress(FileNotFoundError):
        size += 3 * (job.folder / "checkpoint.pt").stat().st_size  # the first has none of Adam's two moments
    with tempfile.TemporaryFile(dir=job.log.parent) as file:
        file.write(os.urandom(size))  # zeros would take no room on a disk that compresses
        file.flush()
        os.fsync(file.fileno())
