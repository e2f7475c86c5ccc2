"""Names groups by the flags that were chosen for them."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from onefile_rl.report.choices import Flags, followers
from onefile_rl.report.groups import Group, spell


def name_groups(groups: list[Group]) -> None:
    """Set the labels. A flag that tells a script's groups apart on some task is named on every task."""
    scripts = split(groups, lambda group: group.script)
    for own in scripts:
        tasks = split(own, lambda group: group.env_id)
        telling = {name for task in tasks for name in telling_flags(task)}
        for group in own:
            # Where the choices are unknown, any value may have been one.
            known = group.values if group.chosen is None else group.chosen
            group.flags = pick(known, telling)
            parts = spell(group.flags)
            if len(scripts) > 1 or not parts:
                parts.insert(0, group.script)
            group.label = ", ".join(parts)
        for task in tasks:
            note_other_defaults(task)
            for namesakes in split(task, lambda group: group.label):
                tell_apart(namesakes)


def telling_flags(task: list[Group]) -> set[str]:
    """The flags that tell one script's groups apart on one task."""
    names = differences([group.chosen for group in task if group.chosen is not None])
    if any(group.chosen is None for group in task):
        names |= differences([group.settings for group in task])
    return names


def tell_apart(namesakes: list[Group]) -> None:
    """The same flags can give other settings, as under another release's preset. The labels then show those."""
    names = differences([group.settings for group in namesakes])
    presets = {group.settings.get("preset") for group in namesakes}
    if len(presets) == len(namesakes):  # their names say enough
        names &= {"preset"}
    for group in namesakes:
        if shown := pick(group.values, names):
            group.label += f" ({', '.join(spell(shown))})"
            group.other_defaults = pick(group.other_defaults, group.other_defaults.keys() - names)


def note_other_defaults(task: list[Group]) -> None:
    """Record the settings that differ though no flag asked for it, so that no flag gets the credit for them."""
    known = [group for group in task if group.chosen is not None]
    for pair in itertools.combinations(known, 2):
        names = differences([group.settings for group in pair])
        if "preset" in names:  # it accounts for the others
            names = {"preset"}
        for group in pair:
            chosen = set(group.chosen or {})
            names -= chosen | followers(chosen, group.values)
        for group in pair:
            group.other_defaults |= pick(group.values, names)


def describe_unnamed(groups: list[Group]) -> str:
    """A sentence for the caption, on the flags that were chosen and that no label names."""
    every = [group.chosen or {} for group in groups]
    names = {name for group in groups for name in group.chosen or {} if name not in group.flags}
    varying = names & differences(every)
    parts = spell(pick(every[0], names - varying))
    parts += [f"{name.replace('_', '-')} (by task or script)" for name in sorted(varying)]
    return f" Also set: {', '.join(parts)}." if parts else ""


def split(groups: list[Group], key: Callable[[Group], Hashable]) -> list[list[Group]]:
    """Lists of the groups with equal keys, in order of first appearance."""
    parts: dict[Hashable, list[Group]] = {}
    for group in groups:
        parts.setdefault(key(group), []).append(group)
    return list(parts.values())


def differences(every: list[dict[str, Any]]) -> set[str]:
    """The names of the settings that are not the same in all."""
    names: set[str] = set()
    for other in every[1:]:
        names |= every[0].keys() ^ other.keys()
        names |= {name for name in every[0].keys() & other.keys() if every[0][name] != other[name]}
    return names


def pick(settings: Flags, names: set[str]) -> Flags:
    return {name: settings[name] for name in sorted(names) if name in settings}
