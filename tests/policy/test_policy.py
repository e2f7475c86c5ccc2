"""`load_policy`, held against what a run's own evaluation did."""

import importlib
import os
import random
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import named_copy
from diaries import assert_same_action, evaluated_episodes
from drawn import TASK, nested, simple_spaces
from format_1 import each_network, opened
from gymnasium import spaces
from harness import ROOT, Script, Setup, plumbing, trained
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from probes import as_arrays
from stored import stored

import ppo
from onefile_rl.policy import export
from onefile_rl.policy.trained import unpack_space


def check_against_evaluation(script, run, greedy=True, **flags):
    policy = script.module.load_policy(run)
    for episode in evaluated_episodes(script.module, run, eval_greedy=greedy, **flags):
        policy.reset()
        for obs, info, action in episode:
            assert_same_action(policy(obs, greedy, info.get("action_mask")), action)


@pytest.mark.parametrize("lstm_size", [0, 4])
def test_it_acts_as_evaluation_did(script, lstm_size):
    run = trained(script, f"--env-id probes:Random-v0 --lstm-size {lstm_size}", {"obs": "nested", "action": "box"})
    check_against_evaluation(script, run)
    check_against_evaluation(script, run, greedy=False, eval_episodes=1)


@plumbing
@pytest.mark.slow
@settings(max_examples=int(os.environ.get("EXAMPLES", 15)), suppress_health_check=list(HealthCheck))
@given(obs=nested(simple_spaces | st.just(spaces.Discrete(5000))), action=nested(simple_spaces), lstm=st.booleans())
def test_on_drawn_spaces(script, obs, action, lstm):
    TASK.update(obs=obs, action=action, ends=(0, 4), reward=1, log=os.devnull)
    run = trained(script, f"--env-id Witness-v0 --vectorization sync --lstm-size {3 * lstm} --total-timesteps 1")
    check_against_evaluation(script, run)
    assert action.contains(as_arrays(script.module.load_policy(run)(obs.sample(), greedy=False)))


@given(space=nested(simple_spaces))
def test_a_stored_space_is_the_same_space(space):
    torch.save(ppo.pack_space(space), "space")
    restored = unpack_space(torch.load("space", weights_only=True))
    assert restored == space and list(ppo.leaves(restored)) == list(ppo.leaves(space))
    for ours, theirs in zip(ppo.leaves(restored).values(), ppo.leaves(space).values(), strict=True):
        for name in "low", "high", "bounded_below", "bounded_above", "dtype", "shape":
            assert np.array_equal(getattr(ours, name, 0), getattr(theirs, name, 0))


def test_a_dict_keeps_an_order_that_is_not_alphabetical():
    space = spaces.Dict([("z", spaces.Discrete(2)), (1, spaces.Text(3)), ("a", spaces.Discrete(3))])
    assert list(unpack_space(ppo.pack_space(space))) == ["z", 1, "a"]


@plumbing
@pytest.mark.parametrize(
    "flags",
    [
        ["--env-id minigrid:MiniGrid-Empty-5x5-v0", {"max_steps": 5}],
        ["--env-id probes:Random-v0", {"obs": "picture"}],
        ["--env-id masked_envs:Masked-v0 --mask-actions --lstm-size 4", {"space": "mixed", "form": "nested"}],
        ["--env-id masked_envs:Masked-v0 --mask-actions", {"space": "multi", "place": "obs", "form": "tuple"}],
        ["--env-id Taxi-v4 --mask-actions", {"max_episode_steps": 9}],
    ],
    ids=["text", "picture", "nested mask", "mask in obs", "taxi"],
)
def test_other_kinds(script, flags):
    check_against_evaluation(script, trained(script, *flags))


@each_network
def test_a_released_run_gives_the_released_actions(name):
    run, script, answers = opened(name)
    flags, before = run.checkpoint()["args"], run.contents()
    env = gym.make("probes:Playback-v0", observations=answers["observations"].item(), **flags["env_kwargs"])
    policy, actions = script.module.load_policy(run.path), []
    for _ in range(3):
        policy.reset()
        obs, _ = env.reset()
        for _ in range(4):
            actions.append(policy(obs))
            obs, *_ = env.step(actions[-1])
    assert np.array(actions) == pytest.approx(answers["actions"], rel=1e-5, abs=1e-6) and run.contents() == before


