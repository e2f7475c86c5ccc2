"""Sweeps on a cluster. The quick tests run the batch script under bash; the exhaustive ones start a real Slurm."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from cluster import cancel_all, free_ports, preempt, queue, reach_the_time_limit, running_cluster, show, slurm
from harness import ROOT, Folder, has_clean_logs, wait_until
from in_process import call
from launchers import programs, running, started, text, toy

from onefile_rl.launch.sweep import main

OUT = Path("""my "runs" 100%a; it's $HOME""")
LOG = OUT / "seed=1.log"
SMALL = "--num-envs 2 --num-steps 8 --num-minibatches 1 --update-epochs 1 --eval-episodes 0 --log-interval 0 --no-cuda"

# Slow until the file `go` appears, so that a test decides when a run may end.
GATED = """
import os, time, gymnasium, probes

class Gated(probes.Counter):
    def outcome(self, action):
        time.sleep(0 if os.path.exists("go") else 0.1)
        return super().outcome(action)

gymnasium.register("Gated-v0", Gated, disable_env_checker=True)
"""


def sweep(*flags, code=0, **variables):
    with patch.dict(os.environ, variables):
        return "".join(call(main, "--out", OUT, *flags, code=code))


def submitted(output):
    return re.search(r"Submitted \d+ as job (\d+)", output)[1]


@pytest.fixture(autouse=True)
def waiting_toy(in_empty_folder):
    toy("if '--save' in flags: write('progress', global_step=8)", "wait_for('go')", "return 1 / (seed - 5)")


def test_a_dry_run_prints_the_batch_script_and_writes_nothing():
    options = "--partition long --time 4:00:00 --gpus a100:1 --jobs 2 --sbatch mem=8G exclusive 'comment=a b'"
    script = sweep("--slurm --dry-run --seeds 1 2 3", options, "-- toy.py", PATH="")
    directives = {word for line in script.splitlines() if line.startswith("#SBATCH") for word in shlex.split(line)}
    assert {"--partition=long", "--time=4:00:00", "--gpus=a100:1", "--array=0-2%2", "--requeue"} < directives
    assert {"--mem=8G", "--exclusive", "--comment=a b"} < directives and os.listdir() == ["toy.py"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--slurm", "sbatch is not on PATH"),
        ("--time 10", "add --slurm"),
        ("--slurm --gpus 0 1", "use --gpus 1"),
        ("--slurm --gpus 0", "use --gpus 1"),
        ("--slurm --sbatch job-name=x", "leave it out"),
        ("--slurm --sbatch mem 8G", "like mem=8G"),
        ("--slurm --sbatch 'comment=a\nb'", "like mem=8G"),
        (r"--slurm --dry-run --out 'a\b'", "without backslashes"),
    ],
)
def test_bad_requests(flags, message):
    assert message in sweep(flags, "-- toy.py", code=2, PATH="") and os.listdir() == ["toy.py"]


def test_nothing_is_submitted_if_a_flag_is_refused_or_the_queue_is_unknown():
    path = programs(sbatch="echo 7 | tee -a calls", squeue="echo 'Socket timed out' >&2; exit 1")
    assert "no run was started" in sweep("--slurm -- toy.py bad", code=2, PATH=path)
    assert "seed=1: new" in sweep("--slurm -- toy.py", PATH=path)
    for flags in "--slurm --seeds 1 2", "--seeds 1 2":
        assert "Socket timed out" in sweep(flags, "-- toy.py", code=2, PATH=path)
    (OUT / ".slurm/0001/array.json").write_text("{")
    assert "cannot read" in sweep("--slurm -- toy.py", code=2, PATH=path)
    assert text("calls") == "7\n" and not started()


@pytest.mark.slow
def test_an_environment_that_opens_only_on_the_nodes_is_submitted(monkeypatch):
    Path("node.py").write_text("import gymnasium\ngymnasium.register('Node-v0', lambda: open('on the nodes'))")
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    assert submitted(sweep("--slurm -- ppo --env-id node:Node-v0", PATH=programs(sbatch="echo 7")))


