"""Bad input gets one clear message, and nothing is lost."""

import ctypes
import functools
import os
import socket
from pathlib import Path

import pytest
import torch
from harness import ROOT, Folder, Script, every_script, hide, plumbing, refused

pytestmark = plumbing
clipped = pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CartPol-v1", "Did you mean: `CartPole`"),
        ("--env-id CartPole-v9", "CartPole-v9"),
        ("--env-id nowhere:Tiny-v0", "No module named 'nowhere'"),
        ("--env-id :", "--env-id"),
        ("--env-id ./my_env.py:Tiny-v0", "module:Id"),
        ("--env-id Pong-v4", "ALE/...-v5"),
        ("--env-id ALE/Pong-v5 --vectorization async", "--vectorization"),
        ("""--env-id ALE/Pong-v5 --env-kwargs '{"episodic_life": true}'""", "--episodic-life"),
        ("--env-id ALE/Pong-v5 --vectorization envpool", "like Pong-v5"),
        ("""--vectorization envpool --env-kwargs '{"gravit": 1}'""", "gravit"),
        ("""--env-id CoinrunEasy-v0 --env-kwargs '{"max_episode_steps": 9}'""", "max_episode_steps"),
        ("--env-kwargs {bad", "--env-kwargs"),
        ("--env-kwargs [1]", "--env-kwargs"),
        ("""--env-kwargs '{"gravit": 1}'""", "gravit"),
        ("""--env-kwargs '{"max_episode_steps": 0}'""", "max_episode_steps"),
        ("""--env-id probes:Random-v0 --env-kwargs '{"obs": "sequence"}'""", "cannot observe"),
        ("""--env-id probes:Random-v0 --env-kwargs '{"obs": "text"}'""", "cannot observe"),
        ("""--env-id probes:Random-v0 --env-kwargs '{"action": "dict"}'""", "cannot act"),
        ("""--env-id probes:Random-v0 --env-kwargs '{"obs": "grid"}' --encoder nature""", "--encoder small"),
        ("--encoder nature", "needs an image"),
        ("--gamma 1.5", "--gamma must be"),
        ("--learning-rate nan", "--learning-rate"),
        ("--num-envs 0", "--num-envs"),
        ("--seed -1", "--seed"),
        ("--total-timesteps inf", "--total-timesteps"),
        ("--no-such-flag", "--no-such-flag"),
        ("--num-envs 1000000000 --num-steps 1000", "do not fit in memory"),
        ("--eval-only", "--run-dir"),
        ("--eval-only --run-dir missing", "no checkpoint.pt in missing"),
        ("--init-from missing", "no checkpoint.pt in missing"),
        ("--run-dir /proc/version/run", "cannot write"),
        ("--env-id probes:Bandit-v0 --capture-video", "cannot film"),
        ("--track --wandb-project-name a/b", "--track"),
    ],
)
def test_bad_requests(script, flags, message):
    assert message in refused(script, flags)


@clipped
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-envs 1 --num-steps 4 --num-minibatches 8", "--num-minibatches"),
        ("--num-envs 2 --num-minibatches 4 --lstm-size 8", "--num-envs"),
    ],
)
def test_combinations_that_cannot_work(script, flags, message):
    assert message in refused(script, flags)


@every_script
def test_every_number_has_its_range(script):
    ranges = dict.fromkeys("total_timesteps num_envs num_steps hidden_size eval_max_steps num_threads".split(), [0])
    ranges |= dict.fromkeys("num_minibatches update_epochs e_policy n_iteration num_aux_rollouts".split(), [0])
    ranges |= dict(n_aux_grad_accum=[0], gamma=[-1, 2], gae_lambda=[-1, 2], init_log_std=[-21, 21])
    ranges |= dict(adam_beta1=[-1, 1], average_reward_lr=[-1, 2], sync_frac=[0, 2], dist_timeout=[0, 1e7])
    for name, default in vars(script.module.Args()).items():
        for value in ranges.get(name, [-1] if type(default) in (int, float) else []):
            with pytest.raises(script.module.UsageError, match=f"--{name.replace('_', '-')} must be"):
                script.module.train(script.module.Args(**{name: value}))


@pytest.mark.scripts("ppg")
def test_a_policy_phase_too_large_for_the_machine(script):
    assert "lower --n-iteration" in refused(script, "--n-iteration 1000000000")


@pytest.mark.parametrize("definition", ["def score(): pass", "score = 1", "from math import sin as score"])
def test_a_name_that_the_plumbing_would_replace(script, definition):
    Path("mine.py").write_text(script.path.read_text().replace("def train(", f"{definition}\ndef train("))
    assert "score is defined twice in mine.py" in refused(Script("mine.py"))


