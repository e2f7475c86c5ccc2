"""One huge number must not ruin the running statistics, and a rare reward must keep its size."""

import numpy as np
import pytest
import torch
from glitches import Glitchy
from harness import Folder, every_script, plumbing
from hypothesis import given
from hypothesis import strategies as st

pytestmark = plumbing
GLITCHY = "--env-id glitches:Glitchy-v0"


def scales(script, folder, kwargs):
    Glitchy.steps = 0
    flags = f"--num-envs 8 --num-steps 64 --total-timesteps 6000 --learning-rate 0 --hidden-size 4 --run-dir {folder}"
    script.module.train(script.args(GLITCHY, flags, kwargs))
    agent = Folder(folder).checkpoint()["agent"]
    rewards = torch.max(agent["reward_scaler.statistics.std"], agent["reward_scaler.statistics.moments"][3] / 10)
    return torch.cat([agent["encoder.parts.obs.std"], rewards])


@every_script
@pytest.mark.parametrize("what", ["reward", "obs"])
@pytest.mark.parametrize("at", [[3], [3000, 5000]], ids=["first rollout", "later, twice"])
def test_a_glitch_leaves_the_scales_near_their_own_and_is_reported_once(script, what, at, capsys):
    clean = scales(script, "clean", {})
    assert "Warning" not in capsys.readouterr().err
    ratios = scales(script, "glitch", {"what": what, "at": at}) / clean
    (warning,) = capsys.readouterr().err.splitlines()
    assert what in warning and "1e+06" in warning
    assert ratios.min() > 0.5 and ratios.max() < 5


@pytest.mark.exhaustive
@pytest.mark.parametrize("what", ["reward", "obs"])
@pytest.mark.parametrize("at", [100, 10_000])
def test_pendulum_reaches_its_usual_score(script, what, at):
    run = script.train(GLITCHY, "--total-timesteps 1e5 --eval-episodes 20 --no-cuda", {"what": what, "at": [at]})
    assert run.json("summary")["eval_return"] > -250  # a ruined run gets about -1,000


@given(seed=st.integers(0, 2**32), offset=st.sampled_from([0, 2e7]), scale=st.sampled_from([1e-6, 1, 1e6]))
def test_usual_values_pass_unchanged_and_a_huge_one_is_pulled_in(script, seed, offset, scale):
    rows = torch.tensor(np.random.default_rng(seed).normal(offset, scale, (500, 3)))
    assert torch.equal(script.module.tame(rows, torch.zeros(3), "x"), rows)
    rows[seed % 500, 1] += 1e9 * scale
    tamed = script.module.tame(rows, torch.zeros(3), "x")
    assert (tamed != rows).sum() == 1 and (tamed - offset).abs().max() < 50 * scale


@every_script
@pytest.mark.parametrize("step_reward", [0, -0.01])
def test_rare_rewards_keep_their_ratio_from_one_rollout_to_the_next(script, step_reward):
    def scaled(prize):
        rewards = torch.full((64, 16), float(step_reward))
        rewards[-1, 0] = prize
        start = torch.zeros(65, 16, dtype=torch.bool)
        start[0] = True
        result = scaler(rewards, {"start": start, "valid": torch.ones(64, 16, dtype=torch.bool)})
        assert result[0, 0].item() * prize == pytest.approx(result[-1, 0].item() * step_reward, rel=1e-5)
        return result[-1, 0].item()

    scaler = script.module.RewardScaler(0.99)
    for _ in range(9 if step_reward else 1):  # it counts as 20 usual rewards, then twice as many: 0.2 x 2 ** 9 > 100
        scaled(100), scaled(step_reward)
    assert scaled(100) / scaled(25) == pytest.approx(4, rel=0.05)


def test_a_feature_that_is_only_rounding_is_named(script):
    output = script.train(script.small(), "--env-id glitches:Rounded-v0 --checkpoint-interval 0").output
    assert output.count("Warning") == output.count("obs[1]") == 1
