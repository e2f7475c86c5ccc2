"""What a GPU would do, as far as a stand-in for one can tell."""

import itertools
import os
import re
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, SCRIPTS, Script, Setup, refused, same_weights
from in_process import again, refusal, run, train
from manual import command
from stand_in import DEVICE, as_the_gpu
from torch import nn
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.scripts("ppo"), pytest.mark.filterwarnings("ignore:.*to a meta parameter")]
RANDOM = "--env-id probes:Random-v0"
TASKS = {
    "nested": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "mixed"}),
    "picture": (RANDOM, "--episodic-life", {"obs": "picture", "action": "box"}),
    "masks": ("--env-id Taxi-v4 --log-info prob",),
    "simulator": ("--env-id simulators:OnADevice --lstm-size 4 --critic-obs secret --log-info terms",),
    "simulator on the host": ("--env-id simulators:Scripted-v0", {"tensors": False, "final": "objects"}),
    "self-play": ("--env-id small_games:Nim --lstm-size 4",),
}


def test_the_stand_in_refuses_mixed_devices_and_counts(script):
    with as_the_gpu(script.module) as counts:
        x = torch.ones(2).to(DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(2)
        assert x.sum().item() == 2 and x.cpu().tolist() == [1, 1]
    assert counts == {"blocking upload": 1, "read": 1, "download": 1}


@pytest.mark.parametrize(("name", "task"), [*[("ppo", task) for task in TASKS], *[(x, "nested") for x in SCRIPTS[1:]]])
def test_a_device_trains_continues_and_evaluates_as_the_cpu_does(name, task, monkeypatch):
    def results(*flags):
        run = train(script, *TASKS[task], "--total-timesteps 32 --hidden-size 8 --learning-rate 1e-3", *flags)
        again(script, run, "--total-timesteps 96 --eval-episodes 2 --eval-max-steps 6")
        return run.json("eval") | {"settings": None}, run.checkpoint()["agent"]

    script = Script(ROOT / f"{name}.py")
    # The LSTM rounds otherwise on a device, and PPG's epsilon would let Adam take full steps on that difference.
    monkeypatch.setattr(torch.optim, "Adam", lambda *x, real=torch.optim.Adam, **y: real(*x, **y | {"eps": 1e-5}))
    expected = results("--env-id simulators:Scripted" * (task == "simulator"))
    with as_the_gpu(script.module) as counts:
        torch.testing.assert_close(results("--cuda"), expected, atol=1e-4, rtol=1e-4)
    assert counts["download"]


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize(("task", "waits"), [("simulator", 0), ("picture", 1), ("masks", 1)])
def test_a_step_waits_only_for_an_action_that_the_host_needs_and_a_gradient_step_never(script, task, waits):
    def count_waits(flags):
        with as_the_gpu(script.module) as counts:
            setup = Setup(script, *TASKS[task], "--cuda --hidden-size 4", flags)
            counts.clear()
            setup.update(torch.optim.Adam(setup.agent.parameters(), fused=True))
            return counts.total() - counts["upload"]

    assert count_waits("--num-steps 20 --num-minibatches 4") - count_waits("--num-steps 10") == 10 * waits


@pytest.mark.scripts(*SCRIPTS)
def test_a_small_network_takes_the_gpu_only_when_asked(script):
    def device(*flags):
        output = run(script, "--total-timesteps 1 --eval-episodes 0 --num-envs 16 --num-steps 8", *flags)
        return re.search(r"parameters, on (\w+)", output)[1]

    with as_the_gpu(script.module):
        assert device() == "cpu"
        assert device("--cuda --run-dir asked") == device("--run-dir asked --total-timesteps 200") == "meta"
        assert device("--hidden-size 512") == device(RANDOM, "--hidden-size 4", {"obs": "grid"}) == "meta"
        assert device("--env-id simulators:OnADevice --hidden-size 4") == "meta"


@pytest.mark.scripts(*SCRIPTS)
def test_no_cuda_overrides_the_device_of_an_earlier_run(script):
    with as_the_gpu(script.module):
        first = train(script, "--device meta --hidden-size 4")
        assert "on meta" in first.output
        assert "on cpu" in run(script, "--flags-from", first.path / "config.json", "--no-cuda")
        assert "on cpu" in again(script, first, "--no-cuda --total-timesteps 192").output


def test_a_simulator_on_a_device_without_float64(script):
    """As on a Mac, where the simulator may be on the GPU and the agent is on the CPU."""
    flags = "--log-info terms --eval-episodes 1 --critic-obs secret --env-id"
    with as_the_gpu(script.module, lacking=[torch.float64]):
        actual = train(script, flags, "simulators:OnADevice")
    assert same_weights(actual, train(script, flags, "simulators:Scripted"))


APPLE = TASKS | {
    "float64": ("--env-id HalfCheetah-v5", {"max_episode_steps": 5}),
    "turns": ("--env-id small_games:Bargain",),
    "game": ("--env-id small_games:Relay",),
}


@pytest.mark.parametrize(("name", "task"), [*[("ppo", x) for x in APPLE], *[(x, "float64") for x in SCRIPTS[1:]]])
def test_a_device_without_float64_trains_as_the_cpu_does_and_its_runs_move(name, task, monkeypatch):
    def trained(*flags):
        return train(script, *APPLE[task], "--hidden-size 8 --learning-rate 1e-3 --total-timesteps 64", *flags)

    script = Script(ROOT / f"{name}.py")
    monkeypatch.setattr(torch.optim, "Adam", lambda *x, real=torch.optim.Adam, **y: real(*x, **y | {"eps": 1e-5}))
    on_cpu = trained("--env-id simulators:Scripted" * (task == "simulator"))
    expected = on_cpu.checkpoint()["agent"]
    with as_the_gpu(script.module, lacking=[torch.float64]):
        on_device = trained("--device meta --eval-episodes 1 --eval-max-steps 6")
        assert "on meta" in on_device.output and "on meta" not in trained().output, "it is taken only when asked"
        assert "on meta" in again(script, on_cpu, "--device meta --total-timesteps 128").output
    torch.testing.assert_close(on_device.checkpoint()["agent"], expected, atol=1e-3, rtol=1e-3, check_dtype=False)
    assert again(script, on_cpu, "--total-timesteps 192").step() >= 192, "it goes on where there is no such device"


def test_actions_from_float32_stay_within_a_box_of_float64(script):
    space = script.module.Box(-0.1, 0.1, (2,), np.float64)  # float32 rounds 0.1 up
    wrapper = partial(gym.wrappers.TransformAction, func=lambda x: taken.append(x) or x[:1], action_space=space)
    taken = []
    with as_the_gpu(script.module, lacking=[torch.float64]), mock.patch.object(script.module, "WRAPPERS", [wrapper]):
        train(script, "--env-id Pendulum-v1 --init-log-std 2 --device meta")
    assert all(x in space for x in taken) and np.max(taken) == 0.1


def test_the_manual_s_command_for_apple(script):
    flags = command("experiments", "--device mps").replace("mps", "meta"), "--total-timesteps 8 --hidden-size 8"
    with as_the_gpu(script.module, lacking=[torch.float64]):
        assert "--compile" in refusal(script, *flags, "--compile --no-cuda")
        assert "on meta" in train(script, *flags).output


def test_the_lstm_s_weights_lie_as_cudnn_wants_them(script, monkeypatch):
    """It looks for them in this order, with no gap, from the start of one block of memory."""
    given, real = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda *x, **named: given.append(x[2]) or real(*x, **named))
    train(script, "--lstm-size 4")
    assert given[-1][0].storage_offset() == 0
    assert all(x.is_contiguous() and x.data_ptr() + x.nbytes == y.data_ptr() for x, y in itertools.pairwise(given[-1]))


