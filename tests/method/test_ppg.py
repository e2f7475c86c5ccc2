import copy
import signal
from contextlib import suppress
from unittest import mock

import pytest
import torch
from harness import Folder, Setup
from in_process import run, train
from reference import factors, gradient
from torch.distributions import kl_divergence

pytestmark = pytest.mark.scripts("ppg")


class Recorder(torch.optim.SGD):
    """Keeps each step's whole gradient, and moves nothing."""

    def __init__(self, agent):
        super().__init__(agent.parameters())
        self.agent, self.steps = agent, []

    def step(self):
        self.steps.append({name: p.grad.clone() for name, p in self.agent.named_parameters() if p.grad is not None})


def filled(script, *flags):
    setup = Setup(script, "--env-id probes:Random-v0 --hidden-size 8", *flags)
    setup.run.logs = mock.Mock()  # there is no folder, and so no progress bar
    setup.perturb()
    setup.buffer = [setup.batch() for _ in range(setup.args.n_iteration)]
    return setup


def auxiliary_phase(setup, optimizer):
    return setup.module.auxiliary_phase(setup.agent, optimizer, setup.buffer, setup.args, setup.run)


def owners(gradients):
    return {name.split(".")[0] for name, grad in gradients.items() if grad is not None and grad.any()}


@pytest.mark.parametrize(
    ("arch", "value_side"),
    [("dual", {"value_encoder", "value_memory", "critic", "value_layer"}), ("detach", {"value_layer"})],
)
def test_each_loss_reaches_exactly_its_parameters(script, arch, value_side):
    flags = f"--arch {arch} --lstm-size 4 --e-policy 1 --v-value 2 --num-minibatches 1 --beta-clone 0"
    setup = filled(script, flags, {"obs": "nested"})
    trunk, recorder = {"encoder", "memory", "actor"}, Recorder(setup.agent)
    setup.update(recorder)
    assert list(map(owners, recorder.steps)) == [value_side, value_side, trunk | {"policy_layer"}]

    def auxiliary_gradient():
        torch.manual_seed(0)
        auxiliary_phase(setup, recorder)
        return recorder.steps[-1]

    before = auxiliary_gradient()
    assert owners(before) == trunk | value_side | {"aux_layer"}
    for layer, reached in (setup.agent.value_layer, value_side), (setup.agent.aux_layer, trunk | {"aux_layer"}):
        layer.bias.data += 1  # changes this head's loss and no other
        after = auxiliary_gradient()
        assert owners({name: after[name] - before[name] for name in after}) == reached
        before = after


@pytest.mark.parametrize(("pieces", "lstm_size"), [(3, 0), (1, 0), (3, 4), (9, 4)])
def test_the_auxiliary_loss_equals_a_plain_one_in_any_number_of_pieces(script, pieces, lstm_size):
    class Moving(Recorder):
        def step(self):  # so that the second step's KL, from the policy at the phase's start, is not 0
            super().step()
            if len(self.steps) == 1:
                setup.perturb()

    flags = f"--n-aux-grad-accum {pieces} --lstm-size {lstm_size} --num-aux-rollouts 8 --e-auxiliary 2 --beta-clone 3"
    setup = filled(script, flags, {"obs": "nested", "action": "mixed"})
    setup.update(torch.optim.Adam(setup.agent.parameters(), 0.1))
    agent, old, recorder = setup.agent, copy.deepcopy(setup.agent), Moving(setup.agent)
    logged, data = auxiliary_phase(setup, recorder), setup.module.join(setup.buffer)
    kl = sum(kl_divergence(*pair) for pair in zip(factors(old, data), factors(agent, data), strict=True))
    errors = sum((x - data["return"]) ** 2 for x in (agent.aux_value(agent(data)[1]), setup.outputs(data)[1]))
    actual = torch.cat([x.flatten() for x in recorder.steps[1].values()])
    torch.testing.assert_close(actual, gradient((3 * kl + errors / 2)[data["valid"]].mean(), agent))
    assert logged["losses/aux/kl_loss"] == pytest.approx((0 + kl[data["valid"]].mean().item()) / 2, rel=1e-4)


def test_splitting_lowers_the_activations_held_at_once(script):
    def peak(pieces):
        class Saved:
            def __init__(self, tensor):
                self.tensor, self.size = tensor.detach(), 0 if tensor.is_leaf else tensor.nbytes
                held.append(held[-1] + self.size)

            def __del__(self):
                held.append(held[-1] - self.size)

        setup, held = filled(script, f"--encoder impala --n-aux-grad-accum {pieces}", {"obs": "picture"}), [0]
        assert setup.buffer[0]["obs"]["obs"].dtype == torch.uint8
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            auxiliary_phase(setup, Recorder(setup.agent))
        return max(held)

    assert peak(1) > 3 * peak(4)


