"""The real simulator. `make test-mjlab` runs this in an environment of its own."""

import signal

import pytest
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

    steps, rates = run.chart("charts/learning_rate").T
    assert steps.tolist() == list(range(32 * 24, total + 1, 32 * 24))
    assert rates[-5] == pytest.approx(stopped["optimizer"]["param_groups"][0]["lr"])
    terms = [tag for tag in run.events().Tags()["scalars"] if tag.startswith("info/log/Episode_Reward/")]
    assert len(terms) > 5 and run.chart("info/log/Episode_Reward/track_linear_velocity")[:, 1].max() > 0
    assert len(run.json("eval")["returns"]) == 32
