"""Running statistics of observations and rewards. An outlier must not ruin them, and a rare reward keeps its size."""

import numpy as np
import pytest
import torch
from glitches import Glitchy
from harness import Setup
from hypothesis import given
from hypothesis import strategies as st
from in_process import again, train

import ppo

pytestmark = pytest.mark.scripts("ppo", "ppo_multigpu")  # the second has its own, which combine the ranks
once = pytest.mark.scripts("ppo")
seeds = st.integers(0, 2**32)
GLITCHY = "--env-id glitches:Glitchy-v0"


@pytest.mark.parametrize("damp_rare", [False, True])
@given(seed=seeds, sizes=st.lists(st.integers(2, 99), min_size=1), mean=st.floats(-1e4, 1e4), rare=st.floats(0.01, 0.5))
def test_statistics_equal_those_of_all_the_data(script, damp_rare, seed, sizes, mean, rare):
    rng, normalizer = np.random.default_rng(seed), script.module.Normalizer(3, damp_rare=damp_rare)
    assert normalizer(torch.tensor([3.0, -2, 99])).tolist() == [3, -2, 10]
    is_present = rng.random((sum(sizes), 3)) < [1, rare, 0]
    is_present[0, 1] = True
    data = torch.tensor(rng.normal([mean, 30, 0], 1, is_present.shape) * is_present, dtype=torch.float32)
    for part in data.split([0, *sizes, 0]):
        normalizer.add(part)
    usual_std, rare_std, _ = data.double().numpy().std(0)
    damping = np.sqrt(is_present[:, 1].mean()) if damp_rare else 1
    assert normalizer.mean.numpy() == pytest.approx(data.double().numpy().mean(0), rel=1e-6, abs=1e-6)
    assert normalizer.std.tolist() == pytest.approx([usual_std, rare_std / damping, 1], rel=1e-3)


@given(seed=seeds, mean=st.sampled_from([0, 2e7, -1e12]), scale=st.sampled_from([1e-3, 1, 1e6]))
def test_statistics_do_not_drift_over_a_billion_samples_and_a_constant_reads_as_zero(script, seed, mean, scale):
    scale *= 1 if mean else 1e-9
    data = torch.tensor(np.random.default_rng(seed).normal([mean, 0.1, 1e15 / 3], [scale, 0, 0], (1000, 3)))
    normalizer = script.module.Normalizer(3, np.float64)
    normalizer.add(data)
    normalizer.moments[0] *= 1e6  # as if it had seen them a million times
    for part in data.repeat(2, 1).split(77):
        normalizer.add(part)
    assert normalizer.std.tolist() == pytest.approx([(data[:, 0] - mean).numpy().std(), 1, 1], rel=0.01, abs=0)
    assert abs(normalizer.mean[0] - data[:, 0].mean()) < 0.2 * scale and not normalizer(data)[:, 1:].any()


@once
@pytest.mark.parametrize(("lstm_size", "width"), [(0, 3), (4, 1)], ids=["steps", "entities"])
def test_a_subclass_deep_in_the_network_observes_its_valid_inputs_once(script, lstm_size, width):
    class Mine(script.module.Normalizer):
        def observe(self, rows):
            observed.append(rows)
            super().observe(rows)

    setup = Setup(script, f"--env-id probes:Final-v0 --hidden-size 3 --lstm-size {lstm_size}")
    agent, batch, inputs, observed = setup.agent, setup.batch(), [], []
    agent.deep, agent.unused = Mine(width), script.module.Encoder(setup.run.spaces[0], setup.args)
    agent.critic.register_forward_hook(lambda _, __, x: inputs.append(x) or agent.deep(x.view(-1, width)).view_as(x))
    script.module.update_normalizers(agent, batch)
    (rows,) = observed
    assert torch.equal(rows, inputs[0][batch["valid"]].view(-1, width))
    torch.testing.assert_close(agent.deep.mean, rows.mean(0))
    for encoder in agent.encoder, agent.unused:
        torch.testing.assert_close(encoder.parts["obs"].normalizer.mean, batch["obs"]["obs"][batch["valid"]].mean(0))


@once
def test_a_normalizer_of_one_s_own_observes_every_step_and_leaves_the_rewards_alone(script, monkeypatch):
    class Counter(torch.nn.Identity):
        def __init__(self, *arguments):
            super().__init__()
            self.count = torch.nn.Buffer(torch.tensor(0))

        def observe(self, rows):
            self.count += len(rows)

    monkeypatch.setattr(script.module, "Normalizer", Counter)
    run = train(script)
    agent = run.checkpoint()["agent"]
    assert agent["encoder.parts.obs.normalizer.count"] == agent["reward_scaler.statistics.moments"][0] == run.step()


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
def test_the_update_sees_the_statistics_that_acting_saw(script):
    run = train(script, "--env-id Pendulum-v1 --learning-rate 0")
    assert np.abs(run.chart("losses/old_approx_kl")[:, 1]).max() < 1e-6


