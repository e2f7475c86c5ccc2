"""The four scripts agree, and tools/sync.py keeps them so."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from harness import ROOT, SCRIPTS, Folder

EDITS = [
    ("import math\n", "import math\nimport numbers\n"),
    ("# the root of every random stream\n", "# la graine, γ\n    mine: int = 0  # a new flag\n"),
    ("    tf32: Free[bool] = True", "    # a comment above\n    tf32: Free[bool] = False"),
    ("gain = 6**-0.25", "gain = 0.5"),
    ("\n\ndef as_flag(", "\n\n@cache\ndef as_option("),
    ("\n\n\ndef try_flags(", "\n\n\nNEW = 1\n\n\ndef try_flags("),
    ("\n\n\nclass GaussianHead(", "\n\n    def added(self):\n        pass\n\n\nclass GaussianHead("),
    ("\n\n\ndef start_wandb(", "\n\n    def added(self):\n        pass\n\n\ndef start_wandb("),
]


@pytest.fixture(autouse=True)
def clone():
    Path("tools").mkdir()
    for name in "tools/sync", *SCRIPTS:
        shutil.copy(ROOT / f"{name}.py", f"{name}.py")


def sync(*arguments, code=0):
    result = subprocess.run([sys.executable, "tools/sync.py", *arguments], capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def statements(text):
    return [line for line in text.splitlines() if line]


def test_changed_new_and_removed_definitions_reach_the_other_three():
    assert sync("--check") == sync() == ""
    expected = {name: Path(f"{name}.py").read_text() for name in SCRIPTS}
    for old, new in EDITS:
        assert old in expected["ppo"]
        expected = {name: text.replace(old, new) for name, text in expected.items()}
    Path("ppo.py").write_text(expected["ppo"])
    before = Folder(".").contents()
    assert sync("--check", code=1).count("Residual.__init__") == 3 and Folder(".").contents() == before
    assert "def as_flag(" in sync() and sync("--check") == ""
    for name, text in expected.items():
        assert sorted(statements(Path(f"{name}.py").read_text())) == sorted(statements(text))
    assert Path("a2c_gae.py").read_text() == expected["a2c_gae"]


def test_a_listed_definition_that_no_longer_differs_is_named():
    (line,) = re.findall(r"(?m)^    gamma: .*", Path("ppo.py").read_text())
    Path("ppg.py").write_text(re.sub(r"(?m)^    gamma: .*", line, Path("ppg.py").read_text()))
    assert "Args.gamma" in sync("--check", code=1)


def test_a_copy_is_left_as_it_is_and_told_how_to_upgrade():
    shutil.copy("ppg.py", "mine.py")
    before = Folder(".").contents()
    (message,) = sync("mine.py", code=2).splitlines()
    assert "Upgrading a copy" in message and Folder(".").contents() == before


def test_inline_metadata_matches_the_project(script):
    block = re.match(r"# /// script\n(.*?)# ///", script.path.read_text(), re.DOTALL)[1]
    inline, project = tomllib.loads(re.sub(r"(?m)^# ", "", block)), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert inline == {key: project["project"][key] for key in ("requires-python", "dependencies")}
