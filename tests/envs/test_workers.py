"""Workers and --stagger: the same results for any number, and nothing left behind however a run ends."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import probes
import psutil
import pytest
import torch
from harness import CLEANUP, Folder, no_process_is_left, ppo_only, same_weights, trained, wait_until
from launchers import SMALL, succeed, torchrun

from onefile_rl import make_vector
from onefile_rl.errors import EnvError, UsageError

pytestmark = ppo_only
RANDOM = "--env-id probes:Random-v0"
TASKS = {
    "nested": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "mixed"}),
    "scalars": (RANDOM, {"obs": "scalar", "action": "scalar-box"}),
    "masks-and-info": ("--env-id Taxi-v4 --log-info prob --stagger", {"max_episode_steps": 5}),
    "lives-and-success": ("--env-id odd_envs:Arrays-v0 --episodic-life",),
    "simultaneous": ("--env-id small_games:Relay --critic-obs state", {"masked": True, "coded": True}),
    "spread": ("--env-id mpe2.simple_spread_v4:parallel_env", {"max_cycles": 4}),
    "turns": ("--env-id small_games:Nim --lstm-size 4",),
}


def open_vector(maker, count, **flags):
    args = SimpleNamespace(**dict(num_workers=1, vectorization="auto", stagger=False, log_info=()) | flags)
    return CLEANUP.enter_context(closing(make_vector(args, list(range(count)), "gymnasium", maker)))


def results(run):
    tags = [tag for tag in run.events().Tags()["scalars"] if not tag.startswith(("time/", "charts/SPS"))]
    return {tag: run.chart(tag).tolist() for tag in tags}, run.episodes()[:, :3].tolist(), run.json("eval")


@pytest.mark.parametrize("task", TASKS)
def test_any_number_of_workers_gives_the_same_run_and_may_change_when_it_continues(script, task):
    one, other = (Folder(trained(script, *TASKS[task], f"--eval-episodes 2 --num-workers {n}")) for n in (1, 3))
    for run, count in (one, 1), (other, 9):
        script.module.train(script.module.Args(run_dir=run.path, total_timesteps=160, num_workers=count))
    assert same_weights(one, other) and results(one) == results(other)


class Remote(probes.Constant):
    def process(self):
        child = multiprocessing.Process(target=int)  # an environment may start one of its own
        child.start()
        child.join()
        return os.getpid(), np.random.random(), torch.rand(()).item()


def test_environments_are_shared_out_and_can_be_called_and_set():
    vector = open_vector(Remote, 5, num_workers=3)
    processes, *draws = zip(*vector.call("process"), strict=True)
    assert [processes.count(each) for each in processes] == [2, 2, 2, 2, 1] and processes[0] == os.getpid()
    assert all(len(set(each)) == 5 for each in draws), "two workers have the same global generator"
    vector.set_attr("reward", [1, 2, 3, 4, 5])
    with pytest.raises(AttributeError):
        vector.get_attr("absent")
    assert vector.step(vector.action_space.sample())[1].tolist() == [1, 2, 3, 4, 5]

    worker = psutil.Process(processes[-1])
    time.sleep(0.05)
    before = sum(worker.cpu_times())
    time.sleep(0.3)
    assert sum(worker.cpu_times()) - before < 0.05, "a waiting worker must sleep"
    vector.close()
    assert not worker.is_running()


def test_logging_info_changes_no_draw_from_a_global_generator(script):
    plain, logged = (Folder(trained(script, "--env-id odd_envs:Global", flag)) for flag in ("", "--log-info x"))
    assert plain.episodes()[:, 1].tolist() == logged.episodes()[:, 1].tolist()


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_stagger_cuts_each_first_episode_as_a_time_limit_would(vectorization):
    maker = partial(gym.make, "probes:Constant-v0", max_episode_steps=8)
    vector = open_vector(maker, 4, stagger=True, vectorization=vectorization)
    vector.stagger()
    terminated, truncated = np.array([np.array(vector.step(np.zeros(4, int))[2:4]) for _ in range(20)]).swapaxes(0, 1)
    assert [np.flatnonzero(x).tolist() for x in truncated.T] == [[7, 16], [1, 10, 19], [3, 12], [5, 14]]
    assert not terminated.any()


def test_stagger_spares_the_records_and_warns_where_it_has_no_effect(script, capsys):
    run = Folder(trained(script, "--env-id probes:Constant-v0 --stagger --eval-episodes 4", {"max_episode_steps": 8}))
    assert set(run.episodes()[:, 2]) == set(run.json("eval")["lengths"]) == {8}
    assert "--stagger" not in capsys.readouterr().err
    for env in "probes:Chain-v0", "CartPole-v1":
        assert same_weights(*(Folder(trained(script, "--env-id", env, flag)) for flag in ("", "--stagger")))
        assert capsys.readouterr().err.count("--stagger") == 1


PROGRAM = """
import functools, gymnasium as gym, numpy as np, ppo, probes
open("starts", "a").write("x")
np.savez("table.npz", pay=np.full(10**5, 7.0))
TABLE = np.load("table.npz")
@functools.cache
def table():
    return np.load("table.npz")
