"""Asks a script whether it takes a sweep's or a search's flags, before any run starts."""

import ast
import json
import subprocess
import sys
from pathlib import Path

from onefile_rl.launch.jobs import UsageError, run_environment, without_frames

REHEARSAL = Path(__file__).with_name("rehearsal.py")
REFUSED = 2  # the exit code of tyro, and of a script's UsageError

Axis = list[list[str]]  # for each value of one flag, the words that give it


def check_flags(command: list[str], axes: list[Axis], is_remote: bool = False) -> None:
    """Try each value once, and not each combination. `command` is the script and the flags that all runs share."""
    script, *shared = command
    if not can_rehearse(Path(script)):
        return
    commands = []
    for turn in range(max(map(len, axes))):
        commands.append(shared + [word for axis in axes for word in axis[turn % len(axis)]])
    result = subprocess.run(
        [sys.executable, "-P", REHEARSAL, script],
        input=json.dumps({"commands": commands, "is_remote": is_remote}),
        env=run_environment(script),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode == REFUSED:  # any other failure is left for the runs to report
        cause = [line.removeprefix("Error: ") for line in without_frames(result.stderr)]
        problem = f"{script} refuses a flag or a value, so no run was started (--no-check starts them anyway):"
        raise UsageError("\n    ".join([problem, *cause]))


def can_rehearse(script: Path) -> bool:
    """Whether it is built as the four scripts are. Any other program might start its work on being imported."""
    try:
        body = ast.parse(script.read_bytes()).body
    except (SyntaxError, ValueError):
        return False
    functions = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    if not functions >= {"make_agent", "env_spaces", "env_family"}:
        return False
    return ast.unparse(body[-1]).startswith("if __name__ == '__main__':")
