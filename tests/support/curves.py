"""Reads and checks what --eval-interval leaves."""

import numpy as np
import pytest
from harness import Folder

TRAP = "--env-id diaries:Trap-v0 --eval-episodes 100 --eval-interval 16 --learning-rate 0.01 --no-anneal-lr"


def evals(run):
    header, *rows = (run.path / "evals.csv").read_text().splitlines()
    assert header == "global_step,return,length"
    return np.array([row.split(",") for row in rows], float).reshape(-1, 3)


def has_the_best(run):
    rows, best = evals(run), Folder(run.path / "best")
    step, score, _ = rows[rows[:, 1].argmax()]
    assert (best.step(), best.json("eval")["global_step"]) == (step, step) and (np.diff(rows[:, 0]) > 0).all()
    assert np.mean(best.json("eval")["returns"]) == pytest.approx(score)
    assert run.chart("eval/episodic_return") == pytest.approx(rows[:, :2])
    return True
