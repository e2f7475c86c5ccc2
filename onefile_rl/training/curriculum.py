"""What a callback gets as its third argument, to change the training environments' settings during a run."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv

from onefile_rl.envs.settings import call_method, get_setting, set_setting
from onefile_rl.envs.workers import WorkerPool
from onefile_rl.errors import UsageError
from onefile_rl.protocols import Data, Run


def connect_callback(callback: Any, run: Run) -> Callable | None:
    """The callback as the run calls it. A continued run first gets back the settings that it had."""
    envs = TrainingEnvs(run)
    envs.set(**run.progress.get("env_settings", {}))
    if callback is None or inspect.isbuiltin(callback) or not needs_envs(callback):
        return callback

    def with_envs(global_step: int, metrics: Data) -> bool:
        result = callback(global_step, metrics, envs)
        return not isinstance(result, list) and bool(result)  # a lambda may only be passing on what envs.call gave

    return with_envs


def needs_envs(callback: Any) -> bool:
    """A third parameter with a default of its own, as in `history=[]`, is not for the environments."""
    if takes(callback, 2):
        envs = inspect.signature(callback).parameters.get("envs")
        return takes(callback, 3) and envs is not None and envs.default is None
    if not takes(callback, 3):
        raise UsageError("the callback must take (global_step, metrics), or (global_step, metrics, envs)")
    return True


def takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


class TrainingEnvs:
    """Each method reaches every environment or game, in whichever process. A ready-made batch counts as one."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def get(self, name: str) -> list[Any]:
        return self.apply(get_setting, name)

    def set(self, **settings: Any) -> None:
        """Set attributes that exist. They are saved with the run."""
        for name, value in settings.items():
            stored = to_stored(name, value)
            self.apply(set_setting, name, value)
            self.run.progress.setdefault("env_settings", {})[name] = stored

    def call(self, name: str, *arguments: Any, **options: Any) -> list[Any]:
        """Call a method. What it changes is not saved."""
        return self.apply(call_method, name, arguments, options)

    def apply(self, function: Callable, *arguments: Any) -> list[Any]:
        vector = self.run.vector
        if isinstance(pool := getattr(vector.unwrapped, "pool", None), WorkerPool):
            results = pool.call(function, dict.fromkeys(range(pool.size), arguments))
            return [results.get(index) for index in range(pool.size)]
        singles = vector.unwrapped.envs if isinstance(vector.unwrapped, SyncVectorEnv) else [vector]
        with torch.inference_mode():  # as in stepping, or a simulator could not change its tensors
            return [function(env, *arguments) for env in singles]


def to_stored(name: str, value: Any) -> Any:
    """In the types that a checkpoint holds, and that come back as they were."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(to_stored(name, entry) for entry in value)
    if type(value) is dict:
        return {to_stored(name, key): to_stored(name, entry) for key, entry in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    remedy = "give numbers, text, lists or dictionaries, or pass it to a method with envs.call"
    raise UsageError(f"envs.set cannot save {name}, which holds a {type(value).__name__}: {remedy}")
