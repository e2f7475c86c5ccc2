import json
import os
import resource
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from harness import ROOT, SCRIPTS, Folder, Script, same_weights, wait_until
from in_process import call, train
from launchers import running, started, text, toy
from stored import RUN_FLAGS, SWEEP_FLAGS, unpacked

from onefile_rl.launch.sweep import main
from onefile_rl.system import count_cores

OUT = Path("my runs")
SMALL = "--", ROOT / "ppo.py", "--num-envs 2 --num-steps 8 --num-minibatches 1 --eval-episodes 0 --no-cuda"
DEEP = '{"a":' * 50_000
THOUSAND = ",".join(map(str, range(1000)))


def sweep(*flags, code=0):
    return "".join(call(main, "--out", OUT, *flags, code=code))


def test_a_dry_run_prints_every_combination_and_writes_nothing():
    grid = """--grid env_id=ALE/Pong-v5,../x norm-obs=true,False --grid 'env-kwargs={"a": 1, "b": 2},{}'"""
    lines = sweep("--dry-run --seeds 1 --seeds 2 1", grid, "'mlp-layers=8 4'", *SMALL).splitlines()
    folders = {Path(shlex.split(line)[-1]) for line in lines}
    assert len(folders) == len(lines) == 16 and {folder.parent for folder in folders} == {OUT}
    flags = """--env-id ALE/Pong-v5 --env-kwargs '{"a": 1, "b": 2}' --mlp-layers 8 4 --no-norm-obs --seed"""
    assert sum(flags in line for line in lines) == 2 and os.listdir() == []


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--grid gamma", "{}", "should look like"),
        ("--grid gamma=1,,2", "{}", "should look like"),
        ("--grid seed=1,2", "{}", "--seed is set twice"),
        ("--grid num-envs=1,2", "{}", "--num-envs is set twice"),
        ("--grid gamma=0.8", '{"gamma": 0.9}', "--gamma is set twice"),
        ("--flags-from flags.json", '{"gamma": 0.9}', "--gamma is set twice"),
        ("", '{"cuda": true}', "--cuda is set twice"),
        ("", '{"run_dir": "x"}', "--run-dir is set twice"),
        ("", '{"": 4}', "does not map flags"),
        ("", "[1]", "does not map flags"),
        ("", "{", "cannot read flags.json"),
        ("--flags-from none.json", "{}", "cannot read none.json"),
        ("--jobs 0", "{}", "--jobs must be"),
        ("-- missing.py", "{}", "no script"),
        pytest.param("", DEEP, "nested", id="deep file"),
        pytest.param(f"--grid 'a={DEEP}'", "{}", "nested", id="deep grid"),
        pytest.param(f"--grid a={THOUSAND} b={THOUSAND}", "{}", "1,000,000 runs", id="huge grid"),
    ],
)
def test_bad_requests(flags, file, message):
    Path("flags.json").write_text(file)
    output = sweep("--flags-from flags.json", flags, *SMALL, code=2)
    assert message in output and len(output) < 1000 and not OUT.exists()


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_installed_script_is_found_by_name_unless_there_is_one_here(name):
    def found():
        return [shlex.split(sweep("--dry-run --", given))[1] for given in (name, f"{name}.py")]

    os.mkdir(name)  # such as an earlier --out
    assert found() == [str(ROOT / f"{name}.py")] * 2
    Path(f"{name}.py").touch()
    assert found() == [f"{name}.py"] * 2


