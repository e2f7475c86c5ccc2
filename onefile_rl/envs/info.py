"""Picks numbers from the `info` of single environments, and batches them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np


def named_numbers(info: Mapping, names: Sequence[str], prefix: str = "") -> dict[str, float]:
    """The entries that are among `names` or nested in one, under flat keys such as a/b."""
    numbers: dict[str, float] = {}
    for key, x in info.items():
        name = f"{prefix}{key}"
        if isinstance(x, Mapping):
            numbers |= named_numbers(x, names, f"{name}/")
        elif any(f"{name}/".startswith(f"{wanted}/") for wanted in names):
            numbers[name] = as_number(x)
    return numbers


def as_number(x: Any) -> float:
    """NaN if it is not one number."""
    with suppress(TypeError, ValueError, RuntimeError):
        return np.asarray(x, float).item()
    return math.nan


def batch_infos(infos: Mapping[int, Mapping], count: int) -> dict[str, np.ndarray]:
    """From numbers and masks by row. A row that lacks a number has NaN for it, and one that lacks a mask has None."""
    batch: dict[str, np.ndarray] = {}
    for row, info in infos.items():
        for name, x in info.items():
            if name not in batch:
                batch[name] = np.full(count, None if name == "action_mask" else math.nan)
            batch[name][row] = x
    if "action_mask" in batch:
        batch["action_mask"] = batch_masks(batch["action_mask"].tolist())
    return batch


def batch_masks(masks: list[Any]) -> np.ndarray:
    """One plain array if the masks allow it, as that is the fastest to read. Otherwise each is an object."""
    are_alike = all(type(mask) is np.ndarray and mask.shape == masks[0].shape for mask in masks)
    return np.array(masks) if are_alike else np.fromiter(masks, object)
