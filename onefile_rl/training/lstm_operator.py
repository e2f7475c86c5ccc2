"""A script's `replay_lstm` as an operator that the compiler calls. Looking into it, it would unroll the loop."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def register_lstm(replay_lstm: Callable) -> None:
    """Wherever torch traces a call of this function, it puts the operator instead."""
    name = f"lstm_{register_lstm.cache_info().currsize}"  # a process may run several scripts
    tapes: dict[int, Any] = {}  # each LSTM's latest forward pass, with the addresses of its inputs
    usual_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def record(starts: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with torch._C._ForceDispatchKeyGuard(*usual_keys), torch.enable_grad():  # an operator runs below autograd
            inputs = [x.detach().requires_grad_() for x in inputs]
            return replay_lstm(starts, *inputs), inputs

    def outputs(starts: Tensor, inputs: list[Tensor]) -> Tensor:
        recorded = record(starts, inputs)
        if starts.is_cpu:  # a CUDA graph may keep no tensor aside, so there `gradients` records again
            tapes[inputs[-1].data_ptr()] = [x.data_ptr() for x in (starts, *inputs)], recorded
        return recorded[0].detach()

    def gradients(grad: Tensor, starts: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        addresses, recorded = tapes.pop(inputs[-1].data_ptr(), ([], ()))
        if addresses != [x.data_ptr() for x in (starts, *inputs)]:
            recorded = record(starts, inputs)
        grads = torch.autograd.grad(recorded[0], recorded[1], grad)
        return [x.clone(memory_format=torch.contiguous_format) for x in grads]

    def keep(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], *inputs[1])

    def differentiate(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
        starts, *inputs = ctx.saved_tensors
        return None, backward(grad, starts, inputs)

    forward = torch.library.custom_op(f"onefile_rl::{name}", outputs, mutates_args=())
    backward = torch.library.custom_op(f"onefile_rl::{name}_gradients", gradients, mutates_args=())
    forward.register_fake(lambda starts, inputs: inputs[1].new_empty(*starts.shape, inputs[1].shape[-1]))
    backward.register_fake(lambda grad, starts, inputs: [x.new_empty(x.shape) for x in inputs])
    forward.register_autograd(differentiate, setup_context=keep)
    substitute = torch.compiler.substitute_in_graph(replay_lstm, skip_signature_check=True)
    substitute(lambda starts, *inputs: getattr(torch.ops.onefile_rl, name)(starts, list(inputs)))
