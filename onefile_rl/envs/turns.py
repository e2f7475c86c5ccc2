"""Games of two players in turns (PettingZoo's AECEnv). A step is the learner's move and the replies to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from onefile_rl.envs.games import Games, Result
from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.script import Args, Data, Script


class Match:
    """One episode of one game, from the learner's seat."""

    def __init__(self, game: Any, learner: str, opponent: Any, seed: int | None) -> None:
        self.game = game
        self.learner = learner
        self.opponent = opponent
        self.memory: Data = {}  # the opponent's
        self.blunder_rate = torch.rand(()).item()  # the share of its moves that are random
        self.totals: dict[str, float] = defaultdict(float)
        self.reported = 0.0  # of the learner's total
        self.moves = 0  # the learner's
        self.is_over = False
        game.reset(seed=seed)
        self.advance()

    @property
    def awaits_opponent(self) -> bool:
        return not self.is_over and self.game.agent_selection != self.learner

    def move(self, action: Any) -> None:
        self.moves += self.game.agent_selection == self.learner
        self.game.step(action)
        self.advance()

    def advance(self) -> None:
        """Read the next turn. A player whose game has ended still has one, in which it is paid and passes."""
        while self.game.agents:
            player = self.game.agent_selection
            self.obs, reward, terminated, truncated, self.info = self.game.last()
            self.totals[player] += float(reward)
            if player == self.learner:
                self.shown = self.obs, terminated, truncated, self.info
                self.is_over = terminated or truncated
            if not (terminated or truncated):
                return
            self.game.step(None)

    def mask(self) -> Any:
        """Of the player whose turn it is."""
        in_obs = self.obs.get("action_mask") if isinstance(self.obs, Mapping) else None
        return self.info.get("action_mask") if in_obs is None else in_obs

    def result(self, time_limit: int | None) -> Result:
        obs, terminated, truncated, info = self.shown
        if not self.moves:  # what came before its first move is paid with that
            return obs, 0.0, False, False, info
        own = self.totals[self.learner]
        reward = own - self.reported
        self.reported = own
        self.is_over = self.is_over or self.moves == time_limit
        if self.is_over:
            info = dict(info, is_success=own > sum(self.totals.values()) - own)
        return obs, reward, terminated, self.is_over and not terminated, info


class TurnGames(Games):
    """The opponents play random legal moves, until training puts others in `opponents`."""

    def __init__(self, script: Script, args: Args, count: int, cleanup: ExitStack) -> None:
        super().__init__(script, args, count, cleanup)
        if len(self.agents) != 2:
            problem = f"self-play needs two players in turns, and {args.env_id} has {len(self.agents)}"
            raise script.UsageError(f"{problem}: use its parallel_env, if it has one")
        self.set_rows(count, self.common_space("observation"))
        self.actions = script.Actions(self.single_action_space, args)
        self.masks = MaskLayout(script, self.actions, args.env_id) if self.actions.counts else None
        self.opponents: list[Any] = [self.random_moves]  # new matches take them in turn
        self.matches: list[Match] = []
        self.seats = list(range(count))
        self.wins: list[bool] = []  # whoever reads it clears it

    def new_match(self, index: int, seed: int | None = None) -> Match:
        self.seats[index] += 1
        opponent = self.opponents[index % len(self.opponents)]
        return Match(self.games[index], self.agents[self.seats[index] % 2], opponent, seed)

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        self.matches = [self.new_match(index, seed) for index, seed in enumerate(seeds)]
        return self.finish_step()

    def play(self, actions: list[Any]) -> list[Result]:
        for index, action in enumerate(actions):
            if self.matches[index].is_over:
                self.matches[index] = self.new_match(index)
            else:
                self.matches[index].move(action)
        results = self.finish_step()
        self.wins += [info["is_success"] for _, _, terminated, truncated, info in results if terminated or truncated]
        return results

    def finish_step(self) -> list[Result]:
        while True:
            for index, match in enumerate(self.matches):
                if match.is_over and not match.moves:  # the learner had no say in it
                    self.matches[index] = self.new_match(index)
            waiting = defaultdict(list)
            for match in self.matches:
                if match.awaits_opponent:
                    waiting[match.opponent].append(match)
            if not waiting:
                return [match.result(self.time_limit) for match in self.matches]
            for opponent, matches in waiting.items():
                space = batch_space(self.single_action_space, len(matches))
                for match, action in zip(matches, iterate(space, self.actions.to_env(opponent(matches))), strict=True):
                    match.move(action)
            self.script.check_signals()

    def legal(self, matches: list[Match]) -> Tensor:
        """The options [N, K, options] of the players whose turn it is."""
        assert self.masks
        masks = [match.mask() for match in matches]
        if all(type(mask) is np.ndarray for mask in masks):
            return self.masks.legal(np.stack(masks), len(matches))[0]
        return self.masks.legal(np.fromiter(masks, object), len(matches))[0]  # where there is none, all are legal

    def random_moves(self, matches: list[Match]) -> Tensor:
        amounts = 2 * torch.rand(len(matches), self.actions.dims) - 1
        if not self.masks:
            return amounts
        legal = self.legal(matches)
        choices = ((1 + torch.rand(legal.shape)) * legal).argmax(-1)
        return torch.cat([choices, amounts], -1)
