"""Carries what makes an environment to a clean process, which does not run the user's program again."""

import functools
import io
import json
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import CodeType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Args


class Pickler(cloudpickle.Pickler):
    """cloudpickle copies what the main program defines. These are the things there that it would miss."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, EnvSpec) and isinstance(x.entry_point, str) and is_users(x.entry_point.split(":")[0]):
            creator: Any = load_env_creator(x.entry_point)
            return replace(x, entry_point=creator).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(x, functools._lru_cache_wrapper) and x.__module__ == "__main__":
            return functools.cache, (x.__wrapped__,)
        if isinstance(x, CodeType):  # with the name of its file, for tracebacks
            return marshal.loads, (marshal.dumps(x),)
        if isinstance(x, np.lib.npyio.NpzFile) and x.zip:
            return np.load, (x.zip.filename,)
        return super().reducer_override(x)


def is_users(module_name: str) -> bool:
    """Whether it is imported, and not installed."""
    module = sys.modules.get(module_name)
    return module is not None and "-packages" not in (getattr(module, "__file__", None) or "")


def users_constants() -> dict[tuple[str, str], Any]:
    """The plain values with names in capitals, by module and name. The main program may have changed them."""
    constants = {}
    for module_name, module in list(sys.modules.items()):
        if is_users(module_name) and module_name.partition(".")[0] not in sys.stdlib_module_names:
            for name, x in list(getattr(module, "__dict__", {}).items()):
                with suppress(TypeError, ValueError):
                    if name.isupper() and name[0] != "_" and json.dumps(x):
                        constants[module_name, name] = x
    return constants


def dumps(x: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(x)
    return file.getvalue()


class PickledMaker:
    """It calls the maker, in whichever process it reaches."""

    def __init__(self, maker: Callable[[], Any], args: Args) -> None:
        # The script's own functions are copied too: to import it would load torch, and lose changes to INFO_KEYS.
        script = sys.modules.get(type(args).__module__) if is_dataclass(args) else None
        if script:
            cloudpickle.register_pickle_by_value(script)
        try:
            self.maker = dumps(maker)
        except (TypeError, pickle.PicklingError) as error:
            remedy = "open that inside the environment, or move it to a module that can be imported"
            raise UsageError(f"cannot send {args.env_id} to a worker ({error}): {remedy}") from error
        finally:
            if script:
                cloudpickle.unregister_pickle_by_value(script)
        self.constants = dumps(users_constants())
        self.specs = {}
        for env_id, spec in gym.registry.items():
            with suppress(Exception):  # it may have nothing to do with this run
                self.specs[env_id] = dumps(spec)

    def load(self) -> None:
        """Imports the environment's modules."""
        self.unpickled = pickle.loads(self.maker)
        for (module_name, name), x in pickle.loads(self.constants).items():
            if module_name in sys.modules:
                setattr(sys.modules[module_name], name, x)

    def __call__(self) -> Any:
        try:
            return self.unpickled()
        except gym.error.UnregisteredEnv:  # the main program registered it
            for env_id in self.specs.keys() - gym.registry.keys():
                gym.registry[env_id] = pickle.loads(self.specs[env_id])
            return self.unpickled()
