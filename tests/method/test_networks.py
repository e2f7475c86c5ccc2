"""Encoders, layers and heads, for every kind of space."""

import numpy as np
import probes
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from harness import Setup
from in_process import train
from reference import factors
from torch import nn

import ppo

once = pytest.mark.scripts("ppo")
each_network = pytest.mark.scripts("ppo", "ppg")
RANDOM = "--env-id probes:Random-v0"
CASES = [*zip(probes.OBSERVATIONS, [*probes.ACTIONS] * 2, ["--lstm-size 4", ""] * 9, strict=False)]
CASES += [("picture", "mixed", f"--encoder {encoder}") for encoder in ("mlp", "small", "impala")]


@each_network
@pytest.mark.parametrize(("obs", "action", "flags"), CASES)
def test_every_space_trains_every_weight_with_legal_actions(script, obs, action, flags):
    flags = RANDOM, flags, "--hidden-size 8 --init-log-std 1 --eval-episodes 2", {"obs": obs, "action": action}
    initial, trained = Setup(script, *flags).agent.state_dict(), train(script, *flags).checkpoint()["agent"]
    assert all(x.isfinite().all() for x in trained.values())
    assert not [key for key in trained if "weight" in key and torch.equal(trained[key], initial[key])]


@each_network
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [64, nn.Tanh] * 2),
        ("--mlp-layers 7 6 --activation relu --hidden-size 9", [7, nn.ReLU, 6, nn.ReLU]),
        ("--mlp-layers 6 --layer-norm", [6, nn.LayerNorm, nn.Tanh]),
        ("--preset robot", [512, nn.ELU, 256, nn.ELU, 128, nn.ELU]),
        ("--preset robot --hidden-size 9", [9, nn.ELU] * 2),
    ],
)
def test_layers(script, flags, expected):
    agent = Setup(script, flags).agent
    for layers in agent.actor, agent.critic:
        assert [getattr(x, "out_features", getattr(nn, type(x).__name__)) for x in layers] == expected


@pytest.mark.parametrize(
    ("space", "encoder", "seen", "scale"),
    [
        (Box(0, 255, (3, 64, 60), np.uint8), "auto", (3, 64, 60), 1 / 255),
        (Box(0, 255, (4, 84, 84, 3), np.uint8), "auto", (12, 84, 84), 1 / 255),
        (Box(0, 255, (4, 3, 40, 36), np.uint8), "auto", (12, 40, 36), 1 / 255),
        (Box(0, 255, (200, 200), np.uint8), "auto", (1, 200, 200), 1 / 255),
        (Box(0, 255, (7, 7, 3), np.uint8), "auto", (3, 7, 7), 1),
        (Box(0, 1, (10, 10, 4), bool), "auto", (4, 10, 10), 1),
        (Box(-1, 1, (40, 40)), "auto", (1, 40, 40), 1),
        (Box(-1e4, 1e4, (40, 40)), "small", (1, 40, 40), 1),
        (Box(0, 255, (20, 200), np.uint8), "auto", None, 1),
        (Box(-np.inf, np.inf, (40, 40)), "auto", None, 1),
        (Box(-1, 1, (40, 40)), "mlp", None, 1),
    ],
)
def test_images_get_a_cnn_and_only_pictures_are_divided_by_255(space, encoder, seen, scale):
    space.seed(0)
    x, inputs = torch.tensor(space.sample()), []
    part = ppo.Encoder(space, ppo.Args(encoder=encoder, norm_obs=not seen, bf16=False)).parts["obs"]
    if not seen:
        assert part.normalizer.mean.shape == (x.numel(),), "a table has statistics for each entry"
        return
    part.convs.register_forward_pre_hook(lambda module, given: inputs.extend(given))
    assert part(x[None]).shape == (1, part.size)
    channels_first = x.movedim(-1, -3) if x.ndim > 2 and x.shape[-1] < 5 else x
    torch.testing.assert_close(inputs[0][0], scale * channels_first.reshape(seen).float())


def test_a_huge_discrete_observation_gets_narrow_codes_that_all_differ():
    encoder = ppo.Encoder(MultiDiscrete([50_000, 3], start=[-7, 1]), ppo.Args())
    codes = encoder({"obs": torch.tensor(np.c_[np.arange(50_000) - 7, np.ones(50_000, int)])}).numpy()
    assert codes.shape[1] == 64 + 64 + 13 + 3 and len(np.unique(np.packbits(codes == 1, 1), axis=0)) == 50_000


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (10, 20, np.float32, [10, 10, 15, 20]),
        (5, np.inf, np.float64, [5, 5, 6, 7]),
        (5, np.inf, np.int16, [5, 5, 6, 7]),
        (5, np.finfo(np.float32).max, np.float32, [5, 5, 6, 7]),
        (-np.inf, np.inf, np.float16, [-9, -1, 0, 1]),
        (-np.inf, -5, np.int64, [-15, -7, -6, -5]),
        (-1000, np.inf, np.float32, [-9, -1, 0, 1]),
        (0, 10**10, np.int64, [0, 0, 5 * 10**9, 10**10]),
        (2**62 + 1, 2**62 + 1, np.int64, [2**62 + 1] * 4),
    ],
)
def test_where_actions_land_in_a_box(low, high, dtype, expected):
    actions = ppo.Actions(Box(low, high, (), dtype))
    assert actions(torch.tensor([[-9.0], [-1], [0], [1]]), torch.Tensor.tolist) == expected


