import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Folder, Script
from stored import stored

SOURCE = (ROOT / "ppo.py").read_text()
EDITED = SOURCE.replace("# discount\n", "# facteur d'actualisation, γ\n")
STALE = EDITED.replace("Evaluation: return", "Score:")


def sync(*arguments, code=0):
    result = subprocess.run([sys.executable, ROOT / "tools/sync.py", *arguments], capture_output=True, text=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_four_scripts_have_one_plumbing():
    assert sync("--check") == ""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_copy_gains_the_plumbing_and_keeps_its_method_and_its_old_text(encoding, newline):
    path, expected = Path("my ppo.py"), EDITED.replace("\n", newline).encode(encoding)
    for number in 1, 2:
        path.write_text(f"{STALE}# edit {number}\n", encoding, newline=newline)
        before = path.read_bytes()
        assert "my ppo.py" in sync("--check", path, code=1) and path.read_bytes() == before
        assert f"my ppo.py.{number}.bak" in sync(path)
        assert path.read_bytes() == expected and Path(f"my ppo.py.{number}.bak").read_bytes() == before
    assert sync(path) == sync("--check", path) == "" and len(Folder(".").contents()) == 3
    assert "Evaluation: return" in Script(path).train(Script(path).small(), "--eval-episodes 1").output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((stored(1) / "ppo-box/ppo.py").read_text(), "has 0 lines"),
        ("# ==== Plumbing\n" + STALE, "has 2 lines"),
        (STALE.replace("class Agent(", "class MyAgent("), "needs Agent"),
        ("def (\n" + STALE, "bad.py, line 1"),
        (None, "bad.py"),
    ],
    ids=["released", "two fences", "renamed", "broken", "missing"],
)
def test_one_bad_file_changes_none(text, message):
    Path("good.py").write_text(STALE)
    if text:
        Path("bad.py").write_text(text)
    before = Folder(".").contents()
    assert message in sync("good.py", "bad.py", code=2) and Folder(".").contents() == before