def start_task(*command, job="Restarts=0 PreemptTime=None"):
    """Submit to nowhere, and run the batch script as Slurm would."""
    path = programs(sbatch="cat >batch.sh; echo 7", squeue="", scontrol=f'echo "$@" >>requests; echo JobId=7 {job}')
    sweep("--slurm --no-check --", *command, PATH=path)
    variables = dict(PATH=path, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0")
    return subprocess.Popen(["bash", "batch.sh"], env=os.environ | variables)


def test_a_task_gets_its_flags_whole_and_leaves_a_finished_run():
    flags = ["--exp-name", """it's "$(x)" `y` \\ {z} é""", "--env-kwargs", '{"a": "b c"}']
    Path("go").touch()
    assert start_task("toy.py", shlex.join(flags)).wait(30) == 0
    assert json.loads(text(OUT / "seed=1/summary.json"))["flags"] == [*flags, "--seed", "1"]
    assert "1 of 1" in sweep("-- toy.py", shlex.join(flags), PATH="") and len(started()) == 1


@pytest.mark.parametrize(
    ("number", "flag", "job", "state", "is_requeued"),
    [
        (signal.SIGUSR1, "", "Restarts=0 PreemptTime=None", "failed: it made no progress", False),
        (signal.SIGUSR1, "--save", "Restarts=0 PreemptTime=None", "cancelled or lost", True),
        (signal.SIGTERM, "--save", "Restarts=0 PreemptTime=None", "cancelled\n", False),
        (signal.SIGTERM, "", "Restarts=0 PreemptTime=2026-01-01", "cancelled or lost", True),
        (signal.SIGTERM, "", "Restarts=1 PreemptTime=2026-01-01", "cancelled or lost", False),
    ],
)
def test_a_task_is_requeued_after_preemption_or_a_time_limit_with_progress(number, flag, job, state, is_requeued):
    (OUT / "seed=1").mkdir(parents=True)
    (OUT / "seed=1/progress.json").write_text('{"global_step": 4}')
    task = start_task("toy.py", flag, job=job)
    try:
        wait_until(lambda: started() and (not flag or "8" in text(OUT / "seed=1/progress.json")))
    finally:
        task.send_signal(number)
    assert task.wait(30) == 143 and ("requeue 7_0" in text("requests")) == is_requeued
    assert f"seed=1: {state}" in sweep("--slurm -- toy.py", flag, PATH=programs())


# ---- On a real Slurm -------------------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def daemons():
    with running_cluster():
        yield


@pytest.fixture
def cluster(daemons):
    yield
    cancel_all()


def wait_for_an_empty_queue():
    wait_until(lambda: not queue(), 120)


def stop_in_turn(job, run, stops, budget):
    """Stops the gated run in each way, once it has trained. Each stop must save, and the run must then finish."""
    for restarts, stop in enumerate(stops):
        wait_until(lambda n=restarts: [show(job)[x] for x in ("Restarts", "JobState")] == [str(n), "RUNNING"], 180)
        episodes = len(text(run.path / "episodes.csv"))
        wait_until(lambda size=episodes: len(text(run.path / "episodes.csv")) > size + 999, 180)
        saved = run.step()
        stop(job)
        wait_until(lambda step=saved: run.step() > step)
    Path("go").touch()
    wait_for_an_empty_queue()
    assert run.step() == budget and has_clean_logs(run)
    assert (show(job)["JobState"], show(job)["Restarts"]) == ("COMPLETED", str(len(stops)))


@pytest.mark.exhaustive
def test_a_run_outlives_time_limits_preemption_and_an_edit(cluster):
    Path("my code").mkdir()
    Path("my code/gated.py").write_text(GATED)
    script = Path(shutil.copy(ROOT / "ppo.py", "my code/mine.py"))
    flags = "--slurm --time 60 --", script, SMALL, "--env-id gated:Gated-v0 --total-timesteps 4000"
    flags += ("--checkpoint-interval 9999",)
    job = submitted(sweep(*flags)) + "_0"
    script.write_text("raise SystemExit('half edited')")
    stops = [reach_the_time_limit, preempt, reach_the_time_limit, lambda job: slurm("scontrol", "requeue", job)]
    stop_in_turn(job, Folder(OUT / "seed=1"), stops, 4000)
    assert not re.search("Traceback|failed|cancelled", text(LOG)) and "another script" in sweep(*flags, code=2)
    shutil.copy(ROOT / "ppo.py", script)
    assert "1 of 1" in sweep(*flags) and not queue()


@pytest.mark.exhaustive
def test_preemption_that_cancels_is_followed_by_a_requeue_but_scancel_and_no_progress_are_not(cluster):
    job = submitted(sweep("--slurm --partition harsh -- toy.py")) + "_0"
    wait_until(started)
    preempt(job)
    wait_until(lambda: len(started()) == 2)
    slurm("scancel", job)
    wait_for_an_empty_queue()
    assert len(started()) == 2 and show(job)["JobState"] == "CANCELLED"
    job = submitted(sweep("--slurm --time 1 -- toy.py"))
    wait_for_an_empty_queue()
    assert len(started()) == 3 and show(job)["JobState"] == "FAILED"
    assert "raise --time" in sweep("--slurm --partition closed -- toy.py")


@pytest.mark.exhaustive
def test_only_failed_cancelled_and_new_runs_are_submitted_again(cluster):
    job = submitted(sweep("--slurm --seeds 1 2 3 --jobs 2 -- toy.py", SBATCH_JOB_NAME="mine"))
    wait_until(lambda: len(started()) == 2)
    output = sweep("--slurm --seeds 1 2 3 -- toy.py", SQUEUE_PARTITION="urgent")
    assert f"seed=1: running as job {job}_0" in output and f"seed=3: pending as job {job}_2" in output
    assert "scancel" in sweep("--seeds 3 -- toy.py", code=2) and len(queue()) == 3
    slurm("scancel", f"{job}_2", f"{job}_1")
    wait_until(lambda: queue() == [f"{job}_0"])
    output = sweep("--slurm --seeds 1 2 3 4 5 -- toy.py")
    assert re.findall(r"seed=\d: (\w+)", output) == ["running", "cancelled", "cancelled", "new", "new"]
    Path("go").touch()
    wait_for_an_empty_queue()
    assert sorted(folder[-1] for folder in started()) == list("122345")
    output = sweep("--slurm --seeds 1 2 3 4 5 --partition closed -- toy.py")
    assert "seed=5: failed: it exited with 1" in output and "ZeroDivisionError" in output
    assert "4 of 5" in output and len(queue()) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("body", "code"), [("kill -KILL $PPID; sleep 2; SBATCH", -9), ("SBATCH; exit 1", 2)])
