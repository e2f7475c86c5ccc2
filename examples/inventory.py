"""A shop that orders stock four days ahead, and sells about 20 a day. It may order ten times that.

    python ppo.py --env-id examples.inventory:Inventory

Never ordering returns about -17,200, and ordering up to a fixed level about -1,500.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Inventory(gym.Env):
    """A unit costs 1 for each night in stock, and 9 if it is wanted and missing."""

    def __init__(self, max_order: float = 200.0, lead: int = 4) -> None:
        self.lead = lead
        self.observation_space = Dict(stock=Box(0, np.inf, (1,)), pipeline=Box(0, max_order, (lead,)))
        self.action_space = Box(0, max_order, (1,))

    def observe(self) -> dict[str, np.ndarray]:
        return dict(stock=np.array([self.stock], np.float32), pipeline=np.array(self.pipeline, np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.stock = 20.0
        self.pipeline = [20.0] * self.lead
        self.day = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.stock += self.pipeline.pop(0)
        self.pipeline.append(float(action[0]))
        demand = self.np_random.poisson(20)
        lost = max(demand - self.stock, 0)
        self.stock = max(self.stock - demand, 0)
        self.day += 1
        return self.observe(), -(self.stock + 9 * lost), False, self.day >= 100, {"lost": lost}
