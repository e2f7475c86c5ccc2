"""Evaluation, and Weights & Biases."""

import json
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
from harness import Folder, every_script, frames, plumbing, wait_until, words

pytestmark = plumbing


@every_script
def test_evaluation_changes_only_its_own_file_and_repeats(script):
    run = script.train(script.small(), "--lstm-size 4")
    before = run.contents()
    script.run("--eval-only --eval-episodes 5 --run-dir", run.path)
    first, after = run.json("eval"), run.contents()
    del after[run.path / "eval.json"]
    assert after == before and first["returns"] == first["lengths"] and len(set(first["returns"])) > 1
    script.run("--eval-only --eval-episodes 5 --run-dir", run.path)
    assert run.json("eval") == first


def test_evaluation_has_seeds_of_its_own(script):
    script.train(script.small(), "--env-id probes:Ranked-v0 --eval-episodes 1", {"seed_file": "seeds"})
    seeds = np.loadtxt("seeds")
    assert len(seeds) == len(set(seeds)) == 5


def test_an_endless_episode_stops_at_the_cap(script):
    run = script.train(script.small(), "--env-id probes:Constant-v0 --eval-episodes 2 --eval-max-steps 30")
    assert (run.json("eval")["lengths"], run.json("eval")["capped"]) == ([30, 30], 2)
    assert "2 stopped at the cap" in run.output and run.json("summary")["eval_capped"] == 2


def test_a_live_run_can_be_evaluated_but_not_trained(script):
    job, run = (
        script.start(script.small(), "--total-timesteps 1e9 --checkpoint-interval 0 --run-dir run"),
        Folder("run"),
    )
    wait_until(lambda: run.step() > 0)
    script.run("--eval-only --eval-episodes 1 --run-dir run")
    assert "a live run holds run" in script.run("--run-dir run", code=2).output
    assert len(run.json("eval")["returns"]) == 1 and job.process.is_alive()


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
def test_wandb_offline(script):
    def launch(*flags):  # a whole interpreter, as W&B tidies up at exit
        subprocess.run([sys.executable, script.path, *words(flags), "--run-dir", "run [1]"], check=True)

    launch(script.small(), "--track --eval-max-steps 5")
    launch("--total-timesteps 200 --capture-video")
    run, rows, config = Folder("run [1]"), [], {}
    parts = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(parts) == 2 and parts[0].name == parts[1].name, "a resumed run keeps its id"
    for record in (record for part in parts for record in wandb_records(part)):
        rows.append(wandb_values(record.history.item))
        config |= wandb_values(record.config.update)
        if record.metric.glob_name:
            config["axis"] = record.metric.glob_name, record.metric.step_metric
    assert (config["num_envs"], config["total_timesteps"], config["axis"]) == (4, 200, ("*", "global_step"))
    for tag in run.events().Tags()["scalars"]:
        assert np.array([(row["global_step"], row[tag]) for row in rows if tag in row]) == pytest.approx(run.chart(tag))
    files = parts[1].parent / "files"
    assert (files / script.path.name).read_bytes() == script.path.read_bytes()
    videos = list(files.glob("media/videos/*.mp4"))
    assert len(videos) == len(os.listdir(run.path / "videos")) > 0 and frames(videos[0]).std() > 5


@pytest.mark.slow
def test_a_signal_is_no_failure_to_wandb(script):
    command = [sys.executable, script.path, *words([script.small(), "--total-timesteps 1e9 --track --run-dir run"])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: os.path.exists("run/episodes.csv") and os.path.getsize("run/episodes.csv") > 200)
        os.killpg(process.pid, signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=30)[1] and process.returncode == 143
    records = wandb_records(next(Folder("run").path.glob("wandb/offline-run-*/*.wandb")))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
