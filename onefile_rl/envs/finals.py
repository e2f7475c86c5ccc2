"""Reads how episodes ended from a batch that resets at once and gives "final_info", as Gymnasium and ManiSkill do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onefile_rl.protocols import Data


def merge_finals(obs: Any, info: Data) -> Data:
    """`info` with a whole batch as "final_obs", and with the entries of "final_info" in the rows that ended."""
    info = dict(info)
    final_info = info.pop("final_info")
    ended = info.pop("_final_info", None)
    final_obs = info.get("final_obs", info.get("final_observation"))
    if isinstance(final_obs, np.ndarray) and final_obs.dtype == object:
        ended = np.array([x is not None for x in final_obs])
        final_obs = with_rows(obs, {row: final_obs[row] for row in np.flatnonzero(ended).tolist()})
    if isinstance(final_info, Mapping):
        # The mask is for the observation that comes next.
        info = merged(info, {key: x for key, x in final_info.items() if key != "action_mask"}, ended)
    return info | {"final_obs": final_obs}


def with_rows(batch: Any, rows: dict[int, Any]) -> Any:
    """A copy of a batch of observations, with some of them replaced."""
    if isinstance(batch, Mapping):
        return {key: with_rows(part, {row: x[key] for row, x in rows.items()}) for key, part in batch.items()}
    if isinstance(batch, tuple):
        if isinstance(batch[0], str):  # a batch of text, which no agent reads
            return batch
        return tuple(with_rows(part, {row: x[i] for row, x in rows.items()}) for i, part in enumerate(batch))
    copy: Any = batch.clone() if isinstance(batch, Tensor) else np.array(batch)
    for row, x in rows.items():
        copy[row] = torch.as_tensor(x) if isinstance(batch, Tensor) else x
    return copy


def merged(info: Mapping, final: Mapping, ended: Any) -> Data:
    """As in Gymnasium, `_key` says which rows gave `key`. If nothing says which rows ended, `final` stands for all."""
    result = dict(info)
    for key, x in final.items():
        is_final = final.get(f"_{key}", ended)
        shape = getattr(x, "shape", ())
        if str(key).startswith("_"):
            continue
        if isinstance(x, Mapping):
            result[key] = merged(info.get(key, {}), x, ended)
        elif is_final is None:
            result[key] = x
        elif key not in info:
            result |= {key: x, f"_{key}": is_final}
        elif shape == getattr(info[key], "shape", None) and shape[:1] == is_final.shape:
            result[key] = where(is_final, x, info[key])
            if f"_{key}" in info:
                result[f"_{key}"] = is_final | info[f"_{key}"]
    return result


def where(rows: Any, chosen: Any, other: Any) -> Any:
    rows = rows.reshape(-1, *[1] * (chosen.ndim - 1))
    if isinstance(chosen, Tensor):
        return chosen.where(torch.as_tensor(rows, device=chosen.device), torch.as_tensor(other, device=chosen.device))
    return np.where(rows, chosen, other)
