"""The runs that release 0.1.0 stored."""

import shutil

import numpy as np
import pytest
from harness import ROOT, Folder, Script
from store_format_1 import RUNS
from stored import stored

NETWORKS = sorted(RUNS)


each_network = pytest.mark.parametrize("name", NETWORKS)


def opened(name):
    """A copy of the run, today's version of its script, and the answers."""
    run = Folder(shutil.copytree(stored(1) / name, "run"))
    return run, Script(ROOT / run.checkpoint()["progress"]["script"]), np.load(run.path / "answers.npz")
