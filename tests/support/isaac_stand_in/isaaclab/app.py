"""A stand-in for Isaac Lab 3.0's launcher, which starts once and whose close ends the process."""

import os
from contextlib import contextmanager

LAUNCHED = []


@contextmanager
def launch_simulation(cfg, launcher_args=None):
    assert not LAUNCHED, "the runtime starts only once"
    LAUNCHED.append(cfg)
    yield
    os._exit(0)
