"""Stable-Baselines3's side of the benchmarks: `peers.py WORKLOAD THREADS SEED [subproc]`."""

import json
import sys
import time
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize
from turns import Clock
from workloads import ROBOTS, WORKLOADS, Workload


class TaxiMasks(gym.Wrapper):
    """MaskablePPO asks for the mask by a method."""

    def reset(self, **options: Any) -> Any:
        _, self.info = result = self.env.reset(**options)
        return result

    def step(self, action: Any) -> Any:
        *_, self.info = result = self.env.step(action)
        return result

    def action_masks(self) -> Any:
        return self.info["action_mask"]


def make_envs(work: Workload, seed: int, in_processes: bool = False) -> VecEnv:
    if work.is_atari:
        import ale_py  # noqa: F401  (registers the ids)

        return VecFrameStack(make_atari_env(work.env_id, work.num_envs, seed), 4)
    options: Any = dict(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}) if in_processes else {}
    envs = make_vec_env(work.env_id, work.num_envs, seed, wrapper_class=TaxiMasks if work.masks else None, **options)
    return VecNormalize(envs) if work.normalize else envs


def make_settings(work: Workload, seed: int) -> dict[str, Any]:
    # Its value loss has no factor of a half, so 0.25 here is our 0.5.
    settings: dict[str, Any] = dict(learning_rate=2.5e-4, gae_lambda=0.95, ent_coef=0.01, vf_coef=0.25)
    if work.script == "ppo":
        settings |= dict(n_epochs=work.epochs, batch_size=work.num_envs * work.num_steps // work.minibatches)
    return settings | dict(n_steps=work.num_steps, seed=seed)


def make_model(work: Workload, seed: int, in_processes: bool = False) -> Any:
    envs, settings = make_envs(work, seed, in_processes), make_settings(work, seed)
    if work.script == "a2c_gae":
        return A2C("MlpPolicy", envs, use_rms_prop=False, **settings)
    if work.masks:
        return MaskablePPO("MlpPolicy", envs, **settings)
    if work.lstm_size:
        network = dict(lstm_hidden_size=work.lstm_size, shared_lstm=True, enable_critic_lstm=False)
        return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, **settings)
    return PPO("CnnPolicy" if work.is_atari else "MlpPolicy", envs, **settings)


class Ticker(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.clock = Clock()

    def _on_rollout_start(self) -> None:
        if self.num_timesteps:
            self.clock.tick(self.num_timesteps)

    def _on_step(self) -> bool:
        return True


def solve_cartpole(seed: int) -> dict[str, float]:
    """The RL Zoo's tuned CartPole settings, until 20 episodes in a row average 475."""
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        seed=seed,
    )

    def unsolved(*_: Any) -> bool:
        recent = [episode["r"] for episode in list(model.ep_info_buffer or [])[-20:]]
        return len(recent) < 20 or fmean(recent) < 475

    start = time.perf_counter()
    model.learn(100_000, callback=unsolved)
    return {"seconds": float("inf") if unsolved() else time.perf_counter() - start}


def score_taxi(seed: int, steps: int) -> dict[str, float]:
    """With the settings of our `discrete` preset."""
    envs = VecNormalize(make_vec_env("Taxi-v4", 16, seed, wrapper_class=TaxiMasks), norm_obs=False, gamma=0.999)
    options: dict[str, Any] = dict(n_steps=64, batch_size=256, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01)
    options |= dict(vf_coef=0.25, learning_rate=lambda remaining: 2e-3 * max(0, remaining))
    model, start = MaskablePPO("MlpPolicy", envs, seed=seed, **options), time.perf_counter()
    model.learn(steps)
    speed = model.num_timesteps / (time.perf_counter() - start)
    return {"train_return": fmean(episode["r"] for episode in model.ep_info_buffer or []), "sps": speed}


if __name__ == "__main__":
    name, threads, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(threads)
    if name == "solve":
        print(json.dumps(solve_cartpole(seed)))
    elif name == "masks":
        print(json.dumps(score_taxi(seed, int(sys.argv[4]))))
    else:
        make_model((WORKLOADS | ROBOTS)[name], seed, "subproc" in sys.argv).learn(10**9, Ticker())
