"""--log-info: charts numbers from `info`, averaged over the valid steps of all environments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor

from onefile_rl.envs.finals import merge_finals
from onefile_rl.errors import warn
from onefile_rl.protocols import Data, Hook, Run


class LoggedInfo(Hook):
    def __init__(self, run: Run) -> None:
        self.recorder = run.vector = InfoRecorder(run.vector, run.args.log_info)
        self.unseen = list(run.args.log_info)

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        steps = self.recorder.steps
        metrics = {}
        for name in {name for step in steps for name in step}:
            rows = [t for t, step in enumerate(steps) if name in step]
            table = torch.stack([steps[t][name].to(rollout["valid"].device) for t in rows])
            numbers = table[rollout["valid"][rows] & table.isfinite()]
            if len(numbers):
                metrics[f"info/{name}"] = numbers.mean().item()
                self.unseen = [key for key in self.unseen if not is_within(name, [key])]
        steps.clear()
        if self.unseen and rollout["ended"].any():  # some entries come only at an episode's end
            for key in self.unseen:
                warn(f"--log-info {key}: `info` has held no such number so far")
            self.unseen = []
        return metrics


class InfoRecorder(VectorWrapper):
    """Keeps the chosen entries of each step's `info`, each as a number for every environment."""

    def __init__(self, vector: VectorEnv, keys: Sequence[str]) -> None:
        super().__init__(vector)
        self.keys = keys
        self.steps: list[dict[str, Tensor]] = []

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        obs, *_, info = result
        if "final_info" in info:
            info = merge_finals(obs, info)
        step = {}
        for name, x, is_given in entries(info, self.keys):
            with suppress(TypeError, ValueError, RuntimeError):  # `info` may hold anything
                numbers = x.detach().float() if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float32))
                step[name] = numbers.reshape(-1).expand(self.num_envs).clone()
                if is_given is not None:
                    step[name].masked_fill_(~torch.as_tensor(is_given, device=numbers.device), math.nan)
        self.steps.append(step)
        return result


def entries(info: Mapping, keys: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Those within `keys`, by names such as a/b. Each comes with Gymnasium's flags for who gave it, or None."""
    for key, x in info.items():
        name = f"{prefix}{key}"
        if str(key).startswith("_") and key[1:] in info:  # those flags
            continue
        if not isinstance(x, Mapping):
            if is_within(name, keys):
                yield name, x, info.get(f"_{key}")
        elif is_within(name, keys) or any(is_within(wanted, [name]) for wanted in keys):
            yield from entries(x, keys, f"{name}/")


def is_within(name: str, keys: Sequence[str]) -> bool:
    """Whether it is one of the keys, or nested in one."""
    return f"{name}/".startswith(tuple(f"{key}/" for key in keys))
