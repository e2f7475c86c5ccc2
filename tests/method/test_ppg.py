import copy
import signal
import time

import numpy as np
import pytest
import torch
from harness import Folder, Setup, wait_until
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
    setup.perturb()
    setup.buffer = [setup.batch() for _ in range(setup.args.n_iteration)]
    return setup


def whole_buffer(setup):
    """As one batch, with today's policy as the old one."""
    return setup.module.join([setup.module.with_old_policy(setup.agent, each, setup.args) for each in setup.buffer])


def auxiliary_phase(setup, optimizer):
    return setup.module.auxiliary_phase(setup.agent, optimizer, setup.buffer, setup.args, lambda text: None)


def owners(gradients):
    return {name.split(".")[0] for name, grad in gradients.items() if grad is not None and grad.any()}


@pytest.mark.parametrize(
    ("arch", "value_side"),
    [("dual", {"value_encoder", "value_memory", "critic", "value_layer"}), ("detach", {"value_layer"})],
)
def test_each_loss_reaches_exactly_its_parameters(script, arch, value_side):
    setup = filled(
        script, f"--arch {arch} --lstm-size 4 --e-policy 1 --e-value 2 --num-minibatches 1", {"obs": "nested"}
    )
    trunk, recorder = {"encoder", "memory", "actor"}, Recorder(setup.agent)
    setup.update(recorder)
    assert [{name.split(".")[0] for name in step} for step in recorder.steps] == [
        value_side,
        value_side,
        trunk | {"policy_layer"},
    ]

    def auxiliary_gradient():
        setup.args.beta_clone = 0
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


@pytest.mark.parametrize("action", ["discrete", "multi-discrete", "multi-binary", "box"])
def test_the_auxiliary_loss_equals_a_plain_one(script, action):
    setup = filled(script, "--beta-clone 3", {"action": action})
    agent, old, data = setup.agent, copy.deepcopy(setup.agent), whole_buffer(setup)
    setup.perturb()
    kl = sum(kl_divergence(*pair) for pair in zip(factors(old, data), factors(agent, data), strict=True))
    features, valid = agent(data)[1], data["valid"]
    errors = sum((x - data["return"]) ** 2 for x in (agent.aux_value(features), setup.outputs(data)[1]))
    expected = gradient((3 * kl + errors / 2)[valid].mean(), agent)
    history = script.module.aux_gradient_step(script.module.aux_loss, agent, Recorder(agent), data, setup.args)
    torch.testing.assert_close(torch.tensor(script.module.mean_losses(history)["losses/aux/kl_loss"]), kl[valid].mean())
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in agent.parameters()]), expected)


def test_the_first_auxiliary_step_starts_from_zero_and_from_the_current_policy(script):
    setup = filled(script, "--num-aux-rollouts 8")
    setup.update(torch.optim.Adam(setup.agent.parameters(), 0.1))
    recorder, data = Recorder(setup.agent), whole_buffer(setup)
    assert auxiliary_phase(setup, recorder)["losses/aux/kl_loss"] == pytest.approx(0, abs=1e-6)
    loss = script.module.aux_loss(setup.agent, data, setup.args)[0][data["valid"]].mean()
    torch.testing.assert_close(
        torch.cat([x.flatten() for x in recorder.steps[0].values()]), gradient(loss, setup.agent)
    )


@pytest.mark.parametrize("lstm_size", [0, 4])
@pytest.mark.parametrize("action", ["discrete", "box"])
def test_splitting_a_minibatch_keeps_its_gradient(script, lstm_size, action):
    class Moving(Recorder):
        def step(self):  # so that the KL term has a gradient from the second step on
            super().step()
            self.agent.policy_layer.bias.data[0] += 0.5

    results = []
    for pieces in 1, 3, 8:
        flags = f"--n-aux-grad-accum {pieces} --lstm-size {lstm_size} --num-aux-rollouts 5 --beta-clone 10"
        setup = filled(script, flags, {"obs": "nested", "action": action})
        recorder = Moving(setup.agent)
        results.append((auxiliary_phase(setup, recorder), recorder.steps))
    assert len(results[0][1]) == 2 and results[0][0]["losses/aux/kl_loss"] > 1e-3
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-5)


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
    columns = [
        column for part in script.module.minibatches(batch, setup.args) for column in part["advantage"].T.tolist()
    ]
    assert sorted(columns) == sorted(batch["advantage"].T.tolist())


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


def test_cleanrl_name_for_value_epochs(script):
    assert script.args("--v-value 3").e_value == 3


def test_three_annealed_phases(script, monkeypatch):
    def spy(agent, optimizer, *rest):
        before, result = agent.actor[0].bias.clone(), real(agent, optimizer, *rest)
        phases.append((optimizer.param_groups[0]["lr"], not torch.equal(before, agent.actor[0].bias)))
        return result

    phases, real = [], script.module.auxiliary_phase
    monkeypatch.setattr(script.module, "auxiliary_phase", spy)
    script.module.train(
        script.args("--env-id probes:Constant-v0 --total-timesteps 256 --learning-rate 0.008 --run-dir run")
    )
    assert phases == [(pytest.approx(rate), True) for rate in (0.007, 0.005, 0.003)]
    assert Folder("run").chart("losses/aux/kl_loss")[:, 0].tolist() == [64, 128, 192]
    assert (np.diff(Folder("run").chart("charts/learning_rate")[:, 1]) < 0).all()


def test_a_budget_shorter_than_a_phase_trains(script):
    run = script.train(script.small(), "--n-iteration 32")
    assert run.checkpoint()["optimizer"]["state"] and not run.checkpoint()["aux_optimizer"]["state"]
    assert "MiB on the host" in run.output


def test_frequent_restarts_keep_the_schedule(script, monkeypatch):
    def stop_at_the_third(*arguments):
        calls.append(arguments)
        if len(calls) % 3 == 0:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    calls, real = [], script.module.collect
    monkeypatch.setattr(script.module, "collect", stop_at_the_third)
    args = script.args("--env-id probes:Constant-v0 --n-iteration 5 --total-timesteps 512 --run-dir run")
    for _ in range(7):
        with pytest.raises(SystemExit):
            script.module.train(args)
    script.module.train(args)
    checkpoint = Folder("run").checkpoint()
    assert checkpoint["aux_optimizer"]["state"][0]["step"] > 0 and checkpoint["global_step"] == 512
    assert Folder("run").chart("losses/aux/kl_loss")[:, 0].tolist() == [160, 320, 480]


def test_a_signal_in_the_auxiliary_phase_is_answered(script):
    job = script.start(script.small(), "--env-id probes:Constant-v0 --e-auxiliary 1000000 --run-dir run")
    wait_until(lambda: "on the host" in job.output)
    time.sleep(2)
    job.signal(signal.SIGTERM)
    assert job.wait(10) == 143 and Folder("run").checkpoint()["aux_optimizer"]["state"]
    assert Folder("run").step() == 32, "the phase is still owed"


def test_value_epochs_do_not_water_down_the_logged_kl(script):
    flags = script.small(), "--total-timesteps 1 --num-minibatches 1 --e-policy 2 --e-value"
    equal, more = (script.train(*flags, epochs).chart("losses/approx_kl") for epochs in (2, 9))
    assert equal[0, 1] > 0 and more == pytest.approx(equal, rel=0.01)
