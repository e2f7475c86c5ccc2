"""PettingZoo games whose right records are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel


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


class Crowd(ParallelEnv):
    """The first `playing` agents play for `length` steps. At the last, even ones earn 5 and odd ones `odd_pay`."""

    metadata = {}

    def __init__(self, size=20, playing=None, length=1, odd_pay=-5, blind=False):
        self.possible_agents = list(range(size))
        self.playing, self.length, self.odd_pay, self.blind = playing, length, odd_pay, blind

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self.possible_agents[: self.playing]
        return self.show(self.agents), {}

    def show(self, agents):
        return {agent: np.zeros(1, np.float32) for agent in agents[self.blind and self.t == 1 :]}

    def step(self, actions):
        self.t += 1
        is_over = self.t == self.length
        self.agents = [] if is_over else self.agents
        rewards = {agent: is_over * (self.odd_pay if agent % 2 else 5) for agent in actions}
        return self.show(list(actions)), rewards, dict.fromkeys(actions, is_over), {}, {}


class Scout(Crowd):
    """If agent 0 leaves at the first step, by the action 1, both are paid 1 at the last. Otherwise they get 0.2."""

    def __init__(self, length=3):
        super().__init__(size=2, length=length)

    def step(self, actions):
        self.t += 1
        if self.t == 1 and actions[0] == 1:
            self.agents = [1]
        pay = (self.t == self.length) * (0.2 if 0 in self.agents else 1)
        self.agents = self.agents * (self.t < self.length)
        ends = {agent: agent not in self.agents for agent in actions}
        return self.show(list(actions)), dict.fromkeys(self.possible_agents, pay), ends, {}, {}

    def show(self, agents):
        return {agent: np.float32([self.t > 0]) for agent in agents}


class Fragile(Relay):
    """As in Multiwalker, there is no state once the game has ended."""

    def step(self, actions):
        obs, rewards, terminated, truncated, infos = super().step(actions)
        return obs, rewards, {agent: x or truncated[agent] for agent, x in terminated.items()}, {}, infos

    def state(self):
        assert self.agents
        return super().state()


class Turns(AECEnv):
    """A subclass gives `shown(player)`, and `play(player, action)` as the rewards and the next player, if any."""

    metadata = {"render_fps": 5}
    render_mode = None
    possible_agents = ["first", "second"]

    def __init__(self, render_mode=None):
        pass

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def reset(self, seed=None, options=None):
        self.rng = getattr(self, "rng", None) if seed is None else np.random.default_rng(seed)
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


class Gambit(Turns):
    """The first player takes a draw (0), or a gambit that wins unless the other replies 2, 0 and 1."""

    def shown(self, player):
        return self.t, [1, 1, self.t > 0]

    def play(self, player, action):
        self.t += 1
        is_refuted = self.t > 1 and action == [2, 0, 1][self.t - 2]
        if (self.t == 1 and action == 1) or (is_refuted and self.t < 4):
            return {"first": 0, "second": 0}, "second"
        gain = 0 if self.t == 1 else -1 if is_refuted else 1
        return {"first": gain, "second": -gain}, None


class Signal(Turns):
    """The first player sees one of three cards and says a word. Both earn 1 if the second then names the card."""

    def shown(self, player):
        if self.t == 0:
            self.t, self.card = 1, self.rng.integers(3)
        return self.card if self.t == 1 else 3 + self.word, [1, 1, 1]

    def play(self, player, action):
        if player == "first":
            self.t, self.word = 2, action
            return dict.fromkeys(self.agents, 0), "second"
        return dict.fromkeys(self.agents, float(action == self.card)), None


class Bargain(Turns):
    """Three players each stop (0), or go on (1). The last to go on gains by it, but the second then loses.

    So the third would go on, the second stops, and the first goes on: the equilibrium pays 2, 3 and 0.
    """

    possible_agents = ["first", "second", "third"]
    PAY = [(1, 0, 0), (2, 3, 0), (4, 4, 1), (0, 1, 2)]

    def shown(self, player):
        is_waiting = player != self.agent_selection
        return self.t, [not is_waiting, not is_waiting, 0]

    def play(self, player, action):
        self.t += action
        if action == 1 and self.t < 3:
            return dict.fromkeys(self.agents, 0), self.agents[self.t]
        return dict(zip(self.agents, self.PAY[self.t], strict=True)), None


class Circle(Turns):
    """Three players each name a number, and all earn 1 for each that names its own index."""

    possible_agents = Bargain.possible_agents

    def shown(self, player):
        return self.t, [player == self.agent_selection] * 3

    def play(self, player, action):
        self.t += 1
        return dict.fromkeys(self.agents, float(action == self.t - 1)), [*self.agents, None][self.t]


def converted_circle():
    return turn_based_aec_to_parallel(Circle())


class Farewell(Turns):
    """Move t pays all three 10 ** t. The first player leaves after its move, and two more follow.

    With `ending`, the last move leaves all players in `agents` for ever, or removes them at once.
    """

    possible_agents = Bargain.possible_agents

    def __init__(self, ending="usual"):
        self.ending = ending

    def shown(self, player):
        return self.t, [1, 1, 1]

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            return None if self.ending == "stay" and self.t == 3 else self._was_dead_step(action)
        self._cumulative_rewards[player] = 0
        self.rewards = dict.fromkeys(self.possible_agents, 10**self.t)
        for agent in self.agents:
            self._cumulative_rewards[agent] += self.rewards[agent]
        self.t += 1
        self.terminations = {agent: agent == "first" or self.t == 3 for agent in self.agents}
        self.agent_selection = self.possible_agents[self.t % 3]
        self._deads_step_first()
        if self.ending == "vanish" and self.t == 3:
            self.agents = []
