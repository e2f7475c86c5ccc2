import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, Script
from made_runs import cells, curves, make_run, plot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter


def chart(folder, tag, values, purge_step=0):
    """One session of a run. Files are read in order of name."""
    with SummaryWriter(folder, purge_step=purge_step, filename_suffix=".new") as board:
        for step, value in values.items():
            board.add_scalar(tag, value, step)
    (path,) = folder.glob("*.new")
    path.rename(folder / f"events.out.tfevents.{len(list(folder.glob('events.*')))}")


def points(metric):
    """Each run's [step, value]."""
    stored = curves(f"--metric {metric} --window 1")
    return [stored[name] for name in sorted(stored)]


def test_points_that_a_continued_run_took_back_are_gone():
    folder = make_run("a", [0] * 5)
    chart(folder, "losses/x", {10: 1, 20: 2, 30: 99, 40: 99, 50: 99})
    chart(folder, "losses/x", {35: 3, 40: float("nan"), 45: 99}, purge_step=21)
    chart(folder, "losses/x", {44: 6}, purge_step=41)
    assert points("losses/x") == [[[10, 1], [20, 2], [35, 3], [44, 6]]]
    assert curves("--metric losses/x --window 1 --x seconds") == {"a": [[0, 1], [30, 2], [75, 3], [102, 6]]}
    text = plot("runs --metric losses/x --window 2 --x seconds --out x.png")
    assert [row[3] for row in cells(text)] == ["Final losses/x", "---", "4.5"] and text.startswith("|")


def test_charts_are_read_as_tensorboard_reads_them():
    folder = make_run("a", [0])
    tags = ["x", "x/y", "a/x", "é" * 100, "(x.*"]
    rng = np.random.default_rng(0)
    for session, first in enumerate([0, 30, 10, 2**40]):
        with SummaryWriter(folder, purge_step=first, filename_suffix=".new") as board:
            board.add_text("notes", " ".join(tags) + ":\x02\x08\x01", first)  # it ends as a restart is encoded
            for step in range(first, first + 40):
                board.add_histogram("x", rng.normal(size=5), step, bins=2)
                for tag in tags:
                    board.add_scalar(tag, rng.integers(3) / 3, step)
        (path,) = folder.glob("*.new")
        (folder / f"events.out.tfevents.{session}").write_bytes(path.read_bytes()[: -1 - 9 * session])  # killed
        path.unlink()
    (folder / "events.out.tfevents.9").touch()
    theirs = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    for tag in tags:
        assert points(f"'{tag}'") == [[[point.step, point.value] for point in theirs.Scalars(tag)]]


def test_a_damaged_point_is_left_out():
    folder = make_run("a", [0])
    chart(folder, "x", {10: 1, 20: 1234.5, 30: 3})
    (path,) = folder.glob("events.*")
    damaged = path.read_bytes().replace(np.float32(1234.5).tobytes(), np.float32(99).tobytes())
    path.write_bytes(damaged + bytes(100))
    assert points("x") == [[[10, 1], [30, 3]]]


def test_success_and_a_run_without_it():
    chart(make_run("a", [1]), "charts/success_rate", {10: 0, 20: 0.5})
    chart(make_run("b", [1]), "charts/success_rate", {10: 0.5, 20: 1})
    chart(make_run("c", [1]), "eval/success_rate", {10: 0, 20: 0.125})
    row = cells(plot("runs --metric success"))[2]
    assert (row[2], row[3], row[5], row[7]) == ("2", "0.5", "0.25 / 0.75", "1 with no point")
    assert cells(plot("runs --metric eval-success"))[2][2:4] == ["1", "0.125"]
    message = plot("runs --metric reward --out x.png", code=2)
    assert "'reward'" in message and "return, eval, charts/success_rate, eval/success_rate" in message
    assert "--eval-interval" in plot("runs --metric eval", code=2) and not Path("x.png").exists()


@pytest.mark.slow
def test_checkpoints_and_charts_are_read_without_torch():
    folder = make_run("a", [1])
    chart(folder, "losses/x", {10: 1})
    torch.save(dict(weights=torch.ones(2), progress=dict(episodes=1)), folder / "checkpoint.pt")
    program = "import sys; from onefile_rl.report.plot import main; assert main() == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "runs", "--metric", "losses/x", "--out", "x.png"], check=True)


def test_evaluations():
    (make_run("a", [0, 0]) / "evals.csv").write_text("global_step,return,length\n10,-2,7.5\n20,4,8.25\n")
    (make_run("b", []) / "eval.json").write_text(json.dumps({"returns": [5, 7], "global_step": 20}))
    (make_run("c", [0], finished=False) / "evals.csv").write_text("global_step,return,length\n10,3,1\n20,1")
    assert points("eval") == [[[10, -2], [20, 4]], [[20, 6]], [[10, 3]]]
    for x in "steps", "seconds":
        row = cells(plot(f"runs --metric eval --x {x} --out x.png"))[2]
        assert row[2:6] == ["2", "5", "4 to 6", "4 / 6"]
    Path("runs/b/eval.json").write_text("[]")
    assert "runs/b/eval.json" in plot("runs --metric eval", code=2)


@pytest.mark.parametrize("change", [dict(eval_greedy=True), dict(eval_env_kwargs={"g": 2})])
def test_other_ways_to_evaluate_part_only_the_evaluations(change):
    usual = dict(eval_greedy=False, eval_env_kwargs={}, eval_interval=0, eval_seed=None)
    for name, flags in dict(a=usual, b=usual | dict(eval_interval=10, eval_seed=3), c=usual | change).items():
        (make_run(name, [1], **flags) / "evals.csv").write_text("global_step,return,length\n10,1,1\n")
    assert [row[2] for row in cells(plot("runs"))[2:]] == ["3"]
    assert [row[2] for row in cells(plot("runs --metric eval"))[2:]] == ["2", "1"]


@pytest.mark.slow
def test_a_real_run_that_was_continued():
    script = Script(ROOT / "ppo.py")
    for budget, interval in (96, 32), (192, 0):
        flags = f"--env-id probes:Counter-v0 --total-timesteps {budget} --log-interval 1 --run-dir runs/a"
        script.module.train(script.args(f"{flags} --eval-episodes 2 --eval-interval {interval}"))
    steps = [step for step, _ in points("losses/value_loss")[0]]
    assert steps == list(range(int(steps[0]), 193, int(steps[0])))
    returns = json.loads(Path("runs/a/eval.json").read_text())["returns"]
    for metric in "eval", "eval/episodic_return":
        (curve,) = points(metric)  # best/ is no run
        assert [step for step, _ in curve if step] == [32, 64, 96, 192]
        assert curve[-1] == pytest.approx([192, sum(returns) / len(returns)])
