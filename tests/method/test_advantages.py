from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import Folder, Setup
from hypothesis import given
from hypothesis import strategies as st


def gae(script, rewards, values, terminated, truncated, gamma, gae_lambda):
    rewards, values = (torch.tensor(np.array(x), dtype=torch.float32) for x in (rewards, values))
    flags = (torch.tensor(np.array(x), dtype=torch.bool) for x in (terminated, truncated))
    args = script.module.Args(gamma=gamma, gae_lambda=gae_lambda)
    return script.module.compute_gae(rewards, values[:-1], values[1:], *flags, args).numpy()


@pytest.mark.parametrize(
    ("reward", "values", "end", "gamma", "gae_lambda", "expected"),
    [
        (1, [3, 4, 5, 3, 4, 5, 6], 2, 0.9, 0.8, [0.6064, -1.38, -4.0, 3.40576, 2.508, 1.4]),
        (2, [3] * 6, 2, 1, 0, [2, 2, -1, 2, 2]),
        (2, [3] * 6, 2, 1, 1, [3, 1, -1, 4, 2]),
        (1, [5, 4, 3, 2, 1, 0], -1, 1, 0.37, [0] * 5),
    ],
)
def test_worked_examples(script, reward, values, end, gamma, gae_lambda, expected):
    t = np.arange(len(expected))[:, None]
    result = gae(script, np.full(t.shape, reward), np.c_[values], t == end, t < 0, gamma, gae_lambda)
    assert result[:, 0] == pytest.approx(expected, abs=1e-5)


@given(seed=st.integers(0, 2**32), steps=st.integers(1, 12), gamma=st.floats(0, 1), gae_lambda=st.floats(0, 1))
def test_equals_the_definition(script, seed, steps, gamma, gae_lambda):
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
    assert gae(script, rewards, values, terminated, truncated, gamma, gae_lambda) == pytest.approx(expected, abs=1e-4)


def test_truncated_both_and_neither(script):
    result = gae(script, [[1, 1, 1]], [[0, 0, 0], [10, 20, 30]], [[0, 1, 0]], [[1, 1, 0]], 0.5, 0.9)
    assert result.tolist() == [[6, 1, 16]]


@pytest.mark.parametrize("is_time_limit", [False, True])
def test_the_next_episode_does_not_move_earlier_advantages(script, is_time_limit):
    end, never = np.c_[[0, 1, 0, 0]], np.zeros((4, 1))
    flags = (never, end) if is_time_limit else (end, never)
    first, second = (gae(script, np.c_[[1, 2, x, x]], np.c_[[1, 2, 3, 4, 5]], *flags, 0.9, 0.9) for x in (0, 100))
    assert (first[:2] == second[:2]).all() and (first[2:] != second[2:]).all()


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
@pytest.mark.parametrize("is_on", [False, True])
def test_recomputed_targets_follow_the_critic(script, is_on, monkeypatch):
    def spy(batch, args):
        targets.append(batch["return"][batch["valid"]].mean().item())
        with torch.no_grad():
            setup.agent.value_layer.bias += 1
        return []

    flags = "--env-id probes:Constant-v0 --gamma 0.5 --gae-lambda 0 --no-norm-reward", "--recompute-adv" * is_on
    setup, targets = Setup(script, *flags, script.optional(update_epochs=3, e_policy=3, e_value=3)), []
    monkeypatch.setattr(script.module, "minibatches", spy)
    setup.update(torch.optim.Adam(setup.agent.parameters()))
    assert np.diff(targets) == pytest.approx([0.5 * is_on] * 2, abs=1e-5)


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
def test_the_discount_follows_the_steps_across_a_restart(script, monkeypatch):
    def spy(*values):
        discounts.append(values[-1].gamma)
        return compute_gae(*values)

    compute_gae, discounts = script.module.compute_gae, []
    monkeypatch.setattr(script.module, "compute_gae", spy)
    flags = "--env-id probes:Counter-v0 --gamma 0.5 --final-gamma 0.8 --no-anneal-lr --run-dir run"
    for budget in (48, 80):  # 16 valid steps a rollout
        script.module.train(script.args(flags, f"--total-timesteps {budget}"))
    assert discounts == pytest.approx([0.5, 0.6, 0.7, 0.68, 0.74])
    config = Folder("run").json("config")
    assert config["args"]["gamma"] == 0.5 and config["earlier_budgets"] == [48]


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
def test_a_given_discount_stays_fixed(script):
    module, preset = script.module, "--preset continuous"
    usual = module.PRESETS["continuous"]["final_gamma"]
    assert script.args(preset).final_gamma == module.resolve(module.Args(preset="continuous")).final_gamma == usual
    assert usual > script.args(preset).gamma
    for gamma in (0.9, 0.99, module.Args.gamma):  # the preset's value, and the default, count as given too
        assert script.args(preset, f"--gamma {gamma}").final_gamma is None
        assert script.args(preset, f"--gamma={gamma} --final-gamma 0.7").final_gamma == 0.7
        assert module.resolve(module.Args(preset="continuous", gamma=gamma)).final_gamma is None
        assert module.resolve(replace(script.args(preset), gamma=gamma)).final_gamma is None
        for flags, expected in ("", None), ("--final-gamma 0.7", 0.7):
            args = script.args(preset, flags)
            assert module.resolve(args) == args
            args.gamma = gamma
            assert (module.resolve(args).gamma, module.resolve(args).final_gamma) == (gamma, expected)
