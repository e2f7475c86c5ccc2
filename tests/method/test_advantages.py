"""GAE, and the discount and the critic that it is given."""

import numpy as np
import pytest
import torch
from harness import Setup
from hypothesis import given
from hypothesis import strategies as st
from in_process import again, train

import ppo


def gae(rewards, values, terminated, truncated, gamma, gae_lambda):
    rewards, values = (torch.tensor(np.array(x), dtype=torch.float32) for x in (rewards, values))
    ends = (torch.tensor(np.array(x), dtype=torch.bool) for x in (terminated, truncated))
    args = ppo.Args(gamma=gamma, gae_lambda=gae_lambda)
    return ppo.compute_gae(rewards, values[:-1], values[1:], *ends, args).numpy()


def test_worked_examples():
    t = np.arange(6)[:, None]
    result = gae(np.ones((6, 1)), np.c_[[3, 4, 5, 3, 4, 5, 6]], t == 2, t < 0, 0.9, 0.8)
    assert result[:, 0] == pytest.approx([0.6064, -1.38, -4.0, 3.40576, 2.508, 1.4], abs=1e-5)
    # A time limit; a time limit on the step that terminates; neither.
    assert gae([[1, 1, 1]], [[0, 0, 0], [10, 20, 30]], [[0, 1, 0]], [[1, 1, 0]], 0.5, 0.9).tolist() == [[6, 1, 16]]


@given(seed=st.integers(0, 2**32), steps=st.integers(1, 12), gamma=st.floats(0, 1), gae_lambda=st.floats(0, 1))
def test_gae_equals_its_definition(seed, steps, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=(steps, 3)), rng.normal(size=(steps + 1, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for t, n in np.ndindex(steps, 3):
        for k in range(t, steps):
            following = 0 if terminated[k, n] else values[k + 1, n]
            expected[t, n] += (gamma * gae_lambda) ** (k - t) * (rewards[k, n] + gamma * following - values[k, n])
            if terminated[k, n] or truncated[k, n]:
                break
    assert gae(rewards, values, terminated, truncated, gamma, gae_lambda) == pytest.approx(expected, abs=1e-4)


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
@pytest.mark.parametrize("is_on", [True, False])
def test_recomputed_targets_follow_the_critic(script, is_on, monkeypatch):
    def spy(batch, args):
        targets.append(batch["return"][batch["valid"]].mean().item())
        setup.agent.value_layer.bias.data += 1
        return []

    flags = "--env-id probes:Constant-v0 --gamma 0.5 --gae-lambda 0 --no-norm-reward", "--recompute-adv" * is_on
    setup, targets = Setup(script, *flags, script.optional(update_epochs=3, e_policy=3, e_value=3)), []
    monkeypatch.setattr(script.module, "minibatches", spy)
    setup.update(torch.optim.Adam(setup.agent.parameters()))
    assert np.diff(targets) == pytest.approx([0.5 * is_on] * 2, abs=1e-5)


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
def test_the_discount_follows_the_steps_across_a_restart(script, monkeypatch):
    real, discounts = script.module.compute_gae, []
    monkeypatch.setattr(script.module, "compute_gae", lambda *x: discounts.append(x[-1].gamma) or real(*x))
    run = train(script, "--env-id probes:Counter-v0 --gamma 0.5 --final-gamma 0.8 --no-anneal-lr --total-timesteps 48")
    config = again(script, run, "--total-timesteps 80").json("config")  # 16 valid steps a rollout
    assert discounts == pytest.approx([0.5, 0.6, 0.7, 0.68, 0.74])
    assert config["args"]["gamma"] == 0.5 and config["earlier_budgets"] == [48]
