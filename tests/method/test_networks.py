"""The flags that shape the actor and the critic, and the adaptive learning rate."""

import numpy as np
import pytest
import torch
from copies import train_with_a_stop
from harness import Setup, plumbing, refused
from torch import nn

SCRIPTED = "--env-id simulators:Scripted-v0"
with_a_kl = pytest.mark.scripts("ppo", "ppg")


def layers(mlp):
    return [x.out_features if isinstance(x, nn.Linear) else type(x) for x in mlp]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [64, nn.Tanh] * 2),
        ("--mlp-layers 7 6 5 --activation relu --hidden-size 9", [7, nn.ReLU, 6, nn.ReLU, 5, nn.ReLU]),
        ("--preset robot", [512, nn.ELU, 256, nn.ELU, 128, nn.ELU]),
        ("--preset robot --hidden-size 9", [9, nn.ELU] * 2),
    ],
)
def test_layers(script, flags, expected):
    agent = Setup(script, flags).agent
    assert layers(agent.actor) == layers(agent.critic) == expected


def test_layer_norm(script):
    agent = Setup(script, "--mlp-layers 6 5 --layer-norm").agent
    assert layers(agent.actor) == layers(agent.critic) == [6, nn.LayerNorm, nn.Tanh, 5, nn.LayerNorm, nn.Tanh]


@pytest.mark.parametrize("env", ["Pendulum-v1", "masked_envs:Masked-v0"])
def test_momentum_adds_the_last_action_within_an_episode(script, env):
    kwargs = {"max_episode_steps": 3} | ({"space": "mixed"} if "Masked" in env else {})
    mask = "--mask-actions" * ("Masked" in env)
    setup = Setup(script, f"--env-id {env} --num-steps 12 --action-momentum 0.5 --init-log-std 0", mask, kwargs)
    torch.nn.init.zeros_(setup.agent.policy_layer.weight)
    batch, dims = setup.batch(), setup.agent.actions.dims
    policy = setup.outputs(batch)[0]
    expected = 0.5 * batch["action"][:-1, :, -dims:].clamp(-1, 1) * ~batch["start"][1:, :, None]
    assert batch["start"][1:].any() and batch["action"][..., -dims:].abs().max() > 1
    torch.testing.assert_close(policy.mode[1:, :, -dims:], expected)
    torch.testing.assert_close(policy.log_prob(batch["action"]), batch["log_prob"])


@plumbing
def test_lists_from_python_are_the_command_line_s(script):
    flags = dict(env_id="simulators:Scripted-v0", total_timesteps=1, eval_episodes=0, run_dir="run")
    script.module.train(script.module.Args(**flags, mlp_layers=[np.int64(5), 3], critic_obs="secret"))
    assert script.train("--mlp-layers 5 3 --critic-obs secret --total-timesteps 2000", folder="run").step() == 2048
    assert "--mlp-layers is (5, 3)" in refused(script, "--run-dir run --mlp-layers 5")


@pytest.mark.parametrize("lstm_size", [0, 4])
@pytest.mark.parametrize("arch", ["dual", "detach"])
def test_critic_observations_reach_the_critic_alone(script, lstm_size, arch):
    setup = Setup(script, SCRIPTED, f"--critic-obs secret --lstm-size {lstm_size}", script.optional(arch=arch))
    setup.perturb()
    batch = setup.batch()
    secret, clock = (batch["obs"][f"obs/{key}"].requires_grad_() for key in ("secret", "clock"))
    policy, value = setup.outputs(batch)
    to_secret, to_clock = torch.autograd.grad(
        policy.entropy().sum(), [secret, clock], retain_graph=True, allow_unused=True
    )
    assert to_secret is None and to_clock.any()
    (to_secret,) = torch.autograd.grad(value[3].sum(), secret)
    assert to_secret.any(1).flatten().tolist() == [t == 3 for t in range(8)], "the critic must not remember it"

    script.module.update_normalizers(setup.agent, batch)
    assert setup.agent.critic_encoder.parts["obs/secret"].mean.item() == pytest.approx(secret.mean().item())
    del batch["obs"]["obs/secret"]
    assert setup.agent(batch)[0].mode.shape == batch["action"].shape


