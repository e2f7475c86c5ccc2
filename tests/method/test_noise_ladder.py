"""Each environment explores with its own noise, at first."""

import math

import pytest
import torch
from harness import Setup
from in_process import train
from torch import nn

RANDOM = "--env-id probes:Random-v0"


@pytest.mark.parametrize("action", ["box", "mixed"])
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_each_environment_has_its_own_noise_and_is_learned_from_by_it(script, action, momentum):
    flags = f"--num-envs 4 --num-steps 12 --ladder-steps 100 --init-log-std 0 --action-momentum {momentum}"
    setup = Setup(script, RANDOM, flags, {"action": action})
    nn.init.zeros_(setup.agent.policy_layer.weight)
    batch, dims = setup.batch(), setup.agent.actions.dims
    policy = setup.outputs(batch)[0]
    box = getattr(policy, "box", policy)

    boldness = torch.tensor([[0], [1 / 3], [2 / 3], [1]]) * min(1, math.sqrt(2 / dims))
    last_action = batch["action"][:-1, :, -dims:] * ~batch["start"][1:, :, None]
    carried = momentum * last_action.clamp(-1, 1) + (1 - momentum) * boldness * last_action.clamp(-3, 3)
    torch.testing.assert_close(box.mean[1:], carried)
    torch.testing.assert_close(box.log_std, boldness.expand(12, 4, dims))
    torch.testing.assert_close(policy.log_prob(batch["action"]), batch["log_prob"])


@pytest.mark.parametrize(("ladder_steps", "total"), [(400, 10_000), (10_000, 800)], ids=["its length", "half the run"])
def test_the_ladder_fades_over(script, ladder_steps, total):
    flags = f"--num-envs 2 --num-steps 8 --total-timesteps {total} --ladder-steps {ladder_steps} --init-log-std 0"
    setup = Setup(script, "--env-id Pendulum-v1", flags)
    for step, boldness in (0, 1), (300, 0.25), (400, 0), (700, 0):
        setup.run.global_step = step
        log_std = setup.outputs(setup.batch())[0].log_std
        torch.testing.assert_close(log_std, torch.tensor([[0.0], [boldness]]).expand(8, 2, 1))


def test_the_critic_knows_the_noise_and_assumes_none_outside_training(script):
    setup = Setup(script, "--env-id Pendulum-v1 --num-envs 2 --num-steps 8 --ladder-steps 100 --value-gain 1")
    batch = setup.batch()
    outside = setup.outputs(batch | {"obs": {"obs": batch["obs"]["obs"]}})[1]
    torch.testing.assert_close(outside[:, 0], batch["value"][:, 0])
    assert (outside[:, 1] != batch["value"][:, 1]).all()


def test_evaluation_and_fine_tuning_have_the_plain_noise(script):
    flags = "--env-id Pendulum-v1 --num-envs 8 --num-steps 100 --total-timesteps 1 --learning-rate 0 --log-interval 0"
    flags += " --no-norm-obs"
    bold = train(script, flags, "--ladder-steps 100 --init-log-std -1 --eval-episodes 2")
    tuned = train(script, flags, "--init-from", bold.path, "--eval-episodes 2")
    plain_entropy = -1 + 0.5 * math.log(2 * math.pi * math.e)
    assert bold.chart("losses/entropy")[-1, 1] == pytest.approx(plain_entropy + 0.5, abs=0.01)
    assert tuned.chart("losses/entropy")[-1, 1] == pytest.approx(plain_entropy, abs=0.01)
    assert tuned.json("eval")["returns"] == pytest.approx(bold.json("eval")["returns"])


@pytest.mark.parametrize("memory", ["", "--lstm-size 4"])
def test_a_critic_without_hidden_layers_knows_the_noise_too(script, memory):
    flags = f"--num-envs 2 --num-steps 4 --value-gain 1 {memory}" + " --arch detach" * (script.name == "ppg")
    setup = Setup(script, RANDOM, flags, {"obs": "picture", "action": "box"})
    batch = setup.batch()
    plain = setup.outputs(batch | {"obs": {"obs": batch["obs"]["obs"]}})[1]
    assert (plain[:, 1] != batch["value"][:, 1]).all()


@pytest.mark.scripts("ppo_multigpu")
def test_ranks_share_one_ladder(script, monkeypatch):
    setup = Setup(script, "--env-id Pendulum-v1 --num-envs 2")
    monkeypatch.setattr(script.module.ranks, "size", 3)
    rungs = []
    for rank in range(3):
        monkeypatch.setattr(script.module.ranks, "rank", rank)
        rungs += script.module.noise_ladder(setup.envs, setup.run).flatten().tolist()
    assert sorted(rungs) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
