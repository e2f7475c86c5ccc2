"""Write a run's greedy policy as one ONNX file, from the environment's observations to its actions.

    onefile-export runs/cheetah --out policy.onnx

The file is checked against `load_policy` before it is written.
A script inside the run's folder is executed only if the run is your own.
"""

import argparse
import hashlib
import importlib.util
import logging
import shlex
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from onefile_rl.errors import UsageError
from onefile_rl.formats.checkpoints import released_name
from onefile_rl.policy.graph import Graph, named_parts
from onefile_rl.policy.trained import TrainedPolicy
from onefile_rl.protocols import Data
from onefile_rl.system import SCRIPTS, write_atomically

STOCK_FOLDER = Path(__file__).resolve().parents[2]  # of the four scripts, in a clone and in site-packages alike
OPSET = 18  # the oldest that torch's exporter writes
EPISODES = [(1, 6), (7, 6), (2, 300)]  # of the check: how many side by side, and for how many steps
GREEDY = "It takes the greedy action, which can score far below the sampled actions of training and evaluation."
UPGRADE = "give --script a copy that is upgraded as CHANGELOG.md says"


def import_script(path: Path) -> ModuleType:
    """From its text: a folder could hold other code for it in __pycache__."""
    if not path.is_file():
        raise UsageError(f"there is no script {path}: name the one that trained the run with --script")
    module = ModuleType(f"exported_{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except ImportError as error:
        remedy = "install that, or give --script a copy that has it beside it"
        raise UsageError(f"{path} cannot import what it needs ({error}): {remedy}") from None
    return module


def load(run: Path, chosen: Path | None, env_id: str | None) -> TrainedPolicy:
    stock = {name: STOCK_FOLDER / f"{name}.py" for name in SCRIPTS}
    if not (stored := import_script(stock["ppo"]).read_checkpoint(run)):
        raise UsageError(f"no checkpoint.pt in {run}: give the folder of a run, or its best/")
    if chosen:
        sys.path.append(str(chosen.resolve().parent))  # for the modules that lie beside it
    path = chosen or choose_script(run / stored["progress"]["script"], stored, stock)
    if path not in stock.values():
        print(f"Executing {path}")
    script = import_script(path)
    if getattr(script, "FORMAT", 0) < 3:
        raise UsageError(f"{path} cannot use this package: {UPGRADE}")
    return script.load_policy(run, env_id)


def choose_script(trainer: Path, stored: Data, stock: dict[str, Path]) -> Path:
    """An installed script in place of the run's own copy, if that is the same, or an earlier release of it."""
    text = trainer.read_bytes() if trainer.is_file() else b""
    for path in stock.values():
        if text == path.read_bytes():
            return path
    if name := released_name(trainer):
        return stock[name]
    if "script_hash" not in stored:  # an older format
        raise UsageError(f"{trainer}, which trained the run, cannot use this package: {UPGRADE}")
    if not (stored["is_own"] and hashlib.sha256(text).hexdigest() == stored["script_hash"]):
        raise UsageError(f"{trainer} is not signed with your key: if you trust it, name it with --script")
    return trainer


def translations() -> dict[Any, Any]:
    """For the operations that torch's exporter or onnxruntime lacks."""
    from onnxscript import ir
    from onnxscript import opset18 as op

    def where(condition: Any, x: Any, y: Any) -> Any:
        if x.dtype == ir.DataType.BOOL:
            return op.Or(op.And(condition, x), op.And(op.Not(condition), y))
        return op.Where(condition, x, y)

    return {
        torch.ops.aten.fmax.default: lambda x, y: op.Max(x, y),  # the clip of an action to its bounds
        torch.ops.aten.fmin.default: lambda x, y: op.Min(x, y),
        torch.ops.aten.where.self: where,
    }


def export(graph: Graph) -> bytes:
    import onnx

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
                opset_version=OPSET,
                custom_translation_table=translations(),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"torch cannot export this policy ({cause}): use load_policy, or plainer operations"
        ) from error
    model = program.model_proto
    for each in model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info:
        del each.metadata_props[:]  # tracebacks, with this machine's paths
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.doc_string = GREEDY
    return model.SerializeToString()


def check(model: bytes, graph: Graph, policy: TrainedPolicy) -> None:
    """Play made-up episodes through both, in batches of several sizes."""
    import onnxruntime

    rng = np.random.default_rng(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base of their own
        raise UsageError(f"onnxruntime cannot run this policy ({error}): use load_policy") from error
    for count, length in EPISODES:
        policy.reset()
        state = {"state": graph.sample(count, rng)["state"]} if graph.kept else {}
        for step in range(length):
            if step == length * 2 // 3:
                policy.reset([0])
                if state:
                    state["state"][0] = 0
            given = graph.sample(count, rng) | state
            results = dict(zip(graph.outputs, session.run(list(graph.outputs), given), strict=True))
            action = policy(graph.observation(given), action_mask=given.get("action_mask"), batched=True)
            for name, expected in named_parts(action, "action").items():
                if not agree(results[name], expected, graph.outputs[name]):
                    raise mismatch(name, results[name], expected, step)
            if state:
                entries = named_parts(policy.memory, "memory")
                check_state(graph, results["next_state"], entries, step)
                # Both go on from the same numbers, or rounding would grow until they part.
                state["state"] = graph.pack(entries).numpy()


def check_state(graph: Graph, state: np.ndarray, entries: dict[str, torch.Tensor], step: int) -> None:
    for name, actual in graph.unpack(torch.from_numpy(state)).items():
        expected = entries[name]
        if expected.is_floating_point():
            is_same = torch.allclose(actual.double(), expected.double(), rtol=1e-3, atol=1e-3, equal_nan=True)
        else:
            is_same = bool((actual == expected).all())
        if not is_same:
            raise mismatch(name, actual, expected, step)


def mismatch(name: str, actual: Any, expected: Any, step: int) -> UsageError:
    return UsageError(
        f"at step {step}, the file's {name} is {actual.tolist()!s:.200} where load_policy gives "
        f"{expected.tolist()!s:.200}, so nothing is written: does the policy keep or draw anything outside its "
        "`state`, or keep a number in it that float32 cannot hold?"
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
    parser.add_argument("--env-id", help="the run's own, to allow opening it for a run that has not stored its spaces")
    args = parser.parse_args()
    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        parser.error("--out must be a file that ends in .onnx")
    try:
        if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
            raise UsageError(f"{missing[0]} is missing: install the extra, with pip install '.[export]'")
        torch.set_num_threads(1)  # on a busy machine, threads make each small step wait
        policy = load(args.run, args.script, args.env_id)
        graph = Graph(policy)
        model = export(graph)
        check(model, graph, policy)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.out, model)
    except (UsageError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {args.out}, which acts as load_policy does.")
    print(GREEDY)
    print(f"To score that, give the script: --run-dir {shlex.quote(str(args.run))} --eval-only --eval-greedy")
    for kind, arrays in ("input", graph.inputs), ("output", graph.outputs):
        for name, space in arrays.items():
            print(f"  {kind:7}{name:20} {space.dtype!s:8} [{', '.join(map(str, ['batch', *space.shape]))}]")
    return 0
