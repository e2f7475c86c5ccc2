"""Applies each patch in recipes/ to a copy of ppo.py, and checks that it does what its head says."""

import copy
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import PLAIN, imported, patched, train_with_a_stop
from gymnasium.spaces import Box
from harness import ROOT, Setup, same_weights
from in_process import refusal, train

QUICK = "--num-envs 16 --num-steps 32 --num-minibatches 2 --update-epochs 4 --eval-episodes 0 --log-interval 0"


@pytest.mark.slow
def test_random_network_distillation():
    flags = QUICK, "--env-id probes:Lock-v0 --gamma 0.9 --ent-coef 0.1"
    run = train_with_a_stop(patched("rnd"), 40_000, *flags)
    assert run.json("summary")["train_return"] > 0.8
    assert not PLAIN.train(*flags, "--total-timesteps 40000").episodes()[:, 1].any()

    bonus, before, after = run.chart("charts/bonus")[:, 1], run.stopped["agent"], run.checkpoint()
    assert 0 < bonus[-5:].mean() < bonus[:5].mean() / 10
    assert after["rnd_optimizer"]["state"][0]["step"] >= len(bonus) == after["progress"]["iteration"]
    assert torch.equal(before["target.2.weight"], after["agent"]["target.2.weight"])
    assert len(after["optimizer"]["state"]) == 12, "PPO's optimiser trains the predictor too"


def test_gru():
    flags = "--env-id probes:Recall-v0 --lstm-size 32 --num-steps 16 --update-epochs 2 --learning-rate 5e-3"
    run = train_with_a_stop(patched("gru"), 20_000, QUICK, flags, "--eval-episodes 20 --eval-greedy")
    assert run.checkpoint()["agent"]["memory.cell.weight_hh"].shape == (3 * 32, 32)
    assert run.json("summary")["train_return"] > 0.9 and run.json("eval")["returns"] == [1] * 20


def test_beta_distribution():
    """The best action is the upper bound. A Gaussian's clipped samples land on it exactly, and a Beta's only near."""
    flags = QUICK, "--env-id probes:Target-v0 --learning-rate 1e-2 --eval-episodes 1 --eval-greedy"
    flags += ("--activation tanh",)  # unbounded layers sharpen the Beta until float32 rounds a sample to the bound
    run = train_with_a_stop(patched("beta"), 6000, *flags, {"best": [20]})
    assert run.json("summary")["train_return"] > -0.5 and run.json("eval")["returns"][0] > -0.1
    gaussian = PLAIN.train(*flags, "--total-timesteps 2000", {"best": [20]})
    assert run.episodes()[:, 1].max() < 0 and (gaussian.episodes()[:, 1] == 0).mean() > 0.2


def test_cost_value():
    """The reward is a - 1 and the cost is a², so the best action is 0.5, not 1."""
    flags = "--env-id probes:Target-v0 --no-norm-reward --learning-rate 5e-3 --eval-episodes 1 --eval-greedy"
    script = patched("cost-value")
    run = train_with_a_stop(script, 8000, QUICK, flags, {"low": -1, "high": 1, "best": [1]})
    assert run.json("eval")["returns"][0] == pytest.approx(-0.5, abs=0.1)
    cost, value = (run.chart(f"losses/{name}")[-5:, 1].mean() for name in ("cost", "cost_value"))
    assert cost > 0.15 and value == pytest.approx(cost, abs=0.03)


def test_cost_from_info():
    from_info = ("list[str] = []", 'list[str] = ["cost"]'), ('    batch["cost"] = batch["action"]', "    #")
    flags = "--env-id probes:Costly-v0 --gamma 0.5 --learning-rate 1e-2 --total-timesteps 10000"
    run = patched("cost-value", *from_info).train(QUICK, flags)
    assert run.chart("losses/cost_value")[-1, 1] == pytest.approx((5.5 + 7 + 6) / 3, abs=0.1)


