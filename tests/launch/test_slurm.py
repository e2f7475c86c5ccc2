"""Sweeps on a cluster. The quick tests run the batch script under bash; the exhaustive ones start a real Slurm."""

import fcntl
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

import psutil
import pytest
from cluster import cancel_all, free_ports, queue, running_cluster, show, slurm
from harness import ROOT, Folder, has_clean_logs, wait_until, words
from in_process import call

from onefile_rl.launch.sweep import main

OUT = Path("""my "runs" 100%a; it's $HOME""")
SWEEP = [sys.executable, ROOT / "tools/sweep.py", "--out", OUT]
SMALL = "--num-envs 2 --num-steps 8 --eval-episodes 0 --log-interval 0 --no-cuda"

# Stands in for a script where only the queue matters. It notes each start, and runs until its file `go` appears.
MOCK = """
import json, os, sys, time
from pathlib import Path
(folder := Path(sys.argv[-1])).mkdir(exist_ok=True)
with open(folder / "starts", "a") as file:
    print("first edit", file=file)
while not os.path.exists("go"):
    time.sleep(0.05)
if "--fail" in sys.argv:
    sys.exit("the mock failed")
(folder / "summary.json").write_text(json.dumps([sys.argv[1:-2], os.environ.get("CUDA_VISIBLE_DEVICES")]))
"""


def sweep(*flags, code=0, **variables):
    with patch.dict(os.environ, variables):
        return "".join(call(main, "--out", OUT, *flags, code=code))


