"""Drawn spaces, bounds and episode ends, on every back end, against a log that the environments keep themselves."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from drawn import TASK, ends, nested, simple_spaces
from gymnasium import spaces
from harness import ROOT, Folder, Script, plumbing
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def witnessed():
    """The episodes since the last call, each with the count of its environment's resets."""
    lines = TASK["log"].read_text().splitlines()
    TASK["log"].unlink()
    return [tuple(json.loads(line)) for line in lines]


def continue_and_compare(script, flags, folder):
    """Train, evaluate, and continue with a rate of 0: all that was saved must still be there."""
    module, run = script.module, Folder(folder)
    module.train(script.args(*flags, "--total-timesteps 40 --no-anneal-lr --run-dir", folder))
    before, rows = run.checkpoint(), run.episodes()
    args = module.parse_args(["--run-dir", str(folder)])
    agent = module.make_agent(args)
    optimizer = torch.optim.Adam(agent.parameters())
    module.Checkpoint(args, agent, optimizer=optimizer)
    torch.testing.assert_close(agent.state_dict(), before["agent"], rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], before["optimizer"]["state"], rtol=0, atol=0)

    module.train(module.Args(run_dir=folder, total_timesteps=run.step() + 40))
    after = run.checkpoint()
    assert (run.episodes()[: len(rows)] == rows).all() and after["progress"]["episodes"] == len(run.episodes())
    assert after["agent"]["reward_scaler.statistics.moments"][0] == after["global_step"] >= before["global_step"] + 40
    assert all(x.isfinite().all() for x in after["agent"].values())
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("ppo", "sync"), ("ppo", "async"), ("ppo", "auto"), ("ppg", "auto"), ("a2c_gae", "sync")]
)
@settings(max_examples=int(os.environ.get("EXAMPLES", 8)), suppress_health_check=list(HealthCheck))
@given(
    obs=nested(simple_spaces | st.just(spaces.Discrete(5000))),
    action=nested(simple_spaces),
    ends=ends,
    reward=st.sampled_from([1e-9, 1, 1e6]),
    lstm=st.sampled_from([0, 3]),
)
@pytest.mark.sampled
def test_actions_are_legal_returns_are_true_and_nothing_is_lost(name, kind, obs, action, ends, reward, lstm):
    script, folder = Script(ROOT / f"{name}.py"), Path(tempfile.mkdtemp(dir="."))
    TASK.update(obs=obs, action=action, ends=ends, reward=reward, log=folder / "log")
    flags = (
        f"--env-id Witness-v0 --vectorization {kind} --num-envs 2 --lstm-size {lstm} --hidden-size 4 --init-log-std 1"
    )
    run = continue_and_compare(script, [flags], folder / "run")
    assert Counter(x[:2] for x in witnessed()) == Counter(map(tuple, run.episodes()[:, 1:3].tolist()))
    result = script.module.train(script.module.Args(run_dir=run.path, eval_only=True, eval_episodes=2))
    firsts = [x[:2] for x in witnessed() if x[2] == 2]  # the first reset only seeds
    assert sorted(firsts) == sorted(zip(result["returns"], result["lengths"], strict=True))


@plumbing
@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["CartPole-v1 --vectorization envpool", "Pendulum-v1 --vectorization envpool", "ALE/SpaceInvaders-v5"]
)
@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 1000), limit=st.integers(2, 18))
@pytest.mark.sampled
def test_the_same_on_back_ends_that_have_only_their_own_tasks(script, env, seed, limit):
    """These keep no log, so one is kept at their interface."""

    def spy(*arguments):
        vector = real(*arguments)
        step, totals, resetting = vector.step, np.zeros((vector.num_envs, 2)), np.zeros(vector.num_envs, bool)

        def logged_step(actions):
            assert all(map(vector.single_action_space.contains, actions))
            _, rewards, terminated, truncated, _ = result = step(actions)
            totals[:] = np.where(resetting[:, None], 0, totals + np.c_[rewards, np.ones(len(rewards))])
            resetting[:] = terminated | truncated
            true.extend(totals[resetting].tolist())
            return result

        vector.step = logged_step
        return vector

    real, true = script.module.open_vector, []
    flags = f"--env-id {env} --seed {seed} --num-envs 2 --hidden-size 4 --norm-reward", {"max_episode_steps": limit}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.module, "open_vector", spy)
        run = continue_and_compare(script, flags, Path(tempfile.mkdtemp(dir="."), "run"))
    assert run.episodes()[:, 1:3].tolist() == true and true
