"""Single environments, stepped by any number of processes through shared memory."""

import ctypes
import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from multiprocessing.sharedctypes import RawArray
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from onefile_rl.envs.info import batch_infos, named_numbers
from onefile_rl.envs.workers import WorkerPool, close_env
from onefile_rl.errors import EnvError
from onefile_rl.protocols import Args, Data
from onefile_rl.trees import leaves, nest, observed_parts


class SharedMemoryVectorEnv(VectorEnv):
    """It gives what Gymnasium's SyncVectorEnv would, in arrays that the next step refills. Text parts are None.

    An environment's `info` may hold only numbers and "action_mask". --log-info reads its attribute `whole_info`.
    """

    def __init__(self, args: Args, seeds: list[int], maker: Callable[[], gym.Env]) -> None:
        env = maker()  # the workers need their memory as they start
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = env.render_mode
        if args.num_workers > 1 or args.vectorization == "async":
            close_env(env)
        else:  # it serves as the first, so that one that draws from a global generator is as in SyncVectorEnv
            maker = partial(next, itertools.chain([env], iter(maker, None)))
        self.num_envs = len(seeds)
        self.observation_space = batch_space(env.observation_space, self.num_envs)
        self.action_space = batch_space(env.action_space, self.num_envs)
        buffers = Buffers(env.observation_space, env.action_space, self.num_envs)
        obs, self.action, self.outcome = buffers.views()
        self.obs = nest(env.observation_space, map(obs.get, leaves(env.observation_space)))
        self.pool = WorkerPool(args, seeds, maker, partial(Row, buffers, args.log_info))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or [None] * self.num_envs
        infos = self.pool.call("reset", {index: (each, options) for index, each in enumerate(seeds)})
        return self.obs, batch_infos(infos, self.num_envs)

    def step(self, actions: Any) -> Any:
        for path, array in self.action.items():
            array[:] = reduce(getitem, path, actions)
        infos = self.pool.step()
        return self.obs, *self.outcome, batch_infos(infos, self.num_envs)

    def call(self, name: str, *arguments: Any, **options: Any) -> tuple:
        results = self.pool.call("call", dict.fromkeys(range(self.num_envs), (name, arguments, options)))
        return tuple(map(results.get, range(self.num_envs)))

    def get_attr(self, name: str) -> tuple:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each environment."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        pairs = zip(range(self.num_envs), values, strict=True)
        self.pool.call("call", {index: ("set_wrapper_attr", (name, value), {}) for index, value in pairs})

    def render(self) -> Any:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()


class SharedArray:
    """Its memory has no name, and so goes with the last process that holds it, however that ends."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.memory: Any = RawArray(ctypes.c_byte, math.prod(shape) * self.dtype.itemsize)

    def view(self) -> np.ndarray:
        return np.frombuffer(self.memory, self.dtype).reshape(self.shape)


class Buffers:
    """The shared arrays, with a row for each environment. The parts of a space are kept under their paths."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, rows: int) -> None:
        self.spaces = observation_space, action_space
        self.obs = {path: SharedArray((rows, *x.shape), x.dtype) for path, x in observed_parts(self.spaces[0]).items()}
        self.action = {path: SharedArray((rows, *x.shape), x.dtype) for path, x in leaves(action_space).items()}
        self.outcome = [SharedArray((rows,), dtype) for dtype in (float, bool, bool)]

    def views(self) -> tuple[dict[tuple, np.ndarray], dict[tuple, np.ndarray], list[np.ndarray]]:
        """Of the observations, the actions, and the reward, `terminated` and `truncated`."""
        obs = {path: x.view() for path, x in self.obs.items()}
        action = {path: x.view() for path, x in self.action.items()}
        return obs, action, [x.view() for x in self.outcome]


class Row:
    """One environment, which reads and writes its row of the buffers. It returns only its `info`, or None if empty."""

    def __init__(self, buffers: Buffers, logged: tuple[str, ...], maker: Callable[[], gym.Env], index: int) -> None:
        self.index = index
        self.logged = logged
        self.obs, self.action, (self.reward, self.terminated, self.truncated) = buffers.views()
        self.action_space = buffers.spaces[1]
        self.has_ended = False
        self.env = maker()
        if (self.env.observation_space, self.env.action_space) != buffers.spaces:
            self.env.close()
            raise EnvError("the environments differ in their spaces")

    def reset(self, seed: int | None = None, options: Any = None) -> Data | None:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.write(obs, 0.0, False, False, info)

    def step(self) -> Data | None:
        if self.has_ended:
            return self.reset()
        if () in self.action:  # the space is not nested
            action = self.action[()][self.index].copy()  # an environment may keep its action
        else:
            action = nest(self.action_space, (x[self.index].copy() for x in self.action.values()))
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.logged:
            info = info | named_numbers(self.env.get_wrapper_attr("whole_info"), self.logged)
        return self.write(obs, reward, terminated, truncated, info)

    def write(self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: Data) -> Data | None:
        for path, array in self.obs.items():
            array[self.index] = reduce(getitem, path, obs)
        self.reward[self.index] = reward
        self.terminated[self.index] = terminated
        self.truncated[self.index] = truncated
        self.has_ended = terminated or truncated
        return info or None

    def call(self, name: str, arguments: tuple, options: Data) -> Any:
        found = self.env.get_wrapper_attr(name)
        return found(*arguments, **options) if callable(found) else found
