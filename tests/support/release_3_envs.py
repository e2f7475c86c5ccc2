"""The environments that the runs in data/runs-0.3.0.tar.xz name. That archive holds this text as frozen_envs.py."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

OBSERVATIONS = {
    "vector": spaces.Box(-3, 5, (4,)),
    "huge-discrete": spaces.Discrete(5000, start=3),
    "huge-entry": spaces.MultiDiscrete([3, 70_000, 1024], start=[-1, 5, 0]),
    "grid": spaces.Box(0, 9, (3, 5, 4), np.uint8),  # channels first
    "picture": spaces.Box(0, 255, (32, 32, 3), np.uint8),
    "dict": spaces.Dict(
        {
            "a.b": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
            "grid": spaces.Box(0, 9, (4, 4, 2), np.uint8),
            "secret": spaces.Box(5, 9, (2,)),
        }
    ),
    "changed": spaces.Dict(  # 0.1.0 read each of these otherwise
        frames=spaces.Box(0, 255, (2, 32, 32, 1), np.uint8),
        grey=spaces.Box(0, 255, (32, 32), np.uint8),
        offset=spaces.Box(2e7, 2e7 + 9, (2,), np.float64),
        constant=spaces.Box(1000.1, 1000.1, (1,), np.float64),
        state=spaces.Discrete(1100),
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(4, start=-1),
    "multi-discrete": spaces.MultiDiscrete([2, 4, 3], start=[1, 0, -2]),
    "box": spaces.Box(np.float32([10, -1]), np.float32([20, 1])),
    "one-bound": spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 0.5])),
}


class Cues(gym.Env):
    """Shows one of eight fixed observations, each with a best action of its own. Any change of action shows."""

    def __init__(self, obs="vector", action="discrete"):
        self.observation_space = OBSERVATIONS[obs]
        self.action_space = ACTIONS[action]
        self.observation_space.seed(0)
        self.action_space.seed(0)
        self.shown = [self.observation_space.sample() for _ in range(8)]
        self.best = [self.action_space.sample() for _ in range(8)]
        if obs == "picture":  # plain colours, as a CNN is slow to tell noise from noise
            self.shown = [np.broadcast_to(picture[0, 0], picture.shape).copy() for picture in self.shown]

    def observe(self):
        self.cue = self.np_random.integers(8)
        return self.shown[self.cue], {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        self.t += 1
        reward = 1 - float(np.abs(action - self.best[self.cue]).sum())
        obs, info = self.observe()
        return obs, reward, bool(self.np_random.random() < 0.1), self.t == 7, info


class Rare(Cues):
    """Float64 features: one with a large offset, two that are mostly 0, and one that is always 0."""

    def __init__(self):
        super().__init__(action="box")
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def observe(self):
        self.cue = self.np_random.integers(8)
        contacts = self.np_random.uniform(50, 100, 2) * (self.np_random.random(2) < [0.03, 0.15])
        return np.array([2e7 + self.cue / 4, self.np_random.normal(), *contacts, 0]), {}


class Masked(Cues):
    """Offers a new mask in `info` at each step. If it is `strict`, it refuses an action that the mask forbids."""

    def __init__(self, strict=True):
        super().__init__()
        self.strict = strict

    def observe(self):
        self.legal = np.int8(self.np_random.permutation(4) < self.np_random.integers(1, 4))
        return super().observe()[0], {"action_mask": self.legal}

    def step(self, action):
        if self.strict and not self.legal[action - self.action_space.start]:
            raise ValueError(f"the mask forbids {action}")
        return super().step(action)


class Team(ParallelEnv):
    """Three agents, each of which earns 1 for naming the largest number that it sees. Agent i plays 4 + i steps."""

    metadata = {}
    possible_agents = ["a", "b", "c"]
    state_space = spaces.Box(0, 9, (10,))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.t, *self.numbers.ravel()])

    def observe(self):
        self.numbers = self.generator.uniform(0, 9, (3, 3)).astype(np.float32)
        obs = {agent: self.numbers[self.possible_agents.index(agent)] for agent in self.agents}
        return obs, {agent: {} for agent in self.agents}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "generator"):
            self.generator = np.random.default_rng(seed)
        self.t = 0
        self.agents = list(self.possible_agents)
        return self.observe()

    def step(self, actions):
        self.t += 1
        rows = {agent: self.possible_agents.index(agent) for agent in self.agents}
        rewards = {agent: float(actions[agent] == self.numbers[row].argmax()) for agent, row in rows.items()}
        terminated = {agent: self.t == 4 + row for agent, row in rows.items()}
        obs, infos = self.observe()
        self.agents = [agent for agent in self.agents if not terminated[agent]]
        return obs, rewards, terminated, dict.fromkeys(rows, False), infos


class Curriculum(gym.vector.VectorEnv):
    """A batched simulator whose state is `steps`, the number of times that it has been stepped."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-1, 1, (2,))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.generator = torch.Generator()
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def observe(self):
        self.goal = 2 * torch.rand(self.num_envs, 2, generator=self.generator) - 1
        return self.goal

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        reward = 1 - (action - self.goal).norm(dim=-1)
        ended = torch.full((self.num_envs,), self.t % 5 == 0)
        return self.observe(), reward, ended, torch.zeros_like(ended), {"steps": torch.full_like(reward, self.steps)}


for env in Cues, Rare, Masked:
    gym.register(f"Frozen{env.__name__}-v0", env, disable_env_checker=True)
gym.register("FrozenCurriculum-v0", vector_entry_point=Curriculum)
