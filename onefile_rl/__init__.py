"""The optional part of Onefile RL: what only some runs need, and the tools for before and after training.

A script calls only the functions that are named here. Each is imported on first use, so that the tools load no torch.
"""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onefile_rl.envs.finals import merge_finals as merge_finals
    from onefile_rl.envs.masks import join_masks as join_masks
    from onefile_rl.envs.vectors import make_vector as make_vector
    from onefile_rl.formats.checkpoints import migrate as migrate
    from onefile_rl.formats.flag_files import read_flag_file as read_flag_file
    from onefile_rl.formats.spaces import adapt_spaces as adapt_spaces
    from onefile_rl.policy.trained import load_policy as load_policy
    from onefile_rl.training.compiling import compiler as compiler
    from onefile_rl.training.curriculum import connect_callback as connect_callback
    from onefile_rl.training.hooks import make_hooks as make_hooks
    from onefile_rl.training.images import as_image as as_image
    from onefile_rl.training.scales import scale_metrics as scale_metrics
    from onefile_rl.training.self_play import play_turns as play_turns
    from onefile_rl.training.stalls import explain_stall as explain_stall
else:
    MODULES = {
        "adapt_spaces": "formats.spaces",
        "as_image": "training.images",
        "compiler": "training.compiling",
        "connect_callback": "training.curriculum",
        "explain_stall": "training.stalls",
        "join_masks": "envs.masks",
        "load_policy": "policy.trained",
        "make_hooks": "training.hooks",
        "make_vector": "envs.vectors",
        "merge_finals": "envs.finals",
        "migrate": "formats.checkpoints",
        "play_turns": "training.self_play",
        "read_flag_file": "formats.flag_files",
        "scale_metrics": "training.scales",
    }

    def __getattr__(name: str) -> Any:
        if name not in MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{MODULES[name]}"), name)


def refuse_fenced_copy() -> None:
    """A script of version 0.3.0 reaches the package through its function `extra`, for modules that are gone."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "extra" and "RELEASED_METHODS" in frame.f_globals:
            raise frame.f_globals["UsageError"](
                f"{frame.f_locals['wanted_by']} needs the package, which no longer serves a copy of version 0.3.0: "
                "upgrade the copy as CHANGELOG.md says under 'Upgrading a copy'"
            )


refuse_fenced_copy()
