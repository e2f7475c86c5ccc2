"""Stable-Baselines3's side of the benchmarks: `peers.py WORKLOAD THREADS SEED [subproc]`."""

import json
import sys
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize
from targets import Watch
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
    if work.is_atari:
        return PPO("CnnPolicy", envs, **settings)
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[work.activation]
    return PPO("MlpPolicy", envs, policy_kwargs=dict(net_arch=[work.width] * 2, activation_fn=activation), **settings)


class Ticker(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.clock = Clock()

    def _on_rollout_start(self) -> None:
        if self.num_timesteps:
            self.clock.tick(self.num_timesteps)

    def _on_step(self) -> bool:
        return True


def falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


# The RL Zoo's settings: the number of environments, the budget, and PPO's arguments.
ZOO: dict[str, tuple[int, int, dict[str, Any]]] = {
    "CartPole-v1": (8, 100_000, dict(
        n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8,
        learning_rate=falling(1e-3), clip_range=falling(0.2),
    )),
    "LunarLander-v3": (16, 1_000_000, dict(
        n_steps=1024, batch_size=64, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01,
    )),
    "HalfCheetah-v5": (1, 1_000_000, dict(
        n_steps=512, batch_size=64, n_epochs=20, gamma=0.98, gae_lambda=0.92, learning_rate=2.0633e-5, clip_range=0.1,
        ent_coef=0.000401762, vf_coef=0.58096, max_grad_norm=0.8,
        policy_kwargs=dict(net_arch=[256, 256], activation_fn=torch.nn.ReLU, log_std_init=-2, ortho_init=False),
    )),
}  # fmt: skip


def solve(env_id: str, seed: int) -> None:
    watch = Watch(env_id)
    num_envs, steps, settings = ZOO[env_id]
    envs: Any = make_vec_env(env_id, num_envs, seed)
    model = PPO("MlpPolicy", VecNormalize(envs, gamma=0.98) if "Cheetah" in env_id else envs, seed=seed, **settings)

    def after_step(variables: dict[str, Any], _: Any) -> bool:
        for info in variables["infos"]:
            if "episode" in info:
                watch.add(info["episode"]["r"])
        return True

    model.learn(steps, callback=after_step)
    watch.end(is_solved=False)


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
        solve(sys.argv[4], seed)
    elif name == "masks":
        print(json.dumps(score_taxi(seed, int(sys.argv[4]))))
    else:
        make_model((WORKLOADS | ROBOTS)[name], seed, "subproc" in sys.argv).learn(10**9, Ticker())
