"""Every run that a release stored gives its answers, evaluates, continues and exports. tests/report plots them."""

import importlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import probes
import pytest
import torch
from harness import ROOT, Folder
from stored import DATA, map_leaves, read_answers, unpacked

from onefile_rl.policy import export
from onefile_rl.trees import leaves

CLOSE = dict(rtol=1e-4, atol=1e-5)
RECIPES = "gru", "transformer", "entity-encoder"
UNRELEASED = "format-1/ppo", "format-1/ppg", "format-1/a2c_gae"  # by scripts from before the first release
USUAL = "runs-0.3.0/masks-lstm", "runs-0.3.0/old-spaces", "format-1/ppg-dual-lstm", "format-2/mixed"


def list_runs():
    for archive in "runs-0.4.0", "runs-0.3.0", "format-2", "format-1":
        with tarfile.open(DATA / f"{archive}.tar.xz") as files:
            folders = [Path(name).parent for name in files.getnames() if name.endswith("checkpoint.pt")]
        yield from (f"{archive}/{folder}" for folder in folders if folder.parts[0] not in ("sweep", "study"))


RUNS = list(list_runs())
TRAINED = [name for name in RUNS if name.count("/") == 1]  # and not a best/


@pytest.fixture
def opened(name, monkeypatch, tmp_path):
    """A copy of the run, and today's version of its script."""
    archive, _, folder = name.partition("/")
    monkeypatch.syspath_prepend(unpacked("runs-0.3.0"))  # for frozen_envs
    run = Folder(shutil.copytree(unpacked(archive) / folder, "run"))
    if folder not in RECIPES:
        return run, importlib.import_module(
            run.checkpoint()["progress"]["script"].partition("_format")[0].removesuffix(".py")
        )
    subprocess.run(["patch", "-so", "my_ppo.py", ROOT / "ppo.py", ROOT / f"recipes/{folder}.patch"], check=True)
    return run, export.import_script(tmp_path / "my_ppo.py")


def trusted(run):
    """These runs are not signed with this user's key, so one that names a module needs its id again."""
    return {"env_id": run.checkpoint()["args"]["env_id"]}


def recorded_steps(run):
    """Format 1's answers are for three episodes of four steps, after each of which a final observation is skipped."""
    if (run.path / "answers.pt").exists():
        return read_answers(run.path)
    if not (run.path / "answers.npz").exists():  # these have solved probes:Sign-v0
        return [{"start": True, "arguments": {"obs": np.float32([999 + 2 * cue])}, "action": cue} for cue in (0, 1)]
    answers = np.load(run.path / "answers.npz")
    space = probes.Random(**run.json("config")["args"]["env_kwargs"]).observation_space
    shown = [
        obs
        for index, obs in enumerate(space.from_jsonable(json.loads(answers["observations"].item())))
        if index % 5 < 4
    ]
    rows = enumerate(zip(shown, answers["actions"], strict=True))
    return [{"start": t % 4 == 0, "arguments": {"obs": obs}, "action": action} for t, (obs, action) in rows]


def check_answers(script, run):
    policy = script.load_policy(run.path, **trusted(run))
    for step in recorded_steps(run):
        if step["start"]:
            policy.reset()
        arguments = step["arguments"]
        if "value" in step:
            value = policy.value(arguments["obs"], batched=arguments.get("batched", False))
            np.testing.assert_allclose(value, step["value"], rtol=1e-3, atol=1e-4)
        actual, expected = (map_leaves(np.float64, x) for x in (policy(**arguments), step["action"]))
        torch.testing.assert_close(actual, expected, **CLOSE)


def optimizer_states(script, run):
    return {key: part["state"] for key, part in script.read_checkpoint(run.path).items() if "optimizer" in key}


@pytest.mark.parametrize("name", RUNS)
def test_it_gives_its_answers_and_repeats_its_evaluation(name, opened):
    run, script = opened
    check_answers(script, run)
    before = run.contents()
    result = script.train(script.Args(run_dir="run", eval_only=True, cuda=False, **trusted(run)))
    if run.path / "eval.json" in before:
        stored = script.read_checkpoint("run")
        is_other_script = stored.get("script_hash") != script.SOURCE_HASH  # its evaluation gets a file of its own
        assert run.contents().items() >= before.items() and len(run.contents()) == len(before) + is_other_script
        count = len(run.json("eval")["returns"])
        if stored["is_adapted"]:  # those releases played all episodes in one environment
            count = 1
        if "opponents" not in stored["progress"]:  # random moves are now drawn in another way
            np.testing.assert_allclose(result["returns"][:count], run.json("eval")["returns"][:count], **CLOSE)


