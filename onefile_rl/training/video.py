"""--capture-video: films an evaluation episode after each quarter of a run, or once with --eval-only."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from onefile_rl.feature import Feature
from onefile_rl.script import Agent, Args, Checkpoint, Run, Script
from onefile_rl.training.trials import SECOND_ENV, try_playing

ATARI_IN_COLOUR = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)


class Video(Feature):
    def check(self, agent: Agent) -> None:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        problem = f"--capture-video cannot film {self.args.env_id}"
        remedy = "it needs the '.[video]' extra, an environment that renders rgb_array and, for MuJoCo, EGL or OSMesa"
        with (
            self.script.refusing(Exception, problem, f"{remedy}. {SECOND_ENV}"),
            tempfile.TemporaryDirectory() as folder,
        ):
            try_playing(self.script, agent, self.args, partial(open_filmed, self.script, Path(folder, "trial.mp4")))

    @contextmanager
    def attach(self, run: Run) -> Iterator[None]:
        def quarter() -> int:
            return 4 * run.global_step // run.args.total_timesteps

        filmed_quarter = quarter()

        def after_iteration() -> dict[str, float]:
            nonlocal filmed_quarter
            with self.script.ranks.together():
                if filmed_quarter < quarter() < 4:  # the last one is filmed at the end
                    filmed_quarter = quarter()
                    self.film_and_log(run)
            return {}

        run.extra_callbacks.append(after_iteration)
        yield
        self.film_and_log(run)

    def film_and_log(self, run: Run) -> None:
        if not run.logs:
            return
        path = film(self.script, run.checkpoint)
        if run.logs.wandb:
            import wandb

            run.logs.wandb.log({"video": wandb.Video(str(path), format="mp4"), "global_step": run.global_step})


def film(script: Script, checkpoint: Checkpoint, is_own_test: bool = True) -> Path:
    """A film on other settings than the run's own gets another name."""
    if not os.access(checkpoint.folder, os.W_OK):
        raise script.UsageError(f"cannot write a video to {checkpoint.folder}: evaluate a copy of the folder")
    suffix = "" if is_own_test else "-other-settings"
    path = checkpoint.folder / "videos" / f"step-{checkpoint.global_step:010}{suffix}.mp4"
    path.parent.mkdir(exist_ok=True)
    script.play(checkpoint.agent, replace(checkpoint.args, eval_episodes=1), partial(open_filmed, script, path))
    return path


def open_filmed(script: Script, path: Path, args: Args, seeds: list[int], cleanup: ExitStack) -> VectorEnv:
    """Like the script's `open_vector`, but each step adds a frame to the video."""
    import imageio.v2 as imageio

    def open_with(kwargs: dict[str, Any]) -> VectorEnv:
        return script.open_vector(replace(args, env_kwargs=args.env_kwargs | kwargs), seeds, cleanup)

    twin = None
    if script.env_family(args) == "atari" and args.vectorization != "envpool":
        twin = open_with(ATARI_IN_COLOUR)  # ALE cannot render, so a twin with the same seed plays the same game
        twin.reset()
    vector = open_with({} if twin else {"render_mode": "rgb_array"})
    fps = vector.metadata.get("render_fps", 15)
    writer = imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2)
    return Filmed(vector, cleanup.enter_context(writer), twin)


class Filmed(VectorWrapper):
    def __init__(self, vector: VectorEnv, writer: Any, twin: VectorEnv | None) -> None:
        super().__init__(vector)
        self.writer = writer
        self.twin = twin

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        if self.twin:
            stacks, *_ = self.twin.step(actions)
            self.writer.append_data(stacks[0, 0])
        else:
            self.writer.append_data(np.asarray(self.env.render())[0])
        return result
