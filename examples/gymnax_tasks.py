"""gymnax's tasks, which are written in JAX: --env-id examples.gymnax_tasks:make --env-kwargs '{"name": "..."}'."""

import gymnax
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnax.wrappers import GymnaxToVectorGymWrapper


def make(num_envs: int, name: str = "CartPole-v1") -> VectorEnv:
    env, params = gymnax.make(name)
    vector = GymnaxToVectorGymWrapper(env, num_envs, params)
    vector.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    return vector
