"""Reads the tuner's --space and --envs."""

import argparse
import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from onefile_rl.launch.flags import flag_name, parse_json


class Range(NamedTuple):
    low: float  # both bounds are whole numbers, or neither is
    high: float
    log: bool


class Task(NamedTuple):
    """An environment, with the returns that score 0 and 1."""

    env_id: str | None = None  # None: as the script's flags say
    low: float = 0
    high: float = 1

    def normalize(self, mean_return: float) -> float:
        return (mean_return - self.low) / (self.high - self.low)


def read_value(word: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(word) if math.isfinite(float(word)) else word
    return {"true": True, "false": False}.get(word.lower(), word)


def read_range(text: str) -> Range:
    bounds = [read_value(word) for word in text.removesuffix(":log").split(":")]
    if len(bounds) != 2 or not all(type(bound) in (int, float) for bound in bounds):
        raise ValueError("a range is two numbers, as LOW:HIGH")
    low, high = bounds if type(bounds[0]) is type(bounds[1]) else map(float, bounds)
    if low >= high:
        raise ValueError("LOW must be below HIGH")
    if text.endswith(":log") and low <= 0:
        raise ValueError("a log range must be above 0")
    return Range(low, high, log=text.endswith(":log"))


def read_choices(text: str) -> list[str]:
    """Each as JSON text, since Optuna cannot store lists and objects."""
    if text.startswith(("{", "[", '"')):
        choices = parse_json(f"[{text}]")
    else:
        choices = [[read_value(word) for word in choice.split()] for choice in text.split(",")]
        if not all(choices):
            raise ValueError("a value is missing")
        if max(map(len, choices)) == 1:  # they are not lists
            choices = [value for (value,) in choices]
    return list(dict.fromkeys(map(json.dumps, choices)))


def space_axis(text: str) -> tuple[str, Range | list[str]]:
    name, _, values = text.partition("=")
    is_range = re.match(r"[-+.\d][^,]*:|[^,{\[\"]*:[^,]*$", values)  # ids and JSON have colons too
    try:
        if not flag_name(name):
            raise ValueError("the flag is missing")
        return flag_name(name), read_range(values) if is_range else read_choices(values.strip())
    except ValueError as error:
        examples = "learning-rate=1e-5:1e-2:log, num-steps=16:256 or gamma=0.98,0.99"
        raise argparse.ArgumentTypeError(f"{text:.80}: {error}. It should look like {examples}") from error


def read_task(text: str) -> Task:
    env_id, _, returns = text.rpartition("=")
    with suppress(ValueError):
        low, high, log = read_range(returns)
        if env_id and not log:
            return Task(env_id, low, high)
    raise argparse.ArgumentTypeError(f"{text} should be ID=LOW:HIGH with LOW below HIGH, like Pendulum-v1=-1200:-150")
