"""Each script in an empty folder, on a machine that lacks the package."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
from copies import PLAIN, stop_at
from harness import ROOT, SUPPORT, Folder, Script, hide, refused, wait_until, words
from launchers import SMALL, succeed, torchrun
from stored import released_script, stored

without_package = partial(hide, "onefile_rl")
TASKS = {
    "lstm": ["--env-id probes:Random-v0 --lstm-size 4", {"obs": "nested"}],
    "cartpole": [],
    "mujoco": ["--env-id Hopper-v5"],
    "pong": ["--env-id ALE/Pong-v5 --hidden-size 8"],
    "taxi with masks": ["--env-id Taxi-v4"],
}
NEED_THE_PACKAGE = ["--compile", "--stagger", "--log-info cost", "--eval-interval 10", "--capture-video"]
NEED_THE_PACKAGE += ["--vectorization async", "--num-workers 2", "--init-from old", """--eval-env-kwargs '{"a": 1}'"""]


def alone(script):
    return Script(shutil.copy(script.path, "alone.py"))


@pytest.fixture
def bare_python(monkeypatch):
    """It finds the libraries, but reads no .pth file, and so not this project's editable install."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([sysconfig.get_path("purelib"), str(SUPPORT)]))
    return [sys.executable, "-SB"]


@pytest.mark.parametrize("task", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "lstm")) for x in TASKS])
def test_it_trains_stops_continues_and_evaluates(script, task):
    copy, run = alone(script), Folder("run")
    flags = script.small(), *TASKS[task], "--eval-episodes 1 --eval-max-steps 5 --run-dir run"
    copy.run(*flags, prepare=stop_without_package, code=143)
    assert 0 < run.step() < 96
    copy.run("--run-dir run", prepare=without_package)
    assert run.json("eval")["global_step"] == run.step() >= 96
    copy.run("--run-dir run --eval-only --eval-episodes 2", prepare=without_package)
    assert len(run.other_evaluation()["returns"]) == 2
    assert run.json("config")["args"]["mask_actions"] == (task == "taxi with masks")


def stop_without_package():
    without_package()
    stop_at(20)


@pytest.mark.slow
def test_two_ranks_train_stop_continue_and_evaluate(bare_python):
    def launch(*flags):
        return torchrun(2, *flags, script=f"--no-python env PYTHONPATH={os.environ['PYTHONPATH']} {command}")

    command = " ".join([*bare_python, shutil.copy(ROOT / "ppo_multigpu.py", "alone.py")])
    job = launch(SMALL, "--total-timesteps 1e9 --checkpoint-interval 0")
    wait_until(lambda: Folder("run").step() > 0)
    job.process.terminate()
    job.wait()
    budget = Folder("run").step() + 50
    run = succeed(launch(f"--run-dir run --total-timesteps {budget} --eval-episodes 1"))
    assert "To continue" in job.output and run.json("eval")["global_step"] >= budget


@pytest.mark.parametrize("flags", NEED_THE_PACKAGE)
def test_what_needs_the_package_is_refused_at_once(flags):
    shutil.copytree(stored(1) / "ppo", "old")
    assert "pip install" in refused(alone(PLAIN), "--env-id Acrobot-v1", flags, prepare=without_package)


@pytest.mark.slow
def test_an_ordinary_run_imports_no_extra_and_the_package_s_folder_beside_the_script_is_enough(bare_python):
    check = "import alone, os, sys; assert os.listdir() == ['alone.py']; alone.main();"
    check += "assert not {'onefile_rl', 'wandb', 'envpool', 'imageio'} & sys.modules.keys()"
    subprocess.run([*bare_python, "-c", check, *alone(PLAIN).small().split()], check=True)
    shutil.copytree(ROOT / "onefile_rl", "onefile_rl")
    subprocess.run([*bare_python, "alone.py", *words([SMALL, "--eval-interval 32 --eval-episodes 1"])], check=True)
    assert Path("run/evals.csv").exists()


@pytest.mark.slow
def test_a_fenced_copy_runs_alone_and_gets_one_message_when_it_needs_the_package():
    command = [sys.executable, shutil.copy(released_script("ppo"), "mine.py"), *words([SMALL])]
    subprocess.run(command, check=True)
    result = subprocess.run([*command, "--eval-only", "--capture-video"], capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2 and "Upgrading a copy" in message and Folder("run").step() >= 96
