"""--eval-interval and best/, evaluation on other settings, the callback, and video."""

import os
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from curves import TRAP, evals, has_the_best
from harness import Folder, frames, has_clean_logs, open_vector, ppo_only, refused, same_weights, trained

from onefile_rl.training.video import ATARI_IN_COLOUR

pytestmark = ppo_only
EVERY = "--eval-interval 60 --eval-episodes 4 --eval-seed 5"
WORSE = """--eval-env-kwargs '{"pay": -1}'"""
LEVELS = "--env-id diaries:Levels-v0"


def again(script, run, **flags):
    return script.module.train(script.module.Args(run_dir=run.path, **flags))


@pytest.mark.parametrize(
    "env",
    [
        "odd_envs:Global-v0 --lstm-size 4",
        "CartPole-v1 --vectorization async",
        "examples.point_mass:PointMass-v0 --preset continuous",
    ],
)
def test_a_row_for_each_interval_and_the_same_weights(script, env):
    flags = "--total-timesteps 300 --eval-max-steps 30 --env-id", env
    plain, run = Folder(trained(script, *flags)), Folder(trained(script, *flags, EVERY))
    assert same_weights(plain, run) and (plain.episodes()[:, :3] == run.episodes()[:, :3]).all()
    assert (evals(run)[:, 0] // 60).tolist() == [1, 2, 3, 4, 5] and has_the_best(run)
    final = run.json("eval")
    assert run.json("summary")["eval_return"] == evals(run)[-1, 1] == pytest.approx(np.mean(final["returns"]))
    assert again(script, run, eval_only=True) == final and not {"best", "evals.csv"} & set(os.listdir(plain.path))


def test_best_is_the_best_and_not_the_last_and_is_judged_again_on_a_new_test(script):
    run = Folder(trained(script, TRAP, WORSE, "--total-timesteps 400"))
    best = Folder(run.path / "best")
    assert has_the_best(run) and best.step() < 100 and evals(run)[-1, 1] < -0.8 < evals(run)[:, 1].max()
    assert again(script, best, eval_only=True) == best.json("eval")
    with pytest.raises(script.module.UsageError, match="best agent"):
        again(script, best)
    again(script, run, eval_env_kwargs={}, total_timesteps=420)
    assert best.step() >= 400 and np.mean(best.json("eval")["returns"]) > 0.8


def die_before(name, count):
    """SIGKILL just before the file of that name is replaced for the `count`th time."""
    real, seen = Path.replace, []

    def replace_or_die(self, target):
        seen.extend([1] * str(target).endswith(name))
        if len(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, target)

    Path.replace = replace_or_die


@pytest.mark.parametrize(
    ("name", "count"), [("best/checkpoint.pt", 2), ("run/checkpoint.pt", 3), ("evals.csv", 3), ("best/eval.json", 1)]
)
def test_after_a_kill_at_any_write_no_record_is_lost_or_ahead_of_the_run(script, name, count):
    flags = script.small(), TRAP, "--total-timesteps 200 --run-dir run"
    script.run(*flags, code=-signal.SIGKILL, prepare=partial(die_before, name, count))
    run = Folder("run")
    assert Folder("run/best").step() <= run.step() and evals(run)[-1, 0] <= run.step()
    copy = Folder(shutil.copytree("run", "copy"))
    again(script, copy, total_timesteps=run.step())  # to open it and train no further shows what is mended
    again(script, run)
    assert has_the_best(copy) and has_the_best(run) and evals(run)[:, 0].tolist() == list(range(16, 209, 16))


def test_other_settings_are_laid_over_and_leave_the_runs_own_result(script):
    run = Folder(trained(script, LEVELS, "--eval-episodes 20", {"long": 7}))
    own, before = run.json("eval"), run.contents()
    paid = again(script, run, eval_only=True, eval_env_kwargs={"pay": 3})
    assert paid["lengths"] == own["lengths"] and paid["returns"] == [3 * x for x in own["lengths"]]
    reseeded = again(script, run, eval_only=True, eval_seed=9)
    assert reseeded["lengths"] != own["lengths"] and run.contents().items() > before.items()
    other = Folder(trained(script, LEVELS, "--eval-episodes 20 --seed 2 --eval-seed 9", {"long": 7}))
    assert other.json("eval")["lengths"] == reseeded["lengths"]


def test_short_episodes_are_not_favoured_and_success_is_counted(script):
    run = Folder(trained(script, LEVELS, "--num-envs 7 --eval-episodes 200", {"long": 5}))
    result = run.json("eval")
    assert len(result["lengths"]) == 200 and set(result["lengths"]) == {1, 5} and result["returns"] == result["lengths"]
    assert 0.4 < result["success_rate"] == np.mean(np.array(result["lengths"]) == 5) < 0.6
    assert run.chart("eval/success_rate")[0, 1] == pytest.approx(result["success_rate"])
    capped = again(script, run, eval_only=True, eval_max_steps=3)
    assert capped["success_rate"] == 0 and capped["capped"] == capped["lengths"].count(3) > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-interval 10", "--eval-episodes"),
        ("""--eval-env-kwargs '{"typo": 1}'""", "typo"),
        ("""--eval-env-kwargs '{"size": 2}'""", "spaces"),
        (f"{EVERY} --env-id odd_envs:Simulator-v0 --num-envs 1", "--eval-only"),
        ("--capture-video", "cannot film"),
    ],
)
def test_what_cannot_work_is_refused_before_training(script, flags, message):
    assert message in refused(script, script.small(), LEVELS, flags)