@pytest.mark.parametrize("name", TRAINED)
def test_it_continues_whole(name, opened):
    run, script = opened
    step, rows, old = run.step(), (run.path / "episodes.csv").read_text(), run.checkpoint()
    scripts = {path: path.read_bytes() for path in run.path.glob("*.py")}
    moments = optimizer_states(script, run)
    evaluations = "evaluations" in old["progress"] and (run.path / "evals.csv").read_text()

    flags = dict(eval_episodes=1, eval_max_steps=3, cuda=False, **trusted(run))
    script.train(script.Args(run_dir="run", total_timesteps=step, **flags))
    assert run.checkpoint()["format"] == 3 and run.step() == step
    check_answers(script, run)
    torch.testing.assert_close(optimizer_states(script, run), moments, rtol=0, atol=0)
    for key in old["progress"].keys() & {"opponents", "simulator", "id"}:
        assert len(run.checkpoint()["progress"][key]) >= len(old["progress"][key])
    if "evaluations" in old["progress"]:  # the test has changed, so they are set aside
        assert (run.path / f"evals-until-{step}.csv").read_text() == evaluations

    script.train(script.Args(run_dir="run", total_timesteps=step + 1))
    assert run.step() > step and (run.path / "episodes.csv").read_text().startswith(rows)
    assert all(path.read_bytes() == text for path, text in scripts.items())
    assert (run.path / run.json("config")["script"]).read_bytes() == Path(script.__file__).read_bytes()
    changed = {key for key, x in old["args"].items() if run.checkpoint()["args"].get(key, x) != x}
    assert changed <= set(run.json("config")["free"])


@pytest.mark.parametrize("name", [name for name in TRAINED if name.startswith("format-1") and name not in UNRELEASED])
def test_each_of_adam_s_moments_stays_with_its_weight(name, opened):
    """The weights are found by value, so that this shares no table of names with the migration."""

    def without_gate_input(key, x):
        return x[:, :-1] if key.endswith("weight_ih_l0") and x.ndim else x

    run, script = opened
    old, order = run.checkpoint(), np.load(run.path / "answers.npz")["weights"].tolist()
    states = optimizer_states(script, run)
    for index, weight in enumerate(script.load_policy("run", **trusted(run)).agent.parameters()):
        key = next(key for key in order if torch.equal(without_gate_input(key, old["agent"][key]), weight))
        for part, state in states.items():
            expected = {
                kind: without_gate_input(key, x) for kind, x in old[part]["state"].get(order.index(key), {}).items()
            }
            torch.testing.assert_close(state.get(index, {}), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*USUAL, "runs-0.3.0/with-best/best"])
def test_it_starts_a_new_run_that_acts_as_it_did(name, opened):
    run, script = opened
    flags = {key: run.checkpoint()["args"][key] for key in ("env_id", "env_kwargs")}
    flags.update(learning_rate=0.0, total_timesteps=1, num_envs=4, num_steps=2, eval_episodes=0, cuda=False)
    flags.update(pop_art=False)  # it would rescale the critic's last layer
    script.train(script.Args(init_from="run", run_dir="new", **flags))
    old, new = script.read_checkpoint("run"), Folder("new").checkpoint()
    assert new["is_adapted"] == old["is_adapted"] and 0 < new["global_step"] <= 8
    assert all(torch.equal(x, old["agent"][key]) for key, x in new["agent"].items() if key.endswith("weight"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in USUAL else pytest.mark.exhaustive) for x in RUNS])
def test_its_export_gives_its_actions(name, opened, monkeypatch):
    run, script = opened
    chosen = ["--script", script.__file__] if name.endswith(RECIPES) or name in UNRELEASED else []
    monkeypatch.setattr(
        sys, "argv", ["export", "run", "--out", "policy.onnx", "--env-id", *trusted(run).values(), *chosen]
    )
    assert export.main() == 0
    session = onnxruntime.InferenceSession("policy.onnx")
    types = {each.name: np.dtype(each.type[7:-1].replace("float", "float32")) for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    for step in recorded_steps(run):
        arguments = step["arguments"]
        given = {"/".join(map(str, ["obs", *path])): x for path, x in leaves(arguments["obs"]).items()}
        given["action_mask"] = arguments.get("action_mask")
        feed = {key: np.asarray(x, types[key]) for key, x in given.items() if key in types}
        feed = feed if arguments.get("batched") else {key: x[None] for key, x in feed.items()}
        if "state" in types and step["start"]:
            state = np.zeros((len(next(iter(feed.values()))), session.get_inputs()[-1].shape[1]), np.float32)
        results = dict(
            zip(names, session.run(names, feed | ({"state": state} if "state" in types else {})), strict=True)
        )
        state = results.get("next_state")
        for path, expected in leaves(step["action"]).items():
            actual = results["/".join(map(str, ["action", *path]))]
            np.testing.assert_allclose(actual.reshape(np.shape(expected)), expected, rtol=1e-3, atol=1e-3)