def sweep_in_a_process(*flags, code=0, **variables):
    """For tests in which the sweep is killed."""
    result = subprocess.run([*SWEEP, *words(flags)], capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stdout + result.stderr


def submitted(output):
    return re.search(r"Submitted \d+ as job (\d+)", output)[1]


def text(path):
    return Path(path).read_text() if Path(path).exists() else ""


def log(run="seed=1"):
    return text(OUT / f"{run}.log")


def starts(run="seed=1"):
    return text(OUT / run / "starts").splitlines()


def programs(**bodies):
    """A PATH that starts with these shell scripts."""
    Path("bin").mkdir(exist_ok=True)
    for name, body in bodies.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    return f"{Path('bin').absolute()}:{os.environ['PATH']}"


def wait_for_progress(folder, output, attempt):
    """Until the run has started that many times, and has trained since."""
    wait_until(lambda: text(output).count(", from step") == attempt, 120)
    size = (folder.path / "episodes.csv").stat().st_size if (folder.path / "episodes.csv").exists() else 0
    wait_until(lambda: len(text(folder.path / "episodes.csv")) > size + 999)


@pytest.fixture(autouse=True)
def mock(in_empty_folder):
    Path("mock.py").write_text(MOCK)


# ---- Without Slurm ---------------------------------------------------------------------------------------------------


def test_a_dry_run_prints_the_batch_script_and_writes_nothing():
    options = "--partition long --time 4:00:00 --gpus a100:1 --jobs 2 --sbatch mem=8G exclusive 'comment=a b'"
    script = sweep("--slurm --dry-run --seeds 1 2 3", options, "-- mock.py", PATH="")
    directives = {word for line in script.splitlines() if line.startswith("#SBATCH") for word in shlex.split(line)}
    assert {"--partition=long", "--time=4:00:00", "--gpus=a100:1", "--array=0-2%2", "--requeue"} < directives
    assert {"--mem=8G", "--exclusive", "--comment=a b"} < directives and os.listdir() == ["mock.py"]
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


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
    assert message in sweep(flags, "-- mock.py", code=2, PATH="") and os.listdir() == ["mock.py"]


def test_nothing_starts_while_the_queue_is_unknown():
    path = programs(sbatch="echo 7 | tee -a calls", squeue="echo 'Socket timed out' >&2; exit 1")
    assert "seed=1: new" in sweep("--slurm -- mock.py", PATH=path)
    for flags in "--slurm --seeds 1 2", "--seeds 1 2":
        assert "Socket timed out" in sweep(flags, "-- mock.py", code=2, PATH=path)
    assert "where squeue works" in sweep("-- mock.py", code=2, PATH="")
    (OUT / ".slurm/0001/array.json").write_text("{")
    assert "cannot read" in sweep("--slurm -- mock.py", code=2, PATH=path)
    assert text("calls") == "7\n" and not starts()


def test_an_sbatch_that_outlives_the_sweep_is_waited_for():
    path = programs(sbatch="echo $$ >>calls; kill -KILL $PPID; until [ -e go ]; do sleep 0.1; done", squeue="")
    try:
        sweep_in_a_process("--slurm -- mock.py", code=-signal.SIGKILL, PATH=path)
        assert "still submitting" in sweep("--slurm -- mock.py", code=2, PATH=path)
    finally:
        Path("go").touch()
    assert len(text("calls").split()) == 1


@pytest.mark.slow
def test_a_misspelt_flag_is_explained_and_nothing_is_submitted():
    path = programs(sbatch="echo 7 | tee -a calls", squeue="")
    output = sweep("--slurm --seeds 1 2 -- ppo_multigpu --lerning-rate 0.1", code=2, PATH=path)
    assert "--learning-rate" in output and not text("calls")


@pytest.mark.slow
def test_an_environment_that_opens_only_on_the_nodes_is_submitted():
    script = (ROOT / "ppg.py").read_text()
    registration = "gym.register('Node-v0', lambda: open('on the nodes'))"
    Path("mine.py").write_text(script.replace("\n    main()\n", f"\n    {registration}\n    main()\n"))
    assert submitted(sweep("--slurm -- mine.py --env-id Node-v0", PATH=programs(sbatch="echo 7", squeue="")))


def script_in_the_manual():
    (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL)
    return script


def test_the_manual_passes_the_cores_on_to_srun():
    path = programs(srun='echo "$@" >arguments', scontrol="echo node")
    variables = dict(PATH=path, SLURM_CPUS_PER_TASK="32")
    subprocess.run(["bash", "-c", script_in_the_manual()], env=variables, check=True)
    assert text("arguments").startswith("--cpus-per-task=32 ")


def start_task(*command, job="JobId=7 Restarts=0 PreemptTime=None"):
    """Submit to nowhere, and run the batch script as Slurm would."""
    path = programs(sbatch="cat >batch.sh; echo 7", squeue="", scontrol=f'echo "$@" >>requests; echo {job}')
    sweep("--slurm --no-check --", *command, PATH=path)
    variables = dict(PATH=path, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0")
    with (OUT / "seed=1.log").open("a") as file:
        return subprocess.Popen(["bash", "batch.sh"], env=os.environ | variables, stdout=file, stderr=file)


def test_a_task_gets_its_flags_whole_and_leaves_a_finished_run():
    flags = ["--exp-name", """it's "$(x)" `y` \\ {z} é""", "--env-kwargs", '{"a": "b c"}']
    Path("go").touch()
    assert start_task("mock.py", shlex.join(flags)).wait(30) == 0
    assert json.loads(text(OUT / "seed=1/summary.json"))[0] == [*flags, "--seed", "1"]
    assert "1 of 1" in sweep("-- mock.py", shlex.join(flags), PATH="") and len(starts()) == 1


@pytest.mark.parametrize(
    ("number", "job", "state", "is_requeued"),
    [
        (signal.SIGUSR1, "JobId=7 Restarts=0 PreemptTime=None", "failed: it made no progress", False),
        (signal.SIGTERM, "JobId=7 Restarts=0 PreemptTime=None", "cancelled", False),
        (signal.SIGTERM, "JobId=7 Restarts=0 PreemptTime=2026-01-01", "cancelled or lost", True),
        (signal.SIGTERM, "JobId=7 Restarts=1 PreemptTime=2026-01-01", "cancelled or lost", False),
    ],
)
def test_a_signal_before_any_progress(number, job, state, is_requeued):
    task = start_task("mock.py", job=job)
    try:
        wait_until(starts)
    finally:
        task.send_signal(number)
    assert task.wait(30) == 143 and ("requeue 7_0" in text("requests")) == is_requeued
    assert f"seed=1: {state}" in sweep("--slurm -- mock.py", PATH=programs())


@pytest.mark.slow
@pytest.mark.parametrize(("number", "is_requeued"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_a_run_that_made_progress_saves_and_is_requeued_unless_cancelled(number, is_requeued):
    task = start_task("a2c_gae", SMALL, "--env-id probes:Counter-v0 --total-timesteps 1e9")
    try:
        wait_for_progress(run := Folder(OUT / "seed=1"), OUT / "seed=1.log", 1)
    finally:
        task.send_signal(number)
    assert task.wait(30) == 143 and ("requeue 7_0" in text("requests")) == is_requeued and has_clean_logs(run)


# ---- On a real Slurm -------------------------------------------------------------------------------------------------

# Slow until the file `go` appears, so that a test decides when a run may end.
GATED = """
import os, time, gymnasium, probes

class Gated(probes.Counter):
    def outcome(self, action):
        time.sleep(0 if os.path.exists("go") else 0.1)
        return super().outcome(action)

gymnasium.register("Gated-v0", Gated, disable_env_checker=True)
"""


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


def reach_the_time_limit(job):
    """Slurm looks at the clock every 30 s, and then warns a job that has less than its margin left."""
    restarts = show(job)["Restarts"]
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+70")
    wait_until(lambda: show(job)["Restarts"] != restarts)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")


def preempt():
    slurm("sbatch", "--wait", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")


@pytest.mark.exhaustive
def test_the_cluster_listens_on_loopback_only(cluster):
    sockets = [each for child in psutil.Process().children() for each in child.net_connections()]
    assert [each.laddr.ip[:4] for each in sockets if each.status == "LISTEN"] == ["127.", "127."]


@pytest.mark.exhaustive
def test_a_run_outlives_time_limits_and_preemption(cluster):
    Path("my code").mkdir()
    Path("my code/gated.py").write_text(GATED)
    script = Path(shutil.copy(ROOT / "a2c_gae.py", "my code/mine.py"))
    flags = (
        "--slurm --time 60 --",
        script,
        SMALL,
        "--env-id gated:Gated-v0 --vectorization async --total-timesteps 4000",
    )
    job, run = submitted(sweep(*flags)) + "_0", Folder(OUT / "seed=1")
    script.write_text("raise SystemExit('half edited')")
    stops = [
        reach_the_time_limit,
        lambda job: preempt(),
        reach_the_time_limit,
        lambda job: slurm("scontrol", "requeue", job),
    ]
    for attempt, stop in enumerate(stops, 1):
        wait_for_progress(run, OUT / "seed=1.log", attempt)
        stop(job)
        wait_until(lambda attempt=attempt: log().count("Saved at step") == attempt)
        assert "Submitted" not in sweep(*flags)
    Path("go").touch()
    wait_for_an_empty_queue()
    saved, continued = re.findall(r"Saved at step ([\d,]+)", log()), re.findall(r"from step ([\d,]+)", log())
    assert continued == ["0", *saved] and len(set(continued)) == 5 and show(job)["JobState"] == "COMPLETED"
    assert run.step() == 4000 and has_clean_logs(run) and not re.search("Traceback|failed|cancelled", log()), log()
    assert "another script finished" in sweep(*flags, code=2)
    shutil.copy(ROOT / "a2c_gae.py", script)
    assert "1 of 1" in sweep(*flags) and not queue()


@pytest.mark.exhaustive
def test_preemption_that_cancels_is_followed_by_a_requeue_but_scancel_is_not(cluster):
    job = submitted(sweep("--slurm --partition harsh -- mock.py")) + "_0"
    wait_until(starts)
    preempt()
    wait_until(lambda: len(starts()) == 2)
    slurm("scancel", job)
    wait_for_an_empty_queue()
    assert len(starts()) == 2 and show(job)["JobState"] == "CANCELLED"


@pytest.mark.exhaustive
def test_a_time_limit_that_allows_no_progress_fails_the_run(cluster):
    first = submitted(sweep("--slurm --time 1 -- mock.py"))
    wait_for_an_empty_queue()
    assert len(starts()) == 1 and show(first)["JobState"] == "FAILED"
    assert "no progress within the time limit; raise --time" in sweep("--slurm --partition closed -- mock.py")


@pytest.mark.exhaustive
def test_only_failed_cancelled_and_new_runs_are_submitted_again(cluster):
    job = submitted(sweep("--slurm --seeds 1 2 3 --jobs 2 -- mock.py", SBATCH_JOB_NAME="mine"))
    wait_until(lambda: starts("seed=1") and starts("seed=2"))
    output = sweep("--slurm --seeds 1 2 3 -- mock.py", SQUEUE_PARTITION="urgent")
    assert f"seed=1: running as job {job}_0" in output and f"seed=3: pending as job {job}_2" in output
    assert "scancel" in sweep("--seeds 3 -- mock.py", code=2) and len(queue()) == 3
    slurm("scancel", f"{job}_2", f"{job}_1")
    wait_until(lambda: queue() == [f"{job}_0"])
    output = sweep("--slurm --seeds 1 2 3 4 -- mock.py")
    assert re.findall(r"seed=\d: (\w+)", output) == ["running", "cancelled", "cancelled", "new"] and len(queue()) == 4
    Path("go").touch()
    submitted(sweep("--slurm --seeds 5 -- mock.py --fail"))
    wait_for_an_empty_queue()
    assert [len(starts(f"seed={seed}")) for seed in range(1, 6)] == [1, 2, 1, 1, 1]
    output = sweep("--slurm --seeds 1 2 3 4 5 --partition closed -- mock.py")
    assert "seed=5: failed: it exited with 1" in output and "the mock failed" in output
    assert "4 of 5" in output and len(queue()) == 1
    cancel_all()
    assert "5 of 5" in sweep("--seeds 1 2 3 4 5 -- mock.py")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("then", "code"), [("kill -KILL $PPID", -signal.SIGKILL), ("exit 1", 2)])
def test_a_submission_whose_answer_is_lost_is_not_repeated(cluster, then, code):
    flags = "--slurm --seeds 1 2 --partition closed -- mock.py"
    sweep_in_a_process(flags, code=code, PATH=programs(sbatch=f'{shutil.which("sbatch")} "$@"; {then}'))
    for path in Path(OUT).glob(".slurm/*/batch.sh"):  # our stand-in for sbatch may outlive the sweep by a moment
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    assert sweep(flags).count(": pending as job") == len(queue()) == 2


@pytest.mark.exhaustive
def test_options_reach_slurm_and_a_waiting_run_keeps_its_script(cluster):
    for flags, cause in ("--partition none", "invalid partition"), ("--time soon", "--time"), ("--sbatch mam=1", "mam"):
        output = sweep("--slurm", flags, "-- mock.py", code=2)
        assert cause in output and "run the command again" in output and not queue()
    flags = "--slurm --partition harsh --time 2:00:00 --gpus 1 --sbatch hold cpus-per-task=2 -- mock.py"
    assert "seed=1: new" in (output := sweep(flags))
    details = show(job := submitted(output) + "_0")
    assert [details[name] for name in ("Partition", "TimeLimit", "NumCPUs")] == ["harsh", "02:00:00", "2"]
    Path("mock.py").write_text(MOCK.replace("first edit", "second edit"))
    assert "that it was submitted with" in sweep(flags)
    Path("go").touch()
    slurm("scontrol", "release", job)
    wait_for_an_empty_queue()
    assert starts() == ["first edit"] and json.loads(text(OUT / "seed=1/summary.json"))[1] == "0"


@pytest.mark.exhaustive
def test_the_batch_script_in_the_manual(cluster, monkeypatch):
    script = script_in_the_manual()
    cuts = {
        "--nodes=2": "--nodes=1",
        " --gpus-per-node=4 --cpus-per-task=32": " --cpus-per-task=2",
        "--nproc-per-node 4": "--nproc-per-node 2",
        "--master-port 29500": f"--master-port {free_ports(1)[0]}",
        "--env-id ALE/Pong-v5 --num-envs 64": f"--env-id gated:Gated-v0 {SMALL} --total-timesteps 3200 "
        "--num-minibatches 1 --update-epochs 1",
    }
    for old, new in cuts.items():
        assert old in script
        script = script.replace(old, new)
    Path("train.sh").write_text(script)
    Path("gated.py").write_text(GATED)
    shutil.copy(ROOT / "ppo_multigpu.py", ".")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    job = slurm("sbatch", "--parsable", "train.sh")
    run, output = Folder(f"runs/pong-{job}"), f"slurm-{job}.out"
    for attempt, stop in enumerate([reach_the_time_limit, lambda job: preempt()], 1):
        wait_for_progress(run, output, attempt)
        stop(job)
    Path("go").touch()
    wait_for_an_empty_queue()
    saved, continued = (re.findall(rf"{x} step ([\d,]+)", text(output)) for x in ("Saved at", "from"))
    assert continued == ["0", *saved] and len(set(continued)) == 3 and "2 rank(s)" in text(output), text(output)
    assert run.step() == 3200 and has_clean_logs(run) and show(job)["JobState"] == "COMPLETED"
