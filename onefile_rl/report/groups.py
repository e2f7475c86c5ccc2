"""Sorts runs into groups, which differ only in their seed, and names them."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from onefile_rl.report.run_folders import Run
from onefile_rl.report.script_defaults import read_defaults

# Flags that change how a run is carried out, and not what it learns.
INCIDENTAL = set(
    """seed run_dir checkpoint_interval log_interval eval_episodes eval_interval eval_seed capture_video track
    wandb_project_name wandb_entity cuda torch_deterministic num_threads compile backend dist_timeout
    local_num_envs n_aux_grad_accum old_spaces log_info""".split()
)
EVALUATION = {"eval_greedy", "eval_env_kwargs", "eval_max_steps"}  # incidental, unless evaluations are compared
# The defaults of flags that another script, or an earlier version, lacks: for folders copied without their script.
NEUTRAL = dict(sync_frac=1, mlp_layers=[], activation="tanh", critic_obs=[], adaptive_kl=None, mask_actions=False)
NEUTRAL |= dict(eval_env_kwargs={}, layer_norm=False, action_momentum=0, recompute_adv=False, final_gamma=None)
NEUTRAL |= dict(stagger=False)


@dataclass
class Group:
    env_id: str
    label: str
    runs: list[Run]
    settings: dict[str, Any]

    @property
    def counted(self) -> list[Run]:
        """The runs behind the mean: the finished ones or, while there are none, the rest."""
        started = [run for run in self.runs if len(run.points)]
        return [run for run in started if run.is_finished] or started

    def finals(self, window: int) -> np.ndarray:
        """Each counted run's score, in order of seed."""
        runs = sorted(self.counted, key=lambda run: run.settings.get("seed", 0))
        return np.array([run.points["value"].tail(window).mean() for run in runs])

    def notes(self, unit: str) -> list[str]:
        counted, empty = self.counted, sum(not len(run.points) for run in self.runs)
        left_out, seeds = len(self.runs) - len(counted) - empty, [run.settings.get("seed") for run in counted]
        versions = len({run.source for run in counted if run.source})
        notes = {
            "unfinished": bool(counted) and not counted[0].is_finished,
            "one seed, so no interval": len(counted) == 1,
            "a seed is repeated": len(set(seeds)) < len(seeds),
            f"mixes {versions} versions of the script": versions > 1,
            f"{left_out} unfinished, not counted": left_out > 0,
            f"{empty} with no {unit}": empty > 0,
        }
        return [note for note, applies in notes.items() if applies]


def group_runs(runs: list[Run], is_evaluation: bool = False) -> list[Group]:
    """A label names only the settings that tell a group from others in its panel."""
    ignored = INCIDENTAL if is_evaluation else INCIDENTAL | EVALUATION
    panels: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run, settings in zip(runs, comparable_settings(runs), strict=True):
        settings = {name: value for name, value in settings.items() if name not in ignored}
        panels[settings.pop("env_id")][json.dumps(settings, sort_keys=True)].append(run)
    groups = []
    for env_id, panel in sorted(panels.items()):
        every = [json.loads(key) for key in panel]
        for settings, members in zip(every, panel.values(), strict=True):
            # Between scripts the name says enough; within one, each difference is spelled out.
            name = settings.get("exp_name")
            siblings = [other for other in every if other.get("exp_name") == name]
            parts = [str(name)] if len(siblings) < len(every) or len(every) == 1 else []
            parts += spell({key: settings[key] for key in differences(siblings) if key in settings})
            groups.append(Group(env_id, ", ".join(parts) or str(name), members, settings))
    return groups


def comparable_settings(runs: list[Run]) -> list[dict[str, Any]]:
    """To leave a flag at its default is the same as to come from a release without it."""
    known: dict[Any, set[str]] = {}  # the flags that every run of a script has
    for run in runs:
        known.setdefault(run.settings.get("exp_name"), set(run.settings)).intersection_update(run.settings)
    every = []
    for run in runs:
        shared = known[run.settings.get("exp_name")]
        neutral = NEUTRAL | {name: x for name, x in read_defaults(run.source).items() if name not in shared}
        every.append({name: x for name, x in run.settings.items() if neutral.get(name, ...) != x})
    return every


def differences(every: list[dict[str, Any]]) -> list[str]:
    """The names of the settings that are not the same in all."""
    names = sorted({name for settings in every for name in settings})
    return [name for name in names if any(other.get(name, ...) != every[0].get(name, ...) for other in every)]


def spell(settings: dict[str, Any]) -> list[str]:
    return [f"{name.replace('_', '-')}={value}" for name, value in settings.items()]
