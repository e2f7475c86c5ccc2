"""Makes a batched simulator from a class or a function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Args


def make_simulator(args: Args, seeds: list[int], maker: Callable[..., VectorEnv]) -> VectorEnv:
    """Of --num-envs environments, however few the seeds are: it may be able to make only the size that was chosen."""
    has_gpu = args.cuda and torch.cuda.device_count()
    offered = {"num_envs": args.num_envs, "device": f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu"}
    parameters = inspect.signature(maker).parameters
    vector = maker(**{name: x for name, x in offered.items() if name in parameters} | args.env_kwargs)
    if len(seeds) == args.num_envs != vector.num_envs and not args.eval_only:
        vector.close()
        problem = f"{args.env_id} made {vector.num_envs} environments for num_envs={args.num_envs}"
        raise UsageError(f"{problem}: have it take num_envs and make that many, or use --num-envs {vector.num_envs}")
    offer_masks(vector.unwrapped)
    return vector


def offer_masks(vector: Any) -> None:
    """Give one of Gymnasium's own batches an `action_masks()`, if its environments have one."""
    is_plain = isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and not hasattr(vector, "action_masks")
    if is_plain and all(vector.call("has_wrapper_attr", "action_masks")):
        vector.action_masks = lambda: np.fromiter(vector.call("action_masks"), object)
