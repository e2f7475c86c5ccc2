"""What holds for every patch in recipes/: it applies, its command runs, and its run is a run like any other."""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from copies import PLAIN, RECIPES, apply, imported, patched, train_with_a_stop
from harness import ROOT, Folder, Job, trained

PAGE = (ROOT / "docs/modifying.md").read_text()
FLAGS = {
    "gru": "--lstm-size 4",
    "transformer": "--lstm-size 4 --window 3",
    "entity-encoder": "--env-id examples.forage:Forage",
    "distillation": "--teacher teacher --distill-steps 64",
}


def flags_for(*names):
    return "--env-id Pendulum-v1", *(FLAGS.get(name, "") for name in names)


@pytest.mark.parametrize("name", RECIPES)
def test_it_changes_only_the_method_and_is_in_the_manual(name):
    ours, theirs = (path.read_text().partition("\n# ==== Plumbing") for path in (PLAIN.path, patched(name).path))
    assert ours[0] != theirs[0] and ours[1:] == theirs[1:]
    assert f"(../recipes/{name}.patch)" in PAGE


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_it_stops_continues_loads_and_exports(name):
    script = patched(name)
    copy = imported(script)
    if name == "distillation":
        shutil.copytree(trained(copy, "--env-id Pendulum-v1"), "teacher")
    run = train_with_a_stop(script, 192, PLAIN.small(), *flags_for(name))
    export = Job(ROOT / "tools/export.py", ["run --out policy.onnx"])
    assert export.wait() == 0, export.output

    policy, session = copy.module.load_policy(run.path), onnxruntime.InferenceSession("policy.onnx")
    space = policy.agent.env_spaces[0]
    space.seed(0)
    state = {x.name: np.zeros((1, x.shape[1]), np.float32) for x in session.get_inputs() if x.name == "state"}
    for _ in range(6):
        obs = space.sample()
        action, *memory = session.run(None, {"obs": obs[None]} | state)
        state = dict(zip(state, memory, strict=True))
        np.testing.assert_allclose(action[0], policy(obs), atol=1e-4)


@pytest.mark.parametrize("name", RECIPES)
def test_the_commands_at_its_head_run(name):
    head = (ROOT / f"recipes/{name}.patch").read_text().partition("\n--- ")[0]
    first, *others = map(shlex.split, re.findall(r"(?m)^    (\S.*)", head.replace("\\\n", "")))
    assert first == f"patch -o my_ppo.py ppo.py recipes/{name}.patch".split() and others
    module = imported(patched(name)).module
    for _, _, *flags in others:
        small = "--total-timesteps 1 --num-steps 8 --update-epochs 1 --eval-episodes 0".split()
        assert module.train(module.parse_args([*flags, *small]))["global_step"] > 0


def test_two_apply_to_one_copy_unless_the_manual_says_otherwise():
    listed = re.findall(r"`([\w-]+)` with `([\w-]+)`", PAGE)
    clashes = {frozenset(pair) for pair in itertools.permutations(RECIPES, 2) if apply(*pair).returncode}
    assert clashes == set(map(frozenset, listed))


@pytest.mark.exhaustive
def test_any_two_that_apply_also_train():
    for pair in itertools.combinations(RECIPES, 2):
        if {*pair} == {"curriculum", "entity-encoder"} or apply(*pair).returncode:  # the first is for Pendulum
            continue
        copy = imported(type(PLAIN)("my_ppo.py"))
        shutil.rmtree("teacher", ignore_errors=True)
        if "distillation" in pair and not {"gru", "transformer"} & {*pair}:
            shutil.copytree(trained(copy, *flags_for(*{*pair} - {"distillation"})), "teacher")
        names = [name for name in pair if name != "distillation" or Path("teacher").exists()]
        assert Folder(trained(copy, *flags_for(*names))).step() >= 96, pair
