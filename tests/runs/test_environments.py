"""Every way of batching gives true episodes, and an environment that breaks its contract gets one message."""

import json
import tempfile
from collections import Counter
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from drawn import TASK, ends, nested, simple_spaces
from harness import Folder, every_script, no_process_is_left, open_vector, same_weights
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from in_process import again, refusal, run, train
from odd_envs import MISFITS, RESULTS, Simulator

from ppo import Args, EnvError, UsageError

pytestmark = pytest.mark.scripts("ppo")
KINDS = {"sync": "odd_envs:{}-v0", "native": "odd_envs:Native{}-v0", "async": "odd_envs:{}-v0 --vectorization async"}
RAW = EnvError, KeyError, ValueError, TypeError, RuntimeError  # NumPy or torch may object before the script does


def witnessed():
    """The episodes since the last call, each with the count of its environment's resets."""
    lines = TASK["log"].read_text().splitlines()
    TASK["log"].unlink()
    return [tuple(json.loads(line)) for line in lines]


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["sync", "auto"])
@settings(max_examples=8, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    task=st.fixed_dictionaries(dict(obs=nested(simple_spaces), action=nested(simple_spaces), ends=ends)),
    reward=st.sampled_from([1e-9, 1, 1e6]),
    lstm=st.sampled_from([0, 3]),
)
def test_in_any_spaces_actions_are_legal_and_returns_are_true(script, kind, task, reward, lstm):
    TASK.update(task, reward=reward, log=Path(tempfile.mkdtemp(dir="."), "log"))
    flags = f"--vectorization {kind} --num-envs 2 --lstm-size {lstm} --hidden-size 4 --init-log-std 1"
    flags += " --no-pop-art"  # so that the reward's statistics count every step
    folder = again(script, train(script, "--env-id Witness-v0 --total-timesteps 40", flags), "--total-timesteps 99")
    assert Counter(x[:2] for x in witnessed()) == Counter(map(tuple, folder.episodes()[:, 1:3].tolist()))
    assert folder.checkpoint()["agent"]["reward_scaler.statistics.moments"][0] == folder.step()
    result = again(script, folder, "--eval-only --eval-episodes 2").json("eval")
    firsts = [x[:2] for x in witnessed() if x[2] == 2]  # the first reset only seeds
    assert sorted(firsts) == sorted(zip(result["returns"], result["lengths"], strict=True))


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("CartPole-v1", "CartPoleVectorEnv"),
        ("CartPole-v1 --vectorization envpool", "EnvPool"),
        ("Pendulum-v1 --vectorization envpool", "EnvPool"),
        ("ALE/Breakout-v5", "AtariVectorEnv"),
    ],
)
def test_a_batch_of_its_own_repeats_and_takes_a_time_limit(script, env, name):
    flags = f"--env-id {env} --num-envs 2 --hidden-size 4 --total-timesteps 48 --eval-episodes 2"
    first, second = (train(script, flags, {"max_episode_steps": 5}) for _ in range(2))
    assert name in first.output and same_weights(first, second) and first.json("eval")["lengths"] == [5, 5]
    assert set(first.episodes()[:, 2]) == {5} and ("CartPole" not in env or set(first.episodes()[:, 1]) == {5})


@pytest.mark.slow
@pytest.mark.scripts("ppg")
def test_procgen_through_a_short_cycle(script):
    folder = train(script, "--env-id StarpilotEasy-v0 --eval-episodes 1 --eval-max-steps 5")
    assert (
        folder.json("config")["args"]["encoder"] == "impala" and np.isfinite(folder.chart("losses/aux/kl_loss")).all()
    )


