"""Gives a game of two players its opponents: a bounded pool of the learner's earlier selves, saved with the run."""

import copy
from dataclasses import replace
from functools import reduce
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from onefile_rl.envs.turns import Match, TurnGames
from onefile_rl.protocols import Data, Hook, Run
from onefile_rl.trees import key_of, observed_parts

POOL_SIZE = 10
SNAPSHOT_STEPS = 10_000  # between the learner's copies
GAMES_AGAINST_RANDOM = 32  # played at each of those, for the chart


class SelfPlay(Hook):
    """Half of the games meet the newest copy. The rest meet one drawn at each iteration, so as to act in a batch."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.games: TurnGames = run.vector.unwrapped
        self.snapshots: list[Data] = run.progress.setdefault("opponents", [])  # each with its "step" and "weights"
        self.pool = [Opponent(run, snapshot["weights"]) for snapshot in self.snapshots]
        if not self.pool:
            self.add_learner()
        self.choose_opponents()

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        metrics = {}
        if rollout["ended"].any():
            metrics["charts/win_rate_against_pool"] = rollout["success"][rollout["ended"]].mean().item()
        if self.run.global_step - self.snapshots[-1]["step"] >= SNAPSHOT_STEPS:
            self.add_learner()
            metrics["charts/win_rate_against_random"] = self.rate_against_random()
        self.choose_opponents()
        return metrics

    def add_learner(self) -> None:
        weights = {key: x.to("cpu", copy=True) for key, x in self.run.agent.state_dict().items()}
        self.snapshots.append({"step": self.run.global_step, "weights": weights})
        self.pool.append(Opponent(self.run, weights))
        if len(self.pool) > POOL_SIZE:  # drop the one whose neighbours are closest, so that all ages stay
            steps = np.array([snapshot["step"] for snapshot in self.snapshots])
            index = 1 + int((steps[2:] - steps[:-2]).argmin())
            del self.snapshots[index], self.pool[index]

    def choose_opponents(self) -> None:
        drawn = self.pool[self.games.np_random.integers(len(self.pool))]
        self.games.opponents = [drawn, self.pool[-1]]

    def rate_against_random(self) -> float:
        args = replace(self.run.args, eval_episodes=GAMES_AGAINST_RANDOM, eval_seed=self.run.global_step)
        with self.run.open_for_evaluation(args) as vector:
            return self.run.play(self.run.agent, vector, args).get("success_rate", 0.0)


class OpponentState(NamedTuple):
    """What an opponent keeps of one match."""

    random_share: float  # of its moves. Without those, the learner would meet only the positions that it likes itself
    step: Data  # `start`, `last_action` and the recurrent `state`, each with one row


class Opponent:
    """A frozen copy of the agent."""

    def __init__(self, run: Run, weights: Data) -> None:
        self.games: TurnGames = run.vector.unwrapped
        self.obeys_masks = run.args.mask_actions and bool(self.games.counts)
        self.parts = observed_parts(self.games.single_observation_space)
        self.agent: Any = copy.deepcopy(run.agent)
        self.agent.load_state_dict(weights)
        self.agent.eval().zero_grad()
        zero = self.agent.actions.zero
        self.device = zero.device
        start = torch.ones(1, dtype=torch.bool, device=self.device)
        self.first_step = {"start": start, "last_action": zero[None], "state": self.agent.initial_state(1)}
        self.has_memory = bool(self.first_step["state"] or run.args.action_momentum)

    @torch.inference_mode()
    def __call__(self, matches: list[Match]) -> Any:
        generator = self.games.np_random
        for match in matches:
            match.opponent_state = match.opponent_state or OpponentState(generator.random(), self.first_step)
        legal = self.games.legal(matches)
        step = self.observe(matches, legal)
        policy, _, state = self.agent(step)
        action = policy.sample()
        is_random = generator.random(len(matches)) < [match.opponent_state.random_share for match in matches]
        action = self.random_actions(legal).to(action).where(self.tensor(is_random[:, None]), action)
        if self.has_memory:
            kept = {"start": torch.zeros_like(step["start"]), "last_action": action, "state": state}
            for row, match in enumerate(matches):
                own = tree_map(itemgetter(slice(row, row + 1)), kept)
                match.opponent_state = match.opponent_state._replace(step=own)
        return self.agent.actions(action, lambda x: x.cpu().numpy())

    def observe(self, matches: list[Match], legal: np.ndarray) -> Data:
        if self.has_memory:
            step = tree_map(lambda *rows: torch.cat(rows), *(match.opponent_state.step for match in matches))
        else:  # the same, but faster
            step = tree_map(lambda x: torch.cat([x] * len(matches)), self.first_step)
        obs = self.games.stack([match.position.obs for match in matches])
        step["obs"] = {key_of(path): self.tensor(reduce(getitem, path, obs)) for path in self.parts}
        if self.obeys_masks:
            step["legal"] = self.agent.actions.legal(legal, len(matches))
        return step

    def random_actions(self, legal: np.ndarray) -> Tensor:
        """As the agent gives them: the index of each choice, and then each Box entry from -1 to 1."""
        choices = self.games.random_choices(legal)
        amounts = self.games.np_random.uniform(-1, 1, (len(self.agent.actions.zero) - len(choices), len(legal)))
        return self.tensor(np.column_stack([*choices, *amounts]))

    def tensor(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(self.device)
