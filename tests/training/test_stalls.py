"""What a run says at its end if it did not improve."""

import pytest
from in_process import run

QUICK = "--eval-episodes 0 --no-cuda --num-envs 8 --num-steps 32"
once = pytest.mark.scripts("ppo")


def advice(output):
    return "\n".join(line for line in output.splitlines() if "Likely cause" in line)


@pytest.mark.scripts("ppo", "ppg", "a2c_gae")
def test_a_reward_that_is_never_found(script):
    output = run(script, "--env-id MountainCar-v0 --total-timesteps 6000", QUICK, {"max_episode_steps": 20})
    assert "same return" in advice(output)


@once
@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--learning-rate 5 --max-grad-norm 0", "--learning-rate 0.5"),
        ("--learning-rate 1e-8", "higher --learning-rate"),
    ],
)
def test_a_bad_learning_rate(script, flags, remedy):
    assert remedy in advice(run(script, "--total-timesteps 8000", QUICK, flags))


@once
def test_actions_that_are_nearly_all_clipped(script):
    flags = "--env-id Pendulum-v1 --total-timesteps 6000 --init-log-std 4 --hidden-size 8 --learning-rate 1e-5"
    assert "--bound-coef" in advice(run(script, flags, QUICK, {"max_episode_steps": 20}))


@pytest.mark.scripts("ppo", "ppg", "a2c_gae")
def test_a_run_that_learns_says_nothing_and_nor_does_one_that_starts_from_it(script):
    assert not advice(run(script, "--total-timesteps 20000 --run-dir first", QUICK))
    assert not advice(run(script, "--total-timesteps 20000 --init-from first --learning-rate 0", QUICK))


@once
def test_a_run_too_short_to_judge_says_nothing(script):
    assert not advice(run(script, "--total-timesteps 4000 --learning-rate 0", QUICK))
