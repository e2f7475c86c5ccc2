"""What groups and methods are called, for runs that recorded their flags and for older ones."""

import json
from pathlib import Path

import pytest
from harness import ROOT
from made_runs import cells, counts, make_run, plot

from onefile_rl.report.script_defaults import read_defaults

SOURCE = (ROOT / "ppo.py").read_text()
OTHER_RELEASE = SOURCE.replace("gae_lambda=0.75", "gae_lambda=0.5")
PRESETS = {"CartPole-v1": "discrete", "Pendulum-v1": "continuous", "ALE/Pong-v5": "atari"}
RATES = [read_defaults(SOURCE, preset)["learning_rate"] for preset in PRESETS.values()]
PENDULUM = ["Pendulum-v1"]
either_age = pytest.mark.parametrize("is_recorded", [True, False])


def sweep(name, tasks=PRESETS, is_recorded=True, source=SOURCE, score=1, **flags):
    """A run on each task, with the settings that the script would resolve from the flags."""
    for task in tasks:
        preset = flags.get("preset", PRESETS[task])
        settings = read_defaults(source, preset) | dict(env_id=task, preset=preset, seed=name)
        if "gamma" in flags:
            settings["final_gamma"] = None
        if "hidden_size" in flags:
            settings["mlp_layers"] = []
        given = ["env_id", "run_dir", *flags] if is_recorded else None
        make_run(f"{name}/{task}", [score], source=source, given=given, **settings | flags)


def methods(tasks=PRESETS):
    """Each method's number of runs and its mean score."""
    ranges = " ".join(f"{task}=0:1" for task in tasks)
    plot(f"runs --aggregate --table methods.md --normalize {ranges}")
    rows = cells(Path("methods.md").read_text())[2:]
    return {row[0]: (int(row[1]), float(row[3].split()[0])) for row in rows if len(row) > 3}


@either_age
def test_an_ablation_is_named_and_the_stock_run_is_not(is_recorded):
    sweep("a", PENDULUM, is_recorded, total_timesteps=5000)
    sweep("b", PENDULUM, is_recorded, total_timesteps=5000, layer_norm=False)
    assert counts() == [("ppo", 1), ("layer-norm=False", 1)]
    assert "total-timesteps=5000" in plot("runs").splitlines()[-1]

    sweep("c", ["ALE/Pong-v5"], is_recorded, norm_obs=True)
    assert "norm-obs" in plot("runs").splitlines()[-1]


@either_age
def test_an_ablation_keeps_its_name_where_it_is_alone(is_recorded):
    sweep("a", PENDULUM, is_recorded)
    sweep("b", ["CartPole-v1", *PENDULUM], is_recorded, norm_adv=False)
    assert [label for label, _ in counts()] == ["norm-adv=False", "ppo", "norm-adv=False"]


@either_age
def test_a_setting_that_follows_from_a_flag_is_not_named(is_recorded):
    sweep("a", PENDULUM, is_recorded, preset="robot")
    sweep("b", PENDULUM, is_recorded, preset="robot", hidden_size=32)
    sweep("c", ["CartPole-v1"], is_recorded, preset="continuous")
    sweep("d", ["CartPole-v1"], is_recorded, preset="continuous", gamma=0.9)
    assert [label for label, _ in counts()] == ["ppo", "gamma=0.9", "ppo", "hidden-size=32"]
    assert "defaults" not in plot("runs")


def test_each_value_is_one_tasks_preset():
    tasks = ["CartPole-v1", *PENDULUM]
    sweep("a", tasks, score=0.25)
    sweep("b", tasks, score=0.5, gamma=0.99)
    sweep("c", tasks, score=0.75, gamma=0.999)
    assert methods(tasks) == {"ppo": (2, 0.25), "gamma=0.99": (2, 0.5), "gamma=0.999": (2, 0.75)}


def test_older_runs_that_two_methods_describe_count_for_both():
    tasks = ["CartPole-v1", *PENDULUM]
    sweep("a", tasks, is_recorded=False, score=0)
    sweep("b", tasks, is_recorded=False, score=0.5, gamma=0.99)
    sweep("c", tasks, is_recorded=False, score=1, gamma=0.999)  # on CartPole, no different from a
    assert methods(tasks) == {"ppo": (3, 0.25), "gamma=0.99": (2, 0.5), "gamma=0.999": (3, 0.75)}


