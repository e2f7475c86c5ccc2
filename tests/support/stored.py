"""What earlier releases left behind: their runs and their scripts, from the archives in tests/data.

store_release.py makes a release's archive. Those before 0.4.0 came from tests/support/store_*.py of commit 65669a2.
"""

import atexit
import functools
import importlib.util
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from types import ModuleType

import torch

DATA = Path(__file__).parents[1] / "data"

# The flags of the stored sweep and study, and of their runs.
SWEEP_FLAGS = "--out sweep --seeds 1 2 --grid clip-coef=0.1,0.3 --jobs 1"
STUDY_FLAGS = "--out study --trials 8 --seeds 1 2 --reruns 2 --space ent-coef=1e-3:1e-1:log gamma=0.9,0.99 --jobs 1"
RUN_FLAGS = (
    "--env-id CartPole-v1 --num-envs 8 --num-steps 8 --total-timesteps 512 --hidden-size 8 --learning-rate 2e-2 "
    "--eval-episodes 3 --eval-greedy"
)


@functools.cache
def unpacked(name: str) -> Path:
    """The folder that holds an archive's files. Tests share it, so copy a run before changing it.

    Prefer to call it inside a test: a process that the harness forks may import a test module, and never cleans up.
    """
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def stored(format: int) -> Path:
    """The runs that releases 0.1.0 and 0.2.0 stored, by their checkpoint format."""
    return unpacked(f"format-{format}")


def released_script(name: str) -> Path:
    """A script of release 0.3.0, such as "ppo" or "ppo.py"."""
    return (unpacked("runs-0.3.0") / "scripts" / name).with_suffix(".py")


@functools.cache
def released_module(name: str) -> ModuleType:
    """That script, imported under another name than today's."""
    path = released_script(name)
    spec = importlib.util.spec_from_file_location(f"released_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def map_leaves(function, tree):
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map_leaves(function, part) for part in tree)
    return tree if tree is None or isinstance(tree, str | bool) else function(tree)


def read_answers(folder: Path) -> list[dict]:
    """What the release's policy did: for each step its `arguments`, its greedy `action`, and if it is a `start`."""
    return map_leaves(lambda x: x.numpy()[()], torch.load(folder / "answers.pt", weights_only=True))
