"""Batched simulators: episode ends in every form, starting once, and what their size must not cost."""

import sys
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from harness import ROOT, Folder, Setup, every_script, ppo_only, same_weights, trained
from simulators import diary
from torch.overrides import TorchFunctionMode

from onefile_rl.training.logged_info import LoggedInfo

pytestmark = ppo_only
SCRIPTED, POINT_MASS = "--env-id simulators:Scripted-v0", "--env-id examples.point_mass:PointMass-v0"
FUNCTION = "--env-id simulators:scripted"
NEXT_STEP = {"mode": "next", "tensors": False}
FORMS = {
    "next-step tensors": {"mode": "next"},
    "same-step arrays": {"tensors": False},
    "same-step objects": {"tensors": False, "final": "objects", "success": "is_success"},
    "same-step tensors": {},
    "as ManiSkill does": {"final": "flagged"},
    "objects of tensors": {"final": "objects"},
}


def first_steps(script, *flags):
    """What is learned from each environment's first 18 steps, which are six whole episodes."""
    setup = Setup(script, SCRIPTED, "--num-steps 13 --no-norm-reward --no-norm-adv", *flags)
    setup.perturb(0.5)
    tables = []
    for batch in setup.batch(), setup.batch():
        names = "value", "log_prob", "terminated", "truncated", "start", "reward", "valid"
        success = batch["success"].where(batch["ended"], -1)
        tables.append(torch.stack([batch["next_value"] * ~batch["terminated"], success, *map(batch.get, names)], -1))
        torch.testing.assert_close(setup.outputs(batch)[1], batch["value"])
    return torch.stack([each[each[:, -1] == 1][:18] for each in torch.cat(tables).unbind(1)])


@pytest.mark.parametrize("flags", ["--lstm-size 8 --critic-obs secret", ""], ids=["lstm", "mlp"])
def test_every_form_gives_the_same_values_and_episodes(script, flags, monkeypatch):
    monkeypatch.setattr(script.module.Categorical, "sample", lambda policy: policy.mode)  # an LSTM reads the actions
    expected = first_steps(script, flags, NEXT_STEP)
    torch.testing.assert_close(
        {name: first_steps(script, flags, x) for name, x in FORMS.items()}, dict.fromkeys(FORMS, expected)
    )
    for i, steps in enumerate(expected):
        ends = np.cumsum(2 + (i + np.arange(6)) % 3) - 1
        assert np.flatnonzero(steps[:, 1] == i % 2).tolist() == ends.tolist() and (steps[:, -2] == i + 1).all()


@pytest.mark.parametrize("form", [NEXT_STEP, {}], ids=["next-step", "same-step"])
def test_a_rollout_is_valued_again_by_the_critic_as_it_now_is(script, form):
    """The critic changes by a known map, which every value must follow, those of final observations too."""
    setup = Setup(script, SCRIPTED, "--num-steps 13 --lstm-size 8 --critic-obs secret", form)
    setup.perturb(0.5)
    setup.collect()
    old, layer = setup.collect(), setup.agent.value_layer
    with torch.no_grad():
        layer.weight.mul_(2), layer.bias.mul_(2).add_(1)
    new = script.module.with_values(setup.agent, old)
    assert old["truncated"].any() and new.keys() == old.keys()
    torch.testing.assert_close(new["value"], 2 * old["value"] + 1)
    torch.testing.assert_close(new["next_value"], 2 * old["next_value"] + 1)


def test_without_final_observations_the_one_before_stands_in_with_one_warning(script, capsys):
    rollout = Setup(script, SCRIPTED, {"final": "none"}).collect()
    cut, going_on = rollout["truncated"], ~rollout["start"][1:]
    assert rollout["valid"].all() and cut.any()
    torch.testing.assert_close(rollout["next_value"][cut], rollout["value"][:-1][cut])
    assert torch.equal(rollout["next_value"][going_on], rollout["value"][1:][going_on])
    capsys.readouterr()
    for final in "none", "batch", "objects":
        trained(script, SCRIPTED, {"final": final})
        assert capsys.readouterr().err.count("final_obs") == (final == "none")


def test_time_limits_that_all_fall_on_one_step(script):
    flags = "--num-envs 64 --total-timesteps 25600 --learning-rate 1e-2"
    run = Folder(trained(script, SCRIPTED, flags, {"limit": 50, "final": "none"}))
    steps, returns, lengths, _ = run.episodes().T
    assert steps.tolist() == np.repeat(np.arange(1, 9) * 3200, 64).tolist() and set(lengths) == {50}
    assert returns[-64:].mean() > 47 and len(run.chart("charts/episodic_return")) == 8


