import csv
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import cells, make_run, plot
from matplotlib.figure import Figure
from matplotlib.text import Text
from rliable import metrics

from onefile_rl.report import estimates, figures

STATISTICS = {
    estimates.iqm: metrics.aggregate_iqm,
    estimates.mean: metrics.aggregate_mean,
    estimates.optimality_gap: metrics.aggregate_optimality_gap,
}


@pytest.fixture(scope="module")
def rliable():
    # rliable needs arch 7, where one GARCH plot has a private decorator of pandas 2. Its bootstrap does not use it.
    with mock.patch("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda function: function):
        from rliable import library
    return library


def matrices(tasks):
    """Runs by tasks, with many ties."""
    row = st.lists(st.integers(-4, 8).map(lambda x: x / 4), min_size=tasks, max_size=tasks)
    return st.lists(row, min_size=1, max_size=7).map(np.array)


@given(st.integers(1, 5).flatmap(matrices))
def test_statistics_match_rliable(scores):
    for ours, theirs in STATISTICS.items():
        assert ours(list(scores.T)) == pytest.approx(theirs(scores))


@given(matrices(2), matrices(2))
def test_the_probability_of_improvement_matches_rliable(x, y):
    assert estimates.improvement(list(x.T), list(y.T)).value == pytest.approx(metrics.probability_of_improvement(x, y))


def test_intervals_and_profiles_match_rliable(rliable, monkeypatch):
    monkeypatch.setattr(np.random, "choice", np.random.RandomState(0).choice)  # rliable draws from the global one
    rng = np.random.default_rng(0)
    x, y = (rng.normal([0, 0.5, 1.1], [0.1, 0.3, 0.2], (runs, 3)).round(1) for runs in (10, 7))
    _, intervals = rliable.get_interval_estimates(
        {"x": x}, lambda s: np.array([f(s) for f in STATISTICS.values()]), reps=4000
    )
    for ours, interval in zip(STATISTICS, intervals["x"].T, strict=True):
        assert estimates.estimate(ours, list(x.T))[1:] == pytest.approx(interval, abs=0.007)

    thresholds = np.array([-1, 0, 0.25, 0.5, 1, 2])
    shares, intervals = rliable.create_performance_profile({"x": x}, thresholds)
    ours = estimates.profile(list(x.T), thresholds)
    assert ours.value == pytest.approx(shares["x"])
    assert np.array(ours[1:]) == pytest.approx(intervals["x"], abs=1.01 / x.size)  # one run

    _, intervals = rliable.get_interval_estimates({"x": (x, y)}, metrics.probability_of_improvement, reps=800)
    assert estimates.improvement(list(x.T), list(y.T))[1:] == pytest.approx(intervals["x"].ravel(), abs=0.025)


@given(matrices(4), st.integers(2, 3))
def test_more_seeds_give_a_task_no_more_weight(scores, times):
    even = [np.tile(task, 4) for task in scores.T]  # so that a quarter is a whole number of runs
    for statistic in STATISTICS:
        assert statistic([np.tile(even[0], times), *even[1:]]) == pytest.approx(statistic(even))


def test_runs_are_drawn_within_each_of_many_tasks():
    scores = [np.full(2 + task % 3, float(task)) for task in range(57)]
    assert estimates.estimate(estimates.mean, scores) == pytest.approx((28, 28, 28))
    assert estimates.improvement(scores, scores) == (0.5, 0.5, 0.5)


def study(**finals):
    for name, tasks in finals.items():
        for index, (task, scores) in enumerate(tasks.items()):
            for seed, score in enumerate(scores):
                make_run(f"{name}/{index}/{seed}", [score], env_id=task, exp_name=name, seed=seed)


def test_a_study_from_folders_to_numbers():
    study(
        x={"m.n:A/b-v0": [-300, -100], "C-v0": [10, 20, 20, 20], "Flat-v0": [7, 7], "Own-v0": [1, 2]},
        y={"m.n:A/b-v0": [-300, 0], "C-v0": [0, 10], "Flat-v0": [7, 7]},
    )
    text = plot("runs --aggregate --normalize m.n:A/b-v0=-5e2:-100 --table x.csv --out x.svg")
    x, y, pair = csv.DictReader(Path("x.csv").read_text().splitlines())
    # Normalised, x has 0.5, 1 and 0.5, 1, 1, 1; y has 0.5, 1.25 and 0, 0.5.
    assert [float(x[title]) for title in ("Runs", "Mean", "Optimality gap")] == [6, 0.8125, 0.1875]
    assert [float(y[title]) for title in ("IQM", "Mean", "Optimality gap")] == [0.5, 0.5625, 0.5]
    assert (pair["Method"], pair["Against"], float(pair["Probability of improvement"])) == ("x", "y", 0.65625)
    assert x["Notes"] == "2 to 4 seeds a task" and "Across 2 tasks" in text
    for part in "given: m.n:A/b-v0 -500 to -100.", "range seen, from the worst run to the best: C-v0 0 to 20.":
        assert part in text
    assert "Flat-v0 (every run scores 7, and no range was given); Own-v0 (no score for y)" in text
    caption = Path("x.caption.txt").read_text()
    assert "seen," in caption and "Own-v0" in caption and "Own-v0" not in Path("x.svg").read_text()

    text = plot("runs --aggregate --normalize Flat-v0=0:7 A/b-v0=-1:1 --label Flat-v0=Level")
    assert "Across 3 tasks" in text and "Level 0 to 7, m.n:A/b-v0 -1 to 1" in text
    assert "any of C-v0, Flat-v0" in plot("runs --aggregate --normalize D-v0=0:1", code=2)


def test_one_seed_gives_no_interval():
    study(x={"A-v0": [1], "B-v0": [0, 4]})
    rows = cells(plot("runs --aggregate --normalize A-v0=0:1 --out x.pdf --table x.tex"))
    assert rows[2:] == [["x", "3", "0.750", "0.750", "0.250", "1 to 2 seeds a task; one seed, so no interval (A-v0)"]]


@pytest.mark.parametrize("flags", ["", "--width 3.25", "--aggregate", "--aggregate --panel improvement"])
def test_figures_fit_a_page_with_all_their_text(monkeypatch, flags):
    long = "my_ppo with a long name, learning-rate=0.00031234, gamma=0.98"
    study(
        **{
            name: {f"{task}-v0": [0, i, 5][: 2 + (task == "A")] for task in "ABCD"}
            for i, name in enumerate([long, "b"])
        }
    )
    saved = []
    save = Figure.savefig

    def keep_and_save(figure, *args, **options):
        saved.append(figure)
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", keep_and_save)
    plot(f"runs {flags} --out x.png")
    (figure,) = saved
    assert figure.get_figwidth() <= 7 and min(text.get_size() for text in figure.findobj(Text)) >= 7
    with matplotlib.rc_context(figures.STYLE):
        figure.draw_without_rendering()
        box = figure.get_tightbbox()
    assert min(box.min) >= 0 and all(box.max <= figure.get_size_inches() + 0.01)
