"""Short seeded runs with the presets."""

import pytest

# One rank of ppo_multigpu.py is ppo.py bit for bit; test_ranks.py has it learn on two.
pytestmark = [pytest.mark.slow, pytest.mark.scripts("ppo", "ppg", "a2c_gae")]


def test_cartpole(script):
    """PPG and A2C get their presets' whole budgets: at half of them, some seeds are still drifting off the track."""
    budget, least = ("--total-timesteps 100000", 450) if script.name == "ppo" else ("", 475)
    assert sum(script.train(budget, "--no-cuda").json("eval")["returns"]) / 10 >= least


@pytest.mark.sampled
def test_pendulum(script):
    budget = 500_000 if script.name == "a2c_gae" else 200_000
    run = script.train(f"--env-id Pendulum-v1 --total-timesteps {budget} --no-cuda")
    assert run.json("summary")["train_return"] > -300  # random play gets about -1,200


@pytest.mark.scripts("ppo")
def test_momentum_explores_the_mountain(script):
    run = script.train("--env-id MountainCarContinuous-v0 --action-momentum 0.95 --total-timesteps 60000 --no-cuda")
    assert run.json("summary")["train_return"] > 85  # without the flag the car never reaches the goal, and gets 0
