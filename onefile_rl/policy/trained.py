"""`load_policy`: a run's agent as a function from the environment's observations to its actions."""

import copy
import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.script import Agent, Args, Data, Part, Script


def load_policy(script: Script, run_dir: str | os.PathLike) -> "TrainedPolicy":
    if not (stored := script.read_checkpoint(run_dir)):
        raise script.UsageError(f"no checkpoint.pt in {os.fspath(run_dir)}: load_policy needs the folder of a run")
    args = script.stored_args(stored)
    with script.caller_undisturbed():
        seen, taken = map(unpack_space, stored["spaces"]) if "spaces" in stored else script.env_spaces(args)
        agent = script.Agent(seen, taken, args)
    agent.env_spaces = seen, taken
    script.load_weights(agent, stored, os.fspath(run_dir))
    trainer = Path(run_dir, stored["progress"]["script"])
    if script.is_foreign(trainer):
        remedy = "the weights may act otherwise here, so use the load_policy of that script"
        script.say(f"Warning: {trainer} trained this run, and its method differs from ours: {remedy}")
    return TrainedPolicy(script, agent, args)


def unpack_space(packed: Data) -> Any:
    """The reverse of a script's `pack_space`."""
    arrays = {name: x.numpy() for name, x in packed.items() if isinstance(x, Tensor)}
    match packed["kind"]:
        case "Dict":
            return spaces.Dict([(key, unpack_space(part)) for key, part in packed["parts"]])
        case "Tuple":
            return spaces.Tuple([unpack_space(part) for _, part in packed["parts"]])
        case "Box":
            box = spaces.Box(arrays["low"], arrays["high"], dtype=packed["dtype"])
            box.bounded_below = arrays["bounded_below"]  # for integers, the bounds alone do not show that
            box.bounded_above = arrays["bounded_above"]
            return box
        case "Discrete":
            return spaces.Discrete(arrays["n"].item(), start=arrays["start"].item(), dtype=packed["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(arrays["nvec"], packed["dtype"], start=arrays["start"])
        case "MultiBinary":
            return spaces.MultiBinary(arrays["n"].tolist())
    return spaces.Text(1)


def as_array(x: Any) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)


class TrainedPolicy:
    """A frozen copy of an agent, on the CPU."""

    def __init__(self, script: Script, agent: Agent, args: Args) -> None:
        self.script = script
        self.agent = copy.deepcopy(agent).eval().cpu()
        self.args = args
        seen, taken = agent.env_spaces
        self.all_parts = script.observed_parts(seen, args)
        self.parts = [part for part in self.all_parts if not part.is_privileged]
        for part in self.all_parts:
            part.env_id = "the caller"
        self.actions = script.Actions(taken, args)
        self.masks = MaskLayout(script, self.actions, "the caller") if self.actions.counts else None
        self.has_memory = bool(agent.initial_state(1) or (args.action_momentum and self.actions.dims))
        self.memory: Data = {}
        _, noise_seed = script.seed_stream(script.for_evaluation(args), "evaluation", 2)  # as evaluation's
        self.noise = torch.Generator().manual_seed(noise_seed).get_state()

    def first_memory(self, count: int) -> Data:
        start = torch.ones(count, dtype=torch.bool)
        return {"start": start, "last_action": self.actions.zeros(count), "state": self.agent.initial_state(count)}

    def decide(self, step: Data, greedy: bool) -> tuple[Tensor, Data]:
        """From the encoded observations and the memory: the agent's action, and the next memory."""
        policy, _, state = self.agent(step)
        action = policy.mode if greedy else policy.sample()
        return action, {"start": torch.zeros_like(step["start"]), "last_action": action, "state": state}

    def reset(self, rows: Any = None) -> None:
        """Clear the memory: of all, or of some rows of a batch, given as indices or as booleans."""
        if rows is None:
            self.memory = {}
            return
        rows = as_array(rows)
        if not self.memory or not rows.size:
            return
        start = self.memory["start"].numpy()
        are_flags = rows.dtype == bool and rows.shape == start.shape
        are_indices = rows.dtype.kind in "iu" and np.isin(range(len(start)), rows).sum() == rows.size
        if not (are_flags or are_indices):  # flags of 0 and 1 would be taken for the first two rows
            raise ValueError(f"reset takes {len(start)} booleans, or distinct indices below that, and got {rows}")
        start[rows] = True

    @torch.no_grad()
    def __call__(self, obs: Any, greedy: bool = True, action_mask: Any = None, batched: bool = False) -> Any:
        """The action for one observation, or with `batched`, for a vector environment's. Tensors give tensors."""
        encoded, count = self.encode(self.parts, obs, batched)
        step = {"obs": encoded} | self.read_mask(obs, action_mask, count, batched) | self.memory_for(count)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.noise)
            action, self.memory = self.decide(step, greedy)
            self.noise = torch.get_rng_state()
        return self.as_given(action, obs, batched)

    @torch.no_grad()
    def distribution(self, obs: Any, action_mask: Any = None, batched: bool = False) -> Any:
        """The script's `Policy` for this observation, with a batch axis in front. The memory stays as it is."""
        encoded, count = self.encode(self.parts, obs, batched)
        step = {"obs": encoded} | self.read_mask(obs, action_mask, count, batched) | self.memory_for(count)
        return self.agent(step)[0]

    @torch.no_grad()
    def value(self, obs: Any, batched: bool = False) -> Any:
        """The critic's estimate of the discounted return, unscaled. The memory stays as it is."""
        encoded, count = self.encode(self.all_parts, obs, batched)
        _, features, _ = self.agent({"obs": encoded} | self.memory_for(count))
        values = self.agent.values(features, encoded)["value"]
        if self.args.norm_reward:
            statistics = self.agent.reward_scaler.statistics
            values = values * torch.max(statistics.std, statistics.peak / 10)
        return values.numpy() if batched else values.item()

    def encode(self, parts: list[Part], obs: Any, batched: bool) -> tuple[Data, int]:
        """These parts as the agent takes them, and the size of the batch."""
        with self.blaming_the_caller():
            encoded = {part.key: self.read(part, obs, batched) for part in parts}
        counts = {len(x) for x in encoded.values()}
        if len(counts) > 1:
            raise ValueError(f"the parts of the batch differ in length: {sorted(counts)}")
        return encoded, counts.pop()

    @contextmanager
    def blaming_the_caller(self) -> Iterator[None]:
        try:
            yield
        except self.script.EnvError as error:
            raise ValueError(str(error)) from None

    def memory_for(self, count: int) -> Data:
        if self.memory and len(self.memory["start"]) == count:
            return self.memory
        if self.memory and self.has_memory:
            known = len(self.memory["start"])
            raise ValueError(f"the policy remembers {known} episodes, and got {count}: call reset() first")
        return self.first_memory(count)

    def as_given(self, action: Tensor, obs: Any, batched: bool) -> Any:
        """The action in the manner of the observation: a batch or not, and arrays or tensors."""
        tensors = [x for x in self.script.leaves(obs).values() if isinstance(x, Tensor)]
        results = []
        for part in self.actions.parts:
            x = part.to_env(action.numpy())
            if tensors:
                x = torch.from_numpy(x).to(tensors[0].device)
            if not batched:  # a Discrete's is a number, and any other's an array even if it has no axis
                x = x[0] if isinstance(part.space, spaces.Discrete) else x[0, ...]
            results.append(x)
        return self.script.nest(self.actions.space, iter(results))

    def read(self, part: Part, obs: Any, batched: bool) -> Tensor:
        try:
            x = as_array(reduce(operator.getitem, part.path, obs))
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the observation holds no array for {part.key}") from None
        shape = part.space.shape
        if batched:
            shape = (len(x) if x.ndim > len(shape) else 1, *shape)
        if x.shape != shape:
            remedy = ": for a batch, pass batched=True" if x.shape[1:] == shape and not batched else ""
            raise ValueError(f"{part.key} has shape {x.shape}, and the policy takes {shape}{remedy}")
        if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
            raise ValueError(f"{part.key} holds something that is not a finite number")
        if part.space.dtype.kind != "f" and (x.astype(part.space.dtype) != x).any():
            raise part.misfit(str(x))
        return torch.from_numpy(part.encode(x if batched else x[None]))

    def read_mask(self, obs: Any, mask: Any, count: int, batched: bool) -> Data:
        if mask is None and self.args.mask_actions:
            mask = obs.get("action_mask") if isinstance(obs, Mapping) else None
            if mask is None:
                raise ValueError("the policy was trained with --mask-actions: pass action_mask=")
        if mask is None:
            return {}
        if not self.masks:
            raise ValueError(f"action_mask= needs a discrete action, and {self.actions.space} has none")
        with self.blaming_the_caller():
            legal, is_empty = self.masks.legal(mask if batched else np.fromiter([mask], object), count)
        if is_empty.any() and not batched:  # in a batch, such a row may be an episode's final observation
            raise ValueError("the action mask has no legal action")
        return {"legal": legal}
