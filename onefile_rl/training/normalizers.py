"""Updates a `Normalizer` that lies outside any `Encoder`. Only a forward pass shows what its input is."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from onefile_rl.script import Agent, Data, Script


def update(script: Script, normalizers: set[nn.Module], agent: Agent, batch: Data) -> None:
    waiting = set(normalizers)

    def observe(normalizer: Any, inputs: tuple[Tensor, ...]) -> None:
        if normalizer in waiting:
            waiting.remove(normalizer)
            rows = valid_rows(inputs[0], batch["valid"])
            normalizer.observe(script.tame(rows, normalizer.deviation, "a Normalizer's input"))

    with ExitStack() as hooks:
        for normalizer in normalizers:
            hooks.enter_context(normalizer.register_forward_pre_hook(observe))
        _, features, _ = agent(batch)
        agent.values(features, batch["obs"])


def valid_rows(x: Tensor, valid: Tensor) -> Tensor:
    """The time and batch axes of `x` may be flattened, with each other and with the axes that follow them."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) % valid.numel():  # then they are not the steps' own
        return rows
    return rows.unflatten(0, (*valid.shape, -1))[valid].flatten(0, 1)
