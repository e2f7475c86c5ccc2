"""What a GPU would do, as far as a stand-in for one can tell."""

import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Folder, Setup, plumbing, same_weights, trained
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from stand_in import DEVICE, as_the_gpu

import ppo
from onefile_rl.training.compiling import Compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")
RANDOM = "--env-id probes:Random-v0"
SIMULATOR = "--env-id simulators:OnADevice"
TASKS = {
    "nested": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "mixed"}),
    "picture": (RANDOM, {"obs": "picture", "action": "box"}),
    "masks": ("--env-id Taxi-v4 --mask-actions --log-info prob --num-workers 2",),
    "simulator": (SIMULATOR, "--lstm-size 4 --critic-obs secret --log-info terms"),
    "simulator-on-the-host": ("--env-id simulators:Scripted-v0", {"tensors": False, "final": "objects"}),
    "self-play": ("--env-id small_games:Nim --mask-actions --lstm-size 4",),
}


def test_the_stand_in_refuses_mixed_devices_and_counts():
    with as_the_gpu(ppo) as counts:
        x = torch.ones(2).to(DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(2)
        assert x.sum().item() == 2 and x.cpu().tolist() == [1, 1]
    assert counts == {"blocking upload": 1, "read": 1, "download": 1}


@pytest.mark.parametrize("task", TASKS)
def test_a_device_trains_continues_and_evaluates_as_the_cpu_does(script, task, monkeypatch):
    # The LSTM rounds otherwise on a device, and PPG's epsilon would let Adam take full steps on that difference.
    monkeypatch.setattr(
        torch.optim, "Adam", lambda *x, real=torch.optim.Adam, **named: real(*x, **named | {"eps": 1e-5})
    )

    def run(*flags):
        folder = trained(script, *TASKS[task], "--total-timesteps 32 --learning-rate 1e-3", *flags)
        more = dict(total_timesteps=96, eval_episodes=2, eval_max_steps=6)
        script.module.train(script.module.Args(run_dir=folder, **more))
        return Folder(folder)

    expected = run("--no-cuda", "--env-id simulators:Scripted" * (task == "simulator"))
    with as_the_gpu(script.module) as counts:
        actual = run("--cuda")
    assert counts["download"]
    torch.testing.assert_close(actual.json("eval"), expected.json("eval"))
    torch.testing.assert_close(actual.checkpoint()["agent"], expected.checkpoint()["agent"], atol=1e-4, rtol=1e-4)


def cost_of_a_step(script, *flags):
    def cost(num_steps):
        with as_the_gpu(script.module) as counts:
            setup = Setup(script, *flags, f"--cuda --num-steps {num_steps}")
            counts.clear()
            setup.collect()
            return counts.copy()

    return {kind: count / 10 for kind, count in (cost(20) - cost(10)).items()}


@plumbing
@pytest.mark.parametrize(
    ("flags", "uploads"),
    [
        (TASKS["nested"], 1),
        ((*TASKS["picture"], "--episodic-life"), 1),
        (("--env-id Taxi-v4 --log-info prob",), 1),
        (TASKS["simulator-on-the-host"], 1),
        (("--env-id Taxi-v4 --mask-actions",), 2),
    ],
)
def test_a_step_on_the_host_is_one_transfer_each_way_and_one_more_for_a_mask(script, flags, uploads):
    assert cost_of_a_step(script, *flags) == {"download": 1, "upload": uploads}


def test_a_step_of_a_simulator_on_the_device_neither_transfers_nor_waits(script):
    assert cost_of_a_step(script, *TASKS["simulator"]) == {}


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize("lstm_size", [0, 4])
def test_a_gradient_step_does_not_wait(script, lstm_size):
    def waits(minibatches):
        with as_the_gpu(script.module) as counts:
            setup = Setup(script, RANDOM, f"--cuda --lstm-size {lstm_size} --num-minibatches {minibatches}")
            rollout = setup.collect()
            counts.clear()
            setup.update(torch.optim.Adam(setup.agent.parameters(), fused=True), rollout)
            return counts.total() - counts["upload"]

    assert waits(1) == waits(4)


@given(st.lists(arrays(st.sampled_from([bool, np.uint8, np.float32, np.float64]), array_shapes()), min_size=1))
def test_an_upload_keeps_every_type_shape_and_value(values):
    with as_the_gpu(ppo) as counts:
        tensors = ppo.upload(dict(enumerate(values)), DEVICE)
        assert counts == {"upload": 1}
        for index, x in enumerate(values):
            np.testing.assert_array_equal(tensors[index].numpy(force=True), x, strict=True)


@plumbing
def test_a_simulator_on_a_device_without_float64(script):
    """As on a Mac, where the simulator may be on the GPU and the agent is on the CPU."""
    flags = "--log-info terms --eval-episodes 1 --critic-obs secret"
    expected = Folder(trained(script, "--env-id simulators:Scripted", flags))
    with as_the_gpu(script.module, lacking=[torch.float64]):
        actual = Folder(trained(script, SIMULATOR, flags))
    assert same_weights(actual, expected) and (actual.episodes()[:, :3] == expected.episodes()[:, :3]).all()


def test_rollouts_must_fit_in_the_device_s_memory(script):
    flags = "--num-steps 100 --total-timesteps 1"
    with as_the_gpu(script.module, memory=20_000):
        with pytest.raises(script.module.UsageError, match="memory on meta"):
            trained(script, flags, "--cuda")
        assert trained(script, flags, "--no-cuda")


@pytest.mark.scripts("ppg")
def test_the_auxiliary_buffer_need_fit_only_on_the_host(script):
    with as_the_gpu(script.module, memory=20_000):
        assert trained(script, "--cuda --n-iteration 100 --total-timesteps 1")
        with pytest.raises(script.module.UsageError, match="memory on cpu"):
            trained(script, "--cuda --n-iteration 10000000000")


@pytest.mark.parametrize(("flag", "is_on"), [("", True), ("--no-tf32", False)])
def test_tf32_is_on_during_a_run_and_then_as_it_was(script, monkeypatch, flag, is_on):
    def allowed(*_):
        seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))

    seen = []
    cuda = dict(is_initialized=lambda: True, get_rng_state=torch.get_rng_state, set_rng_state=lambda state: None)
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    allowed()
    script.module.train(script.args("--total-timesteps 1", flag), allowed)
    allowed()
    assert seen == [(False, True), (is_on, is_on), (False, True)]


