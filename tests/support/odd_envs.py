"""Environments that break their contract, or keep it in an unusual way. Use them as `--env-id odd_envs:Misfit-v0`."""

import os
import random
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from probes import Probe

MISFITS = {  # a space, and an observation that does not fit it
    "shape": (spaces.Box(-1, 1, (3,)), np.zeros(4, np.float32)),
    "broadcastable": (spaces.Box(-1, 1, (3,)), np.zeros(1, np.float32)),
    "below": (spaces.Discrete(2), -1),
    "above": (spaces.Discrete(2, start=5), 7),
    "fraction": (spaces.Discrete(2), 0.5),
    "none": (spaces.Box(-1, 1, ()), None),
    "multi-discrete": (spaces.MultiDiscrete([5, 2]), np.array([1, 3])),
    "multi-binary": (spaces.MultiBinary(2), np.int8([0, 2])),
    "wraps round": (spaces.MultiBinary(2), np.array([0, 256])),
    "key": (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"a": 0}),
    "nested": (spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=spaces.Box(-1, 1, (2,)))]), (0, {"x": np.zeros(3)})),
}
RESULTS = {  # what goes wrong with (reward, terminated, truncated)
    "reward": (np.zeros(3), False, False),
    "no reward": (None, False, False),
    "terminated": (0.0, np.zeros(2, bool), False),
    "nan": (np.nan, False, False),
}


class Misfit(Probe):
    """Goes wrong on step `at` of an episode that never ends; 0 is the reset."""

    def __init__(self, fault="shape", at=20):
        self.fault, self.at = fault, at
        self.observation_space, self.misfit = MISFITS.get(fault, (Probe.observation_space, Probe().observation()))

    def observation(self):
        if self.t == self.at and self.fault == "exit":
            sys.exit(0)
        return self.misfit if self.t == self.at else self.observation_space.sample()

    def step(self, action):
        self.t += 1
        result = RESULTS.get(self.fault) if self.t == self.at else None
        return self.observation(), *(result or (0.0, False, False)), {}


class Batched(gym.vector.VectorEnv):
    """A native vector environment of probes, which passes on whatever they give, unchecked and in arrays that it
    refills. Its `info` holds object arrays."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs, kind, **kwargs):
        self.num_envs, self.envs = num_envs, [kind(**kwargs) for _ in range(num_envs)]
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.arrays = {}

    def join(self, items, name):
        if isinstance(items[0], dict):
            return {key: self.join([item[key] for item in items], (name, key)) for key in items[0]}
        if isinstance(items[0], tuple):
            return tuple(self.join(column, (name, i)) for i, column in enumerate(zip(*items, strict=True)))
        new = np.array(items)
        old = self.arrays.setdefault((name, new.shape, new.dtype), new)
        old[...] = new
        return old

    def reset(self, *, seed=None, options=None):
        self.ended = [False] * self.num_envs
        return self.join([env.reset(seed=seed and seed + i)[0] for i, env in enumerate(self.envs)], "obs"), {}

    def step(self, actions):
        actions = gym.vector.utils.iterate(
            gym.vector.utils.batch_space(self.single_action_space, self.num_envs), actions
        )
        results = [
            (env.reset()[0], None, False, False, {}) if ended else env.step(action)
            for env, ended, action in zip(self.envs, self.ended, actions, strict=True)
        ]
        obs, rewards, terminated, truncated, infos = zip(*results, strict=True)
        rewards = [0.0 if ended else x for x, ended in zip(rewards, self.ended, strict=True)]
        self.ended = [np.any(a) or np.any(b) for a, b in zip(terminated, truncated, strict=True)]
        info = {"is_success": np.fromiter((each.get("is_success") for each in infos), object)}
        return *(self.join(x, i) for i, x in enumerate([obs, rewards, terminated, truncated])), info


class Arrays(Probe):
    """Reward and flags come as arrays of one, and `info` varies. Of four episodes, one succeeds and one fails."""

    episodes = 0

    def step(self, action):
        self.episodes += 1
        success = [None, np.array([True]), 0, np.zeros(2)][self.episodes % 4]
        info = {"is_success": success, "lives": success, "contacts": np.zeros(self.episodes % 3)}
        return self.observation(), np.array([float(action)]), np.array([True]), np.array([False]), info


class Global(Probe):
    """Draws from the process's generators, when it is made and at each step. An episode's return is one draw."""

    def __init__(self, source="numpy"):
        sources = dict(numpy=np.random.random, python=random.random, torch=lambda: torch.rand(1).item())
        self.draw = sources[source]
        self.next = self.draw()

    def outcome(self, action):
        reward, self.next = self.next, self.draw()
        return reward, True


class Simulator(Probe):
    """With `rule` "one", a process can hold only one; with "all", closing one ends them all."""

    metadata, live = {"render_modes": ["rgb_array"], "render_fps": 10}, set()

    def __init__(self, rule="one", render_mode=None):
        if rule == "one" and self.live:
            raise RuntimeError("the simulator is already open")
        self.rule, self.render_mode = rule, render_mode
        self.live.add(self)

    def outcome(self, action):
        if self not in self.live:
            raise RuntimeError("the simulator has been shut down")
        return action, self.t == 3

    def render(self):
        return np.full((16, 16, 3), 50 * self.t, np.uint8)

    def close(self):
        self.live.clear() if self.rule == "all" else self.live.discard(self)
        if self.rule == "raise":
            raise RuntimeError("no handle")
        if self.rule == "exit":
            sys.exit(0)


class Hang(Probe):
    """Its step `at` never returns, on `rank` or on every rank."""

    def __init__(self, at=20, rank=None):
        self.at = at if rank in (None, int(os.environ.get("RANK", 0))) else -1

    def outcome(self, action):
        if self.t == self.at:
            print("hanging", flush=True)
            while True:
                time.sleep(1)
        return 1, False


for kind in Misfit, Arrays, Global, Simulator, Hang:
    gym.register(f"{kind.__name__}-v0", kind)
for kind in Misfit, Arrays:
    gym.register(f"Native{kind.__name__}-v0", vector_entry_point=Batched, kwargs={"kind": kind})