@pytest.mark.parametrize("obs", probes.OBSERVATIONS)
def test_tensors_train_as_arrays_do_in_every_space(script, obs):
    action = list(probes.ACTIONS)[list(probes.OBSERVATIONS).index(obs) % len(probes.ACTIONS)]
    kwargs = {"env_id": "probes:Random-v0", "obs": obs, "action": action, "max_episode_steps": 3}
    for name in "SameStep", "Tensors":
        script.module.train(script.args(f"--env-id simulators:{name}-v0 --hidden-size 8 --run-dir {name}", kwargs))
    assert same_weights(Folder("SameStep"), Folder("Tensors"))
    assert (Folder("SameStep").episodes()[:, :3] == Folder("Tensors").episodes()[:, :3]).all()


@pytest.mark.parametrize("fault", ["clock", "index"])
def test_a_fault_in_a_tensor_is_named(script, fault):
    with pytest.raises(script.module.EnvError, match=f"obs/{fault}"):
        script.module.train(script.args(SCRIPTED, "--run-dir run", {"fault": fault}))
    assert Folder("run").step() == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([{"mode": None}], "autoreset_mode"),
        ([{"mode": "disabled"}], "DISABLED"),
        ([FUNCTION, {"count": 3, "diary": "diary"}], "--num-envs 3"),
        (["--critic-obs odd", {"diary": "diary"}], "--critic-obs"),
        (["--vectorization async"], "comes only as a batch"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*AutoresetMode")
def test_a_refusal_closes_the_simulator(script, flags, message):
    with pytest.raises(script.module.UsageError, match=message):
        trained(script, SCRIPTED, "--preset discrete", *flags)
    assert "diary" not in flags[-1] or diary()[-1]["closed"]


@pytest.mark.parametrize("env", [SCRIPTED, FUNCTION], ids=["registered", "function"])
def test_a_simulator_that_starts_once_trains_evaluates_and_continues(script, env):
    flags = script.small(), env, "--preset discrete --eval-episodes 5", {"once": True, "diary": "diary"}
    run = script.train(*flags)
    made, training, evaluation, closed = diary()
    assert (made["num_envs"], made["device"]) == (4, "cpu") and training["seed"] != evaluation["seed"]
    assert closed["closed"] and run.json("eval")["returns"] == [2, 6, 12, 8] * 2
    assert script.train("--total-timesteps 192", folder=run.path).step() == 192
    script.train("--eval-only --capture-video --eval-max-steps 3", folder=run.path)
    assert [run.other_evaluation()[key] for key in ("lengths", "capped")] == [[2, 3, 3, 2] * 2, 2]
    assert len(list(run.path.glob("videos/*.mp4"))) == 1


@pytest.mark.parametrize("form", [NEXT_STEP, *FORMS.values()], ids=["next-step arrays", *FORMS])
def test_success_and_chosen_info_are_charted(script, form, capsys):
    run = Folder(
        trained(script, SCRIPTED, "--log-info terms typo --num-steps 12 --eval-episodes 10", form | {"limit": 3})
    )
    assert set(run.chart("charts/success_rate")[:, 1]) == {0.5} and run.json("eval")["lengths"] == [3] * 12
    assert charted_info(run) == {"info/terms/t": {2}, "info/terms/a/b": {7}}
    assert capsys.readouterr().err.count("--log-info typo") == 1


def charted_info(run):
    return {tag: set(run.chart(tag)[:, 1]) for tag in run.events().Tags()["scalars"] if tag.startswith("info/")}


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_info_of_single_environments_is_charted(script, kind, monkeypatch):
    class Nested(gym.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, {"a": {"b": info, "c": 1}, "d": "text"}

    monkeypatch.setattr(script.module, "WRAPPERS", [Nested])
    run = Folder(trained(script, f"--env-id probes:Costly-v0 --vectorization {kind} --log-info a/b d"))
    assert charted_info(run) == {"info/a/b/cost": {4}}


def test_training_starts_at_random_ages_and_only_whole_episodes_are_recorded(script):
    flags = "--num-envs 32 --total-timesteps 1024 --eval-episodes 1", {"max_episode_steps": 10}
    run = Folder(trained(script, POINT_MASS, *flags))
    steps, _, lengths, _ = run.episodes().T
    assert set(lengths) == set(run.json("eval")["lengths"]) == {10} and len(set(steps % 320)) > 5
    assert (steps <= 640).sum() == 32 and steps.min() > 320


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU: those that read a value, or send one from the host."""

    READS = "item tolist numpy cpu nonzero masked_select one_hot unique __bool__ __int__ __float__ __index__ __array__"

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        is_masked = any(isinstance(x, np.ndarray | list) or getattr(x, "dtype", None) == torch.bool for x in indices)
        is_sent = name in ("tensor", "as_tensor", "asarray") and not isinstance(args[0], torch.Tensor)
        self.counts[name] += name in self.READS.split() or is_masked or is_sent
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "env",
    [
        [POINT_MASS, {"max_episode_steps": 3}],
        [SCRIPTED, {"final": "flagged"}],
        ["--env-id masked_envs:MaskedBatch-v0"],
    ],
    ids=["box", "discrete", "masked"],
)
def test_a_longer_rollout_waits_no_more_often(script, env, monkeypatch):
    def waits(num_steps):
        setup = Setup(script, *env, f"--num-steps {num_steps} --lstm-size 4 --log-info terms")
        hook = LoggedInfo(setup.run)
        setup.envs.vector = setup.run.vector
        with Waits() as mode:
            sent.clear()
            hook.after_iteration(setup.batch())
        return +mode.counts, len(sent)

    sent, real = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: sent.append(x) or real(x))
    short, long = waits(6), waits(24)
    assert short == long and 0 < short[0].total() < 25


def test_nothing_of_a_step_leaves_the_simulator_s_device(script):
    setup = Setup(script, POINT_MASS, "--lstm-size 4 --log-info terms")
    vector, meta = setup.envs.vector, torch.device("meta")  # which has no values to read
    vars(vector).update({key: x.to(meta) for key, x in vars(vector).items() if isinstance(x, torch.Tensor)})
    vector.device, vector.generator = meta, None
    agent = setup.agent.to(meta)
    with torch.inference_mode():
        envs = script.module.Envs(vector, agent.actions, setup.args)
        policy, _, _ = agent(envs.now | {"state": agent.initial_state(4)})
        outcome = envs.step(policy.sample()) | envs.now
    assert all(x.is_meta for x in script.module.leaves(outcome).values())


@every_script
@pytest.mark.sampled
def test_no_python_loop_runs_over_environments(script):
    def lines_run(num_envs):
        def trace(frame, event, argument):
            counts[event] += 1
            path = Path(frame.f_code.co_filename)
            return trace if path == script.path or path.is_relative_to(ROOT / "onefile_rl") else None

        pieces = script.optional(num_aux_rollouts=num_envs)
        size = f"--num-envs {num_envs} --total-timesteps {24 * num_envs} --hidden-size 4"
        args = script.args(POINT_MASS, size, pieces, "--eval-episodes 1 --log-info terms", {"max_episode_steps": 2})
        counts, earlier = Counter(), sys.gettrace()
        sys.settrace(trace)
        try:
            script.module.train(args)
        finally:
            sys.settrace(earlier)
        return counts["line"]

    trained(script, POINT_MASS, "--log-info terms")  # imports and fills the caches
    assert lines_run(1024) - lines_run(64) < 400


@pytest.mark.slow
@pytest.mark.scripts("ppo", "ppg", "a2c_gae")
@pytest.mark.sampled
def test_the_example_learns_with_the_robot_preset(script):
    flags = "--preset robot --num-envs 128 --mlp-layers 64 64 --critic-obs wind --log-info terms --no-cuda"
    steps = 1e6 if script.name == "a2c_gae" else 3e5
    run = script.train(POINT_MASS, flags, f"--total-timesteps {steps} --eval-greedy")
    assert np.mean(run.json("eval")["returns"]) > 70  # standing still gets about 10
    assert run.chart("charts/success_rate")[-1, 1] > 0.5 and run.chart("info/terms/effort")[-1, 1] < 0


@pytest.mark.cuda
def test_a_simulator_on_a_gpu(script):
    flags = script.small(), POINT_MASS, "--preset robot --critic-obs wind --log-info terms --eval-episodes 1 --cuda"
    run = script.train(*flags, {"max_episode_steps": 5})
    assert "cuda" in run.output and run.json("eval")["lengths"] == [5] * 4
