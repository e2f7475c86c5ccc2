"""Joins groups across tasks into methods, by their labels."""

from dataclasses import dataclass

from onefile_rl.report.choices import would_give
from onefile_rl.report.groups import Group
from onefile_rl.report.naming import split
from onefile_rl.report.run_folders import Run


@dataclass
class Method:
    label: str
    groups: list[Group]  # one for each task

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def find_methods(groups: list[Group]) -> list[Method]:
    """Groups belong to one method if they have the same script and the same flags in their labels."""
    methods = []
    for own in split(groups, lambda group: group.script):
        tasks = split(own, lambda group: group.env_id)
        for members in split(own, lambda group: group.label):
            first = members[0]
            covered = {group.env_id for group in members}
            for task in tasks:
                matches = [group for group in task if group.env_id not in covered and stands_for(group, first)]
                if len(matches) == 1:
                    members.append(matches[0])
            methods.append(Method(first.label, members))
    return methods


def stands_for(group: Group, other: Group) -> bool:
    """Whether `group` has the very settings that the flags of `other`, a group on another task, would give it.

    This is only for runs that did not record their flags: in those, a flag at the preset's own value left no trace.
    """
    if any(run.given is not None for run in group.runs):
        return False
    return group.flags.keys() < other.flags.keys() and would_give(other.flags, group.values)
