"""What holds for every patch in recipes/: it applies, its command runs, and its run is a run like any other."""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from copies import PLAIN, RECIPES, apply, edited, imported, patched
from harness import ROOT, Folder, Job, Script, trained

PAGE = (ROOT / "docs/modifying.md").read_text()
FLAGS = {
    "gru": "--lstm-size 4",
    "transformer": "--lstm-size 4 --window 3",
    "entity-encoder": "--env-id examples.forage:Forage",
    "mirror": "--mirror-obs 1 -2 -3 --mirror-action -1",
    "pqn": "--env-id CartPole-v1",
}
COMBINING = [name for name in RECIPES if name != "pqn"]


@pytest.mark.filterwarnings("ignore:.*Overriding environment")  # the heads import the probes by another name
@pytest.mark.parametrize("name", RECIPES)
def test_the_commands_at_its_head_run_and_continue(name):
    head = (ROOT / f"recipes/{name}.patch").read_text().partition("\n--- ")[0]
    first, *others = map(shlex.split, re.findall(r"(?m)^    (\S.*)", head.replace("\\\n", "")))
    assert first == f"patch -o my_ppo.py ppo.py recipes/{name}.patch".split() and others
    module = imported(patched(name)).module
    for (_, _, *flags), steps in itertools.product(others, (1, 200)):
        small = f"--total-timesteps {steps} --num-steps 8 --update-epochs 1 --eval-episodes 0".split()
        assert module.train(module.parse_args(["--run-dir", "run", *flags, *small]))["global_step"] >= steps


def test_each_applies_cleanly_and_any_two_apply_unless_the_manual_says_otherwise():
    stale = [name for name in RECIPES if re.search("fuzz|FAILED", apply(name).stdout)]
    assert not stale, "ppo.py has changed around these: run tools/refresh_recipes.py"
    assert sorted(re.findall(r"\(\.\./recipes/([\w-]+)\.patch\) \|", PAGE)) == RECIPES
    clashes = {frozenset(pair) for pair in itertools.permutations(COMBINING, 2) if apply(*pair).returncode}
    assert clashes == set(map(frozenset, re.findall(r"`([\w-]+)`\swith\s`([\w-]+)`", PAGE)))


def test_the_patches_are_made_again_after_a_change_and_a_conflict_waits():
    def refresh():
        return subprocess.run([sys.executable, "tools/refresh_recipes.py"]).returncode

    for folder in "recipes", "tools":
        shutil.copytree(ROOT / folder, folder, symlinks=True)
    shutil.copy(PLAIN.path, ".")
    for command in "init", "add ppo.py", "-c user.name=test -c user.email=test@localhost commit -m first":
        subprocess.run(["git", *command.split()], check=True)
    near = ("    layers = nn.Sequential()\n", "    layers = nn.Sequential()  # near dropout's line\n")
    expected = patched("dropout", near).path.read_text()
    clash = "# The more pessimistic", "# The lesser"
    edited(near, clash, path="ppo.py")
    replace_the_loss = {"kl-penalty", "pqn"}
    assert refresh() == 1 and {path.stem for path in Path("recipes").glob("*.py")} == replace_the_loss
    for name in replace_the_loss:
        shutil.copy(patched(name, near).path, f"recipes/{name}.py")
    assert refresh() == 0 and Path("recipes/kl-penalty.patch").read_text().startswith("An adaptive")
    subprocess.run("patch --fuzz=0 -o my_ppo.py ppo.py recipes/dropout.patch".split(), check=True)
    assert Path("my_ppo.py").read_text() == expected.replace(*clash)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(RECIPES, key=lambda name: name != "transformer"))
def test_its_run_loads_and_exports(name):
    copy = imported(patched(name))
    run = trained(copy, "--env-id Pendulum-v1", FLAGS.get(name, ""))
    export = Job(ROOT / "tools/export.py", [run, "--out policy.onnx"])
    assert export.wait() == 0, export.output
    policy, session = copy.module.load_policy(run), onnxruntime.InferenceSession("policy.onnx")
    state = {x.name: np.zeros((1, x.shape[1]), np.float32) for x in session.get_inputs() if x.name == "state"}
    for obs in np.random.default_rng(0).uniform(-1, 1, (6, *policy.env_spaces[0].shape)).astype(np.float32):
        action, *memory = session.run(None, {"obs": obs[None]} | state)
        state = dict(zip(state, memory, strict=True))
        np.testing.assert_allclose(action[0], policy(obs), atol=1e-4)


@pytest.mark.exhaustive
def test_any_two_that_apply_also_train():
    for pair in itertools.combinations(COMBINING, 2):
        needs_other_task = "entity-encoder" in pair and {"curriculum", "mirror"} & {*pair}  # those are for Pendulum
        mirrors_memory = "mirror" in pair and {"gru", "transformer"} & {*pair}
        if needs_other_task or mirrors_memory or apply(*pair).returncode:
            continue
        copy = imported(Script("my_ppo.py"))
        flags = ["--env-id Pendulum-v1", *(FLAGS.get(name, "") for name in pair)]
        if "distillation" in pair and not {"gru", "transformer"} & {*pair}:
            flags += ["--distill-steps 64 --teacher", trained(copy, *flags)]
        assert Folder(trained(copy, *flags)).step() >= 96, pair


def test_the_manual_s_map_and_encoder_fit_the_script():
    names = re.findall(r"`(\w+)`", PAGE.partition("| Flags |")[2].partition("\n\n")[0])
    assert {name for name in names if not hasattr(PLAIN.module, name)} == set() and names
    classes = "".join(re.findall(r"(?s)```python\n(class Embedding.*?)```", PAGE))
    changes = ("def train(", classes + "def train("), ("return OneHot(", "return Embedding(")
    copy = imported(edited(*changes))
    weights = Folder(trained(copy, "--env-id Taxi-v4")).checkpoint()["agent"]
    assert weights["encoder.parts.obs.table.weight"].shape == (500, 32)


def test_the_newer_recipes_need_at_most_three_hunks():
    for name in "muon", "impoola", "mirror":
        assert 0 < (ROOT / f"recipes/{name}.patch").read_text().count("\n@@ ") <= 3
