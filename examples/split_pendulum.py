"""Pendulum with its speed under a key of its own, so that `--critic-obs speed` hides it from the actor.

python ppo.py --env-id examples.split_pendulum:make --critic-obs speed --lstm-size 64
"""

from typing import Any

import gymnasium as gym


def make(**kwargs: Any) -> gym.Env:
    space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))
    env = gym.make("Pendulum-v1", **kwargs)
    return gym.wrappers.TransformObservation(env, lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space)
