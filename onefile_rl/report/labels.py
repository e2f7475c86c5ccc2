"""Gives groups, methods and environments the names that --label asks for."""

from collections.abc import Sequence
from pathlib import Path

from onefile_rl.report.errors import InputError
from onefile_rl.report.groups import Group
from onefile_rl.report.methods import Method
from onefile_rl.report.run_folders import find_runs


def find_env(name: str, env_ids: list[str]) -> list[str]:
    """An id may be given without its module."""
    return [name] if name in env_ids else [env_id for env_id in env_ids if env_id.rpartition(":")[2] == name]


def apply_labels(requests: list[str], items: Sequence[Group | Method], env_ids: list[str]) -> dict[str, str]:
    """Relabel the items in place, and return the environments' new names."""
    labels = [item.label for item in items]
    env_names: dict[str, str] = {}

    def find_items(old: str) -> list[Group | Method]:
        named = [item for item, label in zip(items, labels, strict=True) if label == old]
        if named:
            return named
        inside = find_runs(Path(old))  # by real path, as the folder may hold links to runs
        return [item for item in items if all(run.folder.resolve() in inside for run in item.runs)]

    for request in requests:
        # Either side may hold "=", so the longest start that names something is the old name.
        splits = [(request[:i], request[i + 1 :]) for i, sign in enumerate(request) if sign == "=" and i]
        splits = [(old, new) for old, new in splits if new and (find_env(old, env_ids) or find_items(old))]
        if not splits:
            names = "; ".join(dict.fromkeys([*labels, *env_ids]))
            raise InputError(f"--label {request} names nothing: give OLD=NEW, where OLD is a folder or one of: {names}")
        old, new = splits[-1]
        env_names |= dict.fromkeys(find_env(old, env_ids), new)
        for item in [] if find_env(old, env_ids) else find_items(old):
            item.label = new
    return env_names


def by_label(items: Sequence[Group | Method]) -> dict[str, dict[str, Group]]:
    """Each label's groups by environment. Items with one label are one method, so they cannot share a task."""
    joined: dict[str, dict[str, Group]] = {}
    for item in items:
        for group in item.groups if isinstance(item, Method) else [item]:
            if joined.setdefault(item.label, {}).setdefault(group.env_id, group) is not group:
                raise InputError(
                    f"two groups on {group.env_id} would be called {item.label}: give each its own --label"
                )
    return joined
