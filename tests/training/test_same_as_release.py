"""With equal flags and seed, a short run learns what release 0.2.0 did, to rounding."""

import importlib
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, SCRIPTS, SUPPORT, Folder, Job, words
from simulators import same_step
from stored import released_module, released_script

pytestmark = pytest.mark.slow
CLOSE = dict(rtol=1e-4, atol=1e-5)

# The release's presets had --stagger, so every run says whether it wants it. Of two such flags, the later wins.
SMALL = "--num-envs 4 --num-steps 8 --total-timesteps 96 --hidden-size 8 --eval-episodes 2 --no-cuda --no-stagger"
WORK = {
    "ppo": "--num-minibatches 2 --update-epochs 2",
    "ppo_multigpu": "--num-minibatches 2 --update-epochs 2",
    "ppg": "--num-minibatches 2 --e-policy 2 --e-value 2 --n-iteration 2 --e-auxiliary 1",
    "a2c_gae": "",
}

FASTER = "--learning-rate 5e-3"  # at the continuous preset's rate, a small error would stay within the tolerance
RANDOM = "--env-id probes:Random-v0"
PENDULUM = "--env-id Pendulum-v1", {"max_episode_steps": 10}
POINT_MASS = "--env-id examples.point_mass:PointMass-v0 --preset robot", {"max_episode_steps": 10}
TASKS = {
    "discrete": ("--env-id CartPole-v1", {"max_episode_steps": 15}),
    "box": (*PENDULUM, FASTER),
    "mixed": (RANDOM, FASTER, {"action": "mixed", "max_episode_steps": 5}),
    "nested-lstm": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "multi-discrete", "max_episode_steps": 5}),
    "image": (RANDOM, {"obs": "grid"}),
}
EXTRAS = {
    "masks": ("--env-id masked_envs:Masked-v0 --mask-actions", {"space": "mixed"}),
    "masks-in-obs": ("--env-id masked_envs:Masked-v0 --mask-actions", {"space": "multi", "place": "obs"}),
    "masked-simulator": ("--env-id masked_envs:MaskedBatch-v0 --mask-actions",),
    "stagger": (*PENDULUM, "--stagger"),
    "simulator": (*POINT_MASS, "--critic-obs wind"),
    "next-step-simulator": ("--env-id simulators:Scripted-v0", {"mode": "next"}),
    "huge-discrete": ("--env-id probes:Table-v0", {"n": 5000}),
    "async": (*PENDULUM, "--vectorization async --num-envs 2"),
    "envpool": (*PENDULUM, "--vectorization envpool"),
}


@pytest.fixture(autouse=True)
def damp_rounding_in_adam(monkeypatch):
    """As PPG's auxiliary phase starts, the KL's gradient is rounding error, which eps=1e-8 scales up to a real step."""
    real_init = torch.optim.Adam.__init__

    def init(self, *arguments, **named):
        real_init(self, *arguments, **named)
        self.param_groups[0]["eps"] += 1e-5

    monkeypatch.setattr(torch.optim.Adam, "__init__", init)


def train(script, folder, flags, callback=None):
    name = Path(script.__file__).stem
    script.train(script.parse_args(words([SMALL, WORK[name], *flags, "--run-dir", folder])), callback)
    return Folder(folder)


def train_both(name, *flags, callback=None):
    """Today's run and the release's, both with the release's presets."""
    today = importlib.import_module(name)
    with mock.patch.dict(today.PRESETS, released_module(name).PRESETS):
        new = train(today, "new", flags, callback)
    old = train(released_module(name), "old", flags, callback)
    return new, old


def check_agents(new, old):
    assert new.step() == old.step()
    torch.testing.assert_close(new.checkpoint()["agent"], old.checkpoint()["agent"], **CLOSE)
    assert new.json("eval")["lengths"] == old.json("eval")["lengths"]
    np.testing.assert_allclose(new.json("eval")["returns"], old.json("eval")["returns"], **CLOSE)


