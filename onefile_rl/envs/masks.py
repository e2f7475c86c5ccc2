"""--mask-actions: finds the environment's mask at each step, and gives it to the agent as `legal`."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.envs.tensor_spaces import CPU
from onefile_rl.feature import EnvsWrapper, Feature
from onefile_rl.script import Args, Data, Envs, Script


class Masking(Feature):
    def wrap_env(self, env: gym.Env) -> gym.Env:
        return MaskInInfo(env, self.script, self.args)

    def wrap_envs(self, envs: Envs) -> Envs:
        return MaskedEnvs(envs, self.script)


def find_mask(script: Script, args: Args, env: Any, obs: Any, info: Mapping) -> Any:
    """Of one environment or a batch: from the observation, or else from `info`, or else from `action_masks()`."""
    for place in obs, info:
        if isinstance(place, Mapping) and place.get("action_mask") is not None:
            return place["action_mask"]
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) and not hasattr(env, "action_masks"):
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        if all(env.call("has_wrapper_attr", "action_masks")):
            return np.fromiter(script.call_env(env.call, "action_masks"), object)
    elif callable(getattr(env, "action_masks", None)) and (mask := script.call_env(env.action_masks)) is not None:
        return mask
    places = 'the observation\'s "action_mask", info["action_mask"] or action_masks()'
    raise script.EnvError(f"--mask-actions is on, but {args.env_id} gave no mask in {places}")


class MaskInInfo(gym.Wrapper):
    """Wherever one environment's mask is, it goes on in `info`, in the one form that Gymnasium can batch."""

    def __init__(self, env: gym.Env, script: Script, args: Args) -> None:
        super().__init__(env)
        self.script = script
        self.args = args
        self.layout = MaskLayout(script, script.Actions(env.action_space, args), args.env_id)

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, info | {"action_mask": self.joined_mask(obs)}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        mask = np.ones(self.layout.size, np.float32) if terminated or truncated else self.joined_mask(obs)
        return obs, reward, terminated, truncated, info | {"action_mask": mask}

    def joined_mask(self, obs: Any) -> np.ndarray:
        mask = find_mask(self.script, self.args, self.env, obs, self.get_wrapper_attr("whole_info"))
        is_joined = type(mask) is np.ndarray and mask.shape == (self.layout.size,) and mask.dtype.kind in "biuf"
        if not is_joined:  # this is slow, so the usual form waits for the batch's one call
            mask = self.layout.join(mask)[self.layout.exists].numpy()
        return mask.astype(np.float32)


class MaskedEnvs(EnvsWrapper):
    """With a simulator on tensors, to look for an empty mask would be to wait, so that is left to `take_episodes`."""

    def __init__(self, envs: Envs, script: Script) -> None:
        super().__init__(envs)
        self.script = script
        may_wait = not getattr(envs, "has_tensors", False)
        self.layout = MaskLayout(script, envs.actions, envs.args.env_id, getattr(envs, "env_device", CPU), may_wait)
        self.is_stuck: Any = False
        self.read_mask()
        self.check()

    def observe(self) -> Data:
        return self.envs.observe() | {"legal": self.legal}

    def step(self, action: Tensor) -> Data:
        try:
            outcome = self.envs.step(action)
        except Exception:
            self.check()  # the likelier cause, if there was no legal action to send
            raise
        self.read_mask()
        return outcome

    def take_episodes(self) -> np.ndarray:
        self.check()
        return self.envs.take_episodes()

    def read_mask(self) -> None:
        envs = self.envs
        mask = find_mask(self.script, envs.args, envs.vector, envs.raw_obs, envs.info)
        legal, is_empty = self.layout.legal(mask, envs.num_envs)
        self.legal = legal.to(envs.device, non_blocking=True)
        if isinstance(envs.has_ended, np.ndarray):
            self.is_stuck = is_empty.numpy() & ~envs.has_ended
        else:
            self.is_stuck = (is_empty & ~envs.has_ended) | self.is_stuck
        if self.layout.may_wait:
            self.check()

    def check(self) -> None:
        if self.is_stuck.any():
            problem = "an action mask with no legal action, in an episode that has not ended"
            raise self.script.EnvError(f"{self.envs.args.env_id} gave {problem}")
