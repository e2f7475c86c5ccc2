"""--capture-video: films an evaluation episode after each quarter of a run, or once with --eval-only."""

import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Args, Data, Hook, Run
from onefile_rl.training.evaluations import ONLY_ONE, trying

ATARI_IN_COLOUR = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)
NEEDS = "it needs the '.[video]' extra, an environment that renders rgb_array and, for MuJoCo, EGL or OSMesa"


class Video(Hook):
    writes_files = True

    def __init__(self, run: Run) -> None:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if run.args.eval_only and not os.access(run.folder, os.W_OK):
            raise UsageError(f"cannot write a video to {run.folder}: evaluate a copy of the folder")
        self.run = run
        self.filmed_quarter = self.quarter()
        problem = f"--capture-video cannot film {run.args.env_id}"
        with trying(problem, f"{NEEDS}; {ONLY_ONE}"), tempfile.TemporaryDirectory() as folder:
            self.film(Path(folder, "trial.mp4"), replace(run.args, eval_max_steps=1))

    def quarter(self) -> int:
        return 4 * self.run.global_step // self.run.args.total_timesteps

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        if self.filmed_quarter < self.quarter() < 4:  # the last one is filmed at the end
            self.filmed_quarter = self.quarter()
            self.after_run()
        return {}

    def after_run(self) -> None:
        run = self.run
        suffix = "" if self.has_own_settings() else "-other-settings"
        path = run.folder / "videos" / f"step-{run.global_step:010}{suffix}.mp4"
        path.parent.mkdir(exist_ok=True)
        self.film(path, run.args)
        if run.args.eval_only:
            print(f"Video: {path}")
        elif run.logs.wandb:
            import wandb

            run.logs.wandb.log({"video": wandb.Video(str(path), format="mp4"), "global_step": run.global_step})

    def has_own_settings(self) -> bool:
        """A film on other settings than the run's own must not replace one of those."""
        args = self.run.args
        own = self.run.stored["args"] if args.eval_only else vars(args)
        names = "eval_greedy", "eval_max_steps", "eval_seed", "eval_env_kwargs"
        return all(own.get(name, getattr(type(args)(), name)) == getattr(args, name) for name in names)

    def film(self, path: Path, args: Args) -> None:
        import imageio.v2 as imageio

        def open_with(kwargs: Data) -> VectorEnv:
            # As an extra test, so that a simulator is made with one environment, and not with all that train.
            changed = replace(args, eval_env_kwargs=args.eval_env_kwargs | kwargs)
            return cleanup.enter_context(run.open_for_evaluation(changed))

        run = self.run
        args = replace(args, eval_episodes=1)
        with ExitStack() as cleanup:
            twin = None
            if run.family == "simulator" and args.eval_only:  # it may start only once, so the run opened it to film
                vector = run.vector
            elif type(run.vector.unwrapped).__name__ == "AtariVectorEnv":
                twin = open_with(ATARI_IN_COLOUR).unwrapped  # ALE cannot render, so a twin plays the same game
                twin.reset()
                vector = open_with({})
            else:
                vector = open_with({"render_mode": "rgb_array"})
            fps = vector.metadata.get("render_fps", 15)
            writer = cleanup.enter_context(imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2))
            run.play(run.agent, Filmed(vector, writer, twin), args)


class Filmed(VectorWrapper):
    """Each step adds a frame of the first environment to the video."""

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
            self.add_frame()
        return result

    def add_frame(self) -> None:
        self.writer.append_data(np.asarray(self.env.render())[0])
