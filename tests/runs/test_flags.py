"""Flags, as they are typed and as another program gives them. Bad ones get one message, and nothing is lost."""

import copy
import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from copies import edited
from harness import Folder, every_script, hide, refused, same_weights
from in_process import again, refusal, run, train

from ppo import Args, EnvError, UsageError

pytestmark = pytest.mark.scripts("ppo")
SHORT = dict(total_timesteps=1, eval_episodes=0, num_steps=8, cuda=False)
WAYS = {
    "replaced": lambda **flags: replace(Args(), **flags),
    "by keyword": Args,
    "pickled": lambda **flags: pickle.loads(pickle.dumps(Args(**flags))),
    "from vars": lambda **flags: Args(**vars(Args(**flags))),
    "replaced twice": lambda **flags: replace(replace(Args(), **flags), run_dir="called"),
    "copied, then replaced": lambda **flags: replace(copy.deepcopy(Args(gamma=0.999)), **flags),
}


@pytest.mark.parametrize("way", WAYS)
def test_args_give_the_run_of_the_same_flags(script, way):
    """A default that is given beats the preset, and a given discount stays fixed."""
    given = dict(env_id="Pendulum-v1", gamma=Args.gamma, layer_norm=False, run_dir="called", **SHORT)
    args = WAYS[way](**given)
    before, called = asdict(args), Folder("called")
    assert script.module.train(args) == called.json("summary") and asdict(args) == before
    flags = "--env-id=Pendulum-v1 --gamma 0.999 --no-layer-norm --total-timesteps 1e0 --eval-episodes 0 --num_steps 8"
    typed = again(script, Folder("typed"), flags, "--no-cuda")
    config = called.json("config")
    assert config["args"] | {"run_dir": "typed"} == typed.json("config")["args"] and same_weights(called, typed)
    assert config["given"] == typed.json("config")["given"] == sorted(given)
    assert [config["args"][name] for name in ("update_epochs", "layer_norm", "final_gamma")] == [10, False, None]


@every_script
@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(("env_id", "preset"), [("Pendulum", "continuous"), ("ALE/Pong", "atari")])
def test_the_preset_follows_the_environment_and_yields_to_flags(script, env_id, preset):
    flags = f"--env-id {env_id} --total-timesteps 1 --hidden-size 4 --no-clip-reward --learning-rate 0.5"
    config, expected = train(script, flags).json("config"), script.module.PRESETS[preset] | {"preset": preset}
    assert not config["args"]["clip_reward"] and config["args"]["learning_rate"] == 0.5
    assert all(config["args"][name] == expected[name] for name in expected.keys() - config["given"])


def test_paths_lists_and_numpy_numbers_are_the_command_line_s(script):
    kwargs = {"seed_file": Path("seeds"), "max_episode_steps": np.int64(5)}
    flags = dict(gamma=np.float32(0.5), lstm_size=np.float64(2), norm_obs=np.False_, mlp_layers=[np.int64(5), 3])
    script.module.train(Args(env_id="probes:Ranked-v0", env_kwargs=kwargs, run_dir=Path("run"), **flags, **SHORT))
    typed = "--gamma 0.5 --lstm-size 2 --no-norm-obs --mlp-layers 5 3 --total-timesteps 100"
    assert again(script, Folder("run"), typed, {"seed_file": "seeds", "max_episode_steps": 5}).step() == 128
    assert "--mlp-layers" in refusal(script, "--run-dir run --mlp-layers 5")
    script.module.train(Args(env_id="simulators:Scripted-v0", critic_obs="secret", run_dir="one key", **SHORT))
    assert Folder("one key").json("config")["args"]["critic_obs"] == ["secret"]


@pytest.mark.parametrize(
    "flags", [dict(env_kwargs={"reward": object()}), dict(preset="typo"), dict(gamma=np.float32(2))], ids=min
)
def test_args_that_cannot_work(script, flags):
    with pytest.raises(UsageError):
        script.module.train(Args(env_id="probes:Constant-v0", **flags))
    assert not os.listdir()


def test_a_subclass_of_args_is_refused_as_its_flags_would_be_lost(script):
    with pytest.raises(UsageError, match="Mine"):
        script.module.train(type("Mine", (Args,), {})())


