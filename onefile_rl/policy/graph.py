"""A policy as one function of named tensors, which is the form that ONNX needs."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.envs.tensor_spaces import CPU, TensorActions, TensorPart
from onefile_rl.policy.trained import TrainedPolicy
from onefile_rl.script import Agent, Args, Script

Arrays = dict[str, np.ndarray]  # by the file's names


def named_parts(script: Script, tree: Any, root: str) -> dict[str, Any]:
    """The leaves of a space or of its values, by paths such as obs/goal/0."""
    return {name_of(root, path): leaf for path, leaf in script.leaves(tree).items()}


def name_of(root: str, path: tuple) -> str:
    return "/".join([root, *map(str, path)])


def build(space: Any, arrays: dict[str, Any], name: str) -> Any:
    """Named arrays, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: build(part, arrays, f"{name}/{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(build(part, arrays, f"{name}/{index}") for index, part in enumerate(space))
    return arrays.get(name)


class Graph(nn.Module):
    """The policy as a function of tensors, with its memory as one more input and output."""

    def __init__(self, script: Script, agent: Agent, args: Args) -> None:
        super().__init__()
        self.script = script
        self.seen, taken = agent.env_spaces
        self.policy = TrainedPolicy(script, agent, args)
        self.agent = self.policy.agent
        self.parts = {name_of("obs", part.path): TensorPart(part, CPU) for part in self.policy.parts}
        self.actions = TensorActions(script, self.policy.actions, CPU, CPU)
        for part in self.actions.parts:
            if isinstance(part.space, spaces.Box) and part.dtype in (torch.float16, torch.float32):
                for name in "centre", "radius", "low", "high":  # many runtimes have no float64
                    setattr(part, name, getattr(part, name).float())
        self.inputs = {name: each.part.space for name, each in self.parts.items()}
        self.outputs = named_parts(script, taken, "action")
        if args.mask_actions:
            self.masks = MaskLayout(script, self.policy.actions, "the export", may_wait=False)
            given = {name: part for name, part in named_parts(script, self.seen, "obs").items() if is_mask(name)}
            self.inputs |= given or {"action_mask": spaces.Box(0, 1, (self.masks.size,), np.bool_)}
        first_memory = self.policy.first_memory(1)
        self.first, self.layout = pytree.tree_flatten(first_memory)  # `start` comes first
        self.paths = [path for path, _ in pytree.tree_leaves_with_path(first_memory)]
        self.kept = self.find_memory()
        if self.kept:
            self.inputs["state"] = spaces.Box(0, 0, (sum(self.first[i].numel() for i in self.kept),))
            self.outputs["next_state"] = self.inputs["state"]

    @torch.no_grad()
    def find_memory(self) -> list[int]:
        """The entries from which data flows to an action, now or later. A critic's own memory is not among them."""
        step = self.encode(pytree.tree_map(torch.from_numpy, self.sample(2, np.random.default_rng(0))))

        def decide(entries: list[Tensor], step: dict[str, Any]) -> list[Tensor]:
            action, memory = self.policy.decide(step | pytree.tree_unflatten(entries, self.layout), True)
            return [action, *self.entries_of(memory)]

        # Copies, as one tensor in two places would be traced as one input.
        entries = [x.clone() for x in self.entries_of(self.policy.first_memory(2))]
        try:  # without writes in place, all flow of data shows as edges
            traced = make_fx(torch.func.functionalize(decide))(entries, step).graph
        except Exception:  # then nothing can be ruled out
            return list(range(len(entries))) if self.policy.has_memory else []
        inputs = traced.find_nodes(op="placeholder")[: len(entries)]
        action, *results = pytree.tree_leaves(traced.output_node().args)
        sources = dict(zip(inputs, results, strict=True))  # each entry comes from the previous step's result
        needed = set()
        pending = [action]
        while pending:
            node = pending.pop()
            if node not in needed:
                needed.add(node)
                pending += [sources[node]] if node in sources else node.all_input_nodes
        kept = {index for index, node in enumerate(inputs) if node in needed}
        return sorted(kept | {0}) if kept else []

    def entries_of(self, memory: dict[str, Any]) -> list[Tensor]:
        """In the order of the first memory's, whatever the order in which the agent returns its state."""
        by_path = dict(pytree.tree_leaves_with_path(memory))
        return [by_path[path] for path in self.paths]

    def pack(self, entries: list[Tensor]) -> Tensor:
        """The file's `state`. Its first column says that the episode is under way, so that zeros are a start."""
        entries = [~entries[0], *entries[1:]]
        return torch.cat([entries[i].reshape(entries[i].shape[0], -1).float() for i in self.kept], 1)

    def unpack(self, state: Tensor) -> dict[int, Tensor]:
        """The reverse of `pack`: the entries that it holds, by their index."""
        pieces = state.split([self.first[i].numel() for i in self.kept], 1)
        entries = {}
        for index, piece in zip(self.kept, pieces, strict=True):
            first = self.first[index]
            entries[index] = piece.reshape(-1, *first.shape[1:]).to(first.dtype)
        entries[0] = ~entries[0]
        return entries

    def encode(self, given: dict[str, Tensor]) -> dict[str, Any]:
        step: dict[str, Any] = {"obs": {each.part.key: each.encode(given[name]) for name, each in self.parts.items()}}
        if self.policy.args.mask_actions:
            mask = given["action_mask"] if "action_mask" in given else build(self.seen, given, "obs")["action_mask"]
            step["legal"] = self.masks.legal(mask, next(iter(given.values())).shape[0])[0]
        return step

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        count = tensors[0].shape[0]
        entries = [x.expand(count, *x.shape[1:]) for x in self.first]  # `start`, `last_action`, then the state's
        if self.kept:
            is_start = given["state"][:, :1] == 0
            state = torch.where(is_start, self.pack(self.first), given["state"])
            for index, entry in self.unpack(state).items():
                entries[index] = entry
        action, memory = self.policy.decide(self.encode(given) | pytree.tree_unflatten(entries, self.layout), True)
        results = list(named_parts(self.script, self.actions.to_env(action), "action").values())
        if self.kept:
            results.append(self.pack(self.entries_of(memory)))
        return tuple(results)

    def sample(self, count: int, rng: np.random.Generator) -> Arrays:
        """Inputs near those of training, which the normaliser does not clip."""
        keys = {name: each.part.key for name, each in self.parts.items()}
        weights = self.agent.state_dict()
        arrays = {}
        for name, space in self.inputs.items():
            space.seed(int(rng.integers(2**31)))
            x = np.stack([space.sample() for _ in range(count)])
            if name != "state" and space.dtype.kind == "f":
                x = rng.random(x.shape).round() if is_mask(name) else rng.normal(size=x.shape)
            part = f"encoder.parts.{keys.get(name)}"
            if f"{part}.mean" in weights and not is_mask(name):
                mean, std = (weights[f"{part}.{what}"].numpy().reshape(space.shape) for what in ("mean", "std"))
                x = mean + std * x if space.dtype.kind == "f" else x
            arrays[name] = x.astype(space.dtype)
        return arrays


def is_mask(name: str) -> bool:
    return f"{name}/".startswith("obs/action_mask/")
