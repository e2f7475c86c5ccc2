import json
import math
import os
import re
import resource
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import optuna
import psutil
import pytest
from harness import ROOT, Folder, wait_until, words
from in_process import call

from onefile_rl.launch.trials import Run, Task
from onefile_rl.launch.tune import Range, main, read_task, space_axis
from onefile_rl.window import Window

OUT = Path("my runs?")
TUNE = [sys.executable, ROOT / "tools/tune.py", "--out", OUT]

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

# Writes a run folder as the scripts do. Its body defines `score(step)`, and may wait or fail there.
TOY = """
import json, math, os, sys, time
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
x, seed, task, folder = float(flags.get("--x", 0)), int(flags["--seed"]), flags.get("--env-id"), flags["--run-dir"]
trial = int(os.path.dirname(folder).split("-")[-1])
print(folder, file=open("started", "a"), flush=True)
def score(step):
    {}
os.makedirs(folder, exist_ok=True)
json.dump(dict(args=dict(total_timesteps=800)), open(folder + "/config.json", "w"))
with open(folder + "/episodes.csv", "w", buffering=1) as file:
    print("global_step,return,length,seconds", file=file)
    for step in range(1, 801):
        print(step, last := score(step), 1, 0, sep=",", file=file)
json.dump(dict(train_return=last), open(folder + "/summary.json", "w"))
json.dump(dict(returns=[-x, 2 - x]), open(folder + "/eval.json", "w"))
"""


def toy(*lines):
    Path("toy.py").write_text(TOY.format("\n    ".join(lines)))


def tune(*flags, code=0):
    stdout, stderr = call(main, "--out", OUT, *flags, code=code)
    assert code or not stderr
    return stdout + stderr


def tune_in_a_process(*flags, code=0):
    """Here the warnings and logs of libraries reach stderr too."""
    result = subprocess.run([*TUNE, *words(flags)], capture_output=True, text=True, timeout=200)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stdout + result.stderr
    assert code or not result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def start():
    processes = []

    def start(*flags):
        processes.append(subprocess.Popen([*TUNE, *words(flags)], start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def trials():
    connect = {"creator": lambda: sqlite3.connect(OUT / "search/study.db")}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
    return optuna.load_study(study_name="tune", storage=storage).trials


def best():
    return json.loads((OUT / "best.json").read_text())


def started():
    return Path("started").read_text().splitlines() if Path("started").exists() else []


def fresh_score(output):
    return float(re.search(r"Score on fresh seeds: (\S+)", output)[1])


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-5:1e-2:log", Range(1e-5, 1e-2, True)),
        ("16:256:log", Range(16, 256, True)),
        ("-2:-1", Range(-2, -1, False)),
        ("-2:.5", Range(-2.0, 0.5, False)),
        ("0.98, 0.99,0.98", [0.98, 0.99]),
        ("1e-5,-3,None", [1e-5, -3, "None"]),
        ("true,False", [True, False]),
        ("tanh,nan", ["tanh", "nan"]),
        ("64 64,256", [[64, 64], [256]]),
        ("[64, 64],[]", [[64, 64], []]),
        ("my:A-v0,ALE/Pong-v5", ["my:A-v0", "ALE/Pong-v5"]),
        ('{"a": 1, "b": "c=d"},{}', [{"a": 1, "b": "c=d"}, {}]),
        ('{"a": 1}', [{"a": 1}]),
    ],
)
def test_the_values_of_a_flag(text, expected):
    name, axis = space_axis(f"--some_flag={text}")
    values = axis if isinstance(axis, Range) else list(map(json.loads, axis))
    assert name == "some-flag" and repr(values) == repr(expected)  # by repr, 1 is not 1.0


