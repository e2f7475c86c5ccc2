"""Scores on PettingZoo games with the presets, on one thread: `python benchmarks/games.py spread connect-four`."""

import argparse
import contextlib
import csv
import io
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from launch import print_header, print_row

import ppo

SPREAD, SPREAD_STEPS = "mpe2.simple_spread_v4:parallel_env", 300_000
CONNECT_FOUR, CONNECT_FOUR_STEPS = "pettingzoo.classic.connect_four.connect_four:raw_env", 600_000
LAST_EPISODES = 1500  # of agents: 500 games
GAMES = 500  # from each seat


def train(callback: Any = None, **flags: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        ppo.train(ppo.Args(eval_episodes=0, num_threads=1, **flags), callback)


def ours_on_spread(seed: int, **flags: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train(env_id=SPREAD, seed=seed, total_timesteps=SPREAD_STEPS, run_dir=folder, **flags)
        with Path(folder, "episodes.csv").open() as file:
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


def spread(seeds: list[int]) -> None:
    trainers = {
        "IPPO": ours_on_spread,
        "MAPPO": lambda seed: ours_on_spread(seed, critic_obs=("state",)),
        "Stable-Baselines3": peer_on_spread,
    }
    print_header("simple_spread", "Seed", "An agent's return", "CPU seconds")
    for seed in seeds:
        for name, trainer in trainers.items():
            start = time.process_time()
            score = trainer(seed)
            print_row(name, str(seed), f"{score:.1f}", f"{time.process_time() - start:.0f}")


def win_rate(policy: Any, other: Any, seat: int) -> str:
    """With sampled moves. `other` may be None, for random legal ones."""
    from pettingzoo.classic.connect_four.connect_four import env

    game, wins = env(), 0
    for seed in range(GAMES):
        game.reset(seed=seed)
        own = game.possible_agents[seat]
        for player in game.agent_iter():
            obs, reward, terminated, truncated, _ = game.last()
            wins += player == own and reward > 0
            if terminated or truncated:
                game.step(None)
            elif mover := policy if player == own else other:
                game.step(mover(obs, greedy=False))
            else:
                game.step(int(torch.tensor(obs["action_mask"]).float().multinomial(1)))
    return f"{wins / GAMES:.1%}"


def connect_four(seeds: list[int]) -> None:
    titles = "Against random, moving first", "Second", "Against itself at a tenth, first", "Second"
    print_header("Connect Four's seed", *titles)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            flags = dict(env_id=CONNECT_FOUR, seed=seed, total_timesteps=CONNECT_FOUR_STEPS)
            train(lambda step, _: step >= CONNECT_FOUR_STEPS / 10, run_dir=f"{folder}/run", **flags)
            shutil.copytree(f"{folder}/run", f"{folder}/early")
            train(run_dir=f"{folder}/run")
            final, early = ppo.load_policy(f"{folder}/run"), ppo.load_policy(f"{folder}/early")
        torch.manual_seed(seed)
        print_row(str(seed), *(win_rate(final, other, seat) for other in (None, early) for seat in (0, 1)))


def main() -> None:
    tables = {"spread": spread, "connect-four": connect_four}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=list(tables))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tables:
        tables[name](args.seeds)


if __name__ == "__main__":
    main()
