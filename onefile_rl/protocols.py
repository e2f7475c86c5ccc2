"""All that the package may use of a script. mypy holds the four scripts to it, where they call the package."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from gymnasium import Space
from gymnasium.vector import VectorEnv

if TYPE_CHECKING:  # a worker starts faster without torch
    from torch import Tensor

Data = dict[str, Any]


class Args(Protocol):
    """The flags that the package reads. `dataclasses.replace` gives a changed copy."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def env_id(self) -> Any: ...
    @property
    def env_kwargs(self) -> Data: ...
    @property
    def vectorization(self) -> str: ...
    @property
    def seed(self) -> int: ...
    @property
    def total_timesteps(self) -> int: ...
    @property
    def num_envs(self) -> int: ...
    @property
    def num_workers(self) -> int: ...
    @property
    def cuda(self) -> bool: ...
    @property
    def critic_obs(self) -> tuple[str, ...]: ...
    @property
    def action_momentum(self) -> float: ...
    @property
    def clip_reward(self) -> bool: ...
    @property
    def norm_reward(self) -> bool: ...
    @property
    def mask_actions(self) -> bool: ...
    @property
    def gamma(self) -> float: ...
    @property
    def magnet(self) -> float: ...
    @property
    def agent_index(self) -> bool: ...
    @property
    def stagger(self) -> bool: ...
    @property
    def log_info(self) -> tuple[str, ...]: ...
    @property
    def eval_only(self) -> bool: ...
    @property
    def eval_episodes(self) -> int: ...
    @property
    def eval_greedy(self) -> bool: ...
    @property
    def eval_max_steps(self) -> int: ...
    @property
    def eval_seed(self) -> int | None: ...
    @property
    def eval_interval(self) -> int: ...
    @property
    def eval_env_kwargs(self) -> Data: ...
    @property
    def capture_video(self) -> bool: ...


class Actions(Protocol):
    """An action space as the agent sees it."""

    @property
    def zero(self) -> Tensor: ...  # the `last_action` before an episode's first
    @property
    def counts(self) -> list[int]: ...  # the options of each discrete choice

    def __call__(self, action: Tensor, convert: Callable[[Tensor], Any]) -> Any: ...  # as the environment takes it
    def legal(self, mask: Any, count: int) -> Tensor: ...


class Agent(Protocol):
    """It is a torch Module too. A step has `obs`, `start`, `last_action`, `state` and, with a mask, `legal`."""

    @property
    def actions(self) -> Actions: ...

    def __call__(self, step: Data) -> tuple[Any, Any, Data]: ...  # the policy, the features and the next state
    def values(self, features: Any, obs: Data) -> Data: ...
    def initial_state(self, num_envs: int) -> Data: ...
    def eval(self) -> Any: ...
    def state_dict(self) -> Data: ...
    def load_state_dict(self, state_dict: Data) -> Any: ...


class Run(Protocol):
    """Training in progress, or --eval-only."""

    @property
    def args(self) -> Args: ...
    @property
    def agent(self) -> Agent: ...
    @property
    def family(self) -> str: ...
    @property
    def logs(self) -> Any: ...  # only its `wandb` is used

    vector: Any  # the environments that train or, with --eval-only, those that are evaluated on
    spaces: tuple[Space, Space]
    folder: Path
    global_step: int
    progress: Data  # saved in the checkpoint
    stored: Data  # the checkpoint that the run was opened from, if any

    def open_for_evaluation(self, args: Any) -> AbstractContextManager[VectorEnv]: ...
    def play(self, agent: Any, vector: Any, args: Any) -> Data: ...
    def evaluate(self) -> Data: ...
    def check_signals(self) -> None: ...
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
