"""The shapes that an extra flag can take."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium as gym

from onefile_rl.script import Agent, Args, Envs, Run, Script


class Feature:
    """What one flag does. A script makes a new one for each call, so it keeps nothing between them."""

    def __init__(self, script: Script, args: Args) -> None:
        self.script = script
        self.args = args

    def check(self, agent: Agent) -> None:
        """Raise UsageError for what would fail later. It is called on rank 0, before any folder is made."""

    def wrap_env(self, env: gym.Env) -> gym.Env:
        """Wrap one environment, before Gymnasium batches it. Its own `info` is in the attribute `whole_info`."""
        return env

    def wrap_envs(self, envs: Envs) -> Envs:
        """Wrap the batch that the agent steps."""
        return envs

    def attach(self, run: Run) -> AbstractContextManager[None]:
        """Surrounds training on every rank. It may add to `run.extra_callbacks`, which follow each iteration."""
        return nullcontext()


class EnvsWrapper:
    """An `Envs` that passes on whatever a subclass does not define."""

    def __init__(self, envs: Envs) -> None:
        self.envs = envs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)
