"""Which flags were chosen for a run, and which settings follow from those."""

from typing import Any

from onefile_rl.report.run_folders import Run
from onefile_rl.report.script_defaults import read_defaults

Flags = dict[str, Any]

# To give the first flag sets aside the preset's value of the second, which is then empty.
SETS_ASIDE = {"gamma": "final_gamma", "hidden_size": "mlp_layers"}
# What --init-from takes from the run that it names.
NETWORK = {"hidden_size", "mlp_layers", "activation", "layer_norm", "linear_std", "action_momentum", "damp_rare"}


def chosen_flags(run: Run) -> Flags | None:
    """The flags that were given, with their values. None if the folder has neither a record of them nor its script."""
    names = run.given if run.given is not None else changed_from_preset(run)
    if names is None:
        return None
    return {name: value for name, value in run.settings.items() if name in names or name == "earlier_budgets"}


def changed_from_preset(run: Run) -> set[str] | None:
    """For a run that did not record its flags: those that differ from the preset in its own script."""
    preset = read_defaults(run.source, run.settings.get("preset"))
    if not preset:
        return None
    changed = {name for name, value in run.settings.items() if name in preset and value != preset[name]}
    changed.discard("preset")  # it is filled in even if it was not given
    if any(word.partition("=")[0] == "--preset" for word in run.command):
        changed.add("preset")
    if "final_gamma" in changed and run.settings["final_gamma"] is None:
        changed.add("gamma")  # the only trace of a --gamma at the preset's own value
    return changed - followers(changed, run.settings)


def followers(chosen: set[str], settings: Flags) -> set[str]:
    """The settings that the chosen flags decided, in place of the preset."""
    names = {other for name, other in SETS_ASIDE.items() if name in chosen and not settings.get(other)}
    if "init_from" in chosen and settings.get("init_from"):
        names |= NETWORK
    return names


def would_give(flags: Flags, settings: Flags) -> bool:
    """Whether the settings are as these flags would leave them."""
    for name, other in SETS_ASIDE.items():
        if name in flags and other not in flags and settings.get(other):
            return False
    return all(name in settings and settings[name] == value for name, value in flags.items())
