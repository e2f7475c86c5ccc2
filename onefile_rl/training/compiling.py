"""--compile: each function that a script passes to `run.compiled` becomes one graph, or else runs as it is.

This leans on private parts of torch, which is one reason why it is not in the scripts.
"""

import gc
import os
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import cpp_builder, exc
from tqdm import tqdm

from onefile_rl.errors import UsageError, warn
from onefile_rl.training.cuda_graphs import replayed
from onefile_rl.training.lstm_operator import register_lstm
from onefile_rl.training.traced_adam import TracedAdam

IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"
TRACING = dict(
    trace_autograd_ops=True,
    skip_nnmodule_hook_guards=False,
    record_runtime_overhead=False,
    trace_numpy=False,  # it would draw NumPy's noise from torch
)
BUILDING = {
    "compile_threads": 1,
    "cpp.use_decompose_tanh": True,
    "cpp.dynamic_threads": True,  # they follow the free cores
    "size_asserts": False,
    "loop_ordering_after_fusion": False,  # on a GPU, it fails on clipping's _foreach_div_
    "fallback_random": True,  # the noise that the run would draw without the flag
}


@contextmanager
def compiler(replay_lstm: Callable) -> Iterator[Callable[[Callable], Callable]]:
    """Gives a function that compiles a function, once for each run."""
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise UsageError("--compile needs a C++ compiler: install g++, name one in CXX, or use --no-compile") from error
    register_lstm(replay_lstm)
    try:
        yield cache(Compiled)
    finally:
        gc.unfreeze()  # see `build`


def call(function: Callable, arguments: list[Any]) -> Any:
    return function(*arguments)


def all_but_global_state(guards: list[Any]) -> list[bool]:
    """torch's guard on its global state recompiles for each thread count. `current_mode` is checked in its place."""
    return [guard.guard_type != "GLOBAL_STATE" for guard in guards]


def current_mode() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class Compiled:
    """Runs a function as one graph, or else uncompiled. In pieces, it could skip `backward` or `step` in silence."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.name = getattr(function, "__name__", function)
        self.calls = 0
        self.has_failed = False
        # torch files its graphs under the code and its name, so each function of each run needs its own.
        self.code = call.__code__.replace(co_name=f"call_{secrets.token_hex(4)}")
        options: Any = {"guard_filter_fn": all_but_global_state}
        self.traced = torch.compile(
            FunctionType(self.code, globals()), fullgraph=True, backend=self.build, options=options
        )
        self.stand_in = lru_cache(8)(TracedAdam)
        self.shortcuts: list[tuple[Callable, Callable]] = []  # the guards and the code of each graph

    def __call__(self, *arguments: Any) -> Any:
        self.calls += 1
        if self.calls == 1:
            self.mode = current_mode()
        is_ready = self.calls > 2  # so that a mistake shows at once, with a plain traceback
        if is_ready and not self.has_failed and current_mode() == self.mode:
            try:
                given = [self.stand_in(x).refreshed() if isinstance(x, torch.optim.Optimizer) else x for x in arguments]
                return self.run(given)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self.give_up("a Python number or a shape keeps changing; hold a number in a buffer of the agent")
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = getattr(error, "inner_exception", error)
                self.give_up(str(cause).strip().partition("\n")[0] or f"torch's compiler raised {cause!r}")
        return self.function(*arguments)

    def give_up(self, reason: str) -> None:
        self.has_failed = True
        if IS_FIRST_RANK:
            warn(f"--compile cannot capture {self.name}, which runs as without the flag: {reason}")

    def run(self, arguments: list[Any]) -> Any:
        """torch.compile's own way in takes longer than acting does, so go straight to its guards and its code."""
        for fits, code in self.shortcuts:
            if fits({"function": self.function, "arguments": arguments}):
                return code(self.function, arguments)
        with torch._dynamo.config.patch(TRACING):
            result = self.traced(self.function, arguments)
        with suppress(AttributeError):  # they are private, and another torch may keep them elsewhere
            entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self.code)
            self.shortcuts = [(x.guard_manager.check, FunctionType(x.code, globals())) for x in entries]
        return result

    def build(self, graph: torch.fx.GraphModule, inputs: list[Any], **_: Any) -> Callable:
        check_inputs(graph, inputs)
        use_fusable_calls(graph)
        if IS_FIRST_RANK:
            tqdm.write(f"Compiling {self.name}")
        devices = devices_in(graph)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # advice on torch's own settings
            result = torch._inductor.compile(graph, inputs, BUILDING | {"cpp_wrapper": devices == {"cpu"}})
        if devices == {"cuda"}:  # a replay would leave out any work on the host
            result = replayed(result)
        gc.freeze()  # the compiler leaves many objects, which would slow every later garbage collection
        outputs = [node.meta["example_value"] for node in graph.graph.output_node().all_input_nodes]
        if any(has_one_column(x) for x in outputs):
            return lambda *given: [with_usual_strides(x) if has_one_column(x) else x for x in result(*given)]
        return result


def devices_in(graph: torch.fx.GraphModule) -> set[str]:
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return {x.device.type for x in values if isinstance(x, Tensor)}


def has_one_column(x: Any) -> bool:
    return isinstance(x, Tensor) and x.shape[1:] == (1,)


def with_usual_strides(column: Tensor) -> Tensor:
    """The compiler gives an axis of size 1 any stride, and an action that came back so would need a second graph."""
    return column.squeeze(1).unsqueeze(1)


def check_inputs(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
    for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(x, nn.Parameter) and len(node.users) > 32:
            raise NotImplementedError("it has a long loop, which would take minutes to compile")
        if isinstance(x, Tensor) and (x._backward_hooks or x._post_accumulate_grad_hooks):
            raise NotImplementedError("a parameter has a hook, which the graph would leave out")


def use_fusable_calls(graph: torch.fx.GraphModule) -> None:
    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.linear):
        x = node.all_input_nodes[0].meta["example_value"]
        y = node.meta["example_value"]
        is_acting = x.is_cpu and y.dtype == torch.float32 and not torch.is_grad_enabled()  # and not in autocast
        if is_acting and x.numel() * y.shape[-1] <= 2**16:
            node.target = small_linear
    for node in graph.graph.find_nodes(op="call_function", target=torch._foreach_norm):  # in clipping
        node.target = separate_norms
    graph.recompile()


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As loops that the compiler can fuse. For a few rows, a call to the matrix library costs more than its work."""
    return (x.unsqueeze(-2) * weight).sum(-1) + (0 if bias is None else bias)


def separate_norms(tensors: list[Tensor], ord: float = 2) -> list[Tensor]:
    """The compiler cannot fuse the call that takes them all at once."""
    return [torch.linalg.vector_norm(x, ord) for x in tensors]
