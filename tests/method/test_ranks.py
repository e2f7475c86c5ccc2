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
from curves import TRAP, evals, has_the_best
from harness import ROOT, Folder, Job, Script, has_clean_logs, same_weights, wait_until
from launchers import SCRIPT, SMALL, succeed, torchrun
from simulators import diary

import ppo_multigpu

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


def descendants(job):
    return psutil.Process(job.pid).children(recursive=True)


def rank_process(job, rank):
    return next(p for p in psutil.Process(job.pid).children() if p.environ().get("RANK") == str(rank))


def all_gone(processes):
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes), 10)
    return True


def has_rows(path="run"):
    return lambda: Path(path, "episodes.csv").exists() and len(Path(path, "episodes.csv").read_bytes()) > 5000


@pytest.mark.parametrize(
    "flags",
    [["--total-timesteps 500"], ["--env-id probes:Random-v0 --lstm-size 4", {"obs": "nested", "action": "box"}]],
)
@pytest.mark.sampled
def test_one_rank_is_ppo_bit_for_bit(flags):
    assert same_weights(succeed(torchrun(1, SMALL, *flags)), Script(ROOT / "ppo.py").train(SMALL, *flags))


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
        assert [weights[f"encoder.parts.obs.{name}"].item() for name in ("mean", "std")] == [5, 5]
        assert len(run.episodes()) == run.step() == budget and set(run.chart("charts/episodic_return")[:, 1]) == {5}
    assert os.listdir("node1") == [] and "Trained" in jobs[0].output and "Trained" not in jobs[1].output
    assert len({path.name for path in run.path.glob("wandb/offline-run-*/*.wandb")}) == 1
    assert len(list(run.path.glob("wandb/offline-run-*"))) == 2 and (run.chart("time/sync")[:, 1] > 0).all()
    seeds, args = np.loadtxt("seeds"), ppo_multigpu.Args(seed=1)
    assert len(set(seeds)) == 16 and set(seeds[:8]) == set(ppo_multigpu.seed_stream(args, "training from 0", 8))


def test_five_seeds_give_forty_environment_seeds():
    streams = [ppo_multigpu.seed_stream(ppo_multigpu.Args(seed=seed), "training from 0", 8) for seed in range(1, 6)]
    assert len(np.unique(streams)) == 40


def test_a_signal_to_the_launcher_saves_and_any_number_of_ranks_continues():
    job = torchrun(2, SMALL, ENDLESS, "--vectorization async --local-num-envs 3")
    wait_until(has_rows())
    processes = descendants(job)
    job.process.terminate()
    job.wait(30)
    run = Folder("run")
    assert "To continue: torchrun" in job.output and run.step() > 0 and has_clean_logs(run) and all_gone(processes)
    step = run.step()
    assert has_clean_logs(succeed(torchrun(3, f"--run-dir run --total-timesteps {step + 48}")))
    assert Script(SCRIPT).train(f"--total-timesteps {step + 96}", folder="run").step() == step + 96


@pytest.mark.exhaustive
def test_a_signal_to_one_rank_saves():
    job = torchrun(2, SMALL, ENDLESS, "--update-epochs 20")
    wait_until(has_rows())
    rank_process(job, 1).send_signal(signal.SIGUSR1)
    assert job.wait(30) != 0 and Folder("run").step() > 0 and has_clean_logs(Folder("run"))


def test_a_signal_ends_all_ranks_while_one_hangs():
    job = torchrun(2, SMALL, "--env-id odd_envs:Hang-v0 --checkpoint-interval 0", {"where": "c", "rank": 1})
    wait_until(lambda: "hanging" in job.output)
    processes = descendants(job)
    job.process.terminate()
    job.wait(15)
    assert Folder("run").step() == 64 and all_gone(processes)


def test_ranks_of_which_only_one_has_a_gpu():
    Path("mock.py").write_text(
        "import os, torch, ppo_multigpu\n"
        "torch.cuda.device_count = torch.cuda.is_available = lambda: 2 * (os.environ['RANK'] == '1')\n"
        "ppo_multigpu.main()"
    )
    job = torchrun(2, SMALL, "--cuda", script=Path("mock.py"))
    assert job.wait(90) != 0 and job.output.count("rank 1 has a GPU and rank 0 has none") == 1, job.output
    assert "(exitcode: 2)" in job.output and not os.path.exists("run")


def test_a_dead_rank_restarts_the_job_once_and_then_ends_it():
    flags = SMALL, ENDLESS, "--vectorization async --checkpoint-interval 0.2 --dist-timeout 60"
    job, run, step = torchrun("2 --max-restarts 1", *flags), Folder("run"), 0
    for rank in 1, 0:
        wait_until(lambda: job.output.count("  folder ") == 2 - rank and run.step() > step + 100)  # noqa: B023
        processes = descendants(job)
        rank_process(job, rank).kill()
        assert all_gone(processes)
        step = run.step()
    assert job.wait(20) != 0 and job.output.count("from step 0") == 1
    assert has_clean_logs(Script(SCRIPT).train(f"--total-timesteps {step + 1}", folder="run"))


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--num-envs 5"], 2, "use --num-envs 6"),
        (["--num-envs 2 --lstm-size 4"], 2, "use --num-envs 4"),
        (["--env-id probes:Faulty-v0", {"at": 20, "rank": 1}], 1, "reward at step 80"),
        (["--env-id odd_envs:Misfit-v0", {"fault": "exit"}], 1, "called sys.exit(0)"),
    ],
)
def test_errors_stop_every_rank_with_one_message(flags, code, message):
    job = torchrun(2, SMALL, *flags)
    assert job.wait(90) != 0 and job.output.count(message) == 1, job.output
    assert f"(exitcode: {code})" in job.output and "[rank" not in job.output
    assert os.path.exists("run") == (code == 1)


