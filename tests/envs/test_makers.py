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


@pytest.mark.parametrize("flags", [{}, {"num_workers": 2}, {"log_info": "x"}])
def test_one_instance_cannot_serve_as_many(script, flags):
    env = gym.make("CartPole-v1")
    for maker in lambda: env, lambda: gym.wrappers.RecordEpisodeStatistics(env):
        with pytest.raises(script.module.UsageError, match="same environment"):
            script.module.train(script.module.Args(env_id=maker, **flags, **SMALL))


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("kind", ["single", "workers", "batch"])
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(script, name, kind):
    def single():
        return gym.wrappers.OrderEnforcing(getattr(gym.wrappers, name)(gym.make("CartPole-v1")))

    def batch(num_envs):
        return getattr(gym.wrappers.vector, name)(gym.make_vec("CartPole-v1", num_envs))

    flags = dict(env_id=batch if kind == "batch" else single, num_workers=2 if kind == "workers" else 1)
    with pytest.raises(script.module.UsageError, match=name):
        script.module.train(script.module.Args(run_dir="run", **flags, **SMALL))
    assert not Path("run").exists()


@pytest.mark.parametrize("limit", [None, 50, 1000])
def test_a_time_limit_overrules_the_one_inside_a_function(script, limit):
    flags = dict(env_kwargs={"max_episode_steps": limit} if limit else {}, run_dir="run", **SMALL)
    script.module.train(script.module.Args(env_id=lambda: gym.make("MountainCar-v0"), **flags))
    assert Folder("run").json("eval")["lengths"] == [limit or 200] * 2


def test_a_function_may_give_an_envpool_batch(script):
    import envpool

    for maker in (
        lambda num_envs: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs),
        partial(envpool.make_gymnasium, "CartPole-v1", num_envs=4),
        lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4),
    ):
        summary = script.module.train(script.module.Args(env_id=maker, **SMALL | {"total_timesteps": 400}))
        assert summary["train_return"] > 8 and summary["eval_return"] > 8


def test_the_messages_say_how_to_end_an_episode_and_how_to_join_rewards(script, capsys, monkeypatch):
    trained(script, "--env-id gymnasium.envs.classic_control:PendulumEnv")
    assert "max_episode_steps" in capsys.readouterr().out
    monkeypatch.setattr(probes.Bandit, "step", lambda env, _: (env.observation(), [1.0, 2.0], True, False, {}))
    with pytest.raises(script.module.EnvError, match="TransformReward"):
        trained(script, "--env-id probes:Bandit")