@once
def test_a_damped_run_keeps_its_scaling_when_it_goes_on(script):
    flags = "--env-id probes:Rare-v0 --num-steps 64 --total-timesteps 2000"
    plain, damped = train(script, flags), train(script, flags, "--damp-rare")
    runs = plain, train(script, flags, "--init-from", damped.path), again(script, damped, "--total-timesteps 4000")
    sizes = [script.module.load_policy(run.path).agent.encoder({"obs": torch.tensor([100.0])}).item() for run in runs]
    assert sizes[0] > 3 and sizes[1:] == pytest.approx([1, 1], abs=0.05)


def test_rewards_are_scaled_by_the_spread_of_discounted_returns_or_clipped_to_signs(script):
    flags = "--env-id probes:Constant-v0 --gamma 0.5 --num-steps 6", {"max_episode_steps": 3, "reward": 8}
    setup = Setup(script, *flags)
    setup.rewards(setup.collect())
    rollout = setup.collect()  # an episode spans the two
    assert setup.rewards(rollout)[rollout["valid"]].tolist() == pytest.approx([8 / np.std([8, 12, 14])] * 16)
    setup = Setup(script, "--env-id probes:Random-v0 --clip-reward --no-norm-reward")
    rollout = setup.collect()
    assert set(setup.rewards(rollout)[rollout["valid"]].tolist()) == {-1, 1}


@given(seed=seeds, scale=st.sampled_from([1e-9, 1, 1e9]), density=st.sampled_from([0.002, 0.05, 1]))
def test_scaling_keeps_the_ratio_of_rewards_and_their_size_moderate(script, seed, scale, density):
    torch.manual_seed(seed)
    ends = torch.rand(202, 8) < density
    ends[100, :2] = True
    rewards = scale * torch.randn(200, 8) * ends[1:-1]
    scaled = script.module.RewardScaler(0.99)(rewards, {"start": ends[:-1], "valid": torch.ones(200, 8).bool()})
    factors = (scaled / rewards)[rewards != 0]
    assert factors.tolist() == pytest.approx([factors[0].item()] * len(factors), rel=1e-5) and factors[0] > 0
    assert 1 < scaled.abs().max() < 10.001


@pytest.mark.parametrize("step_reward", [0.0, -0.01])
def test_rare_rewards_keep_their_ratio_from_one_rollout_to_the_next(script, step_reward):
    def scaled(prize):
        rewards, start = torch.full((64, 16), step_reward), torch.zeros(65, 16).bool()
        rewards[-1, 0], start[0] = prize, True
        return scaler(rewards, {"start": start, "valid": torch.ones(64, 16).bool()})[-1, 0].item()

    scaler = script.module.RewardScaler(0.99)
    for _ in range(9 if step_reward else 1):  # it counts as 20 usual rewards, then twice as many: 0.2 x 2 ** 9 > 100
        scaled(100), scaled(step_reward)
    assert scaled(100) / scaled(25) == pytest.approx(4, rel=0.05)


@given(seed=seeds, shrinkage=st.sampled_from([1, 30, 100]))
def test_a_scale_that_fades_comes_to_follow_the_later_returns(script, seed, shrinkage):
    torch.manual_seed(seed)
    scaler = script.module.RewardScaler(0.0)
    rollout = {"start": torch.zeros(5, 256).bool(), "valid": torch.ones(4, 256).bool()}
    for size in [shrinkage] * 2 + [1] * 98:
        scaler(size * torch.randn(4, 256), rollout, fades=True)
    assert scaler.scale.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("step_reward", [0.0, -0.01])
