"""The clipped loss, the update around it, and the devices that they run on."""

import numpy as np
import pytest
import torch
from harness import Setup
from reference import factors, gradient, log_prob_and_entropy, stepped

clipped = pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")


def loss_function(script):
    return getattr(script.module, "a2c_loss", None) or script.module.ppo_loss


@clipped
@pytest.mark.parametrize("action", ["discrete", "multi-discrete", "multi-binary", "box"])
@pytest.mark.parametrize("flags", ["--no-clip-vloss", "--clip-vloss --lstm-size 8"])
def test_loss_equals_a_plain_one(script, action, flags):
    setup = Setup(
        script, "--env-id probes:Random-v0 --ent-coef 0.3 --vf-coef 0.7 --clip-coef 0.1", flags, {"action": action}
    )
    batch = setup.batch()
    keep = batch["valid"]
    torch.testing.assert_close(batch["log_prob"][keep], log_prob_and_entropy(setup.agent, batch)[0][keep])
    setup.perturb()

    log_prob, entropy = (x[keep] for x in log_prob_and_entropy(setup.agent, batch))
    ratio, advantage = (log_prob - batch["log_prob"][keep]).exp(), batch["advantage"][keep]
    surrogate = torch.where(advantage > 0, ratio.clamp(max=1.1), ratio.clamp(min=0.9)) * advantage
    value, old, target = setup.outputs(batch)[1][keep], batch["value"][keep], batch["return"][keep]
    error = (value - target) ** 2
    if setup.args.clip_vloss:
        error = torch.maximum(error, (value.clamp(old - 0.1, old + 0.1) - target) ** 2)
    expected = -surrogate.mean() + 0.7 * error.mean() / 2 - 0.3 * entropy.mean()

    torch.testing.assert_close(script.module.ppo_loss(setup.agent, batch, setup.args)[0][keep].mean(), expected)
    expected = gradient(expected, setup.agent)
    actual, logged = stepped(setup, script.module.ppo_loss, batch)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.tensor(logged["losses/approx_kl"]), (ratio - 1 - ratio.log()).mean())
    torch.testing.assert_close(torch.tensor(logged["losses/clipfrac"]), ((ratio - 1).abs() > 0.1).float().mean())
    assert logged["losses/clipfrac"] > 0 and not keep.all()


@clipped
def test_a_huge_ratio_on_a_reset_step_does_no_harm(script):
    setup = Setup(script, "--env-id probes:Random-v0", {"action": "box"})
    batch = setup.batch()
    expected = stepped(setup, script.module.ppo_loss, batch)
    actual = stepped(setup, script.module.ppo_loss, batch | {"log_prob": batch["log_prob"] - 1000 * ~batch["valid"]})
    assert not batch["valid"].all() and actual[1] == expected[1] and np.isfinite(list(actual[1].values())).all()
    torch.testing.assert_close(actual[0], expected[0])


@pytest.mark.parametrize("action", ["multi-discrete", "box"])
def test_actions_are_drawn_from_the_policy(script, action):
    setup = Setup(script, "--env-id probes:Random-v0", {"action": action})
    setup.perturb(0.2)
    batch = setup.batch()
    policy = setup.outputs(batch)[0]
    samples = torch.stack([policy.sample()[0, 0] for _ in range(4000)])
    for i, factor in enumerate(factors(setup.agent, batch)):
        assert torch.equal(policy.mode[..., i], factor.mode)
        if action == "box":
            expected = factor.mean[0, 0].item(), factor.stddev[0, 0].item()
            assert (samples[:, i].mean().item(), samples[:, i].std().item()) == pytest.approx(expected, abs=0.03)
        else:
            expected = factor.probs[0, 0].tolist()
            assert (samples[:, i].bincount(minlength=len(expected)) / 4000).tolist() == pytest.approx(
                expected, abs=0.03
            )


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize("lstm_size", [0, 4])
def test_an_epoch_uses_each_valid_step_once_and_normalises_each_minibatch(script, lstm_size, monkeypatch):
    def spy(loss_function, agent, optimizer, minibatch, args):
        charted, valid = real(loss_function, agent, optimizer, minibatch, args), minibatch["valid"]
        advantages, weights = minibatch["advantage"][valid].numpy(), charted["weight"]
        assert (advantages.mean(), advantages.std(), weights.sum().item()) == pytest.approx((0, 1, 1), abs=1e-5)
        assert not weights[~valid].any()
        seen.extend(minibatch["return"][valid].tolist())
        return charted

    flags = f"--env-id probes:Random-v0 --num-envs 5 --num-minibatches 3 --update-epochs 1 --lstm-size {lstm_size}"
    setup, real = Setup(script, flags), script.module.gradient_step
    monkeypatch.setattr(script.module, "gradient_step", spy)
    seen = []
    batch, _ = setup.update(torch.optim.Adam(setup.agent.parameters()))
    assert sorted(seen) == sorted(batch["return"][batch["valid"]].tolist())


@clipped
@pytest.mark.parametrize(("target", "steps"), [("1e-9", 2), ("1e9", 10)])
def test_the_kl_target_ends_the_update(script, target, steps):
    epochs = script.optional(update_epochs=5, e_policy=5, e_value=5)
    run = script.train(script.small(), epochs, "--total-timesteps 1 --target-kl", target)
    assert run.checkpoint()["optimizer"]["state"][0]["step"] == steps