@pytest.mark.parametrize(("flags", "gpus"), [("--gpus 3,5 7", {"3", "5", "7"}), ("", {None})])
def test_there_is_one_run_at_a_time_on_each_gpu_or_core(monkeypatch, flags, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hold = "os.mkdir(gpu := os.getenv('CUDA_VISIBLE_DEVICES', str(seed))); time.sleep(0.3); os.rmdir(gpu)"
    toy(f"if step == 1: {hold}", "return 0")
    sweep("--seeds 1 2 3 4 5", flags, "-- toy.py")
    summaries = [json.loads(path.read_text()) for path in OUT.glob("*/summary.json")]
    assert {summary["gpu"] for summary in summaries} == gpus
    assert {int(summary["slots"]) for summary in summaries} == {3 if flags else min(5, count_cores())}


def test_each_value_is_checked_once_and_a_refusal_starts_nothing():
    toy("return 0")
    sweep("--seeds 1 2 --grid a=1,2,3 b=4,5 -- toy.py")
    assert sorted(text("checked").splitlines()) == [f"--seed 1 --a {a} --b {b}" for a, b in ("14", "25", "34")]
    assert "no run was started" in sweep("--grid a=1,bad -- toy.py", code=2) and len(started()) == 12
    assert "2 of 2" in sweep("--no-check --grid a=1,bad -- toy.py")


def test_failures_are_listed_with_their_cause_once_and_finished_runs_are_left_alone():
    toy("return 0 if seed == 1 else sys.exit('the cause' if seed < 4 else 0)")
    for _ in range(2):
        output = sweep("--seeds 1 2 3 4 -- toy.py", code=1)
    assert "1 of 4" in output and output.count("the cause") == 1 and len(started()) == 4 + 3
    assert all(f"Failed: {OUT}/seed={seed}.log" in output for seed in (2, 3, 4))  # the last exits with 0, unfinished


def test_a_full_disk_stops_the_sweep_with_one_message():
    """A limit on the size of files stands in for the disk."""
    toy("return 0 if os.path.exists('room') else os._exit(1)")
    flags = "--out runs --seeds 1 2 --jobs 1 -- toy.py"
    with running("sweep", flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))) as full:
        assert len(full.stdout.readlines()) == len(started()) == 1 and full.wait() == 2
    Path("room").touch()
    assert "2 of 2" in sweep(flags)


@pytest.mark.parametrize(("prefix", "code"), [("nohup", 0), ("env --default-signal=HUP", 129)])
def test_sighup_stops_a_sweep_unless_it_is_under_nohup(prefix, code):
    toy("return wait_for('go') or 0")
    with running("sweep", "--out runs -- toy.py", prefix=prefix) as process:
        wait_until(started)
        process.send_signal(signal.SIGHUP)
        Path("go").touch()
        assert process.wait(30) == code


def test_the_run_of_a_killed_sweep_is_told_to_stop_and_is_waited_for():
    stubborn = "signal.signal(signal.SIGTERM, lambda *_: open('told', 'w'))"
    lock = "with __import__('filelock').FileLock(folder + '/.lock', timeout=0): open('held', 'w'); wait_for('go')"
    toy("if step > 1: return 0", stubborn, lock, "return 0")
    try:
        with running("sweep", "--out runs -- toy.py"):
            wait_until(Path("held").exists)
        wait_until(Path("told").exists, timeout=10)
        with running("sweep", "--out runs -- toy.py") as second:
            assert "still using runs/seed=1" in second.stdout.readline()
            Path("go").touch()
            assert "1 of 1" in second.stdout.read() and second.wait(30) == 0
    finally:
        Path("go").touch()


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("gamma=0.9,2", "--gamma must be"),
        ("lerning-rate=0.1", "--learning-rate"),
        ("env-id=CartPole-v1,Pendlum-v1", "Did you mean"),
        ("""'env-kwargs={},{"gg": 1}'""", "unexpected"),
    ],
)
def test_ppo_explains_a_mistake_once_before_any_run_starts(grid, cause):
    output = sweep("--seeds 1 2 3 --grid", grid, *SMALL, "--total-timesteps 16", code=2)
    assert output.count(cause) == 1 and not list(OUT.glob("[!.]*")) and os.listdir() == [OUT.name], output


