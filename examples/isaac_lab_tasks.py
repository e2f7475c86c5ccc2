"""An Isaac Lab 3.0 task as a batched simulator. It follows Isaac Lab's source, and has run only on a stand-in.

    python ppo.py --env-id examples.isaac_lab_tasks:IsaacLab --env-kwargs '{"task": "Isaac-Cartpole-v0"}' --preset robot

Isaac Lab starts only once in a process, so always give --preset. Add `--critic-obs critic` if the task has that group.
It needs Python 3.12 and torch 2.11, and cannot be filmed. It may exit with 0 after an error: look for summary.json.
"""

import atexit
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import torch
from isaaclab.app import launch_simulation
from isaaclab_tasks.utils import parse_env_cfg  # the import also registers the tasks

RUNTIME = ExitStack()
atexit.register(RUNTIME.close)  # and no sooner, as closing it may end the process


class IsaacLab(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int, task: str, device: str = "cuda:0") -> None:
        cfg = parse_env_cfg(task, device=device, num_envs=num_envs)
        cfg.compute_final_obs = True  # so that a time limit can bootstrap from info["final_obs"]
        RUNTIME.enter_context(launch_simulation(cfg))
        wrapped: Any = gym.make(task, cfg=cfg)
        self.env = wrapped.unwrapped
        self.num_envs = num_envs
        self.single_observation_space = self.env.single_observation_space
        self.single_action_space = self.env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed)

    def stagger(self) -> None:
        """Called as training starts, so that a rollout holds every stage of an episode."""
        self.env.episode_length_buf.random_(self.env.max_episode_length)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.env.cfg.is_finite_horizon:  # then the time limit is the task's real end
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        return obs, reward, terminated, truncated, info

    def state_dict(self) -> dict[str, int]:
        """The count of steps, which curricula go by. Levels of terrain are not kept."""
        return {"steps": self.env.common_step_counter}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.env.common_step_counter = state["steps"]

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()
