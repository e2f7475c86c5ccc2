"""Games of two players in turns (PettingZoo's AECEnv). A step is the learner's move and the replies to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from onefile_rl.envs.games import Games, Host, Result
from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.script import Args, Data, Script


@dataclass
class Course:
    """How an episode stands."""

    learner: str
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    moves: int = 0  # the learner's
    is_over: bool = False
    player: str = ""  # whose turn it is
    obs: Any = None  # that player's
    mask: Any = None
    shown: Any = None  # the learner's latest observation, terminated, truncated and info


class Board(Host):
    def begin(self, learner: str, seed: int | None) -> Course:
        self.course = Course(learner)
        self.game.reset(seed=seed)
        return self.advance()

    def move(self, action: Any) -> Course:
        self.course.moves += self.course.player == self.course.learner
        self.game.step(action)
        return self.advance()

    def advance(self) -> Course:
        """Read the next turn. A player whose game has ended still has one, in which it is paid and passes."""
        course = self.course
        while self.game.agents:
            course.player = self.game.agent_selection
            obs, reward, terminated, truncated, info = self.game.last()
            course.totals[course.player] += float(reward)
            course.obs = obs
            in_obs = obs.get("action_mask") if isinstance(obs, Mapping) else None
            course.mask = info.get("action_mask") if in_obs is None else in_obs
            if course.player == course.learner:
                course.shown = obs, terminated, truncated, self.kept(info)
                course.is_over = terminated or truncated
            if not (terminated or truncated):
                break
            self.game.step(None)
        return course


class Match:
    """One episode of one game, from the learner's seat."""

    def __init__(self, course: Course, opponent: Any) -> None:
        self.course = course
        self.opponent = opponent
        self.memory: Data = {}  # the opponent's
        self.blunder_rate = torch.rand(()).item()  # the share of its moves that are random
        self.reported = 0.0  # of the learner's total

    @property
    def awaits_opponent(self) -> bool:
        return not self.course.is_over and self.course.player != self.course.learner

    def result(self, time_limit: int | None) -> Result:
        course = self.course
        obs, terminated, truncated, info = course.shown
        if not course.moves:  # what came before its first move is paid with that
            return obs, 0.0, False, False, info
        own = course.totals[course.learner]
        reward = own - self.reported
        self.reported = own
        course.is_over = course.is_over or course.moves == time_limit
        if course.is_over:
            info = dict(info, is_success=own > sum(course.totals.values()) - own)
        return obs, reward, terminated, course.is_over and not terminated, info


class TurnGames(Games):
    """The opponents play random legal moves, until training puts others in `opponents`."""

    def __init__(self, script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> None:
        super().__init__(script, args, Board, seeds, cleanup)
        if len(self.agents) != 2:
            problem = f"self-play needs two players in turns, and {args.env_id} has {len(self.agents)}"
            raise script.UsageError(f"{problem}: use its parallel_env, if it has one")
        self.set_rows(len(seeds), self.common_space("observation"))
        self.actions = script.Actions(self.single_action_space, args)
        self.masks = MaskLayout(script, self.actions, args.env_id) if self.actions.counts else None
        self.opponents: list[Any] = [self.random_moves]  # new matches take them in turn
        self.matches: dict[int, Match] = {}  # by game
        self.seats = [index % 2 for index in range(len(seeds))]  # the learner's
        self.wins: list[bool] = []  # whoever reads it clears it

    def start_matches(self, seeds: Mapping[int, int | None]) -> None:
        """In the games whose indices are given, with the learner in its other seat."""
        for index in seeds:
            self.seats[index] = 1 - self.seats[index]
        arguments = {index: (self.agents[self.seats[index]], seed) for index, seed in seeds.items()}
        for index, course in self.crew.each(Board.begin, arguments).items():
            self.matches[index] = Match(course, self.opponents[index % len(self.opponents)])

    def move(self, actions: Mapping[int, Any]) -> None:
        for index, course in self.crew.each(Board.move, {index: (x,) for index, x in actions.items()}).items():
            self.matches[index].course = course

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        self.start_matches(dict(enumerate(seeds)))
        return self.finish_step()

    def play(self, actions: list[Any]) -> list[Result]:
        over = [index for index, match in self.matches.items() if match.course.is_over]
        self.move({index: action for index, action in enumerate(actions) if index not in over})
        self.start_matches(dict.fromkeys(over))
        results = self.finish_step()
        self.wins += [info["is_success"] for _, _, terminated, truncated, info in results if terminated or truncated]
        return results

    def finish_step(self) -> list[Result]:
        while True:
            courses = {index: match.course for index, match in self.matches.items()}
            without_say = [index for index, course in courses.items() if course.is_over and not course.moves]
            self.start_matches(dict.fromkeys(without_say))
            waiting = defaultdict(list)
            for index, match in self.matches.items():
                if match.awaits_opponent:
                    waiting[match.opponent].append(index)
            if not waiting:
                return [match.result(self.time_limit) for match in self.matches.values()]
            replies: dict[int, Any] = {}
            for opponent, indices in waiting.items():
                actions = self.actions.to_env(opponent([self.matches[index] for index in indices]))
                space = batch_space(self.single_action_space, len(indices))
                replies.update(zip(indices, iterate(space, actions), strict=True))
            self.move(replies)
            self.script.check_signals()

    def legal(self, matches: list[Match]) -> Tensor:
        """The options [N, K, options] of the players whose turn it is."""
        assert self.masks
        masks = [match.course.mask for match in matches]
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
