"""An environment given as a class or a function, with no registration."""

import importlib.util
from functools import partial
from pathlib import Path

import gymnasium as gym
import probes
import pytest
from harness import Folder, hide, ppo_only, same_weights, trained

pytestmark = ppo_only
SMALL = dict(num_envs=4, num_steps=8, total_timesteps=96, eval_episodes=2, cuda=False)
SIZES = []


def batch_of_fours(num_envs, reward=1.0):
    SIZES.append(num_envs)
    assert num_envs % 4 == 0
    return gym.make_vec("probes:Constant-v0", num_envs, max_episode_steps=3, reward=reward)


def test_a_class_or_a_function_by_name_is_the_registered_run_without_the_package(script):
    Path("my_env.py").write_text("from probes import Constant as Mine\ndef make(**kwargs): return Mine(**kwargs)")
    flags, alone = (script.small(), {"reward": 2, "max_episode_steps": 3}), partial(hide, "onefile_rl")
    registered = script.train(*flags, "--env-id probes:Constant-v0")
    for name in "Mine", "make":
        run = script.train(*flags, f"--env-id my_env:{name}", prepare=alone)
        assert same_weights(run, registered) and set(run.episodes()[:, 1]) == {6}


def test_a_class_is_stored_by_its_path_and_continues_from_the_command_line(script):
    script.module.train(script.module.Args(env_id=probes.Bandit, run_dir="run", **SMALL))
    assert Folder("run").json("config")["args"]["env_id"] == f"{probes.Bandit.__module__}:Bandit"
    assert script.train("--total-timesteps 192", folder="run").step() >= 192


@pytest.mark.parametrize(
    ("maker", "vectorization"), [(lambda: probes.Constant(3), "async"), (partial(probes.Constant, 3), "sync")]
)
def test_a_function_without_a_path_must_be_given_again(script, maker, vectorization):
    module, flags = script.module, dict(env_kwargs={"max_episode_steps": 2}, vectorization=vectorization)
    assert module.train(module.Args(env_id=maker, run_dir="run", **flags, **SMALL))["eval_return"] == 6
    with pytest.raises(module.UsageError, match="pass it again"):
        module.train(module.Args(run_dir="run", total_timesteps=192))
    assert module.train(module.Args(env_id=maker, run_dir="run", total_timesteps=192))["global_step"] >= 192
    assert module.load_policy("run")([1.0]) in (0, 1)


def test_an_instance_or_a_wrong_argument_is_refused(script):
    with pytest.raises(script.module.UsageError, match="class.*function"):
        script.module.train(script.module.Args(env_id=probes.Bandit()))
    with pytest.raises(script.module.UsageError, match="typo"):
        trained(script, "--env-id probes:Constant", {"typo": 1})


def test_a_batch_is_asked_only_for_the_size_that_was_chosen(script):
    flags = dict(eval_interval=40, eval_env_kwargs={"reward": 2})
    summary = script.module.train(script.module.Args(env_id=batch_of_fours, **flags, **SMALL))
    assert set(SIZES) == {4} and (summary["train_return"], summary["eval_return"]) == (3, 6)
    fixed = script.module.Args(env_id=lambda: batch_of_fours(8), **SMALL | {"num_envs": 8})
    assert script.module.train(fixed)["eval_return"] == 3


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="gymnax is not installed")
def test_gymnax_learns(script):
    run = script.train("--env-id examples.gymnax_tasks:make --total-timesteps 6e4 --no-cuda")
    assert run.json("summary")["eval_return"] > 300 and "final_obs" not in run.output