@pytest.mark.parametrize(
    ("changes", "actions", "frames"),
    [
        (dict(full_action_space=True), 18, 4),
        (dict(frameskip=1, repeat_action_probability=0.0), 6, 4),  # as NoFrameskip-v4 is registered
        (dict(frameskip=2, mode=None), 6, 2),
        *[
            ({name: x}, None, None)
            for name, x in dict(mode=1, difficulty=1, obs_type="ram", episodic_life=True).items()
        ],
    ],
)
def test_atari_keeps_its_registered_settings_or_is_refused(script, monkeypatch, changes, actions, frames):
    import ale_py

    calls, real, kwargs = [], ale_py.ALEVectorInterface, gym.spec("ALE/Pong-v5").kwargs | changes
    monkeypatch.setattr(ale_py, "ALEVectorInterface", lambda **named: calls.append(named) or real(**named))
    spec = gym.envs.registration.EnvSpec("MyPong-v0", "ale_py.env:AtariEnv", kwargs=kwargs, max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    if not actions:
        assert "MyPong-v0" in refusal(script, "--env-id MyPong-v0 --check-flags")
        return
    envs = open_vector(script.module, Args(env_id="MyPong-v0"), [1])
    results = [envs.step(np.zeros(1, int)) for _ in range(3)]
    assert envs.single_action_space.n == actions and [result[3][0] for result in results] == [False, False, True]
    assert set(np.diff([result[4]["episode_frame_number"][0] for result in results])) == {frames}
    assert calls[0]["repeat_action_probability"] == kwargs["repeat_action_probability"]


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_atari_s_frames_follow_an_edit(script, monkeypatch, env_id):
    monkeypatch.setattr(script.module, "ATARI", script.module.ATARI | dict(img_height=48, frameskip=2))
    envs = open_vector(script.module, Args(env_id=env_id), [1])
    first, second = (envs.step(np.zeros(1, int)) for _ in range(2))
    assert first[0].shape == (1, 4, 48, 84)
    assert second[4]["episode_frame_number"] - first[4]["episode_frame_number"] == 2


def test_wrappers_apply_or_are_refused(script, monkeypatch):
    monkeypatch.setattr(script.module, "WRAPPERS", [lambda env: gym.wrappers.TransformReward(env, lambda x: -x)])
    result = train(script, "--eval-episodes 1").json("eval")
    assert result["returns"] == [-result["lengths"][0]] and "WRAPPERS" in refusal(script, "--env-id CoinrunEasy-v0")


def test_taxi_s_mask_is_obeyed_unless_that_is_turned_off(script):
    flags = "--env-id Taxi-v4 --total-timesteps 320"
    masked, free = train(script, flags), train(script, flags, "--no-mask-actions")
    assert masked.chart("charts/step_reward")[:, 1].min() >= -1 > free.chart("charts/step_reward")[:, 1].max()
    assert again(script, free, "--total-timesteps 640").chart("charts/step_reward")[-1, 1] < -1


@pytest.mark.parametrize("kind", ["sync", "native"])
@pytest.mark.parametrize("fault", [*MISFITS, *RESULTS])
def test_a_misfit_stops_the_run_and_the_checkpoint_stands(script, fault, kind):
    flags = "--checkpoint-interval 0 --run-dir run --env-id", KINDS[kind].format("Misfit"), {"fault": fault}
    is_named = fault not in (
        "terminated",
        *["shape", "broadcastable", "none", "nested", "reward"] * (kind == "native"),
    )
    with pytest.raises(EnvError, match="obs" if fault in MISFITS else "reward") if is_named else pytest.raises(RAW):
        script.module.train(script.args(*flags))
    assert Folder("run").step() == 64 and not Path("run/summary.json").exists()


@pytest.mark.parametrize(
    ("fault", "kind"), [("shape", "sync"), ("shape", "async"), ("exit", "sync"), ("exit", "async")]
)
def test_a_misfit_leaves_one_message_and_no_process(script, fault, kind):
    flags = script.small(), "--env-id", KINDS[kind].format("Misfit")
    job = script.run(*flags, {"fault": fault}, code=1)
    assert job.output.count("Error: ") == 1 and "Traceback" not in job.output and no_process_is_left(job)
    assert fault == "exit" or "obs" in refusal(script, *flags, {"fault": fault, "at": 0})


@pytest.mark.parametrize("fault", ["shape", "below", "reward", "nan"])
def test_evaluation_is_checked_too(script, fault):
    with pytest.raises(EnvError):
        script.module.train(
            script.args("--env-id odd_envs:Misfit-v0 --eval-episodes 1 --run-dir run", {"fault": fault, "at": 30})
        )
    assert Folder("run").step() == 96 and not Path("run/eval.json").exists()


@every_script
@pytest.mark.parametrize("fault", ["huge", "reward", "observation"])
def test_nan_stops_the_run_and_spares_the_checkpoint(script, fault):
    flags = "--env-id probes:Faulty-v0 --total-timesteps 1e4 --no-norm-reward --checkpoint-interval 0 --run-dir run"
    assert "step 672" in run(script, script.small(), flags, {"fault": fault, "at": 175}, code=1)
    assert Folder("run").step() == 672 and all(x.isfinite().all() for x in Folder("run").checkpoint()["agent"].values())


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_of_one_and_an_info_that_varies(script, kind):
    flags = "--episodic-life --total-timesteps 3000 --num-envs 8 --learning-rate 1e-2 --eval-episodes 8 --eval-greedy"
    folder = train(script, flags, "--env-id", KINDS[kind].format("Arrays"))
    assert set(folder.chart("charts/success_rate")[:, 1]) == {0.5}
    assert folder.json("eval")["returns"] == folder.json("eval")["lengths"] == [1] * 8


def test_a_reward_of_any_type_of_number_trains_and_the_old_gym_interface_is_refused(script, monkeypatch):
    obs, args = np.ones(1, np.float32), script.args("--env-id probes:Bandit-v0")
    monkeypatch.setattr(probes.Bandit, "step", lambda *_: (obs, Fraction(3, 2), 1, None, {}))
    assert script.module.train(args)["train_return"] == 1.5
    for method, result in ("step", (obs, 0.0, False, {})), ("reset", obs):
        monkeypatch.setattr(probes.Bandit, method, lambda *_, result=result, **options: result)
        with pytest.raises((EnvError, UsageError, ValueError), match="unpack"):
            script.module.train(args)


@pytest.mark.parametrize(("source", "kind"), [("numpy", "sync"), *[(x, "async") for x in ("numpy", "python", "torch")]])
def test_the_global_generators_follow_the_seed_and_never_repeat(script, source, kind):
    flags = "--num-envs 2 --env-id", KINDS[kind].format("Global"), {"source": source}
    first, same, other = (train(script, *flags, f"--seed {seed}") for seed in (1, 1, 2))
    assert (first.episodes()[:, 1] == same.episodes()[:, 1]).all()
    assert len({*again(script, first, "--total-timesteps 192").episodes()[:, 1], *other.episodes()[:, 1]}) == 192 + 96


@pytest.mark.parametrize(("rule", "flags"), [("one", "--num-envs 1"), ("all", ""), ("raise", ""), ("exit", "")])
def test_a_delicate_simulator_trains_and_evaluates(script, rule, flags, monkeypatch):
    monkeypatch.setattr(Simulator, "live", set())  # a close() that fails leaves some open
    folder = train(script, "--env-id odd_envs:Simulator-v0 --eval-episodes 2", flags, {"rule": rule})
    assert folder.json("eval")["lengths"] == [3, 3] and ("close()" in folder.output) == (rule in ("raise", "exit"))
