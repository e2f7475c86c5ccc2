"""A task whose observation is a set: eat the berries and avoid the thorns, which are listed in no useful order.

python ppo.py --env-id examples.forage:Forage
"""

from typing import Any

import gymnasium as gym
import numpy as np

REACH = 0.2
SPEED = 0.15
STEPS = 100


class Forage(gym.Env):
    """A row for each thing: where it is from the agent, and what it pays. One that is touched grows again elsewhere."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, things: int = 10) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (things, 3))
        self.pays = np.resize([1.0, -1.0], things)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.np_random.shuffle(self.pays)
        self.offsets = self.np_random.uniform(-1, 1, (len(self.pays), 2))
        self.age = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.offsets = (self.offsets - SPEED * action + 1) % 2 - 1  # the world wraps round
        is_touched = np.linalg.norm(self.offsets, axis=1) < REACH
        self.offsets[is_touched] = self.np_random.uniform(-1, 1, (is_touched.sum(), 2))
        self.age += 1
        return self.observe(), float(self.pays[is_touched].sum()), False, self.age == STEPS, {}

    def observe(self) -> np.ndarray:
        return np.column_stack([self.offsets, self.pays]).astype(np.float32)
