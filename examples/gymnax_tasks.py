"""gymnax's tasks, which are written in JAX: --env-id examples.gymnax_tasks:make --env-kwargs '{"name": "..."}'.

gymnax 1.1 asks for an older Gymnasium, so install it with `pip install jax flax && pip install --no-deps gymnax`.
"""

import gymnax
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnax.wrappers import GymnaxToVectorGymWrapper


def make(num_envs: int, name: str = "CartPole-v1") -> VectorEnv:
    env, params = gymnax.make(name)
    vector = GymnaxToVectorGymWrapper(env, num_envs, params)
    vector.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    return vector