def count_a_gpu():
    """This build of torch, or this machine with its GPUs hidden, fails as soon as one is used."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.device_count = lambda: 1


@pytest.mark.scripts("ppo", "ppo_multigpu")
def test_a_gpu_that_is_counted_but_cannot_be_used_is_refused(script):
    assert "--no-cuda" in refused(script, prepare=count_a_gpu)


@pytest.mark.cuda
@pytest.mark.scripts(*SCRIPTS)
@pytest.mark.parametrize("task", ["nested", "picture"])
def test_a_gpu_trains_like_the_cpu_and_evaluates_without_one(script, task):
    flags = *TASKS[task], script.optional(num_minibatches=1)  # the two devices draw other random numbers
    cpu, gpu = train(script, *flags), train(script, *flags, "--cuda")
    assert "cuda" in gpu.output
    assert gpu.chart("losses/value_loss")[0] == pytest.approx(cpu.chart("losses/value_loss")[0], rel=0.02)
    assert again(script, gpu, "--eval-only --no-cuda").json("eval")["global_step"] == gpu.step()


@pytest.mark.cuda
@pytest.mark.parametrize("task", [task for task in APPLE if task not in ("simulator", "float64")])
def test_a_gpu_repeats_a_run_and_hands_it_to_the_cpu_and_back(script, task):
    flags = *APPLE[task], "--cuda --eval-episodes 2 --eval-max-steps 6"
    run = train(script, *flags)
    assert "on cuda" in run.output and same_weights(run, train(script, *flags))
    assert "on cpu" in again(script, run, "--no-cuda --total-timesteps 192").output
    assert "on cuda" in again(script, run, "--cuda --total-timesteps 288").output and run.step() >= 288


@pytest.mark.cuda
@pytest.mark.parametrize("flag", ["--tf32", "--no-tf32"])
def test_no_tf32_reaches_every_kind_of_layer(script, flag):
    def error(layer, x):
        exact = tree_leaves(layer.double()(x.double()))[0]
        return ((tree_leaves(layer.float().cuda()(x.cuda()))[0].cpu() - exact).norm() / exact.norm()).item()

    Setup(script, "--cuda", flag)
    rows, images = torch.randn(8, 64, 256), torch.randn(64, 64, 16, 16)
    errors = [error(nn.Linear(256, 256), rows), error(nn.LSTM(256, 256), rows), error(nn.Conv2d(64, 64, 3), images)]
    assert max(errors) < 2e-5 if flag == "--no-tf32" else min(errors) > 2e-5
