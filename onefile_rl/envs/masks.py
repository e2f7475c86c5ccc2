"""Joins action masks that come in several parts."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from onefile_rl.errors import EnvError
from onefile_rl.trees import leaves, option_counts


def join_masks(mask: Any, action_space: spaces.Space, count: int) -> Any:
    """The masks of `count` environments as [count, options], with the options of all choices in the space's order.

    They come either row by row, in a list or as Gymnasium batches `info`, or as parts that each hold all rows.
    """
    counts = all_option_counts(action_space)
    try:
        rows = split_rows(mask, count)
        if rows is None:
            return join(mask, action_space, counts, (count,))
        no_mask = np.zeros(sum(counts), bool)
        return np.stack([no_mask if row is None else join(row, action_space, counts, ()) for row in rows])
    except (TypeError, ValueError) as error:
        needs = f"{action_space!s:.200} needs {sum(counts)} entries, true for each legal option"
        raise EnvError(f"an action mask does not fit ({error}): {needs}") from None


def all_option_counts(space: spaces.Space) -> list[int]:
    return [count for part in leaves(space).values() for count in option_counts(part)]


def split_rows(mask: Any, count: int) -> Any:
    """Each environment's own mask, or None if the batch does not come row by row."""
    if isinstance(mask, Mapping) and any(f"_{key}" in mask for key in mask):
        return [flagged_row(mask, row) for row in range(count)]
    if isinstance(mask, list):
        return mask if len(mask) == count and getattr(mask[0], "ndim", 1) == 1 else None
    return mask if getattr(mask, "dtype", None) == np.object_ else None


def flagged_row(mask: Any, row: int) -> Any:
    """Of a dictionary in Gymnasium's `info`, where `_key` says which rows gave `key`."""
    if not isinstance(mask, Mapping):
        return mask[row]
    return {key: flagged_row(x, row) for key, x in mask.items() if f"_{key}" in mask and mask[f"_{key}"][row]} or None


def join(mask: Any, space: spaces.Space, counts: list[int], batch: tuple[int, ...]) -> Any:
    """As [*batch, options]. It reads no tensor's values, so a GPU need not be waited for."""
    arrays = [x if isinstance(x, Tensor) else np.asarray(x, float) for x in pieces(mask, space, batch)]
    for x in arrays:
        if x.shape[: len(batch)] != batch:
            raise ValueError(f"it has the shape {tuple(x.shape)} for {batch[0]} environments")
    sizes = [math.prod(x.shape[len(batch) :]) for x in arrays]
    if sum(sizes) != sum(counts) or not {*itertools.accumulate(sizes)} <= {0, *itertools.accumulate(counts)}:
        raise ValueError(f"it has the size {' + '.join(map(str, sizes))}")
    legal = [x.reshape(*batch, size) > 0 for x, size in zip(arrays, sizes, strict=True)]
    if devices := [x.device for x in legal if isinstance(x, Tensor)]:
        return torch.cat([torch.as_tensor(x, device=devices[0]) for x in legal], -1)
    return np.concatenate(legal, -1)


def pieces(mask: Any, space: Any, batch: tuple[int, ...]) -> list[Any]:
    """A mask's arrays, in the order of the action space. `space` is None where it is unknown what a piece is for."""
    if isinstance(space, spaces.Box) or (mask is None and space is None):
        return []
    if mask is None:  # as in Gymnasium, that allows all of a part
        return [np.ones((*batch, sum(all_option_counts(space))))]
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        if unknown := mask.keys() - space.keys():
            raise ValueError(f"it has the key {unknown.pop()!r}")
        return [piece for key, part in space.items() for piece in pieces(mask.get(key), part, batch)]
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        parts = list(space) if isinstance(space, spaces.Tuple) else []
        if len(parts) != len(mask):  # it may leave out the Boxes
            parts = [part for part in parts if not isinstance(part, spaces.Box)]
        pairs = itertools.zip_longest(mask, parts if len(parts) == len(mask) else [])
        return [piece for each, part in pairs for piece in pieces(each, part, batch)]
    return [mask]