def test_no_critic_loss_leaves_the_critic_alone(script):
    setup = Setup(script, "--vf-coef 0")
    before = {name: p.clone() for name, p in setup.agent.named_parameters()}
    setup.update(torch.optim.Adam(setup.agent.parameters()))
    moved = {name.split(".")[0] for name, p in setup.agent.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {"actor", "policy_layer"}


@pytest.mark.parametrize(("limit", "expected"), [(1, [-0.6, -0.8]), (0, [-3, -4]), (9, [-3, -4])])
def test_gradient_clipping(script, limit, expected):
    def loss(agent, batch, args):
        return weight @ torch.tensor([3.0, 4.0]), {}

    weight, batch = (
        torch.zeros(2, requires_grad=True),
        dict(valid=torch.tensor([True, False]), weight=torch.tensor([1.0, 0.0])),
    )
    args = script.module.Args(max_grad_norm=limit)
    assert script.module.gradient_step(loss, None, torch.optim.SGD([weight], 1), batch, args)["grad_norm"] == 5
    assert weight.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("is_apart", "actor_step", "critic_step"), [(False, 12 / 13, 5 / 13), (True, 1, 1)])
def test_the_critic_may_be_clipped_apart(script, is_apart, actor_step, critic_step):
    def loss(agent, batch, args):
        return 12 * agent.policy_layer.bias[0] + 5 * agent.value_layer.bias[0], {}

    agent = Setup(script).agent
    biases = agent.policy_layer.bias, agent.value_layer.bias
    before = [bias[0].item() for bias in biases]
    batch = dict(valid=torch.tensor([True]), weight=torch.tensor([1.0]))
    args = script.module.Args(max_grad_norm=1, clip_apart=is_apart)
    script.module.gradient_step(loss, agent, torch.optim.SGD(agent.parameters(), 1), batch, args)
    steps = [old - bias[0].item() for old, bias in zip(before, biases, strict=True)]
    assert steps == pytest.approx([actor_step, critic_step], rel=1e-5)


def test_the_rate_follows_the_step(script):
    run = script.train(script.small(), "--learning-rate 0.01 --total-timesteps 300")
    steps, rates = run.chart("charts/learning_rate").T
    assert rates == pytest.approx(0.01 * (1 - np.r_[0, steps[:-1]] / 300))
    run = script.train(script.small(), "--learning-rate 0.01 --no-anneal-lr")
    assert run.chart("charts/learning_rate")[:, 1] == pytest.approx(0.01)


@pytest.mark.parametrize(("obs", "action"), [("nested", "multi-discrete"), ("picture", "box")])
def test_nothing_is_left_on_the_cpu(script, obs, action):
    setup = Setup(script, "--env-id probes:Random-v0 --lstm-size 4", {"obs": obs, "action": action})
    module, meta = script.module, torch.device("meta")
    batch, agent = module.tree_map(lambda x: x.to(meta), setup.batch()), setup.agent.to(meta)
    batch["advantage"] = module.standardize(batch["advantage"], batch["valid"])
    loss_function(script)(agent, batch, setup.args)[0].sum().backward()
    envs = module.start_envs(setup.envs.vector, setup.args, meta)
    policy, _, state = agent(envs.observe() | {"state": agent.initial_state(4)})
    outputs = policy.log_prob(policy.sample()), *(x for x in module.leaves(state).values())
    assert all(x.is_meta for x in (*outputs, agent.policy_layer.weight.grad, agent.value_layer.weight.grad))


@pytest.mark.cuda
@pytest.mark.parametrize("flags", ["", "--lstm-size 8"])
@pytest.mark.parametrize(("obs", "action"), [("nested", "multi-discrete"), ("picture", "box")])
def test_a_gpu_trains_like_the_cpu_and_evaluates_without_one(script, flags, obs, action):
    one_minibatch = script.optional(num_minibatches=1)  # the two devices draw other random numbers
    flags = script.small(), "--env-id probes:Random-v0", flags, one_minibatch, {"obs": obs, "action": action}
    cpu, gpu = script.train(*flags), script.train(*flags, "--cuda")
    assert "cuda" in gpu.output
    assert gpu.chart("losses/value_loss")[0] == pytest.approx(cpu.chart("losses/value_loss")[0], rel=0.02)
    script.run("--eval-only --no-cuda --eval-episodes 1 --run-dir", gpu.path)


def test_no_function_changes_the_rollout_or_the_batch(script):
    flags = "--env-id probes:Random-v0 --lstm-size 4 --norm-adv", "--recompute-adv" * (script.name != "a2c_gae")
    flags += ("--no-norm-reward",)  # the scaler would learn from making the batch twice
    setup = Setup(script, *flags, {"obs": "nested", "action": "box"})
    rollout = setup.collect()
    before = script.module.tree_map(torch.clone, rollout)
    expected = script.module.tree_map(torch.clone, setup.batch(rollout))
    batch, _ = setup.update(torch.optim.Adam(setup.agent.parameters()), rollout)
    script.module.update_normalizers(setup.agent, batch)
    torch.testing.assert_close((rollout, batch), (before, expected), rtol=0, atol=0)