def test_a_task_may_have_a_module_and_negative_returns():
    assert read_task("ale_py:ALE/Pong-v5=-21:21") == ("ale_py:ALE/Pong-v5", -21, 21)
    assert read_task("Pendulum-v1=-1.2e3:-200").normalize(-450) == 0.75


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--space x", "a value is missing"),
        ("--space =1,2", "the flag is missing"),
        ("--space x=1,,2", "a value is missing"),
        ("--space x=2:1", "LOW must be below HIGH"),
        ("--space x=0:1:log", "above 0"),
        ("--space x=1:2:ln", "two numbers"),
        ("--space x=a:2", "two numbers"),
        ("--space x=1:inf", "two numbers"),
        ("--space x=1:2,3", "two numbers"),
        ("--space x={a}", "should look like"),
        ("--space x=1,2 x=3,4", "--x is set twice"),
        ("--space seed=1,2", "--seed is set twice"),
        ("--space fixed=true,false", "--fixed is set twice"),
        ("--space env-id=A,B --envs A=0:1", "--env-id is set twice"),
        ("--space x=1,2 --envs my:A-v0", "ID=LOW:HIGH"),
        ("--space x=1,2 --envs A=1:1", "ID=LOW:HIGH"),
        ("--space x=1,2 --envs A=0:1 A=0:2", "a task twice"),
        ("--space x=1,2 --trials 0", "--trials must be 1"),
        ("--space x=1,2 --jobs 0", "--jobs must be 1"),
        ("--space x=1,2 --out toy.py", "cannot use --out"),
    ],
)
def test_bad_requests(flags, message):
    toy("return 0")
    assert message in tune(flags, "-- toy.py --no-fixed", code=2) and os.listdir() == ["toy.py"]


def test_without_optuna_the_remedy_is_named():
    toy("return 0")
    Path("bare").mkdir()
    Path("bare/filelock").symlink_to(Path(sys.modules["filelock"].__file__).parent)
    command = [sys.executable, "-S", *TUNE[1:], *words(["--space x=1,2 -- toy.py"])]  # -S: no site-packages
    result = subprocess.run(command, capture_output=True, text=True, env={"PYTHONPATH": "bare"})
    assert result.returncode == 2 and "pip install optuna" in result.stderr and not OUT.exists()


@pytest.mark.slow
def test_it_finds_a_known_optimum_beside_values_that_diverge():
    toy("if x > 1e-2: sys.exit('Error: the loss is NaN')", "return -abs(math.log10(x) + 4) + seed")
    output = tune("--trials 40 --jobs 1 --space x=1e-6:1e2:log -- toy.py")
    assert list(best()) == ["x"] and math.log10(best()["x"]) == pytest.approx(-4, abs=0.1)
    diverged = [trial.params["x"] > 1e-2 for trial in trials()]
    assert len(diverged) == len(re.findall("(?m)^Trial .* x=", output)) == 40
    assert sum(diverged) == output.count("exit code 1") and sum(diverged[:10]) >= 3
    assert sum(diverged[20:]) <= 3  # half would, if the sampler learned nothing from them
    # The search had seed 1, and the rerun has 2, 3 and 4.
    assert fresh_score(output) == pytest.approx(3 - abs(math.log10(best()["x"]) + 4), abs=1e-4)


def test_tasks_are_normalised_and_no_setting_is_trained_twice():
    toy("return {'my:A-v0': [-100, -20], 'ALE/B-v5': [2, 1]}[task][int(x)] + seed - 1.5")
    flags = "--trials 4 --jobs 1 --seeds 1 2 --reruns 1 --space x=0,1 --envs my:A-v0=-1000:0 ALE/B-v5=0:2 -- toy.py"
    output = tune(flags)
    assert {trial.params["x"]: trial.value for trial in trials()} == pytest.approx({"0": 0.95, "1": 0.74})
    assert best() == {"x": 0} and len(started()) == 2 * 4 + 2
    assert fresh_score(output) == pytest.approx((0.9015 + 1.75) / 2, abs=1e-4)
    assert "toy.py --x 0 --env-id ALE/B-v5 --seed 3\n" in output


def test_the_score_may_be_the_evaluation_and_a_failed_rerun_is_reported():
    toy("return x if seed != 3 else sys.exit('Error: unlucky')")
    output = tune("--trials 4 --score eval --space x=1:9 -- toy.py", code=1)
    assert all(trial.value == 1 - trial.params["x"] for trial in trials())
    assert repr(best()["x"]) == repr(min(trial.params["x"] for trial in trials()))
    assert "Error: unlucky" in output and "Score on fresh seeds" not in output


def test_a_score_on_the_way_is_that_of_the_last_100_episodes_before_the_mark():
    run = Run(Namespace(command=["toy.py"], score="train", window=Window(100)), Path(), {}, Task("A", 0, 10), 1)
    assert run.score_after(1) is None
    run.folder.mkdir()
    (run.folder / "config.json").write_text('{"args": {"total_timesteps": 1000}}')
    rows = "".join(f"{step},{step},1,0\n" for step in range(300, 750))
    (run.folder / "episodes.csv").write_text(f"global_step,return,length,seconds\n{rows}751,7")  # caught in a write
    assert math.isnan(run.score_after(1)) and run.score_after(2) == 45.05 and run.score_after(3) is None


