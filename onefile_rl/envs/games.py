"""What both kinds of PettingZoo game share, as a vector environment that resets on the next step."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from onefile_rl.envs.info import as_number, batch_infos, named_numbers
from onefile_rl.envs.shared_memory import Buffers
from onefile_rl.envs.workers import WorkerPool
from onefile_rl.errors import EnvError, UsageError
from onefile_rl.protocols import Args, Data
from onefile_rl.trees import key_of, leaves, nest


class Game:
    """One game, in whichever process steps it. It reads and writes its rows of the shared buffers."""

    def __init__(self, buffers: Buffers, logged: tuple[str, ...], make_game: Callable[[], Any], rows: slice) -> None:
        self.env = make_game()
        self.agents = list(self.env.possible_agents)
        self.logged = logged
        self.action_space = buffers.spaces[1]
        obs, action, outcome = buffers.views()
        self.obs = {path: x[rows] for path, x in obs.items()}
        self.action = {path: x[rows] for path, x in action.items()}
        self.reward, self.terminated, self.truncated = (x[rows] for x in outcome)

    def actions(self) -> Sequence[Any]:
        """One for each row. They are copies, as a game may keep them."""
        parts = [list(x.copy()) for x in self.action.values()]
        if () in self.action:  # the space is not nested
            return parts[0]
        return [nest(self.action_space, iter(row)) for row in zip(*parts, strict=True)]

    def kept(self, info: Mapping) -> Data:
        """Of one agent's `info`: its numbers, the nested ones that --log-info names, and any action mask."""
        numbers = {key: as_number(x) for key, x in info.items() if key != "action_mask"}
        kept: Data = numbers | named_numbers(info, self.logged) if self.logged else numbers
        return kept | {"action_mask": info["action_mask"]} if "action_mask" in info else kept

    def render(self) -> Any:
        return self.env.render()


def write_observations(parts: dict[tuple, np.ndarray], rows: Any, observations: list[Any]) -> None:
    for path, array in parts.items():
        try:
            x = np.array([reduce(getitem, path, obs) for obs in observations] if path else observations)
            if x.shape[1:] != array.shape[1:] or not np.can_cast(x.dtype, array.dtype, "same_kind"):
                raise ValueError(f"it is {x.dtype} of the shape {x.shape[1:]}")
        except (TypeError, ValueError, LookupError) as error:
            wanted = f"{array.dtype} of the shape {array.shape[1:]}"
            raise EnvError(f"the observation {key_of(path)} does not fit {wanted} ({error!s:.200})") from error
        array[rows] = x


class Games(VectorEnv):
    """It reads the spaces from an example, and makes its games in `start`."""

    pool: WorkerPool

    def __init__(self, args: Args, example: Any) -> None:
        self.args = args
        self.agents = list(example.possible_agents)
        self.time_limit = args.env_kwargs.get("max_episode_steps")
        self.single_observation_space = self.common_space(example.observation_space, "pad_observations_v0")
        self.single_action_space = self.common_space(example.action_space, "pad_action_space_v0")
        fps = getattr(example, "metadata", {}).get("render_fps", 15)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_fps": fps}

    def common_space(self, space_of: Callable[[Any], Space], padding: str) -> Space:
        first, *others = map(space_of, self.agents)
        for other in others:
            if other is not first and other != first:
                problem = f"the agents of {self.args.env_id} share a policy, but have {first!s:.200} and {other!s:.200}"
                raise UsageError(f"{problem}: give a function that wraps the game in SuperSuit's {padding}")
        return first

    def start(self, make_game: Callable[[], Any], seeds: list[int]) -> None:
        raise NotImplementedError

    def make_buffers(self, rows: int) -> Buffers:
        self.num_envs = rows
        self.observation_space = batch_space(self.single_observation_space, rows)
        self.action_space = batch_space(self.single_action_space, rows)
        buffers = Buffers(self.single_observation_space, self.single_action_space, rows)
        self.obs_parts, self.action, self.outcome = buffers.views()
        self.obs = nest(self.single_observation_space, map(self.obs_parts.get, leaves(self.single_observation_space)))
        return buffers

    def write_actions(self, rows: Any, actions: Any) -> None:
        for path, array in self.action.items():
            array[rows] = reduce(getitem, path, actions)

    def batch_info(self, infos: Mapping[int, Data]) -> Data:
        info = batch_infos(infos, self.num_envs)
        for name in info.keys() - {"action_mask", "is_success", "success", "lives"}:  # a rollout may keep the others
            info[f"_{name}"] = ~np.isnan(info[name])  # so they are as in Gymnasium: 0 where this flag is off
            info[name][~info[f"_{name}"]] = 0
        return info

    def render(self) -> Any:
        return list(self.pool.call("render", {0: ()}).values())

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
