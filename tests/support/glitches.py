"""Pendulum with the faults of a physics engine, and tasks that differ from those that an agent was trained on."""

import json
import os

import gymnasium as gym
from gymnasium import spaces


class Glitchy(gym.Wrapper):
    """One huge `what` when the process has taken each of the step counts `at`."""

    steps = 0

    def __init__(self, env_id="Pendulum-v1", what="reward", at=(), size=1e6, scale=1.0):
        super().__init__(gym.make(env_id))
        self.what, self.at, self.size, self.scale = what, at, size, scale

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        Glitchy.steps += 1
        if Glitchy.steps in self.at and self.what == "reward":
            reward = -self.size
        if Glitchy.steps in self.at and self.what == "obs":
            obs[-1] = self.size
        return obs, self.scale * reward, *rest


class Keyed(gym.Env):
    """Its parts are alike, so the weights fit them in any order. The variable TASK says which task it is."""

    def __init__(self):
        task = json.loads(os.environ.get("TASK", "{}"))
        bound = task.get("bound", 1)
        self.observation_space = spaces.Dict([(key, spaces.Box(-1, 1, (2,))) for key in task.get("obs", "ab")])
        self.action_space = spaces.Dict([(key, spaces.Box(-bound, bound)) for key in task.get("action", "xy")])

    def reset(self, **options):
        super().reset(**options)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), action["x"].item(), True, False, {}


gym.register("Glitchy-v0", lambda **kwargs: Glitchy(**kwargs))
gym.register("Keyed-v0", Keyed)
