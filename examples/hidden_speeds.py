"""A task with its speeds under a key of their own, so that `--critic-obs speeds` hides them from the actor.

python ppo.py --env-id examples.hidden_speeds:make --critic-obs speeds --lstm-size 64
"""

from typing import Any

import gymnasium as gym
import numpy as np

POSITIONS = {"HalfCheetah-v5": 8, "Pendulum-v1": 2}  # how many entries of the observation come before the speeds


def make(task: str = "HalfCheetah-v5", **kwargs: Any) -> gym.Env:
    def split(obs: Any) -> dict[str, np.ndarray]:
        return {"positions": obs[: POSITIONS[task]], "speeds": obs[POSITIONS[task] :]}

    env: Any = gym.make(task, **kwargs)
    parts = split(env.observation_space.low)
    space = gym.spaces.Dict({key: gym.spaces.Box(-np.inf, np.inf, x.shape, x.dtype.type) for key, x in parts.items()})
    return gym.wrappers.TransformObservation(env, split, space)
