"""The `Envs` of a batched simulator, or of any vector environment that gives tensors or resets at once."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from onefile_rl.envs.info import read_info
from onefile_rl.envs.tensor_spaces import CPU, TensorActions, TensorPart, as_tensor, for_rows
from onefile_rl.script import Args, Data, Script


class TensorEnvs:
    """With an agent on a GPU, it works on the simulator's device. With tensors, only `take_episodes` waits."""

    def __init__(
        self, script: Script, vector: VectorEnv, args: Args, device: torch.device, obs: Any, info: Data
    ) -> None:
        self.script = script
        self.vector = vector
        self.args = args
        self.device = device
        self.num_envs = vector.num_envs
        self.resets_at_once = vector.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
        tensors = [x for x in script.leaves(obs).values() if isinstance(x, Tensor)]
        self.has_tensors = bool(tensors)
        simulator_device = tensors[0].device if tensors else CPU
        self.env_device = CPU if device == CPU else simulator_device  # Apple's GPUs lack the float64 of the records
        self.parts = script.observed_parts(vector.single_observation_space, args)
        self.tensor_parts = [TensorPart(part, self.env_device) for part in self.parts]
        self.actions = script.Actions(vector.single_action_space, args)
        self.sender = self.actions
        if tensors:
            self.sender = TensorActions(script, self.actions, self.env_device, simulator_device)
        self.info_keys = ["is_success", "success", *script.INFO_KEYS]
        if args.episodic_life:
            self.info_keys.append("lives")

        self.never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.env_device)
        self.missing = torch.full_like(self.never, math.nan, dtype=torch.float64)
        self.start = ~self.never
        self.has_ended = self.never  # then the next step only resets
        self.last_action = self.actions.zeros(self.num_envs).to(device)
        self.lives = read_info(info, self.info_keys, self.never).get("lives", self.missing)
        self.score = torch.zeros_like(self.missing)
        self.length = torch.zeros_like(self.never, dtype=torch.long)
        self.success = self.missing
        self.history: list[tuple[Tensor, ...]] = []  # for each step: who ended, and every score, length and success
        self.out_of_range: dict[TensorPart, Tensor] = {}
        self.has_guessed = self.never  # at a final observation, where a time limit needed it
        self.may_warn = not args.eval_only
        self.read(obs, info)
        self.hand_over({})

    def observe(self) -> Data:
        return self.observed | {"last_action": self.last_action}

    def step(self, action: Tensor) -> Data:
        obs, *results, info = self.script.call_env(self.vector.step, self.sender.to_env(action))
        self.script.check_signals()
        reward, terminated, truncated = self.as_outcome(*results)
        ended = terminated | truncated
        valid = ~self.has_ended
        previous_obs = self.obs
        self.read(obs, info)
        self.last_action = action
        numbers = read_info(info, self.info_keys, ended)
        self.count(reward, ended, numbers)
        if self.resets_at_once:
            self.start = ended
        else:
            self.start = self.has_ended
            self.has_ended = ended

        outcome: Data = dict(reward=reward.float(), terminated=terminated, truncated=truncated, valid=valid)
        if self.args.episodic_life:
            lives = numbers.get("lives", self.missing)
            outcome["terminated"] = terminated | (valid & (lives < self.lives))
            self.lives = torch.where(lives.isnan(), self.lives, lives)
        for key in self.script.INFO_KEYS:
            x = numbers.get(key, self.missing)
            outcome[key] = torch.where(x.isnan(), 0, x).float()
        final = info.get("final_obs", info.get("final_observation"))
        if self.resets_at_once and final is not None:
            outcome["next"] = {"obs": self.with_final(obs, final, ended)}
        elif self.resets_at_once:  # the observation from before the step stands in for the final one
            self.has_guessed = self.has_guessed | (truncated & ~terminated)
            stand_ins = {key: x.where(for_rows(ended, x), self.obs[key]) for key, x in previous_obs.items()}
            outcome["next"] = {"obs": stand_ins}
        return self.hand_over(outcome)

    def hand_over(self, outcome: Data) -> Data:
        """Keep what `observe` gives, and return the outcome: both on the agent's device."""
        both = {"observed": {"obs": self.obs, "start": self.start}, "outcome": outcome}
        if self.env_device == CPU != self.device:
            arrays = {path: x.numpy() for path, x in self.script.leaves(both).items()}
            tensors = self.script.upload(arrays, self.device)
            in_order = map(tensors.get, arrays)
            both = self.script.tree_map(lambda _: next(in_order), both)
        elif self.env_device != self.device:
            both = self.script.tree_map(lambda x: x.to(self.device), both)
        self.observed = both["observed"]
        return both["outcome"]

    def as_outcome(self, *results: Any) -> list[Tensor]:
        """The reward, `terminated` and `truncated`, with one entry for each environment."""
        if not all(isinstance(x, Tensor) and x.numel() == self.num_envs for x in results):
            on_host = (x.numpy(force=True) if isinstance(x, Tensor) else x for x in results)
            results = tuple(self.script.as_outcome(self.args, self.num_envs, *on_host))
        dtypes = float, bool, bool
        return [as_tensor(x, dtype, self.env_device).reshape(-1) for x, dtype in zip(results, dtypes, strict=True)]

    def read(self, obs: Any, info: Data) -> None:
        self.raw_obs = obs
        self.info = info
        self.obs = {each.part.key: self.encode(each, each.find(obs, self.num_envs)) for each in self.tensor_parts}

    def encode(self, part: TensorPart, x: Tensor) -> Tensor:
        if part.part.counts:
            self.out_of_range[part] = part.is_out_of_range(x) | self.out_of_range.get(part, False)
            if not self.has_tensors:
                self.check_ranges()
        return part.encode(x)

    def check_ranges(self) -> None:
        for each, is_out in self.out_of_range.items():
            if is_out:
                raise each.part.misfit("a value out of range")

    def with_final(self, obs: Any, final: Any, ended: Tensor) -> Data:
        """The observations, with those of the environments that have ended taken from `final`."""
        result = {}
        for each in self.tensor_parts:
            x = each.find(obs, self.num_envs)
            if isinstance(final, np.ndarray) and final.dtype == object:  # as Gymnasium gives them, one by one
                x = x.clone()
                for row in ended.nonzero().flatten().tolist():
                    x[row] = each.find(final[row], 1)[0]
            else:  # a whole batch, whose other rows are stale
                x = torch.where(for_rows(ended, x), each.find(final, self.num_envs), x)
            result[each.part.key] = self.encode(each, x)
        return result

    def count(self, reward: Tensor, ended: Tensor, numbers: dict[str, Tensor]) -> None:
        self.score = torch.where(self.start, reward, self.score + reward)
        self.length = torch.where(self.start, 1, self.length + 1)
        self.success = numbers.get("is_success", numbers.get("success", self.missing))
        self.history.append((ended, self.score, self.length, self.success))

    @property
    def playing(self) -> np.ndarray:
        """Each environment's episode so far."""
        columns = (x.numpy(force=True) for x in (self.score, self.length, self.success))
        return self.as_episodes(np.zeros(self.num_envs), np.arange(self.num_envs), *columns)

    def take_episodes(self) -> np.ndarray:
        """Those that have ended since the last call, which was at least a step ago."""
        self.check_ranges()
        if self.may_warn and self.has_guessed.any():
            self.may_warn = False
            self.script.say('Warning: there is no info["final_obs"], so a time limit bootstraps from the step before')
        ended, *columns = (torch.stack(rows).numpy(force=True) for rows in zip(*self.history, strict=True))
        self.history.clear()
        return self.as_episodes(*ended.nonzero(), *(column[ended] for column in columns))

    def as_episodes(self, *columns: np.ndarray) -> np.ndarray:
        episodes = np.zeros(len(columns[0]), self.script.EPISODE)
        for name, column in zip(("step", "env", "score", "length", "success"), columns, strict=True):
            episodes[name] = column
        return episodes
