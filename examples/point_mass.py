"""A batched simulator in plain torch, to copy for your own: push a mass onto a goal, against a wind.

    python ppo.py --env-id examples.point_mass:PointMass-v0 --preset robot --critic-obs wind --log-info terms

Every tensor has a row for each environment. No line reads a value back, so on a GPU nothing waits.
"""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor


class PointMass(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # `step` itself restarts what has ended
    single_action_space = gym.spaces.Box(-1, 1, (2,))
    single_observation_space = gym.spaces.Dict(
        body=gym.spaces.Box(-torch.inf, torch.inf, (4,)),  # position from the goal, and velocity
        wind=gym.spaces.Box(-0.3, 0.3, (2,)),  # a real robot could not sense it, but a critic may
    )

    def __init__(self, num_envs: int, max_episode_steps: int, device: str = "cpu") -> None:
        """The script fills in `device` with its own, unless --env-kwargs does."""
        self.num_envs, self.max_episode_steps, self.device = num_envs, max_episode_steps, device
        self.generator = torch.Generator(device)
        self.position, self.velocity, self.wind = torch.zeros(3, num_envs, 2, device=device)
        self.age = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.restart(torch.ones_like(self.age, dtype=torch.bool))
        return self.observe(), {}

    def stagger(self) -> None:
        """Optional. Called as training starts, so that a rollout holds every stage of an episode."""
        self.age.random_(self.max_episode_steps, generator=self.generator)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.velocity = 0.9 * self.velocity + 0.1 * (action + self.wind)
        self.position = self.position + 0.1 * self.velocity
        self.age = self.age + 1

        distance = self.position.norm(dim=-1)
        terms = {"nearness": (-3 * distance).exp(), "effort": -0.05 * action.square().sum(-1)}
        terminated, truncated = distance > 2, self.age >= self.max_episode_steps
        info = {"final_obs": self.observe(), "success": distance < 0.1, "terms": terms}  # all from before the restart
        self.restart(terminated | truncated)
        return self.observe(), sum(terms.values()), terminated, truncated, info

    def observe(self) -> dict[str, Tensor]:
        return {"body": torch.cat([self.position, self.velocity], -1), "wind": self.wind}

    def restart(self, ended: Tensor) -> None:
        """Draw for all and choose with `where`: indexing by a mask would wait for the device."""
        position, wind = 2 * torch.rand(2, self.num_envs, 2, generator=self.generator, device=self.device) - 1
        self.position = torch.where(ended[:, None], position, self.position)
        self.velocity = torch.where(ended[:, None], 0, self.velocity)
        self.wind = torch.where(ended[:, None], 0.3 * wind, self.wind)
        self.age = torch.where(ended, 0, self.age)


gym.register("PointMass-v0", vector_entry_point=PointMass, max_episode_steps=100)  # type: ignore[arg-type]
