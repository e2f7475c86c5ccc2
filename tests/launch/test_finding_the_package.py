"""The tools, and the runs that they start, in a Python that has the project's dependencies but not the project."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from harness import ROOT, words
from launchers import programs, text, toy


def run(*command):
    result = subprocess.run(words(command), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clone", "wheel"])
def test_runs_and_printed_commands_import_the_package_of_the_tool(kind, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    venv.create("venv", symlinks=True)
    python, clone = Path("venv/bin/python").absolute(), Path("my clone").resolve()
    (packages,) = Path("venv").resolve().glob("lib/*/site-packages")
    # A folder that a .pth file names is searched, but its own .pth files, as of an editable install, are not read.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    for name in "onefile_rl", "tools":
        shutil.copytree(ROOT / name, clone / name, symlinks=True)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, clone)
    package = clone / "onefile_rl"
    sweep, tune = ([python, clone / f"tools/{name}.py"] for name in ("sweep", "tune"))
    if kind == "wheel":
        run(python, "-m pip install --no-index --no-deps --no-build-isolation --ignore-installed --no-compile", clone)
        shutil.rmtree(clone)
        package = packages / "onefile_rl"
        sweep, tune = [python.with_name("onefile-sweep")], [python.with_name("onefile-tune")]
        modules = [{path.relative_to(top) for path in top.rglob("*.py")} for top in (package, ROOT / "onefile_rl")]
        assert modules[0] == modules[1] and not (packages / "tools").exists()
        assert "--aggregate" in run(python.with_name("onefile-plot"), "--help")

    note = "print(os.path.realpath(__import__('onefile_rl').__path__[0]), file=open('found', 'a'), flush=True)"
    toy(f"if step == 1: {note}", "return 0")
    run(*sweep, "--out here -- toy.py")
    printed = run(*sweep, "--out pasted --dry-run -- toy.py")
    best = run(*tune, "--out search --trials 1 --reruns 0 --space x=1,2 -- toy.py").splitlines()[-1]
    subprocess.run(f"{printed}{best} --run-dir best", shell=True, check=True)
    monkeypatch.setenv("PATH", programs(sbatch="cat >batch.sh; echo 7"))
    run(*sweep, "--out cluster --slurm -- toy.py")
    run("env SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=0 bash batch.sh")
    assert text("found").splitlines() == [os.fspath(package)] * 5 and ("PYTHONPATH" in printed) == (kind == "clone")
    assert "PYTHONPATH" not in run(*sweep, "--out runs --dry-run --", package.with_name("ppo.py"))


@pytest.mark.parametrize(("module", "unwanted"), [("sweep", "pandas"), ("tune", "optuna"), ("search", "torch")])
def test_the_tools_import_no_torch_and_start_without_extras(module, unwanted):
    program = f"import sys, onefile_rl.launch.{module}; assert not sys.modules.keys() & {{'torch', '{unwanted}'}}"
    subprocess.run([sys.executable, "-c", program], check=True)
