"""How many threads a run takes, on a stand-in for a large machine and beside real busy processes."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from harness import CLEANUP, Folder, Setup, every_script, same_weights
from in_process import train

pytestmark = pytest.mark.scripts("ppo")
LARGE = "--hidden-size 600"


class Machine:
    """It has 64 cores, and a clock that moves only in `work`."""

    def __init__(self, monkeypatch, quota="max", usual=64):
        self.now = self.taken = 0.0
        self.threads = usual  # OMP_NUM_THREADS sets it
        real = Path.read_text
        monkeypatch.setattr(
            Path, "read_text", lambda x, **y: f"{quota} 100000" if x.name == "cpu.max" else real(x, **y)
        )
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
        monkeypatch.setattr(torch, "get_num_threads", lambda: self.threads)
        monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(self, "threads", count))
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "process_time", lambda: self.now)
        monkeypatch.setattr(psutil, "cpu_times", self.cpu_times)

    def cpu_times(self, percpu):
        ours = [SimpleNamespace(user=(self.now + self.taken) / 64, system=0)] * 64
        return ours + [SimpleNamespace(user=self.now, system=0)] * 8  # busy cores that the run may not use

    def start(self, script, *flags):
        setup = Setup(script, *flags)
        setup.run.restore(setup.agent)
        setup.run.logs = SimpleNamespace(add=lambda metrics: None)
        self.run = setup.run

    def work(self, phase, seconds, busy_cores):
        """Returns the threads at its end."""
        with self.run.phase(phase):
            for _ in range(round(seconds / 0.05)):
                self.now += 0.05
                self.taken += 0.05 * busy_cores
                self.run.check_signals()
            return self.threads


@pytest.mark.parametrize(
    ("quota", "usual", "flags", "expected"),
    [(300_000, 64, "", 3), ("max", 4, "", 4), ("max", 1, "--num-threads 2", 2), ("max", 64, "--hidden-size 64", 1)],
)
def test_threads_follow_the_container_torch_s_own_setting_and_the_network(
    script, monkeypatch, quota, usual, flags, expected
):
    machine = Machine(monkeypatch, quota, usual)
    machine.start(script, LARGE, flags)
    assert machine.threads == machine.work("update", 5, busy_cores=0) == expected


@every_script
def test_threads_give_way_at_once_and_come_back_later(script, monkeypatch):
    machine = Machine(monkeypatch)
    machine.start(script, LARGE)
    assert machine.work("update", 5, busy_cores=0.2) == 64
    assert machine.work("update", 0.6, busy_cores=40) == 24
    assert machine.work("update", 0.6, busy_cores=64) == 1
    assert machine.work("update", 1, busy_cores=0) == 1
    assert machine.work("update", 5, busy_cores=0) == 64


def test_workers_take_threads_from_the_rollout_alone(script, monkeypatch):
    machine = Machine(monkeypatch)
    machine.start(script, LARGE, "--num-envs 1024")
    for _ in range(10):  # each phase is shorter than a measurement needs
        counts = machine.work("rollout", 0.1, busy_cores=60), machine.work("update", 0.1, busy_cores=0)
    assert counts == (4, 64)


def test_given_threads_do_not_give_way_and_a_few_environments_act_on_one(script, monkeypatch):
    machine = Machine(monkeypatch)
    machine.start(script, LARGE, "--num-threads 8")
    assert (machine.work("rollout", 5, busy_cores=64), machine.work("update", 5, busy_cores=64)) == (1, 8)


def test_a_run_beside_busy_processes_charts_one_thread(script):
    for _ in os.sched_getaffinity(0):
        busy = CLEANUP.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        CLEANUP.callback(busy.kill)
    program = "import torch, ppo; ppo.train(ppo.parse_args(), lambda step, metrics: torch.get_num_threads() == 1)"
    flags = [*script.small().split(), *LARGE.split(), "--total-timesteps", "5000", "--run-dir", "run"]
    variables = os.environ | {"PYTHONPATH": str(script.path.parent), "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", program, *flags], env=variables, check=True)
    assert Folder("run").chart("threads/update")[-1, 1] == 1


def test_given_threads_repeat_a_run(script):
    first, second = (train(script, LARGE, "--num-threads 2 --total-timesteps 32") for _ in range(2))
    assert same_weights(first, second) and first.chart("threads/update")[-1, 1] == 2
