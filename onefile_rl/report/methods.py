"""Recognises a method across tasks, whose presets give it other flags on each."""

import json
from dataclasses import dataclass

from onefile_rl.report.groups import NEUTRAL, Group, differences, spell
from onefile_rl.report.run_folders import Run
from onefile_rl.report.script_defaults import read_defaults

# For each flag, the ways to ask for it that give these runs: by its value, as JSON, or by leaving it to the preset.
Recipe = dict[str, set[str]]
Match = tuple[Recipe, list[Group]]
UNSET = "unset"


@dataclass
class Method:
    label: str
    groups: list[Group]  # one for each task

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def find_methods(groups: list[Group]) -> list[Method]:
    """A method is a script, with one choice for each flag that tells its groups apart within some task."""
    methods = []
    names = list(dict.fromkeys(group.settings.get("exp_name") for group in groups))
    for name in names:
        own = [group for group in groups if group.settings.get("exp_name") == name]
        tasks = [[group for group in own if group.env_id == x] for x in dict.fromkeys(group.env_id for group in own)]
        flags = sorted({flag for task in tasks for flag in differences([group.settings for group in task])})
        for recipe, members in match(tasks, flags):
            values = {flag: json.loads(min(ways - {UNSET})) for flag, ways in recipe.items() if ways != {UNSET}}
            values = {flag: x for flag, x in values.items() if UNSET not in recipe[flag] or NEUTRAL.get(flag, ...) != x}
            parts = [str(name)] * (len(names) > 1) + spell(values)
            methods.append(Method(", ".join(parts) or str(name), members))
    return methods


def match(tasks: list[list[Group]], flags: list[str]) -> list[Match]:
    """Recipes that account for every group: first those with more tasks, then more new groups, then named values."""
    found: list[Match] = []
    for task in tasks:  # narrow each recipe so far by each group here that agrees with it, and start new ones
        recipes = [(recipe_of(group, flags), group) for group in task]
        longer = [
            (both, [*members, group])
            for earlier, members in found
            for recipe, group in recipes
            if all((both := {flag: earlier[flag] & recipe[flag] for flag in flags}).values())
        ]
        found += longer + [(recipe, [group]) for recipe, group in recipes]
        best: dict[str, Match] = {}  # of equal recipes, the one with the most tasks
        for recipe, members in sorted(found, key=lambda pair: -len(pair[1])):
            best.setdefault(str([sorted(ways) for ways in recipe.values()]), (recipe, members))
        found = list(best.values())
    chosen: list[Match] = []
    order = [id(group) for task in tasks for group in task]
    left = set(order)

    def merit(pair: Match) -> tuple[int, int, int]:
        return len(pair[1]), len(left.intersection(map(id, pair[1]))), -list(pair[0].values()).count({UNSET})

    while left:
        chosen.append(max((pair for pair in found if left.intersection(map(id, pair[1]))), key=merit))
        left.difference_update(map(id, chosen[-1][1]))
    return sorted(chosen, key=lambda pair: order.index(id(pair[1][0])))


def recipe_of(group: Group, flags: list[str]) -> Recipe:
    run = max(group.runs, key=lambda run: len(run.source))
    preset = run.settings.get("preset")
    defaults = NEUTRAL | read_defaults(run.source, preset) | {"preset": preset}
    recipe = {}
    for flag in flags:
        is_unset = flag not in run.settings or run.settings[flag] == defaults.get(flag, ...)
        recipe[flag] = {json.dumps(run.settings[flag], sort_keys=True)} if flag in run.settings else set()
        recipe[flag] |= {UNSET} if is_unset else set()
    return recipe
