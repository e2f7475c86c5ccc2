"""What plain pickling would not carry between a run and its workers: the task, and an error."""

import pickle
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium as gym

from onefile_rl.script import Args, Script


class Task:
    """A script and its flags. A spawned worker imports the script anew, and so lacks what a program has set in it."""

    def __init__(self, script: Script, args: Args) -> None:
        self.script = script
        self.args = args

    def __reduce__(self) -> tuple:
        script = self.script
        maker = script.find_maker(self.args.env_id)
        spec = None if maker else script.env_spec(self.args)
        # By value, as a lambda or a notebook's class cannot be imported.
        settings = cloudpickle.dumps((maker, spec, script.WRAPPERS, script.INFO_KEYS))
        return unpack_task, (script.make_env, replace(self.args, env_id=str(self.args.env_id)), settings)


def unpack_task(function_of_script: Callable, args: Args, settings: bytes) -> Task:
    script: Any = SimpleNamespace(**function_of_script.__globals__)
    maker, spec, script.WRAPPERS[:], script.INFO_KEYS[:] = pickle.loads(settings)
    if maker:
        args.env_id = script.Maker(args.env_id)
        args.env_id.function = maker
    else:
        gym.registry[spec.id] = spec
    return Task(script, args)


class Failure(NamedTuple):
    """An error in a worker."""

    kind: str
    message: str
    trace: str
    pickled: bytes | None  # None for a script's own errors, whose class may have another path in the run

    @classmethod
    def of(cls, error: Exception, script: Script) -> Self:
        pickled = None
        if not isinstance(error, script.EnvError | script.UsageError):
            try:
                pickled = pickle.dumps(error)
                pickle.loads(pickled)
            except Exception:
                pickled = pickle.dumps(RuntimeError(repr(error)))
        return cls(type(error).__name__, str(error), "".join(traceback.format_exception(error)), pickled)

    def as_error(self, script: Script) -> Exception:
        if self.pickled is None:
            return getattr(script, self.kind, script.EnvError)(self.message)
        error = pickle.loads(self.pickled)
        error.__cause__ = ChildProcessError(f"in a worker:\n{self.trace}")
        return error
