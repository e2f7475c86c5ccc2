"""The real simulator. `make test-mjlab` runs this in an environment of its own."""

import signal

import numpy as np
import pytest
import torch
from harness import ROOT, Folder, Script, wait_until

pytest.importorskip("mjlab")
PPO = Script(ROOT / "ppo.py")
FLAGS = "--preset robot --critic-obs critic --log-info log --run-dir run --no-cuda"


def test_go1_trains_stops_and_continues_with_its_reward_terms_charted():
    task = "--env-id examples.mjlab_tasks:Mjlab-Velocity-Flat-Unitree-Go1 --num-envs 32 --total-timesteps 1e9"
    job, run = PPO.start(task, FLAGS, "--checkpoint-interval 0 --log-interval 0"), Folder("run")
    wait_until(lambda: run.step() >= 5 * 32 * 24 or not job.process.is_alive(), 900)  # the first start compiles kernels
    job.signal(signal.SIGTERM)
    assert job.wait() == 143, job.output
    stopped = run.checkpoint()
    total = stopped["global_step"] + 5 * 32 * 24
    job = PPO.start(f"--run-dir run --total-timesteps {total} --eval-max-steps 20")
    assert job.wait(900) == 0, job.output

    assert run.checkpoint()["progress"]["simulator"][0]["steps"] == total // 32, "the curriculum started again"
    steps, rates = run.chart("charts/learning_rate").T
    assert steps.tolist() == list(range(32 * 24, total + 1, 32 * 24))
    assert rates[-5] == pytest.approx(stopped["optimizer"]["param_groups"][0]["lr"])
    terms = [tag for tag in run.events().Tags()["scalars"] if tag.startswith("info/log/Episode_Reward/")]
    assert len(terms) > 5 and run.chart("info/log/Episode_Reward/track_linear_velocity")[:, 1].max() > 0
    assert len(run.json("eval")["returns"]) == 32


def test_levels_of_terrain_are_restored_and_the_first_reset_keeps_them():
    from examples.mjlab_tasks import Mjlab

    envs = Mjlab(4, "Mjlab-Velocity-Rough-Unitree-Go1")
    envs.load_state_dict({"steps": 5000, "terrain_levels": torch.tensor([2, 1])})
    envs.reset()
    state = envs.state_dict()
    assert state["steps"] == 5000 and state["terrain_levels"].tolist() == [2, 1, 2, 1]
    terrain = envs.env.scene.terrain
    places = envs.env.scene["robot"].data.root_link_pos_w[:, :2]
    assert (places - terrain.terrain_origins[[2, 1, 2, 1], terrain.terrain_types, :2]).abs().max() < 1


def test_a_tracking_task_takes_its_motion_file():
    poses = {"body_quat_w": np.tile([1.0, 0, 0, 0], (50, 30, 1)), "body_pos_w": np.tile([0, 0, 0.8], (50, 30, 1))}
    speeds = {name: np.zeros((50, 30, 3)) for name in ("body_lin_vel_w", "body_ang_vel_w")}
    np.savez("still.npz", joint_pos=np.zeros((50, 29)), joint_vel=np.zeros((50, 29)), **poses, **speeds)
    task = "--env-id examples.mjlab_tasks:Mjlab-Tracking-Flat-Unitree-G1 --num-envs 4 --total-timesteps 1"
    assert "motion_fil" in PPO.run(task, FLAGS, {"commands.motion.motion_fil": "still.npz"}, code=2).output
    job = PPO.start(task, FLAGS, "--eval-episodes 0", {"commands.motion.motion_file": "still.npz"})
    assert job.wait(900) == 0 and Folder("run").step() == 96, job.output
