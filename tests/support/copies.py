"""Edited copies of ppo.py, and runs that stop half way."""

import re
import signal
from functools import partial
from pathlib import Path

from harness import ROOT, Folder, Script
from torch.utils.tensorboard import FileWriter

PATCHES = dict(re.findall(r"(?s)### (.*?)\n.*?```diff\n(.*?)```", (ROOT / "docs/modifying.md").read_text()))


PLAIN = Script(ROOT / "ppo.py")


def patched(title, *changes):
    hunks = re.split(r"(?m)^@@.*\n", PATCHES[title])[1:]
    edits = [["".join(line[1:] for line in hunk.splitlines(True) if line[0] != x) for x in "+-"] for hunk in hunks]
    return edited(*edits, *changes)


def edited(*changes):
    """Only the method is searched, so a change to the plumbing does not fit."""
    method, fence, plumbing = PLAIN.path.read_text().partition("\n# ==== Plumbing")
    for old, new in changes:
        assert method.count(old) == 1, f"this no longer fits ppo.py:\n{old}"
        method = method.replace(old, new)
    Path("my_ppo.py").write_text(method + fence + plumbing)
    return Script("my_ppo.py")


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


def plant(old, new, path):
    source = (ROOT / "ppo.py").read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    return path


EDITS = {
    "the loss": ("- args.ent_coef * entropy", "- 2 * args.ent_coef * entropy"),
    "a layer": ("layers.append(init(", "layers.append(nn.LayerNorm(inputs))\n        layers.append(init("),
    "no weight": ("}[args.activation]", '}["elu"]'),
}


def named_copy(name, edit):
    source, (old, new) = (ROOT / "ppo.py").read_text(), EDITS[edit]
    assert old in source
    Path(name).write_text(source.replace(old, new, 1))
    return Script(name)
