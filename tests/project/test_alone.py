"""Each script in an empty folder, on a machine that lacks the package."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
from copies import stop_at
from harness import ROOT, SUPPORT, Folder, Script, hide, plumbing, refused, wait_until, words
from launchers import SMALL, succeed, torchrun
from stored import stored

without_package = partial(hide, "onefile_rl")
TASKS = {
    "cartpole": [],
    "mujoco": ["--env-id Hopper-v5"],
    "pong": ["--env-id ALE/Pong-v5 --hidden-size 8"],
    "dict and lstm": ["--env-id probes:Random-v0 --lstm-size 4", {"obs": "nested"}],
}


def alone(script):
    return Script(shutil.copy(script.path, "alone.py"))


@pytest.fixture
def bare_python(monkeypatch):
    """It finds the libraries, but reads no .pth file, and so not this project's editable install."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([sysconfig.get_path("purelib"), str(SUPPORT)]))
    return [sys.executable, "-SB"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "dict and lstm")) for x in TASKS]
)
def test_it_trains_stops_continues_and_evaluates(script, task):
    copy, run = alone(script), Folder("run")
    flags = script.small(), *TASKS[task], "--eval-episodes 1 --eval-max-steps 5 --run-dir run"
    copy.run(*flags, prepare=stop_without_package, code=143)
    assert 0 < run.step() < 96
    copy.run("--run-dir run", prepare=without_package)
    assert run.json("eval")["global_step"] == run.step() >= 96
    copy.run("--run-dir run --eval-only --eval-episodes 2", prepare=without_package)
    assert len(run.json("eval")["returns"]) == 2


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


@plumbing
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--compile", "--compile"),
        ("--env-id Taxi-v4 --mask-actions", "--mask-actions"),
        ("--stagger", "--stagger"),
        ("--log-info cost", "--log-info"),
        ("--eval-interval 10", "--eval-interval"),
        ("""--eval-env-kwargs '{"max_episode_steps": 3}'""", "--eval-env-kwargs"),
        ("--capture-video", "--capture-video"),
        ("--vectorization async", "--vectorization async"),
        ("--env-id Acrobot-v1 --num-workers 2", "--num-workers"),
        ("--env-id simulators:Scripted-v0", "simulators:Scripted-v0"),
        ("--env-id probes:Table-v0", "Discrete"),
        ("--init-from old", "format 1"),
    ],
)
def test_what_needs_the_package_is_refused_at_once_with_both_remedies(script, flags, name):
    shutil.copytree(stored(1) / "ppo", "old")
    output = refused(alone(script), flags, prepare=without_package)
    assert name in output and "pip install" in output and "beside alone.py" in output


@pytest.mark.slow
@plumbing
def test_the_package_s_folder_beside_the_script_is_enough(script, bare_python):
    Path("code").mkdir()
    flags = words([script.small(), "--env-id Taxi-v4 --mask-actions --run-dir run"])
    command = [*bare_python, shutil.copy(script.path, "code"), *flags]
    assert subprocess.run(command).returncode == 2
    shutil.copytree(ROOT / "onefile_rl", "code/onefile_rl")
    assert subprocess.run(command).returncode == 0 and Folder("run").step() >= 96


@pytest.mark.slow
@pytest.mark.sampled
def test_importing_does_nothing_and_an_ordinary_run_imports_no_extra(script):
    alone(script)
    check = "import alone, os, sys; assert os.listdir() == ['alone.py']; alone.main();"
    check += "assert not {'onefile_rl', 'wandb', 'ale_py', 'envpool', 'imageio'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-EB", "-c", check, *script.small().split()], check=True)
    assert len(list(Path().glob("runs/CartPole-v1__alone__*/summary.json"))) == 1