def test_a_method_gets_no_runs_that_were_not_given_its_flags():
    sweep("a")
    sweep("b", PENDULUM, learning_rate=RATES[0])
    assert "Across 1 task" in plot("runs --aggregate --normalize Pendulum-v1=0:1 CartPole-v1=0:1")


@either_age
def test_presets_and_budgets_do_not_split_a_method(is_recorded):
    for index, task in enumerate(PRESETS):
        budget = dict(total_timesteps=1000 * index) if index else {}
        sweep("a", [task], is_recorded, **budget)
        sweep("b", [task], is_recorded, mask_actions=True, **budget)
    assert methods() == {"ppo": (3, 1), "mask-actions=True": (3, 1)}
    sweep("c", exp_name="mine")
    assert methods().keys() == {"ppo", "ppo, mask-actions=True", "mine"}


def test_a_grid_over_the_presets_own_values():
    for rate in RATES:
        sweep(str(rate), learning_rate=rate)
    assert methods() == {f"learning-rate={rate}": (3, 1) for rate in RATES}


def test_incidental_flags_and_age_do_not_part_seeds():
    sweep("a", PENDULUM, is_recorded=False, clip_coef=0.3)
    sweep("b", PENDULUM, clip_coef=0.3, seed="b", num_threads=2, eval_greedy=True)
    assert counts() == [("ppo", 2)]


@either_age
def test_another_releases_preset_is_never_pooled(is_recorded):
    sweep("a", PENDULUM, is_recorded)
    sweep("b", PENDULUM, is_recorded, source=OTHER_RELEASE)
    labels = ["ppo (gae-lambda=0.75)", "ppo (gae-lambda=0.5)"]
    assert counts() == [(label, 1) for label in labels]
    assert list(methods(PENDULUM)) == labels


@either_age
def test_a_flag_gets_no_credit_for_another_releases_preset(is_recorded):
    sweep("a", PENDULUM, is_recorded)
    sweep("b", PENDULUM, is_recorded, source=OTHER_RELEASE, clip_coef=0.3)
    stock, changed = cells(plot("runs"))[2:]
    assert (stock[1], changed[1]) == ("ppo", "clip-coef=0.3")
    assert "gae-lambda=0.75" in stock[-1]
    assert "gae-lambda=0.5" in changed[-1]


def test_two_defaults_of_a_new_flag_are_never_pooled():
    sweep("a", PENDULUM)
    for default in 1, 2:
        source = SOURCE.replace("    # -- Algorithm", f"    novelty: int = {default}\n    # -- Algorithm")
        sweep(f"b{default}", PENDULUM, source=source)
    assert [count for _, count in counts()] == [2, 1]


def test_an_older_runs_preset_is_a_flag_only_if_its_command_says_so():
    sweep("a", PENDULUM, is_recorded=False)
    sweep("b", PENDULUM, is_recorded=False, preset="robot")
    assert counts() == [("ppo (preset=continuous)", 1), ("ppo (preset=robot)", 1)]
    path = Path("runs/b/Pendulum-v1/config.json")
    config = json.loads(path.read_text()) | {"command": ["python", "ppo.py", "--preset", "robot"]}
    path.write_text(json.dumps(config))
    assert counts() == [("ppo", 1), ("preset=robot", 1)]


@pytest.mark.parametrize(("is_recorded", "stock"), [(True, "ppo"), (False, "layer-norm=True")])
def test_folders_without_their_script(is_recorded, stock):
    sweep("a", PENDULUM, is_recorded)
    sweep("b", PENDULUM, is_recorded, layer_norm=False)
    for path in Path("runs").glob("*/*/ppo.py"):
        path.unlink()
    assert counts() == [(stock, 1), ("layer-norm=False", 1)]


def test_a_label_joins_settings_that_were_tuned_for_each_task():
    sweep("base", score=0)
    for index, task in enumerate(PRESETS):
        sweep("tuned", [task], learning_rate=0.1 + index)
    assert "--label" in plot("runs --aggregate", code=2)
    rows = cells(plot("runs --aggregate --label runs/tuned=Tuned ppo=PPO"))
    assert [row[:3] for row in rows[2:4]] == [["PPO", "3", "0.000"], ["Tuned", "3", "1.000"]]


@pytest.mark.parametrize("given", ["gamma", [1], 3])
def test_a_damaged_record_of_flags_gets_a_message(given):
    path = make_run("a", [1]) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"given": given}))
    assert str(path) in plot("runs", code=2)