def adam_epsilons(run):
    return {key: part["param_groups"][0]["eps"] for key, part in run.checkpoint().items() if "optimizer" in key}


def check_runs(new, old):
    check_agents(new, old)
    assert adam_epsilons(new) == adam_epsilons(old)  # the damping would hide a change
    assert len(old.episodes()) > 0
    np.testing.assert_allclose(new.episodes()[:, :3], old.episodes()[:, :3], **CLOSE)


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("task", TASKS)
def test_an_ordinary_run(task, name):
    check_runs(*train_both(name, *TASKS[task]))


@pytest.mark.parametrize("name", ["ppo", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SCRIPTS[1:])])
def test_pong(name):
    flags = "--env-id ALE/Pong-v5 --num-envs 2 --total-timesteps 24 --eval-episodes 1"
    check_runs(*train_both(name, flags, {"max_episode_steps": 6}))


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("task", ["box", pytest.param("nested-lstm", marks=pytest.mark.exhaustive)])
def test_after_a_stop(task, name):
    flags = *TASKS[task], "--total-timesteps 160"
    new, old = train_both(name, *flags, callback=lambda step, metrics: step > 40)
    assert new.step() == old.step() < 160
    check_runs(*train_both(name, *flags))
    assert new.step() >= 160


def test_two_ranks():
    launcher = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = SMALL, WORK["ppo_multigpu"], *TASKS["mixed"], "--lstm-size 4"
    commands = {
        "new": [ROOT / "ppo_multigpu.py", "--final-gamma 0.999 --target-kl None --init-log-std -0.7 --no-damp-rare"],
        "old": [released_script("ppo_multigpu")],
    }
    for folder, command in commands.items():
        job = Job(SUPPORT / "torchrun.py", [launcher, *command, *flags, "--run-dir", folder])
        assert job.wait() == 0, job.output
    check_runs(Folder("new"), Folder("old"))


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra(extra):
    check_runs(*train_both("ppo", *EXTRAS[extra]))


def test_a_vector_version_that_resets_at_once(monkeypatch):
    """Unlike a simulator, this id has a single version too."""
    batches = []

    def make_batch(num_envs, **kwargs):
        batches.append(num_envs)
        return same_step(num_envs, "Pendulum-v1", max_episode_steps=10)

    single = gym.spec("Pendulum-v1").entry_point
    spec = gym.envs.registration.EnvSpec("Both-v0", single, vector_entry_point=make_batch, max_episode_steps=10)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    check_runs(*train_both("ppo", "--env-id Both-v0"))
    assert batches.count(4) >= 2


@pytest.mark.parametrize(
    ("flags", "tag"),
    [
        (("--env-id probes:Costly-v0 --log-info cost",), "info/cost"),
        ((*POINT_MASS, "--log-info terms"), "info/terms/effort"),
    ],
    ids=["single", "simulator"],
)
def test_logged_info(flags, tag):
    new, old = train_both("ppo", *flags, "--log-interval 0")
    check_runs(new, old)
    np.testing.assert_allclose(new.chart(tag), old.chart(tag), **CLOSE)


def test_evaluations_during_the_run():
    new, old = train_both("ppo", *PENDULUM, "--eval-interval 30")
    check_runs(new, old)
    check_agents(Folder("new/best"), Folder("old/best"))
    new_rows = np.loadtxt("new/evals.csv", delimiter=",", skiprows=1)
    old_rows = np.loadtxt("old/evals.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(new_rows, old_rows, **CLOSE)


def test_video():
    new, old = train_both("ppo", "--env-id odd_envs:Simulator-v0 --capture-video", {"rule": "many"})
    check_runs(new, old)
    new_videos = {path.name for path in new.path.glob("videos/*")}
    old_videos = {path.name for path in old.path.glob("videos/*")}
    assert new_videos == old_videos != set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["discrete", "box"])
def test_compiled(task):
    check_runs(*train_both("ppo", *TASKS[task], "--compile"))