@each_network
def test_actions_are_drawn_from_the_policy(script):
    setup = Setup(script, RANDOM, {"action": "mixed"})
    setup.perturb(0.2)
    batch = setup.batch()
    policy = setup.outputs(batch)[0]
    samples = torch.stack([policy.sample()[0, 0] for _ in range(4000)])
    for i, factor in enumerate(factors(setup.agent, batch)):
        assert torch.equal(policy.mode[..., i], factor.mode.float())
        if hasattr(factor, "probs"):
            actual, expected = (
                samples[:, i].long().bincount(minlength=factor.param_shape[-1]) / 4000,
                factor.probs[0, 0],
            )
        else:
            actual, expected = torch.std_mean(samples[:, i]), (factor.stddev[0, 0], factor.mean[0, 0])
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@once
@pytest.mark.parametrize("action", ["box", "mixed"])
def test_momentum_adds_the_last_action_within_an_episode(script, action):
    noise = "--action-momentum 0.5 --init-log-std 0 --ladder-steps 0"
    setup = Setup(script, RANDOM, "--num-steps 12", noise, {"action": action})
    nn.init.zeros_(setup.agent.policy_layer.weight)
    batch, dims = setup.batch(), setup.agent.actions.dims
    policy = setup.outputs(batch)[0]
    expected = 0.5 * batch["action"][:-1, :, -dims:].clamp(-1, 1) * ~batch["start"][1:, :, None]
    assert batch["start"][1:].any() and batch["action"][..., -dims:].abs().max() > 1, "it is recorded unclipped"
    torch.testing.assert_close(policy.mode[1:, :, -dims:], expected)
    torch.testing.assert_close(policy.log_prob(batch["action"]), batch["log_prob"])


@once
@pytest.mark.parametrize(
    ("action", "flags", "expected"),
    [("integer-box", "", np.exp(-0.71)), ("box", "", np.exp(-1.11)), ("box", "--linear-std", np.exp(-1.1) - 0.01)],
)
def test_the_noise_starts_by_the_number_of_actions_and_moves_in_its_own_units(script, action, flags, expected):
    head = Setup(script, RANDOM, "--init-log-std None", flags, {"action": action}).agent.head
    head(torch.zeros(head.size), {"obs": {}}).entropy().backward()
    torch.optim.Adam(head.parameters(), 0.01).step()
    assert head(torch.zeros(head.size), {"obs": {}}).log_std.exp().tolist() == pytest.approx(
        [expected] * head.size, rel=1e-4
    )


@each_network
@pytest.mark.parametrize(("lstm_size", "arch"), [(4, "dual"), (0, "dual"), (4, "detach"), (0, "detach")])
def test_critic_observations_reach_the_critic_alone(script, lstm_size, arch):
    flags = f"--env-id simulators:Scripted-v0 --critic-obs secret --lstm-size {lstm_size}"
    setup = Setup(script, flags, script.optional(arch=arch))
    setup.perturb()
    batch = setup.batch()
    secret, clock = (batch["obs"][f"obs/{key}"].requires_grad_() for key in ("secret", "clock"))
    policy, value = setup.outputs(batch)
    policy.entropy().sum().backward(retain_graph=True)
    assert secret.grad is None and clock.grad.any()
    value[3].sum().backward()
    assert secret.grad.any(1).flatten().tolist() == [t == 3 for t in range(8)], "the critic must not remember it"
    script.module.update_normalizers(setup.agent, batch)
    assert setup.agent.critic_encoder.parts["obs/secret"].normalizer.mean.item() == pytest.approx(secret.mean().item())


@each_network
def test_a_critic_that_starts_at_zero_still_learns(script):
    flags = "--value-gain 0 --no-norm-obs --no-norm-reward --total-timesteps 3000", script.optional(init="ppg")
    values = train(script, *flags).chart("rollout/value_mean")[:, 1]
    assert values[0] == 0 and values[-10:].mean() > 1


def test_init_zeroes_biases_but_not_a_norm_layer_s_scale():
    linear, norm = ppo.init(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)))
    assert not linear.bias.any() and norm.weight.tolist() == [1] * 4
