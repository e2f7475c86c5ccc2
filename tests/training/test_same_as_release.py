"""Today's scripts compute what those of release 0.3.0 did, to rounding."""

import importlib

import numpy as np
import pytest
import torch
from harness import SUPPORT, Folder, Job, words
from stored import released_module, released_script

import onefile_rl

CLOSE = dict(rtol=1e-4, atol=1e-5)
SMALL = "--num-envs 4 --num-steps 8 --total-timesteps 96 --hidden-size 8 --eval-episodes 2 --no-cuda"
WORK = {
    "ppo": "--num-minibatches 2 --update-epochs 2",
    "ppo_multigpu": "--num-minibatches 2 --update-epochs 2",
    "ppg": "--num-minibatches 2 --e-policy 2 --e-value 2 --n-iteration 2 --e-auxiliary 1",
    "a2c_gae": "",
}
FASTER = "--learning-rate 5e-3"  # at the continuous preset's rate, a small error would stay within the tolerance
FASTER += " --value-gain 1 --no-clip-apart --init-log-std -0.7"  # the presets differ in these
WITHOUT_NEWER = "--no-pop-art --bias-std 0 --bound-coef 0 --ladder-steps None --norm-obs-until 1"
RANDOM = "--env-id probes:Random-v0"
TASKS = {
    "mixed": (RANDOM, FASTER, {"action": "mixed", "max_episode_steps": 5}),
    "discrete": ("--env-id CartPole-v1", {"max_episode_steps": 15}),
    "nested-lstm": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "multi-discrete", "max_episode_steps": 5}),
    "robot": ("--env-id Pendulum-v1 --preset robot --value-gain 0", {"max_episode_steps": 10}),
    "envpool": ("--env-id Pendulum-v1 --vectorization envpool", FASTER, {"max_episode_steps": 10}),
    "pong": ("--env-id ALE/Pong-v5 --num-envs 2 --total-timesteps 24", {"max_episode_steps": 6}),
}


def assert_same_run(new, old):
    assert new.step() == old.step() and len(old.episodes()) > 0
    torch.testing.assert_close(new.checkpoint()["agent"], onefile_rl.migrate(old.checkpoint())["agent"], **CLOSE)
    np.testing.assert_allclose(new.episodes()[:, :3], old.episodes()[:, :3], **CLOSE)
    np.testing.assert_allclose(new.json("eval")["returns"], old.json("eval")["returns"], **CLOSE)


@pytest.mark.scripts("ppo", "ppg", "a2c_gae")
@pytest.mark.parametrize("task", TASKS)
def test_each_gradient_and_the_run_that_they_make(script, task, monkeypatch):
    def step(optimizer):
        parameters = optimizer.param_groups[0]["params"]
        gradients[-1].append([torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in parameters])
        # As PPG's auxiliary phase starts, the KL's gradient is rounding error, which eps=1e-8 would scale up.
        monkeypatch.setitem(optimizer.param_groups[0], "eps", 1e-5)
        real_step(optimizer)

    gradients, real_step = [], torch.optim.Adam.step
    monkeypatch.setattr(script.module, "HAS_BF16", False)  # test_precision.py compares that with float32
    monkeypatch.setattr(torch.optim.Adam, "step", step)
    for folder, module in ("new", importlib.import_module(script.name)), ("old", released_module(script.name)):
        gradients.append([])
        flags = SMALL, WORK[script.name], *TASKS[task], WITHOUT_NEWER if folder == "new" else ""
        module.train(module.parse_args(words([*flags, "--run-dir", folder])))
    assert gradients[0]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert_same_run(Folder("new"), Folder("old"))


@pytest.mark.slow
@pytest.mark.scripts("ppo_multigpu")
def test_two_ranks(script):
    launcher = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = SMALL, WORK[script.name], *TASKS["mixed"], "--lstm-size 4"
    for folder, path, own in ("new", script.path, WITHOUT_NEWER), ("old", released_script(script.name), ""):
        job = Job(SUPPORT / "torchrun.py", [launcher, path, *flags, own, "--run-dir", folder])
        assert job.wait() == 0, job.output
    assert_same_run(Folder("new"), Folder("old"))