@pytest.mark.slow
def test_only_hopeless_trials_are_pruned():
    """All score far higher on the first task, so a trial that were judged by its best step would never be pruned."""
    toy(
        "if trial >= 5 and task == 'B' and step == 300: time.sleep(60 if trial == 5 else 0.3)",
        "return 1000 if task == 'A' else step / 8 + [0, 1, 2, 3, 4, -50, 1.5, -50][trial]",
    )
    flags = "--jobs 1 --reruns 0 --space x=0.0:1.0 --envs A=0:1 B=0:1 C=0:1 -- toy.py"
    assert "Trial 5   pruned at 42%" in tune("--trials 7", flags)
    tune("--trials 8 --no-prune", flags)
    assert [trial.number for trial in trials() if trial.state.name != "COMPLETE"] == [5] and len(started()) == 23
    assert trials()[5].intermediate_values[5] == trials()[7].intermediate_values[5] == (1000 + 150.5 / 8 - 50) / 2


def test_a_script_that_always_fails_stops_the_search_early():
    toy("return [None, math.nan][trial] if trial < 2 else sys.exit('broken edit')")
    lines, error = tune("--trials 40 --jobs 1 --space x=0.0:1.0 -- toy.py", code=2).split("Error: ")
    assert "first 8 trial(s) all failed" in error and "broken edit" in error and len(started()) == 8
    assert "no episode ended" in lines and "return is nan" in lines and not (OUT / "best.json").exists()


def test_every_slot_is_used_even_by_a_single_trial():
    toy(
        "while len(open('started').readlines()) < 3: time.sleep(0.01)",
        "return int(os.environ['CUDA_VISIBLE_DEVICES'])",
    )
    tune("--trials 1 --seeds 1 2 3 --gpus 1,10 100 --reruns 0 --space x=1,2 -- toy.py")
    assert trials()[0].value == 37


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_search_leaves_no_run_behind_and_continues(start, number, code):
    toy("while trial >= 2 and step == 500 and os.path.exists('hold'): time.sleep(0.01)", "return x")
    flags = "--jobs 2 --reruns 0 --space x=0.0:1.0 -- toy.py"
    Path("hold").touch()
    process = start("--trials 5", flags)
    wait_until(lambda: len(started()) == 4)
    assert "another tuner" in tune("--trials 5", flags, code=2)
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, number)
    assert process.wait(30) == code and len(children) == 2
    wait_until(lambda: all(map(is_gone, children)), timeout=5)
    before = [trial.params["x"] for trial in trials()]
    Path("hold").unlink()
    tune_in_a_process("--trials 5", flags)
    values = [trial.value for trial in trials()]
    assert values[:4] == before and len(set(values)) == 5 and best() == {"x": max(values)}
    assert sorted(int(Path(folder).parent.name[-1]) for folder in started()) == [0, 1, 2, 2, 3, 3, 4]


@pytest.mark.slow
def test_a_search_may_grow_but_not_change():
    toy("return x")
    tune("--trials 2 --space x=0.0:1.0 -- toy.py")
    tune("--trials 3 --jobs 1 --reruns 0 --space x=0.0:1.0 -- toy.py")
    assert len({trial.value for trial in trials()}) == 3 and len(started()) == 2 + 3 + 1
    before = Folder(OUT).contents()
    assert "differs in --space" in tune("--space x=0.0:2.0 -- toy.py", code=2)
    assert "differs in the script's flags" in tune("--space x=0.0:1.0 -- toy.py --y 1", code=2)
    toy("return -x")
    output = tune("--space x=0.0:1.0 -- toy.py", code=2)
    assert "differs in the script:" in output and "--trials 2 --space x=0.0:1.0 -- toy.py" in output
    assert Folder(OUT).contents() == before


def test_an_edit_during_the_search_stops_it():
    toy("if step == 1: print('# edited', file=open(__file__, 'a'))", "return x")
    assert "toy.py changed during" in tune("--jobs 1 --space x=0.0:1.0 -- toy.py", code=2) and len(started()) == 1


