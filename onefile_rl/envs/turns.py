"""Games in turns (PettingZoo's AECEnv), for any number of players. Each game is a row of the batch.

The script plays one seat of a game, and the next seat in the next game. A step is its move, and all that follow until
its next turn. `TurnGames.others` makes those moves.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onefile_rl.envs.games import Game, Games, write_observations
from onefile_rl.envs.info import as_number, batch_masks
from onefile_rl.envs.shared_memory import Buffers, SharedArray
from onefile_rl.envs.workers import WorkerPool
from onefile_rl.errors import EnvError
from onefile_rl.protocols import Data

NOBODY = -1  # as a seat
LONGEST_WAIT = 100_000  # moves between two turns of the script's seat

Player = Callable[[np.ndarray], Any]  # from the rows in which it is to move, a batch of actions


class Table(NamedTuple):
    """How the games stand, in shared arrays."""

    turn: Any  # [games]: the seat that is to move, or NOBODY once the game is over
    returns: Any  # [games, seats]
    moves: Any  # [games, seats]
    successes: Any  # [games, seats]: NaN unless the game says
    took_part: Any  # [games, seats]


class TurnGame(Game):
    """`begin` and `move` write the observation of whoever is to move, and return that player's `info`."""

    def __init__(
        self, buffers: Buffers, table: Table, logged: tuple[str, ...], make_game: Callable[[], Any], index: int
    ) -> None:
        rows = slice(index, index + 1)
        super().__init__(buffers, logged, make_game, rows)
        self.turn = table.turn.view()[rows]
        self.returns, self.moves, self.successes, self.took_part = (x.view()[index] for x in table[1:])
        self.seat_of = {player: seat for seat, player in enumerate(self.agents)}

    def begin(self, seed: int | None, learner: int, time_limit: float) -> Data:
        self.env.reset(seed=seed)
        self.learner = learner
        self.time_limit = time_limit
        self.leavers: dict[Any, bool] = {}  # those who have had their last turn, and whether each was truncated
        self.last_info: Data = {}  # the learner's
        self.returns[:] = 0
        self.moves[:] = 0
        self.successes[:] = math.nan
        self.took_part[:] = [player in self.env.agents for player in self.agents]
        return self.advance()

    def move(self) -> Data:
        self.moves[self.turn[0]] += 1
        self.env.step(self.actions()[0])
        for player in self.leavers:  # `last` no longer speaks of them
            self.pay(player, self.env.rewards.get(player, 0))
        return self.advance()

    def advance(self) -> Data:
        """To the next move. A player whose game has ended still has a turn, in which it is paid and passes."""
        game = self.env
        for _ in range(len(self.agents) + 1):
            terminations, truncations = game.terminations, game.truncations
            if all(terminations.get(x, True) or truncations.get(x) for x in game.agents):
                return self.end(is_cut=False)
            player = game.agent_selection
            if not (terminations.get(player, True) or truncations.get(player)):
                return self.show(player)
            if player not in self.leavers:
                self.leave(player, game._cumulative_rewards.get(player, 0))
            game.step(None)
        raise EnvError(f"{player} has finished, but step(None) neither removes it nor passes the turn on")

    def show(self, player: Any) -> Data:
        seat = self.seat_of[player]
        if self.moves[seat] >= self.time_limit and (seat == self.learner or not self.is_learner_playing()):
            return self.end(is_cut=True)
        obs, reward, _, _, info = self.env.last()
        self.leavers.pop(player, None)
        self.pay(player, reward)
        self.turn[0] = seat
        self.took_part[seat] = True
        write_observations(self.obs, slice(None), [obs])
        return self.kept(info)

    def is_learner_playing(self) -> bool:
        """If so, a time limit waits for its turn, whose observation it bootstraps from."""
        game, player = self.env, self.agents[self.learner]
        return self.learner != NOBODY and player in game.agents and not game.terminations[player]

    def pay(self, player: Any, reward: Any) -> None:
        self.returns[self.seat_of[player]] += reward if isinstance(reward, int | float) else as_number(reward)

    def leave(self, player: Any, reward: Any, is_cut: bool = False) -> None:
        game, seat = self.env, self.seat_of[player]
        self.pay(player, reward)
        was_cut = bool(is_cut or game.truncations.get(player)) and not game.terminations.get(player)
        self.leavers[player] = was_cut
        info = game.infos.get(player, {})
        self.successes[seat] = as_number(info.get("is_success", info.get("success")))
        if seat == self.learner:
            self.last_info = self.kept(info)
            self.final_obs = game.observe(player) if was_cut else None  # to bootstrap from

    def end(self, is_cut: bool) -> Data:
        """Pay everyone now, since not every game gives its finished players a last turn."""
        owed, last_rewards = self.env._cumulative_rewards, self.env.rewards
        for player in self.agents:
            if player not in self.leavers:
                self.leave(player, owed.get(player, last_rewards.get(player, 0)), is_cut and player in owed)
        self.turn[0] = NOBODY
        self.truncated[0] = is_cut if self.learner == NOBODY else self.leavers[self.agents[self.learner]]
        if self.learner != NOBODY and self.truncated[0]:
            write_observations(self.obs, slice(None), [self.final_obs])
        return self.last_info


