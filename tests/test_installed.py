"""The commands that `pip install` provides, on an environment in the working directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Folder

COMMANDS = ["ppo", "ppg", "a2c-gae", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m ppo_multigpu"]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_command(command):
    Path("my_env.py").write_text(
        "import gymnasium\ngymnasium.register('Tiny-v0', gymnasium.spec('Taxi-v4').entry_point)"
    )
    program, *flags = f"{command} --env-id my_env:Tiny-v0 --total-timesteps 1 --eval-episodes 0 --run-dir run".split()
    subprocess.run([Path(sys.executable).with_name(program), *flags], env=os.environ | {"PYTHONPATH": ""}, check=True)
    assert Folder("run").step() > 0
