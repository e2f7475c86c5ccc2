"""Write a run's greedy policy as one ONNX file, from the environment's observations to its actions.

    python tools/export.py runs/cheetah --out policy.onnx

The file is checked against `load_policy` before it is written. For a run of an edited copy, this executes that copy.
"""

import argparse
import importlib.util
import logging
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from onefile_rl.launch.jobs import SCRIPTS

Arrays = dict[str, np.ndarray]  # by the file's names


class ExportError(Exception):
    """The message names the cause and the remedy."""


def import_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"exported_{len(sys.modules)}", path)
    if not (spec and spec.loader and path.is_file()):
        raise ExportError(f"there is no script {path}: name the one that trained the run with --script")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules that lie beside it
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        remedy = "install that, or give --script a copy that has it beside it"
        raise ExportError(f"{path} cannot import what it needs ({error}): {remedy}") from None
    return module


def load(run: Path, script: Path | None) -> tuple[Any, Any]:
    """The script that loads the run, and the policy. Ours come first, as they execute nothing of the run's."""
    ours = Path(__file__).resolve().parent.parent  # in a clone and in site-packages alike
    ppo = import_script(ours / "ppo.py")
    try:
        name = ppo.read_checkpoint(str(run))["progress"]["script"]
    except KeyError:
        raise ExportError(f"no checkpoint.pt in {run}: give the folder of a run, or its best/") from None
    except ppo.UsageError as error:
        raise ExportError(error) from None
    stock = re.sub(r"(_(format|edit)_\d+)?\.py$", "", name)
    faults: list[Exception] = []
    for path in [script] if script else [ours / f"{stock if stock in SCRIPTS else 'ppo'}.py", run / name]:
        if faults and not (path.exists() and b"def load_policy" in path.read_bytes()):
            break
        if path.parent != ours:
            print(f"Executing {path}")
        module = ppo if path == ours / "ppo.py" else import_script(path)
        if not hasattr(module, "load_policy"):
            raise ExportError(f"{path} has no load_policy: leave out --script, or bring the copy up to date")
        try:
            return module, module.load_policy(run)
        except module.UsageError as error:
            faults.append(error)
    raise ExportError(faults[-1])


def named_parts(script: Any, tree: Any, root: str) -> dict[str, Any]:
    """The leaves of a space or of its values, by paths such as obs/goal/0."""
    return {name_of(root, path): leaf for path, leaf in script.leaves(tree).values()}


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

    def __init__(self, script: Any, policy: Any) -> None:
        super().__init__()
        self.script, (self.seen, done) = script, policy.agent.env_spaces
        self.policy = script.TrainedPolicy(policy.agent, policy.args, script.Arrays(torch.device("cpu")))
        self.agent = self.policy.agent
        self.inputs = {name_of("obs", part.path): part.space for part in self.policy.parts}
        self.outputs = named_parts(script, done, "action")
        if policy.args.mask_actions:
            given = {x: part for x, part in named_parts(script, self.seen, "obs").items() if is_mask(x)}
            self.inputs |= given or {"action_mask": spaces.Box(0, 1, (policy.masks.size,), np.bool_)}
        self.first, self.layout = pytree.tree_flatten(self.policy.first_memory(1))  # `start` comes first
        self.kept = self.find_memory() if self.policy.has_memory else []
        if self.kept:
            self.inputs["state"] = spaces.Box(0, 0, (sum(self.first[i].numel() for i in self.kept),))
            self.outputs["next_state"] = self.inputs["state"]

    @torch.no_grad()
    def find_memory(self) -> list[int]:
        """The entries that reach the action, which a critic's own memory does not. A NaN shows where one goes."""
        step, kept = self.encode(pytree.tree_map(torch.from_numpy, self.sample(1, np.random.default_rng(0)))), []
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
        step = {"obs": {part.key: part.encode(given[name_of("obs", part.path)]) for part in self.policy.parts}}
        if self.policy.args.mask_actions:
            mask = given["action_mask"] if "action_mask" in given else build(self.seen, given, "obs")["action_mask"]
            step["legal"] = self.policy.masks.read(lambda: mask, next(iter(given.values())).shape[0])[0]
        return step

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, count = dict(zip(self.inputs, tensors, strict=True)), tensors[0].shape[0]
        entries = [x.expand(count, *x.shape[1:]) for x in self.first]  # `start`, `last_action`, then the state's
        if self.kept:  # its first column says that the episode is under way, so that zeros are a start
            pieces, start = (
                given["state"].split([self.first[i].numel() for i in self.kept], 1),
                given["state"][:, 0] == 0,
            )
            for index, piece in list(zip(self.kept, pieces, strict=True))[1:]:
                piece = piece.reshape(entries[index].shape).to(entries[index].dtype)
                entries[index] = torch.where(self.script.for_rows(start, piece), entries[index], piece)
            entries[0] = start
        action, memory = self.policy.decide(self.encode(given) | pytree.tree_unflatten(entries, self.layout), True)
        results = list(named_parts(self.script, self.policy.actions.to_env(action), "action").values())
        if self.kept:
            entries = pytree.tree_leaves(memory | {"start": ~memory["start"]})
            results.append(torch.cat([entries[i].reshape(count, -1).float() for i in self.kept], 1))
        return tuple(results)

    def sample(self, count: int, rng: np.random.Generator) -> Arrays:
        """Inputs near those of training, which the normaliser does not clip."""
        keys, weights, arrays = {name_of("obs", x.path): x.key for x in self.policy.parts}, self.agent.state_dict(), {}
        for name, space in self.inputs.items():
            space.seed(int(rng.integers(2**31)))
            x = np.stack([space.sample() for _ in range(count)])
            if name != "state" and space.dtype.kind == "f":
                x = rng.random(x.shape).round() if is_mask(name) else rng.normal(size=x.shape)
            if (part := f"encoder.parts.{keys.get(name)}") + ".mean" in weights and not is_mask(name):
                mean, std = (weights[f"{part}.{what}"].numpy().reshape(space.shape) for what in ("mean", "std"))
                x = mean + std * x if space.dtype.kind == "f" else x
            arrays[name] = x.astype(space.dtype)
        return arrays