def test_dropout():
    flags = "--env-id probes:Target-v0 --num-minibatches 1 --update-epochs 1 --learning-rate 1e-2 --num-steps 8"
    script = patched("dropout")
    run = train_with_a_stop(script, 6000, QUICK, flags, "--eval-episodes 3 --eval-greedy", {"best": [17]})
    returns = run.json("eval")["returns"]
    assert min(returns) > -0.5
    # Equal rows of one batch may round differently, so each episode is compared with itself under other noise.
    script.run("--eval-seed 9 --total-timesteps 6000 --run-dir", run.path)
    assert run.json("eval")["returns"] == returns, "evaluation has no dropout"
    assert run.chart("losses/approx_kl")[-10:, 1].min() > 1e-4, "the old log-probabilities are those that acted"


def test_kl_penalty():
    run = train_with_a_stop(patched("kl-penalty"), 20_000, QUICK)
    coefficients = run.chart("charts/kl_coef")[:, 1]
    assert len(set(coefficients)) > 2 and run.checkpoint()["agent"]["kl_coef"] == coefficients[-1]
    assert np.abs(np.diff(np.log2(coefficients))).max() < 1.001
    assert run.json("summary")["train_return"] > 60  # random play gets 22


def test_critic_optimiser():
    def moved(first, second):
        first, second = first.checkpoint()["agent"], second.checkpoint()["agent"]
        return {key.split(".")[0] for key in first if "weight" in key and not torch.equal(first[key], second[key])}

    script = imported(patched("critic-optimizer"))
    flags = "--env-id probes:Constant-v0 --lstm-size 4 --target-kl 0 --total-timesteps 32"
    run, initial = train(script, flags), train(PLAIN, flags, "--learning-rate 0")
    assert [run.checkpoint()[name]["state"][0]["step"] for name in ("optimizer", "critic_optimizer")] == [2, 4]
    assert moved(initial, train(script, flags, "--learning-rate 0")) == {"critic", "value_layer"}
    assert moved(run, train(PLAIN, flags, "--vf-coef 0")) == {"critic", "value_layer"}
    script = imported(patched("critic-optimizer", ("Adam(critic, 1e-3", "Adam(critic, 0.0")))
    assert moved(initial, train(script, flags)) == {"memory", "actor", "policy_layer"}


def test_curriculum():
    """Episodes of ten steps always score well enough."""
    flags = PLAIN.small(), "--env-id Pendulum-v1 --num-workers 2", {"max_episode_steps": 10}
    gravity = train_with_a_stop(patched("curriculum"), 1600, *flags).chart("charts/gravity")[:, 1]
    assert gravity[0] == 2 and gravity[-1] == 10 and (np.diff(gravity) >= 0).all()


def test_entropy_schedule():
    flags = "--env-id probes:Bandit-v0 --ent-coef 1 --no-norm-adv --no-norm-reward --no-anneal-lr --learning-rate 1e-2"
    shares = train_with_a_stop(patched("entropy-schedule"), 10_000, QUICK, flags).episodes()[:, 1]
    assert shares[1000:3000].mean() < 0.85 and shares[-500:].mean() > 0.95


