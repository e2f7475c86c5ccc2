"""--vectorization async: a process for each environment."""

import copy
import ctypes
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
import torch

from onefile_rl.script import Args, Script

START_METHOD = "fork" if sys.platform == "linux" else None
PR_SET_PDEATHSIG = 1


def open_async(script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> gym.vector.VectorEnv:
    # Gymnasium would print a worker's traceback before our one message.
    warnings.filterwarnings("ignore", r"(?s).*(Received the following error|EnvError: |Raising the last exc)")
    if hasattr(args.env_id, "function"):  # a lambda, or a notebook's class, reaches a spawned worker only by value
        args = replace(args, env_id=copy.copy(args.env_id))
        args.env_id.function = Portable(args.env_id.function)
    make = partial(make_in_worker, script.make_env, script.call_env, script.seed_generators, args, os.getpid())
    vector = script.call_env(AsyncVectorEnv, [ByName(partial(make, seed)) for seed in seeds], script.EnvError)
    cleanup.callback(close, script, vector)
    vector.reset(seed=seeds)
    return vector


class ByName:
    """A function that reaches a spawned worker by name. Gymnasium would copy it out of its script, and in part."""

    def __init__(self, function: Callable[[], gym.Env]) -> None:
        self.function = function

    def __call__(self) -> gym.Env:
        return self.function()

    def __reduce__(self) -> tuple:
        return pickle.loads, (pickle.dumps(self.function),)


class Portable(partial):
    """A function that is pickled with all that it needs."""

    def __reduce__(self) -> tuple:
        return pickle.loads, (cloudpickle.dumps(partial(self.func, *self.args, **self.keywords)),)


def make_in_worker(
    make_env: Callable, call_env: Callable, seed_generators: Callable, args: Args, parent: int, seed: int
) -> gym.Env:
    if os.getpid() != parent:  # Gymnasium also makes one in the parent, to read its spaces
        torch.set_num_threads(1)  # the parent's thread pool would deadlock here
        seed_generators(args, f"worker {seed}")
        signal.set_wakeup_fd(-1)  # a worker's signals are not the parent's
        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):  # it must outlive these while the run saves
                signal.signal(number, lambda *_: None)
        if sys.platform == "linux":  # even a worker that hangs ends with the run
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    return ResetsItself(call_env(make_env, args), call_env)


class ResetsItself(gym.Wrapper):
    """Resets on the step after an episode's end. Gymnasium's own worker would do so even after a `reset`."""

    def __init__(self, env: gym.Env, call_env: Callable) -> None:
        super().__init__(env)
        self.call_env = call_env
        self.has_ended = False

    def reset(self, **options: Any) -> Any:
        self.has_ended = False
        return self.call_env(self.env.reset, **options)

    def step(self, action: Any) -> Any:
        if self.has_ended:
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        obs, reward, terminated, truncated, info = self.call_env(self.env.step, action)
        self.has_ended = terminated or truncated
        return obs, reward, terminated, truncated, info


class AsyncVectorEnv(gym.vector.AsyncVectorEnv):
    """Gymnasium's, with one message for a worker that has died."""

    def __init__(self, makers: list[Callable[[], gym.Env]], error: type[Exception]) -> None:
        self.error = error
        with self.noticing_deaths():  # text cannot share memory
            super().__init__(makers, shared_memory=False, context=START_METHOD, autoreset_mode="Disabled")

    @contextmanager
    def noticing_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as cause:
            raise self.error(f"an environment's worker process has ended, with {cause!r}") from None

    def reset(self, **options: Any) -> Any:
        with self.noticing_deaths():
            return super().reset(**options)

    def step(self, actions: Any) -> Any:
        with self.noticing_deaths():
            return super().step(actions)


def close(script: Script, vector: AsyncVectorEnv) -> None:
    with warnings.catch_warnings(action="ignore"):
        try:
            script.call_env(vector.close)
        except Exception:  # a worker has died, which the run has reported
            vector.closed = True
    for worker in vector.processes:
        worker.kill()
