"""Tiny environments with known answers. Use them as `--env-id probes:Chain-v0`."""

import json
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from onefile_rl.check.envs import Bandit, Constant, Probe  # noqa: F401  (tests use them from here)


def as_arrays(action):
    if isinstance(action, dict):
        return {key: as_arrays(x) for key, x in action.items()}
    return tuple(map(as_arrays, action)) if isinstance(action, tuple) else np.asarray(action)


class Table(Probe):
    """One of twenty states out of `n`, each with a best action of its own."""

    def __init__(self, n=50_000):
        self.observation_space = spaces.Discrete(n)
        self.states = np.random.default_rng(0).choice(n, 20, replace=False)

    def observe(self):
        self.cue = int(self.np_random.integers(20))
        return self.states[self.cue]

    def outcome(self, action):
        return action == self.cue % 2, self.t == 8


class Final(Probe):
    """Three steps, then a final observation that must never count."""

    def __init__(self, final=999.0):
        self.final = final

    def observe(self):
        return self.final if self.t == 3 else float(self.t)

    def outcome(self, action):
        return 1, self.t == 3


class Costly(Probe):
    """Three steps, which earn 1 each, and cost 2, 4 and 6 in info["cost"]."""

    def observe(self):
        return float(self.t)

    def outcome(self, action):
        return 1, self.t == 3

    def step(self, action):
        return *super().step(action)[:4], {"cost": 2 * self.t}


class Lock(Probe):
    """A row of rooms. One action of four leads on from each, and the others back to the first. Only the last pays."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(4)
    combination = 2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 1, 2

    def observe(self):
        self.room = self.room if self.t else 0
        return self.room

    def outcome(self, action):
        self.room = self.room + 1 if action == self.combination[self.room] else 0
        return self.room == 12, self.room == 12 or self.t == 30


class Counter(Probe):
    """Every episode has a return of its own, so that a repeated row shows. Action 1 earns 1 more."""

    def outcome(self, action):
        return int(action) + 1e-3 * self.np_random.random(), True


class Faulty(Probe):
    """Goes wrong on its own step `at`, on `rank` or on every rank."""

    def __init__(self, fault="reward", at=700, rank=None):
        self.fault, self.steps = fault, 0
        self.at = at if rank in (None, int(os.environ.get("RANK", 0))) else -1

    def observe(self):
        return np.inf if (self.fault, self.steps) == ("observation", self.at) else 1.0

    def outcome(self, action):
        self.steps += 1
        return {"reward": np.nan, "huge": 1e30}.get(self.fault, 1) if self.steps == self.at else 1, False


class Ranked(Probe):
    """Observation and reward are 10 x the rank. It appends the seeds that it is given to `seed_file`."""

    def __init__(self, seed_file=None):
        self.value, self.seed_file = 10.0 * int(os.environ.get("RANK", 0)), seed_file

    def reset(self, *, seed=None, options=None):
        if self.seed_file and seed:
            with open(self.seed_file, "a") as file:
                file.write(f"{seed}\n")
        return super().reset(seed=seed)

    def observe(self):
        return self.value

    def outcome(self, action):
        return self.value, True


class Uneven(Probe):
    """Ten steps in which action 1 earns 1. Every rank but the first is slow."""

    def outcome(self, action):
        time.sleep(0.005 * (os.environ.get("RANK", "0") != "0"))
        return action == 1, self.t == 10


class Loop(Probe):
    """A continuing task. At home, action 0 earns 1 a step; action 1 earns 0 now and 4 on the way back: 2 a step."""

    observation_space, away = spaces.Discrete(2), False

    def observe(self):
        return int(self.away)

    def outcome(self, action):
        reward, self.away = (4, False) if self.away else (int(action == 0), action == 1)
        return reward, False


class BlindCartPole(CartPoleEnv):
    """CartPole with its velocities hidden."""

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return obs * np.float32([1, 0, 1, 0]), info

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * np.float32([1, 0, 1, 0]), *rest


class Staircase(gym.vector.VectorEnv):
    """A native vector environment: one-step episodes in which environment i earns i + 1, and the first succeeds."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Probe.observation_space, Probe.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.ended = False
        return np.ones((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.ended, n = not self.ended, self.num_envs
        rewards, info = np.arange(1.0, n + 1) * self.ended, {"is_success": np.arange(n) == 0}
        return np.ones((n, 1), np.float32), rewards, np.full(n, self.ended), np.zeros(n, bool), info


OBSERVATIONS = {
    "scalar": spaces.Box(-1, 1, ()),
    "matrix": spaces.Box(-5, 5, (2, 3), np.int16),
    "four-axes": spaces.Box(-1, 1, (2, 2, 2, 2), np.float64),
    "discrete": spaces.Discrete(4, start=5),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 7]]),
    "multi-binary": spaces.MultiBinary((2, 3)),
    "grid": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "bool-grid": spaces.Box(0, 1, (10, 10, 4), bool),
    "picture": spaces.Box(0, 255, (3, 64, 64), np.uint8),
    "float-picture": spaces.Box(0, 1, (40, 40, 1)),
    "nested": spaces.Dict(
        {
            "a.b": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
            "keys": spaces.Box(0, 9, (5, 5, 2), np.uint8),
            "mission": spaces.Text(5),
        }
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[1, -2], [0, 4]]),
    "multi-binary": spaces.MultiBinary((2, 2)),
    "box": spaces.Box(np.float32([[10, -np.inf], [0, -1]]), np.float32([[20, np.inf], [np.inf, -0.5]])),
    "scalar-box": spaces.Box(2, 3, ()),
    "integer-box": spaces.Box(0, 3, (2,), np.int32),
}
ACTIONS["mixed"] = spaces.Dict(
    z=ACTIONS["box"], a=spaces.Tuple([ACTIONS["discrete"], ACTIONS["scalar-box"]]), m=ACTIONS["multi-binary"]
)
UNSUPPORTED = {"sequence": spaces.Sequence(spaces.Discrete(2)), "text": spaces.Text(3), "dict": OBSERVATIONS["nested"]}


class Random(Probe):
    """Random observations, rewards and episode lengths in any of the spaces above."""

    def __init__(self, obs="matrix", action="discrete", end=0.2):
        self.observation_space, self.end = (OBSERVATIONS | UNSUPPORTED)[obs], end
        self.action_space = (ACTIONS | UNSUPPORTED)[action]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        return super().step(as_arrays(action))

    def outcome(self, action):
        return self.np_random.normal(), bool(self.np_random.random() < self.end)


class Rare(Random):
    """Shows 100 at one step in twenty, and otherwise 0."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 100, (1,))

    def observe(self):
        return np.float32([100 * (self.np_random.random() < 0.05)])


class Playback(Random):
    """Shows `observations`, a JSON text, in episodes of four steps, and keeps the actions that it gets."""

    def __init__(self, observations, **spaces):
        super().__init__(**spaces)
        self.observations = self.observation_space.from_jsonable(json.loads(observations))
        self.shown, self.actions = 0, []

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.shown *= seed is None  # a seeded reset only prepares the environment
        return result

    def observe(self):
        self.shown += 1
        return self.observations[(self.shown - 1) % len(self.observations)]

    def outcome(self, action):
        self.actions.append(action)
        return 0, self.t == 4


for probe in [*Probe.__subclasses__(), Playback, Rare]:
    gym.register(f"{probe.__name__}-v0", probe, disable_env_checker=True)
gym.register("BlindCartPole-v0", BlindCartPole, max_episode_steps=500)
gym.register("Staircase-v0", vector_entry_point=Staircase)
