"""--stagger: spreads the ends of the first episodes, so that a rollout holds all stages of the task."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from onefile_rl.envs.shared_memory import SharedMemoryVectorEnv
from onefile_rl.errors import warn
from onefile_rl.protocols import Args


class StaggeredVectorEnv(SharedMemoryVectorEnv):
    def __init__(self, args: Args, seeds: list[int], maker: Callable[[], gym.Env]) -> None:
        super().__init__(args, seeds, lambda: CutShort(maker()))

    def stagger(self) -> None:
        """Give each environment's present episode another share of the time limit."""
        limit = self.call("time_limit")[0]
        if not limit:
            warn("--stagger has no effect without a known time limit: give max_episode_steps in --env-kwargs")
        self.set_attr("steps_to_cut", [index * limit // self.num_envs for index in range(self.num_envs)])


class CutShort(gym.Wrapper):
    steps_to_cut = 0  # above 0, it is a time limit for this episode alone

    def time_limit(self) -> int:
        return getattr(self.env.spec, "max_episode_steps", None) or 0

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        truncated = truncated or self.steps_to_cut == 1
        self.steps_to_cut = 0 if terminated or truncated else self.steps_to_cut - 1
        return obs, reward, terminated, truncated, info
