"""All that the package may use of a script. mypy holds the four scripts to it, where they call the package."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gymnasium import Space
from gymnasium.vector import VectorEnv
from torch import Tensor

Data = dict[str, Any]


@dataclass(frozen=True)
class Args(Protocol):
    """The flags that the package reads. `dataclasses.replace` gives a changed copy."""

    env_id: Any
    env_kwargs: Data
    vectorization: str
    seed: int
    total_timesteps: int
    num_envs: int
    num_workers: int
    cuda: bool
    critic_obs: tuple[str, ...]
    action_momentum: float
    norm_reward: bool
    mask_actions: bool
    stagger: bool
    log_info: tuple[str, ...]
    eval_only: bool
    eval_episodes: int
    eval_greedy: bool
    eval_max_steps: int
    eval_seed: int | None
    eval_interval: int
    eval_env_kwargs: Data
    capture_video: bool


class Actions(Protocol):
    """An action space as the agent sees it."""

    @property
    def zero(self) -> Tensor: ...  # the `last_action` before an episode's first

    def __call__(self, action: Tensor, convert: Callable[[Tensor], Any]) -> Any: ...  # as the environment takes it
    def legal(self, mask: Any, count: int) -> Tensor: ...


class Agent(Protocol):
    """It is a torch Module too. A step has `obs`, `start`, `last_action`, `state` and, with a mask, `legal`."""

    @property
    def actions(self) -> Actions: ...

    def __call__(self, step: Data) -> tuple[Any, Any, Data]: ...  # the policy, the features and the next state
    def values(self, features: Any, obs: Data) -> Data: ...
    def initial_state(self, num_envs: int) -> Data: ...
    def state_dict(self) -> Data: ...
    def load_state_dict(self, state_dict: Data) -> Any: ...


class Run(Protocol):
    """Training in progress, or --eval-only."""

    @property
    def args(self) -> Args: ...
    @property
    def agent(self) -> Agent: ...
    @property
    def logs(self) -> Any: ...  # only its `wandb` is used

    family: str
    vector: Any  # the environments that train or, with --eval-only, those that are evaluated on
    spaces: tuple[Space, Space]
    folder: Path
    global_step: int
    progress: Data  # saved in the checkpoint
    stored: Data  # the checkpoint that the run was opened from, if any

    def open_for_evaluation(self, args: Any) -> AbstractContextManager[VectorEnv]: ...
    def play(self, agent: Any, vector: Any, args: Any) -> Data: ...
    def evaluate(self) -> Data: ...
    def save(self) -> None: ...
    def write_checkpoint(self, folder: Path, **more: Any) -> None: ...


class Hook:
    """What one flag adds to a run. Making one checks the flag, before any folder is changed."""

    writes_files = False

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        """Returns metrics to chart."""
        return {}

    def after_run(self) -> None:
        """After the final evaluation, or after that of --eval-only."""
