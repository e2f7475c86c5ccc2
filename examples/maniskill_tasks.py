"""A ManiSkill 3 task as a batched simulator, with state observations. It has run only on the CPU, on Empty-v1.

    python ppo.py --env-id examples.maniskill_tasks:make --env-kwargs '{"task": "PickCube-v1"}' --preset robot \\
        --num-envs 512 --num-steps 50 --gamma 0.8 --gae-lambda 0.9

Other --env-kwargs go to the task. On the CPU, ManiSkill has one environment: give --num-envs 1.
It needs Vulkan. A success does not end an episode, unless you set "ignore_terminations": false.
"""

from typing import Any

import gymnasium as gym
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv  # the import also registers the tasks


def make(num_envs: int, task: str, device: str = "cpu", ignore_terminations: bool = True, **kwargs: Any) -> Any:
    """By default a success does not end the episode: the reward is dense, so an agent would learn to put that off."""
    settings: dict[str, Any] = {"obs_mode": "state", "sim_backend": device} | kwargs
    return ManiSkillVectorEnv(gym.make(task, num_envs=num_envs, **settings), ignore_terminations=ignore_terminations)
