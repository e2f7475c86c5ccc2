"""Under --compile, a script's `Envs.step` in fewer calls: once the network is a graph, those are much of the time."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from onefile_rl.feature import EnvsWrapper
from onefile_rl.script import Actions, Data, Envs, Script

STOCK_ENVS = {3642094261}  # the checksums of the classes that this does the same as
BLOCK = 128  # steps


def quicken(script: Script, envs: Envs) -> None:
    """Replace the step of the script's own `Envs`, unless it has been edited or has more to do."""
    while isinstance(envs, EnvsWrapper):
        envs = envs.envs
    if type(envs) is not script.Envs or envs.device.type != "cpu" or envs.args.episodic_life or script.INFO_KEYS:
        return
    if script.checksum(inspect.getsource(type(envs))) in STOCK_ENVS:
        envs.step = QuickStep(script, envs)


def blank_rows(num_envs: int) -> Iterator[tuple[Any, ...]]:
    """For each step: arrays for the outcome, as they are when no episode ends; and tensors on the same memory."""
    while True:
        reward = np.zeros((BLOCK, num_envs), np.float32)
        terminated, truncated, start = np.zeros((3, BLOCK, num_envs), bool)
        arrays = reward, terminated, truncated, ~start, start
        tensors = zip(*(torch.from_numpy(x).unbind() for x in arrays), strict=True)
        yield from zip(zip(*arrays, strict=True), tensors, strict=True)


def quick_actions(actions: Actions) -> Callable[[Tensor], Any]:
    space = actions.space
    if isinstance(space, Discrete) and space.start == 0 and space.dtype == np.int64:
        return lambda action: action.numpy().flatten()
    if isinstance(space, Box) and space == Box(-1, 1, (actions.dims,)):
        low, high = space.low, space.high
        return lambda action: np.fmin(np.fmax(action.numpy(), low), high)
    return actions.to_env


class QuickStep:
    def __init__(self, script: Script, envs: Envs) -> None:
        self.script = script
        self.envs = envs
        self.shape = (envs.num_envs,)
        self.rows = blank_rows(envs.num_envs)
        self.to_env = quick_actions(envs.actions)
        self.vectors = [
            isinstance(part.space, Box) and part.space.shape == part.shape and not part.path for part in envs.parts
        ]

    def __call__(self, action: Tensor) -> Data:
        envs = self.envs
        obs, *outcome, envs.info = self.script.call_env(envs.vector.step, self.to_env(action))
        self.script.check_signals()
        reward, terminated, truncated = outcome
        if not (self.fits(reward, "f") and self.fits(terminated, "b") and self.fits(truncated, "b")):
            reward, terminated, truncated = self.script.as_outcome(envs.args, envs.num_envs, *outcome)
        (rewards, terminations, truncations, valid, start), tensors = next(self.rows)
        rewards[:] = reward
        ended = terminated | truncated
        if 1 in ended.tobytes() + envs.has_ended.tobytes() + envs.start.tobytes():  # quicker than `any`
            envs.count(reward, ended)
            terminations[:] = terminated
            truncations[:] = truncated
            valid[:] = ~envs.has_ended
            start[:] = envs.has_ended
        else:
            envs.scores += reward
            envs.lengths += 1
            envs.row += 1
        envs.start = start
        envs.has_ended = ended
        envs.last_action = action
        envs.raw_obs = obs
        part = envs.parts[0]
        if (
            self.vectors[0]
            and type(obs) is np.ndarray
            and obs.shape == self.shape + part.shape
            and obs.dtype.kind == "f"
        ):
            envs.obs = {part.key: torch.from_numpy(obs.astype(part.dtype, "C"))}
        else:
            envs.obs = {part.key: torch.from_numpy(part.encode(part.find(obs, self.shape))) for part in envs.parts}
        envs.start_on_device = tensors[4]
        return {"reward": tensors[0], "terminated": tensors[1], "truncated": tensors[2], "valid": tensors[3]}

    def fits(self, x: Any, kind: str) -> bool:
        return type(x) is np.ndarray and x.shape == self.shape and x.dtype.kind == kind
