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
            normalizer.observe(inputs[0][batch["valid"]])

    with ExitStack() as hooks:
        for normalizer in normalizers:
            hooks.enter_context(normalizer.register_forward_pre_hook(observe))
        _, features, _ = agent(batch)
        agent.values(features, batch["obs"])
