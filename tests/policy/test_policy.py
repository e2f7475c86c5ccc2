"""`load_policy`, held against what a run's own evaluation did."""

import random

import numpy as np
import pytest
import torch
from copies import edited
from diaries import assert_same_action, evaluated_episodes
from drawn import nested, simple_spaces
from harness import CLEANUP, ROOT, Script, Setup, trained
from hypothesis import given

import ppo
from onefile_rl.formats.spaces import unpack_space
from onefile_rl.policy.export import import_script

PPO, PPG = Script(ROOT / "ppo.py"), Script(ROOT / "ppg.py")
PENDULUM, MASKED = "--env-id Pendulum-v1", "--env-id masked_envs:Masked-v0"
KINDS = {
    "nested": (PPO, "--env-id probes:Random-v0 --lstm-size 4", {"obs": "nested", "action": "mixed"}),
    "two memories": (PPG, "--env-id probes:Random-v0 --lstm-size 4", {"obs": "picture", "action": "box"}),
    "nested mask": (PPO, MASKED, {"space": "mixed", "form": "nested"}),
    "mask in obs": (PPO, MASKED, {"space": "multi", "place": "obs", "form": "tuple"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_as_evaluation_did(kind):
    module, run = KINDS[kind][0].module, trained(*KINDS[kind])
    for greedy, count in (True, 3), (False, 1):
        policy = module.load_policy(run)
        for episode in evaluated_episodes(module, run, eval_greedy=greedy, eval_episodes=count):
            policy.reset()
            for obs, info, action in episode:
                assert_same_action(policy(obs, greedy, info.get("action_mask")), action)


def test_it_needs_no_simulator_and_no_privileged_key_and_gives_tensors_for_tensors(monkeypatch):
    run = trained(PPO, "--env-id simulators:Scripted-v0 --critic-obs secret --lstm-size 4")
    monkeypatch.setattr(ppo, "env_family", None)  # the first step to any environment
    action = ppo.load_policy(run)({"clock": torch.zeros(5, 2), "index": torch.ones(5).long()}, batched=True)
    assert (type(action), action.shape, action.dtype) == (torch.Tensor, (5,), torch.int64)


def test_it_disturbs_no_generator_and_draws_fresh_noise():
    run = trained(PPO, PENDULUM)
    with ppo.seeded(5):
        expected = random.random(), np.random.random(), torch.rand(1)
    with ppo.seeded(5):
        policy = ppo.load_policy(run)
        assert len({policy(np.zeros(3), greedy=False).item() for _ in range(5)}) > 2
        assert (random.random(), np.random.random(), torch.rand(1)) == expected


def test_a_batch_is_its_rows_and_a_reset_clears_only_those_named():
    run, rng = trained(PPO, PENDULUM, "--lstm-size 4"), np.random.default_rng(0)
    batch, *singles = (ppo.load_policy(run) for _ in range(4))
    for rows in [], [], [1], np.array([True, False, True]), torch.tensor([2]), np.zeros(3, bool):
        batch.reset(rows)
        for row in np.arange(3)[np.asarray(rows) if len(rows) else []]:
            singles[row].reset()
        obs = rng.normal(size=(3, 3))
        assert_same_action(batch(obs, batched=True), np.stack([singles[row](obs[row]) for row in range(3)]))
    assert singles[0](obs[0]) != singles[0](obs[0]), "it has no memory"
    with pytest.raises(ValueError, match="remembers 3"):
        batch(obs[0])
    for rows in [0, 0, 1], [0.0, 0.0, 1.0], [True, False], [3]:
        with pytest.raises(ValueError, match="3 booleans"):
            batch.reset(rows)
    batch.reset()
    assert batch(np.zeros((0, 3)), batched=True).shape == (0, 1)


def test_masks_and_bad_calls():
    pendulum, taxi = (ppo.load_policy(trained(PPO, "--env-id", env)) for env in ("Pendulum-v1", "Taxi-v4"))
    assert taxi([1, 2], action_mask=np.eye(6)[[4, 2]], batched=True).tolist() == [4, 2]
    assert {taxi(3, action_mask=[0, 0, 0, 0, 0, 1])} == {5}, "an action can be a key"
    probabilities = taxi.distribution(7, action_mask=np.array([1, 0, 1, 0, 0, 0])).log_probs.exp()
    assert probabilities[0, 0, [0, 2]].sum().item() == pytest.approx(1)
    calls = {
        r"shape \(4,\)": lambda: pendulum(np.zeros(4)),
        "batched=True": lambda: pendulum(np.zeros((3, 3))),
        r"takes \(1, 3\)": lambda: pendulum(np.zeros(3), batched=True),
        "no array": lambda: pendulum((np.zeros(3), {})),
        "finite": lambda: pendulum([0, np.nan, 0]),
        "discrete action": lambda: pendulum(np.zeros(3), action_mask=[1]),
        "pass action_mask=": lambda: taxi(3),
        "is 500": lambda: taxi(500, action_mask=np.ones(6)),
        "is 1.5": lambda: taxi(1.5, action_mask=np.ones(6)),
        "mask.*6": lambda: taxi(3, action_mask=np.ones(5)),
        "no legal action": lambda: taxi(3, action_mask=np.zeros(6)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_another_script_warns_or_refuses_and_names_the_one_that_trained(capsys):
    run = edited(("kinds[args.activation]", 'kinds["elu"]')).train(PPO.small(), PENDULUM, folder="run").path
    own = import_script(run / "my_ppo.py").load_policy(run)
    assert "Warning" not in capsys.readouterr().err
    assert ppo.load_policy(run)(np.ones(3)) != own(np.ones(3)) and "run/my_ppo.py" in capsys.readouterr().err
    with pytest.raises(ppo.UsageError, match="ppg.py"):
        ppo.load_policy(trained(PPG, "--lstm-size 4"))


def test_the_distribution_and_the_value_are_those_of_training():
    flags = "--env-id examples.hidden_speeds:make --critic-obs speeds --no-norm-reward --lstm-size 4 --hidden-size 8"
    policy, setup = ppo.load_policy(trained(PPO, flags)), Setup(PPO, flags)
    setup.agent.requires_grad_(False).load_state_dict(policy.agent.state_dict())
    state = setup.agent.initial_state(4)
    for _ in range(3):
        obs = {key.removeprefix("obs/"): x for key, x in setup.envs.now["obs"].items()}
        expected, features, state = setup.agent(setup.envs.now | {"state": state})
        values = setup.agent.values(features, setup.envs.now["obs"])["value"]
        torch.testing.assert_close(policy.distribution({"positions": obs["positions"]}, batched=True), expected)
        np.testing.assert_allclose(policy.value(obs, batched=True), values, rtol=1e-5)
        policy(obs, batched=True)  # only this moves the memory
        setup.envs.step(expected.mode)


def test_the_value_is_in_the_units_of_the_environment():
    flags = "--env-id probes:Constant-v0 --gamma 0.5 --norm-reward --total-timesteps 6000"
    policy = ppo.load_policy(trained(PPO, flags, {"reward": 50, "max_episode_steps": 5}))
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(100, rel=0.03)


@given(nested(simple_spaces))
def test_a_stored_space_comes_back_equal_and_in_order(space):
    restored = unpack_space(ppo.pack_space(space))
    assert restored == space and list(ppo.leaves(restored)) == list(ppo.leaves(space))


def test_a_small_call_takes_one_thread_and_leaves_the_caller_s_setting():
    policy, seen = ppo.load_policy(trained(PPO)), []
    policy.agent.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    CLEANUP.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(3)
    for method in policy, policy.value, policy.distribution:
        method(np.zeros((64, 4)), batched=True)
    assert seen == [1, 1, 1] and torch.get_num_threads() == 3
