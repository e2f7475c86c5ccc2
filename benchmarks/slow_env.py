"""CartPole in which one episode in ten is slow, as when a simulator loads a heavy scene."""

import time
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class SometimesSlow(CartPoleEnv):
    def reset(self, **options: Any) -> Any:
        result = super().reset(**options)
        self.is_slow = self.np_random.random() < 0.1
        return result

    def step(self, action: Any) -> Any:
        if self.is_slow:
            time.sleep(0.01)
        return super().step(action)


gym.register("SometimesSlow-v0", "slow_env:SometimesSlow", max_episode_steps=500)
