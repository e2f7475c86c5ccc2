"""Scores and speed on PettingZoo games with the presets, on one thread: `python benchmarks/games.py spread kuhn`."""

import argparse
import contextlib
import csv
import io
import itertools
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import judges
import torch
from launch import print_header, print_row

import ppo

SPREAD, SPREAD_STEPS = "mpe2.simple_spread_v4:parallel_env", 300_000
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:raw_env"
CONNECT_FOUR = "pettingzoo.classic.connect_four.connect_four:raw_env"
KUHN = "examples.kuhn_poker:KuhnPoker"
LAST_EPISODES = 1500  # of agents: 500 games
GAMES = 500  # against each opponent


@contextlib.contextmanager
def trained(env_id: str, seed: int, **flags: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            ppo.train(ppo.Args(env_id=env_id, seed=seed, run_dir=folder, eval_episodes=0, num_threads=1, **flags))
        yield folder


def ours_on_spread(seed: int, **flags: Any) -> float:
    with trained(SPREAD, seed, total_timesteps=SPREAD_STEPS, **flags) as run, Path(run, "episodes.csv").open() as file:
        return fmean([float(row["return"]) for row in csv.DictReader(file)][-LAST_EPISODES:])


def peer_on_spread(seed: int) -> float:
    """Its defaults, with a higher rate and larger minibatches."""
    import supersuit
    from mpe2.simple_spread_v4 import parallel_env
    from stable_baselines3 import PPO
    from stable_baselines3.common.utils import set_random_seed
    from stable_baselines3.common.vec_env import VecMonitor

    set_random_seed(seed)
    game = parallel_env()
    game.reset(seed=seed)
    envs = supersuit.pettingzoo_env_to_vec_env_v1(game)
    envs = supersuit.concat_vec_envs_v1(envs, 8, num_cpus=1, base_class="stable_baselines3")
    envs.venv.reset(seed=seed)  # or the eight copies would play alike
    envs = VecMonitor(envs)
    model: Any = PPO("MlpPolicy", envs, learning_rate=1e-3, batch_size=256, stats_window_size=LAST_EPISODES)
    model.learn(SPREAD_STEPS - 2048 * envs.num_envs // 2)  # it finishes its rollout
    return fmean(episode["r"] for episode in model.ep_info_buffer)


def spread(args: argparse.Namespace) -> None:
    trainers: dict[str, Any] = {
        "IPPO": ours_on_spread,
        "MAPPO": partial(ours_on_spread, critic_obs=("state",)),
        "Stable-Baselines3": peer_on_spread,
    }
    print_header("simple_spread", "Seed", "An agent's return", "CPU seconds")
    for seed, (name, trainer) in itertools.product(args.seeds, trainers.items()):
        start = time.process_time()
        score = trainer(seed)
        print_row(name, str(seed), f"{score:.1f}", f"{time.process_time() - start:.0f}")


def tic_tac_toe(args: argparse.Namespace) -> None:
    print_header("Tic-tac-toe's steps", "Seed", "Lines that beat it, moving first", "Second")
    for steps, seed in itertools.product([100_000, 250_000], args.seeds):
        with trained(TIC_TAC_TOE, seed, total_timesteps=steps) as run:
            counts = [judges.lines_that_beat(ppo.load_policy(run), seat) for seat in (0, 1)]
        print_row(f"{steps:,}", *map(str, [seed, *counts]))


def kuhn(args: argparse.Namespace) -> None:
    print_header("Kuhn poker's steps", "Seed", "Exploitability")
    for steps, seed in itertools.product([150_000, 1_000_000], args.seeds):
        with trained(KUHN, seed, total_timesteps=steps) as run:
            bets = judges.chances_of_betting(ppo.load_policy(run))
        print_row(f"{steps:,}", str(seed), f"{judges.exploitability(bets):.3f}")


def connect_four(args: argparse.Namespace) -> None:
    opponents = {f"Alpha-beta, depth {depth}": judges.alpha_beta(depth) for depth in (2, 4)}
    opponents |= {run: partial(ppo.load_policy(run), greedy=False) for run in args.rivals}
    print_header("Connect Four's seed", "Its moves", *(f"{name}: won, drawn" for name in opponents))
    for seed in args.seeds:
        with trained(CONNECT_FOUR, seed) as run:
            policy = ppo.load_policy(run)
        random.seed(seed)
        for kind in "sampled", "greedy":
            player = partial(policy, greedy=kind == "greedy")
            results = [judges.connect_four_results(player, other, GAMES) for other in opponents.values()]
            print_row(str(seed), kind, *(f"{won:.1%}, {drawn:.1%}" for won, drawn in results))


def main() -> None:
    tables = {"spread": spread, "tic-tac-toe": tic_tac_toe, "kuhn": kuhn, "connect-four": connect_four}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=list(tables))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rivals", nargs="+", default=[], metavar="RUN", help="more opponents in Connect Four")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tables:
        tables[name](args)


if __name__ == "__main__":
    main()
