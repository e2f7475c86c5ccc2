"""Runs that the release stored, and the answers that it gave with them. store_format_1.py made most of them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import ROOT, Folder, Script

STORED = ROOT / "tests/data/format-1"
NETWORKS = sorted(path.parent.name for path in STORED.glob("*/answers.npz"))
each_network = pytest.mark.parametrize("name", NETWORKS)


def opened(name):
    """A copy of the run, today's version of its script, and the answers."""
    run = Folder(shutil.copytree(STORED / name, "run"))
    return run, Script(ROOT / run.checkpoint()["progress"]["script"]), np.load(run.path / "answers.npz")


@torch.no_grad()
def check_answers(module, args, answers):
    agent = module.make_agent(args)
    module.Checkpoint(args, agent)
    kwargs = args.env_kwargs | {"observations": answers["observations"].item()}
    vector = module.make_envs(replace(args, env_id="probes:Playback-v0"), [1], kwargs)
    envs, state, values, entropies = module.Envs(vector, args, torch.device("cpu")), agent.initial_state(1), [], []
    envs.reset()
    while len(values) < 12:
        policy, features, state = agent(envs.observe() | {"state": state})
        if envs.step(policy.mode)["valid"]:
            values.append(agent.values(features)["value"].item())
            entropies.append(policy.entropy().item())
    actual = dict(actions=vector.get_attr("actions")[0], values=values, entropies=entropies)
    for key, numbers in actual.items():
        assert np.array(numbers) == pytest.approx(answers[key], rel=1e-5, abs=1e-6), key


def test_ten_kinds_of_network_are_stored():
    assert len(NETWORKS) == 10


@each_network
def test_it_gives_the_same_actions_and_values_before_and_after_it_is_saved_again(name):
    run, script, answers = opened(name)
    args = script.module.parse_args("--run-dir run --no-cuda".split())
    check_answers(script.module, args, answers)
    script.module.train(args)
    assert run.checkpoint()["format"] == 2
    check_answers(script.module, args, answers)


@each_network
def test_it_evaluates_and_starts_a_new_run(name):
    run, script, answers = opened(name)
    before, expected = run.contents(), run.json("eval")
    args = script.module.parse_args("--run-dir run --no-cuda".split())
    assert script.module.train(replace(args, eval_only=True)) == expected
    args = replace(args, run_dir="new", init_from="run", total_timesteps=1)
    check_answers(script.module, args, answers)
    assert 0 < script.module.train(args)["global_step"] <= 64 and run.contents() == before


@each_network
def test_each_adam_moment_stays_with_its_weight(name):
    run, script, answers = opened(name)
    old, args = run.checkpoint(), script.module.parse_args("--run-dir run --no-cuda".split())
    agent, order = script.module.make_agent(args), answers["weights"].tolist()
    optimizers = {key: torch.optim.Adam(agent.parameters(), fused=True) for key in old if "optimizer" in key}
    script.module.Checkpoint(args, agent, **optimizers)

    def without_gate_input(key, x):
        return x[:, :-1] if key.endswith("weight_ih_l0") and x.ndim else x

    for weight in agent.parameters():
        # Found by value, so that this shares no table of names with the migration. An LSTM's two biases are equal.
        keys = [key for key in order if torch.equal(without_gate_input(key, old["agent"][key]), weight)]
        assert len(keys) == 1 or len(keys) == 2 and all("lstm.bias" in key for key in keys)
        for part, optimizer in optimizers.items():
            state = old[part]["state"].get(order.index(keys[0]), {})
            expected = {kind: without_gate_input(keys[0], x) for kind, x in state.items()}
            torch.testing.assert_close(optimizer.state.get(weight, {}), expected, rtol=0, atol=0)
            assert all(x.stride() == weight.stride() for x in optimizer.state.get(weight, {}).values() if x.ndim)


@each_network
def test_it_continues_and_keeps_a_script_that_can_open_it(name):
    run, script, _ = opened(name)
    rows, step, first_script = run.episodes(), run.step(), (run.path / script.path.name).read_bytes()
    script.module.train(script.module.parse_args(f"--run-dir run --total-timesteps {step + 150}".split()))
    assert (run.episodes()[: len(rows)] == rows).all() and len(run.episodes()) > len(rows)
    assert (run.path / script.path.name).read_bytes() == first_script
    assert (run.path / run.checkpoint()["progress"]["script"]).read_bytes() == script.path.read_bytes()


def test_another_script_evaluates_it_without_its_auxiliary_layer():
    shutil.copytree(STORED / "ppg", "run")
    Script(ROOT / "ppo.py").run("--run-dir run --eval-only --eval-greedy --eval-episodes 20")
    assert Folder("run").json("eval")["returns"] == [1] * 20


def test_a_stored_format_1_run_resumes_and_evaluates(script):
    stored = "ppo" if script.name == "ppo_multigpu" else script.name
    run = Folder(shutil.copytree(STORED / stored, "run"))
    step, rows = run.step(), run.episodes()
    script.run("--run-dir run --eval-only --eval-greedy --eval-episodes 20")
    assert run.json("eval")["returns"] == [1] * 20
    script.run(f"--run-dir run --total-timesteps {step + 200}")
    assert (run.episodes()[: len(rows)] == rows).all() and run.episodes()[len(rows) :, 1].mean() > 0.9
    assert run.chart("charts/SPS")[0, 0] <= step < run.chart("charts/SPS")[-1, 0]
