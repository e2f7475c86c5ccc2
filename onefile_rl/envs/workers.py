"""Worker processes that each hold some of the environments or games, and call their methods at the same time.

They start clean, as a fork would share this process's open files and inherit its dead threads and graphics contexts.
"""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

from onefile_rl.envs.channel import Channel, make_channel
from onefile_rl.envs.pickling import PickledMaker
from onefile_rl.errors import EnvError, UsageError, warn
from onefile_rl.protocols import Args
from onefile_rl.system import count_cores

MAX_PROCESSES = 1024
SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
PR_SET_PDEATHSIG = 1
STOP = "stop"

Maker = Callable[[], Any]
Holder = Callable[[Maker, int], Any]  # from the maker and an index, an object that holds one environment as its `env`
Job = tuple[str | Callable, dict[int, tuple]] | None  # a method, and its arguments by index; None calls every `step`


class WorkerPool:
    """An environment for each seed, spread over --num-workers processes, of which this is the first.

    With --vectorization async, each has a process to itself and this one holds none.
    """

    def __init__(self, args: Args, seeds: list[int], maker: Maker, holder: Holder) -> None:
        if args.vectorization == "async":
            own, *others = [], *([index] for index in range(len(seeds)))
        else:
            shares = np.array_split(range(len(seeds)), min(args.num_workers, len(seeds)))
            own, *others = (share.tolist() for share in shares)
        if len(others) > MAX_PROCESSES:
            raise UsageError(f"--vectorization async takes at most {MAX_PROCESSES:,} environments: use --num-workers")
        has_core_each = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > len(others)
        self.size = len(seeds)
        self.workers: list[Worker] = []
        with ExitStack() as cleanup:
            cleanup.callback(self.stop_workers)
            if others:
                pickled = PickledMaker(maker, args)
                for indices in others:
                    self.workers.append(Worker(holder, indices, seeds[indices[0]], spins=has_core_each))
            self.envs = open_envs(maker, holder, own, cleanup)
            for worker in self.workers:
                worker.start(pickled)
            for worker in self.workers:
                worker.finish()
            self.cleanup = cleanup.pop_all()
        atexit.register(self.close)  # or Python would wait for the workers for ever

    def call(self, method: str | Callable, arguments: dict[int, tuple]) -> dict[int, Any]:
        """Call a method of the holders whose indices are given, or a function of their environments.

        Returns the results, apart from None.
        """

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


def open_envs(maker: Maker, holder: Holder, indices: list[int], cleanup: ExitStack) -> dict[int, Any]:
    holders = {}
    for index in indices:
        holders[index] = holder(maker, index)
        cleanup.callback(close_env, holders[index].env)
    if len({id(each.env.unwrapped) for each in holders.values()}) < len(holders):
        raise EnvError("it gave the same environment twice, and must make a new one at each call")
    return holders


def close_env(env: Any) -> None:
    try:
        env.close()
    except (Exception, SystemExit) as error:  # that must not cost a run its evaluation
        warn(f"the environment's close() failed, and is ignored: {error!r}")


def do(job: Job, envs: dict[int, Any]) -> dict[int, Any]:
    if job is None:
        results = {index: env.step() for index, env in envs.items()}
    elif callable(job[0]):
        results = {index: job[0](envs[index].env, *values) for index, values in job[1].items()}
    else:
        method, arguments = job[0], job[1]
        results = {index: getattr(envs[index], method)(*values) for index, values in arguments.items()}
    return {index: result for index, result in results.items() if result is not None}


class Worker:
    """Another process, as this one sees it."""

    def __init__(self, holder: Holder, indices: list[int], seed: int, spins: bool) -> None:
        self.indices = indices
        context = multiprocessing.get_context("spawn")
        self.channel, far_end = make_channel(context, spins)
        arguments = holder, indices, seed, far_end, multiprocessing.get_start_method()
        self.process = context.Process(target=serve, args=arguments)
        with main_module_hidden(), signals_held():
            self.process.start()
        far_end.pipe.close()
        self.is_busy = False

    def start(self, job: Job | PickledMaker) -> None:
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


@contextmanager
def main_module_hidden() -> Iterator[None]:
    """Or a new process would run the user's program again, up to any `if __name__ == "__main__"`."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def signals_held() -> Iterator[None]:
    """A new process inherits that, and so no signal can end it before it has set its handlers."""
    hold_signals(True)
    try:
        yield
    finally:
        hold_signals(False)


def hold_signals(is_on: bool) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK if is_on else signal.SIG_UNBLOCK, SIGNALS)


def serve(holder: Holder, indices: list[int], seed: int, channel: Channel, start_method: str) -> None:
    """A worker's whole life. Its first message is the maker."""
    parent: Any = multiprocessing.parent_process()
    follow_parent(parent.pid)
    multiprocessing.set_start_method(start_method, force=True)  # for an environment's own children
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        if (maker := channel.receive(parent.is_alive)) == STOP:
            return None
        try:
            maker.load()
            seed_generators(seed)
            has_torch = "torch" in sys.modules
            envs = open_envs(maker, holder, indices, cleanup)
            if not has_torch and "torch" in sys.modules:  # the environment has only now imported it
                sys.modules["torch"].manual_seed(seed)
        except Exception as error:
            return channel.send(sendable(error))
        channel.send(None)
        while (job := channel.receive(parent.is_alive)) != STOP:
            try:
                channel.send(do(job, envs) or None)
            except Exception as error:
                channel.send(sendable(error))


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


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
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    hold_signals(False)
    if sys.platform == "linux":  # even if an environment hangs
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
