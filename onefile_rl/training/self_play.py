"""Gives a game of two players its opponents: a bounded pool of the learner's earlier selves, saved with the run."""

import copy
from dataclasses import replace
from operator import itemgetter
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from onefile_rl.envs.turns import Match, TurnGames
from onefile_rl.script import Agent, Data, Run, Script

POOL_SIZE = 10
SNAPSHOT_STEPS = 10_000  # between the learner's copies
GAMES_AGAINST_RANDOM = 32  # played at each of those, for the chart


class Pool:
    """Half of the games meet the newest copy. The rest meet one drawn at each iteration, so as to act in a batch."""

    def __init__(self, script: Script, run: Run) -> None:
        self.script = script
        self.run = run
        self.games: TurnGames = run.envs.vector
        self.saved: list[Data] = run.progress.setdefault("opponents", [])  # each with its "step" and "weights"
        self.members = [Opponent(self.games, run.checkpoint.agent, each["weights"]) for each in self.saved]
        if not self.members:
            self.add_learner()
        self.choose_opponents()

    def add_learner(self) -> None:
        agent = self.run.checkpoint.agent
        weights = {key: x.detach().cpu().clone() for key, x in agent.state_dict().items()}
        self.saved.append({"step": self.run.global_step, "weights": weights})
        self.members.append(Opponent(self.games, agent, weights))
        if len(self.members) > POOL_SIZE:  # drop the one whose neighbours are closest, so that all ages stay
            steps = np.array([each["step"] for each in self.saved])
            index = 1 + int((steps[2:] - steps[:-2]).argmin())
            del self.saved[index], self.members[index]

    def choose_opponents(self) -> None:
        drawn = self.members[int(torch.randint(len(self.members), ()))]
        self.games.opponents = [drawn, self.members[-1]]

    def after_iteration(self) -> dict[str, float]:
        run = self.run
        metrics = {}
        if wins := [won for of_rank in self.script.ranks.gather(self.games.wins) for won in of_rank]:
            metrics["charts/win_rate_against_pool"] = fmean(wins)
        self.games.wins = []
        if run.global_step - self.saved[-1]["step"] >= SNAPSHOT_STEPS:
            self.add_learner()
            with self.script.ranks.together():
                if run.logs:
                    metrics["charts/win_rate_against_random"] = self.rate_against_random()
        self.choose_opponents()
        if run.logs:
            run.logs.add(metrics)
        return metrics

    def rate_against_random(self) -> float:
        args = replace(self.run.args, eval_episodes=GAMES_AGAINST_RANDOM, eval_seed=self.run.global_step)
        return self.script.play(self.run.checkpoint.agent, args).get("success_rate", 0.0)


class Opponent:
    """A frozen agent. Each match holds the memory that it has of that match."""

    def __init__(self, games: TurnGames, agent: Agent, weights: Data) -> None:
        self.games = games
        self.agent = copy.deepcopy(agent).eval()
        self.agent.load_state_dict(weights)
        self.agent.zero_grad()
        self.device = games.script.device_of(agent)
        start = torch.ones(1, dtype=torch.bool)
        first = {"start": start, "last_action": games.actions.zeros(1), "state": self.agent.initial_state(1)}
        self.first_memory = games.script.tree_map(lambda x: x.to(self.device), first)
        self.has_memory = bool(first["state"] or games.args.action_momentum)

    @torch.inference_mode()
    def __call__(self, matches: list[Match]) -> Tensor:
        games = self.games
        obs = games.stacked([match.course.obs for match in matches])
        step: Data = {"obs": {}}
        for part in games.parts:
            step["obs"][part.key] = torch.from_numpy(part.encode(part.find(obs, (len(matches),)))).to(self.device)
        if games.args.mask_actions:
            step["legal"] = games.legal(matches).to(self.device)
        memories = [match.memory or self.first_memory for match in matches]
        step |= games.script.tree_map(lambda *rows: torch.cat(rows), *memories)
        policy, _, state = self.agent(step)
        action = policy.sample()
        # Without random moves, the learner would meet only the positions that it likes itself.
        blunders = torch.rand(len(matches), 1) < torch.tensor([[match.blunder_rate] for match in matches])
        if blunders.any():
            action = games.random_moves(matches).to(action).where(blunders.to(self.device), action)
        if self.has_memory:
            memory = {"start": torch.zeros_like(step["start"]), "last_action": action, "state": state}
            for row, match in enumerate(matches):
                match.memory = games.script.tree_map(itemgetter(slice(row, row + 1)), memory)
        return action
