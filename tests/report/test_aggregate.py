import csv
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import draw, make_run, make_study, plot, rows
from rliable import metrics

from onefile_rl.report import estimates

STATISTICS = {
    estimates.iqm: metrics.aggregate_iqm,
    estimates.mean: metrics.aggregate_mean,
    estimates.optimality_gap: metrics.aggregate_optimality_gap,
}
# Runs by tasks, with many ties.
matrices = st.lists(st.tuples(*[st.integers(-4, 8)] * 3), min_size=1, max_size=7).map(lambda x: np.divide(x, 4))


@given(matrices)
def test_statistics_match_rliable_and_more_seeds_give_a_task_no_more_weight(scores):
    even = [np.tile(task, 4) for task in scores.T]  # so that a quarter is a whole number of runs
    for ours, theirs in STATISTICS.items():
        assert ours(list(scores.T)) == pytest.approx(theirs(scores))
        assert ours([np.tile(even[0], 3), *even[1:]]) == pytest.approx(ours(even))


def test_intervals_profiles_and_improvement_match_rliable(monkeypatch):
    # rliable needs arch 7, where one GARCH plot has a private decorator of pandas 2. Its bootstrap does not use it.
    with mock.patch("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda function: function):
        from rliable import library
    monkeypatch.setattr(np.random, "choice", np.random.RandomState(0).choice)  # rliable draws from the global one
    rng = np.random.default_rng(0)
    x, y = (rng.normal([0, 0.5, 1.1], [0.1, 0.3, 0.2], (runs, 3)).round(1) for runs in (10, 7))
    for ours, theirs in STATISTICS.items():
        _, intervals = library.get_interval_estimates({"x": x}, theirs, reps=4000)
        assert estimates.estimate(ours, list(x.T))[1:] == pytest.approx(intervals["x"].ravel(), abs=0.007)

    thresholds = np.array([-1, 0, 0.25, 0.5, 1, 2])
    shares, intervals = library.create_performance_profile({"x": x}, thresholds)
    ours = estimates.profile(list(x.T), thresholds)
    assert ours.value == pytest.approx(shares["x"])
    assert np.array(ours[1:]) == pytest.approx(intervals["x"], abs=1.01 / x.size)  # one run

    chances, intervals = library.get_interval_estimates({"x": (x, y)}, metrics.probability_of_improvement, reps=800)
    ours = estimates.improvement(list(x.T), list(y.T))
    assert ours.value == pytest.approx(chances["x"])
    assert ours[1:] == pytest.approx(intervals["x"].ravel(), abs=0.025)


def test_intervals_match_theory_and_runs_are_drawn_within_each_task():
    values = np.random.default_rng(0).normal(5, 2, 400)
    centre, low, high = estimates.summarise(values, "mean")
    assert (centre - low, high - centre) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)
    scores = [np.full(2 + task % 3, float(task)) for task in range(57)]
    assert estimates.estimate(estimates.mean, scores) == pytest.approx((28, 28, 28))
    assert estimates.improvement(scores, scores) == (0.5, 0.5, 0.5)


def test_a_study_from_folders_to_numbers():
    make_study(
        x={"m.n:A/b-v0": [-300, -100], "C-v0": [10, 20, 20, 20], "Flat-v0": [0, 0], "Own-v0": [1, 2]},
        y={"m.n:A/b-v0": [-300, 0], "C-v0": [0, 10], "Flat-v0": [0, 0]},
    )
    text = plot("--aggregate --normalize A/b-v0=-5e2:-100 --table x.csv")
    x, y, pair = csv.DictReader(Path("x.csv").read_text().splitlines())
    # Normalised, x has 0.5, 1 and 0.5, 1, 1, 1; y has 0.5, 1.25 and 0, 0.5.
    assert [float(x[title]) for title in ("Runs", "Mean", "Optimality gap")] == [6, 0.8125, 0.1875]
    assert [float(y[title]) for title in ("IQM", "Mean", "Optimality gap")] == [0.5, 0.5625, 0.5]
    assert (pair["Method"], pair["Against"], float(pair["Probability of improvement"])) == ("x", "y", 0.65625)
    assert all(part in text for part in ["2 tasks", "2 to 4", "-500 to -100", "C-v0 0 to 20", "Flat-v0", "Own-v0"])
    assert "any of C-v0, Flat-v0" in plot("--aggregate --normalize D-v0=0:1", code=2)


def test_default_ranges_do_not_stretch_noise_and_one_seed_gives_no_interval():
    make_study(x={"A-v0": [500], "B-v0": [500, 500]}, y={"A-v0": [495], "B-v0": [495, 495]})
    assert rows("--aggregate")[1] == ["y", "3", "0.990", "0.990", "0.010", "one seed, so no interval (A-v0)"]


@pytest.mark.parametrize("length", [20, 60])
def test_the_iqm_during_training_follows_each_task_to_its_end(length):
    for task, episodes, slopes in ("A-v0", 20, [3, 4, 5]), ("B-v0", length, [2, 6, 14]):
        for slope in slopes:
            make_run(f"{task}/{slope}", slope * np.arange(1, episodes + 1) / episodes, env_id=task)
    (axes,) = draw("--aggregate --panel curve --window 1 --normalize A-v0=0:1 B-v0=0:2").axes
    xs, iqms = axes.lines[0].get_data()
    end = 200 if length == 20 else 1  # steps, or a share of them
    assert xs[-1] == end and iqms == pytest.approx(xs / end * np.mean([3, 3, 4, 5]))
