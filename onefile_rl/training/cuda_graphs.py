"""A compiled graph's kernels, recorded once and then launched as one.

torch's own `triton.cudagraphs` spends longer on each call than acting does.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def replayed(run: Callable) -> Callable:
    """With a recording for each set of shapes and of Python numbers."""
    recording_for = lru_cache(8)(lambda key: Recording(run))
    return lambda *inputs: recording_for(tuple(getattr(x, "shape", x) for x in inputs))(inputs)


class Recording:
    """A CUDA graph reads and writes fixed addresses. Weights stay at theirs, and other inputs are copied in and out."""

    def __init__(self, run: Callable) -> None:
        self.run = run
        self.calls = 0
        self.can_record = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.places: dict[int, Tensor] = {}  # where the graph finds each input that is a tensor
        self.copied: set[int] = set()  # the inputs that have been seen to move

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self.calls += 1
        if self.calls == 2:  # the first call loads and tunes the kernels, and so it always waits
            return self.try_out(inputs)
        if not self.can_record:
            return self.run(*inputs)
        moved = {i for i, place in self.places.items() if inputs[i].data_ptr() != place.data_ptr()}
        if self.graph is None or not moved <= self.copied:
            self.copied |= moved
            self.graph = self.record(inputs)
        with torch.inference_mode():  # an input may have been made in it
            for i in self.copied:
                self.places[i].copy_(inputs[i])
            self.graph.replay()
            for i in self.copied:  # the graph may have changed one, as when it adds to a gradient
                inputs[i].copy_(self.places[i])
        return [x.clone() for x in self.outputs]  # the next replay overwrites them

    def try_out(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run as usual, and see whether a replay could do the same."""
        earlier_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as notices:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.run(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(earlier_mode)
        waits = any("called a synchronizing" in str(notice.message) for notice in notices)
        are_plain = all(isinstance(x, Tensor) and not x.requires_grad for x in outputs)
        self.places = {i: x.detach() for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        are_dense = all(torch.empty_like(x).stride() == x.stride() for x in self.places.values())
        self.can_record = are_plain and are_dense and not waits
        return outputs

    def record(self, inputs: Sequence[Any]) -> torch.cuda.CUDAGraph:
        self.places |= {i: torch.empty_like(inputs[i]) for i in self.copied}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL and simulators have threads too
            self.outputs = self.run(*(self.places[i] if i in self.copied else x for i, x in enumerate(inputs)))
        return graph
