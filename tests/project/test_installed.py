"""The commands that `pip install` provides."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Folder

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m ppo_multigpu"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_the_main_job_and_the_tools_once_installed(source):
    def run(*words):
        return subprocess.check_output(words, env=os.environ | {"PYTHONPATH": os.path.abspath("site")}, text=True)

    shutil.copytree(ROOT / "onefile_rl", "source/onefile_rl")
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, "source")
    if source == "git":
        for command in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all":
            run("git", "-C", "source", *command.split())
    url = f"git+{Path('source').resolve().as_uri()}" if source == "git" else "./source"
    run(sys.executable, *"-m pip install --no-index --no-deps --no-build-isolation --target site".split(), url)
    names = {path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"} - {"bin", "__pycache__"}
    assert names == {"onefile_rl", *(path.name for path in ROOT.glob("*.py"))}

    Path("mine.py").write_text(
        "import gymnasium\ngymnasium.register('My-v0', gymnasium.spec('CartPole-v1').entry_point)"
    )
    run("site/bin/ppo", *"--env-id mine:My-v0 --total-timesteps 2e4 --eval-max-steps 500 --run-dir run".split())
    assert Folder("run").json("summary")["eval_return"] > 60  # random play gets 22
    if source == "git":
        for command in ["site/bin/ppg"], ["site/bin/a2c-gae"], [sys.executable, *TORCHRUN.split()]:
            assert "Evaluation: return" in run(*command, "--total-timesteps", "1")

    script = "-- ppo --total-timesteps 1 --eval-episodes 1 --eval-interval 1".split()
    run("site/bin/onefile-tune", *"--out tune --trials 1 --reruns 0 --space gamma=0.9,0.99".split(), *script)
    run("site/bin/onefile-sweep", *"--out sweep --flags-from tune/best.json".split(), *script)
    assert Folder("sweep/seed=1").json("config")["command"][1] == os.path.abspath("site/ppo.py")
    assert "| CartPole-v1 | ppo | 1 |" in run("site/bin/onefile-plot", "sweep")
    assert "1 passed" in run("site/bin/onefile-check", shutil.copy("site/ppo.py", "my_ppo.py"), "--only", "counted")
    assert "Wrote policy.onnx" in run("site/bin/onefile-export", "sweep/seed=1", "--out", "policy.onnx")
