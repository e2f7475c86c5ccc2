"""What both kinds of PettingZoo game share, as a vector environment that resets on the next step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from onefile_rl.envs.info import as_number, batch_infos, named_numbers
from onefile_rl.envs.workers import WorkerPool
from onefile_rl.errors import EnvError, UsageError
from onefile_rl.protocols import Args, Data

Result = tuple[Any, float, bool, bool, Data]  # one row's observation, reward, terminated, truncated and info


class Game:
    """One game, in whichever process steps it. What a subclass's methods return must be fit to pickle."""

    def __init__(self, logged: tuple[str, ...], make_game: Callable[[], Any], index: int) -> None:
        self.env = self.game = make_game()
        self.logged = logged

    def kept(self, info: Mapping) -> Data:
        """Of one agent's `info`: its numbers, the nested ones that --log-info names, and any action mask."""
        numbers = {key: as_number(x) for key, x in info.items() if key != "action_mask"}
        kept: Data = numbers | named_numbers(info, self.logged)
        return kept | {"action_mask": info["action_mask"]} if "action_mask" in info else kept

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class Games(VectorEnv):
    """It reads the spaces from an example, and makes its games in `start`. A subclass gives `begin` and `play`."""

    make_one: Callable[..., Game]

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
            if other != first:
                problem = f"the agents of {self.args.env_id} share a policy, but have {first!s:.200} and {other!s:.200}"
                raise UsageError(f"{problem}: give a function that wraps the game in SuperSuit's {padding}")
        return first

    def start(self, make_game: Callable[[], Any], seeds: list[int]) -> None:
        self.num_games = len(seeds)
        self.num_envs = len(seeds) * self.metadata.get("num_agents", 1)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.pool = WorkerPool(self.args, seeds, make_game, partial(self.make_one, self.args.log_info))

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        raise NotImplementedError

    def play(self, actions: list[Any]) -> list[Result]:
        raise NotImplementedError

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, _, terminated, truncated, info = self.batch(self.begin(seed or [None] * self.num_games))
        return obs, info | {"is_absent": terminated | truncated}

    def step(self, actions: Any) -> Any:
        return self.batch(self.play(list(iterate(self.action_space, actions))))

    def render(self) -> Any:
        return list(self.pool.call("render", {0: ()}).values())

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def batch(self, results: list[Result]) -> tuple:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        info = batch_infos(dict(enumerate(infos)), len(infos))
        for name in info.keys() - {"action_mask", "is_success", "success", "lives"}:  # a rollout may keep the others
            info[f"_{name}"] = ~np.isnan(info[name])  # so they are as in Gymnasium: 0 where this flag is off
            info[name][~info[f"_{name}"]] = 0
        outcome = np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)
        return self.stack(observations), *outcome, info

    def stack(self, observations: Sequence[Any]) -> Any:
        space = self.single_observation_space
        empty: Any = create_empty_array(space, len(observations))
        try:
            return concatenate(space, observations, empty)
        except (TypeError, ValueError, LookupError) as error:
            raise EnvError(f"an observation does not fit {space!s:.200} ({error})") from error
