"""Ends of episodes, rollouts and lives, and the statistics that depend on them."""

import numpy as np
import pytest
import torch
from copies import edited
from harness import Setup, plumbing, same_weights
from hypothesis import given
from hypothesis import strategies as st


@pytest.mark.parametrize("num_steps", [3, 4, 7])
def test_a_final_observation_enters_no_loss_or_statistic(script, num_steps):
    flags = script.small(), f"--env-id probes:Final-v0 --num-steps {num_steps}"
    first, second = (script.train(*flags, {"final": final}) for final in (999.0, -5.0))
    assert same_weights(first, second)
    assert first.checkpoint()["agent"]["encoder.parts.obs.mean"].item() == pytest.approx(1, abs=0.05)
    assert (first.chart("losses/value_loss") == second.chart("losses/value_loss")).all()


def test_a_chain_learns_each_value(script):
    flags = "--env-id probes:Chain-v0 --gamma 0.9 --gae-lambda 0 --no-norm-reward --learning-rate 5e-3 --num-envs 16"
    run = script.train(script.small(), flags, "--total-timesteps 8000")
    setup = Setup(script, flags)
    setup.agent.load_state_dict(run.checkpoint()["agent"])
    assert setup.outputs(setup.batch())[1][:2, 0].tolist() == pytest.approx([0.9, 1], abs=0.01)


def test_rollouts_of_one_step(script):
    run = script.train(script.small(), "--env-id probes:Bandit-v0 --num-steps 1 --num-envs 16 --total-timesteps 3000")
    assert run.json("summary")["train_return"] > 0.9


def test_a_rollout_of_reset_steps_moves_nothing(script):
    setup = Setup(script, "--env-id probes:Bandit-v0 --num-steps 1")
    optimizer = torch.optim.Adam(setup.agent.parameters())
    assert setup.update(optimizer)[1]
    before = [p.clone() for p in setup.agent.parameters()]
    assert setup.update(optimizer)[1] == {}
    assert all(map(torch.equal, before, setup.agent.parameters()))


def test_without_memory_recall_is_chance(script):
    run = script.train(script.small(), "--env-id probes:Recall-v0 --num-envs 16 --num-steps 16 --total-timesteps 20000")
    assert run.episodes()[-1000:, 1].mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("end", [0.02, 0.4], ids=["long episodes", "short episodes"])
@pytest.mark.parametrize("action", ["multi-discrete", "box"])
def test_lstm_replay_equals_acting(script, end, action):
    setup = Setup(script, "--env-id probes:Random-v0 --lstm-size 8", {"end": end, "action": action})
    setup.perturb()
    for _ in range(4):
        rollout = setup.collect()
        policy, values = setup.outputs(setup.batch(rollout))
        torch.testing.assert_close(values, rollout["value"][:-1])
        torch.testing.assert_close(policy.log_prob(rollout["action"]), rollout["log_prob"])
    assert all(x[0].any() for x in script.module.leaves(rollout["state"]).values()), "memory carries across rollouts"


def test_memory_reaches_the_final_observation_and_no_further(script):
    setup = Setup(script, "--env-id probes:Constant-v0 --lstm-size 8", {"max_episode_steps": 2})
    rollout = setup.collect()
    assert rollout["valid"][:, 0].tolist() == [True, True, False] * 2 + [True, True]
    assert rollout["start"][:, 0].tolist() == [True, False, False] * 3
    # Every observation is the same, so only memory can make a value differ from the first.
    assert (rollout["value"] != rollout["value"][0, 0]).tolist() == [[x] * 4 for x in [False, True, True] * 3]


@plumbing
def test_no_gradient_crosses_an_episode_end(script):
    memory = script.module.Memory(3, 8)
    x, starts = torch.randn(6, 1, 3, requires_grad=True), torch.tensor([0, 0, 0, 1, 0, 0]).bool()[:, None]
    memory.replay(x, starts, dict(hidden=torch.randn(1, 8), cell=torch.randn(1, 8)))[-1].sum().backward()
    assert x.grad.any(-1).flatten().tolist() == [False] * 3 + [True] * 3


