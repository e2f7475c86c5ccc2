"""Environments that write down what they showed and what they were sent, to hold a loaded policy against."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from probes import Probe
from torch.utils._pytree import keystr, tree_leaves_with_path

EPISODES = []  # each a list of (observation, info, action), once it has ended


class Diary(gym.Wrapper):
    def reset(self, **options):
        self.steps, self.shown = [], self.env.reset(**options)
        return self.shown

    def step(self, action):
        self.steps.append((*self.shown, action))
        obs, _, terminated, truncated, info = result = self.env.step(action)
        self.shown = obs, info
        if terminated or truncated:
            EPISODES.append(self.steps)
        return result


def evaluated_episodes(module, run, **flags):
    """What a run's own evaluation did."""
    EPISODES.clear()
    module.WRAPPERS.append(Diary)
    try:
        module.train(module.Args(run_dir=run, eval_only=True, **dict(eval_episodes=3, eval_greedy=True) | flags))
    finally:
        module.WRAPPERS.clear()
    assert EPISODES
    return list(EPISODES)


def assert_same_action(actual, expected):
    actual, expected = ({keystr(path): x for path, x in tree_leaves_with_path(tree)} for tree in (actual, expected))
    assert actual.keys() == expected.keys()
    for x, y in ((np.asarray(actual[path]), np.asarray(expected[path])) for path in actual):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        rounding = dict(rtol=4 * np.finfo(x.dtype).eps, atol=1e-5) if x.dtype.kind == "f" else dict(rtol=0)
        np.testing.assert_allclose(x, y, **rounding)


class Levels(Probe):
    """Half of the episodes last one step, and half `long`. Only the long ones succeed, and a step earns `pay`."""

    def __init__(self, long=20, pay=1.0, size=1):
        self.long, self.pay, self.observation_space = long, pay, spaces.Box(0, 1, (size,))

    def observe(self):
        return np.ones(self.observation_space.shape, np.float32)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.cue} if result[2] else {}

    def outcome(self, action):
        return self.pay, self.t == (self.long if self.cue else 1)


class Trap(Probe):
    """One step, in which the action 1 earns `pay`. Where that is -1 in evaluation, training makes the agent worse."""

    def __init__(self, pay=1.0):
        self.pay = pay

    def outcome(self, action):
        return self.pay * action, True


gym.register("Levels-v0", Levels)
gym.register("Trap-v0", Trap)
