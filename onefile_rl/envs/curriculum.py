"""Keeps a simulator's `state_dict`, such as the stage of its curriculum, with the run."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from onefile_rl.script import Checkpoint, Run, Script


def restore(script: Script, vector: Any, checkpoint: Checkpoint) -> None:
    """Before training's first reset. If there are more ranks than before, the new ones take a state in turn."""
    if not hasattr(vector, "load_state_dict"):
        raise script.UsageError(f"the run holds a state of {checkpoint.args.env_id}, which now has no load_state_dict")
    states = checkpoint.progress["simulator"]
    with torch.inference_mode():  # as its steps are
        script.call_env(vector.load_state_dict, copy.deepcopy(states[script.ranks.rank % len(states)]))


def keep(script: Script, run: Run) -> dict[str, float]:
    """After each iteration, so that the state is as old as the checkpoint, whenever that is written."""
    state = tree_map_only(Tensor, Tensor.cpu, script.call_env(run.envs.vector.state_dict))
    run.progress["simulator"] = script.ranks.gather(copy.deepcopy(state))
    return {}