def test_the_callback_follows_each_iteration_and_can_end_the_run(script):
    def callback(global_step, metrics):
        seen[global_step] = metrics
        return torch.tensor(global_step >= 64)

    seen, run = {}, Folder("run")
    args = script.args("--env-id probes:Counter-v0 --eval-interval 48 --eval-episodes 2 --run-dir run")
    summary = script.module.train(args, callback)
    assert list(seen) == [16, 32, 48, 64] and summary == run.json("summary") and run.step() == 64
    assert evals(run)[:, 0].tolist() == [48, 64]
    for tag in "losses/value_loss", "charts/episodic_return", "eval/episodic_return":
        called = [(step, metrics[tag]) for step, metrics in seen.items() if tag in metrics]
        assert called and np.array(called) == pytest.approx(run.chart(tag)[: len(called)])
    assert script.module.train(args)["global_step"] == 96 and has_clean_logs(run)


@pytest.mark.slow
def test_video_does_not_change_what_is_learned(script):
    flags = script.small(), "--total-timesteps 300 --eval-max-steps 10 --lstm-size 4"
    plain, filmed = script.train(*flags), script.train(*flags, "--capture-video")
    videos = sorted((filmed.path / "videos").iterdir())
    assert same_weights(plain, filmed) and len(videos) == 4 and frames(videos[-1]).std() > 5


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("env", ["ALE/Breakout-v5", "minigrid:MiniGrid-Empty-5x5-v0", "Hopper-v5", "StarpilotEasy-v0"])
def test_videos_are_in_colour_and_move(script, env):
    run = script.train(script.small(), "--total-timesteps 1 --hidden-size 8 --env-id", env)
    script.run("--eval-only --capture-video --eval-max-steps 8 --run-dir", run.path)
    video = frames(next((run.path / "videos").iterdir())).astype(float)
    assert len(video) == 8 and video.std(-1).max() > 15 and video.std(0).max() > 15


@pytest.mark.slow
def test_the_atari_video_shows_the_game_that_was_played(script):
    args = script.module.Args(env_id="ALE/SpaceInvaders-v5")
    envs, twin = (open_vector(script.module, replace(args, env_kwargs=x), [7]) for x in ({}, ATARI_IN_COLOUR))
    actions = np.random.default_rng(0).integers(6, size=(400, 1))
    rewards = np.array([(envs.step(action)[1], twin.step(action)[1]) for action in actions])
    assert rewards.any() and (rewards[:, 0] == rewards[:, 1]).all()
