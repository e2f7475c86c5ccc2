"""A job is one run of a script: its command, its folder and its log."""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(eq=False)
class Job:
    script: Path
    flags: list[str]
    folder: Path
    exit_code: int | None = None

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def last_lines(self) -> str:
        """The end of the output of its latest start, without the box that tyro draws round an error."""
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        latest = re.split(r"(?m)^\$ .*", text)[-1]  # each start is logged with its command
        lines = [line.strip("│╭╮╰╯─ ") for line in latest.splitlines()]
        return "\n".join([f"    {line}" for line in lines if line][-8:])

    def mark_finished(self) -> None:
        (self.folder / "sweep.json").write_text(json.dumps(self.flags))

    def is_finished(self) -> bool:
        """Whether a sweep finished it with these very flags. With any others, the script decides what to do."""
        mark = self.folder / "sweep.json"
        return (self.folder / "summary.json").exists() and mark.exists() and mark.read_text() == json.dumps(self.flags)


def folder_name(settings: dict[str, str]) -> str:
    """Readable where it can be, and always different for different settings."""
    text = ",".join(f"{name}={value}" for name, value in sorted(settings.items()))
    name = re.sub(r"[^A-Za-z0-9.,=+-]", "_", text)[:150]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


@functools.cache
def is_installed() -> bool:
    """Whether a new Python process imports this very package, from any folder."""
    program = "import onefile_rl, os; print(os.path.realpath(onefile_rl.__path__[0]))"
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    return result.stdout.strip() == str(PACKAGE)


def import_variables(script: Path) -> dict[str, str]:
    """The environment variables with which a script finds the package. Only a clone that is not installed needs any."""
    if (script.resolve().parent / PACKAGE.name).is_dir() or is_installed():
        return {}
    folders = [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def shell_line(command: list[str]) -> str:
    """A job's command as a line that the user can paste."""
    variables = [f"{name}={value}" for name, value in import_variables(Path(command[1])).items()]
    return shlex.join(["env", *variables, *command] if variables else command)
