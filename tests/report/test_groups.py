"""Which runs are found, which share a curve, and what it is called."""

from pathlib import Path

import pytest
from made_runs import counts, make_run, plot, rows

PRESETS = {"A-v0": dict(gamma=0.99, learning_rate=0.001), "B-v0": dict(gamma=0.999, learning_rate=0.003)}


def sweep(name, tasks=PRESETS, score=1, **flags):
    for task in tasks:
        make_run(f"{name}/{task}", [score], env_id=task, defaults=PRESETS[task], **flags)


def methods(flags=""):
    """Each method's number of runs and its mean score."""
    table = rows(f"--aggregate --normalize A-v0=0:1 B-v0=0:1 {flags}")
    return {row[0]: (int(row[1]), float(row[3])) for row in table if len(row) > 3}


def test_a_label_names_the_flags_that_tell_groups_apart_and_the_caption_the_rest():
    sweep("a", ["B-v0"], total_timesteps=5000)
    sweep("b", total_timesteps=5000, norm_adv=False)
    assert counts() == [("norm-adv=False", 1), ("ppo", 1), ("norm-adv=False", 1)]
    assert "total-timesteps=5000" in plot().splitlines()[-1]


def test_a_flag_counts_even_at_a_presets_own_value():
    sweep("a", score=0.25)
    sweep("b", score=0.5, gamma=0.99)
    sweep("c", score=0.75, gamma=0.999)
    assert methods() == {"ppo": (2, 0.25), "gamma=0.99": (2, 0.5), "gamma=0.999": (2, 0.75)}
    sweep("d", ["B-v0"], learning_rate=0.001)
    assert "Left out: A-v0" in plot("--aggregate --normalize A-v0=0:1 B-v0=0:1")


def test_presets_and_budgets_do_not_split_a_method():
    for index, task in enumerate(PRESETS):
        sweep("a", [task], total_timesteps=index)
        sweep("b", [task], total_timesteps=index, stagger=True)
    sweep("c", exp_name="mine")
    assert methods() == {"ppo": (2, 1), "ppo, stagger=True": (2, 1), "mine": (2, 1)}


@pytest.mark.parametrize("is_older", [False, True])
def test_two_edits_of_a_script_are_two_curves(is_older):
    for name, script in enumerate(["one", "one", "two", "one two"]):
        make_run(str(name), script=script, is_older=is_older, num_threads=name)
    labels, seeds = zip(*counts(), strict=True)
    assert seeds == (2, 1, 1) and len(set(labels)) == 3


def test_only_free_flags_may_differ_within_a_group():
    for name, flags in enumerate([{}, dict(my_logging=True), dict(total_timesteps=5), dict(defaults={"width": 3})]):
        make_run(str(name), **flags)
    assert counts() == [("ppo", 2), ("total-timesteps=5", 1), ("ppo (width=3)", 1)]


def test_older_runs_are_labelled_by_the_settings_that_differ():
    sweep("a", is_older=True, preset="x", score=0)
    sweep("b", is_older=True, preset="x", clip_coef=0.3)
    assert methods() == {"clip-coef=0.2": (2, 0), "clip-coef=0.3": (2, 1)}
    sweep("c", ["A-v0"], is_older=True, preset="y", gamma=0.5)
    assert counts()[2] == ("clip-coef=0.2, preset=y", 1)


def test_label_renames_labels_folders_and_tasks():
    make_run("x/a", env_id="m:A-v0", clip_coef=0.2)
    make_run("y/a", env_id="m:A-v0", clip_coef=0.3)
    make_run("y/b", env_id="B-v0")
    table = rows("--label clip-coef=0.2=ε=0.2 runs/y=_wide --label 'A-v0=Task A' --out x.svg")
    assert [row[:2] for row in table] == [["B-v0", r"\_wide"], ["Task A", "ε=0.2"], ["Task A", r"\_wide"]]
    assert all(f"<!-- {name}" in Path("x.svg").read_text() for name in ["_wide (n=1)", "ε=0.2 (n=1)", "Task A"])
    assert "clip-coef=0.2; clip-coef=0.3" in plot("--label sac=SAC", code=2)
    assert "two groups on m:A-v0" in plot("--label runs=All", code=2)


def test_label_joins_settings_that_were_tuned_for_each_task():
    sweep("base", score=0)
    for index, task in enumerate(PRESETS):
        sweep("tuned", [task], learning_rate=index)
    assert "--label" in plot("--aggregate", code=2)
    assert methods("--label runs/tuned=Tuned ppo=PPO") == {"PPO": (2, 0), "Tuned": (2, 1)}


def test_each_run_counts_once_and_loops_of_links_bring_in_nothing():
    for name in "abc":
        make_run(name)
    Path("runs").rename("store")
    (make_run("own") / "best").mkdir()
    Path("runs/own/best/checkpoint.pt").touch()
    Path("runs/config.json").write_text("{}")
    links = {"first": "../store/a", "again": "../store/a", "latest": "own", "out": "..", "self": "self", "own/up": ".."}
    for link, target in links.items():
        Path("runs", link).symlink_to(target)
    assert counts("--label runs=Linked") == [("Linked", 2)]
    assert counts("store runs/first") == [("ppo", 4)]
