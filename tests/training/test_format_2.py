"""Runs that release 0.2.0 stored, and the answers that it gave with them. store_format_2.py made them."""

import importlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import Folder
from store_format_2 import RUNS, map_leaves, read_answers
from stored import released_module, released_script, stored

each_run = pytest.mark.parametrize("name", RUNS)
CLOSE = dict(rtol=1e-4, atol=1e-5)


def opened(name):
    """A copy of the run, and today's version of its script."""
    run = Folder(shutil.copytree(stored(2) / name, "run"))
    return run, importlib.import_module(RUNS[name][0])


def train(script, flags):
    return script.train(script.parse_args(f"{flags} --no-cuda".split()))


def check_actions(script, folder, answers):
    policy = script.load_policy(folder)
    actions = []
    for step in answers:
        if step["start"]:
            policy.reset()
        actions.append(policy(**step["arguments"]))
    expected = [step["action"] for step in answers]
    torch.testing.assert_close(map_leaves(np.asarray, actions), map_leaves(np.asarray, expected), **CLOSE)


def check_evaluation(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], err_msg=key, **CLOSE)


def optimizer_states(run):
    return {key: part["state"] for key, part in run.checkpoint().items() if "optimizer" in key}


def test_every_stored_run_is_tested():
    assert {path.parent.name for path in stored(2).glob("*/checkpoint.pt")} == set(RUNS)


@each_run
def test_it_gives_the_same_actions_before_and_after_it_is_saved_again(name):
    run, script = opened(name)
    answers = read_answers(run.path)
    check_actions(script, run.path, answers)

    written_at = (run.path / "checkpoint.pt").stat().st_mtime
    train(script, "--run-dir run")
    assert (run.path / "checkpoint.pt").stat().st_mtime > written_at
    check_actions(script, run.path, answers)


@each_run
def test_it_repeats_its_evaluation(name):
    run, script = opened(name)
    expected = run.json("eval")
    (run.path / "eval.json").unlink()
    check_evaluation(train(script, "--run-dir run --eval-only"), expected)
    check_evaluation(run.json("eval"), expected)


@each_run
def test_adams_moments_are_restored(name):
    """The run is finished, so it saves what it has restored."""
    run, script = opened(name)
    expected = optimizer_states(run)
    assert expected and all(expected.values())
    train(script, "--run-dir run --eval-episodes 1")
    assert run.checkpoint()["args"]["eval_episodes"] == 1
    torch.testing.assert_close(optimizer_states(run), expected, rtol=0, atol=0)


@each_run
def test_it_continues_as_the_release_would_and_keeps_its_history(name):
    run, script = opened(name)
    rows = (run.path / "episodes.csv").read_text()
    budget = run.step() + 40
    train(script, f"--run-dir run --total-timesteps {budget}")
    assert run.step() >= budget
    assert (run.path / "episodes.csv").read_text().startswith(rows)

    filename = f"{script.__name__}.py"
    assert (run.path / filename).read_bytes() == released_script(filename).read_bytes()

    # A moment that was restored to the wrong weight shows here.
    expected = Folder(shutil.copytree(stored(2) / name, "expected"))
    train(released_module(script.__name__), f"--run-dir expected --total-timesteps {budget}")
    torch.testing.assert_close(run.checkpoint()["agent"], expected.checkpoint()["agent"], **CLOSE)
    np.testing.assert_allclose(run.episodes()[:, :3], expected.episodes()[:, :3], **CLOSE)


@each_run
def test_it_starts_a_new_run(name):
    run, script = opened(name)
    before = run.contents()
    args = script.parse_args("--run-dir run --no-cuda".split())
    script.train(replace(args, run_dir="new", init_from="run", total_timesteps=1, learning_rate=0.0))
    assert 0 < Folder("new").step() <= 64
    assert run.contents() == before

    # With no learning rate, only the running statistics move.
    old = run.checkpoint()["agent"]
    new = Folder("new").checkpoint()["agent"]
    weights = [key for key in old if "weight" in key or "bias" in key]
    assert weights and all(torch.equal(new[key], old[key]) for key in weights)


def test_the_best_agent_gives_the_same_actions_and_evaluation():
    run, script = opened("best")
    best = Folder(run.path / "best")
    assert best.step() < run.step()
    check_actions(script, best.path, read_answers(best.path))
    expected = best.json("eval")
    check_evaluation(train(script, "--run-dir run/best --eval-only"), expected)


def test_the_best_agent_starts_a_new_run():
    run, script = opened("best")
    flags = "--env-id Pendulum-v1 --num-envs 4 --num-steps 8 --total-timesteps 1 --eval-episodes 0"
    train(script, f"{flags} --init-from run/best --learning-rate 0 --run-dir new")
    expected = Folder(run.path / "best").checkpoint()["agent"]["policy_layer.weight"]
    assert torch.equal(Folder("new").checkpoint()["agent"]["policy_layer.weight"], expected)


def test_continuing_keeps_the_evaluations_and_an_unbeaten_best_agent():
    run, script = opened("best")
    best = Folder(run.path / "best")
    before = best.contents()
    rows = (run.path / "evals.csv").read_text().splitlines()
    train(script, f"--run-dir run --total-timesteps {run.step() + 40}")
    *old_rows, new_row = (run.path / "evals.csv").read_text().splitlines()
    assert old_rows == rows
    assert new_row.startswith(f"{run.step()},")
    assert best.contents() == before
