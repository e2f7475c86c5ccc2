import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import ROOT, SCRIPTS, Folder, wait_until, words
from in_process import call
from stored import released_script, stored

from onefile_rl.launch import jobs
from onefile_rl.launch.sweep import main

SWEEP = [sys.executable, ROOT / "tools/sweep.py", "--out", "my runs"]
SMALL = ["--", ROOT / "a2c_gae.py", "--num-envs 2 --num-steps 8 --eval-episodes 0 --no-cuda"]


def sweep(*flags, code=0):
    return "".join(call(main, "--out 'my runs'", *flags, code=code))


def test_a_dry_run_prints_every_combination_and_writes_nothing():
    grid = """--grid env_id=ALE/Pong-v5,../x norm-obs=true,False --grid 'env-kwargs={"a": 1, "b": 2},{}'"""
    commands = [shlex.split(line) for line in sweep("--dry-run --seeds 1 2", grid, *SMALL).splitlines()]
    folders = {Path(command[-1]) for command in commands}
    assert len(folders) == len(commands) == 16 and {folder.parent for folder in folders} == {Path("my runs")}
    assert sum("--no-norm-obs" in c and '{"a": 1, "b": 2}' in c and "ALE/Pong-v5" in c for c in commands) == 2
    assert os.listdir() == []


def test_a_grid_value_may_be_a_list():
    assert "--mlp-layers 8 4 --seed" in sweep("--dry-run --grid 'mlp-layers=8 4,16'", *SMALL)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid gamma", *SMALL], "should look like"),
        (["--grid gamma=1,,2", *SMALL], "should look like"),
        (["--grid seed=1,2", *SMALL], "--seeds"),
        (["--grid num-envs=1,2", *SMALL], "set twice"),
        ([*SMALL, "--run_dir=x"], "--out"),
        (["--jobs 0", *SMALL], "--jobs"),
        (["-- missing.py"], "no script"),
    ],
)
def test_bad_requests(flags, message):
    assert message in sweep(*flags, code=2) and os.listdir() == []


@pytest.mark.slow
def test_flags_from_a_file_reach_every_run():
    flags = {"init-log-std": -1e-05, "lstm-size": 4, "activation": "relu", "norm-obs": False, "clip-reward": True}
    flags |= {"mlp-layers": [8, 4], "critic-obs": [], "env-kwargs": {"max_episode_steps": 5}, "hidden-size": None}
    Path("best.json").write_text(json.dumps(flags))
    sweep("--seeds 1 2 --flags-from best.json", *SMALL, "--total-timesteps 16")
    for seed in 1, 2:
        stored = Folder(f"my runs/seed={seed}").json("config")["args"]
        assert {name: stored[name.replace("-", "_")] for name in flags} == flags


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"gamma": 0.9}', "--gamma is set twice"),
        ('{"num_envs": 4}', "--num-envs is set twice"),
        ('{"cuda": true}', "--cuda is set twice"),
        ('{"seed": 4}', "--seed is set twice"),
        ('{"": 4}', "does not map flags"),
        ("[1]", "does not map flags"),
        ("{", "cannot read best.json"),
        (None, "cannot read best.json"),
    ],
)
def test_a_bad_file_of_flags(content, message):
    if content:
        Path("best.json").write_text(content)
    output = sweep("--grid gamma=0.8 --flags-from best.json", *SMALL, code=2)
    assert message in output and "Traceback" not in output and not Path("my runs").exists()


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_installed_script_is_found_by_name_unless_there_is_one_here(name):
    def found():
        return [shlex.split(sweep("--dry-run --", given))[1] for given in (name, f"{name}.py")]

    os.mkdir(name)  # such as an earlier --out
    assert found() == [str(ROOT / f"{name}.py")] * 2
    Path(f"{name}.py").touch()
    assert found() == [f"{name}.py"] * 2


