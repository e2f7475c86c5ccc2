"""The ends of episodes, rollouts and lives, and the recurrent state across them."""

import numpy as np
import pytest
import torch
from copies import edited
from harness import Setup, refused, same_weights
from hypothesis import given
from hypothesis import strategies as st
from in_process import train

import ppo

once = pytest.mark.scripts("ppo")


@pytest.mark.parametrize("num_steps", [3, 4, 7])
def test_a_final_observation_enters_no_loss_or_statistic(script, num_steps):
    flags = f"--env-id probes:Final-v0 --num-steps {num_steps}"
    first, second = (train(script, flags, {"final": final}) for final in (999.0, -5.0))
    assert same_weights(first, second)
    assert first.checkpoint()["agent"]["encoder.parts.obs.normalizer.mean"].item() == pytest.approx(1, abs=0.05)
    assert (first.chart("losses/value_loss") == second.chart("losses/value_loss")).all()


def test_rollouts_of_one_step_learn_and_those_of_reset_steps_move_nothing(script):
    flags = "--env-id probes:Bandit-v0 --num-steps 1 --num-envs 16"
    assert train(script, flags, "--total-timesteps 3000").json("summary")["train_return"] > 0.9
    setup = Setup(script, flags)
    optimizer = torch.optim.Adam(setup.agent.parameters())
    assert setup.update(optimizer)[1]
    before = [p.clone() for p in setup.agent.parameters()]
    assert setup.update(optimizer)[1] == {} and all(map(torch.equal, before, setup.agent.parameters()))


@once
def test_a_rollout_is_raw_and_keeps_the_chosen_info(script, monkeypatch):
    monkeypatch.setattr(script.module, "INFO_KEYS", ["cost"])
    rollout = Setup(script, "--env-id probes:Costly-v0 --num-steps 5").collect()
    assert rollout["obs"]["obs"][:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1]
    assert rollout["reward"][:, 0].tolist() == [1, 1, 1, 0, 1] and rollout["cost"][:, 0].tolist() == [2, 4, 6, 0, 2]
    assert torch.equal(rollout["last_action"][1:], rollout["action"])


@once
@pytest.mark.slow
def test_a_lost_life_terminates_but_an_episode_is_a_whole_game_at_its_raw_score(script):
    flags = "--env-id SpaceInvadersNoFrameskip-v4 --num-envs 2 --num-steps 1000 --encoder mlp --hidden-size 1"
    setup = Setup(script, flags)
    rollout = setup.collect()
    end = rollout["valid"][:, 0].tolist().index(False)  # the first game is over
    assert rollout["terminated"][:end, 0].sum() == 3 and not rollout["start"][1 : end + 1, 0].any()
    assert setup.rewards(rollout).max() == 1
    score = rollout["reward"][:end, 0].sum().item()
    rows = train(script, flags, "--total-timesteps 1").episodes()[:, 1:3].tolist()
    assert [score, end] in rows and score % 5 == 0 < score and end > 200


@pytest.mark.parametrize(("end", "action"), [(0.4, "multi-discrete"), (0.02, "box")], ids=["short", "long"])
def test_replay_equals_acting(script, end, action):
    setup = Setup(script, "--env-id probes:Random-v0 --lstm-size 8", {"end": end, "action": action})
    setup.perturb()
    for _ in range(4):
        rollout = setup.collect()
        policy, values = setup.outputs(setup.batch(rollout))
        torch.testing.assert_close(values, rollout["value"][:-1])
        torch.testing.assert_close(policy.log_prob(rollout["action"]), rollout["log_prob"])
    assert all(x[0].any() for x in ppo.leaves(rollout["state"]).values()), "the state carries across rollouts"


def test_memory_reaches_the_final_observation_and_no_further(script):
    rollout = Setup(script, "--env-id probes:Constant-v0 --lstm-size 8", {"max_episode_steps": 2}).collect()
    assert rollout["valid"][:, 0].tolist() == [True, True, False] * 2 + [True, True]
    assert rollout["start"][:, 0].tolist() == [True, False, False] * 3
    # Every observation is the same, so only memory can make a value differ from the first.
    differs = (rollout["value"] - rollout["value"][0, 0]).abs() > 1e-6
    assert differs.tolist() == [[x] * 4 for x in [False, True, True] * 3]


@given(seed=st.integers(0, 2**32), steps=st.integers(1, 12), envs=st.integers(1, 4), rate=st.floats(0, 1))
def test_the_fused_replay_and_its_gradient_equal_a_plain_loop_s(seed, steps, envs, rate):
    torch.manual_seed(seed)
    memory, xs = ppo.Memory(3, 5), (10 * torch.randn(steps, envs, 3)).requires_grad_()
    starts, weights, state = torch.rand(steps, envs) < rate, torch.randn(steps, envs, 5), torch.randn(2, envs, 5)
    fused, plain = memory.replay(xs, starts, dict(hidden=state[0], cell=state[1])), []
    for x, start in zip(xs, starts, strict=True):
        state = memory.cell(x, [part.where(~start[:, None], 0) for part in state])
        plain.append(state[0])
    inputs = [xs, *memory.parameters()]
    results = [(x, torch.autograd.grad((weights * x).sum(), inputs)) for x in (fused, torch.stack(plain))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_edit_of_the_recurrent_step_is_refused_until_the_replay_has_it_too():
    step, replay = ("return hidden, {", "return 2 * hidden, {"), ("return replay_lstm(", "return 2 * replay_lstm(")
    flags = "--lstm-size 8 --num-steps 8 --num-minibatches 1 --update-epochs 1 --total-timesteps 300 --eval-episodes 0"
    assert "Memory.replay" in refused(edited(step), flags)
    assert (
        np.abs(edited(step, replay).train(flags, "--log-interval 0").chart("losses/old_approx_kl")[:, 1]).max() < 1e-6
    )
