"""The machine's limits: containers, threads, file systems without locks, and GPUs that do not work."""

import errno
import fcntl
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import Folder, plumbing, refused, wait_until

from onefile_rl.launch import jobs

pytestmark = plumbing
LARGE = "--hidden-size 512"
GROUPS = {
    "v2": ("0::/", {"cpu.max": "200000 100000", "memory.max": "4294967296"}),
    "v2, a parent's": (
        "0::/job/step",
        {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "4294967296"},
    ),
    "v1": (
        "4:memory:/docker/abc\n1:cpu:/docker/abc",  # inside a container, its own group is mounted as the root
        {
            "cpu/cpu.cfs_quota_us": "200000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4294967296",
        },
    ),
}


def contain(script, monkeypatch, membership, files):
    """A machine of 64 cores, whose /proc and /sys are in the working directory."""
    for name, text in (
        {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": membership}
    ).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(script.module, "container_limit", partial(script.module.container_limit, root=Path()))
    monkeypatch.setattr(jobs, "CGROUP", Path("sys/fs/cgroup"))


@pytest.mark.parametrize("name", GROUPS)
def test_a_container_of_two_cores_and_4_gib(script, monkeypatch, name):
    contain(script, monkeypatch, *GROUPS[name])
    assert script.module.thread_share(script.module.Args()) == 2 and ("parent" in name or jobs.count_cores() == 2)
    with pytest.raises(script.module.UsageError, match="^5 GiB of buffers do not fit"):
        script.module.train(script.args("--num-envs 40000 --num-steps 1000"))


def test_a_container_without_limits(script, monkeypatch):
    contain(script, monkeypatch, "1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert script.module.thread_share(script.module.Args()) == jobs.count_cores() == 64


@pytest.mark.parametrize(("variable", "flag", "threads"), [("1", "", 1), ("1", "--num-threads 2", 2), ("", "", 3)])
def test_omp_num_threads(script, monkeypatch, capsys, variable, flag, threads):
    contain(script, monkeypatch, "0::/", {"cpu.max": "300000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    script.module.train(script.args(LARGE, "--total-timesteps 1", flag))
    assert f" {threads} thread(s)" in capsys.readouterr().out


def lose_flock(number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    fcntl.flock = flock


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_killed_run_where_there_is_no_flock(script, number):
    prepare = partial(lose_flock, number)
    job = script.start(script.small(), "--total-timesteps 1e9 --run-dir run", prepare=prepare)
    wait_until(lambda: "folder" in job.output or not job.process.is_alive())
    lock = Path(script.run("--run-dir run", prepare=prepare, code=2).output.split("remove ")[1].strip())
    job.signal(signal.SIGKILL)
    assert job.wait() == -9
    lock.write_text("1\nanother-machine\n")  # there, nobody can tell that its holder has died
    assert f"remove {lock}" in script.run("--run-dir run", prepare=prepare, code=2).output
    lock.unlink()
    script.run("--run-dir run --total-timesteps 96", prepare=prepare)
    assert Folder("run").step() >= 96


def count_a_gpu(is_available):
    """This build of torch, or this machine with its GPUs hidden, fails as soon as one is used."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.device_count, torch.cuda.is_available = lambda: 1, lambda: is_available


@pytest.mark.scripts("ppo", "ppo_multigpu")
def test_a_gpu_that_is_counted_but_cannot_be_used(script):
    flags = script.small(), "--cuda"
    assert "--no-cuda" in refused(script, *flags, prepare=partial(count_a_gpu, True))
    output = script.train(*flags, prepare=partial(count_a_gpu, False)).output
    assert output.count("cannot use it") == 1 and "device        cpu" in output
