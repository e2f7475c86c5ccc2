"""Nested spaces and values, and the names that a script's agent knows their parts by."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def leaves(tree: Any, path: tuple = ()) -> dict[tuple, Any]:
    """The parts of a nested space or value, each under the path of keys that leads to it."""
    if not isinstance(tree, Mapping | spaces.Tuple | tuple):
        return {path: tree}
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {inner: leaf for key, child in children for inner, leaf in leaves(child, (*path, key)).items()}


def nest(space: spaces.Space, values: Iterator[Any]) -> Any:
    """The reverse of `leaves`: one value for each part, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space)
    return next(values)


def observed_parts(space: spaces.Space) -> dict[tuple, Any]:
    """The arrays of an observation. Text is left out."""
    return {path: part for path, part in leaves(space).items() if np.dtype(part.dtype).kind != "U"}


def key_of(path: tuple) -> str:
    """The part's key in a step's `obs`."""
    return "/".join(map(str, ["obs", *path])).replace(".", ",")


def option_counts(space: Any) -> list[int]:
    """How many options each choice of a space has. A Box has no choices."""
    options = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    return [] if isinstance(space, spaces.Box) else np.full(space.shape, options).ravel().tolist()