@plumbing
def test_it_needs_no_simulator_and_no_privileged_key_and_gives_tensors_for_tensors(script, monkeypatch):
    run = trained(script, "--env-id simulators:Scripted-v0 --critic-obs secret --lstm-size 4")
    monkeypatch.setattr(script.module, "env_family", None)  # the first step to any environment
    action = script.module.load_policy(run)({"clock": torch.zeros(5, 2), "index": torch.ones(5).long()}, batched=True)
    assert (type(action), action.shape, action.dtype) == (torch.Tensor, (5,), torch.int64)


@plumbing
def test_it_disturbs_no_generator_and_draws_fresh_noise(script):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.random(), torch.rand(1).item()

    def use():
        policy = script.module.load_policy(run)
        assert len({policy(np.zeros(3), greedy=False).item() for _ in range(5)}) > 2

    run = trained(script, "--env-id Pendulum-v1")
    assert draws(use) == draws(lambda: None)


@plumbing
def test_a_batch_is_its_rows_and_a_reset_clears_only_those_named(script):
    run, rng = trained(script, "--env-id Pendulum-v1 --lstm-size 4"), np.random.default_rng(0)
    batch, *singles = (script.module.load_policy(run) for _ in range(4))
    for rows in [], [], [1], np.array([True, False, True]), torch.tensor([2]), np.zeros(3, bool):
        batch.reset(rows)
        for row in np.arange(3)[np.asarray(rows) if len(rows) else []]:
            singles[row].reset()
        obs = rng.normal(size=(3, 3))
        assert_same_action(
            batch(obs, batched=True), np.stack([policy(x) for policy, x in zip(singles, obs, strict=True)])
        )
    assert singles[0](obs[0]) != singles[0](obs[0]), "it has no memory"
    with pytest.raises(ValueError, match="remembers 3 episodes, and got 1"):
        batch(obs[0])
    for rows in [0, 0, 1], [0.0, 0.0, 1.0], [True, False], [3]:
        with pytest.raises(ValueError, match="3 booleans, or distinct indices"):
            batch.reset(rows)
    batch.reset()
    assert batch(np.zeros((0, 3)), batched=True).shape == (0, 1)


