"""`load_policy`: a run's agent as a function from the environment's observations to its actions."""

import math
import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import fields
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor
from torch.utils._pytree import tree_map

from onefile_rl.errors import EnvError
from onefile_rl.formats.spaces import Adapter, unpack_space
from onefile_rl.protocols import Args, Data
from onefile_rl.trees import key_of, leaves, nest, observed_parts, option_counts

Parts = dict[tuple, Any]  # by their paths in the environment's observation


def load_policy(stored: Data, make_agent: Callable, make_args: Any, find_spaces: Callable) -> "TrainedPolicy":
    """The policy of a checkpoint, with an untrained agent: the script loads the weights into it."""
    known = {flag.name for flag in fields(make_args)}
    args = make_args(**{name: x for name, x in stored["args"].items() if name in known})
    with generators_restored(), one_thread():
        if stored.get("is_adapted"):
            env_spaces = find_spaces(args)
            return TrainedPolicy(make_agent, args, env_spaces, Adapter(*env_spaces))
        return TrainedPolicy(make_agent, args, tuple(map(unpack_space, stored["spaces"])))


@contextmanager
def generators_restored() -> Iterator[None]:
    with ExitStack() as cleanup, torch.random.fork_rng([]):
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """On a busy machine, torch's threads wait for each other, and a small call takes hundreds of times longer."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


class TrainedPolicy:
    """An agent on the CPU, with the memory of its episodes. `spaces` are those that the agent is built on."""

    def __init__(self, make_agent: Callable, args: Args, env_spaces: tuple, adapter: Adapter | None = None) -> None:
        self.args = args
        self.env_spaces = env_spaces
        self.adapter = adapter
        self.spaces = adapter.spaces if adapter else env_spaces
        self.agent = make_agent(*self.spaces, args).eval()
        self.size = sum(parameter.numel() for parameter in self.agent.parameters())
        self.all_parts = observed_parts(env_spaces[0])
        self.parts = {path: x for path, x in self.all_parts.items() if not (path and str(path[0]) in args.critic_obs)}
        has_box = any(isinstance(part, Box) for part in leaves(self.spaces[1]).values())
        self.has_memory = bool(self.agent.initial_state(1) or (args.action_momentum and has_box))
        self.memory: Data = {}
        seed = args.seed if args.eval_seed is None else args.eval_seed
        _, noise_seed = np.random.SeedSequence(seed, spawn_key=tuple(b"evaluation")).generate_state(2) >> 1
        self.noise: Tensor
        self.seed(int(noise_seed))

    @torch.no_grad()
    def __call__(self, obs: Any, greedy: bool = True, action_mask: Any = None, batched: bool = False) -> Any:
        """The action for one observation, or with `batched`, for a vector environment's. Tensors give tensors."""
        step = self.read_step(obs, self.parts, batched)
        step |= self.read_mask(obs, action_mask, len(step["start"]), batched)
        with torch.random.fork_rng([]), self.threads_for(step):
            torch.set_rng_state(self.noise)
            action, self.memory = self.decide(step, greedy)
            self.noise = torch.get_rng_state()

        device = next((x.device for x in leaves(obs).values() if isinstance(x, Tensor)), None)
        results = []
        for path, space in leaves(self.env_spaces[1]).items():
            x = reduce(getitem, path, action)
            x = x.to(device) if device else x.numpy()
            if not batched:  # a Discrete's is a number, and any other's an array even if it has no axis
                x = x[0] if isinstance(space, Discrete) else x[0, ...]
            results.append(x)
        return nest(self.env_spaces[1], iter(results))

    @torch.no_grad()
    def distribution(self, obs: Any, action_mask: Any = None, batched: bool = False) -> Any:
        """The script's `Policy` for this observation, with a batch axis in front. The memory stays as it is."""
        step = self.read_step(obs, self.parts, batched)
        step |= self.read_mask(obs, action_mask, len(step["start"]), batched)
        with self.threads_for(step):
            return self.agent(step)[0]

    @torch.no_grad()
    def value(self, obs: Any, batched: bool = False) -> Any:
        """The critic's estimate of the discounted return, unscaled. The memory stays as it is."""
        step = self.read_step(obs, self.all_parts, batched)
        with self.threads_for(step):
            _, features, _ = self.agent(step)
            values = self.agent.values(features, step["obs"])["value"]
        if self.args.norm_reward:
            statistics = self.agent.reward_scaler.statistics
            values = values * torch.max(statistics.std, statistics.peak / 10)
        return values.numpy() if batched else values.item()

    def seed(self, seed: int | None = None) -> None:
        """Set the noise of sampled actions, which starts as in the run's evaluation. None picks it at random."""
        generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        self.noise = generator.get_state()

    def reset(self, rows: Any = None) -> None:
        """Clear the memory: of all, or of some rows of a batch, given as indices or as booleans."""
        if rows is None or not self.memory:
            self.memory = {}
            return
        rows = as_array(rows)
        if not rows.size:
            return
        start = self.memory["start"].numpy()
        are_flags = rows.dtype == bool and rows.shape == start.shape
        are_indices = rows.dtype.kind in "iu" and np.isin(range(len(start)), rows).sum() == rows.size
        if not (are_flags or are_indices):  # flags of 0 and 1 would be taken for the first two rows
            raise ValueError(f"reset takes {len(start)} booleans, or distinct indices below that, and got {rows}")
        start[rows] = True

    def threads_for(self, step: Data) -> Any:
        """Only a batch with much arithmetic gets torch's threads."""
        return one_thread() if self.size * len(step["start"]) < 1e8 else nullcontext()

    # The export traces the next three methods.

    def first_memory(self, count: int) -> Data:
        start = torch.ones(count, dtype=torch.bool)
        last_action = self.agent.actions.zero.expand(count, -1)
        return {"start": start, "last_action": last_action, "state": self.agent.initial_state(count)}

    def agent_obs(self, tensors: Parts) -> Data:
        """A step's `obs`, from batches in the environment's form."""
        if self.adapter:
            space = self.env_spaces[0]
            adapted = leaves(self.adapter.observation(nest(space, map(tensors.get, leaves(space)))))
            tensors = {path: adapted[path] for path in tensors}
        return {key_of(path): x for path, x in tensors.items()}

    def decide(self, step: Data, greedy: bool) -> tuple[Any, Data]:
        """The environment's action as a batch of tensors, and the next memory."""
        policy, _, state = self.agent(step)
        action = policy.mode if greedy else policy.sample()
        env_action = self.agent.actions(action, lambda x: x)
        memory = {"start": torch.zeros_like(step["start"]), "last_action": action, "state": state}
        return self.adapter.action(env_action) if self.adapter else env_action, memory

    def read_step(self, obs: Any, parts: Parts, batched: bool) -> Data:
        tensors = {path: read_part(obs, path, space, batched) for path, space in parts.items()}
        count, *others = {len(x) for x in tensors.values()}
        if others:
            raise ValueError(f"the parts of the batch differ in length: {sorted([count, *others])}")
        remembered = len(self.memory["start"]) if self.memory else None
        if self.has_memory and remembered not in (None, count):
            raise ValueError(f"the policy remembers {remembered} episodes, and got {count}: call reset() first")
        return {"obs": self.agent_obs(tensors)} | (self.memory if remembered == count else self.first_memory(count))

    def read_mask(self, obs: Any, mask: Any, count: int, batched: bool) -> Data:
        if mask is None and self.args.mask_actions:
            mask = obs.get("action_mask") if isinstance(obs, Mapping) else None
            if mask is None:
                raise ValueError("the policy was trained with an action mask: pass action_mask=")
        if mask is None:
            return {}
        if not any(map(option_counts, leaves(self.spaces[1]).values())):
            raise ValueError(f"action_mask= needs a discrete action, and {self.env_spaces[1]} has none")
        mask = tree_map(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, mask)
        try:
            legal = self.agent.actions.legal(mask if batched else np.fromiter([mask], object), count)
        except EnvError as error:  # here the caller gave it
            raise ValueError(str(error)) from None
        if not batched and not legal.any(-1).all():  # in a batch, such a row may be an episode's final observation
            raise ValueError("the action mask has no legal action")
        return {"legal": legal}


def read_part(obs: Any, path: tuple, space: Space, batched: bool) -> Tensor:
    """One array of an observation, checked, as a batch in the type of its space."""
    name = key_of(path)
    try:
        x = as_array(reduce(getitem, path, obs))
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the observation holds no array for {name}") from None
    shape = space.shape or ()
    expected = (len(x) if x.ndim > len(shape) else 1, *shape) if batched else shape
    if x.shape != expected:
        remedy = ": for a batch, pass batched=True" if x.shape[1:] == shape and not batched else ""
        raise ValueError(f"{name} has shape {x.shape}, and the policy takes {expected}{remedy}")
    if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise ValueError(f"{name} holds something that is not a finite number")
    batch = (x if batched else x[None]).astype(space.dtype)
    fits = batch.dtype.kind == "f" or (batch == x).all()
    if fits and not isinstance(space, Box):
        index = batch.reshape(len(batch), math.prod(shape)) - np.ravel(getattr(space, "start", 0))
        fits = ((index >= 0) & (index < option_counts(space))).all()
    if not fits:
        raise ValueError(f"{name} does not fit {space!s:.200}: it is {x!s:.200}")
    return torch.from_numpy(batch)


def as_array(x: Any) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
