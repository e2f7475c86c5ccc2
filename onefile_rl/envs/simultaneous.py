"""Games in which all move at once (PettingZoo's ParallelEnv). Each agent of each game is a row of the batch."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from onefile_rl.envs.games import Games, Host, Result
from onefile_rl.feature import EnvsWrapper
from onefile_rl.script import Args, Data, Envs, Script


def adds_state(args: Args, own: spaces.Space) -> bool:
    """Whether the critic asks for the game's state(), and not for a part of an agent's own observation."""
    return "state" in args.critic_obs and not (isinstance(own, spaces.Dict) and "state" in own.spaces)


class Arena(Host):
    """An agent that is out of its game says `terminated` at every step, so that none of those steps is valid."""

    def __init__(self, script: Script, args: Args, index: int) -> None:
        super().__init__(script, args, index)
        self.agents = list(self.game.possible_agents)
        own = copy.deepcopy(self.game.observation_space(self.agents[0]))
        self.is_dict = isinstance(own, spaces.Dict)
        self.adds_state = adds_state(args, own)
        self.time_limit = args.env_kwargs.get("max_episode_steps")
        own.seed(0)
        self.placeholder = own.sample()  # shown by an agent that is out
        self.playing: set = set()
        self.length = 0

    def begin(self, seed: int | None = None) -> list[Result]:
        obs, infos = self.game.reset(seed=seed)
        self.playing = set()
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
            reward = rewards.get(agent, 0.0) if agent in was_playing else 0.0
            results.append((seen, reward, terminated, truncated and not terminated, self.kept(infos.get(agent, {}))))
        return results


class SimultaneousGames(Games):
    def __init__(self, script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> None:
        super().__init__(script, args, Arena, seeds, cleanup)
        own = self.common_space("observation")
        parts = dict(own.spaces) if isinstance(own, spaces.Dict) else {"observation": own}
        if "agent" in parts:
            raise script.UsageError(f'the key "agent" tells the policy who it is: rename that of {args.env_id}')
        parts["agent"] = spaces.Discrete(len(self.agents))
        if adds_state(args, own):
            parts["state"] = self.state_space()
        self.set_rows(len(seeds) * len(self.agents), spaces.Dict(list(parts.items())))
        self.results: list[Result] = []  # the latest

    def state_space(self) -> spaces.Space:
        game = self.first_game
        problem = f"--critic-obs state needs the state() of {self.args.env_id}"
        with self.script.refusing((NotImplementedError, AttributeError), problem, "give it one, or leave the flag out"):
            game.reset(seed=0)
            state = np.asarray(game.state())
        return getattr(game, "state_space", None) or spaces.Box(-np.inf, np.inf, state.shape)

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        return self.joined(self.crew.each(Arena.begin, {index: (seed,) for index, seed in enumerate(seeds)}))

    def play(self, actions: list[Any]) -> list[Result]:
        size = len(self.agents)
        by_game = {index: (actions[index * size : (index + 1) * size],) for index in range(self.num_games)}
        return self.joined(self.crew.each(Arena.play, by_game))

    def joined(self, by_game: dict[int, list[Result]]) -> list[Result]:
        self.results = [row for index in range(self.num_games) for row in by_game[index]]
        return self.results

    def are_out(self) -> np.ndarray:
        return np.array([terminated or truncated for _, _, terminated, truncated, _ in self.results])


class AgentEpisodes(EnvsWrapper):
    """Leaves out of the records the ends that an agent repeats while it is out."""

    def __init__(self, envs: Envs) -> None:
        super().__init__(envs)
        envs.has_ended = envs.vector.unwrapped.are_out()
        self.were_playing: list[np.ndarray] = []

    def step(self, action: Tensor) -> Data:
        self.were_playing.append(~self.envs.has_ended)
        return self.envs.step(action)

    def take_episodes(self) -> np.ndarray:
        episodes = self.envs.take_episodes()
        were_playing = np.array(self.were_playing).reshape(-1, self.envs.num_envs)
        self.were_playing.clear()
        return episodes[were_playing[episodes["step"], episodes["env"]]]
