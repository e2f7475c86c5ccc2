"""Reads numbers from the `info` of a batch of environments, in any of the forms that one may take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onefile_rl.envs.tensor_spaces import as_tensor


def read_info(info: Mapping, keys: Sequence[str], ended: Tensor) -> dict[str, Tensor]:
    """The entries within `keys`, each as a number for every environment. It is NaN for one that gave none."""
    numbers = {}
    for name, x, is_given in entries(info, keys):
        numbers[name] = as_numbers(x, len(ended), ended.device)
        if is_given is not None:
            numbers[name] = numbers[name].where(as_tensor(is_given, bool, ended.device), math.nan)
    if isinstance(final := info.get("final_info"), Mapping):  # the rest may be about the next episode already
        for name, x in read_info(final, keys, ended).items():
            numbers[name] = x.where(ended & ~x.isnan(), numbers.get(name, math.nan))
    return numbers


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


def as_numbers(x: Any, count: int, device: torch.device) -> Tensor:
    holds_objects = isinstance(x, np.ndarray) and x.dtype.kind not in "biuf"
    if holds_objects or isinstance(x, list | tuple):
        x = np.array([as_number(each) for each in getattr(x, "flat", x)])
    if not isinstance(x, np.ndarray | Tensor):
        return torch.full((count,), as_number(x), dtype=torch.float64, device=device)
    if math.prod(x.shape) not in (1, count):
        return as_numbers(None, count, device)
    return as_tensor(x, float, device).reshape(-1).expand(count)


def as_number(x: Any) -> float:
    """NaN if it is not one number."""
    with suppress(TypeError, ValueError, RuntimeError):
        return np.asarray(x, float).item()
    return math.nan


def kept_info(info: Mapping, keys: Sequence[str]) -> dict[str, Any]:
    """Of one environment or agent: the numbers within `keys`, and any action mask."""
    kept: dict[str, Any] = {name: as_number(x) for name, x, _ in entries(info, keys)}
    if "action_mask" in info:
        kept["action_mask"] = info["action_mask"]
    return kept


def batched_info(infos: Mapping[int, Mapping], count: int) -> dict[str, np.ndarray]:
    """From what each row has kept. A row that lacks a number has NaN for it, and one that lacks a mask has None."""
    batch: dict[str, np.ndarray] = {}
    masks: list[Any] = [None] * count
    for row, info in infos.items():
        for name, x in info.items():
            if name == "action_mask":
                masks[row] = x
                continue
            if name not in batch:
                batch[name] = np.full(count, math.nan)
            batch[name][row] = x
    if any("action_mask" in info for info in infos.values()):
        are_alike = all(type(mask) is np.ndarray and mask.shape == masks[0].shape for mask in masks)
        batch["action_mask"] = np.array(masks) if are_alike else np.fromiter(masks, object)
    return batch
