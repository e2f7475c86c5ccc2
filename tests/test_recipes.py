"""Applies each patch in docs/modifying.md to a copy of ppo.py, and checks that it does what the page says."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, Script

PATCHES = dict(re.findall(r"(?s)### (.*?)\n.*?```diff\n(.*?)```", (ROOT / "docs/modifying.md").read_text()))
QUICK = "--num-envs 16 --num-steps 32 --num-minibatches 2 --update-epochs 4 --eval-episodes 0 --log-interval 0"


def patched(title):
    source = (ROOT / "ppo.py").read_text()
    for hunk in re.split(r"(?m)^@@.*\n", PATCHES[title])[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != skip) for skip in "+-")
        assert source.count(old) == 1, f"this no longer fits ppo.py:\n{old}"
        source = source.replace(old, new)
    Path("my_ppo.py").write_text(source)
    return Script("my_ppo.py")


def test_there_are_five_and_they_are_short():
    assert [patch.count("\n+") <= 20 and patch.count("@@") <= 3 for patch in PATCHES.values()] == [True] * 5


def test_kl_penalty():
    run = patched("An adaptive KL penalty in place of the clip").train(QUICK, "--total-timesteps 2e4")
    coefficients = run.chart("charts/kl_coef")[:, 1]
    assert len(set(coefficients)) > 2 and run.checkpoint()["agent"]["kl_coef"] == coefficients[-1]
    assert run.json("summary")["train_return"] > 60  # random play gets 22


def test_critic_optimiser():
    script = patched("A critic with its own optimiser")
    run = script.train(QUICK, "--env-id probes:Constant-v0 --total-timesteps 512 --target-kl 0")
    checkpoint = script.train("--total-timesteps 1024", folder=run.path).checkpoint()
    assert [checkpoint[name]["state"][0]["step"] for name in ("optimizer", "critic_optimizer")] == [4, 16]


def test_action_masks():
    run = patched("Invalid-action masks").train(QUICK, "--env-id Taxi-v4 --total-timesteps 7000 --eval-episodes 2")
    _, returns, lengths, _ = run.episodes().T
    assert len(returns) > 30 and (returns >= -lengths).all(), "an illegal pick-up or drop-off costs 10"
    assert min(run.json("eval")["returns"]) >= -200


@pytest.mark.slow
def test_curriculum():
    script = patched("A curriculum")
    run = script.train("--env-id Pendulum-v1 --total-timesteps 7e4 --eval-episodes 0")
    gravity = script.train("--total-timesteps 75000", folder=run.path).chart("charts/gravity")[:, 1]
    assert gravity[0] == 2 < gravity[-1] and (np.diff(gravity) >= 0).all()


def test_entropy_schedule():
    flags = "--env-id probes:Bandit-v0 --ent-coef 1 --no-norm-adv --no-norm-reward --no-anneal-lr --learning-rate 1e-2"
    shares = patched("An entropy schedule").train(QUICK, flags, "--total-timesteps 1e4").episodes()[:, 1]
    assert shares[1000:3000].mean() < 0.85 and shares[-500:].mean() > 0.95