@pytest.mark.parametrize(
    ("package", "flags", "extra"),
    [
        ("mujoco", "--env-id Hopper-v5", "[mujoco]"),
        ("Box2D", "--env-id LunarLander-v3", "[box2d]"),
        ("imageio_ffmpeg", "--capture-video", "[video]"),
        ("pygame", "--capture-video", "[video]"),
    ],
)
def test_a_missing_extra(script, package, flags, extra):
    assert extra in refused(script, flags, prepare=functools.partial(hide, package))


def log_out(port):
    for name in "WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE":
        os.environ.pop(name, None)
    os.environ.update(NETRC=os.devnull, WANDB_BASE_URL=f"http://127.0.0.1:{port}")


def test_tracking_without_a_login(script):
    with socket.socket() as reserved:  # with no key no run starts, but W&B is pointed at a port of ours all the same
        reserved.bind(("127.0.0.1", 0))
        output = refused(script, "--track", prepare=functools.partial(log_out, reserved.getsockname()[1]))
    assert "`wandb login`, or set WANDB_MODE=offline" in output


@every_script
def test_another_experiment_in_the_same_folder(script):
    run = script.train(script.small(), folder="a folder, é")
    assert "--env-id is CartPole-v1" in refused(script, "--env-id Acrobot-v1 --run-dir", run.path)
    assert "--gamma" in refused(script, "--gamma 0.5 --run-dir", run.path)
    assert "differs at" in refused(script, "--hidden-size 7 --init-from", run.path)
    other = Script(ROOT / ("ppg.py" if script.name == "a2c_gae" else "a2c_gae.py"))
    assert script.path.name in refused(other, "--run-dir", run.path)
    (run.path / "checkpoint.pt").unlink()
    assert "in the way" in refused(script, "--run-dir", run.path)


def test_damaged_and_newer_checkpoints(script):
    run = script.train(script.small())
    path, checkpoint = run.path / "checkpoint.pt", run.checkpoint()
    data = path.read_bytes()
    flipped = bytearray(data)
    flipped[data.index(checkpoint["agent"]["actor.2.weight"].numpy().tobytes()) + 9] ^= 1
    for damaged in b"", data[: len(data) // 2], flipped:
        path.write_bytes(damaged)
        assert "cannot read" in refused(script, "--run-dir", run.path)
    for foreign in {"weights": 1}, {"format": 1}:
        torch.save(foreign, path)
        assert "cannot read" in refused(script, "--run-dir", run.path)
    torch.save(checkpoint | {"format": 3}, path)
    assert "newer format 3" in refused(script, "--run-dir", run.path)


def lose_root_privileges():
    """Root writes anywhere unless it gives up its capabilities."""
    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, nothing) == 0


def test_a_read_only_folder_evaluates_but_does_not_train(script):
    run = script.train(script.small())
    run.path.chmod(0o555)
    assert "cannot write" in refused(script, "--run-dir", run.path, prepare=lose_root_privileges)
    flags = "--eval-only --eval-episodes 1 --run-dir", run.path
    assert "Evaluation: return" in script.run(*flags, prepare=lose_root_privileges).output
    assert "cannot write" in refused(script, *flags, "--capture-video", prepare=lose_root_privileges)
    run.path.chmod(0o755)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("reward", "reward at step 700"), ("observation", "observation (obs) at step 700"), ("huge", "at step 704")],
)
@every_script
def test_nan_stops_the_run_and_spares_the_checkpoint(script, fault, message):
    flags = "--env-id probes:Faulty-v0 --total-timesteps 1e4 --no-norm-reward --checkpoint-interval 0 --run-dir run"
    output = script.run(script.small(), flags, {"fault": fault, "at": 175}, code=1).output
    assert message in output and "Traceback" not in output
    assert Folder("run").step() == 672 and all(x.isfinite().all() for x in Folder("run").checkpoint()["agent"].values())


@pytest.mark.parametrize("flags", ["--no-norm-reward", "--norm-reward"])
@every_script
def test_each_warning_comes_once_and_only_when_due(script, flags):
    clips = "--clip-vloss" * ("--clip-vloss" in script.flags)
    env = "--env-id probes:Constant-v0 --lstm-size 4 --gamma 0.5", {"reward": 100, "max_episode_steps": 3}
    output = script.train(script.small(), *env, clips, flags, "--gamma 0.99 --gae-lambda 0").output
    due = flags == "--no-norm-reward"
    assert output.count("swamps") == due and output.count("--no-clip-vloss") == (due and bool(clips))
    assert not Path("runs").exists()
