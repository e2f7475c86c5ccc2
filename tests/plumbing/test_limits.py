"""The machine's limits: containers, threads, file systems without locks, and GPUs that do not work."""

import errno
import fcntl
import os
import re
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import Folder, plumbing, refused, wait_until

from onefile_rl.launch import jobs

pytestmark = plumbing
LARGE = "--hidden-size 512"


def contain(script, monkeypatch, cpu, memory="max"):
    """A machine of 64 cores, whose cgroup is in the working directory."""
    Path("cpu.max").write_text(f"{cpu} 100000\n")
    Path("memory.max").write_text(f"{memory}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(script.module, "container_limit", partial(script.module.container_limit, cgroup="."))
    monkeypatch.setattr(jobs, "CGROUP", Path())


def test_a_container_of_two_cores_and_4_gib(script, monkeypatch):
    contain(script, monkeypatch, 200_000, 2**32)
    assert script.module.thread_share(script.module.Args()) == jobs.count_cores() == 2
    with pytest.raises(script.module.UsageError, match="^5 GiB of buffers do not fit"):
        script.module.train(script.args("--num-envs 40000 --num-steps 1000"))


def test_a_container_without_limits(script, monkeypatch):
    contain(script, monkeypatch, "max")
    assert script.module.thread_share(script.module.Args()) == jobs.count_cores() == 64


@pytest.mark.parametrize(("quota", "cores"), [(150_000, 2), (-1, 64)])
def test_the_tools_read_an_older_cgroup_too(script, monkeypatch, quota, cores):
    contain(script, monkeypatch, "max")
    Path("cpu").mkdir()
    Path("cpu/cpu.cfs_quota_us").write_text(f"{quota}\n")
    Path("cpu/cpu.cfs_period_us").write_text("100000\n")
    assert jobs.count_cores() == cores


@pytest.mark.parametrize(("variable", "flag", "threads"), [("1", "", 1), ("1", "--num-threads 2", 2), ("", "", 3)])
def test_omp_num_threads(script, monkeypatch, capsys, variable, flag, threads):
    contain(script, monkeypatch, 300_000)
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
    lock = Path(re.search(r"run/\.lock[\w.]*", script.run("--run-dir run", prepare=prepare, code=2).output)[0])
    job.signal(signal.SIGKILL)
    assert job.wait() == -9
    lock.write_text("1\nanother-machine\n")  # there, nobody can tell that its holder has died
    assert str(lock) in script.run("--run-dir run", prepare=prepare, code=2).output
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


def fill_the_disk_at(name):
    def fsync(descriptor):
        if name in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fsync


@pytest.mark.parametrize(("name", "code"), [("episodes.csv", 1), ("summary.json", 1), ("eval.json", 0)])
def test_a_full_disk_is_one_message(script, name, code):
    flags = script.small(), "--eval-episodes 1 --run-dir run"
    output = script.run(*flags, prepare=partial(fill_the_disk_at, name), code=code).output
    assert output.count("No space left") == 1 and "Traceback" not in output
    assert script.train(folder="run").json("eval")["global_step"] >= 96
