"""Sorts runs into groups, which differ only in their seed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onefile_rl.report.measures import Metric
from onefile_rl.report.runs import Flags, RunFolder

Item = TypeVar("Item")

# The flags that do not affect learning, for older runs, which do not record them as `free`.
INCIDENTAL = """run_dir checkpoint_interval log_interval log_info eval_interval eval_seed capture_video
    track wandb_project_name wandb_entity cuda torch_deterministic tf32 bf16 num_threads num_workers compile backend
    dist_timeout n_aux_grad_accum old_spaces""".split()
EVALUATION = {"eval_episodes", "eval_greedy", "eval_env_kwargs", "eval_max_steps"}  # they matter only in evaluations


@dataclass
class Group:
    env_id: str
    script: str  # or --exp-name
    runs: list[RunFolder]
    settings: Flags
    chosen: Flags  # the settings that the user chose
    label: str = ""

    @property
    def counted(self) -> list[RunFolder]:
        """The runs behind the mean: the finished ones or, while there are none, the rest."""
        scored = [run for run in self.runs if run.score is not None]
        return [run for run in scored if run.is_finished] or scored

    def finals(self) -> np.ndarray:
        """Each counted run's score, in order of seed."""
        runs = sorted(self.counted, key=lambda run: run.config.args.get("seed") or 0)
        return np.array([run.score for run in runs])

    def notes(self, unit: str) -> list[str]:
        counted = self.counted
        unscored = sum(run.score is None for run in self.runs)
        empty = sum(run.first_score is None for run in self.runs)
        unfinished = len(self.runs) - len(counted) - unscored
        seeds = {run.config.args.get("seed") for run in counted}
        notes = {
            "unfinished": any(not run.is_finished for run in counted),
            "one seed, so no interval": len(counted) == 1,
            "a seed is repeated": len(seeds) < len(counted),
            f"{unfinished} unfinished, not counted": unfinished > 0,
            f"{unscored - empty} trained on after the last evaluation, not counted": unscored > empty,
            f"{empty} with no {unit}": empty > 0,
        }
        return [note for note, applies in notes.items() if applies]


Methods = dict[str, dict[str, Group]]  # each label's groups, by task


def describe_method(groups: list[Group], unit: str, titles: dict[str, str]) -> str:
    """The notes of one label's groups. A note that does not hold on every task names its tasks."""
    tasks = defaultdict(list)
    for group in groups:
        for note in group.notes(unit):
            tasks[note].append(titles[group.env_id])
    notes = [note if len(some) == len(groups) else f"{note} ({', '.join(some)})" for note, some in tasks.items()]
    if len({group.chosen["script_hash"] for group in groups}) > 1:
        notes.append("its script differs by task")
    return "; ".join(notes)


def count_seeds(groups: list[Group]) -> str:
    counts = sorted(len(group.counted) for group in groups)
    return f"{counts[0]} to {counts[-1]}" if counts[0] < counts[-1] else str(counts[0])


def group_runs(runs: list[RunFolder], metric: Metric) -> list[Group]:
    """Runs form a group if they have the same task, script and settings, and were given the same flags."""
    groups = []
    for own in split(runs, lambda run: run.config.args.get("exp_name")):
        script = str(own[0].config.args.get("exp_name"))
        tasks = split(own, lambda run: run.config.args["env_id"])
        # Where a run has no record of the flags that were given, the settings that differ stand in for them.
        differing = {name for task in tasks for name in differing_settings([settings_of(x, metric) for x in task])}
        for task in tasks:
            is_recorded = all(run.config.given is not None for run in task)
            for run in task:
                settings = settings_of(run, metric)
                names = set(run.config.given or []) if is_recorded else differing
                chosen = pick(settings, names) | history_of(run)
                groups.append(Group(run.config.args["env_id"], script, [run], settings, chosen))
    alike = split(groups, lambda group: (group.env_id, group.script, group.chosen, group.settings))
    for first, *others in alike:
        first.runs += [other.runs[0] for other in others]
    return sorted((first for first, *_ in alike), key=lambda group: group.env_id)


def settings_of(run: RunFolder, metric: Metric) -> Flags:
    """The flags that can change the metric, apart from the task and the seed."""
    ignored = {*(run.config.free or INCIDENTAL), *EVALUATION, "env_id", "exp_name", "seed", "local_num_envs"}
    ignored.discard("total_timesteps")
    if metric.unit == "evaluation":
        ignored -= EVALUATION
    return pick(run.config.args, run.config.args.keys() - ignored) | pick(run.evaluation, EVALUATION)


def history_of(run: RunFolder) -> Flags:
    """What tells runs apart though it is no flag. Under an earlier budget, the learning rate had another schedule."""
    history = {"script_hash": run.script_hash}
    if run.config.env_hashes:
        history["env_hash"] = "+".join(run.config.env_hashes)
    for name, trained_with in ("script_hash", run.config.script_hashes), ("env_hash", run.config.env_hashes):
        if name in run.evaluation and run.evaluation[name] not in (trained_with or []):
            history[f"eval_{name}"] = str(run.evaluation[name])[:8]
    if run.config.earlier_budgets:
        history["earlier_budgets"] = "+".join(map(str, run.config.earlier_budgets))
    return history


def differing_settings(every: list[Flags]) -> set[str]:
    """Of the flags that all have, those that differ. The name of a preset stands for all that follows from it."""
    presets = split(every, lambda settings: settings.get("preset"))
    names = {name for alike in presets for name in differences(alike) if all(name in settings for settings in alike)}
    return names | {"preset"} if len(presets) > 1 else names


def differences(every: list[Flags]) -> set[str]:
    """The names that are missing from some, or whose values are not all the same."""
    names = {name for flags in every for name in flags}
    return {name for name in names if any(name not in flags or flags[name] != every[0][name] for flags in every)}


def pick(flags: Flags, names: set[str]) -> Flags:
    return {name: flags[name] for name in sorted(names) if name in flags}


def split(items: list[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """Lists of the items with equal keys, in order of first appearance. A key need not be hashable."""
    keys = [key(item) for item in items]
    parts = defaultdict(list)
    for item, own_key in zip(items, keys, strict=True):
        parts[keys.index(own_key)].append(item)
    return list(parts.values())
