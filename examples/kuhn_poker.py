"""Kuhn poker, as a small game in turns to copy for your own. Good play needs bluffs, at the right rate.

    python ppo.py --env-id examples.kuhn_poker:KuhnPoker --total-timesteps 150000

Each player antes 1 and gets one of three cards. In turn they pass (0) or bet 1 (1). To pass after a bet is to fold.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

DECISIONS = ["", "0", "1", "01"]  # the moves so far, wherever there is another to make


def observation(card: int, history: str) -> np.ndarray:
    return np.array([card, DECISIONS.index(history) if history in DECISIONS else 0])


def first_player_s_gain(cards: Any, history: str) -> int:
    if history.endswith("10"):  # a fold
        return 1 if history == "10" else -1
    stake = 2 if "1" in history else 1
    return stake if cards[0] > cards[1] else -stake


class KuhnPoker(AECEnv):
    metadata = {"name": "kuhn_poker"}
    possible_agents = ["first", "second"]

    def __init__(self) -> None:
        self.generator = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.MultiDiscrete([3, len(DECISIONS)])

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.cards = self.generator.permutation(3)
        self.history = ""
        self.agents = list(self.possible_agents)
        self.agent_selection = "first"
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> np.ndarray:
        return observation(self.cards[self.possible_agents.index(agent)], self.history)

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.history += str(int(action))
        self.agent_selection = self.possible_agents[len(self.history) % 2]
        if self.history not in DECISIONS:
            gain = first_player_s_gain(self.cards, self.history)
            self.rewards = {"first": gain, "second": -gain}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
