"""Spaces as checkpoints hold them, and as weights of format 1 know them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor

from onefile_rl.protocols import Data
from onefile_rl.trees import leaves, nest, option_counts

Change = Callable[[Tensor], Tensor]  # of a batch


def unpack_space(packed: Data) -> Any:
    """The reverse of a script's `pack_space`."""
    arrays = {name: x.numpy() for name, x in packed.items() if isinstance(x, Tensor)}
    match packed["kind"]:
        case "Dict":
            return spaces.Dict([(key, unpack_space(part)) for key, part in packed["parts"]])
        case "Tuple":
            return spaces.Tuple([unpack_space(part) for _, part in packed["parts"]])
        case "Box":
            box = spaces.Box(arrays["low"], arrays["high"], dtype=packed["dtype"])
            box.bounded_below = arrays["bounded_below"]  # for integers, the bounds alone do not show that
            box.bounded_above = arrays["bounded_above"]
            return box
        case "Discrete":
            return spaces.Discrete(arrays["n"].item(), start=arrays["start"].item(), dtype=packed["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(arrays["nvec"], packed["dtype"], start=arrays["start"])
        case "MultiBinary":
            return spaces.MultiBinary(arrays["n"].tolist())
    return spaces.Text(1)


def adapt_observed(space: Any) -> tuple[Any, Change | None]:
    """Those weights take only three axes for an image, nothing in float64, and any choice as one whole code."""
    if isinstance(space, spaces.Box) and len(space.shape) != 3:
        size = math.prod(space.shape)
        return spaces.Box(-np.inf, np.inf, (size,)), lambda x: x.reshape(-1, size).float()
    if isinstance(space, spaces.Box) and not np.can_cast(space.dtype, np.float32):
        return spaces.Box(-np.inf, np.inf, space.shape), Tensor.float
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and max(counts := option_counts(space)) > 1024:
        choices = torch.repeat_interleave(torch.tensor(counts))  # whose option each entry of the code is
        starts = np.ravel(space.start).tolist()
        options = torch.cat([start + torch.arange(count) for start, count in zip(starts, counts, strict=True)])
        return spaces.MultiBinary(sum(counts)), lambda x: (x.reshape(-1, len(counts))[:, choices] == options).float()
    return space, None


def adapt_action(space: Any) -> tuple[Any, Change | None]:
    """They centre an entry with one bound on 0, and take the limits of an integer type for bounds."""
    if not isinstance(space, spaces.Box):
        return space, None
    low, high = space.low.astype(float), space.high.astype(float)
    is_bounded = (low > -1e30) & (high < 1e30)
    stretched = spaces.Box(np.where(is_bounded, low, -np.inf), np.where(is_bounded, high, np.inf), dtype=np.float64)
    least, most = torch.tensor(low), torch.tensor(high)

    def to_env(x: Tensor) -> Tensor:
        x = x.clamp(least.to(x), most.to(x))
        return (x if space.dtype.kind == "f" else x.round()).to(getattr(torch, space.dtype.name))

    return stretched, to_env


class Adapter:
    """Stands between an environment and weights of format 1. An agent on its `spaces` acts as they did."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.env_spaces = observation_space, action_space
        self.observed = {path: adapt_observed(part) for path, part in leaves(observation_space).items()}
        self.acted = {path: adapt_action(part) for path, part in leaves(action_space).items()}
        self.spaces = rebuilt(observation_space, self.observed), rebuilt(action_space, self.acted)

    def observation(self, obs: Any) -> Any:
        return changed(obs, self.env_spaces[0], self.observed)

    def action(self, action: Any) -> Any:
        return changed(action, self.env_spaces[1], self.acted)


def rebuilt(space: Any, parts: dict[tuple, tuple], path: tuple = ()) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, rebuilt(part, parts, (*path, key))) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([rebuilt(part, parts, (*path, index)) for index, part in enumerate(space)])
    return parts[path][0]


def changed(batch: Any, space: Any, parts: dict[tuple, tuple]) -> Any:
    """Arrays give arrays, and tensors give tensors. A part that the batch lacks, such as text, is None."""
    given = leaves(batch)
    results = []
    for path, (part, change) in parts.items():
        x = None if isinstance(part, spaces.Text) else given.get(path)
        if change and x is not None:
            x = change(x) if isinstance(x, Tensor) else change(torch.tensor(x)).numpy()
        results.append(x)
    return nest(space, iter(results))


class AdaptedVector(VectorWrapper):
    def __init__(self, vector: VectorEnv) -> None:
        super().__init__(vector)
        self.adapter = Adapter(vector.single_observation_space, vector.single_action_space)
        self.single_observation_space, self.single_action_space = self.adapter.spaces

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return self.adapter.observation(obs), info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(self.adapter.action(actions))
        finals = {key: self.adapter.observation(info[key]) for key in ("final_obs", "final_observation") if key in info}
        return self.adapter.observation(obs), reward, terminated, truncated, info | finals


def adapt_spaces(vector: VectorEnv) -> VectorEnv:
    return AdaptedVector(vector)
