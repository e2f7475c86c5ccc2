"""Environments that offer an action mask in each place and form, and refuse any action that it forbids."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from reference import option_counts

SPACES = {
    "discrete": spaces.Discrete(5, start=-1),
    "multi": spaces.MultiDiscrete([2, 4, 3], start=[1, 0, -2]),
    "mixed": spaces.Dict(
        tool=spaces.Discrete(4), force=spaces.Box(2, 3, (2,)), at=spaces.Tuple([spaces.MultiDiscrete([3, 2])])
    ),
    "bits": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ()), spaces.Discrete(3)]),
}


def indices(action, space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [i for key in keys for i in indices(action[key], space[key])]
    return [] if isinstance(space, spaces.Box) else np.ravel(action - getattr(space, "start", 0)).tolist()


class Masked(gym.Env):
    """The mask is new at each step, and empty on a final observation. Only one in the observation can be seen.

    `fault` is a mask to give in its place, from step `after` on.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, space="discrete", place="info", form="joined", fault=(), after=0, render_mode=None):
        self.action_space, self.place, self.form, self.render_mode = SPACES[space], place, form, render_mode
        self.counts, self.fault, self.after, self.steps = option_counts(self.action_space), fault, after, 0
        self.observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)))
        if place == "obs":
            each = spaces.Tuple(map(spaces.MultiBinary, self.counts))
            self.observation_space["action_mask"] = each if form == "tuple" else spaces.MultiBinary(sum(self.counts))
        if place == "method":
            self.action_masks = self.mask

    def is_faulty(self):
        return self.fault != () and self.steps >= self.after

    def mask(self):
        legal = self.legal
        if self.is_faulty():
            return self.fault
        if self.form == "nested":  # for "mixed", with the keys in another order
            return {"at": ((legal[1], legal[2]),), "force": None, "tool": legal[0]}
        joined = np.concatenate(legal)
        return {"tuple": tuple(legal), "joined": joined, "list": joined.tolist()}[self.form]

    def observe(self, is_final=False):
        self.legal = [np.int8(self.np_random.permutation(n) < self.np_random.integers(1, n)) for n in self.counts]
        self.legal = [x * (not is_final) for x in self.legal]
        obs, offered = {"t": np.float32([self.t])}, {"action_mask": self.mask()}
        return obs | offered if self.place == "obs" else obs, offered if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        chosen = indices(action, self.action_space)
        is_legal = all(legal[i] for legal, i in zip(self.legal, chosen, strict=True))
        assert is_legal or self.is_faulty(), "an illegal action was sent"
        self.t, self.steps = self.t + 1, self.steps + 1
        terminated, truncated = bool(self.np_random.random() < 0.2), self.t == 5
        obs, info = self.observe(terminated or truncated)
        return obs, float(chosen[0] == 0), terminated, truncated, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class MaskedBatch(gym.vector.VectorEnv):
    """On tensors, with one legal option of three, which earns 1. No line reads a value back."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(0, 1, (1,))
    single_action_space = spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(3)])

    def __init__(self, num_envs, empty_at=-1, transposed=False):
        self.num_envs, self.empty_at, self.transposed = num_envs, empty_at, transposed

    def action_masks(self):
        mask = (self.right[:, None] == torch.arange(3)) & (self.t != self.empty_at)
        return mask.T if self.transposed else mask

    def reset(self, *, seed=None, options=None):
        self.t, self.right = 0, torch.randint(3, (self.num_envs,))
        return torch.zeros(self.num_envs, 1), {}

    def step(self, action):
        reward, self.t, self.right = action[1] == self.right, self.t + 1, torch.randint(3, (self.num_envs,))
        ended = torch.full((self.num_envs,), self.t % 4 == 0)
        return torch.zeros(self.num_envs, 1), reward, ended, torch.zeros_like(ended), {}


class Match(gym.Env):
    """One step. The observation names an option and an amount, and each part of the action can earn 1."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(amount=spaces.Box(10, 20, ()), inner=spaces.Tuple([spaces.Discrete(2, start=5)]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = self.np_random.choice(np.float32([-1, 1]), 2)
        return self.signs, {}

    def step(self, action):
        assert 10 <= action["amount"] <= 20
        closeness = 1 - abs(action["amount"] - 15 - 3 * self.signs[0]) / 5
        return self.signs, closeness + (action["inner"][0] == 5 + (self.signs[1] > 0)), True, False, {}


gym.register("Masked-v0", Masked)
gym.register("MaskedBatch-v0", vector_entry_point=MaskedBatch)
gym.register("Match-v0", Match)
