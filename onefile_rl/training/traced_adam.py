"""Adam inside a compiled graph, where its own `step` cannot go."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor


class TracedAdam:
    """Stands in for an Adam or an AdamW, and moves that optimiser's own state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        is_variant = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if not is_adam or is_variant or has_hooks:
            reason = f"its optimiser, {type(optimizer).__name__}, is not a plain Adam or AdamW"
            raise torch._dynamo.exc.TorchDynamoException(reason)
        self.optimizer = optimizer
        self.rates: dict[int, Tensor] = {}  # as tensors, so that a new rate needs no new graph
        self.param_groups: list[Mapping[str, Any]] = []

    def refreshed(self) -> Self:
        """With the optimiser's settings as they are now."""
        self.param_groups = []
        for index, group in enumerate(self.optimizer.param_groups):
            params = [p for p in group["params"] if p.requires_grad]  # given a frozen one, torch mixes up the gradients
            states = [self.optimizer.state[p] or self.first_state(p) for p in params]
            if index not in self.rates:
                self.rates[index] = group["params"][0].new_zeros(())
            rate = self.rates[index].fill_(group["lr"])
            self.param_groups.append(MappingProxyType(group | {"params": params, "lr": rate, "states": states}))
        return self

    def first_state(self, p: Tensor) -> dict[str, Tensor]:
        state = self.optimizer.state[p]
        state.update(step=p.new_zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        return state

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            rate = group["lr"]
            decay = group["weight_decay"]
            beta1, beta2 = group["betas"]
            for p, state in zip(group["params"], group["states"], strict=True):
                if (grad := p.grad) is None:
                    continue
                if decay and group["decoupled_weight_decay"]:
                    p.mul_(1 - rate * decay)
                elif decay:
                    grad = grad + decay * p
                count = state["step"].add_(1).double()
                mean = state["exp_avg"].lerp_(grad, 1 - beta1) / bias_correction(beta1, count)
                square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2) / bias_correction(beta2, count)
                p.sub_(rate * mean / (square.sqrt() + group["eps"]))


def bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta**count. The compiler takes an exp once, and would take a power again for every weight."""
    return 1 - (count * torch.full_like(count, beta).log()).exp()
