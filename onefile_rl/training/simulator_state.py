"""Keeps a simulator's `state_dict`, such as the stage of its curriculum, with the run."""

import copy
from typing import Any

import torch
from gymnasium.vector import VectorWrapper
from torch import Tensor
from torch.utils._pytree import tree_map_only

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Data, Hook, Run


def state_holder(vector: Any) -> Any:
    """The vector environment, or the one inside it, that has a state. None if there is none."""
    while isinstance(vector, VectorWrapper) and not hasattr(vector, "load_state_dict"):
        vector = vector.env
    return vector if hasattr(vector, "load_state_dict") else None


def has_state(run: Run) -> bool:
    return "simulator" in run.progress or state_holder(run.vector) is not None


class SimulatorState(Hook):
    """The run's progress holds a list of states, of which the first is this process's."""

    def __init__(self, run: Run) -> None:
        self.progress = run.progress
        self.simulator = state_holder(run.vector)
        if self.simulator is None:
            raise UsageError(f"the run holds a state of {run.args.env_id}, which now has no load_state_dict")
        if "simulator" in run.progress:
            with torch.inference_mode():  # as its steps are
                self.simulator.load_state_dict(copy.deepcopy(run.progress["simulator"][0]))

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        """So that the state is as old as the checkpoint, whenever that is written."""
        state = tree_map_only(Tensor, Tensor.cpu, self.simulator.state_dict())
        self.progress["simulator"] = [copy.deepcopy(state)]
        return {}
