"""Short seeded runs that must reach a known score."""

import numpy as np
import pytest
from in_process import train

pytestmark = [pytest.mark.slow, pytest.mark.scripts("ppo")]
each_algorithm = pytest.mark.scripts("ppo", "ppg", "a2c_gae")  # one rank of ppo_multigpu.py is ppo.py, bit for bit


@each_algorithm
def test_cartpole(script):
    """PPG and A2C get their presets' whole budgets: at half of them, some seeds are still drifting off the track."""
    budget, least = ("--total-timesteps 100000", 450) if script.name == "ppo" else ("", 475)
    assert script.train(budget, "--no-cuda").json("summary")["eval_return"] >= least


@each_algorithm
@pytest.mark.sampled
def test_pendulum(script):
    budget = 500_000 if script.name == "a2c_gae" else 200_000
    run = script.train(f"--env-id Pendulum-v1 --total-timesteps {budget} --no-cuda")
    assert run.json("summary")["train_return"] > -300  # random play gets about -1,200


def test_momentum_explores_the_mountain(script):
    run = script.train("--env-id MountainCarContinuous-v0 --action-momentum 0.95 --total-timesteps 60000 --no-cuda")
    assert run.json("summary")["train_return"] > 85  # with plain noise the car never reaches the goal, and gets 0


@pytest.mark.scripts("ppo")
def test_the_preset_explores_the_mountain(script):
    run = script.train("--env-id MountainCarContinuous-v0 --total-timesteps 150000 --no-cuda")
    assert run.json("summary")["eval_return"] > 85


@pytest.mark.parametrize(
    ("flags", "least"),
    [
        (["probes:Table-v0 --total-timesteps 10000"], 8),
        (["probes:Cue-v0 --total-timesteps 8000 --hidden-size 8", dict(dtype="int32", offset=2e7, shape=[3, 3, 1])], 8),
        (
            ["probes:Target-v0 --total-timesteps 15000 --learning-rate 5e-3", dict(low="-inf", high="inf", best=[3])],
            -0.2,
        ),
    ],
    ids=["a huge Discrete", "an image with a large offset", "unbounded actions"],
)
def test_unusual_spaces_are_learned(script, flags, least):
    assert min(script.train("--gamma 0.5 --eval-greedy --no-cuda --env-id", *flags).json("eval")["returns"]) >= least


def test_without_memory_recall_is_chance(script):
    run = train(script, "--env-id probes:Recall-v0 --num-envs 16 --num-steps 16 --total-timesteps 20000")
    assert np.mean(run.episodes()[-1000:, 1]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("what", "at"), [("reward", 100), ("reward", 10_000), ("obs", 100), ("obs", 10_000)])
def test_pendulum_reaches_its_usual_score_after_an_outlier(script, what, at):
    flags = "--env-id glitches:Glitchy-v0 --total-timesteps 1e5 --eval-episodes 20 --no-cuda"
    assert script.train(flags, {"what": what, "at": [at]}).json("summary")["eval_return"] > -250  # ruined: -1,000
