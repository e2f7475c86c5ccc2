import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from harness import Folder, Setup, every_script, plumbing

pytestmark = plumbing


def test_episodes_that_end_together_all_count(script):
    run = script.train(script.small(), "--env-id probes:Staircase-v0 --num-steps 1 --total-timesteps 4")
    assert run.episodes()[:, :3].tolist() == [[4, score, 1] for score in (1, 2, 3, 4)]
    assert run.chart("charts/episodic_return").tolist() == [[4, 2.5]]
    assert run.chart("charts/success_rate").tolist() == [[4, 0.25]]


@every_script
def test_the_folder_and_its_tags(script):
    run = script.train(script.small(), "--total-timesteps 3000 --num-steps 64 --eval-episodes 2")
    assert (run.path / script.path.name).read_bytes() == script.path.read_bytes()
    assert (run.path / "episodes.csv").read_text().startswith("global_step,return,length,seconds\n")
    config, summary = run.json("config"), run.json("summary")
    assert config["args"]["preset"] == "discrete" and "eval_only" not in config["args"]
    assert config["command"] and {"torch", "gymnasium"} <= config["versions"].keys()
    assert summary["train_return"] == pytest.approx(run.episodes()[-100:, 1].mean())
    assert summary["sps"] == pytest.approx(run.step() / summary["seconds"])
    assert run.checkpoint()["format"] == 2 and "\r" not in run.output
    tags = """charts/episodic_return charts/episodic_length charts/learning_rate charts/SPS losses/policy_loss
        losses/value_loss losses/entropy losses/explained_variance losses/grad_norm rollout/value_mean
        time/rollout time/update eval/episodic_return"""
    assert set(tags.split()) <= set(run.events().Tags()["scalars"])


@every_script
def test_a_budget_below_one_batch_trains_once_and_reports_the_truth(script):
    run = script.train(script.small(), "--env-id probes:Constant-v0 --num-steps 128 --total-timesteps 100")
    expected = dict(global_step=512, seconds=0, sps=0, train_return=None, eval_return=None, eval_capped=None)
    assert run.json("summary") | {"seconds": 0, "sps": 0} == expected
    assert len(run.chart("losses/value_loss")) == 1


def test_chart_points_average_over_the_interval(script):
    flags = script.small(), "--env-id probes:Constant-v0 --total-timesteps 256 --no-norm-reward"
    fine, coarse = (script.train(*flags, "--log-interval", n).chart("losses/value_loss") for n in (0, 128))
    assert coarse[:, 0].tolist() == [128, 256]
    assert coarse[:, 1] == pytest.approx(fine[:, 1].reshape(2, 4).mean(1))


@pytest.mark.slow
def test_atari_rows_are_whole_games_at_the_raw_score(script):
    flags = "--env-id SpaceInvadersNoFrameskip-v4 --num-envs 2 --num-steps 1000 --encoder mlp --hidden-size 1"
    setup = Setup(script, flags)
    rollout, episodes = setup.collect(), setup.envs.take_episodes()
    assert len(episodes) == (~rollout["valid"]).sum() >= 2 and rollout["terminated"].sum() >= 3 * len(episodes)
    assert ((episodes["score"] % 5 == 0) & (episodes["score"] > 0) & (episodes["length"] > 200)).all()
    assert setup.rewards(rollout).max() == 1


def test_runs_started_together_get_their_own_folders_inside_runs(script):
    jobs = [script.start(script.small(), "--exp-name '../../$(x) <b>é'") for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert os.listdir() == ["runs"] and [Folder(path).step() >= 96 for path in Path("runs").iterdir()] == [True, True]


@pytest.mark.slow
@pytest.mark.scripts("ppo", "ppg")
def test_a_terminal_gets_a_bar_with_the_return(script):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    flags = f"{script.small()} --total-timesteps 4000".split()
    with subprocess.Popen([sys.executable, script.path, *flags], stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError):  # how a terminal says that the other side has closed
            while True:
                screen += os.read(ours, 4096)
    assert any("%|" in line and "return" in line for line in screen.decode().split("\r"))
    assert script.name != "ppg" or b"auxiliary epoch 1/1" in screen


@every_script
def test_train_returns_the_summary_and_restores_signal_handlers(script):
    before = signal.getsignal(signal.SIGINT)
    assert script.module.train(script.args("--run-dir run")) == Folder("run").json("summary")
    assert signal.getsignal(signal.SIGINT) is before
    assert np.isfinite(Folder("run").episodes()).all()


def test_an_endless_episode_still_has_its_reward_charted(script):
    run = script.train(script.small(), "--env-id probes:Constant-v0", {"reward": 2.5})
    assert not len(run.episodes()) and run.chart("charts/step_reward").tolist() == [[32, 2.5], [64, 2.5], [96, 2.5]]