class Mine(probes.Bandit):
    def outcome(self, action):
        return (table()["pay"][-1] + TABLE["pay"][-1]) / 2, True
gym.register("Mine-v0", "__main__:Mine")
ppo.WRAPPERS.append(lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 100))
table()
for name, maker in dict(a=Mine, b="Mine-v0", c=lambda: gym.make("Mine-v0")).items():
    ppo.train(ppo.Args(env_id=maker, num_workers=3, num_envs=3, total_timesteps=1, eval_episodes=0, run_dir=name))
"""


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("command", [["program.py"], ["-c", PROGRAM]], ids=["a file", "a notebook"])
def test_what_the_main_program_defines_and_opens_reaches_the_workers(command):
    Path("program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, *command], check=True)
    assert all(set(Folder(name).episodes()[:, 1]) == {107} for name in "abc") and Path("starts").read_text() == "x"


def test_a_constant_that_the_main_program_has_changed_reaches_the_workers(script, monkeypatch):
    Path("levels.py").write_text(
        "import probes\nPAY = 1\nclass Env(probes.Bandit):\n  outcome = lambda *_: (PAY, True)"
    )
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("levels.PAY", 3)
    assert set(Folder(trained(script, "--env-id levels:Env --num-workers 2")).episodes()[:, 1]) == {3}


def test_what_cannot_reach_a_worker_is_refused(script):
    lock = threading.Lock()
    with pytest.raises(UsageError, match="worker"):
        script.module.train(script.module.Args(env_id=lambda: lock and probes.Bandit(), num_workers=2))


PIXELS = """
import os
os.environ["MUJOCO_GL"] = "egl"
import gymnasium as gym
def make():
    env = gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)
    return gym.wrappers.AddRenderObservation(env)
"""


@pytest.mark.slow
def test_mujoco_from_pixels(script):
    Path("pixels.py").write_text(PIXELS)
    assert script.train(script.small(), "--env-id pixels:make --num-workers 2 --hidden-size 4").step() >= 96


@pytest.mark.exhaustive
def test_under_torchrun():
    succeed(torchrun(2, SMALL, RANDOM)).path.rename("one")
    assert same_weights(succeed(torchrun(2, SMALL, RANDOM, "--num-workers 2")), Folder("one"))


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first}-{second}")


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (lambda env: 1 / 0, ZeroDivisionError, "test_workers.py"),
        (lambda env: throw(Unpicklable("two", "part")), RuntimeError, "two-part"),
        (lambda env: sys.exit(0), EnvError, "code 0"),
        (lambda env: os.kill(os.getpid(), signal.SIGKILL), EnvError, "signal 9"),
    ],
)
@pytest.mark.parametrize("method", ["step", "__init__"])
def test_a_worker_s_failure_is_raised_with_its_cause(fault, error, cause, method):
    def fails_in_a_worker(env, *arguments):
        return getattr(probes.Constant, method)(env, *arguments) if os.getpid() == parent else fault(env)

    parent, before = os.getpid(), multiprocessing.active_children()
    with pytest.raises(error, match=cause), CLEANUP:
        open_vector(type("Fails", (probes.Constant,), {method: fails_in_a_worker}), 3, num_workers=3).step([0] * 3)
    assert set(multiprocessing.active_children()) <= set(before)


def test_environments_must_have_the_same_spaces():
    kinds = iter(["matrix", "scalar"])
    with pytest.raises(EnvError, match="spaces"):
        open_vector(lambda: probes.Random(next(kinds)), 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_run(script, number):
    job = script.start(script.small(), RANDOM, "--total-timesteps 1e9 --run-dir run --num-workers 3")
    wait_until(lambda: Folder("run").step() >= 0)
    children = psutil.Process(job.pid).children()
    memory = {each.path for child in children for each in child.memory_maps() if each.path.startswith("/dev/shm")}
    assert len(children) >= 2 and memory
    os.kill(job.pid, number)
    assert job.wait(20) in (-9, 143) and no_process_is_left(job) and not any(map(os.path.exists, memory))
