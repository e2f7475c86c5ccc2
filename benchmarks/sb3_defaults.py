"""Stable-Baselines3's PPO with its defaults and VecNormalize, on a task of Gymnasium's or of EnvPool's.

It takes our flags and writes enough of a run folder for tools/sweep.py and tools/plot.py. It cannot continue a run.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import envpool
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class Single(gym.Env):
    """A pool of one, with the parts of its observation joined."""

    def __init__(self, env_id: str, seed: int) -> None:
        self.pool = envpool.make_gymnasium(env_id, num_envs=1, seed=seed)
        self.observation_space = gym.spaces.flatten_space(self.pool.observation_space)
        self.action_space = self.pool.action_space

    def join(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([obs[key].ravel() for key in self.pool.observation_space])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self.join(self.pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self.pool.step(action[None].astype(np.float64))
        return self.join(obs), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-id", required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--total-timesteps", type=float, required=True)
    parser.add_argument("--run-dir", type=Path, required=True)
    args, _ = parser.parse_known_args()  # the flags that all of our runs share mean nothing here
    torch.set_num_threads(1)
    env: Monitor = Monitor(gym.make(args.env_id) if args.env_id in gym.registry else Single(args.env_id, args.seed))
    model = PPO("MlpPolicy", VecNormalize(DummyVecEnv([lambda: env])), seed=args.seed, device="cpu")
    start = time.perf_counter()
    model.learn(int(args.total_timesteps))

    lengths = env.get_episode_lengths()
    rows = np.transpose([np.cumsum(lengths), env.get_episode_rewards(), lengths, env.get_episode_times()])
    flags = dict(exp_name="SB3", env_id=args.env_id, seed=args.seed, total_timesteps=int(args.total_timesteps))
    args.run_dir.mkdir(parents=True, exist_ok=True)
    (args.run_dir / "config.json").write_text(json.dumps({"args": flags, "given": ["total_timesteps"]}))
    header = "global_step,return,length,seconds"
    np.savetxt(args.run_dir / "episodes.csv", rows, "%d,%.3f,%d,%.3f", header=header, comments="")
    summary = dict(global_step=model.num_timesteps, seconds=time.perf_counter() - start)
    (args.run_dir / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
