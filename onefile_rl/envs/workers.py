"""--num-workers and --vectorization async: single environments, stepped by several processes through shared memory."""

import ctypes
import math
import operator
from contextlib import ExitStack
from functools import partial, reduce
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from onefile_rl.envs.crew import Crew
from onefile_rl.envs.info import batched_info
from onefile_rl.script import Args, Data, Script


def open_vector(script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> VectorEnv:
    vector = WorkerEnvs(script, args, seeds, cleanup)
    script.call_env(vector.reset, seed=seeds)
    return vector


class SharedArray:
    """Its memory has no name, and so goes with the last process that holds it, however that ends."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.memory: Any = RawArray(ctypes.c_byte, math.prod(shape) * self.dtype.itemsize)

    def view(self) -> np.ndarray:
        return np.frombuffer(self.memory, self.dtype).reshape(self.shape)


class Table:
    """The shared arrays, with a row for each environment. The parts of a space are kept under their paths."""

    def __init__(self, script: Script, args: Args, observation_space: Space, action_space: Space, rows: int) -> None:
        def for_space(space: Any) -> SharedArray:
            return SharedArray((rows, *space.shape), space.dtype)

        self.spaces = observation_space, action_space
        self.obs = {part.path: for_space(part.space) for part in script.observed_parts(observation_space, args)}
        self.action = {path: for_space(part) for path, part in script.leaves(action_space).items()}
        self.outcome = [SharedArray((rows,), dtype) for dtype in (float, bool, bool)]

    def views(self) -> tuple[dict[tuple, np.ndarray], dict[tuple, np.ndarray], list[np.ndarray]]:
        """Of the observations, the actions, and the reward, `terminated` and `truncated`."""
        obs = {path: x.view() for path, x in self.obs.items()}
        action = {path: x.view() for path, x in self.action.items()}
        return obs, action, [x.view() for x in self.outcome]


class Row:
    """One environment, which reads and writes its row of the table. Its methods return its `info`, or None."""

    def __init__(self, table: Table, script: Script, args: Args, index: int) -> None:
        self.nest = script.nest
        self.index = index
        self.obs, self.action, (self.reward, self.terminated, self.truncated) = table.views()
        self.action_space = table.spaces[1]
        self.has_ended = False
        self.env = script.make_env(args)
        if (self.env.observation_space, self.env.action_space) != table.spaces:
            script.close_env(self.env)
            raise script.EnvError(f"the environments of {args.env_id} differ in their spaces")

    def reset(self, seed: int | None = None, options: Any = None) -> Data | None:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.write(obs, 0.0, False, False, info)

    def step(self) -> Data | None:
        if self.has_ended:
            return self.reset()
        if () in self.action:  # the space is not nested
            action = self.action[()][self.index].copy()  # an environment may keep its action
        else:
            action = self.nest(self.action_space, (x[self.index].copy() for x in self.action.values()))
        return self.write(*self.env.step(action))

    def write(self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: Data) -> Data | None:
        for path, array in self.obs.items():
            array[self.index] = reduce(operator.getitem, path, obs)
        self.reward[self.index] = reward
        self.terminated[self.index] = terminated
        self.truncated[self.index] = truncated
        self.has_ended = terminated or truncated
        return info or None

    def call(self, name: str, arguments: tuple, options: Data) -> Any:
        found = self.env.get_wrapper_attr(name)
        return found(*arguments, **options) if callable(found) else found

    def set_attr(self, name: str, value: Any) -> None:
        self.env.set_wrapper_attr(name, value)

    def close(self) -> None:
        self.env.close()


class WorkerEnvs(VectorEnv):
    """It gives what Gymnasium's SyncVectorEnv would, in arrays that the next step refills. Text parts are None."""

    def __init__(self, script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> None:
        with script.call_env(script.make_env, args) as env:  # the workers need their memory before they start
            self.single_observation_space = env.observation_space
            self.single_action_space = env.action_space
            self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
            self.render_mode = env.render_mode
        self.num_envs = len(seeds)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        table = Table(script, args, self.single_observation_space, self.single_action_space, self.num_envs)
        obs, self.action, self.outcome = table.views()
        self.obs = script.nest(
            self.single_observation_space, map(obs.get, script.leaves(self.single_observation_space))
        )
        self.crew = Crew(script, args, partial(Row, table), seeds, cleanup)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or [None] * self.num_envs
        infos = self.crew.each(Row.reset, {index: (each, options) for index, each in enumerate(seeds)})
        return self.obs, batched_info(infos, self.num_envs)

    def step(self, actions: Any) -> Any:
        for path, array in self.action.items():
            array[:] = reduce(operator.getitem, path, actions)
        infos = self.crew.step()
        return self.obs, *self.outcome, batched_info(infos, self.num_envs)

    def call(self, name: str, *arguments: Any, **options: Any) -> tuple:
        results = self.crew.each(Row.call, dict.fromkeys(range(self.num_envs), (name, arguments, options)))
        return tuple(map(results.get, range(self.num_envs)))

    def get_attr(self, name: str) -> tuple:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each environment."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr got {len(values)} values of {name} for {self.num_envs} environments")
        self.crew.each(Row.set_attr, {index: (name, value) for index, value in enumerate(values)})

    def render(self) -> Any:
        return self.call("render")