@plumbing
@given(seed=st.integers(0, 2**32), steps=st.integers(1, 12), envs=st.integers(1, 4), rate=st.floats(0, 1))
def test_the_fused_replay_equals_the_plain_loop(script, seed, steps, envs, rate):
    torch.manual_seed(seed)
    fused, xs = script.module.Memory(3, 5), (10 * torch.randn(steps, envs, 3)).requires_grad_()
    plain, starts = script.module.Memory(3, 5), torch.rand(steps, envs) < rate
    del plain.cell
    plain.cell = fused.cell.forward  # not an LSTMCell, so `replay` takes the loop
    state, weights = dict(hidden=torch.randn(envs, 5), cell=torch.randn(envs, 5)), torch.randn(steps, envs, 5)
    results = []
    for memory in fused, plain:
        outputs = memory.replay(xs, starts, state)
        results.append((outputs, torch.autograd.grad((weights * outputs).sum(), [xs, *fused.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@plumbing
@pytest.mark.slow
def test_a_lost_life_terminates_without_a_reset(script):
    flags = "--env-id BreakoutNoFrameskip-v4 --num-envs 2 --num-steps 600 --lstm-size 4 --encoder mlp --hidden-size 2"
    setup = Setup(script, flags)
    rollout = setup.collect()
    end = rollout["valid"][:, 0].tolist().index(False)  # the first game is over
    lives = rollout["terminated"][:end, 0].nonzero().flatten()
    assert len(lives) == 5 and rollout["valid"][:end, 0].all()
    assert not rollout["start"][1 : end + 1, 0].any()
    assert end in setup.envs.take_episodes()["length"]


def test_rewards_are_scaled_by_the_spread_of_discounted_returns(script):
    setup = Setup(
        script, "--env-id probes:Constant-v0 --gamma 0.5 --num-steps 6", {"max_episode_steps": 3, "reward": 8}
    )
    setup.rewards(setup.collect())
    rollout = setup.collect()  # an episode spans the two
    assert setup.rewards(rollout)[rollout["valid"]].tolist() == pytest.approx([8 / np.std([8, 12, 14])] * 16)


def test_clipped_rewards_are_signs(script):
    setup = Setup(script, "--env-id probes:Random-v0 --clip-reward --no-norm-reward")
    rollout = setup.collect()
    assert set(setup.rewards(rollout)[rollout["valid"]].tolist()) == {-1, 1}


@plumbing
@given(seed=st.integers(0, 2**32), sizes=st.lists(st.integers(2, 30), min_size=1), mean=st.floats(-1e4, 1e4))
def test_running_statistics_equal_those_of_all_the_data(script, seed, sizes, mean):
    normalizer = script.module.Normalizer(2)
    assert normalizer(torch.tensor([3.0, -2.0])).tolist() == [3, -2]
    data = torch.tensor(np.random.default_rng(seed).normal(mean, [1, 50], (sum(sizes), 2)), dtype=torch.float32)
    for part in data.split([*sizes, 0]):
        normalizer.observe(part)
    assert normalizer.mean.numpy() == pytest.approx(data.double().numpy().mean(0), rel=1e-6, abs=1e-6)
    assert normalizer.std.numpy() == pytest.approx(data.double().numpy().std(0), rel=1e-3)


@plumbing
@given(seed=st.integers(0, 2**32), sizes=st.lists(st.integers(2, 300), min_size=1), share=st.floats(0.01, 0.5))
def test_damping_widens_the_scale_of_rare_features_alone(script, seed, sizes, share):
    random = np.random.default_rng(seed)
    is_present = random.random((sum(sizes), 3)) < [1, share, 0]  # always, rarely and never
    is_present[0, 1] = True
    data = torch.tensor(random.normal(3, 1, is_present.shape) * is_present, dtype=torch.float32)
    normalizer = script.module.DampedNormalizer(3)
    for part in data.split([0, *sizes]):
        normalizer.observe(part)
    usual, rare, _ = data.double().numpy().std(0)
    assert normalizer.std.tolist() == pytest.approx([usual, rare / np.sqrt(is_present[:, 1].mean()), 1], rel=1e-3)


def test_a_damped_run_keeps_its_scaling_when_it_goes_on(script):
    flags = script.small(), "--env-id probes:Rare-v0"

    def read_event(run):
        return script.module.load_policy(run.path).agent.encoder({"obs": torch.tensor([[100.0]])}).item()

    plain = script.train(*flags, "--total-timesteps 2000", folder="plain")
    damped = script.train(*flags, "--total-timesteps 2000 --damp-rare", folder="damped")
    heir = script.train(*flags, "--total-timesteps 2000 --init-from", damped.path, folder="heir")
    continued = script.train(*flags, "--total-timesteps 4000", folder="damped")
    assert read_event(plain) > 3
    assert [read_event(heir), read_event(continued)] == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("lstm_size", [0, 4])
def test_normalizers_update_wherever_they_sit(script, lstm_size):
    setup = Setup(script, f"--env-id probes:Final-v0 --hidden-size 3 --lstm-size {lstm_size}")
    agent, module, seen = setup.agent, script.module, []
    agent.critic.append(deep := module.Normalizer(3))
    agent.extras = torch.nn.ModuleDict({"unused": module.Encoder(agent.env_spaces[0], setup.args)})
    batch = setup.batch()
    assert not any(x.moments.any() for x in agent.modules() if isinstance(x, module.Normalizer))
    module.update_normalizers(agent, batch)
    for encoder in agent.encoder, agent.extras["unused"]:
        assert encoder.parts["obs"].mean.item() == pytest.approx(batch["obs"]["obs"][batch["valid"]].mean().item())
    with deep.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0])):
        setup.outputs(batch)
    torch.testing.assert_close(deep.mean, seen[0][batch["valid"]].mean(0))
    assert deep.moments[0].tolist() == [batch["valid"].sum()] * 3


@plumbing
def test_a_rollout_is_raw_and_keeps_the_chosen_info(script, monkeypatch):
    monkeypatch.setattr(script.module, "INFO_KEYS", ["cost"])
    rollout = Setup(script, "--env-id probes:Costly-v0 --num-steps 5").collect()
    assert rollout["obs"]["obs"][:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1]
    assert rollout["reward"][:, 0].tolist() == [1, 1, 1, 0, 1] and rollout["cost"][:, 0].tolist() == [2, 4, 6, 0, 2]
    assert torch.equal(rollout["last_action"][1:], rollout["action"])


@plumbing
@given(seed=st.integers(0, 2**32), mean=st.sampled_from([0, 2e7, -1e12]), scale=st.sampled_from([1e-3, 1, 1e6]))
def test_statistics_do_not_drift_over_a_billion_samples(script, seed, mean, scale):
    scale *= 1 if mean else 1e-9
    data = torch.tensor(np.random.default_rng(seed).normal(mean, scale, (1000, 1)))
    statistics = script.module.Statistics(1, torch.float64)
    statistics.observe(data)
    statistics.moments[0] *= 1e6  # as if it had seen them a million times
    for part in data.repeat(2, 1).split(100):
        statistics.observe(part)
    assert statistics.std.item() == pytest.approx((data - mean).std(correction=0).item(), rel=0.01, abs=0)
    assert abs(statistics.mean - data.mean()) < 0.2 * scale and statistics.peak == data.abs().max()


@plumbing
def test_a_constant_observation_reads_as_zero(script):
    normalizer, data = (
        script.module.Normalizer(2, torch.float64),
        torch.tensor([[0.1, 1e15 / 3]] * 77, dtype=torch.float64),
    )
    for _ in range(3):
        normalizer.observe(data)
    assert not normalizer(data).any() and normalizer.std.tolist() == [1, 1]


@given(seed=st.integers(0, 2**32), scale=st.sampled_from([1e-9, 1, 1e9]), density=st.sampled_from([0.002, 0.05, 1]))
def test_scaling_keeps_the_ratio_of_rewards_and_their_size_moderate(script, seed, scale, density):
    torch.manual_seed(seed)
    scaler, ends = script.module.RewardScaler(0.99), torch.rand(202, 8) < density
    ends[100, :2] = True
    rewards = scale * torch.randn(200, 8) * ends[1:-1]
    scaled = scaler(rewards, {"start": ends[:-1], "valid": torch.ones(200, 8, dtype=torch.bool)})
    factors = (scaled / rewards)[rewards != 0]
    assert factors.tolist() == pytest.approx([factors[0].item()] * len(factors), rel=1e-5) and factors[0] > 0
    assert 1 < scaled.abs().max() < 10.001


SUBCLASS = "class Cell(nn.LSTMCell):\n    def forward(self, x, state): return super().forward(2 * x, state)\n"
MEMORIES = {
    "step": [("return hidden, {", "return 2 * hidden, {")],
    "cell": [("class Memory(", f"{SUBCLASS}class Memory("), ("init(nn.LSTMCell(", "init(Cell(")],
}


@pytest.mark.parametrize("edit", MEMORIES)
def test_an_edited_memory_replays_as_it_acts(edit):
    mine = edited(*MEMORIES[edit])
    run = mine.train(mine.small(), "--lstm-size 8 --num-minibatches 1 --update-epochs 1 --learning-rate 0.03")
    assert np.abs(run.chart("losses/old_approx_kl")[:, 1]).max() < 1e-6


@plumbing
@pytest.mark.parametrize("rows", [(-1, 3), (-1, 1)], ids=["steps", "entities"])
def test_a_normalizer_may_get_flattened_rows(script, rows):
    setup = Setup(script, "--env-id probes:Final-v0 --hidden-size 3")
    normalizer, batch, seen = script.module.Normalizer(rows[-1]), setup.batch(), []
    setup.agent.flat = normalizer
    setup.agent.critic.register_forward_hook(lambda _, __, x: seen.append(x) or normalizer(x.view(rows)).view_as(x))
    script.module.update_normalizers(setup.agent, batch)
    torch.testing.assert_close(normalizer.mean, seen[0][batch["valid"]].view(rows).mean(0))
