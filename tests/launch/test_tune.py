import json
import math
import os
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import optuna
import pandas as pd
import psutil
import pytest
from harness import ROOT, Folder, wait_until
from in_process import call
from launchers import running, started, text, toy
from stored import RUN_FLAGS, STUDY_FLAGS, unpacked

from onefile_rl.launch.space import Range, space_axis
from onefile_rl.launch.tune import main

OUT = Path("my runs?")
ANY_X = "--jobs 1 --reruns 0 --space x=0.0:1.0 -- toy.py"

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def tune(*flags, code=0):
    return "".join(call(main, "--out", OUT, *flags, code=code))


def trials(out=OUT):
    connect = {"creator": lambda: sqlite3.connect(out / "search/study.db")}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
    return optuna.load_study(study_name="tune", storage=storage).trials


def best():
    return json.loads((OUT / "best.json").read_text())


def fresh_score(output):
    return float(re.search(r"Score on fresh seeds: (\S+)", output)[1])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("1e-5:1e-2:log", Range(1e-5, 1e-2, True)),
        ("-2:-1", Range(-2, -1, False)),
        ("-2:.5", Range(-2.0, 0.5, False)),
        ("0.98, 0.99,0.98", [0.98, 0.99]),
        ("1e-5,-3,None,true,False,nan", [1e-5, -3, "None", True, False, "nan"]),
        ("64 64,256", [[64, 64], [256]]),
        ("[64, 64],[]", [[64, 64], []]),
        ("my:A-v0,ALE/Pong-v5", ["my:A-v0", "ALE/Pong-v5"]),
        ('{"a": 1, "b": "c=d"}', [{"a": 1, "b": "c=d"}]),
    ],
)
def test_the_values_of_a_flag(values, expected):
    name, axis = space_axis(f"--some_flag={values}")
    found = axis if isinstance(axis, Range) else list(map(json.loads, axis))
    assert name == "some-flag" and repr(found) == repr(expected)  # by repr, 1 is not 1.0


