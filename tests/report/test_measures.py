"""Scores and curves, from episodes, charts and evaluations."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import counts, make_run, plot, rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from onefile_rl.report.measures import choose_metric, measure, smooth
from onefile_rl.report.runs import read_runs
from onefile_rl.window import Window


def chart(folder, points, purge_step=0, cut=0):
    """One start of a run, whose file lacks its last `cut` bytes. Files are read in order of name."""
    with SummaryWriter(folder, purge_step=purge_step, filename_suffix=".new") as board:
        for tag, step, value in points:
            board.add_scalar(tag, value, step)
    (path,) = folder.glob("*.new")
    (folder / f"0.tfevents.{len(list(folder.iterdir())):02}").write_bytes(path.read_bytes()[: -cut or None])
    path.unlink()


def curves(metric="return", size=1, x="steps"):
    runs = read_runs([Path("runs")])
    measure(runs, choose_metric(metric, Window(size)), x)
    return [np.transpose(run.curve).tolist() for run in runs if run.curve]


def evaluate(folder, evals="", latest=None):
    (folder / "evals.csv").write_text("global_step,return,length\n" + evals)
    if latest:
        (folder / "eval.json").write_text(json.dumps(latest))


@given(st.lists(st.integers(1, 50), min_size=1).map(sorted), st.integers(0, 8), st.integers(0, 8))
def test_a_window_holds_the_values_that_its_definition_names(steps, size, eighths):
    window = Window(size, eighths / 8)
    expected = {}
    for end, step in enumerate(steps):
        inside = [x for x in steps[: end + 1][-size:] if not eighths or x > step - eighths / 8 * steps[-1]]
        expected[step] = np.mean(inside)
    curve = smooth(np.array(steps), np.array(steps), window, 0)
    assert dict(zip(*curve, strict=True)) == pytest.approx(expected)
    assert steps[window.start(steps) :] == inside


def test_the_default_window_does_not_lag_on_a_short_run():
    make_run("a", [0] * 150 + [500] * 50)
    assert [rows(flags)[0][3] for flags in ("", "--window 25%", "--window 100")] == ["500", "500", "250"]


def test_a_curve_starts_when_the_slowest_environment_has_ended_an_episode():
    episodes = "4,1,2,0\n9,1,2,0\n14,1,2,0\n17,9,10,0\n19,1,2,0\n"  # one environment takes 2 steps, the other 10
    (make_run("a", num_envs=2) / "episodes.csv").write_text("global_step,return,length,seconds\n" + episodes)
    assert curves(size=100) == [[[17, 3], [19, 2.6]]]


def test_memory_holds_one_run_at_a_time():
    returns = np.random.default_rng(0).normal(size=50_000)
    sizes = [(make_run(name, returns) / "episodes.csv").stat().st_size for name in "abcd"]
    runs = read_runs([Path("runs")])
    tracemalloc.start()
    measure(runs, choose_metric("return", None), "steps")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * sizes[0] and kept < sizes[0] / 2
    assert [runs[-1].score, runs[-1].curve.ys[-1]] == pytest.approx([returns[-100:].mean()] * 2)


def test_charts_are_read_as_tensorboard_reads_them():
    folder = make_run("a")
    tags = ["x", "x/y", "a/x", "é" * 100, "(x.*"]
    rng = np.random.default_rng(0)
    for start, first in enumerate([0, 30, 10, 2**40]):
        points = [(tag, step, rng.integers(3) / 2) for step in range(first, first + 40) for tag in tags]
        chart(folder, points, purge_step=first, cut=1 + 9 * start)
    theirs = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    for tag in tags:
        assert curves(tag) == [[[point.step, point.value] for point in theirs.Scalars(tag)]]


def test_points_that_are_damaged_not_finite_or_taken_back_are_left_out():
    folder = make_run("a", [0] * 5)
    chart(folder, [("x", 10, 1), ("x", 15, 1234.5), ("x", 20, 2), ("x", 30, 99)])
    (path,) = folder.glob("*tfevents*")
    path.write_bytes(path.read_bytes().replace(np.float32(1234.5).tobytes(), np.float32(99).tobytes()) + bytes(100))
    chart(folder, [("x", 35, 3), ("x", 40, np.nan), ("x", 44, 6)], purge_step=21)
    assert curves("x", x="seconds") == [[[0, 1], [30, 2], [75, 3], [102, 6]]]


def test_success_and_a_run_without_it():
    chart(make_run("a"), [("charts/success_rate", 10, 0.25)])
    chart(make_run("b"), [("charts/success_rate", 10, 0.75)])
    chart(make_run("c"), [("eval/success_rate", 10, 0.125)])
    assert rows("--metric success")[0][2:] == ["2", "0.5", "0.25 to 0.75", "0.25 / 0.75", "0.0", "1 with no point"]
    assert rows("--metric eval-success")[0][2:4] == ["1", "0.125"]
    assert "charts/success_rate, eval/success_rate" in plot("--metric reward", code=2)
    assert "--eval-interval" in plot("--metric eval", code=2)


def test_only_evaluations_of_the_run_as_it_stands_count():
    evaluate(make_run("a", [0, 0]), "10,-2,7.5\n20,4,8.25\n")
    evaluate(make_run("b", [0, 0]), latest={"returns": [5, 7], "global_step": 20})
    evaluate(make_run("extended", [0, 0]), latest={"returns": [99], "global_step": 10})
    evaluate(make_run("killed", [0, 0], finished=False), "10,3,1\n20,99,1\n30,1")
    Path("runs/killed/progress.json").write_text(json.dumps({"global_step": 10, "episodes": 1}))
    assert curves("eval") == [[[10, -2], [20, 4]], [[20, 6]], [[10, 99]], [[10, 3]]]
    assert rows("--metric eval --x seconds --out x.svg")[0][2:6] == ["2", "5", "4 to 6", "4 / 6"]
    Path("runs/b/eval.json").write_text("[]")
    assert "runs/b/eval.json" in plot("--metric eval", code=2)


@pytest.mark.parametrize("change", [dict(eval_greedy=True), dict(eval_env_kwargs={"g": 2})])
def test_other_ways_to_evaluate_part_only_the_evaluations(change):
    for name, flags in dict(a={}, b=dict(eval_interval=10), c=change).items():
        evaluate(make_run(name, **flags), "10,1,1\n")
    assert counts() == [("ppo", 3)]
    assert [seeds for _, seeds in counts("--metric eval")] == [2, 1]
