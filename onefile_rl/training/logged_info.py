"""--log-info: charts numbers from `info`, averaged over steps, environments and ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from onefile_rl.envs.info import as_number, entries, is_within, read_info
from onefile_rl.feature import EnvsWrapper, Feature
from onefile_rl.script import Data, Envs, Run


class LoggedInfo(Feature):
    def wrap_env(self, env: gym.Env) -> gym.Env:
        return KeepsNumbers(env, self.args.log_info)

    def wrap_envs(self, envs: Envs) -> Envs:
        return LoggingEnvs(envs)

    @contextmanager
    def attach(self, run: Run) -> Iterator[None]:
        seen: set[str] = set()
        earlier_episodes = run.progress["episodes"]

        def chart() -> dict[str, float]:
            sums: dict[str, Any] = defaultdict(int)
            for of_rank in self.script.ranks.gather(run.envs.take_logged()):
                for name, total_and_count in of_rank.items():
                    sums[name] += np.array(total_and_count)
            metrics = {f"info/{name}": float(total / count) for name, (total, count) in sums.items()}
            if run.logs:
                run.logs.add(metrics)
            seen.update(sums)
            if run.progress["episodes"] > earlier_episodes:  # some entries come only at an episode's end
                unseen = [key for key in self.args.log_info if not any(is_within(name, [key]) for name in seen)]
                run.warn(f"--log-info {key}: `info` has held no such number so far" for key in unseen)
            return metrics

        run.extra_callbacks.append(chart)
        yield


class KeepsNumbers(gym.Wrapper):
    """Passes on the chosen entries of one environment's `info`, as plain numbers that Gymnasium can batch."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        chosen = entries(self.get_wrapper_attr("whole_info"), self.keys)
        return *result, info | {name: as_number(x) for name, x, _ in chosen}


class LoggingEnvs(EnvsWrapper):
    def __init__(self, envs: Envs) -> None:
        super().__init__(envs)
        self.rows: dict[str, list[Tensor]] = defaultdict(list)

    def step(self, action: Tensor) -> Data:
        envs = self.envs
        valid = ~torch.as_tensor(envs.has_ended)  # from the environments' side, so that nothing goes to a GPU
        outcome = envs.step(action)
        ended = torch.as_tensor(envs.start if getattr(envs, "resets_at_once", False) else envs.has_ended)
        for name, x in read_info(envs.info, envs.args.log_info, ended).items():
            self.rows[name].append(x.where(valid, math.nan))
        return outcome

    def take_logged(self) -> dict[str, tuple[float, int]]:
        """The sum and the count of each number, since the last call."""
        sums = {}
        for name, rows in self.rows.items():
            table = torch.stack(rows)
            is_given = table.isfinite()
            if count := int(is_given.sum()):
                sums[name] = float(table.where(is_given, 0).sum()), count
        self.rows.clear()
        return sums
