"""A script's `Part` and `Actions` again, on tensors, for simulators and the export. Nothing here reads a value back."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from onefile_rl.envs.huge_discrete import Columns, code_columns
from onefile_rl.script import ActionPart, Actions, Part, Script

CPU = torch.device("cpu")


def as_tensor(x: Any, dtype: Any, device: torch.device) -> Tensor:
    """A copy of an array or a tensor, as environments may refill theirs. `dtype` is NumPy's."""
    tensor = x.detach() if isinstance(x, Tensor) else torch.from_numpy(np.array(x, dtype))
    return tensor.to(device).to(torch_dtype(dtype), copy=True, memory_format=torch.contiguous_format)


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def for_rows(flags: Tensor, x: Tensor) -> Tensor:
    """Flags [N], shaped to choose among the rows of x."""
    return flags.reshape(-1, *[1] * (x.ndim - 1))


class TensorPart:
    def __init__(self, part: Part, device: torch.device) -> None:
        self.part = part
        self.device = device
        if part.counts:
            self.counts = as_tensor(part.counts, int, device)
            self.first_options = as_tensor(np.ravel(getattr(part.space, "start", 0)), int, device)
            columns = code_columns(part.counts, is_spelled=part.shape[0] != sum(part.counts))
            self.columns = Columns(*(as_tensor(x, int, device) for x in columns))

    def find(self, obs: Any, count: int) -> Tensor:
        """This part of a batch of observations, if it has the shape of its space."""
        try:
            x = reduce(operator.getitem, self.part.path, obs)
        except (LookupError, TypeError):
            raise self.part.misfit("no array") from None
        if not isinstance(x, Tensor):
            dtype = float if self.part.counts else self.part.dtype
            return as_tensor(self.part.find(obs, (count,)), dtype, self.device)
        shape = (count, *self.part.space.shape)
        if x.squeeze().shape != tuple(size for size in shape if size != 1):
            raise self.part.misfit(f"a batch of shape {tuple(x.shape)}")
        return x.to(self.device).reshape(shape)

    def encode(self, x: Tensor) -> Tensor:
        part = self.part
        if part.image_axes:
            x = x.movedim([1 + axis for axis in part.image_axes], [1, 2])
        elif part.counts and not isinstance(part.space, MultiBinary):
            x = self.columns.one_hot(self.choices(x))
        return as_tensor(x, part.dtype, self.device).reshape(-1, *part.shape)

    def choices(self, x: Tensor) -> Tensor:
        return x.reshape(-1, len(self.part.counts)).long() - self.first_options

    def is_out_of_range(self, x: Tensor) -> Tensor:
        """Whether any value of a discrete part is."""
        choices = self.choices(x)
        return ((choices < 0) | (choices >= self.counts)).any() | (x.long() != x).any()


class TensorActions:
    """They are worked out on `device`, and then sent to the simulator's."""

    def __init__(self, script: Script, actions: Actions, device: torch.device, destination: torch.device) -> None:
        self.script = script
        self.space = actions.space
        self.device = device
        self.destination = destination
        self.parts = [TensorActionPart(part, device) for part in actions.parts]

    def to_env(self, action: Tensor) -> Any:
        action = action.to(self.device)
        return self.script.nest(self.space, (part.to_env(action).to(self.destination) for part in self.parts))


class TensorActionPart:
    def __init__(self, part: ActionPart, device: torch.device) -> None:
        self.space = space = part.space
        self.columns = part.columns
        self.dtype = torch_dtype(space.dtype)
        if not isinstance(space, Box):
            self.first_options = as_tensor(getattr(space, "start", 0), int, device)
            return
        is_unit = space.dtype == np.float32 and (part.low == -1).all() and (part.high == 1).all()
        precision = np.float32 if is_unit else np.float64  # from -1 to 1, float32 is exact and needs no cast
        self.centre = as_tensor(part.centre, precision, device)
        self.radius = as_tensor(part.radius, precision, device)
        self.low = as_tensor(part.low, precision, device)
        self.high = as_tensor(part.high, precision, device)
        self.exact_low = as_tensor(space.low, space.dtype, device)
        self.exact_high = as_tensor(space.high, space.dtype, device)

    def to_env(self, action: Tensor) -> Tensor:
        x = action[:, self.columns].reshape(-1, *self.space.shape)
        if not isinstance(self.space, Box):
            return (x.long() + self.first_options).to(self.dtype)
        x = x.to(self.centre.dtype)
        x = torch.fmin(torch.fmax(self.centre + self.radius * x, self.low), self.high)  # legal even from NaN
        if self.dtype.is_floating_point:
            return x.to(self.dtype)
        return x.round().to(self.dtype).clip(self.exact_low, self.exact_high)  # a float rounds a huge bound
