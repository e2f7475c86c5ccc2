"""An environment given as a class or a function, with no registration."""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import probes
import pytest
from harness import ROOT, Folder, Script, every_script, hide, plumbing, refused, same_weights

pytestmark = plumbing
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


@every_script
def test_a_class_is_stored_by_its_path_and_continues_from_the_command_line(script):
    script.module.train(script.module.Args(probes.Bandit, run_dir="run", **SMALL))
    assert Folder("run").json("config")["args"]["env_id"] == "onefile_rl.check.envs:Bandit"
    assert script.train("--total-timesteps 192", folder="run").step() >= 192


@pytest.mark.parametrize("vectorization", ["sync", "async"])
@pytest.mark.parametrize("maker", [lambda: probes.Constant(3), partial(probes.Constant, 3)], ids=["lambda", "partial"])
def test_a_function_without_a_path_must_be_given_again(script, maker, vectorization):
    module, flags = script.module, dict(env_kwargs={"max_episode_steps": 2}, vectorization=vectorization)
    assert module.train(module.Args(maker, run_dir="run", **flags, **SMALL))["eval_return"] == 6
    with pytest.raises(module.UsageError, match="pass it again"):
        module.train(module.Args(run_dir="run", total_timesteps=192))
    assert module.train(module.Args(maker, run_dir="run", total_timesteps=192))["global_step"] >= 192
    assert module.load_policy("run")([1.0]) in (0, 1)


NOTEBOOK = """
import probes, ppo
from onefile_rl.envs import crew
crew.START_METHOD = "spawn"
class Mine(probes.Bandit):
    def outcome(self, action):
        return 7, True
print(ppo.train(ppo.Args(Mine, vectorization="async", num_envs=1, total_timesteps=1, eval_episodes=0, run_dir="run")))
"""


@pytest.mark.slow
def test_a_notebook_s_class_reaches_spawned_workers():
    assert "'train_return': 7.0" in subprocess.check_output([sys.executable, "-c", NOTEBOOK], text=True)
    assert "pass it again" in refused(Script(ROOT / "ppo.py"), "--run-dir run")


def test_an_instance_is_refused(script):
    with pytest.raises(script.module.UsageError, match="class.*function"):
        script.module.train(script.module.Args(probes.Bandit()))
    Path("my_env.py").write_text("import probes\nenv = probes.Bandit()")
    assert "class" in refused(script, "--env-id my_env:env")
    assert "typo" in refused(script, "--env-id probes:Constant", {"typo": 1})


def test_a_batch_is_asked_only_for_the_size_that_was_chosen(script):
    flags = dict(eval_interval=40, eval_env_kwargs={"reward": 2})
    summary = script.module.train(script.module.Args(batch_of_fours, **flags, **SMALL))
    assert set(SIZES) == {4} and (summary["train_return"], summary["eval_return"]) == (3, 6)


def test_a_batch_of_a_fixed_size_needs_that_size(script):
    def fixed():
        return batch_of_fours(8)

    with pytest.raises(script.module.UsageError, match="--num-envs 8"):
        script.module.train(script.module.Args(fixed, **SMALL))
    assert script.module.train(script.module.Args(fixed, **SMALL | {"num_envs": 8}))["eval_return"] == 3


def with_the_older_key(num_envs):
    def step(actions):
        *result, info = real(actions)
        return *result, {key.replace("final_obs", "final_observation"): x for key, x in info.items()}

    vector = gym.make_vec("simulators:Scripted-v0", num_envs)
    real, vector.step = vector.step, step
    return vector


def test_final_observations_under_their_older_key(script):
    for name, env_id in ("old", with_the_older_key), ("new", "simulators:Scripted-v0"):
        script.module.train(script.module.Args(env_id, run_dir=name, **SMALL))
    assert same_weights(Folder("old"), Folder("new"))


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="gymnax is not installed")
def test_gymnax_learns(script):
    run = script.train("--env-id examples.gymnax_tasks:make --total-timesteps 6e4 --no-cuda")
    assert run.json("summary")["eval_return"] > 300 and "final_obs" not in run.output
