"""A policy as one function of named tensors, which is the form that ONNX needs."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.envs.tensor_spaces import CPU, TensorActions, TensorPart, for_rows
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
        self.actions = TensorActions(script, self.policy.actions, CPU)
        self.inputs = {name: each.part.space for name, each in self.parts.items()}
        self.outputs = named_parts(script, taken, "action")
        if args.mask_actions:
            self.masks = MaskLayout(script, self.policy.actions, "the export", may_wait=False)
            given = {name: part for name, part in named_parts(script, self.seen, "obs").items() if is_mask(name)}
            self.inputs |= given or {"action_mask": spaces.Box(0, 1, (self.masks.size,), np.bool_)}
        self.first, self.layout = pytree.tree_flatten(self.policy.first_memory(1))  # `start` comes first
        self.kept = self.find_memory() if self.policy.has_memory else []
        if self.kept:
            self.inputs["state"] = spaces.Box(0, 0, (sum(self.first[i].numel() for i in self.kept),))
            self.outputs["next_state"] = self.inputs["state"]

    @torch.no_grad()
    def find_memory(self) -> list[int]:
        """The entries that reach the action, which a critic's own memory does not. A NaN shows where one goes."""
        step = self.encode(pytree.tree_map(torch.from_numpy, self.sample(1, np.random.default_rng(0))))
        kept = []
        for index, first in enumerate(self.first):
            entries = [~self.first[0], *self.first[1:]]
            entries[index] = first * torch.nan if first.is_floating_point() else first
            memory = pytree.tree_unflatten(entries, self.layout)
            for _ in self.first:  # it may pass through the others on its way
                distribution, _, memory["state"] = self.agent(step | memory)
                if not first.is_floating_point() or distribution.log_prob(self.first[1]).isnan().any():
                    kept.append(index)
                    break
        return kept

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
        if self.kept:  # its first column says that the episode is under way, so that zeros are a start
            pieces = given["state"].split([self.first[i].numel() for i in self.kept], 1)
            start = given["state"][:, 0] == 0
            for index, piece in list(zip(self.kept, pieces, strict=True))[1:]:
                piece = piece.reshape(entries[index].shape).to(entries[index].dtype)
                entries[index] = torch.where(for_rows(start, piece), entries[index], piece)
            entries[0] = start
        action, memory = self.policy.decide(self.encode(given) | pytree.tree_unflatten(entries, self.layout), True)
        results = list(named_parts(self.script, self.actions.to_env(action), "action").values())
        if self.kept:
            entries = pytree.tree_leaves(memory | {"start": ~memory["start"]})
            results.append(torch.cat([entries[i].reshape(count, -1).float() for i in self.kept], 1))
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
