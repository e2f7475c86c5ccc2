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

# A script in a folder of its own, which needs the package as a run with --compile does.
SCRIPT = """
import json, os, sys
import onefile_rl
print(os.path.realpath(onefile_rl.__path__[0]), file=open("found", "a"))
if "--run-dir" in sys.argv:
    os.makedirs(sys.argv[-1], exist_ok=True)
    json.dump(dict(train_return=1), open(sys.argv[-1] + "/summary.json", "w"))
"""


class Setup:
    """A clone that is not installed, or an installed wheel whose source is gone."""

    def __init__(self, folder, is_wheel):
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        (packages,) = folder.glob("venv/lib/*/site-packages")
        # A folder that a .pth file names is searched, but its own .pth files, as of an editable install, are not read.
        (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

        self.clone = folder / "my clone"
        for name in "onefile_rl", "tools":
            shutil.copytree(ROOT / name, self.clone / name, symlinks=True)
        for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
            shutil.copy(path, self.clone)
        self.package = self.clone / "onefile_rl"

        self.is_wheel = is_wheel
        if is_wheel:
            options = "--no-index --no-deps --no-build-isolation --ignore-installed --no-compile"
            run(self.python, "-m pip install", options, self.clone)
            shutil.rmtree(self.clone)
            self.package = packages / "onefile_rl"

    def tool(self, name, *flags):
        if self.is_wheel:
            return run(self.python.with_name(f"onefile-{name}"), *flags)
        return run(self.python, self.clone / f"tools/{name}.py", *flags)


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(words(command), capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def paste(text):
    Path("pasted.sh").write_text(text)
    run("bash pasted.sh")


def found():
    """The package that each run imported."""
    return [Path(line) for line in Path("found").read_text().splitlines()]


@pytest.fixture(scope="module", params=["clone", pytest.param("wheel", marks=pytest.mark.slow)])
def setup(request, tmp_path_factory):
    return Setup(tmp_path_factory.mktemp(request.param).resolve(), is_wheel=request.param == "wheel")


@pytest.fixture(autouse=True)
def script_in_its_own_folder(in_empty_folder):
    Path("code").mkdir()
    Path("code/mine.py").write_text(SCRIPT)


def test_a_sweep_and_the_commands_that_it_prints(setup):
    setup.tool("sweep", "--out runs -- code/mine.py")
    printed = setup.tool("sweep", "--out runs --dry-run -- code/mine.py")
    paste(printed)
    assert found() == [setup.package] * 2
    assert ("PYTHONPATH" in printed) != setup.is_wheel


def test_a_script_beside_the_package_needs_no_path(setup):
    assert "PYTHONPATH" not in setup.tool("sweep", "--out runs --dry-run --", setup.package.with_name("ppo.py"))


def test_a_slurm_task(setup, monkeypatch):
    Path("bin").mkdir()
    for name, body in {"sbatch": "cat >batch.sh; echo 7", "squeue": ""}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    setup.tool("sweep", "--out runs --slurm -- code/mine.py")
    run("env SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=0 bash batch.sh")
    assert found() == [setup.package]


@pytest.mark.slow
def test_a_search_and_the_command_that_it_prints(setup):
    output = setup.tool("tune", "--out runs --trials 1 --reruns 1 --space x=1,2 -- code/mine.py")
    paste(output.splitlines()[-1])
    assert found() == [setup.package] * 3


@pytest.mark.slow
def test_the_plot_starts(setup):
    assert "--aggregate" in setup.tool("plot", "--help")


@pytest.mark.slow
def test_the_package_is_there_once_and_whole(setup):
    def modules(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert modules(setup.package) == modules(ROOT / "onefile_rl")
    assert not (setup.is_wheel and setup.package.with_name("tools").exists())


def test_no_module_of_the_launchers_imports_torch():
    names = [f"onefile_rl.launch.{path.stem}" for path in ROOT.glob("onefile_rl/launch/[!_]*.py")]
    program = f"import sys, {', '.join(names)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