REFUSALS = {
    "is missing": ["x", "=1,2", "x=1,,2"],
    "two numbers": ["x=1:2:ln", "x=a:2", "x=1:inf", "x=1:2,3"],
    "LOW below HIGH": ["x=1,2 --envs my:A-v0", "x=1,2 --envs A=1:1"],
    "must be": ["x=2:1", "x=0:1:log", "x=1,2 --trials 0", "x=1,2 --reruns 1000000000"],
    "should look like": ["x={a}", "x=" + "[" * 50_000],
    "twice": ["x=1,2 x=3,4", "seed=1,2", "fixed=true", "env-id=A,B --envs A=0:1", "x=1 --envs A=0:1 A=0:2"],
    "--out": ["x=1,2 --out toy.py"],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_requests(message):
    toy("return 0")
    for flags in REFUSALS[message]:
        output = tune("--space", flags, "-- toy.py --no-fixed", code=2)
        assert message in output and len(output) < 1000 and os.listdir() == ["toy.py"]


def test_without_optuna_the_remedy_is_named(monkeypatch):
    toy("return 0")
    monkeypatch.delitem(sys.modules, "onefile_rl.launch.search", raising=False)
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "`tune` extra" in tune(ANY_X, code=2) and not OUT.exists()


@pytest.mark.slow
def test_it_finds_a_known_optimum_beside_values_that_diverge():
    toy("if x > 1e-2: sys.exit('Error: the loss is NaN')", "return -abs(math.log10(x) + 4) + seed")
    output = tune("--trials 40 --jobs 1 --no-prune --space x=1e-6:1e2:log -- toy.py")
    assert list(best()) == ["x"] and math.log10(best()["x"]) == pytest.approx(-4, abs=0.1)
    diverged = [trial.params["x"] > 1e-2 for trial in trials()]
    assert len(diverged) == 40 and sum(diverged) == output.count("exit code 1") and sum(diverged[:10]) >= 3
    assert sum(diverged[20:]) <= 3  # half would, if the sampler learned nothing from them
    # The search had seed 1, and the rerun has 2, 3 and 4.
    assert fresh_score(output) == pytest.approx(3 - abs(math.log10(best()["x"]) + 4), abs=1e-4)


def test_tasks_are_normalised_and_no_setting_is_trained_twice():
    toy("return {'my:A-v0': [-100, -20], 'ALE/B-v5': [2, 1]}[task][int(x)] + seed - 1.5")
    flags = "--trials 4 --jobs 1 --seeds 1 2 --reruns 1 --space x=0,1 --envs my:A-v0=-1e3:0 ALE/B-v5=0:2 -- toy.py"
    output = tune(flags)
    assert {trial.params["x"]: trial.value for trial in trials()} == pytest.approx({"0": 0.95, "1": 0.74})
    assert best() == {"x": 0} and len(started()) == 2 * 4 + 2
    assert sorted(text("checked").splitlines()) == [
        "--seed 1 --x 0 --env-id my:A-v0",
        "--seed 1 --x 1 --env-id ALE/B-v5",
    ]
    assert fresh_score(output) == pytest.approx((0.9015 + 1.75) / 2, abs=1e-4)
    assert "toy.py --x 0 --env-id ALE/B-v5 --seed 3\n" in output


def test_the_score_may_be_the_evaluation_and_a_failed_rerun_is_reported():
    toy("return x if seed != 3 else sys.exit('Error: unlucky')")
    output = tune("--trials 4 --score eval --space x=1:9 -- toy.py", code=1)
    assert all(trial.value == 1 - trial.params["x"] for trial in trials())
    assert repr(best()["x"]) == repr(min(trial.params["x"] for trial in trials()))
    assert "Error: unlucky" in output and "Score on fresh seeds" not in output


@pytest.mark.parametrize(
    ("window", "scores"), [("", [195.5, 390.5, 585.5, 780.5]), ("--window 100", [150.5, 350.5, 550.5, 750.5])]
)
def test_a_window_scores_the_end_of_each_quarter_and_stays_with_its_search(window, scores):
    toy("return step")
    tune("--trials 1", window, ANY_X)
    tune("--trials 2", ANY_X)
    assert [list(trial.intermediate_values.values()) for trial in trials()] == [scores, scores]
    assert "differs in --window" in tune("--window 7%", ANY_X, code=2)


@pytest.mark.slow
def test_only_hopeless_trials_are_pruned():
    """All score far higher on the first task, so a trial that were judged by its best step would never be pruned."""
    toy(
        "if trial >= 5 and task == 'B' and step == 300: time.sleep(60 if trial == 5 else 0.5)",
        "return 1000 if task == 'A' else step / 8 + [0, 1, 2, 3, 4, -50, 1.5, -50][trial]",
    )
    flags = "--window 100 --envs A=0:1 B=0:1 C=0:1", ANY_X
    assert "Trial 5   pruned at 42%" in tune("--trials 7", *flags)
    tune("--trials 8 --no-prune", *flags)
    assert [trial.number for trial in trials() if trial.state.name != "COMPLETE"] == [5] and len(started()) == 23
    assert trials()[5].intermediate_values[5] == trials()[7].intermediate_values[5] == (1000 + 150.5 / 8 - 50) / 2


def test_a_script_that_always_fails_stops_the_search_and_may_be_corrected():
    toy("if trial == 0: write('summary'); sys.exit()", "return math.nan if trial == 1 else sys.exit('broken edit')")
    output = tune(ANY_X, code=2)
    assert "first 8 trial(s) all failed" in output and "broken edit" in output and "no episode ended" in output
    assert len(started()) == 8 and not (OUT / "best.json").exists()
    toy("return x")
    tune("--trials 1", ANY_X)
    assert [trial.value for trial in trials()] == [pytest.approx(best()["x"])]


def test_every_slot_is_used_even_by_a_single_trial():
    toy("while len(open('started').readlines()) < 3: time.sleep(0.01)", "return os.getenv('CUDA_VISIBLE_DEVICES')")
    tune("--trials 1 --seeds 1 2 3 --gpus 1,10 100 --reruns 0 --space x=1,2 -- toy.py")
    assert trials()[0].value == 37


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_search_leaves_no_run_behind_and_continues(number, code):
    toy("if trial >= 2 and step == 500: wait_for('go')", "return x")
    flags = "--trials 5 --jobs 2 --reruns 0 --space x=0.0:1.0 -- toy.py"
    with running("tune", "--out", OUT, flags) as process:
        wait_until(lambda: len(started()) == 4)
        assert "or tuner is using" in tune(flags, code=2)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)
        assert process.wait(30) == code and len(children) == 2
        assert "Warning" not in process.stdout.read()
    wait_until(lambda: not any(text(f"/proc/{child.pid}/cmdline") for child in children), timeout=5)
    before = [trial.params["x"] for trial in trials()]
    Path("go").touch()
    tune(flags)
    values = [trial.value for trial in trials()]
    assert values[:4] == pytest.approx(before) and len(set(values)) == 5 and best() == {"x": pytest.approx(max(values))}
    assert sorted(int(Path(folder).parent.name[-1]) for folder in started()) == [0, 1, 2, 2, 3, 3, 4]