class TurnGames(Games):
    others: Player | None = None  # until a run has an agent, `reset` only seeds the games
    extra_rewards: Callable[[Data], Any] | None = None  # the script adds these to a rollout's, for learning

    def start(self, make_game: Callable[[], Any], seeds: list[int]) -> None:
        shape = len(seeds), len(self.agents)
        table = Table(SharedArray(shape[:1], int), *(SharedArray(shape, dtype) for dtype in (float, int, float, bool)))
        self.table = Table(*(x.view() for x in table))
        self.rows = np.arange(len(seeds))
        self.learner = self.rows % len(self.agents)  # its seat in each game
        self.paid = np.zeros(len(seeds))  # of the learner's return
        self.infos: dict[int, Data] = {}
        holder = partial(TurnGame, self.make_buffers(len(seeds)), table, self.args.log_info)
        self.pool = WorkerPool(self.args, seeds, make_game, holder)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.begin(self.rows, seed or itertools.repeat(None))
        if self.others:
            self.play_until_learner_s_turn(self.others)
        return self.obs, self.batch_info(self.infos)

    def step(self, actions: Any) -> Any:
        assert self.others, "the self-play hook seats the other players"
        was_over = self.table.turn == NOBODY
        self.write_actions(self.rows, actions)
        self.move(self.rows[~was_over])
        self.begin(self.rows[was_over], itertools.repeat(None))
        self.play_until_learner_s_turn(self.others)

        returns = self.table.returns[self.rows, self.learner] * ~was_over  # earlier pay is added to its first move's
        reward, self.paid = returns - self.paid, returns
        is_over = self.table.turn == NOBODY
        truncated = is_over & self.outcome[2]
        return self.obs, reward, is_over & ~truncated, truncated, self.batch_info(self.infos)

    def begin(self, rows: np.ndarray, seeds: Any) -> None:
        """New games, with the learner in its next seat."""
        self.learner[rows] = (self.learner[rows] + 1) % len(self.agents)
        self.paid[rows] = 0
        limit = self.time_limit or math.inf
        arguments = {
            row: (seed, int(self.learner[row]), limit) for row, seed in zip(rows.tolist(), seeds, strict=False)
        }
        self.infos |= self.pool.call("begin", arguments)

    def move(self, rows: np.ndarray) -> None:
        self.infos |= self.pool.call("move", dict.fromkeys(rows.tolist(), ()))

    def play_until_learner_s_turn(self, others: Player) -> None:
        turn = self.table.turn
        for _ in range(LONGEST_WAIT):
            had_no_say = self.rows[(turn == NOBODY) & (self.table.moves[self.rows, self.learner] == 0)]
            waiting = self.rows[(turn != NOBODY) & (turn != self.learner)]
            if len(had_no_say):
                self.begin(had_no_say, itertools.repeat(None))
            elif len(waiting):
                self.write_actions(waiting, others(waiting))
                self.move(waiting)
            else:
                return
        raise EnvError(f"a player has had no turn in {LONGEST_WAIT:,} moves: give max_episode_steps in --env-kwargs")

    def play_out(self, lineups: Sequence[Sequence[Player]], most_moves: int, after_move: Callable[[], Any]) -> Data:
        """A whole game for each lineup, which has a player for each seat. Returns arrays [games, seats]."""
        rounds = []
        for first in range(0, len(lineups), self.num_envs):
            some = lineups[first : first + self.num_envs]
            limit = min(self.time_limit or math.inf, most_moves)
            self.infos |= self.pool.call("begin", dict.fromkeys(range(len(some)), (None, NOBODY, limit)))
            turn = self.table.turn[: len(some)]
            while len(rows := np.flatnonzero(turn != NOBODY)):
                to_move = [some[row][turn[row]] for row in rows.tolist()]
                for player in dict.fromkeys(to_move):
                    own = rows[[each is player for each in to_move]]
                    self.write_actions(own, player(own))
                self.move(rows)
                after_move()
            is_capped = self.outcome[2] & (most_moves < (self.time_limit or math.inf))
            columns = *self.table[1:], is_capped[:, None].repeat(len(self.agents), 1)
            rounds.append([x[: len(some)].copy() for x in columns])
        joined = map(np.concatenate, zip(*rounds, strict=True))
        return dict(zip([*Table._fields[1:], "capped"], joined, strict=True))

    def masks(self, rows: np.ndarray) -> Any:
        """Of the players who are to move in these games. None if the game has no masks."""
        if isinstance(self.obs, Mapping) and "action_mask" in self.obs:
            return select_rows(self.obs["action_mask"], rows)
        masks = [self.infos[row].get("action_mask") for row in rows.tolist()]
        return None if masks[0] is None else batch_masks(masks)


def select_rows(batch: Any, rows: np.ndarray) -> Any:
    if isinstance(batch, dict):
        return {key: select_rows(part, rows) for key, part in batch.items()}
    return tuple(select_rows(part, rows) for part in batch) if isinstance(batch, tuple) else batch[rows]
