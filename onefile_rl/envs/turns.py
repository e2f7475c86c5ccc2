"""Games of two players in turns (PettingZoo's AECEnv). A step is the learner's move and the replies to it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space, iterate

from onefile_rl.envs.games import Game, Games, Result
from onefile_rl.envs.info import batch_masks
from onefile_rl.envs.masks import all_option_counts, join_masks
from onefile_rl.errors import EnvError, UsageError
from onefile_rl.protocols import Args
from onefile_rl.trees import leaves, nest, option_counts


@dataclass
class Position:
    """How an episode stands."""

    learner: str
    returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    moves: int = 0  # the learner's
    is_over: bool = False
    player: str = ""  # whose turn it is
    obs: Any = None  # that player's
    mask: Any = None
    shown: Any = None  # the learner's latest observation, terminated, truncated and info


class TurnGame(Game):
    def begin(self, learner: str, seed: int | None) -> Position:
        self.position = Position(learner)
        self.game.reset(seed=seed)
        return self.advance()

    def move(self, action: Any) -> Position:
        if self.position.player == self.position.learner:
            self.position.moves += 1
        self.game.step(action)
        return self.advance()

    def advance(self) -> Position:
        """Read the next turn. A player whose game has ended still has one, in which it is paid and passes."""
        position = self.position
        for player in self.game.agent_iter(2):
            obs, reward, terminated, truncated, info = self.game.last()
            position.returns[player] += float(reward)
            position.player = player
            position.obs = obs
            position.mask = (obs if isinstance(obs, Mapping) and "action_mask" in obs else info).get("action_mask")
            if player == position.learner:
                position.shown = obs, terminated, truncated, self.kept(info)
                position.is_over = terminated or truncated
            if not (terminated or truncated):
                return position
            self.game.step(None)
        if self.game.agents or not position.is_over:
            raise EnvError("a game must end by giving each player a last turn, in which step(None) removes that player")
        return position


@dataclass
class Match:
    """One episode of one game, from the learner's seat."""

    position: Position
    opponent: Callable[[list["Match"]], Any]  # gives a batch of actions
    opponent_state: Any = None  # what the opponent keeps from move to move
    paid: float = 0.0  # of the learner's return

    def result(self, time_limit: int | None) -> Result:
        position = self.position
        obs, terminated, truncated, info = position.shown
        if not position.moves:  # what came before its first move is paid with that
            return obs, 0.0, False, False, info
        own = position.returns[position.learner]
        reward = own - self.paid
        self.paid = own
        position.is_over = position.is_over or position.moves == time_limit
        if position.is_over:
            info = dict(info, is_success=own > sum(position.returns.values()) - own)
        return obs, reward, terminated, position.is_over and not terminated, info


class TurnGames(Games):
    """The opponents play random legal moves, until training puts others in `opponents`."""

    def __init__(self, args: Args, example: Any) -> None:
        if len(example.possible_agents) != 2:
            problem = f"self-play needs two players in turns, and {args.env_id} has {len(example.possible_agents)}"
            raise UsageError(f"{problem}: use its parallel_env, if it has one")
        super().__init__(args, example)
        self.make_one = TurnGame
        self.counts = all_option_counts(self.single_action_space)
        self.opponents: list[Callable] = [self.random_moves]  # the games take them in turn
        self.matches: dict[int, Match] = {}  # by game
        self.seats: dict[int, int] = {}  # the learner's, by game

    def begin(self, seeds: Sequence[Any]) -> list[Result]:
        if seeds[0] is not None:
            (self.np_random,) = np.random.default_rng(seeds).spawn(1)  # apart from the games' own generators
        self.start_matches(dict(enumerate(seeds)))
        return self.finish_step()

    def play(self, actions: list[Any]) -> list[Result]:
        over = [index for index, match in self.matches.items() if match.position.is_over]
        self.move({index: action for index, action in enumerate(actions) if index not in over})
        self.start_matches(dict.fromkeys(over))
        return self.finish_step()

    def start_matches(self, seeds: Mapping[int, int | None]) -> None:
        """In the games whose indices are given, with the learner in its other seat."""
        for index in seeds:
            self.seats[index] = 1 - self.seats.get(index, index % 2)
        arguments = {index: (self.agents[self.seats[index]], seed) for index, seed in seeds.items()}
        for index, position in self.pool.call("begin", arguments).items():
            self.matches[index] = Match(position, self.opponents[index % len(self.opponents)])

    def move(self, actions: Mapping[int, Any]) -> None:
        for index, position in self.pool.call("move", {index: (x,) for index, x in actions.items()}).items():
            self.matches[index].position = position

    def finish_step(self) -> list[Result]:
        """Let the opponents move, until each game is over or it is the learner's turn."""
        while True:
            waiting = defaultdict(list)
            for index in self.matches:
                while self.matches[index].position.is_over and not self.matches[index].position.moves:
                    self.start_matches({index: None})  # the learner had no say in that one
                match = self.matches[index]
                if not match.position.is_over and match.position.player != match.position.learner:
                    waiting[match.opponent].append(index)
            if not waiting:
                return [match.result(self.time_limit) for match in self.matches.values()]
            replies: dict[int, Any] = {}
            for opponent, indices in waiting.items():
                actions = opponent([self.matches[index] for index in indices])
                replies.update(zip(indices, iterate(self.action_space, actions), strict=True))
            self.move(replies)

    def legal(self, matches: list[Match]) -> np.ndarray:
        """The options [N, options] of the players whose turn it is. Without a mask, all are legal."""
        size = sum(self.counts)
        masks = batch_masks([np.ones(size) if x.position.mask is None else x.position.mask for x in matches])
        is_joined = masks.shape == (len(matches), size)
        return masks > 0 if is_joined else join_masks(masks, self.single_action_space, len(matches))

    def random_choices(self, legal: np.ndarray) -> list[np.ndarray]:
        """For each discrete choice, the indices [N] of legal options."""
        scores = (1 + self.np_random.random(legal.shape)) * legal
        bounds = itertools.pairwise([0, *itertools.accumulate(self.counts)])
        return [scores[:, first:end].argmax(-1) for first, end in bounds]

    def random_moves(self, matches: list[Match]) -> Any:
        choices = iter(self.random_choices(self.legal(matches)))
        parts = []
        for space in leaves(self.single_action_space).values():
            if isinstance(space, Box):
                batch = batch_space(space, len(matches))
                batch.seed(int(self.np_random.integers(2**31)))
                parts.append(batch.sample())
            else:
                indices = np.column_stack([next(choices) for _ in option_counts(space)]).reshape(-1, *space.shape)
                parts.append((indices + getattr(space, "start", 0)).astype(space.dtype))
        return nest(self.single_action_space, iter(parts))
