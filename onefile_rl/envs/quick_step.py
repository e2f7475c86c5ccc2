"""Under --compile, a script's `Envs.step` in fewer calls: once the network is a graph, those are much of the time."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from onefile_rl.feature import EnvsWrapper
from onefile_rl.script import Actions, Data, Envs, Part, Script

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


class Row(NamedTuple):
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any
    start: Any


def blank_rows(num_envs: int) -> Iterator[tuple[Row, Row]]:
    """For each step: arrays as they are when no episode ends or starts, and tensors on the same memory."""
    while True:
        terminated, truncated, start = np.zeros((3, BLOCK, num_envs), bool)
        arrays = Row(np.zeros((BLOCK, num_envs), np.float32), terminated, truncated, ~start, start)
        tensors = [torch.from_numpy(x).unbind() for x in arrays]
        yield from zip(map(Row, *arrays), map(Row, *tensors), strict=True)


def quick_actions(actions: Actions) -> Callable[[Tensor], Any]:
    space = actions.space
    if isinstance(space, Discrete) and space.start == 0 and space.dtype == np.int64:
        return lambda action: action.numpy().flatten()
    is_vector = isinstance(space, Box) and space.dtype == np.float32 and len(space.shape) == 1
    if is_vector and (space.low == -1).all() and (space.high == 1).all():
        return lambda action: np.fmin(np.fmax(action.numpy(), space.low), space.high)
    return actions.to_env


def fits(x: Any, shape: tuple[int, ...], kind: str) -> bool:
    return type(x) is np.ndarray and x.shape == shape and x.dtype.kind == kind


class QuickStep:
    def __init__(self, script: Script, envs: Envs) -> None:
        self.script = script
        self.envs = envs
        self.shape = (envs.num_envs,)
        self.rows = blank_rows(envs.num_envs)
        self.to_env = quick_actions(envs.actions)
        space = envs.vector.single_observation_space
        self.is_vector = isinstance(space, Box) and len(space.shape) == 1

    def __call__(self, action: Tensor) -> Data:
        envs = self.envs
        obs, reward, terminated, truncated, envs.info = self.script.call_env(envs.vector.step, self.to_env(action))
        self.script.check_signals()
        if not (
            fits(reward, self.shape, "f") and fits(terminated, self.shape, "b") and fits(truncated, self.shape, "b")
        ):
            reward, terminated, truncated = self.script.as_outcome(
                envs.args, *self.shape, reward, terminated, truncated
            )
        arrays, tensors = next(self.rows)
        arrays.reward[:] = reward
        ended = terminated | truncated
        if 1 in ended.tobytes() + envs.has_ended.tobytes() + envs.start.tobytes():  # quicker than `any`
            envs.count(reward, ended)
            arrays.terminated[:] = terminated
            arrays.truncated[:] = truncated
            arrays.valid[:] = ~envs.has_ended
            arrays.start[:] = envs.has_ended
        else:
            envs.scores += reward
            envs.lengths += 1
            envs.row += 1
        envs.start = arrays.start
        envs.start_on_device = tensors.start
        envs.has_ended = ended
        envs.last_action = action
        envs.raw_obs = obs
        envs.obs = {part.key: torch.from_numpy(self.encode(part, obs)) for part in envs.parts}
        return dict(
            reward=tensors.reward, terminated=tensors.terminated, truncated=tensors.truncated, valid=tensors.valid
        )

    def encode(self, part: Part, obs: Any) -> np.ndarray:
        if self.is_vector and fits(obs, self.shape + part.shape, "f"):
            return obs.astype(part.dtype, "C")
        return part.encode(part.find(obs, self.shape))