@plumbing
def test_the_lstm_s_weights_lie_as_cudnn_wants_them(script, monkeypatch):
    """It looks for them in this order, with no gap, from the start of one block of memory."""
    given, real = [], torch.lstm
    monkeypatch.setattr(
        torch, "lstm", lambda x, state, weights, **rest: given.append(weights) or real(x, state, weights, **rest)
    )
    trained(script, "--lstm-size 4")
    assert given and given[0][0].storage_offset() == 0
    for first, second in itertools.pairwise(given[0]):
        assert first.is_contiguous() and first.data_ptr() + first.nbytes == second.data_ptr()


def test_a_failed_capture_is_one_warning(monkeypatch):
    def fail(self, arguments):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    warnings = []
    run = SimpleNamespace(checkpoint=SimpleNamespace(agent=torch.nn.Linear(1, 1)), warn=warnings.extend)
    monkeypatch.setattr(Compiled, "run_traced", fail)
    negate = Compiled(ppo, run, torch.neg)
    negate.on_gpu = True
    assert [negate(torch.tensor(x)).item() for x in range(5)] == [0, -1, -2, -3, -4]
    assert len(warnings) == 1 and "stream is capturing" in warnings[0]


@pytest.mark.scripts("ppo_multigpu")
def test_a_rank_opens_a_simulator_on_its_own_gpu_even_to_choose_a_preset(script, monkeypatch):
    from simulators import diary

    current = [0]
    monkeypatch.setitem(os.environ, "LOCAL_RANK", "1")
    monkeypatch.setattr(script.module.ranks, "size", 2)
    monkeypatch.setattr(script.module, "take_gpu", current.append)
    for name, value in dict(
        is_available=lambda: True, device_count=lambda: 2, current_device=lambda: current[-1]
    ).items():
        monkeypatch.setattr(torch.cuda, name, value)
    script.args("--env-id simulators:Scripted-v0 --cuda", {"diary": "diary"})
    assert {entry["device"] for entry in diary() if "device" in entry} == {"cuda:1"}