@pytest.mark.slow
def test_a_copy_of_ppo_from_a_misspelt_flag_to_the_pasted_command(start):
    shutil.copy(ROOT / "ppo.py", "my ppo.py")
    script = "-- 'my ppo.py' --total-timesteps 3000 --log-interval 0 --num-envs 2 --eval-episodes 0 --no-cuda"
    output = tune("--jobs 1 --space lerning-rate=1e-4:1e-2:log", script, code=2)
    assert "--learning-rate" in output and not (OUT / "search").exists()

    space = "learning-rate=1e-3:1e-2:log norm-adv=false 'mlp-layers=8 4,6 4' init-log-std=-2e-5:-1e-5"
    flags = "--trials 1 --reruns 1 --space", space, """'env-kwargs={"max_episode_steps": 50}'""", script
    process, run = start(*flags), Folder(OUT / "search/trial-0/seed=1")
    wait_until(lambda: (run.path / "episodes.csv").exists() and (run.path / "episodes.csv").stat().st_size > 99)
    process.terminate()
    assert process.wait(30) == 143 and 0 < (step := run.step()) < 3000
    output = tune("--no-check", *flags)
    assert f"from step {step:,}" in Path(f"{run.path}.log").read_text()
    assert [trial.value for trial in trials()] == [pytest.approx(run.episodes()[-100:, 1].mean())]
    assert best() == {name: run.json("config")["args"][name.replace("-", "_")] for name in best()} and len(best()) == 5

    command = output.splitlines()[-1]
    subprocess.run(command, shell=True, check=True)
    (pasted,) = map(Folder, Path("runs").iterdir())
    assert pasted.json("summary")["train_return"] == pytest.approx(fresh_score(output), abs=1e-3)
    assert shlex.split(command)[-2:] == ["--seed", "2"]


@pytest.mark.parametrize("ending", ["sys.exit(f'Error: {error}')", "raise error"])
def test_a_full_disk_uses_up_no_trial(ending):
    toy(
        "error = OSError(28, os.strerror(28))",
        f"if trial >= 1 and os.path.exists('full'): {ending}",
        "return x if trial != 1 else sys.exit('its own fault')",
    )
    flags = "--trials 3 --jobs 1 --reruns 0 --space x=0.0:1.0 -- toy.py"
    Path("full").touch()
    output = tune(flags, code=2)
    assert output.count("No space left") == 1 and "failed" not in output
    Path("full").unlink()
    tune(flags)  # the old complaint in the log of trial 1 is not held against the disk
    assert [trial.state.name for trial in trials()] == ["COMPLETE", "PRUNED", "COMPLETE"]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 500_000])
def test_no_room_for_the_study_or_for_a_run_that_cannot_say_so(limit):
    """A limit on the size of files stands in for the disk. The first is too low for study.db."""
    toy("if os.path.exists('full'): os._exit(1)", "return x")
    flags = "--trials 2 --jobs 1 --reruns 0 --space x=0.0:1.0 -- toy.py"
    Path("full").touch()
    result = subprocess.run(
        [*TUNE, *words([flags])],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1, result.stderr
    Path("full").unlink()
    tune(flags)
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 2


def test_a_study_that_fills_up_on_the_way(monkeypatch):
    def connect(path):
        connection = real(path)
        connection.execute("PRAGMA max_page_count = 1")  # it may not grow
        return connection

    toy("return 0")
    flags = "--jobs 1 --reruns 0 --space", *(f"{name * 500}=0.0:1.0" for name in "abc"), "-- toy.py"
    tune("--trials 1", *flags)
    real = sqlite3.connect
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        assert tune("--trials 3", *flags, code=2).count("database or disk is full") == 1
    tune("--trials 3", *flags)
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 3


def test_a_window_that_is_a_share_of_the_steps_scores_the_end_alone():
    toy("return (10 if step > 760 else 0) if x else 6")
    flags = "--space x=0,1 --trials 6 --reruns 0 --jobs 1 --no-prune --no-check"
    output = tune(flags, "--window 80 -- toy.py")
    assert json.loads((OUT / "best.json").read_text()) == {"x": 0} and "Note:" not in output
    assert "--window" in tune(flags, "--window 5% -- toy.py", code=2)

    shutil.rmtree(OUT)
    assert "best, with 10." in tune(flags, "--window 5% -- toy.py")
    shutil.rmtree(OUT)
    assert tune(flags, "-- toy.py").count("12% of a run") == 1
