"""The step that --compile puts in place of the script's own gives the same, to the bit."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn import TASK, ends, nested, simple_spaces
from gymnasium import spaces
from harness import Script, Setup, plumbing
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ppo
from onefile_rl.envs.quick_step import QuickStep

UNIT = spaces.Box(-1, 1, (2,))


@settings(suppress_health_check=list(HealthCheck), max_examples=30)
@given(nested(simple_spaces), nested(simple_spaces), ends, st.sampled_from(["sync", "auto"]))
@example(UNIT, UNIT, (0.1, 11), "sync")
@example(spaces.Box(0, 1, (3,), np.float64), spaces.Discrete(3), (0.1, 11), "auto")
def test_it_gives_what_the_script_s_step_gives(obs, action, ends, kind):
    def steps(args):
        TASK.update(obs=obs, action=action, ends=ends, reward=1, log="log")
        torch.manual_seed(0)
        with ExitStack() as cleanup:
            vector = ppo.open_vector(args, [1, 2], cleanup)
            sent, real = [], vector.step
            vector.step = lambda action: sent.append(repr(action)) or real(action)
            envs = ppo.start_envs(vector, args, torch.device("cpu"))
            assert isinstance(envs.step, QuickStep) == args.compile
            rows = []
            for _ in range(140):
                choices = (torch.rand(2, len(envs.actions.counts)) * torch.tensor(envs.actions.counts)).long()
                amounts = 2 * torch.randn(2, envs.actions.dims)
                rows.append(
                    envs.observe() | envs.step(torch.cat([choices, amounts], -1) if envs.actions.dims else choices)
                )
            return ppo.stack(rows), sent, str(envs.playing.tolist()), str(envs.take_episodes().tolist())

    args = ppo.Args("Witness-v0", vectorization=kind)
    (expected, *records), (actual, *quick_records) = steps(args), steps(replace(args, compile=True))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert quick_records == records


@plumbing
def test_an_edited_step_is_kept(script, monkeypatch):
    source = script.path.read_text().replace("reward=reward.astype(np.float32)", "reward=-reward.astype(np.float32)")
    Path("edited_envs.py").write_text(source)
    monkeypatch.syspath_prepend(".")
    assert Setup(Script("edited_envs.py"), "--compile").collect()["reward"].max() == -1


@plumbing
@pytest.mark.parametrize("fault", ["shape", "broadcastable", "reward", "terminated"])
def test_a_misfit_is_still_named(script, fault):
    setup = Setup(script, "--env-id odd_envs:NativeMisfit-v0 --compile", {"fault": fault, "at": 3})
    with pytest.raises(script.module.EnvError, match="Misfit-v0"):
        setup.collect()
