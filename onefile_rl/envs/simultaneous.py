"""Games in which all move at once (PettingZoo's ParallelEnv). Each agent of each game is a row of the batch."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from onefile_rl.envs.games import Games, Result
from onefile_rl.feature import EnvsWrapper
from onefile_rl.script import Args, Data, Envs, Script


class SimultaneousGames(Games):
    """An agent that is out of its game says `terminated` at every step, so that none of those steps is valid."""

    def __init__(self, script: Script, args: Args, count: int, cleanup: ExitStack) -> None:
        super().__init__(script, args, count, cleanup)
        own = self.common_space("observation")
        self.is_dict = isinstance(own, spaces.Dict)
        parts = dict(own.spaces) if isinstance(own, spaces.Dict) else {"observation": own}
        if "agent" in parts:
            raise script.UsageError(f'the key "agent" tells the policy who it is: rename that of {args.env_id}')
        self.adds_state = "state" in args.critic_obs and "state" not in parts
        parts["agent"] = spaces.Discrete(len(self.agents))
        if self.adds_state:
            parts["state"] = self.state_space()
        self.set_rows(count * len(self.agents), spaces.Dict(list(parts.items())))
        own.seed(0)
        self.placeholder = own.sample()  # shown by an agent that is out
        self.playing: list[set] = [set() for _ in self.games]
        self.lengths = [0] * count

    def state_space(self) -> spaces.Space:
        game = self.games[0]
        problem = f"--critic-obs state needs the state() of {self.args.env_id}"
        with self.script.refusing((NotImplementedError, AttributeError), problem, "give it one, or leave the flag out"):
            game.reset(seed=0)
            state = np.asarray(game.state())
        return getattr(game, "state_space", None) or spaces.Box(-np.inf, np.inf, state.shape)

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        return [row for index, seed in enumerate(seeds) for row in self.begin_one(index, seed)]

    def begin_one(self, index: int, seed: int | None = None) -> list[Result]:
        obs, infos = self.games[index].reset(seed=seed)
        self.playing[index] = set()
        self.lengths[index] = 0
        return self.rows(index, obs, {}, {}, {}, infos)

    def play(self, actions: list[Any]) -> list[Result]:
        results = []
        for index, game in enumerate(self.games):
            if not self.playing[index]:
                results += self.begin_one(index)
                continue
            first_row = index * len(self.agents)
            by_agent = dict(zip(self.agents, actions[first_row : first_row + len(self.agents)], strict=True))
            self.lengths[index] += 1
            results += self.rows(index, *game.step({agent: by_agent[agent] for agent in game.agents}))
        return results

    def rows(
        self, index: int, obs: Mapping, rewards: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping
    ) -> list[Result]:
        game = self.games[index]
        shared = {"state": game.state()} if self.adds_state else {}
        was_playing = self.playing[index]
        self.playing[index] = set()
        results = []
        for number, agent in enumerate(self.agents):
            truncated = bool(truncations.get(agent)) or self.lengths[index] == self.time_limit
            terminated = bool(terminations.get(agent)) or (agent not in game.agents and not truncations.get(agent))
            if agent not in obs or (truncated and agent not in was_playing):  # there is nothing to bootstrap from
                terminated = True
            if not (terminated or truncated):
                self.playing[index].add(agent)
            own = obs.get(agent, self.placeholder)
            seen = (dict(own) if self.is_dict else {"observation": own}) | {"agent": number} | shared
            reward = rewards.get(agent, 0.0) if agent in was_playing else 0.0
            results.append((seen, reward, terminated, truncated and not terminated, infos.get(agent, {})))
        return results

    def are_out(self) -> np.ndarray:
        return np.array([agent not in playing for playing in self.playing for agent in self.agents])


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
