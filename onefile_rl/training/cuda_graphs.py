"""A compiled graph's kernels, recorded once and then launched as one.

torch's own `triton.cudagraphs` spends longer on each call than acting does.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from onefile_rl.errors import warn


def replayed(run: Callable) -> Callable:
    """`run`, replayed. A graph holds its shapes and Python numbers fixed, so each set of them gets its own."""
    recording_for = lru_cache(8)(lambda key: Recording(run))
    return lambda *inputs: recording_for(tuple(getattr(x, "shape", x) for x in inputs))(inputs)


class Recording:
    """A CUDA graph reads and writes fixed addresses. Weights stay at theirs, and other inputs are copied in and out."""

    def __init__(self, run: Callable) -> None:
        self.run = run
        self.is_new = True
        self.can_record = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.places: dict[int, Tensor] = {}  # where the graph finds each input that is a tensor
        self.copied: set[int] = set()  # the inputs that have been seen to move

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.is_new:
            return self.warm_up(inputs)
        moved = {i for i, place in self.places.items() if inputs[i].data_ptr() != place.data_ptr()}
        if self.can_record and (self.graph is None or moved - self.copied):
            self.copied |= moved
            self.record(inputs)
        if self.graph is None:
            return self.run(*inputs)
        with torch.inference_mode():  # an input may have been made in it
            for i in self.copied:
                self.places[i].copy_(inputs[i])
            self.graph.replay()
            for i in self.copied:  # the graph may have changed one, as when it adds to a gradient
                inputs[i].data.copy_(self.places[i])  # unseen by autograd, which may still need an unchanged one
        return [x.clone() for x in self.outputs]  # the next replay overwrites them

    def warm_up(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """An ordinary call loads and tunes the kernels, and shows whether a replay could do the same."""
        self.is_new = False
        outputs = self.run(*inputs)
        self.places = {i: x.detach() for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        are_dense = all(torch.empty_like(x).stride() == x.stride() for x in self.places.values())
        self.can_record = are_dense and all(isinstance(x, Tensor) and not x.requires_grad for x in outputs)
        return outputs

    def record(self, inputs: Sequence[Any]) -> None:
        self.places |= {i: torch.empty_like(inputs[i]) for i in self.copied}
        self.graph = torch.cuda.CUDAGraph()
        try:
            # NCCL and simulators have threads of their own.
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"), refusing_to_wait():
                self.outputs = self.run(*(self.places[i] if i in self.copied else x for i, x in enumerate(inputs)))
        except RuntimeError as error:  # recording executes nothing, so the ordinary call can follow
            self.graph, self.can_record = None, False
            warn(f"--compile cannot make a CUDA graph of one function, which is slower for that: {error!r:.100}")


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """A wait for the GPU would spoil the recording in a way that torch does not recover from."""
    earlier_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier_mode)
