"""Edited copies of ppo.py, and runs that stop half way."""

import importlib.util
import secrets
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from harness import ROOT, Folder, Script, words
from torch.utils.tensorboard import FileWriter

RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("*.patch"))
PLAIN = Script(ROOT / "ppo.py")


def apply(*names):
    """The commands that the manual gives. Returns the result of the last."""
    first, *others = (ROOT / f"recipes/{name}.patch" for name in names)
    result = subprocess.run(["patch", "-o", "my_ppo.py", PLAIN.path, first], capture_output=True, text=True)
    for other in others:
        result = subprocess.run(["patch", "--force", "my_ppo.py", other], capture_output=True, text=True)
    return result


def patched(name, *changes):
    result = apply(name)
    assert result.returncode == 0 and "fuzz" not in result.stdout, f"make {name}.patch again:\n{result.stdout}"
    return edited(*changes, source="my_ppo.py")


def edited(*changes, source=PLAIN.path, path="my_ppo.py"):
    text = Path(source).read_text()
    for old, new in changes:
        assert text.count(old) == 1, f"this no longer fits {source}:\n{old}"
        text = text.replace(old, new)
    Path(path).write_text(text)
    return Script(path)


def stop_at(step):
    """SIGTERM as that step is charted, so that the stop repeats exactly."""

    def add_summary(writer, summary, global_step=None, walltime=None):
        real(writer, summary, global_step, walltime)
        if global_step >= step:
            signal.raise_signal(signal.SIGTERM)

    real, FileWriter.add_summary = FileWriter.add_summary, add_summary


def train_with_a_stop(script, steps, *flags):
    """Stop the run half way, and continue it. `run.stopped` is the checkpoint in between."""
    script.run(*flags, f"--total-timesteps {steps} --run-dir run", prepare=partial(stop_at, steps / 2), code=143)
    run = Folder("run")
    run.stopped = run.checkpoint()
    script.run("--run-dir run")
    assert run.stopped["global_step"] < steps <= run.step()
    return run


def imported(script):
    """A copy as a module of its own, whatever has been imported under its name before."""
    spec = importlib.util.spec_from_file_location(f"copy_{secrets.token_hex(4)}", script.path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def args(*flags):
        return module.parse_args(words([PLAIN.small(), *flags]))

    return SimpleNamespace(module=module, small=PLAIN.small, args=args)
