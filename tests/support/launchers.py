"""The real torchrun, over loopback."""

from harness import ROOT, Folder, Job

SCRIPT = ROOT / "ppo_multigpu.py"


SMALL = "--num-envs 4 --num-steps 8 --num-minibatches 2 --update-epochs 2 --total-timesteps 96 --eval-episodes 0"
SMALL += " --log-interval 0 --no-cuda --run-dir run"


def torchrun(ranks, *flags, script=SCRIPT):
    options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    return Job(ROOT / "tests/support/torchrun.py", [options, script, *flags])


def succeed(*jobs):
    for job in jobs:
        assert job.wait() == 0, job.output
    return Folder("run")
