"""An agent at the table of a game in turns, in the seats that the script does not play itself."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from onefile_rl.envs.turns import TurnGames
from onefile_rl.protocols import Agent, Args, Data
from onefile_rl.trees import key_of


class AgentPlayer:
    """It has a memory for each seat of each game."""

    def __init__(self, agent: Agent, games: TurnGames, args: Args, greedy: bool = False) -> None:
        self.agent = agent
        self.games = games
        self.obeys_masks = args.mask_actions and bool(agent.actions.counts)
        self.greedy = greedy
        self.device = agent.actions.zero.device
        self.widest_float = agent.reward_scaler.statistics.moments.dtype  # Apple's GPUs have no float64
        self.has_memory = bool(agent.initial_state(1) or args.action_momentum)
        self.memory: Data = {}

    @torch.inference_mode()
    def __call__(self, rows: np.ndarray) -> Any:
        games = self.games
        seats = games.table.turn[rows]
        step: Data = {"obs": {key_of(path): self.tensor(x[rows]) for path, x in games.obs_parts.items()}, "state": {}}
        if self.obeys_masks and (masks := games.masks(rows)) is not None:
            step["legal"] = self.agent.actions.legal(masks, len(rows))
        slots = self.tensor(rows * len(games.agents) + seats)
        step["start"] = self.tensor(games.table.moves[rows, seats] == 0)
        self.memory = self.memory or self.blank_memory(games.table.moves.size)
        step |= tree_map(lambda x: x[slots], self.memory)

        policy, _, state = self.agent(step)
        action = policy.mode if self.greedy else policy.sample()
        if self.has_memory:
            tree_map(
                lambda kept, new: kept.index_copy_(0, slots, new), self.memory, dict(last_action=action, state=state)
            )
        return self.agent.actions(action, lambda x: x.cpu().numpy())

    def blank_memory(self, count: int) -> Data:
        memory = dict(last_action=self.agent.actions.zero.expand(count, -1), state=self.agent.initial_state(count))
        return tree_map(lambda x: x.contiguous().clone(), memory)

    def tensor(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(self.device, self.widest_float if x.dtype == np.float64 else None)
