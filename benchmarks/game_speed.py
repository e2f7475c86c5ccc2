"""Speed on games, beside the game stepped alone and Stable-Baselines3 with SuperSuit. Run it on an idle machine.

python benchmarks/game_speed.py
"""

import json
import pkgutil
import random
import sys
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces
from launch import print_header, print_machine, print_row
from pettingzoo import ParallelEnv
from speed import INSTRUMENTED, ratio
from turns import Clock, contest
from workloads import Workload

SPREAD = "mpe2.simple_spread_v4:parallel_env"
CONNECT_FOUR = "pettingzoo.classic.connect_four.connect_four:raw_env"
ROWS = {  # the id, its arguments, and how many games
    "simple_spread, 2 agents": (SPREAD, {"N": 2}, 16),
    "Swarm, 2 agents": ("game_speed:Swarm", {"size": 2}, 16),
    "Swarm, 200 agents": ("game_speed:Swarm", {"size": 200}, 4),
}
STEPS = 32  # in a rollout


class Swarm(ParallelEnv):
    """It costs almost nothing, and so shows what a trainer spends on each agent."""

    metadata = {"name": "swarm"}
    render_mode = None
    spaces = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(3)

    def __init__(self, size: int) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(size)]

    def observation_space(self, agent: str) -> Any:
        return self.spaces[0]

    def action_space(self, agent: str) -> Any:
        return self.spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(self.possible_agents)
        self.places = np.random.default_rng(seed).standard_normal((len(self.agents), 8), np.float32)
        self.age = 0
        return dict(zip(self.agents, self.places, strict=True)), {agent: {} for agent in self.agents}

    def step(self, actions: Any) -> Any:
        agents = self.agents
        self.places = self.places + 0.1 * (np.array([[actions[agent]] for agent in agents], np.float32) - 1)
        self.age += 1
        self.agents = agents if self.age < 50 else []
        obs, rewards = (dict(zip(agents, x, strict=True)) for x in (self.places, (-abs(self.places[:, 0])).tolist()))
        return (
            obs,
            rewards,
            dict.fromkeys(agents, False),
            dict.fromkeys(agents, not self.agents),
            {x: {} for x in agents},
        )


def make_game(env_id: str, kwargs: dict[str, Any]) -> Any:
    return pkgutil.resolve_name(env_id)(**kwargs)


def step_alone(row: str) -> None:
    game, clock, steps = make_game(*ROWS[row][:2]), Clock(), 0
    actions = dict.fromkeys(game.possible_agents, 1)
    while True:
        game.reset()
        while game.agents:
            game.step(actions)
            steps += len(actions)
        clock.tick(steps)


def connect_four_alone() -> None:
    """In steps of two moves."""
    game, clock, moves = make_game(CONNECT_FOUR, {}), Clock(), 0
    while True:
        game.reset()
        while not any(game.terminations.values()):
            game.step(random.choice(game.last()[0]["action_mask"].nonzero()[0]))
            moves += 1
        clock.tick(moves // 2)


def train_peer(row: str, processes: str) -> None:
    import supersuit
    import torch
    from peers import Ticker, make_settings
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecMonitor

    torch.set_num_threads(1)
    env_id, kwargs, games = ROWS[row]
    envs = supersuit.pettingzoo_env_to_vec_env_v1(make_game(env_id, kwargs))
    envs = supersuit.concat_vec_envs_v1(envs, games, num_cpus=int(processes), base_class="stable_baselines3")
    settings = make_settings(Workload(row, env_id, envs.num_envs, STEPS, 0), seed=0) | {"seed": None}
    PPO("MlpPolicy", VecMonitor(envs), **settings).learn(10**9, Ticker())


def main() -> None:
    print_machine()
    titles = "Steps/s", "Share of the game's own speed", "Two workers against one", "Against SB3, both at their best"
    print_header("Game", *titles)
    for row, (env_id, kwargs, games) in ROWS.items():
        flags = [*Workload(row, env_id, games, STEPS, 10**9).flags(), "--no-agent-index", "--num-threads", 1]
        report(row, [*flags, "--env-kwargs", json.dumps(kwargs)], ["step_alone", row], has_peer=True)
    flags = ["--env-id", CONNECT_FOUR, "--total-timesteps", 10**9]
    report("Connect Four, its preset", flags, ["connect_four_alone"], has_peer=False)


def report(row: str, flags: list[Any], alone: list[str], has_peer: bool) -> None:
    commands: dict[str, Sequence[object]] = {"alone": [__file__, *alone]}
    for count in 1, 2:
        commands[f"ours {count}"] = [INSTRUMENTED, "turns", "ppo", *flags, "--num-workers", count]
        if has_peer:
            commands[f"peer {count}"] = [__file__, "train_peer", row, count]
    speeds = {name: each.speeds for name, each in contest(commands, seconds=15).items()}
    one, two = speeds["ours 1"], speeds["ours 2"]
    versus = ratio(max(one, two, key=median), max(speeds["peer 1"], speeds["peer 2"], key=median)) if has_peer else ""
    print_row(row, median(one), ratio(one, speeds["alone"]), ratio(two, one), versus)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