def test_each_listed_gpu_holds_one_run_at_a_time():
    Path("mock.py").write_text(
        "import os, sys, time\n"
        "os.mkdir(gpu := os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(0.5); os.rmdir(gpu)\n"
        "os.mkdir(folder := sys.argv[sys.argv.index('--run-dir') + 1]); open(folder + '/summary.json', 'w').write(gpu)"
    )
    sweep("--seeds 1 2 3 4 5 --gpus 3,5 7 -- mock.py")
    assert {path.read_text() for path in Path("my runs").glob("*/summary.json")} == {"3", "5", "7"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_there_is_a_run_for_each_core_that_a_container_allows(monkeypatch, files, cores):
    Path("cgroup/cpu").mkdir(parents=True)
    for name, text in files.items():
        Path("cgroup", name).write_text(text + "\n")
    monkeypatch.setattr(jobs, "CGROUP", Path("cgroup"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))
    Path("mock.py").write_text(
        "import os, sys\nos.mkdir(sys.argv[-1])\n"
        "open(sys.argv[-1] + '/summary.json', 'w').write(os.environ['LOCAL_WORLD_SIZE'])"
    )
    sweep("--seeds 1 2 3 4 5 -- mock.py")
    assert {path.read_text() for path in Path("my runs").glob("*/summary.json")} == {str(cores)}


def test_a_run_that_exits_with_0_but_is_unfinished_has_failed():
    Path("mock.py").write_text("import os, sys\nos.mkdir(sys.argv[-1])")
    assert "Failed: my runs/seed=1.log" in sweep("-- mock.py", code=1)


@pytest.mark.slow
def test_failures_are_listed_and_finished_runs_are_left_alone():
    flags = "--grid gamma=0.9,2", *SMALL, "--total-timesteps 64"
    output = sweep("--no-check", *flags, code=1)
    assert "Failed: my runs/gamma=2,seed=1.log" in output and "--gamma must be" in output and "1 of 2" in output
    run = Folder("my runs/gamma=0.9,seed=1")
    before = run.contents()
    assert "1 of 1" in sweep("--grid gamma=0.9", *flags[1:]) and run.contents() == before
    assert "another experiment" in sweep("--no-check --grid gamma=0.9", *flags[1:], "--ent-coef 0.5", code=1)
    assert "ran with --total-timesteps" in sweep("--grid gamma=0.9", *SMALL, code=2)
    assert "another script" in sweep("--grid gamma=0.9 --", ROOT / "ppo.py", code=2)


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_the_sweep_continues():
    flags = (
        "--no-check --seeds 1 2 3 --jobs 2",
        *SMALL,
        "--env-id probes:Counter-v0 --vectorization async --log-interval 0",
    )
    runs = [Folder(f"my runs/seed={seed}") for seed in (1, 2, 3)]
    with subprocess.Popen([*SWEEP, *words(flags), "--total-timesteps", "1e9"], start_new_session=True) as process:
        try:
            wait_until(lambda: sum(path.stat().st_size > 99 for path in Path().glob("*/*/episodes.csv")) == 2)
            assert "another sweep" in sweep(*flags, "--total-timesteps 1e9", code=2)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert not psutil.wait_procs(children, timeout=5)[1] and [run.step() > 0 for run in runs] == [True, True, False]
    rows = runs[0].episodes()
    assert "3 of 3" in sweep(*flags, f"--total-timesteps {len(rows) + 16}")
    assert (runs[0].episodes()[:-16] == rows).all()


def logs():
    return list(Path("my runs").glob("*.log"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "flags", "cause"),
    [
        ("today", "--grid gamma=0.9,0.99,2", "--gamma must be"),
        ("0.2.0", "--grid activation=tanh,rleu", "invalid choice"),
        pytest.param("0.1.0", "--grid lerning-rate=0.1", "--learning-rate", marks=pytest.mark.exhaustive),
        pytest.param("today", "--grid env-id=CartPole-v1,Pendlum-v1", "cannot find", marks=pytest.mark.exhaustive),
        pytest.param("0.2.0", """--grid 'env-kwargs={},{"gg": 1}'""", "unexpected", marks=pytest.mark.exhaustive),
    ],
)
def test_a_misspelling_is_explained_once_before_any_run_starts(version, flags, cause):
    scripts = {"today": ROOT / "ppo.py", "0.2.0": released_script("ppo"), "0.1.0": stored(1) / "ppo/ppo.py"}
    shutil.copy(scripts[version], "mine.py")
    output = sweep("--seeds 1 2 3", flags, "-- mine.py", code=2)
    assert output.count(cause) == 1 and not logs(), output
    assert set(os.listdir()) == {"mine.py", "my runs"}


# Runs until the file `go` appears, and holds its folder as the scripts do. It takes no notice of SIGTERM.
STUBBORN = """
import os, signal, sys, time, filelock
signal.signal(signal.SIGTERM, lambda *_: open("told", "w").close())
os.makedirs(folder := sys.argv[-1], exist_ok=True)
with filelock.FileLock(folder + "/.lock", timeout=0):
    open("started", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    open(folder + "/summary.json", "w").close()
"""


@pytest.fixture
def start():
    Path("mock.py").write_text(STUBBORN)
    go = Path("go").absolute()
    processes = []

    def start(*prefix):
        command = [*prefix, *SWEEP, "--seeds", "1", "2", "--jobs", "1", "mock.py"]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        wait_until(Path("started").exists)
        return processes[-1]

    yield start
    go.touch()
    for process in processes:
        process.communicate()


@pytest.mark.parametrize(("prefix", "code"), [(["nohup"], 0), (["env", "--default-signal=HUP"], 129)])
def test_sighup_stops_a_sweep_unless_it_is_under_nohup(start, prefix, code):
    process = start(*prefix)
    process.send_signal(signal.SIGHUP)
    Path("go").touch()
    assert process.wait(30) == code


def test_the_run_of_a_killed_sweep_is_told_to_stop_and_is_waited_for(start):
    start().kill()
    wait_until(Path("told").exists, timeout=10)
    second = start()
    assert "seed=1" in second.stdout.readline()
    Path("go").touch()
    assert "2 of 2" in second.stdout.read() and second.wait(30) == 0


def test_an_ending_that_failed_runs_share_is_shown_once():
    Path("mock.py").write_text("raise SystemExit('the cause')")
    output = sweep("--seeds 1 2 -- mock.py", code=1)
    assert output.count("the cause") == 1 and output.count("Failed: ") == 2


@pytest.mark.parametrize("place", ["run", "log"])
def test_a_full_disk_stops_the_sweep_with_one_message(place):
    Path("mock.py").write_text(
        "import os, sys\nos.makedirs(sys.argv[-1], exist_ok=True)\n"
        "with open('run', 'w') as file: file.write('x')\n"
        "open(sys.argv[-1] + '/summary.json', 'w')"
    )
    Path("my runs").mkdir()
    full = Path("run" if place == "run" else "my runs/seed=1.log")
    full.symlink_to("/dev/full")
    output = sweep("--seeds 1 2 --jobs 1 -- mock.py", code=2)
    assert len(output.splitlines()) == 1 and "No space left" in output and len(logs()) == 1
    full.unlink()
    assert "2 of 2" in sweep("--seeds 1 2 -- mock.py")