def is_mask(name: str) -> bool:
    return f"{name}/".startswith("obs/action_mask/")


def export(graph: Graph) -> bytes:
    from onnxscript import opset18

    lacking: Any = {torch.ops.aten.fmax.default: lambda x, y: opset18.Max(x, y)}  # the clip of an action to its bounds
    lacking |= {torch.ops.aten.fmin.default: lambda x, y: opset18.Min(x, y)}
    examples = tuple(map(torch.from_numpy, graph.sample(3, np.random.default_rng(0)).values()))
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the packages that it could also export
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program: Any = torch.onnx.export(
                graph.eval(),
                examples,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                custom_translation_table=lacking,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(
            f"torch cannot export this policy ({cause}): use load_policy, or plainer operations"
        ) from error
    model = program.model_proto
    for each in model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info:
        del each.metadata_props[:]  # tracebacks, with this machine's paths
    return model.SerializeToString()


def check(model: bytes, graph: Graph, policy: Any) -> None:
    """Play made-up episodes through both, in batches of several sizes."""
    import onnxruntime

    rng = np.random.default_rng(1)
    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base of their own
        raise ExportError(f"onnxruntime cannot run this policy ({error}): use load_policy") from error
    for count in 1, 2, 7:
        policy.reset()
        state = {"state": graph.sample(count, rng)["state"]} if graph.kept else {}
        for step in range(6):
            if step == 4 and state:
                policy.reset([0])
                state["state"][0] = 0
            given = graph.sample(count, rng) | state
            results = dict(zip(graph.outputs, session.run(list(graph.outputs), given), strict=True))
            state = {"state": results["next_state"]} if state else {}
            action = policy(build(graph.seen, given, "obs"), action_mask=given.get("action_mask"), batched=True)
            for name, expected in named_parts(graph.script, action, "action").items():
                if not agree(results[name], expected, graph.outputs[name]):
                    raise ExportError(
                        f"the file's {name} is {results[name].tolist()} where load_policy gives {expected.tolist()}, "
                        "so nothing is written: does the policy keep or draw anything outside its `state`?"
                    )


def agree(actual: np.ndarray, expected: np.ndarray, space: Any) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or expected.dtype.kind != "f":
        return actual.dtype == expected.dtype and np.array_equal(actual, expected)
    width = space.high.astype(float) - space.low
    allowed = 1e-4 * np.where(width < 1e30, width, 1 + abs(expected)) + 2 * abs(np.spacing(expected))
    return bool((abs(actual - expected) <= allowed).all())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run's folder, or its best/")
    parser.add_argument("--out", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument("--script", type=Path, help="the edited copy to load the run with; default: the one in the run")
    args = parser.parse_args()
    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        parser.error("--out must be a file that ends in .onnx")
    try:
        if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
            raise ExportError(f"{missing[0]} is missing: install the extra, with pip install '.[export]'")
        script, policy = load(args.run, args.script)
        graph = Graph(script, policy)
        check(model := export(graph), graph, policy)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        script.write_atomically(args.out, model)
    except (ExportError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {args.out}, which acts as load_policy does.")
    for kind, arrays in ("input", graph.inputs), ("output", graph.outputs):
        for name, space in arrays.items():
            print(f"  {kind:7}{name:20} {space.dtype!s:8} [{', '.join(map(str, ['batch', *space.shape]))}]")
    return 0


if __name__ == "__main__":
    sys.exit(main())
