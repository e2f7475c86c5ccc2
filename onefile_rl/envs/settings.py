"""Reads and changes an environment's attributes through its wrappers, in whichever process holds it."""

import copy
from collections.abc import Iterator
from typing import Any

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Data


def layers_of(env: Any) -> Iterator[Any]:
    """Its wrappers, from the outside in, and then the environment itself."""
    yield env
    inner = vars(env).get("env", vars(env).get("aec_env"))
    if inner is not None:
        yield from layers_of(inner)


def owner_of(env: Any, name: str) -> Any:
    """Some wrappers pass on what is read but not what is set, so only a layer's own attributes count."""
    for layer in layers_of(env):
        if name in vars(layer) or hasattr(type(layer), name):
            return layer
    raise UsageError(f"{type(env.unwrapped).__name__} has no {name!r} for the callback, nor has any of its wrappers")


def get_setting(env: Any, name: str) -> Any:
    return getattr(owner_of(env, name), name)


def set_setting(env: Any, name: str, value: Any) -> None:
    try:
        setattr(owner_of(env, name), name, copy.deepcopy(value))  # as in a worker, no two share a list
    except AttributeError as error:
        raise UsageError(f"the callback cannot set {name} ({error}): call a method with envs.call") from None


def call_method(env: Any, name: str, arguments: tuple, options: Data) -> Any:
    return get_setting(env, name)(*arguments, **options)