LIST_THREADS_AT_EXIT = """
import atexit, os, pathlib
import torch.distributed.nn  # imported later, it would keep the first group's idle threads for good
import ppo_multigpu

def list_threads(when):
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads-{when}-{os.environ['RANK']}").write_text("".join(names))

atexit.register(list_threads, "last")
try:
    ppo_multigpu.main()
finally:
    list_threads("first")
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux's list of threads")
def test_gloos_threads_end_before_python_does():
    """One that frees a tensor while Python shuts down aborts the rank. That is too rare to wait for in a test."""
    Path("listing.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})" + LIST_THREADS_AT_EXIT)
    succeed(torchrun(2, SMALL, script="listing.py"))
    for rank in 0, 1:
        assert "gloo_runloop" in Path(f"threads-first-{rank}").read_text()
        assert "gloo_runloop" not in Path(f"threads-last-{rank}").read_text()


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


def test_stored_flags_reach_the_process_group():
    Script(SCRIPT).run(SMALL, "--backend nccl")
    job = torchrun(2, "--run-dir run")
    assert job.wait(90) != 0 and job.output.count("NCCL needs a GPU") == 1, job.output


def test_small_networks_leave_the_other_cores_alone():
    assert "1 thread(s)" in Script(SCRIPT).run(SMALL).output


def test_each_rank_has_a_simulator_of_its_own_and_all_adapt_one_rate():
    Path("spy.py").write_text(
        "import ppo_multigpu as script\n"
        "real, file = script.adapt_rate, open(f'rates-{script.ranks.rank}', 'a', 1)\n"
        "script.adapt_rate = lambda *x: print(rate := real(*x), file=file) or rate\n"
        "script.main()"
    )
    flags = "--env-id simulators:Scripted-v0 --preset robot --hidden-size 8 --adaptive-kl 1e-4 --log-info terms/t"
    flags = SMALL, flags, "--eval-episodes 1", {"once": True, "diary": "diary", "limit": 4}
    for steps in 160, 320:
        run = succeed(torchrun(2, *flags, f"--total-timesteps {steps}", script=Path("spy.py")))
    made = [each for each in diary() if "drawn" in each]
    assert [each["num_envs"] for each in made] == [2] * 4 and len({each["drawn"] for each in made[:2]}) == 2
    seeds = [{each["seed"] for each in diary() if "seed" in each and each["rank"] == rank} for rank in (0, 1)]
    assert len(seeds[1]) == 2 and not seeds[0] & seeds[1]
    rates = np.loadtxt("rates-0")
    assert (rates == np.loadtxt("rates-1")).all() and len(set(rates)) > 1
    assert run.chart("charts/learning_rate")[1:, 1] == pytest.approx(rates[:-1])
    assert len(run.episodes()) == 80 and set(run.chart("info/terms/t")[:, 1]) == {2.5}


@pytest.mark.exhaustive
def test_masks_and_mixed_actions():
    """The environment refuses an illegal action."""
    flags = "--env-id masked_envs:Masked-v0 --mask-actions --lstm-size 4 --eval-episodes 2"
    assert len(succeed(torchrun(2, SMALL, flags, {"space": "mixed"})).episodes()) > 10
    job = torchrun(2, SMALL, flags, "--run-dir stuck", {"fault": [0] * 5, "after": 9})
    assert job.wait() != 0 and job.output.count("no legal action") == 1, job.output


@pytest.mark.exhaustive
def test_two_ranks_evaluate_without_changing_training_and_one_continues():
    plain = Folder(shutil.move(succeed(torchrun(2, SMALL, TRAP, "--eval-interval 0")).path, "plain"))
    run = succeed(torchrun(2, SMALL, TRAP))
    assert same_weights(plain, run) and has_the_best(run)
    Script(SCRIPT).run("--run-dir run --total-timesteps 192")
    assert has_the_best(run) and evals(run)[:, 0].tolist() == list(range(16, 193, 16))


def test_a_callback_on_any_rank_ends_them_all():
    Path("caller.py").write_text(
        "import os, ppo_multigpu as script\n"
        "def callback(step, metrics):\n"
        "    return os.environ['RANK'] == '1' and step >= 32 and 'eval/episodic_return' in metrics\n"
        "script.train(script.parse_args(), callback)\n"
    )
    assert succeed(torchrun(2, SMALL, TRAP, script="caller.py")).json("summary")["global_step"] == 32