def test_the_caller_s_process_is_as_it_was_after_success_or_failure(script):
    def state_after(action):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        action()
        return random.random(), np.random.random(), torch.rand(1), torch.get_num_threads(), signal.getsignal(2)

    args = script.args("--eval-episodes 1 --num-threads 3 --env-id odd_envs:Global-v0")
    failure = partial(pytest.raises, EnvError, script.module.train, replace(args, env_id="odd_envs:Misfit-v0"))
    assert state_after(int) == state_after(partial(script.module.train, args)) == state_after(failure)


@every_script
def test_help_lists_every_flag_once_in_groups_with_the_extras_last(script):
    boxes = script.run("--help").output.split("╭")
    groups = [re.findall(r"(?m)^\W{0,3}--([a-z][a-z0-9-]*)", text) for text in boxes]
    groups = [group for group in groups if group]
    assert sorted(sum(groups, [])) == sorted(each.name.replace("_", "-") for each in fields(script.module.Args))
    assert len(groups) > 5 and "env-id" in groups[0] and "compile" in groups[-1]


def test_a_new_flag_is_one_line_and_may_be_negative():
    mine = edited(("    # -- Network\n", "    v_min: float = -15.0\n    shift: int = -1\n    # -- Network\n"))
    flags = mine.train("--total-timesteps 1 --eval-episodes 0 --shift -2").json("config")["args"]
    assert (flags["v_min"], flags["shift"]) == (-15, -2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-id CartPol-v1"], "Did you mean: `CartPole`"),
        (["--env-id CartPole-v9"], "CartPole-v9"),
        (["--env-id nowhere:Tiny-v0"], "nowhere"),
        (["--env-id :"], "--env-"),
        (["--env-id ./my_env.py:Tiny-v0"], "my_env"),
        (["--env-id Pong-v4"], "ALE/...-v5"),
        (["--env-id CoinrunEasy-v0 --vectorization async"], "--vectorization"),
        (["--env-id ALE/Pong-v5", {"stack_num": 0}], "stack_num"),
        (["--env-id ALE/Pong-v5 --vectorization sync", {"img_width": 8.5}], "img_width"),
        (["--env-id ALE/Pong-v5 --vectorization sync", {"stack": 2}], "stack"),
        (["--device mps"], "no device 'mps'"),
        (["--device gpu --check-flags"], "no device 'gpu'"),
        (["--env-id ALE/Pong-v5 --vectorization envpool"], "Pong-v5"),
        (["--env-id ALE/Pong-v5", {"episodic_life": True}], "--episodic-life"),
        (["--env-id CoinrunEasy-v0", {"max_episode_steps": 9}], "max_episode_steps"),
        (["--vectorization envpool", {"gravit": 1}], "gravit"),
        ([{"gravit": 1}], "gravit"),
        ([{"max_episode_steps": 0}], "max_episode_steps"),
        (["--env-kwargs {bad"], "--env-kwargs"),
        (["--env-kwargs [1]"], "--env-kwargs"),
        (["--env-id probes:Random-v0", {"obs": "sequence"}], "cannot observe"),
        (["--env-id probes:Random-v0", {"obs": "text"}], "cannot observe"),
        (["--env-id probes:Random-v0", {"action": "dict"}], "cannot act"),
        (["--env-id probes:Random-v0 --encoder nature", {"obs": "grid"}], "--encoder small"),
        (["--encoder nature"], "needs an image"),
        (["--env-id probes:Random-v0 --critic-obs typo", {"obs": "nested"}], "mission"),
        (["--env-id probes:Random-v0 --critic-obs a.b keys mission", {"obs": "nested"}], "not all"),
        (["--critic-obs state"], "Dict"),
        (["--mlp-layers 8 0"], "--mlp-layers"),
        (["--learning-rate nan"], "--learning-rate"),
        (["--total-timesteps inf"], "--total-timesteps"),
        (["--anneal-lr --adaptive-kl 0.01"], "--anneal-lr"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--eval-only"], "--run-dir"),
        (["--eval-only --run-dir missing"], "missing"),
        (["--init-from missing"], "missing"),
    ],
)
def test_bad_flags_are_refused_by_a_run_and_by_the_check(script, flags, message):
    assert message in refusal(script, *flags, "--check-flags") and message in refusal(script, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-envs 10000 --num-steps 1000000", "memory"),
        ("--run-dir /dev/null/run", "--run-dir"),
        ("--track --wandb-project-name a/b", "--track"),
        ("--mask-actions", "--mask-actions"),
        ("--env-id odd_envs:Simulator-v0 --num-envs 1 --capture-video", "--eval-only"),
    ],
)
def test_what_only_a_run_can_refuse(script, flags, message):
    assert message in refusal(script, flags)


