"""--capture-video."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import psutil
import pytest
from harness import frames, open_vector, plumbing, same_weights

from onefile_rl.training.video import ATARI_IN_COLOUR, open_filmed

pytestmark = plumbing


@pytest.mark.slow
def test_video_does_not_change_what_is_learned(script):
    flags = script.small(), "--total-timesteps 300 --eval-max-steps 10 --lstm-size 4"
    plain, filmed = script.train(*flags), script.train(*flags, "--capture-video")
    videos = sorted((filmed.path / "videos").iterdir())
    assert same_weights(plain, filmed) and len(videos) == 4 and frames(videos[-1]).std() > 5


@pytest.mark.slow
@pytest.mark.parametrize("env", ["ALE/Breakout-v5", "minigrid:MiniGrid-Empty-5x5-v0", "Hopper-v5", "StarpilotEasy-v0"])
@pytest.mark.sampled
def test_videos_are_in_colour_and_move(script, env):
    run = script.train(script.small(), "--total-timesteps 1 --hidden-size 8 --env-id", env)
    script.run("--eval-only --capture-video --eval-max-steps 8 --run-dir", run.path)
    video = frames(next((run.path / "videos").iterdir())).astype(float)
    assert len(video) == 8 and video.std(-1).max() > 15 and video.std(0).max() > 15


@pytest.mark.slow
def test_the_atari_video_shows_the_game_that_was_played(script):
    args = script.module.Args("ALE/SpaceInvaders-v5")
    envs, twin = (open_vector(script.module, replace(args, env_kwargs=x), [7]) for x in ({}, ATARI_IN_COLOUR))
    envs.reset(), twin.reset()
    actions = np.random.default_rng(0).integers(6, size=(400, 1))
    rewards = np.array([(envs.step(action)[1], twin.step(action)[1]) for action in actions])
    assert rewards.any() and (rewards[:, 0] == rewards[:, 1]).all()


@pytest.mark.slow
def test_filming_holds_no_frames(script, tmp_path):
    sizes = []
    with ExitStack() as cleanup:
        envs = open_filmed(script.module, tmp_path / "long.mp4", script.args("--env-id Pendulum-v1"), [0], cleanup)
        for _ in range(190):
            envs.step(np.zeros((1, 1), np.float32))
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[30] < 20e6  # the frames between them come to 120 MB