@plumbing
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SCRIPTED} --critic-obs typo", "clock"),
        (f"{SCRIPTED} --critic-obs clock index secret", "not all"),
        ("--critic-obs state", "Dict"),
        ("--mlp-layers 8 0", "--mlp-layers must be"),
    ],
)
def test_refusals(script, flags, message):
    assert message in refused(script, script.small(), flags)


@with_a_kl
def test_the_adaptive_rate_follows_the_kl_through_a_stop(script):
    run = train_with_a_stop(script, 6400, script.small(), "--env-id probes:Random-v0 --num-envs 16 --adaptive-kl 1e-4")
    rates, kls = (run.chart(tag)[:, 1] for tag in ("charts/learning_rate", "losses/approx_kl"))
    factors = np.select([kls > 2e-4, kls < 5e-5], [1 / 1.5, 1.5], 1)
    assert rates[1:] == pytest.approx((rates * factors).clip(1e-5, 1e-2)[:-1], rel=1e-5)
    assert len(set(factors)) == 3 and 5e-5 < np.median(kls[-20:]) < 2e-4
    assert "annealed" not in script.train("--total-timesteps 7000", folder=run.path).output


@with_a_kl
@pytest.mark.parametrize(("target", "rate", "last"), [(1e-30, 1e-4, 1e-5), (1e3, 1e-3, 1e-2), (1e3, 0.05, 0.05)])
def test_the_adaptive_rate_has_bounds(script, target, rate, last):
    run = script.train(script.small(), f"--adaptive-kl {target} --learning-rate {rate} --total-timesteps 300")
    assert run.chart("charts/learning_rate")[-1, 1] == pytest.approx(last)


def test_a_critic_that_starts_at_zero_still_learns(script):
    flags = "--value-gain 0 --no-norm-obs --no-norm-reward", "--init ppg" * (script.name == "ppg")
    values = script.train(script.small(), *flags, "--total-timesteps 3000").chart("rollout/value_mean")[:, 1]
    assert values[0] == 0 and values[-10:].mean() > 1


@pytest.mark.parametrize(("action", "expected"), [("integer-box", -0.7), ("box", -1.1)])
def test_the_first_noise_may_follow_the_number_of_actions(script, action, expected):
    head = Setup(script, "--env-id probes:Random-v0 --init-log-std None", {"action": action}).agent.head
    assert head.log_std.tolist() == pytest.approx([expected] * head.size)


def test_a_linear_deviation_starts_alike_and_moves_in_its_own_units(script):
    flags = "--env-id Pendulum-v1 --init-log-std -2"
    agents = [Setup(script, flags, kind).agent for kind in ("--no-linear-std", "--linear-std")]
    deviations = []
    for agent in agents:
        agent.head(torch.zeros(1), {}).entropy().backward()
        torch.optim.Adam(agent.head.parameters(), 0.01).step()
        deviations.append(agent.head(torch.zeros(1), {}).log_std.exp().item())
    assert deviations == pytest.approx([np.exp(-2.01), np.exp(-2) - 0.01], rel=1e-4)


@plumbing
def test_init_from_keeps_the_kind_of_deviation_and_may_set_its_size(script):
    flags = script.small(), "--env-id Pendulum-v1 --learning-rate 0"
    source = script.train(*flags, "--linear-std --init-log-std -1", folder="source")
    for name, given, expected in ("kept", "", -1), ("set", "--init-log-std -3", -3):
        run = script.train(*flags, given, "--init-from", source.path, folder=name)
        assert script.module.load_policy(run.path).distribution(np.zeros(3)).log_std.item() == pytest.approx(expected)