def test_a_faded_scale_takes_a_known_prize_at_its_full_size(script, step_reward):
    def scaled(prize):
        rewards, start = torch.full((16, 4), step_reward), torch.zeros(17, 4).bool()
        rewards[-1, 0], start[0] = prize, True
        return scaler(rewards, {"start": start, "valid": torch.ones(16, 4).bool()}, fades=True)[-1, 0].item()

    scaler = script.module.RewardScaler(0.99)
    for prize in [100] * 12 + [step_reward] * 300:
        scaled(prize)
    # The critic is converted to `scale`. That follows the return, which the step rewards make up to 0.15 less.
    assert scaled(100) * scaler.scale.item() == pytest.approx(100, abs=0.15)


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg", "a2c_gae")
def test_pop_art_keeps_what_the_values_mean(script):
    setup = Setup(script, "--env-id Pendulum-v1 --pop-art --value-gain 1 --num-steps 16")
    setup.rewards(setup.collect())
    rollout = setup.collect()
    earlier_scale = setup.agent.reward_scaler.scale
    meant = {name: earlier_scale * rollout[name] for name in ("value", "next_value")}
    setup.rewards(rollout)
    scale = setup.agent.reward_scaler.scale
    assert not 0.99 < scale / earlier_scale < 1.01
    for values in rollout, script.module.with_values(setup.agent, rollout):
        torch.testing.assert_close({name: scale * values[name] for name in meant}, meant, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("scale", "is_kept"), [(1000, False), (0.001, False), (2, True)])
def test_inherited_statistics_stay_unless_the_rewards_are_on_another_scale(script, scale, is_kept):
    task = f"{GLITCHY} --no-pop-art"  # so that the statistics count every step
    source = train(script, task, {"scale": scale})
    new, fresh = (train(script, task, *flags).checkpoint()["agent"] for flags in (["--init-from", source.path], []))
    assert new["reward_scaler.statistics.moments"][0] == (192 if is_kept else 96)
    assert is_kept or new["reward_scaler.statistics.std"] == pytest.approx(fresh["reward_scaler.statistics.std"], 0.2)
    assert new["encoder.parts.obs.normalizer.moments"][0, 0] == 192


@given(seed=seeds, offset=st.sampled_from([0, 2e7]), scale=st.sampled_from([1e-6, 1, 1e6]))
def test_usual_values_pass_unchanged_and_an_outlier_is_pulled_in(seed, offset, scale):
    rows = torch.tensor(np.random.default_rng(seed).normal(offset, scale, (500, 3)))
    assert torch.equal(ppo.limit_outliers(rows, rows.new_zeros(3)), rows)
    rows[seed % 500, 1] += 1e9 * scale
    limited = ppo.limit_outliers(rows, rows.new_zeros(3))
    assert (limited != rows).sum() == 1 and (limited - offset).abs().max() < 50 * scale


def test_statistics_take_more_rows_than_a_float32_can_count():
    rows = torch.zeros(1, 1).expand(96 * 96 * 16 * 128, 1)  # the pixels of a rollout of float images
    assert torch.equal(ppo.limit_outliers(rows, torch.zeros(1)), rows)


@pytest.mark.parametrize("what", ["reward", "obs"])
def test_an_outlier_leaves_the_scales_near_their_own(script, what):
    def scales(at):
        Glitchy.steps = 0
        flags = "--num-envs 8 --num-steps 64 --total-timesteps 6000 --learning-rate 0 --hidden-size 4"
        agent = train(script, GLITCHY, flags, {"what": what, "at": at}).checkpoint()["agent"]
        rewards = torch.max(agent["reward_scaler.statistics.std"], agent["reward_scaler.statistics.moments"][3] / 10)
        return torch.cat([agent["encoder.parts.obs.normalizer.std"], rewards])

    ratios = torch.stack([scales([3]), scales([3000, 5000])]) / scales([])
    assert ratios.min() > 0.5 and ratios.max() < 5


@pytest.mark.parametrize("copies", [1, 16])
@pytest.mark.parametrize("gap", [0, 3])
def test_an_outlier_in_a_signal_that_has_only_been_zero_is_forgotten(script, copies, gap):
    def scales(outlier):
        normalizer, scaler = script.module.Normalizer(1), script.module.RewardScaler(0.99)
        for size in [0, outlier, *[0] * gap, *[1] * 30]:
            signal, start = torch.zeros(64, 16), torch.zeros(65, 16).bool()
            signal[-1, : copies if size > 1 else 2] = size
            normalizer.observe(signal.view(-1, 1))
            scaled = scaler(signal, {"start": start, "valid": torch.ones(64, 16).bool()})
        return [*normalizer(torch.tensor([0.0, 1])).tolist(), scaled.max().item()]

    assert scales(1e9) == pytest.approx(scales(0), rel=0.15, abs=0.1)


@pytest.mark.parametrize(("share", "rollouts"), [(0, 0), (0.3, 2), (1, 4)])
def test_observations_are_counted_for_the_given_share_of_the_run(script, share, rollouts):
    flags = f"--env-id Pendulum-v1 --num-envs 2 --num-steps 8 --total-timesteps 64 --norm-obs-until {share}"
    count, *_ = train(script, flags).checkpoint()["agent"]["encoder.parts.obs.normalizer.moments"]
    assert count.tolist() == [16 * rollouts] * 3
