"""Names groups by the flags that tell them apart, or as --label asks."""

from pathlib import Path

from onefile_rl.errors import UsageError
from onefile_rl.report.groups import Group, Methods, differences, pick, split
from onefile_rl.report.runs import Flags, find_runs


def spell(flags: Flags) -> list[str]:
    return [f"{name.replace('_', '-')}={value}" for name, value in flags.items()]


def label_groups(groups: list[Group]) -> str:
    """Set the labels, and return a sentence for the caption on the chosen flags that they leave out."""
    scripts = split(groups, lambda group: group.script)
    unnamed = set()
    env_versions = {(group.env_id, group.chosen["env_hash"]) for group in groups if "env_hash" in group.chosen}
    for own in scripts:
        # A flag that tells a script's groups apart on some task is named on every task.
        tasks = split(own, lambda group: group.env_id)
        telling = {name for task in tasks for name in differences([group.chosen for group in task])}
        for group in own:
            was_edited = sum(env_id == group.env_id for env_id, _ in env_versions) > 1
            parts = spell(pick(group.chosen, telling | {"env_hash"} if was_edited else telling - {"env_hash"}))
            if len(scripts) > 1 or not parts:
                parts.insert(0, group.script)
            group.label = ", ".join(parts)
            unnamed |= group.chosen.keys() - telling - {"script_hash", "env_hash"}

    # The same flags can give other settings, as when the run that --init-from names was replaced.
    for namesakes in split(groups, lambda group: (group.env_id, group.label)):
        names = differences([group.settings for group in namesakes])
        for group in namesakes:
            if shown := pick(group.settings, names):
                group.label += f" ({', '.join(spell(shown))})"

    varying = unnamed & differences([group.chosen for group in groups])
    parts = spell(pick(groups[0].chosen, unnamed - varying))
    for name in sorted(varying):
        values = {text for group in groups for text in spell(pick(group.chosen, {name}))}
        parts.append(f"{min(values)} (in some)" if len(values) == 1 else f"{name.replace('_', '-')} (varies)")
    return f" Also set: {', '.join(parts)}." if parts else ""


def find_tasks(name: str, env_ids: list[str]) -> list[str]:
    """An id may be given without its module."""
    return [name] if name in env_ids else [env_id for env_id in env_ids if env_id.rpartition(":")[2] == name]


def title_of(env_id: str) -> str:
    """Without its module, unless that leaves only the name of a function, such as `make`."""
    name = env_id.rpartition(":")[2]
    return env_id if name.isidentifier() and name.islower() else name


def apply_labels(requests: list[str], groups: list[Group]) -> dict[str, str]:
    """Rename the groups that --label names, and return each task's title."""
    labels = [group.label for group in groups]
    env_ids = sorted({group.env_id for group in groups})
    short = [title_of(env_id) for env_id in env_ids]
    titles = dict(zip(env_ids, short if len(set(short)) == len(short) else env_ids, strict=True))

    def find_groups(old: str) -> list[Group]:
        if old in labels:
            return [group for group, label in zip(groups, labels, strict=True) if label == old]
        inside = find_runs(Path(old))  # by real path, as the folder may hold links to runs
        return [group for group in groups if all(run.path.resolve() in inside for run in group.runs)]

    for request in requests:
        # Either side may hold "=", so the longest start that names something is the old name.
        starts = [request[:index] for index in range(1, len(request) - 1) if request[index] == "="]
        old = next((start for start in reversed(starts) if find_tasks(start, env_ids) or find_groups(start)), None)
        if old is None:
            names = "; ".join(dict.fromkeys([*labels, *env_ids]))
            raise UsageError(f"--label {request} names nothing: give OLD=NEW, where OLD is a folder or one of: {names}")
        new = request.removeprefix(f"{old}=")
        if tasks := find_tasks(old, env_ids):
            titles |= dict.fromkeys(tasks, new)
        else:
            for group in find_groups(old):
                group.label = new
    return titles


def join_methods(groups: list[Group]) -> Methods:
    """Groups with one label are one method, so they cannot share a task."""
    methods: Methods = {}
    for group in groups:
        method = methods.setdefault(group.label, {})
        if group.env_id in method:
            raise UsageError(f"two groups on {group.env_id} would be called {group.label}: give each its own --label")
        method[group.env_id] = group
    return methods
