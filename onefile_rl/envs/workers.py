"""Worker processes that each hold some of the environments or games, and call their methods at the same time."""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from onefile_rl.envs.channel import Channel, make_channel
from onefile_rl.errors import EnvError, warn
from onefile_rl.protocols import Args
from onefile_rl.system import count_cores

START_METHOD = "fork" if sys.platform == "linux" else None
PR_SET_PDEATHSIG = 1
STOP = "stop"

MakeEnv = Callable[[int], Any]  # from its index
Job = tuple[str, dict[int, tuple]] | None  # a method, and its arguments by index; None calls every `step`


class WorkerPool:
    """An environment for each seed, spread over --num-workers processes, of which this is the first.

    With --vectorization async, each has a process to itself and this one holds none.
    """

    def __init__(self, args: Args, seeds: list[int], make_env: MakeEnv) -> None:
        if args.vectorization == "async":
            own, *others = [], *([index] for index in range(len(seeds)))
        else:
            shares = np.array_split(range(len(seeds)), min(args.num_workers, len(seeds)))
            own, *others = (share.tolist() for share in shares)
        self.spare_cores = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - len(others)
        self.may_warn = bool(own and others)
        self.workers: list[Worker] = []
        with ExitStack() as cleanup:
            cleanup.callback(self.stop_workers)
            for indices in others:  # first, so that none inherits an open environment
                self.workers.append(Worker(make_env, indices, seeds[indices[0]], spins=self.spare_cores > 0))
            self.envs = open_envs(make_env, own, cleanup)
            for worker in self.workers:
                worker.finish()
            self.cleanup = cleanup.pop_all()
        atexit.register(self.close)  # or Python would wait for the workers for ever

    def call(self, method: str, arguments: dict[int, tuple]) -> dict[int, Any]:
        """Call a method of the environments whose indices are given. Returns its results, apart from None."""

        def only(indices: Any) -> dict[int, tuple]:
            return {index: arguments[index] for index in indices if index in arguments}

        called = [worker for worker in self.workers if only(worker.indices)]
        for worker in called:
            worker.start((method, only(worker.indices)))
        return self.finish((method, only(self.envs)), called)

    def step(self) -> dict[int, Any]:
        """Call every `step`. That sends no data, and gets none back if all return None."""
        for worker in self.workers:
            worker.start(None)
        return self.finish(None, self.workers)

    def finish(self, own_job: Job, called: list["Worker"]) -> dict[int, Any]:
        if self.may_warn and torch.get_num_threads() > max(1, self.spare_cores):  # a run sets that after it opens this
            warn_of_idle_threads()
        results = do(own_job, self.envs)
        for worker in called:
            results |= worker.finish()
        return results

    def stop_workers(self) -> None:
        for worker in self.workers:  # all close their environments at once
            with suppress(OSError):
                worker.channel.send(STOP)
        for worker in self.workers:
            worker.join()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.cleanup.close()


@cache
def warn_of_idle_threads() -> None:
    """After acting, OpenMP's threads wait awake on the workers' cores. How long is fixed once torch is imported."""
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if sys.platform == "linux" and not is_chosen and not torch.cuda.is_initialized():
        warn("torch's idle threads slow the workers down: start the command with GOMP_SPINCOUNT=10000")


def open_envs(make_env: MakeEnv, indices: list[int], cleanup: ExitStack) -> dict[int, Any]:
    envs = {}
    for index in indices:
        envs[index] = make_env(index)
        cleanup.callback(close_env, envs[index])
    return envs


def close_env(env: Any) -> None:
    try:
        env.close()
    except (Exception, SystemExit) as error:  # that must not cost a run its evaluation
        warn(f"the environment's close() failed, and is ignored: {error!r}")


def do(job: Job, envs: dict[int, Any]) -> dict[int, Any]:
    if job is None:
        results = {index: env.step() for index, env in envs.items()}
    else:
        method, arguments = job
        results = {index: getattr(envs[index], method)(*values) for index, values in arguments.items()}
    return {index: result for index, result in results.items() if result is not None}


class Worker:
    """Another process, as this one sees it."""

    def __init__(self, make_env: MakeEnv, indices: list[int], seed: int, spins: bool) -> None:
        self.indices = indices
        context: Any = multiprocessing.get_context(START_METHOD)
        self.channel, far_end = make_channel(context, spins)
        self.process = context.Process(target=serve, args=(make_env, indices, seed, far_end))
        self.process.start()
        far_end.pipe.close()
        self.is_busy = True  # with making its environments

    def start(self, job: Job) -> None:
        if self.is_busy:  # an error elsewhere was caught, so this reply was never read
            with suppress(Exception):
                self.finish()
        with suppress(OSError):  # `finish` says why it has gone
            self.channel.send(job)
        self.is_busy = True

    def finish(self) -> dict[int, Any]:
        try:
            reply = self.channel.receive(self.process.is_alive)
        except (EOFError, OSError):
            self.process.join(5)
            code = self.process.exitcode or 0
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise EnvError(f"an environment's worker process {cause}") from None
        self.is_busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply or {}

    def join(self) -> None:
        self.process.join(2 if self.is_busy else None)  # a busy one may be hanging
        self.process.kill()
        self.process.join()
        self.channel.pipe.close()


def serve(make_env: MakeEnv, indices: list[int], seed: int, channel: Channel) -> None:
    """A worker's whole life."""
    parent: Any = multiprocessing.parent_process()
    follow_parent(parent.pid)
    torch.set_num_threads(1)  # the parent's thread pool would deadlock here
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        try:
            envs = open_envs(make_env, indices, cleanup)
        except Exception as error:
            return channel.send(sendable(error))
        channel.send(None)
        while (job := channel.receive(parent.is_alive)) != STOP:
            try:
                channel.send(do(job, envs) or None)
            except Exception as error:
                channel.send(sendable(error))


def sendable(error: Exception) -> Exception:
    """A copy that survives pickling, with its traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    return copy


def follow_parent(parent: int) -> None:
    """Outlive the signals that the parent answers by saving, and never the parent itself."""
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
            signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # even if an environment hangs
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
