"""PettingZoo games whose right records are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Relay(ParallelEnv):
    """Agent i leaves after i + 1 steps, and each of its steps pays 10 ** i. The last is cut off by a time limit.

    With `coded`, a step pays 1 instead, for the action i. With `late`, the first agent joins after a step.
    """

    metadata = {"render_fps": 5}
    possible_agents = ["a", "b", "c"]

    def __init__(self, coded=False, masked=False, late=False, odd=False, render_mode=None):
        self.coded, self.masked, self.late, self.odd = coded, masked, late, odd

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1 + (self.odd and agent == "b"),))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([self.t, len(self.agents)], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self.possible_agents[self.late :]
        return self.show(self.agents)

    def show(self, agents):
        masks = {agent: {"action_mask": np.arange(3) != self.t % 3} if self.masked else {} for agent in agents}
        return {agent: np.array([self.t], np.float32) for agent in agents}, masks

    def step(self, actions):
        assert list(actions) == self.agents, "only those that play may act"
        assert not self.masked or self.t % 3 not in actions.values(), "an illegal action"
        self.t += 1
        numbers = {agent: self.possible_agents.index(agent) for agent in actions}
        rewards = {agent: float(actions[agent] == i if self.coded else 10**i) for agent, i in numbers.items()}
        ends = {agent: self.t > i for agent, i in numbers.items()}
        joining = ["a"] * (self.late and self.t == 1)
        obs, infos = self.show([*self.agents, *joining])
        self.agents = joining + [agent for agent in self.agents if not ends[agent]]
        terminated = {agent: end and agent != "c" for agent, end in ends.items()}
        return obs, rewards, terminated, {agent: end and agent == "c" for agent, end in ends.items()}, infos

    def render(self):
        return np.full((16, 16, 3), 50 * self.t, np.uint8)


class Turns(AECEnv):
    """A subclass gives `shown(player)`, and `play(player, action)` as the rewards and the next player, if any."""

    metadata = {"render_fps": 5}
    possible_agents = ["first", "second"]

    def __init__(self, render_mode=None):
        pass

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = list(self.possible_agents), "first", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        number, mask = self.shown(agent)
        return {"observation": number, "action_mask": np.array(mask, np.int8)}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            return self._was_dead_step(action)
        assert self.shown(player)[1][action], "an illegal move"
        self._cumulative_rewards[player] = 0
        self.rewards, following = self.play(player, action)
        self.terminations = dict.fromkeys(self.agents, following is None)
        self.agent_selection = following or player
        self._accumulate_rewards()

    def render(self):
        return np.full((16, 16, 3), 20 * self.t, np.uint8)


class Ledger(Turns):
    """Five moves, of which the second player makes the 2nd and the 3rd. Move t pays them 10 ** t and -2 * 10 ** t."""

    def shown(self, player):
        return self.t + 6 * (player == "second"), np.arange(3) != self.t % 3

    def play(self, player, action):
        rewards = {"first": 10**self.t, "second": -2 * 10**self.t}
        self.t += 1
        return rewards, [None, "second", "second", "first", "first", None][self.t]


class Nim(Turns):
    """Take one to three of ten stones. Whoever takes the last wins, so a good move leaves a multiple of four."""

    def shown(self, player):
        return 10 - self.t, np.arange(3) < 10 - self.t

    def play(self, player, action):
        self.t += action + 1
        (other,) = set(self.agents) - {player}
        return ({player: 1, other: -1}, None) if self.t == 10 else ({player: 0, other: 0}, other)
