"""Games in which all move at once (PettingZoo's ParallelEnv). Each agent of each game is a row of the batch."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from onefile_rl.envs.games import Game, Games, Result
from onefile_rl.envs.info import as_number
from onefile_rl.errors import UsageError
from onefile_rl.protocols import Args


class SimultaneousGames(Games):
    """An agent observes its own index as "agent" too and, for --critic-obs state, the game's `state()`."""

    def __init__(self, args: Args, example: Any) -> None:
        super().__init__(args, example)
        own = self.single_observation_space
        parts = dict(own.spaces) if isinstance(own, spaces.Dict) else {"observation": own}
        if "agent" in parts:
            raise UsageError(f'the key "agent" tells the policy who it is: rename that of {args.env_id}')
        parts["agent"] = spaces.Discrete(len(self.agents))
        adds_state = "state" in args.critic_obs and "state" not in parts
        if adds_state:
            parts["state"] = self.state_space(example)
        self.single_observation_space = spaces.Dict(list(parts.items()))
        self.metadata["num_agents"] = len(self.agents)
        self.make_one = partial(SimultaneousGame, adds_state=adds_state, time_limit=self.time_limit)

    def state_space(self, game: Any) -> spaces.Space:
        game.reset(seed=0)
        try:
            shape = np.shape(game.state())
        except (NotImplementedError, AttributeError) as error:
            problem = f"--critic-obs state needs the state() of {self.args.env_id}"
            raise UsageError(f"{problem}: give it one, or leave the flag out") from error
        return getattr(game, "state_space", None) or spaces.Box(-np.inf, np.inf, shape)

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        return self.call_all("begin", seeds)

    def play(self, actions: list[Any]) -> list[Result]:
        size = len(self.agents)
        return self.call_all("play", [actions[first : first + size] for first in range(0, len(actions), size)])

    def call_all(self, method: str, arguments: Sequence[Any]) -> list[Result]:
        by_game = self.pool.call(method, {index: (x,) for index, x in enumerate(arguments)})
        return [row for index in range(self.num_games) for row in by_game[index]]


class SimultaneousGame(Game):
    """An agent that is out of its game says `terminated` at every step, so that none of those steps is valid."""

    def __init__(self, *arguments: Any, adds_state: bool, time_limit: int | None) -> None:
        super().__init__(*arguments)
        self.adds_state = adds_state
        self.time_limit = time_limit
        self.agents = list(self.game.possible_agents)
        own = copy.deepcopy(self.game.observation_space(self.agents[0]))
        own.seed(0)
        self.placeholder = own.sample()  # shown by an agent that is out
        self.is_dict = isinstance(own, spaces.Dict)

    def begin(self, seed: int | None = None) -> list[Result]:
        obs, infos = self.game.reset(seed=seed)
        self.playing: set = set()
        self.length = 0
        return self.rows(obs, {}, {}, {}, infos)

    def play(self, actions: list[Any]) -> list[Result]:
        if not self.playing:
            return self.begin()
        by_agent = dict(zip(self.agents, actions, strict=True))
        self.length += 1
        return self.rows(*self.game.step({agent: by_agent[agent] for agent in self.game.agents}))

    def rows(
        self, obs: Mapping, rewards: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping
    ) -> list[Result]:
        game = self.game
        shared = {"state": game.state()} if self.adds_state else {}
        was_playing = self.playing
        self.playing = set()
        results = []
        for number, agent in enumerate(self.agents):
            truncated = bool(truncations.get(agent)) or self.length == self.time_limit
            terminated = bool(terminations.get(agent)) or (agent not in game.agents and not truncations.get(agent))
            if agent not in obs or (truncated and agent not in was_playing):  # there is nothing to bootstrap from
                terminated = True
            if not (terminated or truncated):
                self.playing.add(agent)
            own = obs.get(agent, self.placeholder)
            seen = (dict(own) if self.is_dict else {"observation": own}) | {"agent": number} | shared
            reward = as_number(rewards.get(agent, 0.0)) if agent in was_playing else 0.0
            results.append((seen, reward, terminated, truncated and not terminated, self.kept(infos.get(agent, {}))))
        return results
