"""What keeps actions near their Box, and the charts of clipping and scaling."""

import pytest
import torch
from harness import Setup
from in_process import train
from torch import nn

RANDOM = "--env-id probes:Random-v0"
LOSSES = {"a2c_gae": "a2c_loss"}


def test_the_penalty_is_on_what_lies_beyond_a_real_bound(script):
    def loss(bound_coef):
        args = script.module.replace(setup.args, bound_coef=bound_coef)
        return getattr(script.module, LOSSES.get(script.name, "ppo_loss"))(setup.agent, batch, args)[0]

    setup = Setup(script, RANDOM, "--ladder-steps 0", {"action": "box"})  # two bounds, none, a lower one, and two
    batch = setup.batch()
    nn.init.zeros_(setup.agent.policy_layer.weight)
    for mean, squares in (0.9, 0), (3, 2 * 2**2), (-4, 3 * 3**2):
        nn.init.constant_(setup.agent.policy_layer.bias, mean)
        batch["log_prob"] = setup.outputs(batch)[0].log_prob(batch["action"])
        torch.testing.assert_close(
            loss(0.5) - loss(0), torch.full(batch["valid"].shape, 0.5 * squares), atol=1e-3, rtol=0
        )


def test_the_share_of_clipped_actions_and_the_scales_are_charted(script):
    flags = "--env-id Pendulum-v1 --num-envs 8 --num-steps 250 --total-timesteps 1 --init-log-std 0 --ladder-steps 0"
    run = train(script, flags, "--log-interval 0")
    weights = run.checkpoint()["agent"]
    stds = weights["encoder.parts.obs.normalizer.std"]
    assert run.chart("rollout/clipped_actions")[-1, 1] == pytest.approx(0.317, abs=0.04)  # beyond one deviation
    assert run.chart("scales/obs_smallest")[-1, 1] == pytest.approx(stds.min())
    assert run.chart("scales/obs_largest")[-1, 1] == pytest.approx(stds.max())
    assert run.chart("scales/reward")[-1, 1] == pytest.approx(weights["reward_scaler.statistics.std"])
