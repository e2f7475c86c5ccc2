"""Atari with wrappers, and with other frames and actions."""

import imageio.v2 as imageio
import numpy as np
import pytest
from copies import edited
from harness import frames, open_vector
from in_process import train
from manual import command, example

pytestmark = pytest.mark.scripts("ppo")
CHANGES = dict(img_height=48, img_width=64, stack_num=2, full_action_space=True)


@pytest.mark.parametrize("kwargs", [{}, CHANGES, {"grayscale": False, "frameskip": 2, "use_fire_reset": False}])
@pytest.mark.parametrize("game", ["Breakout", "MsPacman"])
def test_single_games_give_what_ale_s_batch_does(script, game, kwargs):
    flags = f"--env-id {game}NoFrameskip-v4 --episodic-life", kwargs | {"noop_max": 0}
    batch, singles = (open_vector(script.module, script.args(*flags, x), [1]) for x in ("", "--vectorization sync"))
    assert singles.single_action_space == batch.single_action_space
    assert np.array_equal(singles.reset()[0], batch.reset()[0])
    for action in np.random.default_rng(0).integers(batch.single_action_space.n, size=(100, 1)):
        (*ours, our_info), (*theirs, their_info) = singles.step(action), batch.step(action)
        np.testing.assert_equal([*ours, our_info["lives"]], [*theirs, their_info["lives"]])


@pytest.mark.parametrize(
    "flags", ["ALE/Pong-v5", "ALE/Pong-v5 --vectorization sync", "Pong-v5 --vectorization envpool"]
)
def test_a_loaded_policy_follows_an_edit_of_the_frames_and_actions(script, flags, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(script.module, "ATARI", script.module.ATARI | CHANGES)
        run = train(script, "--hidden-size 8 --total-timesteps 8 --env-id", flags)
    policy = script.module.load_policy(run.path)
    assert policy.distribution(np.zeros((2, 48, 64), np.uint8)).probs.numel() == 18


@pytest.mark.slow
def test_the_manual_s_wrapper_and_image_with_workers_and_video():
    wrapper = "INFO_KEYS: list", example("modifying", "HideScore") + "INFO_KEYS: list"
    image = "run.record(", example("modifying", "images/frames") + " " * 12 + "run.record("
    script = edited(wrapper, image)
    flags = "--hidden-size 8 --num-workers 2 --capture-video --eval-max-steps 5 --eval-episodes 1"
    run = script.train(script.small(), command("modifying", "Breakout"), flags)
    assert run.json("config")["args"]["preset"] == "atari" and "Discrete(18)" in run.output
    seen = imageio.imread(run.events().Images("images/frames")[-1].encoded_image_string)
    assert seen.shape[:2] == (64, 128) and not seen[:8].any() and seen[8:].any()
    assert frames(max(run.path.glob("videos/*"))).shape == (5, 210, 160, 3)
