"""Finds the flags that a copy has added. An idea behind one is not checked unless the flag is given."""

import ast
from typing import Any

from onefile_rl.check.probes import ENVS
from onefile_rl.check.runs import Copy, words
from onefile_rl.launch.jobs import PACKAGE, SCRIPTS
from onefile_rl.source import declared_flags


def own_flags(script: Copy) -> dict[str, Any]:
    """With their values, from one short run. They are those that the nearest of the four scripts lacks."""
    run = script.train(f"--env-id {ENVS}/Bandit-v0 --total-timesteps 1 --eval-episodes 0")
    flags = run.json("config")["args"]
    stock = [declared_flags(ast.parse((PACKAGE.parent / f"{name}.py").read_bytes())).keys() for name in SCRIPTS]
    nearest = min(stock, key=lambda names: len(names ^ flags.keys()))
    return {name: value for name, value in flags.items() if name not in nearest and name != "old_spaces"}


def note_on_defaults(script: Copy) -> str:
    """Empty if there is nothing to say."""
    given = {word.partition("=")[0].replace("_", "-") for word in words([script.given])}
    flags = {name.replace("_", "-"): value for name, value in own_flags(script).items()}
    left = [f"--{name} ({value})" for name, value in flags.items() if not {f"--{name}", f"--no-{name}"} & given]
    if not left:
        return ""
    remedy = 'To check other values, give them as --script-flags="...".'
    return f"Flags of {script.path.name}'s own that were left at their defaults: {', '.join(left)}. {remedy}"
