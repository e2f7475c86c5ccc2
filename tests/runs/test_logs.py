"""What a run records: its folder, its charts, its evaluation, and Weights & Biases."""

import hashlib
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from harness import Folder, every_script, frames, wait_until, words
from in_process import again, train

pytestmark = pytest.mark.scripts("ppo")
TAGS = """charts/episodic_return charts/episodic_length charts/learning_rate charts/SPS losses/policy_loss
    losses/value_loss losses/entropy losses/explained_variance losses/grad_norm rollout/value_mean
    time/rollout time/update eval/episodic_return"""


@every_script
def test_the_folder_and_its_records(script):
    run, source = train(script, "--total-timesteps 3000 --num-steps 64 --eval-episodes 2"), script.path.read_bytes()
    config, summary = run.json("config"), run.json("summary")
    assert config["script"] == script.path.name and (run.path / script.path.name).read_bytes() == source
    assert config["script_hashes"] == [hashlib.sha256(source).hexdigest()]
    assert config["args"]["preset"] == "discrete" and "eval_only" not in config["args"]
    assert config["command"] and {"torch", "gymnasium"} <= config["versions"].keys()
    assert run.json("progress") == {"global_step": run.step(), "episodes": len(run.episodes())}
    assert (run.path / "episodes.csv").read_text().startswith("global_step,return,length,seconds\n")
    assert summary["train_return"] == pytest.approx(run.episodes()[-100:, 1].mean())
    assert summary["sps"] == pytest.approx(run.step() / summary["seconds"])
    assert set(TAGS.split()) <= set(run.events().Tags()["scalars"]) and "\r" not in run.output


def test_episodes_that_end_together_all_count(script):
    run = train(script, "--env-id probes:Staircase-v0 --num-steps 1 --total-timesteps 4")
    assert run.episodes()[:, :3].tolist() == [[4, score, 1] for score in (1, 2, 3, 4)]
    assert run.chart("charts/episodic_return").tolist() == [[4, 2.5]]
    assert run.chart("charts/success_rate").tolist() == [[4, 0.25]]


def test_an_endless_episode_has_its_reward_charted_and_its_evaluation_capped(script):
    flags = "--env-id probes:Constant-v0 --total-timesteps 230 --eval-episodes 2 --eval-max-steps 30", {"reward": 2.5}
    fine, coarse = (train(script, *flags, "--log-interval", n) for n in (0, 128))
    assert coarse.chart("charts/step_reward").tolist() == [[128, 2.5], [256, 2.5]]
    means = fine.chart("losses/value_loss")[:, 1].reshape(2, 4).mean(1)
    assert coarse.chart("losses/value_loss")[:, 1] == pytest.approx(means)
    expected = dict(global_step=256, seconds=0, sps=0, train_return=None, eval_return=75, eval_capped=2)
    assert fine.json("summary") | {"seconds": 0, "sps": 0} == expected and fine.json("eval")["lengths"] == [30, 30]


@every_script
def test_evaluation_changes_only_its_own_file_and_repeats(script):
    run = train(script, "--lstm-size 4")
    before, first = run.contents(), again(script, run, "--eval-only").json("eval")
    assert run.contents() == before | {run.path / "eval.json": (run.path / "eval.json").read_bytes()}
    assert first["returns"] == first["lengths"] and len(first["returns"]) == 10 and len(set(first["returns"])) > 1
    assert again(script, run, "--eval-only").json("eval") == first


def test_no_environment_shares_a_seed_with_another_or_with_evaluation(script):
    for seed in range(1, 6):
        train(script, f"--env-id probes:Ranked-v0 --eval-episodes 1 --seed {seed}", {"seed_file": "seeds"})
    assert len(np.loadtxt("seeds")) == len(set(np.loadtxt("seeds"))) == 25


def test_runs_started_together_get_their_own_folders_inside_runs(script):
    jobs = [script.start(script.small(), "--exp-name '../../$(x) <b>é'") for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert os.listdir() == ["runs"] and [Folder(path).step() >= 96 for path in Path("runs").iterdir()] == [True, True]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_return_and_closing_it_saves(script):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    command = [sys.executable, script.path, *words([script.small(), "--total-timesteps 1e9 --run-dir run"])]
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs)) as process:
        os.close(theirs)
        with open(ours, errors="replace") as screen:
            assert any("%|" in line and "return" in line for line in screen)
        assert process.wait(20) != 0 and Folder("run").step() > 0


def wandb_records(path):
    """A .wandb file is a 7-byte header, then 32 KiB blocks of chunks, which join up into records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_offline_gets_every_chart_through_a_stop(script):
    command, run = [sys.executable, script.path, "--run-dir", "run [1]"], Folder("run [1]")  # W&B tidies up at exit
    flags = words([script.small(), "--track --eval-max-steps 5 --total-timesteps 1e9 --checkpoint-interval 0"])
    with subprocess.Popen(command + flags, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: run.step() > 0)
        os.killpg(process.pid, signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=30)[1] and process.returncode == 143
    budget = run.step() + 100
    subprocess.run([*command, "--capture-video", f"--total-timesteps={budget}"], check=True)
    parts = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(parts) == 2 and parts[0].name == parts[1].name, "a continued run keeps its id"
    records = [record for part in parts for record in wandb_records(part)]
    assert [x.exit.exit_code for x in records if x.HasField("exit")] == [0, 0], "a signal is no failure"
    assert wandb_values(item for x in records for item in x.config.update)["total_timesteps"] == budget
    assert {x.metric.step_metric for x in records if x.metric.glob_name == "*"} == {"global_step"}
    rows, files = [wandb_values(x.history.item) for x in records], parts[1].parent / "files"
    for tag in run.events().Tags()["scalars"]:
        assert np.array([(row["global_step"], row[tag]) for row in rows if tag in row]) == pytest.approx(run.chart(tag))
    assert (files / script.path.name).read_bytes() == script.path.read_bytes()
    videos = list(files.glob("media/videos/*.mp4"))
    assert len(videos) == len(os.listdir(run.path / "videos")) > 0 and frames(videos[0]).std() > 5
