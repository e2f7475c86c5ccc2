"""tools/sync.py."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, Folder, Script, every_script
from in_process import call
from stored import released_script, stored

from onefile_rl.sync import main

SOURCE = (ROOT / "ppo.py").read_text()
EDITED = SOURCE.replace("# discount;", "# facteur d'actualisation, γ;")
STALE = EDITED.replace("Evaluation: return", "Score:")


def sync(*arguments, code=0):
    return "".join(call(main, *map(Path, arguments), code=code))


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
        (STALE.replace("def diagnose(", "def say("), "replace say"),
        (STALE.replace("import math\n", "import math\nfrom math import fsum as fmean\n"), "replace fmean"),
        (STALE.replace("    eval_greedy:", "    greedy:"), "needs eval_greedy"),
        (STALE.replace("check_signals()\n", "mine()\n", 1) + "def mine(): pass\n", "uses mine"),
        (
            STALE.replace("    # -- Algorithm", "    mine: int = 0\n    # -- Algorithm") + "def f(args): args.mine\n",
            "reads mine",
        ),
        ("def (\n" + STALE, "bad.py, line 1"),
        (None, "bad.py"),
    ],
    ids=[
        "released",
        "two fences",
        "renamed",
        "clash",
        "import",
        "flag",
        "name below",
        "flag below",
        "broken",
        "missing",
    ],
)
def test_one_bad_file_changes_none(text, message):
    Path("good.py").write_text(STALE)
    if text:
        Path("bad.py").write_text(text)
    before = Folder(".").contents()
    assert message in sync("good.py", "bad.py", code=2) and Folder(".").contents() == before


@every_script
def test_a_released_copy_trains_as_it_did_and_is_told_what_needs_the_package(script):
    copy = Script(shutil.copy(released_script(script.name), "mine.py"))
    flags = script.small(), "--env-id Pendulum-v1 --lstm-size 4 --eval-episodes 1", {"max_episode_steps": 8}
    before = copy.train(*flags).checkpoint()["agent"]
    output = sync(copy.path)
    assert "--compile" in output and "stagger=True" in output and sync("--check", copy.path) == ""
    after = copy.train(*flags)
    torch.testing.assert_close(after.checkpoint()["agent"], before, rtol=1e-4, atol=1e-5)
    assert "Warning" not in after.output + script.run("--eval-only --run-dir", after.path).output


def test_an_import_that_the_plumbing_has_dropped_moves_above_the_fence():
    source = released_script("ppo").read_text()
    uses = "    agent = make_agent(args)\n    gc.collect()\n    print(textwrap.shorten('a  b', 9), astuple(args)[0])\n"
    Path("mine.py").write_text(source.replace("    agent = make_agent(args)\n", uses))
    sync("mine.py")
    assert "a b CartPole-v1" in Script("mine.py").train(Script(ROOT / "ppo.py").small()).output