@pytest.mark.parametrize(("end", "window"), [(0.02, 3), (0.02, 20), (0.4, 3)])
def test_the_transformer_replays_what_it_acted(end, window):
    flags = f"--env-id probes:Random-v0 --lstm-size 8 --window {window}"
    setup = Setup(imported(patched("transformer")), flags, {"end": end})
    setup.perturb(0.5)
    for _ in range(4):
        rollout = setup.collect()
        policy, values = setup.outputs(setup.batch(rollout))
        torch.testing.assert_close(values, rollout["value"][:-1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(policy.log_prob(rollout["action"]), rollout["log_prob"], atol=1e-4, rtol=1e-4)
    assert rollout["state"]["cache"].shape == (1, 4, 2, window, 8), "only the first step's cache is kept"


def test_the_transformer_sees_its_window_of_its_own_episode():
    memory = Setup(imported(patched("transformer")), "--lstm-size 8 --window 3 --memory-layers 2").agent.memory

    def steps_that_reach_the_last(start):
        xs = torch.randn(12, 1, memory.embedding.in_features, requires_grad=True)
        state = {key: x[None] for key, x in memory.initial_state(1).items()}
        memory(xs, (torch.arange(12) == start)[:, None], state)[0][-1].sum().backward()
        return xs.grad.flatten(1).any(1).nonzero().flatten().tolist()

    assert steps_that_reach_the_last(0) == list(range(5, 12)) and steps_that_reach_the_last(9) == [9, 10, 11]


@pytest.mark.slow
def test_the_transformer_recalls_a_cue():
    flags = QUICK, "--env-id probes:Recall-v0 --lstm-size 16 --memory-layers 1 --num-steps 16 --learning-rate 5e-3"
    assert train_with_a_stop(patched("transformer"), 12_000, *flags, "--window 6").json("summary")["train_return"] > 0.9


def test_the_entity_encoder_ignores_the_order_of_rows():
    script = imported(patched("entity-encoder"))
    policy = script.module.load_policy(train(script, "--env-id examples.forage:Forage").path)
    obs = np.random.default_rng(0).uniform(-1, 1, (10, 3)).astype(np.float32)
    assert policy.agent.encoder.normalizer.moments[0].tolist() == [960] * 3
    batch = torch.tensor(np.stack([obs, obs[::-1], obs[:, ::-1]]))
    encoded, with_other_rows_first, with_other_columns_first = policy.agent.encoder({"obs": batch})
    torch.testing.assert_close(with_other_rows_first, encoded)
    assert (with_other_columns_first - encoded).abs().max() > 1e-3


def test_gsde_keeps_its_noise_for_the_interval_and_knows_its_density():
    flags = "--env-id probes:Target-v0 --sde-interval 4 --num-envs 1000 --init-log-std 0"
    setup = Setup(imported(patched("gsde")), flags)
    setup.perturb()
    rollout = setup.collect()
    actions = rollout["action"]  # the observation never changes
    assert (actions[:4] == actions[0]).all() and (actions[4:] == actions[4]).all() and (actions[0] != actions[4]).all()
    policy, _ = setup.outputs(setup.batch(rollout))
    torch.testing.assert_close(policy.log_prob(actions), rollout["log_prob"])
    scores = ((actions - policy.mean) / policy.log_std.exp())[::4]
    assert scores.mean().item() == pytest.approx(0, abs=0.06) and scores.std().item() == pytest.approx(1, abs=0.05)


def test_a_student_follows_its_teacher_and_then_its_reward():
    """The teacher has learned that 12 is best, and the student's reward says 18."""
    script = patched("distillation")
    flags = QUICK, "--env-id probes:Target-v0 --num-steps 8 --learning-rate 1e-2 --no-anneal-lr --hidden-size 32"
    teacher = script.train(*flags, "--total-timesteps 6000 --anneal-lr", {"best": [12]})  # so that it settles
    flags += (f"--teacher {teacher.path} --distill-steps 2000", {"best": [18]})
    errors = -train_with_a_stop(script, 8000, *flags).episodes()[:, 1]
    assert errors[1700:2000].mean() == pytest.approx(6, abs=0.5) and errors[-300:].mean() < 1


def test_a_teacher_obeys_masks_must_fit_and_is_not_held_back_by_the_kl():
    script = imported(patched("distillation"))
    teacher = f"--teacher {train(script, '--env-id Taxi-v4').path}"
    flags = "--env-id Taxi-v4 --no-anneal-lr", teacher
    free = train(script, *flags)
    assert free.chart("losses/policy_loss")[:, 1].max() < 10
    assert same_weights(free, train(script, *flags, "--target-kl 1e-12 --adaptive-kl 1e-12"))
    assert "other spaces" in refusal(script, teacher)
    assert "no memory" in refusal(script, "--teacher", train(script, "--lstm-size 4").path)


def test_muon_moves_hidden_layers_as_torch_s_does_and_the_others_as_adam():
    setup = Setup(imported(patched("muon")), "--learning-rate 0.01")
    ours, theirs = setup.agent, copy.deepcopy(setup.agent)
    before = copy.deepcopy(ours.state_dict())
    hidden = [x.weight for x in (*theirs.actor[::2], *theirs.critic[::2])]
    optimizers = [
        setup.module.make_muon(ours, setup.args),
        torch.optim.Muon(hidden, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([p for p in theirs.parameters() if p not in set(hidden)], 0.01, eps=1e-5),
    ]
    for _ in range(3):
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            q.grad = torch.randn_like(p)
            p.grad = q.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for (name, p), q in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (p - q).norm() < 0.05 * (q - before[name]).norm(), name  # torch's works in bfloat16


def test_muon_learns_through_a_stop():
    assert train_with_a_stop(patched("muon"), 20_000, QUICK).json("summary")["train_return"] > 60  # random play gets 22


def test_impoola_does_not_see_where_a_thing_is():
    def change(script):
        args = script.args("--encoder impala --no-norm-obs")
        encoder = script.module.ImageEncoder(Box(0, 255, (8, 512, 3), np.uint8), args)
        images = torch.zeros(3, 8, 512, 3, dtype=torch.uint8)
        images[1, :, 200:208] = images[2, :, 296:304] = 255  # far from the edges, and a whole number of strides apart
        blank, left, right = encoder(images)
        return ((left - right).norm() / (left - blank).norm()).item()

    assert change(imported(patched("impoola"))) < 1e-3 and change(PLAIN) > 0.5


def test_the_mirror_loss_makes_a_policy_symmetric_and_a_false_mirror_is_refused():
    def asymmetry(coefficient):
        flags = task, "--mirror-obs 1 -2 -3 --mirror-action -1 --total-timesteps 3000 --num-steps 64"
        flags += (f"--mirror-coef {coefficient}",)
        policy = script.module.load_policy(train(script, *flags).path)
        obs = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
        return np.abs(policy(obs, batched=True) + policy(obs * [1, -1, -1], batched=True)).mean()

    script, task = imported(patched("mirror")), "--env-id Pendulum-v1"
    assert asymmetry(40) < asymmetry(0) / 5
    assert "1 to 3 once" in refusal(script, task, "--mirror-obs 1 2 --mirror-action -1")
    assert "no mirror" in refusal(script, task, "--mirror-obs 2 3 1 --mirror-action -1")


def test_walker2d_s_mirror_is_a_symmetry_of_its_physics():
    head = (ROOT / "recipes/mirror.patch").read_text()
    for_obs, for_action = (np.array(x.split(), int) - 1 for x in re.findall(r"--mirror-\w+ ([\d ]+)", head))
    env, twin = gym.make("Walker2d-v5").unwrapped, gym.make("Walker2d-v5").unwrapped
    obs, _ = env.reset(seed=0)
    twin.reset(seed=0)
    twin.set_state(np.append(env.data.qpos[0], obs[for_obs][:8]), obs[for_obs][8:])
    for action in np.random.default_rng(0).uniform(-0.3, 0.3, (20, 6)):
        np.testing.assert_allclose(twin.step(action[for_action])[0], env.step(action)[0][for_obs], atol=1e-3)


def test_pqn_s_targets_are_q_lambda_returns_over_legal_actions():
    setup = Setup(imported(patched("pqn")), "--env-id Taxi-v4 --gamma 0.9 --gae-lambda 0.7 --no-norm-reward")
    setup.perturb(0.5)
    rollout = setup.collect()
    legal = rollout["legal"].squeeze(-2)
    assert legal[:-1].gather(-1, rollout["action"]).all()
    best = setup.agent(rollout)[0].q.masked_fill(~legal, -1e9).amax(-1)
    expected = [best[-1]]
    for t in reversed(range(8)):
        expected.insert(0, rollout["reward"][t].float() + 0.9 * (0.7 * expected[0] + 0.3 * best[t + 1]))
    torch.testing.assert_close(setup.batch(rollout)["return"], torch.stack(expected[:-1]), atol=1e-4, rtol=1e-4)


def test_pqn_learns_through_a_stop():
    run = train_with_a_stop(patched("pqn"), 30_000, "--log-interval 0 --eval-episodes 5")
    assert run.chart("charts/epsilon")[[0, -1], 1] == pytest.approx([1, 0.01])
    assert run.json("summary")["eval_return"] > 100  # random play gets 22