def test_a_submission_whose_answer_is_late_or_lost_is_not_repeated(cluster, body, code):
    flags = "--slurm --seeds 1 2 --partition closed -- toy.py"
    path = programs(sbatch=body.replace("SBATCH", f'{shutil.which("sbatch")} "$@"'))
    with running("sweep", "--out", OUT, flags, env=os.environ | {"PATH": path}) as process:
        assert process.wait(30) == code
    assert sweep(flags).count(": pending as job") == len(queue()) == 2


@pytest.mark.exhaustive
def test_options_reach_slurm_and_a_waiting_run_keeps_its_script(cluster):
    for flags, cause in ("--partition none", "invalid partition"), ("--time soon", "--time"), ("--sbatch mam=1", "mam"):
        assert cause in sweep("--slurm", flags, "-- toy.py", code=2) and not queue()
    flags = "--slurm --partition harsh --time 2:00:00 --gpus 1 --sbatch hold cpus-per-task=2 -- toy.py"
    assert "seed=1: new" in (output := sweep(flags))
    details = show(job := submitted(output) + "_0")
    assert [details[name] for name in ("Partition", "TimeLimit", "NumCPUs")] == ["harsh", "02:00:00", "2"]
    toy("sys.exit('half edited')")
    assert "that it was submitted with" in sweep(flags)
    Path("go").touch()
    slurm("scontrol", "release", job)
    wait_for_an_empty_queue()
    assert json.loads(text(OUT / "seed=1/summary.json"))["gpu"] == "0"


@pytest.mark.exhaustive
def test_the_batch_script_in_the_manual(cluster, monkeypatch):
    (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", text(ROOT / "docs/distributed.md"), re.DOTALL)
    cuts = {
        "--nodes=2": "--nodes=1",
        " --gpus-per-node=4 --cpus-per-task=32": " --cpus-per-task=2",
        "--nproc-per-node 4": "--nproc-per-node 2",
        "--master-port 29500": f"--master-port {free_ports(1)[0]}",
        "ALE/Pong-v5 --num-envs 64": f"gated:Gated-v0 {SMALL} --total-timesteps 3200 --checkpoint-interval 9999",
    }
    for old, new in cuts.items():
        assert old in script
        script = script.replace(old, new)
    assert 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK"' in script  # some versions of srun do not inherit it
    Path("train.sh").write_text(script)
    Path("gated.py").write_text(GATED)
    shutil.copy(ROOT / "ppo_multigpu.py", ".")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    job = slurm("sbatch", "--parsable", "train.sh")
    stop_in_turn(job, Folder(f"runs/pong-{job}"), [reach_the_time_limit, preempt], 3200)
