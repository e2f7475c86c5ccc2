"""Registers each of mjlab's tasks as a batched simulator, under its own name. `make test-mjlab` installs mjlab.

    python ppo.py --env-id examples.mjlab_tasks:Mjlab-Velocity-Flat-Unitree-Go1 --preset robot \\
        --critic-obs critic --log-info log

--env-kwargs overrides the task's configuration by path: '{"commands.motion.motion_file": "dance.npz"}'.
"""

from typing import Any

import gymnasium as gym
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import list_tasks, load_env_cfg


class Mjlab(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(
        self, num_envs: int, task: str, device: str = "cpu", render_mode: str | None = None, **overrides: Any
    ) -> None:
        cfg = load_env_cfg(task)
        for path, value in overrides.items():
            override(cfg, path, value)
        cfg.scene.num_envs = self.num_envs = num_envs
        self.env = ManagerBasedRlEnv(cfg, device, render_mode)
        self.single_observation_space = convert(self.env.single_observation_space)
        self.single_action_space = convert(self.env.single_action_space)
        self.metadata = self.metadata | {"render_fps": 1 / self.env.step_dt}
        self.restored_steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed)
        if self.restored_steps:  # only now: with a count above 0, a reset would take the robots for failures
            self.env.common_step_counter = self.restored_steps
            self.restored_steps = 0
        return result

    def state_dict(self) -> dict[str, Any]:
        """What the curricula go by: the count of steps, and each robot's level of terrain."""
        levels = getattr(self.env.scene.terrain, "terrain_levels", None)
        return {"steps": self.env.common_step_counter, "terrain_levels": levels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored_steps = state["steps"]
        if (levels := state["terrain_levels"]) is not None:
            terrain = self.env.scene.terrain
            terrain.terrain_levels[:] = levels[torch.arange(self.num_envs) % len(levels)]
            terrain.env_origins[:] = terrain.terrain_origins[terrain.terrain_levels, terrain.terrain_types]

    def stagger(self) -> None:
        """Called as training starts, so that a rollout holds every stage of an episode."""
        self.env.episode_length_buf.random_(self.env.max_episode_length)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.env.cfg.is_finite_horizon:  # then the time limit is the task's real end
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return (self.env.render(),)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


def override(cfg: Any, path: str, value: Any) -> None:
    """A path leads through attributes and dictionaries."""
    entries = cfg if isinstance(cfg, dict) else vars(cfg)
    name, _, rest = path.partition(".")
    if name not in entries:
        raise TypeError(f"there is no {name!r} among {', '.join(entries)}")
    if rest:
        override(entries[name], rest, value)
    else:
        entries[name] = value


def convert(space: Any) -> gym.Space:
    """mjlab has space classes of its own."""
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: convert(part) for key, part in space.spaces.items()})
    return gym.spaces.Box(space.low, space.high, tuple(map(int, space.shape)))


for name in list_tasks():
    gym.register(name, vector_entry_point=Mjlab, kwargs={"task": name})  # type: ignore[arg-type]
