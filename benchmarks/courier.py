"""A task with a mixed action and a known best return, for actions.py."""

from typing import Any

import gymnasium as gym
import numpy as np


class Courier(gym.Env):
    """A gripper on a rail moves, and then closes or opens. Taking a parcel earns 0.5, and so does letting it go at its
    address; each must be within 0.1. No step can do both, and one move spans the rail, so 20 steps earn at most 10."""

    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Dict(move=gym.spaces.Box(-2, 2, ()), grip=gym.spaces.Discrete(2))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.parcel, self.address = self.np_random.uniform(-1, 1, 3)
        self.is_holding = False
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position, reward = np.clip(self.position + action["move"], -1, 1), 0.0
        if self.is_holding and not action["grip"]:
            reward, self.is_holding = 0.5 * (abs(self.position - self.address) < 0.1), False
            self.parcel, self.address = self.np_random.uniform(-1, 1, 2)
        elif not self.is_holding and action["grip"] and abs(self.position - self.parcel) < 0.1:
            reward, self.is_holding = 0.5, True
        return self.observe(), reward, False, False, {}

    def observe(self) -> np.ndarray:
        return np.array([self.position, self.parcel, self.address, self.is_holding], np.float32)


gym.register("Courier-v0", Courier, max_episode_steps=20)  # type: ignore[arg-type]
