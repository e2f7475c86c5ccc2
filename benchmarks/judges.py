"""Exact or strong opponents for a loaded policy: in tic-tac-toe, Kuhn poker and Connect Four."""

import functools
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the examples are not installed
from examples.kuhn_poker import DECISIONS, first_player_s_gain, observation

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def lines_that_beat(policy: Any, seat: int) -> int:
    """How many of all the ways to play tic-tac-toe win against the policy's likeliest moves."""

    @functools.cache
    def count(own: frozenset, other: frozenset, is_its_turn: bool) -> int:
        free = set(range(9)) - own - other
        if any(other.issuperset(line) for line in LINES):
            return 1
        if not free or any(own.issuperset(line) for line in LINES):
            return 0
        if not is_its_turn:
            return sum(count(own, other | {square}, True) for square in free)
        planes = np.array([[x in own, x in other] for x in range(9)], np.int8)
        mask = np.array([x in free for x in range(9)], np.int8)
        move = policy({"observation": planes.reshape(3, 3, 2), "action_mask": mask})
        return count(own | {int(move)}, other, False)

    return count(frozenset(), frozenset(), seat == 0)


def chances_of_betting(policy: Any) -> dict[tuple[int, str], float]:
    states = itertools.product(range(3), DECISIONS)
    return {state: policy.distribution(observation(*state)).log_probs[0, 0, 1].exp().item() for state in states}


def exploitability(bets: dict[tuple[int, str], float]) -> float:
    """In Kuhn poker: what a best response gains in a game, on average over the two seats."""

    def best_response(seat: int, card: int, history: str, reach: dict[int, float]) -> float:
        """`reach` is the chance of each of the policy's cards together with its moves so far."""
        if history not in DECISIONS:
            deals = {other: (card, other) if seat == 0 else (other, card) for other in reach}
            return (-1) ** seat * sum(reach[other] * first_player_s_gain(deals[other], history) for other in reach)
        if len(history) % 2 == seat:
            return max(best_response(seat, card, history + move, reach) for move in "01")
        betting = {other: chance * bets[other, history] for other, chance in reach.items()}
        passing = {other: chance - betting[other] for other, chance in reach.items()}
        return best_response(seat, card, history + "0", passing) + best_response(seat, card, history + "1", betting)

    starts = itertools.product(range(2), range(3))
    return sum(best_response(seat, card, "", {x: 1 / 6 for x in range(3) if x != card}) for seat, card in starts) / 2


# Connect Four's board is a number with 7 bits for each column, from the bottom up.
def has_four(pieces: int) -> bool:
    pairs = [(pieces & pieces >> step, step) for step in (1, 6, 7, 8)]
    return any(two & two >> 2 * step for two, step in pairs)


def drops(taken: int) -> dict[int, int]:
    """The bit that a piece would take, by column."""
    return {x: (taken + (1 << 7 * x)) & ~taken & 63 << 7 * x for x in range(7) if not taken >> 7 * x + 5 & 1}


def negamax(own: int, other: int, depth: int, alpha: float, beta: float) -> float:
    """For the player to move. Only wins and losses have a value, and earlier ones a larger one."""
    if has_four(other):
        return -1 - depth
    if not depth or not (moves := drops(own | other)):
        return 0
    for bit in moves.values():
        alpha = max(alpha, -negamax(other, own | bit, depth - 1, -beta, -alpha))
        if alpha >= beta:
            break
    return alpha


def alpha_beta(depth: int) -> Callable[[Any], int]:
    """A player that looks that many moves ahead, and chooses at random among the best."""

    def choose(obs: Any) -> int:
        planes = obs["observation"][::-1].T
        own, other = (sum(1 << int(7 * x + y) for x, y in np.argwhere(plane)) for plane in planes)
        values = {x: -negamax(other, own | bit, depth - 1, -99, 99) for x, bit in drops(own | other).items()}
        return random.choice([x for x in values if values[x] == max(values.values())])

    return choose


def connect_four_results(player: Callable[[Any], int], other: Callable[[Any], int], games: int) -> tuple[float, float]:
    """The shares of games that the player wins and draws, moving first in half of them."""
    from pettingzoo.classic.connect_four.connect_four import raw_env

    game, returns = raw_env(), []
    for index in range(games):
        game.reset()
        own = game.possible_agents[index % 2]
        while not any(game.terminations.values()):
            game.step((player if game.agent_selection == own else other)(game.observe(game.agent_selection)))
        returns.append(game.rewards[own])
    return returns.count(1) / games, returns.count(0) / games
