"""Turns an action mask, in any of its forms, into booleans [..., K, options] for the policy."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from onefile_rl.envs.tensor_spaces import CPU, as_tensor
from onefile_rl.script import Actions, Script


class MaskLayout:
    """A mask has an entry for each option of each choice: joined in one array, or in a tuple or dictionary of them.

    With `may_wait` off, no value is read, and so none is checked.
    """

    def __init__(
        self, script: Script, actions: Actions, giver: str, device: torch.device = CPU, may_wait: bool = True
    ) -> None:
        if not actions.counts:
            problem = f"--mask-actions needs a discrete action, and {actions.space} has none"
            raise script.UsageError(f"{problem}: leave the flag out")
        self.script = script
        self.space = actions.space
        self.giver = giver  # who is to blame for a bad mask
        self.device = device
        self.may_wait = may_wait
        counts = np.array(actions.counts)
        exists = np.arange(counts.max()) < counts[:, None]
        self.size = int(counts.sum())
        self.exists = as_tensor(exists, bool, device)

        parts = [part.space for part in actions.parts]
        is_bit = np.array([isinstance(part, spaces.MultiBinary) for part in parts for _ in script.option_counts(part)])
        self.forms: dict[int, tuple[set[int], Tensor]] = {}  # by size: where each choice ends, and each option's entry
        for is_covered in ~is_bit, np.ones_like(is_bit):  # a mask may leave out the MultiBinary parts
            has_entry = exists & is_covered[:, None]
            entries = np.where(has_entry, has_entry.cumsum().reshape(exists.shape) - 1, -1)
            self.forms[int(has_entry.sum())] = set(counts[is_covered].cumsum()), as_tensor(entries, int, device)

    def legal(self, mask: Any, count: int) -> tuple[Tensor, Tensor]:
        """The legal options of a batch, and which rows have a choice with none. There, all are let through."""
        is_joined = type(mask) is np.ndarray and mask.shape == (count, self.size) and mask.dtype.kind in "biuf"
        if is_joined and self.device == CPU and mask.min(initial=0) >= 0:  # the usual case, in a third of the time
            return self.legal_in_numpy(mask)
        legal = self.join(mask, (count,))
        is_empty = ~legal.any(-1, keepdim=True)
        return legal | (is_empty & self.exists), is_empty.any(-2).squeeze(-1)

    def legal_in_numpy(self, mask: np.ndarray) -> tuple[Tensor, Tensor]:
        exists = self.exists.numpy()
        legal = np.zeros((len(mask), *exists.shape), bool)
        legal[:, exists] = mask > 0
        is_empty = ~legal.any(-1, keepdims=True)
        return torch.from_numpy(legal | (is_empty & exists)), torch.from_numpy(is_empty).any(1)[:, 0]

    def join(self, mask: Any, batch: tuple[int, ...] = ()) -> Tensor:
        if holds_single_masks(mask) and (len(mask),) == batch:
            return torch.stack([torch.zeros_like(self.exists) if row is None else self.join(row) for row in mask])
        try:
            pieces = [as_tensor(x, np.float32, self.device) for x in self.pieces(mask, self.space, batch)]
        except (TypeError, ValueError):
            raise self.misfit("that is not made of arrays") from None
        for piece in pieces:
            if piece.shape[: len(batch)] != batch:
                raise self.misfit(f"of shape {tuple(piece.shape)} for {batch[0]} environments")
        sizes = [math.prod(piece.shape[len(batch) :]) for piece in pieces]
        ends, entries = self.forms.get(sum(sizes), (set(), self.exists))
        if not sizes or not ends.issuperset(itertools.accumulate(sizes)):
            raise self.misfit(f"of size {' + '.join(map(str, sizes)) or 0}")
        joined = torch.cat([piece.reshape(*batch, size) for piece, size in zip(pieces, sizes, strict=True)], -1)
        if self.may_wait and not (joined >= 0).all():  # such as one of 0 and -inf, to add to logits
            raise self.misfit(f"that holds {joined.min()}")
        return ((joined > 0)[..., entries] | (entries < 0)) & self.exists

    def pieces(self, mask: Any, space: Any, batch: tuple[int, ...]) -> list[Any]:
        """A mask's arrays, in the order of the action space. `space` is None where a piece's part is unknown."""
        if isinstance(space, spaces.Box) or (mask is None and space is None):
            return []
        if mask is None:  # as in Gymnasium, that allows all of a part
            size = sum(sum(self.script.option_counts(part)) for part in self.script.leaves(space).values())
            return [torch.ones(*batch, size, device=self.device)] if size else []
        if batch and getattr(mask, "dtype", None) == np.object_:  # as Gymnasium batches a tuple in `info`
            rows = [self.pieces(row, space, ()) for row in mask]
            return [np.stack(column) for column in zip(*rows, strict=True)]
        if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
            for key in mask:
                if key not in space.spaces and str(key)[1:] not in mask:  # Gymnasium adds a _key for each key
                    raise self.misfit(f"with the key {key!r}")
            return [piece for key, part in space.items() for piece in self.pieces(mask.get(key), part, batch)]
        if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
            pairs = zip(mask, parts_named_by(mask, space), strict=True)
            return [piece for each, part in pairs for piece in self.pieces(each, part, batch)]
        return [mask]

    def misfit(self, what: str) -> Exception:
        needs = f"{self.space!s:.200} needs {self.size} entries, true for each legal option"
        return self.script.EnvError(f"{self.giver} gave an action mask {what}, but {needs}")


def holds_single_masks(mask: Any) -> bool:
    """Whether it may be a batch that has a whole mask as each item."""
    if isinstance(mask, list):
        return all(getattr(row, "ndim", 1) == 1 for row in mask[:1])
    return getattr(mask, "dtype", None) == np.object_


def parts_named_by(mask: tuple | list, space: Any) -> list[Any]:
    """The part of the space that each item of a mask is for. The mask may leave out a Tuple's Boxes."""
    parts = list(space) if isinstance(space, spaces.Tuple) else []
    if len(parts) != len(mask):
        parts = [part for part in parts if not isinstance(part, spaces.Box)]
    return parts if len(parts) == len(mask) else [None] * len(mask)