def test_advantages_are_normalised_over_the_rollout_and_minibatches_are_trajectories(script):
    setup = Setup(script, "--env-id probes:Random-v0")
    batch = setup.batch()
    advantages = batch["advantage"][batch["valid"]].numpy()
    assert (advantages.mean(), advantages.std()) == pytest.approx((0, 1), abs=1e-5)
    columns = torch.cat([part["advantage"].T for part in script.module.minibatches(batch, setup.args)])
    assert sorted(columns.tolist()) == sorted(batch["advantage"].T.tolist())


def test_both_initialisations(script):
    def lengths(init):
        agent = Setup(script, f"--env-id probes:Random-v0 --encoder impala --init {init}", {"obs": "picture"}).agent
        image = agent.encoder.parts["obs"]
        chosen = image.convs[0], image.convs[2].second, image.dense[0]
        chosen += agent.policy_layer, agent.value_layer, agent.aux_layer
        rows = [layer.weight.flatten(1).norm(dim=1) for layer in chosen]
        assert all(row.max() - row.min() < 1e-4 for row in rows) and not any(layer.bias.any() for layer in chosen)
        return [row[0].item() for row in rows]

    assert lengths("ppg") == pytest.approx([1, 0.639, 1.4, 0.1, 0.1, 0.1], rel=1e-3)
    assert lengths("orthogonal")[3:] == pytest.approx([0.01, 1, 1], rel=1e-3)


def test_value_epochs_do_not_water_down_the_logged_kl(script):
    flags = "--total-timesteps 1 --num-minibatches 1 --e-policy 2 --e-value"
    equal, more = (train(script, flags, epochs).chart("losses/approx_kl") for epochs in (2, 9))
    assert equal[0, 1] > 0 and more == pytest.approx(equal, rel=0.01)


def test_auxiliary_phases_keep_their_schedule_and_rate_through_frequent_stops(script, monkeypatch):
    def stop_at_the_third(*arguments):
        calls.append(arguments)
        if len(calls) % 3 == 0:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    calls, real = [], script.module.collect
    monkeypatch.setattr(script.module, "collect", stop_at_the_third)
    flags = "--env-id probes:Constant-v0 --n-iteration 5 --total-timesteps 512 --learning-rate 0.016 --run-dir run"
    for code in [143] * 7 + [None]:
        run(script, script.small(), flags, code=code)
    optimizer = Folder("run").checkpoint()["aux_optimizer"]
    assert optimizer["state"][0]["step"] > 0 and optimizer["param_groups"][0]["lr"] == pytest.approx(0.001)
    assert Folder("run").chart("losses/aux/kl_loss")[:, 0].tolist() == [160, 320, 480]


def test_a_signal_in_the_auxiliary_phase_is_answered(script, monkeypatch):
    real = script.module.aux_loss
    monkeypatch.setattr(script.module, "aux_loss", lambda *x: signal.raise_signal(signal.SIGTERM) or real(*x))
    run(script, script.small(), "--env-id probes:Constant-v0 --e-auxiliary 1000000 --run-dir run", code=143)
    assert Folder("run").step() == 32 and Folder("run").checkpoint()["aux_optimizer"]["state"], "it is still owed"


@pytest.mark.parametrize("stop", ["signal", "callback", "budget"])
def test_every_auxiliary_phase_is_whole_however_often_the_run_stops(script, monkeypatch, stop):
    def phase(agent, optimizer, buffer, *others):
        sizes.append(len(buffer))
        return real(agent, optimizer, buffer, *others)

    def callback(step, metrics):
        if step % 48 == 0 and stop == "signal":
            signal.raise_signal(signal.SIGTERM)
        return step % 48 == 0 and stop == "callback"

    real, sizes = script.module.auxiliary_phase, []
    monkeypatch.setattr(script.module, "auxiliary_phase", phase)
    for iterations in range(3, 28, 3):
        budget = 16 * iterations if stop == "budget" else 10**6
        args = script.args(f"--env-id probes:Bandit-v0 --n-iteration 8 --total-timesteps {budget} --run-dir run")
        with suppress(SystemExit):
            script.module.train(args, callback)
    assert sizes == [8, 8, 8]


def test_stored_returns_keep_their_meaning_as_the_reward_scale_moves(script):
    def first_returns(steps):
        flags = "--env-id Pendulum-v1 --num-envs 4 --num-steps 16 --n-iteration 8 --learning-rate 0 --gamma 0.99"
        folder = train(script, flags, f"--total-timesteps {steps}")
        weights = folder.checkpoint()["agent"]
        std, peak = weights["reward_scaler.statistics.std"], weights["reward_scaler.statistics.moments"][3]
        return torch.load(folder.path / "buffer.pt")[steps][0]["return"], max(std.item(), peak.item() / 10)

    (early, early_scale), (late, late_scale) = first_returns(64), first_returns(256)
    assert late_scale > 1.5 * early_scale
    torch.testing.assert_close(late * late_scale, early * early_scale)
