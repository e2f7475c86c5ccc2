"""A callback that changes the environments' settings."""

import os

import gymnasium as gym
import numpy as np
import pytest
from harness import Folder, every_script
from in_process import again
from launchers import SMALL, succeed, torchrun

pytestmark = pytest.mark.scripts("ppo")
CONSTANT = "--env-id onefile_rl.check.envs:Probe/Constant-v0", {"max_episode_steps": 1}


def pay_more(global_step, metrics, envs):
    envs.set(reward=envs.get("reward")[0] + np.float64(1))


@every_script
@pytest.mark.parametrize("flags", ["", "--num-workers 2", "--stagger"])
def test_a_setting_reaches_every_environment_and_lasts_through_a_stop(script, flags):
    args = script.args(*CONSTANT, flags, "--total-timesteps 48 --eval-episodes 1 --run-dir run")
    assert script.module.train(args, pay_more)["eval_return"] == 1, "evaluation has its own environments"
    returns = again(script, Folder("run"), "--total-timesteps 64").episodes()[:, 1].tolist()
    assert returns == sorted(returns) and returns.count(2) == returns.count(3) == 16 and set(returns) == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("flags", "name", "value", "count"),
    [
        ("--env-id CartPole-v1", "gravity", 3.0, 1),
        ("--env-id simulators:Scripted", "limit", 3, 1),
        ("--env-id small_games:Relay --num-workers 2", "coded", True, 4),
        ("--env-id mpe2.simple_spread.simple_spread:parallel_env", "max_cycles", 3, 4),
        ("--env-id pettingzoo.classic.tictactoe_v3:env --hidden-size 8", "screen_height", [1, 2], 4),
    ],
)
def test_it_reaches_batches_and_games(script, flags, name, value, count):
    def callback(global_step, metrics, envs):
        envs.set(**{name: value})
        seen.append(envs.apply(innermost, name))

    seen = []
    script.module.train(script.args(flags), callback)
    assert seen[0] == [value] * count


def innermost(env, name):
    return vars(env.unwrapped)[name]


def test_a_method_of_a_wrapper_is_called(script, monkeypatch):
    class Levels(gym.Wrapper):
        def double(self, x):
            return 2 * x

    monkeypatch.setattr(script.module, "WRAPPERS", [Levels])
    seen = []
    args = script.args("--num-workers 2")
    summary = script.module.train(args, lambda step, metrics, envs=None: seen.append(envs.call("double", x=2)) or seen)
    assert seen[0] == [4] * 4 and summary["global_step"] >= 96, "a list does not end the run"


@pytest.mark.parametrize("flags", ["", "--num-workers 2"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rewad": 2}, "no 'rewad'"), ({"reward": object()}, "cannot save"), ({"unwrapped": 1}, "cannot set")],
)
def test_a_wrong_setting_is_named(script, flags, settings, message):
    with pytest.raises(script.module.UsageError, match=message):
        script.module.train(script.args(*CONSTANT, flags), lambda step, metrics, envs: envs.set(**settings))


@pytest.mark.parametrize("callback", [lambda step: None, "solved"])
def test_a_wrong_callback_is_refused_before_there_is_a_folder(script, callback):
    with pytest.raises(script.module.UsageError, match="callback"):
        script.module.train(script.args(), callback)
    assert not os.listdir()


def test_a_third_parameter_with_a_default_is_left_alone(script):
    seen = []
    script.module.train(script.args(), lambda step, metrics, steps=seen: steps.append(step))
    assert seen


@pytest.mark.slow
def test_each_rank_changes_its_own():
    program = "import sys, ppo_multigpu as s; s.train(s.parse_args(), lambda step, metrics, envs: envs.set(reward=5))"
    with open("program.py", "w") as file:
        file.write(program)
    returns = succeed(torchrun(2, SMALL, *CONSTANT, script=os.path.abspath("program.py"))).episodes()[:, 1]
    assert returns[0] == 1 and (returns[16:] == 5).all()
