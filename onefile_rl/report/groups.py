"""Sorts runs into groups, which differ only in their seed."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from onefile_rl.report.choices import Flags, chosen_flags
from onefile_rl.report.run_folders import Run
from onefile_rl.report.script_defaults import read_defaults

# Flags that change how a run is carried out, and not what it learns.
INCIDENTAL = set(
    """seed run_dir checkpoint_interval log_interval eval_episodes eval_interval eval_seed capture_video track
    wandb_project_name wandb_entity cuda torch_deterministic num_threads compile backend dist_timeout
    num_workers tf32 local_num_envs n_aux_grad_accum old_spaces log_info""".split()
)
EVALUATION = {"eval_greedy", "eval_env_kwargs", "eval_max_steps"}  # incidental, unless evaluations are compared
# The defaults of flags that another script, or an earlier version, lacks: for folders copied without their script.
NEUTRAL = dict(sync_frac=1, mlp_layers=[], activation="tanh", critic_obs=[], adaptive_kl=None, mask_actions=False)
NEUTRAL |= dict(eval_env_kwargs={}, layer_norm=False, action_momentum=0, recompute_adv=False, final_gamma=None)
NEUTRAL |= dict(stagger=False, value_gain=1, clip_apart=False, linear_std=False, damp_rare=False)


@dataclass
class Group:
    env_id: str
    script: str  # or --exp-name
    runs: list[Run]
    settings: Flags  # resolved, without those at a neutral value
    chosen: Flags | None  # the flags that were given; None if that is unknown

    # Set by `name_groups`.
    label: str = ""
    flags: Flags = field(default_factory=dict)  # those in the label
    other_defaults: Flags = field(default_factory=dict)  # not chosen, yet not the same as in the task's other groups

    @functools.cached_property
    def values(self) -> Flags:
        """Every setting that some run of the group has."""
        return {name: value for run in self.runs for name, value in run.settings.items()}

    @property
    def counted(self) -> list[Run]:
        """The runs behind the mean: the finished ones or, while there are none, the rest."""
        started = [run for run in self.runs if run.score is not None]
        return [run for run in started if run.is_finished] or started

    def finals(self) -> np.ndarray:
        """Each counted run's score, in order of seed."""
        runs = sorted(self.counted, key=lambda run: run.settings.get("seed", 0))
        return np.array([run.score for run in runs])

    def notes(self, unit: str) -> list[str]:
        counted = self.counted
        empty = sum(run.score is None for run in self.runs)
        left_out = len(self.runs) - len(counted) - empty
        seeds = [run.settings.get("seed") for run in counted]
        versions = len({run.source for run in counted if run.source})
        notes = {
            "unfinished": bool(counted) and not counted[0].is_finished,
            "one seed, so no interval": len(counted) == 1,
            "a seed is repeated": len(set(seeds)) < len(seeds),
            f"mixes {versions} versions of the script": versions > 1,
            f"its defaults differ: {', '.join(spell(self.other_defaults))}": bool(self.other_defaults),
            f"{left_out} unfinished, not counted": left_out > 0,
            f"{empty} with no {unit}": empty > 0,
        }
        return [note for note, applies in notes.items() if applies]


def group_runs(runs: list[Run], is_evaluation: bool = False) -> list[Group]:
    """Runs form a group if they have the same task, script and settings, and were given the same flags."""
    ignored = INCIDENTAL | {"env_id", "exp_name"}
    if not is_evaluation:
        ignored |= EVALUATION
    neutral = neutral_values(runs)
    groups: list[Group] = []
    alike: dict[tuple[str, str], list[Group]] = defaultdict(list)  # by task and script
    choices = [(run, chosen_flags(run)) for run in runs]
    # Runs with unknown choices come last, so that each can join the only group that has its settings.
    for run, chosen in sorted(choices, key=lambda pair: pair[1] is None):
        env_id = run.settings["env_id"]
        script = script_of(run)
        settings = {name: x for name, x in run.settings.items() if neutral[script].get(name, ...) != x}
        settings = without(settings, ignored)
        if chosen is not None:
            chosen = without(chosen, ignored)
        group = find_group(alike[env_id, script], settings, chosen)
        if group is None:
            group = Group(env_id, script, [], settings, chosen)
            alike[env_id, script].append(group)
            groups.append(group)
        group.runs.append(run)
    return sorted(groups, key=lambda group: group.env_id)


def find_group(groups: list[Group], settings: Flags, chosen: Flags | None) -> Group | None:
    matches = [group for group in groups if group.settings == settings]
    if chosen is None and len(matches) == 1:
        return matches[0]
    return next((group for group in matches if group.chosen == chosen), None)


def neutral_values(runs: list[Run]) -> dict[str, Flags]:
    """For each script, the values that are the same as to come from a release without the flag."""
    shared: dict[str, set[str]] = {}  # the flags that every run of a script has
    for run in runs:
        shared.setdefault(script_of(run), set(run.settings)).intersection_update(run.settings)
    neutral = {script: dict(NEUTRAL) for script in shared}
    for run in runs:
        script = script_of(run)
        for name, value in without(read_defaults(run.source), shared[script]).items():
            neutral[script].setdefault(name, value)  # only one, or runs with two different defaults would be pooled
    return neutral


def script_of(run: Run) -> str:
    return str(run.settings.get("exp_name"))


def without(settings: Flags, names: set[str]) -> Flags:
    return {name: value for name, value in settings.items() if name not in names}


def spell(settings: Flags) -> list[str]:
    return [f"{name.replace('_', '-')}={value}" for name, value in settings.items()]
