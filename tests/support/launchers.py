"""What starts the scripts: the real torchrun over loopback, and the sweep and the tuner with a stand-in script."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT, Folder, Job, words

SCRIPT = ROOT / "ppo_multigpu.py"
SMALL = "--num-envs 4 --num-steps 8 --num-minibatches 2 --update-epochs 2 --total-timesteps 96 --eval-episodes 0"
SMALL += " --log-interval 0 --no-cuda --run-dir run"

# Writes a run folder as the scripts do. The test gives the body of `score`, which may also wait or fail.
TOY = """
import json, math, os, signal, sys, time
flags = dict(zip(sys.argv, sys.argv[1:]))
if "--check-flags" in sys.argv:
    print(*sys.argv[1:sys.argv.index("--check-flags")], file=open("checked", "a"), flush=True)
    sys.exit(2 if "bad" in sys.argv else 0)
x, seed, task, folder = float(flags.get("--x", 0)), int(flags["--seed"]), flags.get("--env-id"), flags["--run-dir"]
trial = int(folder.partition("trial-")[2].partition("/")[0] or -1)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def write(name, **record):
    json.dump(record, open(f"{folder}/{name}.json", "w"))
def score(step):
    BODY
os.makedirs(folder, exist_ok=True)
write("config", args=dict(env_id="Toy", total_timesteps=800))
print(folder, file=open("started", "a"), flush=True)
with open(folder + "/episodes.csv", "w", buffering=1) as file:
    for step in range(1, 801):
        header = "global_step,return,length,seconds\\n" * (step == 1)
        print(f"{header}{step},{score(step)},1,0", file=file)
write("summary", flags=sys.argv[1:-2], gpu=os.getenv("CUDA_VISIBLE_DEVICES"), slots=os.getenv("LOCAL_WORLD_SIZE"))
write("eval", returns=[-x, 2 - x])
"""


def torchrun(ranks, *flags, script=SCRIPT):
    options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    return Job(ROOT / "tests/support/torchrun.py", [options, script, *flags])


def succeed(*jobs):
    for job in jobs:
        assert job.wait() == 0, job.output
    return Folder("run")


def toy(*lines, path="toy.py"):
    Path(path).write_text(TOY.replace("BODY", "\n    ".join(lines)))


def text(path):
    return Path(path).read_text() if Path(path).exists() else ""


def started():
    """The folder of each start of the toy."""
    return text("started").splitlines()


@contextmanager
def running(tool, *flags, prefix="", **options):
    command = words([prefix, Path(sys.executable), ROOT / f"tools/{tool}.py", *flags])
    pipe = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, start_new_session=True, **pipe, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def programs(**bodies):
    """A PATH that starts with these shell scripts."""
    Path("bin").mkdir(exist_ok=True)
    for name, body in bodies.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    return f"{Path('bin').absolute()}:{os.environ['PATH']}"