def test_a_search_may_not_change_nor_its_script():
    toy("if trial == 1: print('# edited', file=open(__file__, 'a'), flush=True)", "return x")
    tune("--trials 1", ANY_X)
    before = Folder(OUT).contents()
    assert "differs in --space" in tune("--space x=0.0:2.0 -- toy.py", code=2)
    assert "differs in the script's flags" in tune(ANY_X, "--y 1", code=2) and Folder(OUT).contents() == before
    assert "toy.py changed during" in tune(ANY_X, code=2) and len(started()) == 2
    output = tune(ANY_X, code=2)
    assert "differs in the script:" in output and f"--trials 1 {ANY_X}" in output


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 500_000])
def test_a_full_disk_uses_up_no_trial(limit):
    """A limit on the size of files stands in for the disk. The first is too low for study.db."""
    toy("return x if os.path.exists('room') else os._exit(1)")
    flags = "--out", OUT, "--trials 2", ANY_X
    with running("tune", *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))) as full:
        assert full.stdout.readlines()[-1].startswith("Error: ") and full.wait() == 2
    Path("room").touch()
    tune(*flags)
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 2


def test_a_study_that_fills_up_on_the_way(monkeypatch):
    def connect(path, real=sqlite3.connect):
        connection = real(path)
        connection.execute("PRAGMA max_page_count = 1")  # it may not grow
        return connection

    toy("return 0")
    flags = "--space", *(f"{name * 500}=0.0:1.0" for name in "abc"), ANY_X
    tune("--trials 1", *flags)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        assert tune("--trials 3", *flags, code=2).count("database or disk is full") == 1
    tune("--trials 3", *flags)
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 3


@pytest.mark.slow
def test_ppo_from_the_space_to_the_pasted_command():
    space = """learning-rate=1e-3:1e-2:log norm-adv=false 'mlp-layers=8 4,6 4' 'env-kwargs={"max_episode_steps": 50}'"""
    script = "--", ROOT / "ppo.py", "--total-timesteps 1000 --num-envs 2 --eval-episodes 0 --no-cuda"
    output = tune("--trials 1 --reruns 1 --window 100 --no-check --space", space, *script)
    run = Folder(OUT / "search/trial-0/seed=1")
    assert [trial.value for trial in trials()] == [pytest.approx(run.json("summary")["train_return"])]
    assert best() == {name: run.json("config")["args"][name.replace("-", "_")] for name in best()} and len(best()) == 4

    subprocess.run(output.splitlines()[-1], shell=True, check=True)
    (pasted,) = map(Folder, Path("runs").iterdir())
    assert pasted.json("summary")["train_return"] == pytest.approx(fresh_score(output), abs=1e-3)


@pytest.mark.slow
def test_a_study_of_release_3_is_whole_and_continues_with_its_own_script_and_window():
    study = Path(shutil.copytree(unpacked("runs-0.3.0") / "study", "study"))
    script = "-- study/search/trial-0/seed=1/ppo.py", RUN_FLAGS
    before, best_before = trials(study), text("study/best.json")
    reruns = [json.loads(text(path))["train_return"] for path in study.glob("rerun-*/*/summary.json")]
    output = tune(STUDY_FLAGS, "--no-check", *script)
    assert fresh_score(output) == pytest.approx(sum(reruns) / 2, rel=1e-4) and text("study/best.json") == best_before

    tune(STUDY_FLAGS, "--trials 9 --reruns 0 --no-prune --no-check", *script)
    returns = [pd.read_csv(path)["return"][-100:].mean() for path in study.glob("search/trial-8/*/episodes.csv")]
    assert trials(study)[:8] == before and trials(study)[8].value == pytest.approx(sum(returns) / 2)
