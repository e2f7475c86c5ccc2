"""A script's flags, as words of a command line and as JSON."""

import json
import re
from pathlib import Path
from typing import Any

from onefile_rl.errors import UsageError

LIST_FLAGS = "mlp-layers", "critic-obs", "log-info"
REMEDY = 'give a run\'s config.json, or a file like {"learning-rate": 0.001, "norm-obs": true}'


def flag_name(text: str) -> str:
    return text.lstrip("-").replace("_", "-")


def flag_names(words: list[str]) -> list[str]:
    """Those that the words set. Both `--no-x` and `--x=1` set x."""
    return [flag_name(word).partition("=")[0].removeprefix("no-") for word in words if word.startswith("--")]


def flag_words(name: str, value: Any) -> list[str]:
    """The words that give a flag this value, which is text or comes from JSON."""
    if str(value).lower() == "true":
        return [f"--{name}"]
    if str(value).lower() == "false":
        return [f"--no-{name}"]
    if isinstance(value, str) and name in LIST_FLAGS:
        value = value.split()
    items = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in items)]


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({error}): {REMEDY}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} does not map flags to values: {REMEDY}")
    return settings


def read_flags(path: Path) -> list[str]:
    """The words for a JSON file of flags and values, such as the tuner's best.json."""
    settings = read_settings(path)
    if "args" in settings:  # a run's config.json, which the script reads itself
        return ["--flags-from", str(path)]
    if not all(re.fullmatch(r"-*[A-Za-z][\w.-]*", name) for name in settings):
        raise UsageError(f"{path} does not map flags to values: {REMEDY}")
    return [word for name, value in settings.items() for word in flag_words(flag_name(name), value)]
