"""The examples for Isaac Lab, on a stand-in, and for ManiSkill, if it is installed; and a simulator's saved state."""

import sys

import numpy as np
import pytest
from harness import SUPPORT, Setup, ppo_only, trained
from launchers import SMALL, succeed, torchrun

pytestmark = ppo_only
ISAAC = "--env-id examples.isaac_lab_tasks:IsaacLab --preset robot --hidden-size 8"


def with_isaac():
    sys.path.append(str(SUPPORT / "isaac_stand_in"))


def test_isaac_lab_trains_evaluates_and_keeps_its_count_of_steps(script):
    run = script.train(script.small(), ISAAC, {"task": "Isaac-Task-v0"}, "--eval-episodes 1", prepare=with_isaac)
    assert run.json("eval")["lengths"] == [5] * 4 and "no info" not in run.output
    script.train("--total-timesteps 192", folder=run.path, prepare=with_isaac)
    assert run.chart("charts/step_reward")[:, 1].tolist() == [4.5 + 8 * iteration for iteration in range(6)]


@pytest.mark.parametrize(("task", "grows"), [("Isaac-Task-v0", True), ("Isaac-Finite-v0", False)])
def test_isaac_lab_bootstraps_at_a_time_limit_unless_the_horizon_is_finite(script, task, grows):
    flags = "--clip-reward --no-norm-reward --gamma 0.9 --adaptive-kl 0 --learning-rate 2e-2 --no-clip-vloss"
    run = script.train(script.small(), ISAAC, {"task": task}, flags, "--total-timesteps 5000", prepare=with_isaac)
    finite = np.mean([(1 - 0.9**left) / 0.1 for left in range(1, 6)])
    assert run.chart("rollout/value_mean")[-10:, 1].mean() == pytest.approx(10 if grows else finite, rel=0.1)


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back_even_if_their_number_changes():
    for ranks, steps in (2, 64), (2, 128), (1, 192):
        run = succeed(torchrun(ranks, SMALL, "--env-id simulators:Staged", f"--total-timesteps {steps}"))
        states = run.checkpoint()["progress"]["simulator"]
        assert [each["stage"].item() for each in states] == [steps / 4 * (rank + 1) for rank in range(ranks)]


def test_a_saved_state_is_not_dropped_in_silence(script, monkeypatch):
    folder = trained(script, "--env-id simulators:Staged")
    monkeypatch.delattr(sys.modules["simulators"].Staged, "load_state_dict")
    with pytest.raises(script.module.UsageError, match="load_state_dict"):
        script.module.train(script.module.Args(run_dir=folder, total_timesteps=200))


def test_maniskill(script):
    pytest.importorskip("mani_skill")
    kwargs = {"task": "Empty-v1", "render_backend": "none", "max_episode_steps": 3}  # the others need Vulkan
    flags = "--env-id examples.maniskill_tasks:make --num-envs 1", kwargs
    rollout = Setup(script, *flags).collect()
    assert rollout["truncated"][:, 0].tolist() == [False, False, True] * 2 + [False] * 2
    finals = rollout["final_obs"]["obs"][rollout["truncated"]]
    assert not (finals == rollout["obs"]["obs"]).all(-1).any(), "the final observations are its own"
    run = script.train(script.small(), *flags, "--eval-episodes 2")
    assert run.json("eval")["lengths"] == [3, 3]
