"""Short seeded runs with the presets."""

import pytest

pytestmark = pytest.mark.slow


def test_cartpole(script):
    budget = 200_000 if script.name == "a2c_gae" else 100_000
    run = script.train(f"--total-timesteps {budget} --no-cuda")
    assert sum(run.json("eval")["returns"]) / 10 >= 450


def test_pendulum(script):
    run = script.train("--env-id Pendulum-v1 --total-timesteps 2e5 --no-cuda")
    assert run.json("summary")["train_return"] > -300  # random play gets about -1,200
