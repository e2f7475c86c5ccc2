"""Strategies that draw spaces, and an environment that has the drawn ones."""

import json

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from odd_envs import Batched
from probes import as_arrays

TASK = {}  # the drawn one; workers inherit it
shapes = st.lists(st.integers(1, 3), max_size=4).map(tuple)


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from("float16 float32 float64 int8 uint8 int32 int64 bool".split())))
    shape = draw(shapes)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    centre = draw(st.sampled_from([0, 50] + [-300, 2e7] * (dtype.itemsize >= 4)))
    scale = draw(st.sampled_from([1, 7] + [0.1, 1e-9] * (dtype.kind == "f")))
    low, high = centre - scale * (dtype.kind != "u"), centre + scale
    if dtype.kind == "f" or dtype.itemsize >= 4:
        low, high = draw(st.sampled_from([(low, high), (low, np.inf), (-np.inf, high), (-np.inf, np.inf), (low, low)]))
    return spaces.Box(low, high, shape, dtype)


counts, starts = st.sampled_from([1, 2, 5]), st.integers(-3, 3)
simple_spaces = st.one_of(
    boxes(),
    boxes(),
    st.builds(spaces.Discrete, counts, start=starts),
    st.builds(
        lambda parts: spaces.MultiDiscrete([n for n, _ in parts], start=[s for _, s in parts]),
        st.lists(st.tuples(counts, starts), min_size=1, max_size=3),
    ),
    st.builds(spaces.MultiBinary, shapes.filter(len)),
)


def nested(leaves):
    def containers(parts):
        keys = st.sampled_from(["a", "b.c", "keys"])
        tuples = st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
        return tuples | st.dictionaries(keys, parts, min_size=1).map(spaces.Dict)

    return st.recursive(leaves, containers, max_leaves=4)


ends = st.tuples(st.sampled_from([0, 0.3, 1]), st.sampled_from([1, 4, 11]))  # the chance to terminate, and a time limit


class Witness(gym.Env):
    """Refuses illegal actions, and writes down each episode's true return and length."""

    def __init__(self):
        self.observation_space, self.action_space = TASK["obs"], TASK["action"]
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.score, self.length, self.resets = 0.0, 0, self.resets + 1
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(as_arrays(action)), f"{action!r} is not in {self.action_space}"
        reward, (chance, limit) = TASK["reward"] * self.np_random.normal(), TASK["ends"]
        self.score, self.length = self.score + reward, self.length + 1
        terminated, truncated = bool(self.np_random.random() < chance), self.length == limit
        if terminated or truncated:
            with open(TASK["log"], "a") as log:
                log.write(json.dumps([self.score, self.length, self.resets]) + "\n")
        return self.observe(), reward, terminated, truncated, {}


gym.register("Witness-v0", Witness, vector_entry_point=lambda num_envs: Batched(num_envs, Witness))
