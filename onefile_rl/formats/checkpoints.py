"""Brings a checkpoint of an older format up to format 3, one format at a time."""

import hashlib
import re
from pathlib import Path

import torch

from onefile_rl.errors import UsageError
from onefile_rl.formats.spaces import unpack_space
from onefile_rl.protocols import Data
from onefile_rl.trees import key_of, leaves, observed_parts, option_counts

RENAMED_IN_2 = {
    r"core\.lstm\.(\w+)_l0": r"memory.cell.\1",
    r"^return_scale": "reward_scaler.statistics",
    r"^(actor|critic)\.first": r"\1.0",
    r"^(actor|critic)\.second": r"\1.2",
}
RENAMED_IN_3 = {r"(\.parts\.[^.]+)\.(moments|mean|std|nonzeros)$": r"\1.normalizer.\2"}
RELEASED_SCRIPTS = {  # how the SHA-256 of each released script begins
    "ppo": ("c5b2bff3a1d9", "3863f0853e5a", "b1c5c27c4b50", "4d62d4049bb6"),
    "ppo_multigpu": ("ec47c89186e4", "2aaab2dae069", "16489c5849fb", "1c16e7e95ee9"),
    "ppg": ("2be3630e4bf9", "9976c37ba445", "1f0311089419", "21e00902de48"),
    "a2c_gae": ("dbf96a62370f", "fe54a9672392", "b9e509773b72", "fc523761dbd3"),
}


def released_name(script: Path) -> str | None:
    """Which of today's scripts acts as this stored one did. None if it was edited, as then nobody can tell."""
    digest = hashlib.sha256(script.read_bytes()).hexdigest() if script.is_file() else ""
    return next((name for name, starts in RELEASED_SCRIPTS.items() if digest.startswith(starts)), None)


def migrate(stored: Data) -> Data:
    """Optimisers are stored by the order of the agent's parameters, which no format has changed."""
    if not {"agent", "args", "progress"} <= stored.keys():
        raise UsageError("cannot read checkpoint.pt, which is not one of ours: use another folder")
    if stored["format"] == 1:
        stored = from_format_1(stored)
    if stored["format"] == 2:
        stored = from_format_2(stored)
    return stored


def from_format_1(stored: Data) -> Data:
    """It had other names in the same order, sums for statistics, and one more, untrained, input to each LSTM."""
    weights = stored["agent"]
    optimizers = [part for part in stored.values() if isinstance(part, dict) and "param_groups" in part]
    parameters = [key for key in weights if not key.endswith((".sums", ".mean", ".std"))]
    for index, key in enumerate(parameters):
        if key.endswith("lstm.weight_ih_l0"):
            for optimizer in optimizers:
                state = optimizer["state"].get(index, {})
                state |= {name: x[:, :-1].contiguous() for name, x in state.items() if x.shape == weights[key].shape}
            weights[key] = weights[key][:, :-1]

    for prefix in [key.removesuffix("sums") for key in weights if key.endswith(".sums")]:
        count, total, _ = weights.pop(prefix + "sums")
        mean = total / count.clamp(min=1)
        variance = weights[prefix + "std"].double().square().where(count > 0, 0)
        weights[prefix + "moments"] = torch.stack([count, mean, variance, torch.zeros_like(count)])

    args = stored["args"] | {"old_spaces": True}
    return stored | dict(format=2, agent=renamed(weights, RENAMED_IN_2), args=args, training_only=["aux_layer"])


def from_format_2(stored: Data) -> Data:
    """It kept a vector's statistics in the part itself, took no mask unless asked, and had fewer records."""
    args = {"mask_actions": False} | stored["args"]
    is_adapted = args.pop("old_spaces", False)
    progress = dict(given=None, earlier_budgets=[], script_hashes=["older-format"]) | stored["progress"]
    for opponent in progress.get("opponents", []):
        opponent["weights"] = weights_in_format_3(opponent["weights"])

    task = {"WRAPPERS": str(stored["wrappers"])} if "wrappers" in stored else {}
    if "spaces" in stored and not is_adapted:
        observation_space, action_space = map(unpack_space, stored["spaces"])
        observed = {key_of(path): (x.shape, option_counts(x)) for path, x in observed_parts(observation_space).items()}
        task["observations"] = str(observed)
        task["action parts"] = str(list(leaves(action_space)))
        task["actions"] = str(action_space)

    agent = weights_in_format_3(stored["agent"])
    return stored | dict(format=3, agent=agent, args=args, progress=progress, task=task, is_adapted=is_adapted)


def weights_in_format_3(weights: Data) -> Data:
    weights = renamed(weights, RENAMED_IN_3)
    moments = {key.removesuffix("moments"): x for key, x in weights.items() if key.endswith(".moments")}
    return weights | {f"{prefix}first_size": torch.zeros_like(x[0]) for prefix, x in moments.items()}


def renamed(weights: Data, patterns: dict[str, str]) -> Data:
    for old, new in patterns.items():
        weights = {re.sub(old, new, key): x for key, x in weights.items()}
    return weights
