"""The installed commands. Each runs a tool as `python tools/NAME.py` does, so that it finds its siblings by name."""

import importlib
import sys
from functools import partial
from pathlib import Path


def run(name: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    sys.exit(importlib.import_module(name).main())


sweep, plot, tune, export = (partial(run, name) for name in ("sweep", "plot", "tune", "export"))
