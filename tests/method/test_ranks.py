"""ppo_multigpu.py under the real torchrun, over loopback."""

import ctypes
import functools
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from curves import TRAP, has_the_best
from harness import ROOT, Folder, Job, Script, has_clean_logs, same_weights, wait_until
from launchers import SCRIPT, SMALL, succeed, torchrun
from simulators import diary

pytestmark = pytest.mark.slow
ENDLESS = "--env-id probes:Counter-v0 --total-timesteps 1e9"


def nodes(*flags, address="127.0.0.1", prepare=(os.chdir, os.chdir)):
    """Two launchers of one rank each, in folders that stand for separate disks."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = f"--nnodes 2 --master-addr {address} --master-port {free.getsockname()[1]} --local-addr {address}"
    jobs = []
    for node in 0, 1:
        os.makedirs(f"node{node}", exist_ok=True)
        enter = functools.partial(prepare[node], f"node{node}")
        jobs.append(Job(ROOT / "tests/support/torchrun.py", [options, f"--node-rank {node}", SCRIPT, *flags], enter))
    return jobs


def rank_process(job, rank):
    return next(p for p in psutil.Process(job.pid).children() if p.environ().get("RANK") == str(rank))


def all_gone(processes):
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes), 10)
    return True


def with_code(*lines):
    """A program that runs these lines on each rank, and then the script."""
    Path("program.py").write_text("\n".join(["import os, torch, ppo_multigpu as script", *lines, "script.main()"]))
    return Path("program.py")


def test_one_rank_is_ppo_bit_for_bit():
    flags = SMALL, "--env-id probes:Random-v0 --lstm-size 4", {"obs": "nested", "action": "mixed"}
    assert same_weights(succeed(torchrun(1, *flags)), Script(ROOT / "ppo.py").train(*flags))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.sampled
def test_gradients_stops_and_unreached_layers(ranks):
    job = torchrun(ranks, script=ROOT / "tests/support/rank_checks.py")
    succeed(job)
    assert job.output.count("passed") == ranks and len(os.listdir("runs")) == 1


def test_two_nodes_share_statistics_and_one_folder_and_resume():
    flags = SMALL, "--env-id probes:Ranked-v0 --num-envs 8 --track", {"seed_file": "../seeds"}
    for budget in 96, 192:
        jobs = nodes(*flags, f"--total-timesteps {budget}")
        succeed(*jobs)
        run = Folder("node0/run")
        weights = run.checkpoint()["agent"]
        assert [weights[f"encoder.parts.obs.normalizer.{name}"].item() for name in ("mean", "std")] == [5, 5]
        assert len(run.episodes()) == run.step() == budget and set(run.chart("charts/episodic_return")[:, 1]) == {5}
    assert os.listdir("node1") == [] and "Trained" in jobs[0].output and "Trained" not in jobs[1].output
    assert len({path.name for path in run.path.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert len(list(run.path.glob("wandb/offline-run-*"))) == 2 and (run.chart("time/sync")[:, 1] > 0).all()
    assert len(set(np.loadtxt("seeds"))) == 16


@pytest.mark.parametrize("rank", [None, 1], ids=["the launcher", "one rank"])
@pytest.mark.sampled
def test_a_signal_saves_and_any_number_of_ranks_continues(rank):
    job, run = torchrun(2, SMALL, ENDLESS, "--vectorization async --local-num-envs 3"), Folder("run")
    wait_until(lambda: os.path.exists("run/episodes.csv") and os.path.getsize("run/episodes.csv") > 5000)
    processes = psutil.Process(job.pid).children(recursive=True)
    job.process.terminate() if rank is None else rank_process(job, rank).send_signal(signal.SIGUSR1)
    assert job.wait(30) != 0 and (step := run.step()) > 0 and has_clean_logs(run) and all_gone(processes)
    assert has_clean_logs(succeed(torchrun(3, f"--run-dir run --total-timesteps {step + 48}")))
    assert Script(SCRIPT).train(f"--total-timesteps {step + 96}", folder="run").step() == step + 96


@pytest.mark.exhaustive
def test_a_signal_ends_all_ranks_while_one_hangs():
    job = torchrun(2, SMALL, "--env-id odd_envs:Hang-v0 --checkpoint-interval 0", {"rank": 1})
    wait_until(lambda: "hanging" in job.output)
    processes = psutil.Process(job.pid).children(recursive=True)
    job.process.terminate()
    job.wait(29)  # after 30 seconds, torchrun would kill them itself
    assert Folder("run").step() == 64 and all_gone(processes)


SLOW = """
import time, probes
class Slow(probes.Bandit):
    def __init__(self, seconds=0):
        self.seconds = seconds
    def outcome(self, action):
        time.sleep(self.seconds)
        return 1, True
