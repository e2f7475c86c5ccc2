"""Processes that each hold some of the environments or games, and do jobs on them at the same time."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from onefile_rl.envs.line import Line, make_line
from onefile_rl.envs.parcels import Failure, Task
from onefile_rl.launch.jobs import count_cores
from onefile_rl.script import Args, Script

START_METHOD = "fork" if sys.platform == "linux" else None
PR_SET_PDEATHSIG = 1
STOP = "stop"

MakeMember = Callable[[Script, Args, int], Any]  # from its index; a member has `close`
Job = tuple[Callable, dict[int, tuple]] | None  # a method, and its arguments for each member; None steps them all


class Crew:
    """One member for each seed, spread over --num-workers processes, of which this is the first.

    With --vectorization async, each member has a process to itself and this one holds none.
    """

    def __init__(self, script: Script, args: Args, make: MakeMember, seeds: list[int], cleanup: ExitStack) -> None:
        if args.vectorization == "async":
            own, *others = [], *([index] for index in range(len(seeds)))
        else:
            size = min(getattr(args, "num_workers", 1), len(seeds))
            own, *others = (indices.tolist() for indices in np.array_split(range(len(seeds)), size))
            warn_of_idle_threads(script, args, len(others))
        has_spare_cores = (1 + len(others)) * script.ranks.local_size <= count_cores()
        self.workers: list[Worker] = []
        cleanup.callback(self.close)
        for indices in others:  # first, so that none inherits an open environment
            self.workers.append(Worker(script, args, make, indices, seeds[indices[0]], has_spare_cores))
        self.own = Share(script, args, make, own, cleanup)
        for worker in self.workers:
            script.call_env(worker.finish)

    def each(self, method: Callable, arguments: dict[int, tuple]) -> dict[int, Any]:
        """Call a method of those members whose indices are given. Returns its results, apart from None."""

        def only(indices: list[int]) -> dict[int, tuple]:
            return {index: arguments[index] for index in indices if index in arguments}

        called = [worker for worker in self.workers if only(worker.indices)]
        for worker in called:
            worker.start((method, only(worker.indices)))
        return self.finish((method, only(self.own.indices)), called)

    def step(self) -> dict[int, Any]:
        """Call every member's `step`. That sends no message, and gets none back if all return None."""
        for worker in self.workers:
            worker.start(None)
        return self.finish(None, self.workers)

    def finish(self, own_job: Job, called: list["Worker"]) -> dict[int, Any]:
        results = self.own.do(own_job)
        for worker in called:
            results |= worker.finish()
        return results

    def close(self) -> None:
        for worker in self.workers:
            with suppress(OSError):
                worker.line.send(STOP)
        for worker in self.workers:
            worker.join()


def warn_of_idle_threads(script: Script, args: Args, other_processes: int) -> None:
    """After acting, OpenMP's threads wait awake on the cores that the workers need.

    Fewer threads would change the run's rounding, and how long they wait is fixed once torch is imported.
    """
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if is_chosen or sys.platform != "linux" or (args.cuda and torch.cuda.is_available()):
        return
    threads = torch.get_num_threads()
    if threads > 1 and other_processes and (threads + other_processes) * script.ranks.local_size > count_cores():
        script.warn_once("torch's idle threads slow the workers down: start the command with GOMP_SPINCOUNT=10000")


class Share:
    """The members that one process holds."""

    def __init__(self, script: Script, args: Args, make: MakeMember, indices: list[int], cleanup: ExitStack) -> None:
        self.indices = indices
        self.members = {}
        for index in indices:
            self.members[index] = script.call_env(make, script, args, index)
            cleanup.callback(script.close_env, self.members[index])

    def do(self, job: Job) -> dict[int, Any]:
        if job is None:
            results = {index: member.step() for index, member in self.members.items()}
        else:
            method, arguments = job
            results = {index: method(self.members[index], *values) for index, values in arguments.items()}
        return {index: result for index, result in results.items() if result is not None}


class Worker:
    """Another process, as this one sees it."""

    def __init__(self, script: Script, args: Args, make: MakeMember, indices: list[int], seed: int, spin: bool) -> None:
        self.script = script
        self.indices = indices
        context: Any = multiprocessing.get_context(START_METHOD)
        self.line, far_end = make_line(context, spin)
        arguments = Task(script, args), make, indices, seed, far_end
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        self.process.start()
        far_end.close()
        self.is_busy = True  # with making its members

    def start(self, job: Job) -> None:
        if self.is_busy:  # another member's error was caught, so this reply was never read
            with suppress(Exception):
                self.finish()
        with suppress(OSError):  # `finish` says why it has gone
            self.line.send(job)
        self.is_busy = True

    def finish(self) -> dict[int, Any]:
        try:
            reply = self.line.receive(self.process.is_alive)
        except (EOFError, OSError):
            raise self.script.EnvError(f"an environment's worker process has ended: it {self.cause_of_end()}") from None
        self.is_busy = False
        if isinstance(reply, Failure):
            raise reply.as_error(self.script)
        return reply or {}

    def cause_of_end(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"

    def join(self) -> None:
        self.script.call_env(self.process.join, 2 if self.is_busy else None)  # a busy one may be hanging
        self.process.kill()
        self.process.join()
        self.line.close()


def serve(task: Task, make: MakeMember, indices: list[int], seed: int, line: Line) -> None:
    """A worker's whole life."""
    script = task.script
    parent: Any = multiprocessing.parent_process()
    follow_parent(parent.pid)
    torch.set_num_threads(1)  # the parent's thread pool would deadlock here
    script.seed_generators(task.args, f"worker {seed}")
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        try:
            share = Share(script, task.args, make, indices, cleanup)
        except Exception as error:
            return line.send(Failure.of(error, script))
        line.send(None)
        while (job := line.receive(parent.is_alive)) != STOP:
            try:
                line.send(script.call_env(share.do, job) or None)
            except Exception as error:
                line.send(Failure.of(error, script))


def follow_parent(parent: int) -> None:
    """Outlive the signals that the parent answers by saving, and never the parent itself."""
    signal.set_wakeup_fd(-1)
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
            signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # even if an environment hangs
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
