"""The clipped loss, the update around it, and the learning rate."""

import numpy as np
import pytest
import torch
from copies import train_with_a_stop
from harness import Setup
from in_process import again, train
from reference import gradient, log_prob_and_entropy, stepped

clipped = pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
RANDOM = "--env-id probes:Random-v0"


@clipped
@pytest.mark.parametrize(("action", "flags"), [("mixed", "--clip-vloss --lstm-size 8"), ("discrete", ""), ("box", "")])
def test_loss_equals_a_plain_one(script, action, flags):
    coefficients = "--ent-coef 0.3 --vf-coef 0.7 --clip-coef 0.1 --bound-coef 0"  # test_bounds.py has the last
    setup = Setup(script, RANDOM, coefficients, flags, {"action": action})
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
    batch["log_prob"] = batch["log_prob"] - 1000 * ~keep  # a huge ratio on a reset step must do no harm
    actual, logged = stepped(setup, script.module.ppo_loss, batch)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.tensor(logged["losses/approx_kl"]), (ratio - 1 - ratio.log()).mean())
    torch.testing.assert_close(torch.tensor(logged["losses/clipfrac"]), ((ratio - 1).abs() > 0.1).float().mean())
    assert logged["losses/clipfrac"] > 0 and not keep.all()


@clipped
@pytest.mark.parametrize(("target", "steps"), [("1e-9", 2), ("1e9", 10)])
def test_the_kl_target_ends_the_update(script, target, steps):
    epochs = script.optional(update_epochs=5, e_policy=5, e_value=5)
    run = train(script, epochs, "--total-timesteps 1 --target-kl", target)
    assert run.checkpoint()["optimizer"]["state"][0]["step"] == steps


def test_no_critic_loss_leaves_the_critic_alone(script):
    setup = Setup(script, "--vf-coef 0")
    before = {name: p.clone() for name, p in setup.agent.named_parameters()}
    setup.update(torch.optim.Adam(setup.agent.parameters()))
    moved = {name.split(".")[0] for name, p in setup.agent.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {"actor", "policy_layer"}


def test_no_function_changes_the_rollout_or_the_batch(script):
    flags = "--env-id probes:Random-v0 --lstm-size 4 --norm-adv", "--recompute-adv" * (script.name != "a2c_gae")
    flags += ("--no-norm-reward",)  # the scaler would learn from making the batch twice
    setup = Setup(script, *flags, {"obs": "nested", "action": "box"})
    rollout = setup.collect()
    before = script.module.tree_map(torch.clone, rollout)
    expected = script.module.tree_map(torch.clone, setup.batch(rollout))
    batch, _ = setup.update(torch.optim.Adam(setup.agent.parameters()), rollout)
    script.module.update_normalizers(setup.agent, batch)
    torch.testing.assert_close((rollout, batch), (before, expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize("lstm_size", [0, 4])
def test_an_epoch_uses_each_valid_step_once_and_standardises_each_minibatch(script, lstm_size, monkeypatch):
    real, seen = script.module.ppo_loss, []
    monkeypatch.setattr(script.module, "ppo_loss", lambda *x: seen.append(x[1]) or real(*x))
    setup = Setup(script, RANDOM, f"--num-envs 5 --num-minibatches 3 --update-epochs 1 --lstm-size {lstm_size}")
    batch, _ = setup.update(torch.optim.Adam(setup.agent.parameters()))
    for advantages in (each["advantage"][each["valid"]].numpy() for each in seen):
        assert (advantages.mean(), advantages.std()) == pytest.approx((0, 1), abs=1e-5)
    used = torch.cat([each["return"][each["valid"]] for each in seen])
    assert len(seen) == 3 and sorted(used) == sorted(batch["return"][batch["valid"]])
    assert train(script, "--num-envs 1 --num-steps 2 --num-minibatches 2").step() >= 96, "minibatches of one"


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [("1", [12 / 13, 5 / 13]), ("1 --clip-apart", [1, 1]), ("0", [12, 5]), ("14", [12, 5])],
)
def test_gradient_clipping(script, flags, expected, monkeypatch):
    def loss(agent, batch, args):
        return 12 * agent.policy_layer.bias[0] + 5 * agent.value_layer.bias[0], {"value_loss": batch["return"]}

    monkeypatch.setattr(script.module, "ppo_loss", loss)
    setup = Setup(script, "--num-minibatches 1 --update-epochs 1 --max-grad-norm", flags)
    _, logged = setup.update(torch.optim.SGD(setup.agent.parameters(), 1))
    steps = [-layer.bias[0].item() for layer in (setup.agent.policy_layer, setup.agent.value_layer)]
    assert steps == pytest.approx(expected, rel=1e-5)
    assert logged["losses/grad_norm"] == pytest.approx(12 if "apart" in flags else 13)


@pytest.mark.parametrize("is_annealed", [True, False])
def test_the_rate_follows_the_step_and_a_new_budget_is_recorded(script, is_annealed):
    run = train(script, "--env-id probes:Constant-v0 --learning-rate 0.003", "--no-anneal-lr" * (not is_annealed))
    assert ("10%" in again(script, run, "--total-timesteps 960").output) == is_annealed
    assert again(script, run).json("config")["earlier_budgets"] == [96] * is_annealed
    expected = [0.003, 0.002, 0.001, 0.0027] if is_annealed else 0.003
    assert run.chart("charts/learning_rate")[:4, 1] == pytest.approx(expected)


@pytest.mark.scripts("ppo", "ppg")
def test_the_adaptive_rate_follows_the_kl_through_a_stop_and_within_bounds(script):
    run = train_with_a_stop(script, 6400, script.small(), RANDOM, "--num-envs 16 --adaptive-kl 1e-4")
    rates, kls = (run.chart(tag)[:, 1] for tag in ("charts/learning_rate", "losses/approx_kl"))
    factors = np.select([kls > 2e-4, kls < 5e-5], [1 / 1.5, 1.5], 1)
    assert rates[1:] == pytest.approx((rates * factors).clip(1e-5, 1e-2)[:-1], rel=1e-5)
    assert len(set(factors)) == 3 and 5e-5 < np.median(kls[-20:]) < 2e-4
    for target, rate, last in (1e-30, 1e-4, 1e-5), (1e3, 1e-3, 1e-2), (1e3, 0.05, 0.05):
        run = train(script, f"--adaptive-kl {target} --learning-rate {rate} --total-timesteps 300")
        assert run.chart("charts/learning_rate")[-1, 1] == pytest.approx(last)
