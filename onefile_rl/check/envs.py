"""Tiny environments with known answers, as `--env-id onefile_rl.check.envs:Probe/Chain-v0`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """Subclasses give `observe()`, and `outcome(action)` as (reward, terminated). `t` counts an episode's steps."""

    observation_space: Any = spaces.Box(-np.inf, np.inf, (1,))
    action_space: Any = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        self.cue = int(self.np_random.random() < 0.5)
        return self.observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.action_space.contains(action), f"illegal action {action!r} for {self.action_space}"
        self.t += 1
        reward, terminated = self.outcome(action)
        return self.observation(), float(reward), terminated, False, {}

    def observation(self) -> Any:
        value = self.observe()
        return np.array([value], np.float32) if isinstance(value, float) else value

    def observe(self) -> Any:
        return 1.0

    def outcome(self, action: Any) -> tuple[Any, bool]:
        raise NotImplementedError


class Constant(Probe):
    """Never terminates; pass max_episode_steps for a time limit."""

    def __init__(self, reward: float = 1.0) -> None:
        self.reward = reward

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return self.reward, False


class Chain(Probe):
    """A, B, end, with a reward of 1 for the last step. The end looks like A, so learning from it spoils A's value."""

    observation_space = spaces.Discrete(3)

    def observe(self) -> Any:
        return self.t % 2

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return self.t == 2, self.t == 2


class Bandit(Probe):
    def outcome(self, action: Any) -> tuple[Any, bool]:
        return action == 1, True


class Offset(Probe):
    observation_space = spaces.Discrete(4, start=5)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self) -> Any:
        return 5 + 3 * self.cue

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return action == -1, True


class Target(Probe):
    """The best action is `best`, and it earns 0."""

    def __init__(self, low: Any = 10, high: Any = 20, best: Sequence[float] = (17, 20)) -> None:
        self.action_space = spaces.Box(float(low), float(high), (len(best),))
        self.best = np.array(best)

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return -np.abs(action - self.best).sum(), True


class Recall(Probe):
    """Name the cue that was shown six steps ago."""

    def observe(self) -> Any:
        return 2.0 * self.cue - 1 if self.t == 0 else 0.0

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return self.t == 7 and action == self.cue, self.t == 7


class Leak(Probe):
    """An episode's final observation gives away the next one's answer, so only leaking memory beats chance."""

    answer = 0

    def observe(self) -> Any:
        return 2.0 * self.answer - 1 if self.t else 0.0

    def outcome(self, action: Any) -> tuple[Any, bool]:
        reward = action == self.answer
        self.answer = self.cue
        return reward, True


class Sign(Probe):
    """Observations of 1000 +- 1 cannot be told apart without the running statistics."""

    def __init__(self, offset: float = 1000) -> None:
        self.offset = offset

    def observe(self) -> Any:
        return self.offset - 1.0 + 2 * self.cue

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return action == self.cue, True


class Cue(Probe):
    """Eight steps with a bit to name at each, which is shown as `offset + scale * bit`. Chance is 4, the best is 8."""

    def __init__(self, dtype: str = "float64", offset: float = 0, scale: float = 1, shape: Any = (1,)) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, shape, np.dtype(dtype).type)
        self.offset = offset
        self.scale = scale

    def observe(self) -> Any:
        self.cue = int(self.np_random.random() < 0.5)
        return np.full(self.observation_space.shape, self.offset + self.scale * self.cue, self.observation_space.dtype)

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return action == self.cue, self.t == 8


class Late(Probe):
    """200 steps. Only the last pays: 1 for action 1, and 0.8 for action 0."""

    def observe(self) -> Any:
        return float(self.t == 199)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        # Without the check of the action, which would be most of the time.
        self.t += 1
        return self.observation(), (0.8 + 0.2 * action) * (self.t == 200), self.t == 200, False, {}


class Refilled(Probe):
    """It returns one array, refilled, which counts the steps. Every step earns 1, and none terminates."""

    def __init__(self) -> None:
        self.array = np.zeros(1, np.float32)

    def observe(self) -> Any:
        self.array[0] = self.t
        return self.array

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return 1, False


class Fresh(Refilled):
    def observe(self) -> Any:
        return super().observe().copy()


class Noise(Probe):
    """Random observations, rewards and episode lengths."""

    observation_space = spaces.Box(-5, 5, (2, 3), np.int16)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self) -> Any:
        return self.np_random.integers(-5, 6, (2, 3), np.int16)

    def outcome(self, action: Any) -> tuple[Any, bool]:
        return self.np_random.normal(), self.np_random.random() < 0.2


def make_simulator(num_envs: int, max_episode_steps: int) -> gym.vector.VectorEnv:
    """Constant, as a batch that resets within the step."""
    mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    return gym.make_vec("Probe/Constant-v0", num_envs, "sync", mode, max_episode_steps=max_episode_steps)


for probe in Constant, Chain, Bandit, Offset, Target, Recall, Leak, Sign, Cue, Late, Refilled, Fresh, Noise:
    gym.register(f"Probe/{probe.__name__}-v0", f"{__name__}:{probe.__name__}", disable_env_checker=True)
gym.register("Probe/Simulator-v0", vector_entry_point=f"{__name__}:make_simulator")
