"""Three tasks that are no robots, in the units that their own fields use. Each has a `rule` to compare with."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

Step = tuple[np.ndarray, float, bool, bool, dict]


class Heating(gym.Env):
    """Hold a room at 294 K with a heater of 30 kW, where about 4 kW are needed. A step is a quarter of an hour."""

    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    action_space = Box(0, 30_000, (1,))

    def observe(self) -> np.ndarray:
        return np.array([self.room, self.radiator, self.outside])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.room = self.radiator = self.np_random.uniform(290, 296)
        self.outside = self.np_random.uniform(265, 285)
        self.time = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Step:
        watts = float(action[0])
        given_off = 200 * (self.radiator - self.room)
        self.radiator += (watts - given_off) / 800
        self.room += (given_off - 200 * (self.room - self.outside)) / 4000
        self.outside += self.np_random.normal(0, 0.3)
        self.time += 1
        return self.observe(), -((self.room - 294) ** 2) - watts / 10_000, False, self.time >= 192, {}

    def rule(self) -> float:
        return 200 * (294 - self.outside) + 2000 * (294 - self.room)


class Fishery(gym.Env):
    """Set each year's catch in tonnes, for revenue in the hundreds of millions. Too few fish end the episode."""

    observation_space = Box(0, np.inf, (1,), np.float64)
    action_space = Box(0, 500_000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.fish = self.np_random.uniform(4e5, 1e6)
        self.year = 0
        return np.array([self.fish]), {}

    def step(self, action: np.ndarray) -> Step:
        catch = min(float(action[0]), self.fish)
        self.fish -= catch
        self.fish *= math.exp(0.3 * (1 - self.fish / 1e6) + self.np_random.normal(0, 0.05))
        self.year += 1
        return np.array([self.fish]), 2000 * catch, self.fish < 5e4, self.year >= 100, {}

    def rule(self) -> float:
        return self.fish - 4.8e5


class Portfolio(gym.Env):
    """Hold four assets, whose faint signals foretell a little of their gains. Trading costs, and rewards are tiny."""

    observation_space = Box(-np.inf, np.inf, (8,), np.float64)
    action_space = Box(-1, 1, (4,))

    def observe(self) -> np.ndarray:
        return np.concatenate([self.signals, self.held])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.signals = self.np_random.normal(0, 1e-5, 4)
        self.held = np.zeros(4)
        self.day = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Step:
        gains = self.signals + self.np_random.normal(0, 3e-5, 4)
        reward = action @ gains - 1e-5 * np.abs(action - self.held).sum()
        self.held = action.astype(float)
        self.signals = 0.95 * self.signals + self.np_random.normal(0, 3.1e-6, 4)
        self.day += 1
        return self.observe(), float(reward), False, self.day >= 250, {}

    def rule(self) -> np.ndarray:
        return np.where(np.abs(self.signals) > 5e-6, np.sign(self.signals), self.held)
