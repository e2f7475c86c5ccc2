"""Spreads the ends of the first episodes, so that a rollout holds all stages of the task."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from onefile_rl.envs.workers import WorkerEnvs
from onefile_rl.feature import EnvsWrapper, Feature
from onefile_rl.script import Envs, Script


class Staggering(Feature):
    def wrap_env(self, env: gym.Env) -> gym.Env:
        return CutShort(env)


class CutShort(gym.Wrapper):
    steps_to_cut = 0  # above 0, it is a time limit for this episode alone

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        truncated = truncated or self.steps_to_cut == 1
        self.steps_to_cut = 0 if terminated or truncated else self.steps_to_cut - 1
        return obs, reward, terminated, truncated, info


def stagger(script: Script, envs: Envs) -> Envs:
    """By the simulator's own `stagger` method, or else by giving each environment a share of the time limit."""
    vector = envs.vector
    if hasattr(vector, "stagger"):
        with torch.inference_mode():
            script.call_env(vector.stagger)
        return WholeEpisodes(envs, np.ones(envs.num_envs, bool))
    holds_single_envs = isinstance(vector, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv | WorkerEnvs)
    if not holds_single_envs or not all(vector.call("has_wrapper_attr", "steps_to_cut")):
        script.warn_once("--stagger has no effect on a ready-made batch that has no `stagger` method")
        return envs
    limit = envs.args.env_kwargs.get("max_episode_steps") or script.env_spec(envs.args).max_episode_steps or 0
    if not limit:
        script.warn_once("--stagger has no effect without a known time limit: give max_episode_steps in --env-kwargs")
    cuts = np.arange(envs.num_envs) * limit // envs.num_envs
    vector.set_attr("steps_to_cut", cuts.tolist())
    return WholeEpisodes(envs, cuts > 0)


class WholeEpisodes(EnvsWrapper):
    """Leaves the episodes that were cut short out of the records."""

    def __init__(self, envs: Envs, is_cut: np.ndarray) -> None:
        super().__init__(envs)
        self.is_cut = is_cut  # whether each environment is still in such an episode

    def take_episodes(self) -> np.ndarray:
        episodes = self.envs.take_episodes()
        if not self.is_cut.any():
            return episodes
        envs, firsts = np.unique(episodes["env"], return_index=True)
        partial = firsts[self.is_cut[envs]]
        self.is_cut[envs] = False
        return np.delete(episodes, partial)
