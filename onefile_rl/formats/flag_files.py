"""--flags-from: a run's config.json, or a file of flags and values such as the tuner's best.json."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from onefile_rl.errors import UsageError, warn
from onefile_rl.launch.flags import REMEDY, read_settings
from onefile_rl.protocols import Data

NOT_REPEATED = "run_dir", "eval_only", "old_spaces"
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


@dataclass
class FlagFile:
    flags: Data  # all that the script has, at their defaults where the file lacks them
    chosen: Data  # those that a person or the tuner chose
    config: Data  # the whole file, if it is a run's

    def as_stored(self, sign: Callable[[str], str | None]) -> Data:
        """For `check_trust`: like a checkpoint, the file may name code to import."""
        signature = self.config.get("signature")
        is_own = bool(signature) and signature == sign(json.dumps(self.config["args"]))
        return {"args": self.flags, "is_own": is_own}

    def filled_in(self, wanted: Data, script_hash: str) -> Data:
        """What the run's preset filled in. Nothing if another task or preset is `wanted`."""
        is_same_task = wanted["env_id"] == self.flags["env_id"] and wanted["preset"] in (None, self.flags["preset"])
        if not (self.config and is_same_task):
            return {}
        if self.config.get("script_hashes") != [script_hash]:
            warn("another script, or another version of this one, trained the run of --flags-from")
        if self.config.get("earlier_budgets"):
            warn("the run of --flags-from was given a new budget midway, so this one has another schedule")
        # The name follows the script, and the record of `mask_actions` only says whether there was a mask.
        flags = {name: x for name, x in self.flags.items() if name not in ("exp_name", "mask_actions")}
        if "script_hashes" not in self.config:  # a run of format 1 or 2 takes no mask unless it is asked to
            flags["mask_actions"] = self.config["args"].get("mask_actions", False)
        return flags


def read_flag_file(path: Any, marks: dict[str, list], defaults: Data) -> FlagFile:
    """`marks` holds all that is inside each flag's type."""
    content = read_settings(Path(path))
    config = content if "args" in content else {}
    written = config.get("args", content)
    if not isinstance(written, dict) or not isinstance(config.get("given"), list | None):
        raise UsageError(f"{path} does not map flags to values: {REMEDY}")

    flags = {}
    for key, value in written.items():
        name = key.lstrip("-").replace("-", "_")
        if name in NOT_REPEATED:
            continue
        if name not in defaults:
            raise UsageError(f"{path} sets {key}, which is no flag of this script: use the script that it was made for")
        try:
            flags[name] = read_value(value, marks[name], takes_list=isinstance(defaults[name], tuple))
        except TypeError as error:
            raise UsageError(f"{path} sets {key} to {json.dumps(value):.200}: it must be {error}") from None
    given = flags if config.get("given") is None else config["given"]
    return FlagFile(defaults | flags, {name: x for name, x in flags.items() if name in given}, config)


def read_value(value: Any, marks: list, takes_list: bool) -> Any:
    """Raises a TypeError that names the kinds of value which the flag takes. The script checks its range."""
    if takes_list and isinstance(value, list):
        return [read_value(entry, marks, takes_list=False) for entry in value]
    containers = [get_origin(mark) or mark for mark in marks]
    if dict in containers and not isinstance(value, dict):
        raise TypeError("a JSON object")
    if dict in containers or list in containers:
        return value
    kinds = [kind for kind in KIND_NAMES if kind in marks]
    if Any in marks or any(isinstance(mark, str) and mark != "free" for mark in marks):  # an id, or a choice
        kinds.append(str)
    if not kinds or Path in marks:  # a flag of the user's own, of another type
        return value
    if value == "None" and NoneType in kinds:  # as the tuner writes it
        return None
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if type(value) in kinds or (is_whole and (int in kinds or float in kinds)):
        return value
    raise TypeError(" or ".join(KIND_NAMES[kind] for kind in kinds))
