"""Launches a script as a user would, and reads its run folder."""

import functools
import importlib
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from onefile_rl.check import runs
from onefile_rl.check.runs import same_weights, words  # noqa: F401  (tests take them from here)

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests/support"
SCRIPTS = ["ppo", "ppo_multigpu", "ppg", "a2c_gae"]

# Most definitions are the same text in all four, so their tests run on one.
ppo_only, every_script = pytest.mark.scripts("ppo"), pytest.mark.scripts(*SCRIPTS)

runs.FORK.set_forkserver_preload([*runs.PRELOADED, "harness", "probes", "pytest"])

CLEANUP = ExitStack()  # closed after each test


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def in_own_group(prepare):
    os.setsid()
    if prepare:
        prepare()


class Job(runs.Launch):
    """A script running in a process group of its own."""

    started = []

    def __init__(self, path, flags, prepare=None):
        super().__init__(path, flags, functools.partial(in_own_group, prepare))
        self.pid = self.process.pid
        self.started.append(self)

    def wait(self, timeout=240):
        self.process.join(timeout)
        assert not self.process.is_alive(), f"still running after {timeout} s:\n{self.output}"
        return self.process.exitcode

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    @classmethod
    def kill_all(cls):
        while cls.started:
            cls.started.pop().signal(signal.SIGKILL)


class Folder(runs.Folder):
    def step(self):
        return self.checkpoint()["global_step"] if (self.path / "checkpoint.pt").exists() else -1

    def other_evaluation(self):
        (path,) = self.path.glob("eval-*.json")
        return self.json(path.stem)

    def contents(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


class Script(runs.Copy):
    @property
    def name(self):
        return self.path.stem

    @property
    def module(self):
        return importlib.import_module(self.name)

    def small(self):
        """A small batch, and little work on it."""
        work = self.optional(num_minibatches=2, update_epochs=2, e_policy=1, e_value=1, n_iteration=2, e_auxiliary=1)
        return f"--num-envs 4 --num-steps 8 --total-timesteps 96 --eval-episodes 0 --log-interval 0 --no-cuda {work}"

    def start(self, *flags, prepare=None):
        return Job(self.path, flags, prepare)

    def run(self, *flags, code=0, prepare=None):
        job = self.start(*flags, prepare=prepare)
        assert job.wait() == code, f"{self.path.name} exited with {job.process.exitcode}:\n{job.output}"
        return job

    def train(self, *flags, folder=None, prepare=None):
        """Train to the end in a new process."""
        folder = Folder(folder or tempfile.mkdtemp(prefix="run-", dir="."))
        folder.output = self.run(self.given, *flags, "--run-dir", folder.path, prepare=prepare).output
        return folder

    def args(self, *flags):
        """As typed: the preset is not filled in."""
        return self.module.parse_args(words([self.small(), *flags]))


def refused(script, *flags, prepare=None):
    before = Folder(".").contents(), os.listdir()
    output = script.run(*flags, code=2, prepare=prepare).output
    assert "Traceback" not in output and (Folder(".").contents(), os.listdir()) == before
    return output


def has_clean_logs(folder):
    """For probes:Counter-v0, whose episodes are one step long and all different."""
    episodes, steps = folder.episodes(), folder.chart("charts/learning_rate")[:, 0]
    assert len(episodes) == len(set(episodes[:, 1])) == folder.step(), "an episode is missing or repeated"
    assert (np.diff(episodes[:, [0, 3]], axis=0) >= 0).all(), "episodes.csv goes back"
    assert (np.diff(steps) > 0).all() and steps[-1] == folder.step(), "TensorBoard goes back"
    return True


def open_vector(module, args, seeds):
    """A script's Gymnasium vector environment, which is closed after the test."""
    return CLEANUP.enter_context(closing(module.make_vector(args, seeds)))


class Setup:
    """A script's run, agent and environments, with no folder, for tests that call its functions."""

    def __init__(self, script, *flags):
        self.module = script.module
        self.run = getattr(self.module, "RankRun", self.module.Run)(script.args(*flags), None, CLEANUP)
        self.args = self.run.args
        self.agent = self.module.Agent(*self.run.spaces, self.args).to(self.run.device)
        self.run.agent = self.agent
        if self.run.family == "turns":
            self.run.make_hooks()  # which seat the other players
        with torch.inference_mode():
            self.envs = self.module.Envs(self.run.vector, self.agent.actions, self.args)
        if hasattr(self.module, "Stragglers"):
            self.run.stragglers = self.module.Stragglers(self.args)
        self.state = None

    def collect(self):
        state = self.state or self.agent.initial_state(self.envs.num_envs)
        rollout, self.state = self.module.collect(self.agent, self.envs, state, self.run)
        return rollout

    def rewards(self, rollout):
        return self.module.learning_rewards(self.agent, rollout, self.args)

    def batch(self, rollout=None):
        rollout = rollout or self.collect()
        return self.module.make_batch(rollout, self.rewards(rollout), self.args)

    def update(self, optimizer, rollout=None):
        """Train on this rollout, or on a new one. Returns the batch and the losses."""
        rollout = rollout or self.collect()
        if hasattr(self.args, "recompute_adv"):
            return self.module.update(self.agent, optimizer, rollout, self.rewards(rollout), self.args, self.run)
        batch = self.batch(rollout)
        return batch, self.module.update(self.agent, optimizer, batch, self.args, self.run)

    def perturb(self, scale=0.1):
        """Move the weights, so that ratios differ from 1 and no gradient is zero by symmetry."""
        with torch.no_grad():
            for parameter in self.agent.parameters():
                parameter.add_(scale * torch.randn_like(parameter))

    def outputs(self, batch):
        policy, features, _ = self.agent(batch)
        return policy, self.agent.values(features, batch["obs"])["value"]


def no_process_is_left(job):
    def alive():
        for process in psutil.process_iter(["status"]):
            try:
                yield os.getpgid(process.pid) == job.pid and process.info["status"] != psutil.STATUS_ZOMBIE
            except ProcessLookupError:
                continue

    wait_until(lambda: not any(alive()), timeout=10)
    return True


def trained(script, *flags):
    folder = Path(tempfile.mkdtemp(dir="."), "run")
    script.module.train(script.args("--learning-rate 0.02 --hidden-size 8", *flags, "--run-dir", folder))
    return folder


def frames(path):
    import imageio.v2 as imageio  # mjlab's tests run without it

    with imageio.get_reader(path) as reader:
        return np.array([frame for frame in reader])


def hide(package):
    sys.modules[package] = None
