"""A policy as one function of named tensors, which is the form that ONNX needs."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from onefile_rl.policy.trained import TrainedPolicy
from onefile_rl.protocols import Data
from onefile_rl.trees import key_of, leaves, nest, option_counts


def name_of(root: str, path: tuple) -> str:
    return "/".join([root, *map(str, path)])


def named_parts(tree: Any, root: str) -> Data:
    """The leaves of a space or of its values, by the file's names, such as obs/goal/0."""
    return {name_of(root, path): leaf for path, leaf in leaves(tree).items()}


class Graph(nn.Module):
    """The greedy policy, with its memory as one more input and output. `inputs` and `outputs` hold their spaces."""

    def __init__(self, policy: TrainedPolicy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy)
        self.agent = self.policy.agent
        for part in self.agent.actions.parts:
            if part.dtype in (torch.float16, torch.float32):
                part.float()  # its bounds, as many runtimes have no float64
        self.inputs = {name_of("obs", path): space for path, space in policy.parts.items()}
        self.outputs = named_parts(policy.env_spaces[1], "action")
        self.masks: Data = {}
        if policy.args.mask_actions:
            size = sum(sum(option_counts(part)) for part in self.outputs.values())
            observed = {name_of("obs", path): x for path, x in policy.all_parts.items() if path[:1] == ("action_mask",)}
            self.masks = observed or {"action_mask": Box(0, 1, (size,), np.bool_)}
            self.inputs |= self.masks
        first_memory = policy.first_memory(1)
        self.first = named_parts(first_memory, "memory")
        self.layout = pytree.tree_structure(first_memory)
        self.kept = self.find_memory()
        if self.kept:
            self.inputs["state"] = self.outputs["next_state"] = Box(0, 0, (self.pack(self.first).numel(),))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        memory = {name: x.expand(tensors[0].shape[0], *x.shape[1:]) for name, x in self.first.items()}
        if self.kept:
            is_start = given["state"][:, :1] == 0
            memory |= self.unpack(torch.where(is_start, self.pack(self.first), given["state"]))
        actions, memory = self.decide(memory, given)
        return (*actions, self.pack(memory)) if self.kept else tuple(actions)

    def decide(self, memory: Data, given: Data) -> tuple[list[Tensor], Data]:
        """The parts of the action, and the next memory's entries, in the order of the first's."""
        step = pytree.tree_unflatten(memory.values(), self.layout)
        step["obs"] = self.policy.agent_obs({path: given[name_of("obs", path)] for path in self.policy.parts})
        if self.masks:
            mask = given["action_mask"] if "action_mask" in given else self.observation(given)["action_mask"]
            step["legal"] = self.agent.actions.legal(mask, step["start"].shape[0])
        action, next_memory = self.policy.decide(step, greedy=True)
        entries = named_parts(next_memory, "memory")
        return list(leaves(action).values()), {name: entries[name] for name in self.first}

    def observation(self, given: Data) -> Any:
        """The inputs, nested as the environment's observation is."""
        space = self.policy.env_spaces[0]
        return nest(space, map(given.get, named_parts(space, "obs")))

    @torch.no_grad()
    def find_memory(self) -> list[str]:
        """The entries from which data flows to an action, now or later. A critic's own memory is not among them."""
        given = pytree.tree_map(torch.from_numpy, self.sample(2, np.random.default_rng(0)))
        # Copies, as one tensor in two places would be traced as one input.
        memory = {name: x.clone() for name, x in named_parts(self.policy.first_memory(2), "memory").items()}
        try:  # without writes in place, all flow of data shows as edges
            traced = make_fx(torch.func.functionalize(lambda *inputs: self.decide(*inputs)))(memory, given).graph
        except Exception:  # then nothing can be ruled out
            return list(memory) if self.policy.has_memory else []
        inputs = traced.find_nodes(op="placeholder")[: len(memory)]
        results = pytree.tree_leaves(traced.output_node().args)
        sources = dict(zip(inputs, results[-len(memory) :], strict=True))  # each comes from the previous step's result
        needed = set()
        pending = results[: -len(memory)]
        while pending:
            node = pending.pop()
            if node not in needed:
                needed.add(node)
                pending += [sources[node]] if node in sources else node.all_input_nodes
        kept = [name for name, node in zip(memory, inputs, strict=True) if node in needed]
        return list(dict.fromkeys(["memory/start", *kept])) if kept else []

    def pack(self, memory: Data) -> Tensor:
        """The file's `state`. Its first column says that the episode is under way, so that zeros are a start."""
        memory = memory | {"memory/start": ~memory["memory/start"]}
        return torch.cat([memory[name].reshape(memory[name].shape[0], -1).float() for name in self.kept], 1)

    def unpack(self, state: Tensor) -> Data:
        """The reverse of `pack`."""
        pieces = state.split([self.first[name].numel() for name in self.kept], 1)
        memory = {}
        for name, piece in zip(self.kept, pieces, strict=True):
            memory[name] = piece.reshape(-1, *self.first[name].shape[1:]).to(self.first[name].dtype)
        return memory | {"memory/start": ~memory["memory/start"]}

    def sample(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Inputs near those of training, which the normaliser does not clip."""
        weights = self.agent.state_dict()
        prefixes = {name_of("obs", path): f"encoder.parts.{key_of(path)}.normalizer" for path in self.policy.parts}
        arrays = {}
        for name, space in self.inputs.items():
            space.seed(int(rng.integers(2**31)))
            x = np.stack([space.sample() for _ in range(count)])
            mean, std = (weights.get(f"{prefixes.get(name)}.{what}", torch.empty(0)) for what in ("mean", "std"))
            if name in self.masks:
                x = rng.integers(2, size=x.shape)
            elif name != "state" and space.dtype.kind == "f":
                x = rng.normal(size=x.shape)
                if mean.numel() == x[0].size:
                    x = mean.numpy().reshape(space.shape) + std.numpy().reshape(space.shape) * x
            arrays[name] = x.astype(space.dtype)
        return arrays
