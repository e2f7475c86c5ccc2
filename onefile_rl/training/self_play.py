"""Self-play: the agent as it is now sits in every seat. Earlier copies are kept only to rate it against."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from onefile_rl.envs.turns import TurnGames
from onefile_rl.errors import EnvError
from onefile_rl.protocols import Agent, Args, Data, Hook, Run
from onefile_rl.training.magnet import Magnet
from onefile_rl.training.players import AgentPlayer

RATINGS = 20  # in a run
LEAST_STEPS = 20_000  # between two of them
COPIES = 6
GAMES = 64  # against each copy
MOVES = 2000  # against each copy, after which long games get no further round
LONGEST_GAME = 1000  # moves of a player, in a game for a rating


class SelfPlay(Hook):
    writes_files = True  # the copies go into the checkpoint, so one rank is enough

    def __init__(self, run: Run) -> None:
        self.run = run
        games = run.vector.unwrapped
        games.others = AgentPlayer(run.agent, games, run.args)
        games.extra_rewards = Magnet(run) if run.args.magnet else None
        self.copies: list[Data] = run.progress.setdefault("opponents", [])  # each with "step", "weights" and "rating"
        if not self.copies:
            self.add_copy(0.0)
            self.rate()  # which finds out whether the players are rivals

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        run = self.run
        if run.global_step - self.copies[-1]["step"] < max(LEAST_STEPS, run.args.total_timesteps / RATINGS):
            return {}
        rating = self.rate()
        self.add_copy(rating or 0.0)
        return {} if rating is None else {"charts/rating": rating}

    def rate(self) -> float | None:
        run = self.run
        args = replace(run.args, eval_episodes=GAMES, eval_seed=run.global_step, eval_env_kwargs={}, eval_greedy=False)
        with run.open_for_evaluation(args) as vector:  # with enough games for the matches
            brief = replace(args, eval_episodes=1, eval_max_steps=min(args.eval_max_steps, LONGEST_GAME))
            return run.play(run.agent, vector, brief).get("rating")

    def add_copy(self, rating: float) -> None:
        weights = {key: x.to("cpu", copy=True) for key, x in self.run.agent.state_dict().items()}
        self.copies.append({"step": self.run.global_step, "weights": weights, "rating": rating})
        while len(self.copies) > COPIES:  # drop the one whose neighbours are closest, so that all ages stay
            steps = np.array([each["step"] for each in self.copies])
            del self.copies[1 + int((steps[2:] - steps[:-2]).argmin())]


def play_turns(run: Run, agent: Agent, vector: Any, args: Args) -> Data:
    """An evaluation: whole games with the agent in every seat and, if the players are rivals, its rating."""
    games: TurnGames = vector.unwrapped
    film = getattr(vector, "add_frame", None)

    def after_move() -> None:
        run.check_signals()
        if film:
            film()

    def play(lineups: list, most_moves: int = min(run.args.eval_max_steps, LONGEST_GAME)) -> Data:
        results = games.play_out(lineups, most_moves, after_move)
        if not np.isfinite(results["returns"]).all():
            raise EnvError("a reward was not one finite number in evaluation")
        return results

    player = AgentPlayer(agent, games, args, args.eval_greedy)
    results = play([[player] * len(games.agents)] * args.eval_episodes, args.eval_max_steps)
    took_part = results.pop("took_part")
    returns, lengths, successes, is_capped = (x[took_part] for x in results.values())
    result: Data = dict(returns=returns.tolist(), lengths=lengths.tolist(), capped=int(is_capped.sum()))
    if not np.isnan(successes).all():  # a game that was stopped at the cap has failed
        result["success_rate"] = np.nan_to_num(successes[~np.isnan(successes) | is_capped]).mean().item()
    is_trial = args.eval_max_steps == 1
    if not (film or is_trial) and (rating := Rater(run, agent, games, play).rate_against_copies()) is not None:
        result["rating"] = rating
    return result


class Rater:
    """Elo ratings, in which the run's first weights have 0."""

    def __init__(self, run: Run, agent: Agent, games: TurnGames, play: Any) -> None:
        self.seats = len(games.agents)
        self.round = self.seats * math.ceil(min(games.num_envs, GAMES) / self.seats)
        self.play = play
        self.player = AgentPlayer(agent, games, run.args)
        self.progress = run.progress
        self.copies = run.progress.get("opponents", [])
        self.rivals = []
        for each in self.copies:
            rival = copy.deepcopy(agent)
            rival.load_state_dict(each["weights"])
            self.rivals.append(AgentPlayer(rival, games, run.args))

    def rate_against_copies(self) -> float | None:
        """None unless one player's gain is the others' loss."""
        if not self.copies or not self.are_rivals():
            return None
        for count, each in enumerate(self.copies):
            if "rating" not in each:  # an earlier release stored it
                each["rating"] = self.rate(self.rivals[count], count) if count else 0.0
        return self.rate(self.player, len(self.copies))

    def are_rivals(self) -> bool:
        """Whether a game's total varies far less than if the seats' returns were independent. It is decided once."""
        if "are_rivals" not in self.progress:
            returns = self.match(self.player, self.rivals[0], most_moves=10 * MOVES)
            if not returns.var(0).any():  # there is nothing to judge by yet
                return False
            self.progress["are_rivals"] = bool(returns.sum(1).var() < 0.1 * returns.var(0).sum())
        return self.progress["are_rivals"]

    def match(self, player: AgentPlayer, rival: AgentPlayer, most_moves: int = MOVES) -> np.ndarray:
        """The returns [games, seats]. In game i, the player has seat i % seats, and the rival all the others."""
        lineups = [
            [player if seat == i % self.seats else rival for seat in range(self.seats)] for i in range(self.round)
        ]
        rounds: list[Data] = []
        while len(rounds) * self.round < GAMES and sum(each["moves"].sum() for each in rounds) < most_moves:
            rounds.append(self.play(lineups))
        return np.concatenate([each["returns"] for each in rounds])

    def rate(self, player: AgentPlayer, count: int) -> float:
        """Against that many of the copies. The largest lead over a table's mean counts as a win, and others in part."""
        leads, ratings = [], []
        for each, rival in zip(self.copies[:count], self.rivals, strict=False):
            returns = self.match(player, rival)
            games = np.arange(len(returns))
            leads += (returns[games, games % self.seats] - returns.mean(1)).tolist()
            ratings += [each["rating"]] * len(returns)
        return performance_rating(np.array(leads), np.array(ratings))


def performance_rating(leads: np.ndarray, ratings: np.ndarray) -> float:
    """The rating whose expected score is the one that was made. One more draw keeps it finite."""
    scores = 0.5 + 0.5 * np.append(leads, 0) / (np.abs(leads).max() or 1)
    ratings = np.append(ratings, ratings[-1])
    candidates = np.arange(ratings.min() - 1200, ratings.max() + 1200)
    expected = 1 / (1 + 10 ** ((ratings - candidates[:, None]) / 400))
    return float(candidates[np.abs(expected.sum(1) - scores.sum()).argmin()])