@every_script
def test_ranges_and_combinations_and_that_checking_makes_no_folder(script):
    bad = dict.fromkeys("total_timesteps num_envs num_steps hidden_size eval_max_steps num_threads".split(), [0])
    bad |= dict.fromkeys("num_minibatches update_epochs e_policy n_iteration num_aux_rollouts".split(), [0])
    bad |= dict(n_aux_grad_accum=[0], gamma=[-1, 2], gae_lambda=[-1, 2], init_log_std=[-21, 21])
    bad |= dict(adam_beta1=[-1, 1], adam_eps=[0, 2])
    bad |= dict(average_reward_lr=[-1, 2], sync_frac=[0, 2], dist_timeout=[0, 1e7])
    for name, default in asdict(script.module.Args()).items():
        for value in bad.get(name, [-1] if type(default) in (int, float) else []):
            with pytest.raises(UsageError, match=f"--{name.replace('_', '-')} must be"):
                script.module.train(script.module.Args(**{name: value}))
    if script.name == "a2c_gae":
        combinations = "--average-reward-lr 0.1 --gamma 1", "--average-reward-lr 0.1 --no-norm-reward"
    else:
        combinations = (
            "--num-minibatches 8 --num-envs 1 --num-steps 4",
            "--num-minibatches 4 --num-envs 2 --lstm-size 8",
        )
    assert all(flags.split()[0] in refusal(script, flags) for flags in combinations)
    assert script.name != "ppg" or "lower --n-iteration" in refusal(script, "--n-iteration 1000000 --num-envs 1000")
    assert run(script, "--check-flags --env-id Pendulum-v1 --run-dir run") == "" and not os.listdir()
    run(script, "--check-flags --env-id simulators:Scripted-v0", {"diary": "diary"})
    assert not os.listdir(), "the simulator must not be opened"


def log_out(port):
    for name in "WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE":
        os.environ.pop(name, None)
    os.environ.update(NETRC=os.devnull, WANDB_BASE_URL=f"http://127.0.0.1:{port}")


def test_a_missing_extra_or_login_is_named(script):
    assert "[mujoco]" in refused(script, "--env-id Hopper-v5", prepare=partial(hide, "mujoco"))
    assert "[box2d]" in refused(script, "--env-id LunarLander-v3", prepare=partial(hide, "Box2D"))
    assert "[video]" in refused(script, "--capture-video", prepare=partial(hide, "imageio_ffmpeg"))
    with socket.socket() as reserved:  # with no key no run starts, but W&B is pointed at a port of ours all the same
        reserved.bind(("127.0.0.1", 0))
        assert "wandb login" in refused(script, "--track", prepare=partial(log_out, reserved.getsockname()[1]))


@every_script
@pytest.mark.parametrize("is_due", [True, False])
def test_each_warning_comes_once_and_only_when_due(script, is_due):
    clips = "--clip-vloss" * (script.name != "a2c_gae")
    flags = "--env-id probes:Constant-v0 --lstm-size 4 --gamma 0.99 --gae-lambda 0", clips, "--no-norm-reward" * is_due
    output = train(script, *flags, {"reward": 100, "max_episode_steps": 3}).output
    assert output.count("swamps") == is_due and output.count("--no-clip-vloss") == (is_due and bool(clips))


@pytest.mark.slow
def test_a_script_runs_under_a_profiler(script):
    command = [
        sys.executable,
        "-m",
        "cProfile",
        "-o",
        "times",
        script.path,
        *script.small().split(),
        "--run-dir",
        "run",
    ]
    subprocess.run(command, check=True)
    assert Folder("run").step() >= 96