@plumbing
def test_bad_calls(script):
    pendulum, taxi = (
        script.module.load_policy(trained(script, "--env-id", env)) for env in ("Pendulum-v1", "Taxi-v4 --mask-actions")
    )
    calls = {
        r"shape \(4,\), and the policy takes \(3,\)": lambda: pendulum(np.zeros(4)),
        r"shape \(3, 3\), and the policy takes \(3,\): for a batch": lambda: pendulum(np.zeros((3, 3))),
        r"shape \(3,\), and the policy takes \(1, 3\)": lambda: pendulum(np.zeros(3), batched=True),
        "no array for obs": lambda: pendulum((np.zeros(3), {})),
        "not a finite number": lambda: pendulum([0, np.nan, 0]),
        "needs a discrete action": lambda: pendulum(np.zeros(3), action_mask=[1]),
        "pass action_mask=": lambda: taxi(3),
        "out of range": lambda: taxi(500, action_mask=np.ones(6)),
        "gave 1.5": lambda: taxi(1.5, action_mask=np.ones(6)),
        "size 5, but Discrete.6. needs 6": lambda: taxi(3, action_mask=np.ones(5)),
        "no legal action": lambda: taxi(3, action_mask=np.zeros(6)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert taxi([1, 2], action_mask=np.eye(6)[[4, 2]], batched=True).tolist() == [4, 2]
    assert {taxi(3, action_mask=[0, 0, 0, 0, 0, 1]): "it can be a key"} == {5: "it can be a key"}
    with pytest.raises(script.module.UsageError, match="no checkpoint.pt in nowhere"):
        script.module.load_policy("nowhere")


@pytest.mark.parametrize(("name", "edit"), [("mine", "the loss"), ("ppo", "a layer"), ("ppo", "no weight")])
def test_an_edited_copys_run_loads_quietly_through_that_copy_alone(name, edit, monkeypatch, capsys):
    run = named_copy(f"{name}.py", edit).train(Script(ROOT / "ppo.py").small(), "--env-id Pendulum-v1", folder="run")
    if edit == "a layer":
        with pytest.raises(ppo.UsageError, match=f"{name}.py"):
            ppo.load_policy("run")
    else:
        ppo.load_policy("run")
        assert f"Warning: run/{name}.py" in capsys.readouterr().err
    monkeypatch.syspath_prepend(".")
    shutil.copy(run.path / f"{name}.py", alias := f"copy_{edit.replace(' ', '_')}.py")
    importlib.invalidate_caches()
    check_against_evaluation(Script(alias), run.path, env_kwargs={}, eval_env_kwargs={"max_episode_steps": 3})
    assert ".py" not in capsys.readouterr().err, "it warns of another script"


@pytest.mark.parametrize(("edit", "episodes"), [("no weight", 1), ("the loss", 2)])
def test_a_script_that_may_act_otherwise_leaves_the_runs_score_alone(edit, episodes):
    ours = Script(ROOT / "ppo.py")
    run = named_copy("mine.py", edit).train(ours.small(), "--eval-episodes 1", folder="run")
    assert "Warning: run/mine.py" in ours.run("--run-dir run --eval-only --eval-episodes 2").output
    assert len(run.json("eval")["returns"]) == episodes


def test_a_run_that_goes_on_after_an_edit_keeps_a_script_that_loads_it():
    ours = Script(ROOT / "ppo.py")
    run = ours.train(ours.small(), "--env-id Pendulum-v1", folder="run")
    named_copy("ppo.py", "no weight").run(f"--run-dir run --total-timesteps {2 * run.step()}")
    assert len(list(run.path.glob("*.py"))) == 2 and (run.path / "ppo.py").read_bytes() == ours.path.read_bytes()
    latest, mine = map(export.import_script, [run.path / run.checkpoint()["progress"]["script"], Path("ppo.py")])
    assert latest.load_policy("run")(np.ones(3)) == mine.load_policy("run")(np.ones(3))


def test_one_of_the_four_loads_anothers_run_or_names_it():
    ppg = Script(ROOT / "ppg.py")
    check_against_evaluation(Script(ROOT / "ppo.py"), trained(ppg))
    with pytest.raises(ppo.UsageError, match="differs at value_.*ppg.py"):
        ppo.load_policy(trained(ppg, "--lstm-size 4"))


def test_a_run_of_a_renamed_copy_of_the_first_release_loads(capsys):
    shutil.copy(stored(1) / "ppo-box/ppo.py", "mine.py")
    Script("mine.py").train(Script(ROOT / "ppo.py").small(), folder="run")
    check_against_evaluation(Script(ROOT / "ppo.py"), "run")
    assert ".py" not in capsys.readouterr().err, "it warns of another script"


@pytest.mark.parametrize("memory", ["", "--lstm-size 4"])
def test_the_distribution_and_the_value_are_those_of_training(script, memory):
    flags = "--env-id examples.hidden_speeds:make --critic-obs speeds --no-norm-reward", memory
    policy = script.module.load_policy(trained(script, *flags))
    setup = Setup(script, *flags, "--hidden-size 8")
    setup.agent.load_state_dict(policy.agent.state_dict())
    state = setup.agent.initial_state(4)
    for _ in range(3):
        step, obs = setup.envs.observe(), setup.envs.raw_obs
        with torch.no_grad():
            expected, features, state = setup.agent(step | {"state": state})
            values = setup.agent.values(features, step["obs"])["value"]
        torch.testing.assert_close(policy.distribution({"positions": obs["positions"]}, batched=True), expected)
        np.testing.assert_allclose(policy.value(obs, batched=True), values, rtol=1e-5)
        policy(obs, batched=True)  # only this moves the memory
        setup.envs.step(expected.mode)
    with pytest.raises(ValueError, match="speed"):
        policy.value({"positions": obs["positions"]}, batched=True)


@plumbing
def test_the_value_is_in_the_environment_s_units(script):
    flags = "--env-id probes:Constant-v0 --gamma 0.5 --norm-reward --total-timesteps 6000"
    policy = script.module.load_policy(trained(script, flags, {"reward": 50, "max_episode_steps": 5}))
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(100, rel=0.03)


@plumbing
def test_the_distribution_obeys_a_mask(script):
    policy = script.module.load_policy(trained(script, "--env-id Taxi-v4 --mask-actions"))
    probabilities = policy.distribution(7, action_mask=np.array([1, 0, 1, 0, 0, 0])).log_probs.exp()
    assert probabilities.shape == (1, 1, 6) and probabilities[0, 0, [0, 2]].sum().item() == pytest.approx(1)
