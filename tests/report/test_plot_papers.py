"""Windows, the start of a curve, single panels and the table of tasks by methods."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import ROOT, Script
from hypothesis import given
from hypothesis import strategies as st
from made_runs import cells, curves, make_run, plot
from matplotlib.figure import Figure
from scipy.stats import trim_mean

from onefile_rl.report.aggregate_figure import PANELS
from onefile_rl.report.curves import store_curve
from onefile_rl.window import Window


@pytest.fixture
def drawn(monkeypatch):
    figures = []
    save = Figure.savefig

    def keep_and_save(figure, *args, **options):
        figures.append(figure)
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", keep_and_save)
    return figures


@given(st.lists(st.integers(1, 50), min_size=1).map(sorted), st.integers(1, 8), st.booleans())
def test_a_window_holds_the_values_that_its_definition_names(steps, size, is_share):
    window = Window(share=size / 8) if is_share else Window(size)
    expected = {}
    for end, step in enumerate(steps):
        so_far = steps[: end + 1]
        inside = [x for x in so_far if x > step - size / 8 * steps[-1]] if is_share else so_far[-size:]
        expected[step] = np.mean(inside)
    points = pd.DataFrame({"global_step": steps, "value": steps}, dtype=float)
    positions, means = store_curve(points, "global_step", window, 0, Path("curve.npz")).load()
    assert dict(zip(positions, means, strict=True)) == pytest.approx(expected)
    assert steps[window.start(steps) :] == inside


def test_a_share_of_the_steps_does_not_lag():
    make_run("a", [0] * 150 + [500] * 50)
    lagging = plot("runs")
    assert cells(lagging)[2][3] == "250" and "Note:" in lagging and "50%" in lagging
    prompt = plot("runs --window 25%")
    assert cells(prompt)[2][3] == "500" and "last 25% of the steps" in prompt and "Note:" not in prompt
    assert "Note:" not in plot("runs --window 20")
    assert dict(curves("--window 25%")["a"])[1600] == pytest.approx(100)


@pytest.mark.parametrize("window", ["0", "0%", "101%", "nan%", "0.1", "%"])
def test_a_bad_window_is_refused(window):
    assert "--window" in plot("runs --window", window, code=2)


def test_a_curve_starts_when_the_slowest_environment_has_ended_an_episode():
    folder = make_run("a", [], num_envs=2)
    rows = "4,1,2,0\n9,1,2,0\n14,1,2,0\n17,9,10,0\n19,1,2,0\n"  # one environment takes 2 steps, the other 10
    (folder / "episodes.csv").write_text("global_step,return,length,seconds\n" + rows)
    assert curves() == {"a": [[17, 3], [19, 2.6]]}


def test_a_curve_starts_after_every_first_episode_of_a_real_run():
    flags = "--num-envs 8 --learning-rate 0 --total-timesteps 2000 --vectorization sync"
    episodes = Script(ROOT / "ppo.py").train(flags, folder=Path("runs/a")).episodes()
    start = curves()["a"][0][0]
    lengths = episodes[episodes[:, 0] <= start, 2]
    assert len(lengths) >= 8 and start <= 8 * lengths.max() < episodes[-1, 0]


def two_methods(lengths=(20, 20)):
    """Returns rise in a straight line, by a slope for each run."""
    slopes = {"fast": [[3, 4, 5], [2, 6, 7]], "slow": [[1, 2, 3], [0, 1, 5]]}
    for name, tasks in slopes.items():
        for task, length, seeds in zip("AB", lengths, tasks, strict=True):
            for seed, slope in enumerate(seeds):
                returns = [slope * 10 * (i + 1) for i in range(length)]
                make_run(f"{name}/{task}/{seed}", returns, env_id=f"{task}-v0", exp_name=name, seed=seed)
    return slopes


def test_the_iqm_during_training(drawn):
    slopes = two_methods()
    plot("runs --aggregate --panel curve --window 1 --normalize A-v0=0:100 B-v0=0:200 --out x.png")
    (axes,) = drawn[0].axes
    for line, (on_a, on_b) in zip(axes.lines, slopes.values(), strict=True):
        steps, iqms = line.get_data()
        assert (steps[0], steps[-1]) == (10, 200)
        assert iqms == pytest.approx(steps * trim_mean([*np.divide(on_a, 100), *np.divide(on_b, 200)], 0.25))


def test_tasks_with_other_budgets_are_followed_to_their_ends(drawn):
    two_methods(lengths=(20, 60))
    rows = cells(plot("runs --aggregate --panel curve --window 1 --out x.png"))
    (axes,) = drawn[0].axes
    assert "Share" in axes.get_xlabel()
    for line, row in zip(axes.lines, rows[2:4], strict=True):
        assert line.get_xydata()[-1] == pytest.approx([1, float(row[2].split()[0])], abs=1e-3)


@pytest.mark.parametrize("panel", PANELS)
def test_one_panel_fits_a_column(drawn, panel):
    two_methods()
    plot(f"runs --aggregate --panel {panel} --label 'fast=a method with a long name, learning-rate=0.003' --out x.pdf")
    (figure,) = drawn
    assert len(figure.axes) == 1 and figure.get_figwidth() == 3.25
    assert "2 tasks" in Path("x.caption.txt").read_text()


def test_a_panel_that_has_nothing_to_show_is_refused():
    make_run("a", [1])
    for panel in "curve", "improvement":
        assert f"--panel {panel}" in plot(f"runs --aggregate --normalize A-v0=0:1 --panel {panel} --out x.png", code=2)
    assert not Path("x.png").exists()


def test_tasks_as_rows_and_methods_as_columns():
    finals = {
        "x": {"A-v0": [1000, 3000], "B-v0": [-0.5, -0.25], "C-v0": [500]},
        "y_z": {"A-v0": [9.4, 10.4], "B-v0": [-0.125, -0.125], "C-v0": [499.9], "D-v0": [1]},
    }
    for name, tasks in finals.items():
        for task, scores in tasks.items():
            for seed, score in enumerate(scores):
                make_run(f"{name}/{task}/{seed}", [score], env_id=task, exp_name=name, seed=seed)
    plot("runs --pivot --table x.tex")
    text = Path("x.tex").read_text()
    assert [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line] == [
        ["Task", "x", r"y\_z"],
        ["A-v0", r"\textbf{2,000} [1,000, 3,000]", "10 [9, 10]"],
        ["B-v0", "$-$0.375 [$-$0.500, $-$0.250]", r"\textbf{$-$0.125} [$-$0.125, $-$0.125]"],
        ["C-v0", r"\textbf{500}", r"\textbf{500}"],
        ["D-v0", "", r"\textbf{1.00}"],
    ]
    assert "{lrr}" in text and "1 to 2" in text

    plot("runs --pivot --aggregate --normalize A-v0=0:1000 B-v0=-1:0 C-v0=0:500 --table x.csv")
    *tasks, last = csv.DictReader(Path("x.csv").read_text().splitlines())
    assert [row["Task"] for row in tasks] == ["A-v0", "B-v0", "C-v0"]
    assert float(tasks[0]["y_z"]) == pytest.approx(9.9) and float(tasks[0]["x high"]) == 3000
    assert (
        f"{float(last['x']):.3f}" == cells(plot("runs --aggregate --normalize A-v0=0:1000 B-v0=-1:0 C-v0=0:500"))[2][2]
    )
