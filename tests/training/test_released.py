"""Runs that the release stored, and the answers that it gave with them. store_format_1.py made most of them."""

import itertools
import shutil
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
from format_1 import NETWORKS, each_network, opened
from harness import ROOT, Folder, Script, open_vector
from stored import stored


@torch.no_grad()
def check_answers(module, args, answers):
    agent = module.make_agent(args)
    module.Checkpoint(args, agent)
    kwargs = args.env_kwargs | {"observations": answers["observations"].item()}
    vector = open_vector(module, replace(args, env_id="probes:Playback-v0", env_kwargs=kwargs), [1])
    envs = module.start_envs(vector, args, torch.device("cpu"))
    state, values, entropies = agent.initial_state(1), [], []
    while len(values) < 12:
        policy, features, state = agent(step := envs.observe() | {"state": state})
        if envs.step(policy.mode)["valid"]:
            values.append(agent.values(features, step["obs"])["value"].item())
            entropies.append(policy.entropy().item())
    actual = dict(actions=vector.get_attr("actions")[0], values=values, entropies=entropies)
    for key, numbers in actual.items():
        assert np.array(numbers) == pytest.approx(answers[key], rel=1e-5, abs=1e-6), key


def test_ten_kinds_of_network_are_stored():
    assert len(NETWORKS) == 10
    assert sorted(path.parent.name for path in stored(1).glob("*/answers.npz")) == NETWORKS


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
    shutil.copytree(stored(1) / "ppg", "run")
    Script(ROOT / "ppo.py").run("--run-dir run --eval-only --eval-greedy --eval-episodes 20")
    assert Folder("run").json("eval")["returns"] == [1] * 20


def test_a_stored_format_1_run_resumes_and_evaluates(script):
    name = "ppo" if script.name == "ppo_multigpu" else script.name
    run = Folder(shutil.copytree(stored(1) / name, "run"))
    step, rows = run.step(), run.episodes()
    script.run("--run-dir run --eval-only --eval-greedy --eval-episodes 20")
    assert run.json("eval")["returns"] == [1] * 20
    script.run(f"--run-dir run --total-timesteps {step + 200}")
    assert (run.episodes()[: len(rows)] == rows).all() and run.episodes()[len(rows) :, 1].mean() > 0.9
    assert run.chart("charts/SPS")[0, 0] <= step < run.chart("charts/SPS")[-1, 0]


ENV = """import gymnasium as gym, numpy as np, probes

class Env(probes.Probe):
    observation_space = gym.spaces.Dict(
        frames=gym.spaces.Box(0, 255, (2, 32, 32, 3), np.uint8),
        grey=gym.spaces.Box(0, 255, (40, 40), np.uint8),
        offset=gym.spaces.Box(2e7, 2e7 + 9, (2,), np.float64),
        constant=gym.spaces.Box(1000.1, 1000.1, (1,), np.float64),
        state=gym.spaces.Discrete(2000),
    )
    action_space = gym.spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 0.5]))
    observe = probes.Random.observe

    def outcome(self, action):
        return action @ [1, 3], self.t == 5

gym.register("Env-v0", Env)
"""


@pytest.mark.slow
def test_spaces_that_are_now_read_otherwise_act_as_they_did():
    """An evaluation's returns are sums of its actions, so they show any change."""
    Path("changed.py").write_text(ENV)
    released, script = Script(stored(1) / "ppo-box/ppo.py"), Script(ROOT / "ppo.py")
    flags = script.small(), "--env-id changed:Env-v0 --hidden-size 4 --eval-episodes 3 --eval-greedy"
    run = released.train(*flags, "--learning-rate 0.02")
    expected = pytest.approx(run.json("eval")["returns"], abs=1e-5)
    assert len(set(run.json("eval")["returns"])) == 3
    assert script.train("--eval-only", folder=run.path).json("eval")["returns"] == expected
    assert script.train(folder=run.path).json("eval")["returns"] == expected
    assert script.train("--eval-only", folder=run.path).json("eval")["returns"] == expected
    assert "network       mlp," in script.train(*flags, "--init-from", run.path).output
    assert "network       mlp + nature + small," in script.train(*flags).output


def fix_the_noise():
    """The release drew a rollout's noise at once, and today's scripts draw it step by step."""
    noise = itertools.cycle(torch.randn(97, 4, 4, generator=torch.Generator().manual_seed(0)))
    randperm = torch.randperm
    torch.randn_like = lambda x: next(noise)
    torch.randn = lambda steps, *_: torch.stack([next(noise) for _ in range(steps)]) if steps else torch.zeros(0, 4)
    torch.randperm = lambda n: randperm(n, generator=torch.Generator().manual_seed(n))
    torch.optim.Adam.__init__ = partialmethod(torch.optim.Adam.__init__, eps=1e-5)  # 1e-8 scales up rounding errors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo-box", "ppg-detach", "a2c-lstm"])
@pytest.mark.parametrize("lstm_size", [0, 4])
def test_with_the_same_noise_it_learns_what_the_release_did(name, lstm_size):
    (path,) = (stored(1) / name).glob("*.py")
    released, script = Script(path), Script(ROOT / path.name)
    kwargs = {"action": "box", "max_episode_steps": 5}  # so that episodes end in both ways
    flags = script.small(), f"--env-id probes:Random-v0 --lstm-size {lstm_size} --norm-adv", kwargs
    start = released.train(*flags, "--total-timesteps 1")
    # The presets have moved since, so today's script is given the release's.
    then = {key: start.json("config")["args"][key] for key in ("learning_rate", "gamma", "gae_lambda", "ent_coef")}
    then = script.optional(**then), "--no-stagger", "--no-recompute-adv" * (script.name != "a2c_gae")
    old, new = (
        each.train(*flags, *more, "--total-timesteps 200 --init-from", start.path, prepare=fix_the_noise)
        for each, more in ((released, ()), (script, then))
    )
    old, new, start = (script.module.read_checkpoint(run.path)["agent"] for run in (old, new, start))
    torch.testing.assert_close(*({key: x[key] for key in x if "moments" not in key} for x in (new, old)))
    assert (new["policy_layer.weight"] - start["policy_layer.weight"]).abs().max() > 1e-3