"""


@pytest.mark.slow
def test_an_evaluation_may_outlast_the_timeout():
    Path("slow.py").write_text(SLOW)
    flags = "--env-id slow:Slow --dist-timeout 6 --eval-episodes 1 --eval-interval 20 --total-timesteps 32"
    run = succeed(torchrun(2, SMALL, flags, """--eval-env-kwargs '{"seconds": 7}'"""))
    assert run.json("eval")["returns"] == [1]


def test_a_dead_rank_restarts_the_job_once_and_then_ends_it():
    flags = SMALL, ENDLESS, "--vectorization async --checkpoint-interval 0.2 --dist-timeout 60"
    job, run, step = torchrun("2 --max-restarts 1", *flags), Folder("run"), 0
    for rank in 1, 0:
        wait_until(lambda: job.output.count("from step") == 2 - rank and run.step() > step + 100)  # noqa: B023
        processes = psutil.Process(job.pid).children(recursive=True)
        rank_process(job, rank).kill()
        assert all_gone(processes)
        step = run.step()
    assert job.wait(20) != 0 and job.output.count("from step 0") == 1
    assert has_clean_logs(Script(SCRIPT).train(f"--total-timesteps {step + 1}", folder="run"))


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--env-id probes:Faulty-v0", {"at": 20, "rank": 1}], 1, "reward"),
        (["--num-envs 5"], 2, "use --num-envs 6"),
        (["--num-envs 2 --lstm-size 4"], 2, "use --num-envs 4"),
        (["--backend nccl"], 2, "NCCL needs a GPU"),
        (["--cuda"], 2, "rank 1 has a GPU"),
        (["--env-id odd_envs:Misfit-v0", {"fault": "exit"}], 1, "sys.exit(0)"),
        (["--env-id masked_envs:Masked-v0", {"fault": [0] * 5, "after": 9}], 1, "no legal action"),
    ],
)
@pytest.mark.sampled
def test_errors_stop_every_rank_with_one_message(flags, code, message):
    job = torchrun(2, SMALL, *flags, script=with_code("torch.cuda.device_count = lambda: script.ranks.rank"))
    assert job.wait(90) != 0 and job.output.count(message) == 1, job.output
    assert f"(exitcode: {code})" in job.output and "[rank" not in job.output and os.path.exists("run") == (code == 1)


def test_a_callback_on_one_rank_ends_all_and_evaluations_change_no_weight():
    callback = "lambda step, metrics: script.ranks.rank == 1 and step >= 64"
    program = with_code(f"script.train = lambda args, real=script.train: real(args, {callback})")
    plain = Folder(shutil.move(succeed(torchrun(2, SMALL, TRAP, "--eval-interval 0", script=program)).path, "plain"))
    run = succeed(torchrun(2, SMALL, TRAP, script=program))
    assert run.step() == 64 and same_weights(plain, run) and has_the_best(run)


def test_each_rank_has_a_simulator_of_its_own_and_all_adapt_one_rate():
    spy = "lambda groups, *x, real=script.adapt_rates: real(groups, *x) or print(groups[0]['lr'], file=file)"
    program = with_code("file = open(f'rates-{script.ranks.rank}', 'a', 1)", f"script.adapt_rates = {spy}")
    flags = "--env-id simulators:Scripted-v0 --preset robot --hidden-size 8 --adaptive-kl 1e-4 --log-info terms/t"
    kwargs = {"once": True, "diary": "diary", "limit": 4}
    run = succeed(torchrun(2, SMALL, flags, kwargs, "--total-timesteps 320 --eval-episodes 1", script=program))
    made, rates = [each for each in diary() if "drawn" in each], np.loadtxt("rates-0")
    assert [each["num_envs"] for each in made] == [2, 2] and made[0]["drawn"] != made[1]["drawn"]
    assert len({each["seed"] for each in diary() if "seed" in each}) == 3, "one for each rank, and one to evaluate"
    assert (rates == np.loadtxt("rates-1")).all() and len(set(rates)) > 1
    assert len(run.episodes()) == 80 and set(run.chart("info/terms/t")[:, 1]) == {2.5}


def test_gloos_threads_end_before_python_does():
    """One that frees a tensor while Python shuts down aborts the rank. That is too rare to wait for in a test."""
    program = with_code(
        "import atexit, torch.distributed.nn",  # imported later, it would keep the first group's idle threads for good
        "def list_threads(*_): os.system(f'cat /proc/{os.getpid()}/task/*/comm | grep -c gloo_runloop >> counts')",
        "atexit.register(list_threads)",
        "script.diagnose = lambda *_: list_threads() or []",
    )
    succeed(torchrun(2, SMALL, "--total-timesteps 1", script=program))
    assert (np.loadtxt("counts") > 0).tolist() == [True, True, False, False]


def test_slow_ranks_are_cut_short_and_it_still_learns():
    flags = "--env-id probes:Uneven-v0 --num-steps 40 --sync-frac 0.5 --learning-rate 5e-3 --total-timesteps 3000"
    run = succeed(torchrun(2, SMALL, flags, "--no-norm-reward --gamma 0.5 --lstm-size 4"))
    per_iteration = np.diff(run.chart("losses/value_loss")[:, 0])
    assert 2 * (40 + 10) * 0.8 <= per_iteration.min() <= np.median(per_iteration) < 2 * (40 + 20) * 0.9
    assert set(run.episodes()[:, 2]) == {10} and run.json("summary")["train_return"] > 9


@pytest.mark.cuda
def test_nccl():
    job = torchrun(min(2, torch.cuda.device_count()), SMALL, "--cuda --backend nccl --lstm-size 4")
    assert succeed(job).step() >= 96 and "cuda" in job.output


@pytest.mark.cuda
def test_more_ranks_than_gpus_share_them():
    job = torchrun(ranks := torch.cuda.device_count() + 1, SMALL, f"--cuda --num-envs {2 * ranks}")
    assert succeed(job).step() >= 96 and "cuda" in job.output and "gloo" in job.output


def enter_namespace(name, folder):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "link"
    os.chdir(folder)


@pytest.mark.exhaustive
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
def test_a_cut_link_ends_the_job():
    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"onefile-{os.getpid()}-{node}" for node in (0, 1)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add name link type veth peer name link netns {names[1]}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
        prepare = [functools.partial(enter_namespace, name) for name in names]
        jobs = nodes(SMALL, ENDLESS, "--dist-timeout 20 --checkpoint-interval 1", address="192.0.2.1", prepare=prepare)
        wait_until(lambda: Folder("node0/run").step() > 0, 180)
        ip(f"-n {names[1]} link set dev link down")
        start = time.monotonic()
        assert [job.wait(60) != 0 for job in jobs] == [True, True] and Folder("node0/run").step() > 0
        print(f"both nodes ended {time.monotonic() - start:.0f} s after the cut")
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
