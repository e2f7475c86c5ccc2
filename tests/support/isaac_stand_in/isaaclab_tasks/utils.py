"""A stand-in for Isaac Lab 3.0's tasks: a gym.Env that is a batch, resets within the step, and keeps its `extras`."""

from types import SimpleNamespace

import gymnasium as gym
import torch
from isaaclab.app import LAUNCHED


def parse_env_cfg(task_name, device="cuda:0", num_envs=None):
    settings = dict(compute_final_obs=False, is_finite_horizon="Finite" in task_name)
    return SimpleNamespace(sim=SimpleNamespace(device=device), scene=SimpleNamespace(num_envs=num_envs), **settings)


class Task(gym.Env):
    """It shows an episode's age, with the final one as 0, and pays the count of all steps so far."""

    max_episode_length = 5
    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-torch.inf, torch.inf, (1,)))
    single_action_space = gym.spaces.Box(-torch.inf, torch.inf, (2,))

    def __init__(self, cfg):
        assert [cfg] == LAUNCHED, "the runtime must be launched first, for this configuration"
        self.cfg, self.extras, self.common_step_counter = cfg, {}, 0
        self.episode_length_buf = torch.zeros(cfg.scene.num_envs, dtype=torch.long, device=cfg.sim.device)

    def observe(self):
        return {"policy": self.episode_length_buf[:, None] % 5.0}

    def reset(self, seed=None, options=None):
        self.episode_length_buf.zero_()
        return self.observe(), self.extras

    def step(self, action):
        self.common_step_counter += 1
        self.episode_length_buf += 1
        truncated = self.episode_length_buf >= self.max_episode_length
        if truncated.any() and self.cfg.compute_final_obs:
            self.extras["final_obs"] = self.observe()
        self.episode_length_buf[truncated] = 0
        reward = torch.full((len(action),), float(self.common_step_counter))
        return self.observe(), reward, torch.zeros_like(truncated), truncated, self.extras


for name in "Isaac-Task-v0", "Isaac-Finite-v0":
    gym.register(name, Task, disable_env_checker=True)