@pytest.mark.slow
def test_ppo_gets_the_flags_of_two_files_saves_on_ctrl_c_and_continues():
    first = {"init-log-std": -1e-05, "activation": "relu", "norm-obs": False, "clip-reward": True}
    second = {"mlp-layers": [8, 4], "critic-obs": [], "env-kwargs": {"max_episode_steps": 5}, "hidden-size": None}
    Path("1.json").write_text(json.dumps(first))
    Path("2.json").write_text(json.dumps(second))
    flags = "--no-check --jobs 1 --flags-from 1.json --flags-from 2.json", *SMALL, "--log-interval 0"
    run = Folder(OUT / "seed=1")
    with running("sweep", "--seeds 1 2 --out", OUT, *flags, "--total-timesteps 1e9") as process:
        wait_until(lambda: len(text(run.path / "episodes.csv")) > 99)
        assert "another sweep" in sweep(*flags, "--total-timesteps 1e9", code=2)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert not psutil.wait_procs(children, timeout=5)[1] and not (OUT / "seed=2").exists()
    stored = run.json("config")["args"]
    assert {name: stored[name.replace("-", "_")] for name in first | second} == first | second

    assert "ran with --total-timesteps" in sweep(*flags, code=2)
    episodes, budget = text(run.path / "episodes.csv"), run.step() + 32
    assert "1 of 1" in sweep(*flags, f"--total-timesteps {budget}")
    assert text(run.path / "episodes.csv").startswith(episodes) and budget <= run.step() < budget + 16
    assert "another script" in sweep("--", ROOT / "ppg.py", code=2)


@pytest.mark.slow
def test_a_sweep_of_release_3_is_whole_and_continues_with_its_own_script():
    shutil.copytree(unpacked("runs-0.3.0") / "sweep", "sweep")
    script = "-- sweep/clip-coef=0.1,seed=1/ppo.py", RUN_FLAGS
    before = Folder("sweep").contents()
    assert "4 of 4" in sweep(SWEEP_FLAGS, *script) and before.items() <= Folder("sweep").contents().items()

    run = Folder("sweep/clip-coef=0.3,seed=2")
    episodes = text(run.path / "episodes.csv")
    assert "1 of 1" in sweep("--out sweep --seeds 2 --grid clip-coef=0.3", *script, "--total-timesteps 1024")
    assert text(run.path / "episodes.csv").startswith(episodes) and 1024 <= run.step() < 1024 + 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arms wide", "should look like"),
        ("--arms 'wide=clip-coef 0.3'", "should look like"),
        ("--arms a= 'a=--gamma 0.9'", "same name"),
        ("--arms 'a=--seed 4'", "--seed twice"),
        ("--arms 'a=--gamma 0.9' --grid gamma=0.5,0.6", "--gamma twice"),
        ("--arms a= 'b=--gama 0.9'", "--gama"),
    ],
)
def test_a_bad_arm_starts_no_run(flags, message):
    assert message in sweep(flags, *SMALL, code=2) and not list(Path().rglob("*seed=*"))


def test_a_sweep_takes_a_run_s_flags_and_refuses_an_edit_of_them():
    first = train(Script(ROOT / "ppo.py"), "--gamma 0.5 --seed 2")
    flags = "--seeds 2 --arms a= 'b=--norm-obs --num-steps 4' --flags-from", first.path / "config.json"
    sweep(*flags, "--", ROOT / "ppo.py")
    assert same_weights(first, Folder(OUT / "arm=a,seed=2"))
    (first.path / "config.json").write_text(
        json.dumps(first.json("config")).replace('"ent_coef": 0.01', '"ent_coef": 1')
    )
    assert "has changed" in sweep(*flags, "--", ROOT / "ppo.py", code=2)


def test_an_arm_overrides_the_shared_flags():
    sweep(
        "--arms 'a=--norm-obs --num-steps 4 --mlp-layers 3'",
        *SMALL,
        "--no-norm-obs --mlp-layers 8 8 --total-timesteps 1",
    )
    flags = Folder(OUT / "arm=a,seed=1").json("config")["args"]
    assert (flags["norm_obs"], flags["num_steps"], flags["mlp_layers"]) == (True, 4, [3])
