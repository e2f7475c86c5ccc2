"""--num-workers: the same run for any number, and nothing left behind however it ends."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from harness import (
    Folder,
    every_script,
    no_process_is_left,
    open_vector,
    plumbing,
    same_weights,
    trained,
    wait_until,
)
from launchers import SMALL, succeed, torchrun

from onefile_rl.envs import crew

pytestmark = plumbing
RANDOM, ENDLESS = "--env-id probes:Random-v0", "--total-timesteps 1e9 --checkpoint-interval 0 --run-dir run"
TASKS = {
    "nested": (RANDOM, "--lstm-size 4", {"obs": "nested", "action": "mixed"}),
    "picture": (RANDOM, {"obs": "picture", "action": "scalar-box"}),
    "scalars": (RANDOM, {"obs": "scalar", "action": "discrete"}),
    "masks-and-info": ("--env-id Taxi-v4 --mask-actions --log-info prob", {"max_episode_steps": 5}),
    "lives-and-success": ("--env-id odd_envs:Arrays-v0 --episodic-life",),
    "stagger": ("--env-id Pendulum-v1 --stagger", {"max_episode_steps": 12}),
    "simultaneous": ("--env-id small_games:Relay --critic-obs state --mask-actions", {"masked": True, "coded": True}),
    "spread": ("--env-id mpe2.simple_spread_v4:parallel_env --total-timesteps 400",),
    "turns": ("--env-id small_games:Nim --mask-actions --lstm-size 4",),
}


def charts(run):
    return {tag: run.chart(tag).tolist() for tag in run.events().Tags()["scalars"] if not is_timing(tag)}


def is_timing(tag):
    return tag.startswith("time/") or tag == "charts/SPS"


def assert_same_run(actual, expected):
    assert same_weights(actual, expected) and charts(actual) == charts(expected)
    assert actual.episodes()[:, :3].tolist() == expected.episodes()[:, :3].tolist()
    assert actual.json("eval") == expected.json("eval")


@pytest.mark.parametrize("task", TASKS)
def test_any_number_of_workers_gives_the_same_run(script, task):
    one, *others = (Folder(trained(script, *TASKS[task], f"--eval-episodes 5 --num-workers {n}")) for n in (1, 3, 9))
    for other in others:
        assert_same_run(other, one)
    assert not [child for child in crew.multiprocessing.active_children() if child.daemon]


@every_script
def test_the_number_may_change_when_a_run_continues(script):
    def run(first, second):
        folder = trained(script, RANDOM, f"--eval-episodes 2 --num-workers {first}")
        script.module.train(script.module.Args(run_dir=folder, total_timesteps=192, num_workers=second))
        return Folder(folder)

    assert_same_run(run(2, 3), run(1, 1))


def test_a_batch_of_its_own_is_kept_and_says_so(script, capsys):
    assert same_weights(Folder(trained(script, "--num-workers 2")), Folder(trained(script)))
    assert capsys.readouterr().out.count("--num-workers is not used") == 1


class Gained(gym.RewardWrapper):
    gain = 1

    def reward(self, reward):
        return self.gain

    def process(self):
        return os.getpid()


def test_wrappers_are_in_every_process_and_can_be_set_and_called(script, monkeypatch):
    monkeypatch.setattr(script.module, "WRAPPERS", [Gained])
    vector = open_vector(script.module, script.args("--num-workers 3"), list(range(5)))
    processes = vector.call("process")
    assert [processes.count(each) for each in processes] == [2, 2, 2, 2, 1] and processes[0] == os.getpid()
    vector.set_attr("gain", [1, 2, 3, 4, 5])
    assert vector.step(vector.action_space.sample())[1].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(AttributeError):
        vector.get_attr("absent")
    vector.set_attr("gain", 7)
    assert vector.get_attr("gain") == (7,) * 5


PROGRAM = """
import sys, gymnasium as gym, ppo, probes
from onefile_rl.envs import crew

if __name__ == "__main__":  # a spawned worker skips all of this
    crew.START_METHOD = "spawn"
    gym.register("Mine-v0", lambda: probes.Random("nested", "mixed"))
    ppo.WRAPPERS.append(lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 100))
    for env_id in "Mine-v0", "small_games:Nim":
        for workers in 1, 2:
            flags = dict(num_envs=4, num_steps=8, total_timesteps=64, eval_episodes=0, mask_actions="Nim" in env_id)
            ppo.train(ppo.Args(env_id, num_workers=workers, run_dir=f"{env_id[-3:]}{workers}", **flags))
        ppo.WRAPPERS.clear()
"""


@pytest.mark.slow
def test_spawned_workers_get_what_the_program_has_set():
    Path("program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "program.py"], check=True)
    assert Folder("-v02").episodes()[:, 1].min() > 90
    assert same_weights(Folder("-v01"), Folder("-v02")) and same_weights(Folder("Nim1"), Folder("Nim2"))


@pytest.mark.slow
def test_under_torchrun():
    Path(succeed(torchrun(2, SMALL, RANDOM)).path).rename("one")
    assert same_weights(succeed(torchrun(2, SMALL, RANDOM, "--num-workers 2")), Folder("one"))


@pytest.mark.parametrize(
    ("fault", "when", "cause"),
    [
        ("raise", "step", "ZeroDivisionError"),
        ("unpicklable", "step", "two-part"),
        ("exit", "step", "sys.exit(0)"),
        ("vanish", "step", "code 0"),
        ("kill", "step", "signal 9"),
        ("raise", "start", "division"),
        ("kill", "start", "signal 9"),
        ("spaces", "start", "differ in their spaces"),
    ],
)
def test_a_worker_s_end_ends_the_run_with_its_cause(script, fault, when, cause):
    flags = "--env-id odd_envs:FailsInWorker --num-workers 3", {"fault": fault, "when": when}
    job = script.run(script.small(), *flags, ENDLESS, code=1 if when == "step" else 2)
    assert cause in job.output and no_process_is_left(job)
    assert Folder("run").step() == (64 if when == "step" else -1)
    assert ("odd_envs.py" in job.output) == (when == "step" and fault in ("raise", "unpicklable"))


def use(method):
    crew.START_METHOD = method
    vars(resource_tracker._resource_tracker).update(_fd=None, _pid=None)  # a run starts its own, and this is pytest's


def shared_memory_of(processes):
    return {each.path for process in processes for each in process.memory_maps() if each.path.startswith("/dev/shm")}


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_run(script, number, method):
    job = script.start(script.small(), RANDOM, ENDLESS, "--num-workers 3", prepare=partial(use, method))
    wait_until(lambda: Folder("run").step() > 0)
    workers = psutil.Process(job.pid).children()
    memory = shared_memory_of(workers)
    assert len(workers) >= 2 and memory
    os.kill(job.pid, number)
    assert job.wait(20) in (-9, 143) and no_process_is_left(job)
    assert not any(map(os.path.exists, memory))


def test_waiting_workers_sleep(script):
    vector = open_vector(script.module, script.args(RANDOM, "--num-workers 2"), [1, 2])
    worker = psutil.Process(vector.crew.workers[0].process.pid)
    vector.step(vector.action_space.sample())
    wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING, timeout=5)
    before = sum(worker.cpu_times())
    time.sleep(0.5)
    assert sum(worker.cpu_times()) - before < 0.05


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is for GNU's OpenMP")
@pytest.mark.parametrize(
    ("flags", "cores", "variable", "warnings"),
    [
        ("--num-workers 2 --num-threads 2", 2, None, 1),
        ("--num-workers 2 --num-threads 2", 2, "GOMP_SPINCOUNT", 0),
        ("--num-workers 2 --num-threads 2", 3, None, 0),
        ("--num-workers 4", 2, None, 0),
        ("--num-threads 2", 1, None, 0),
    ],
)
def test_a_warning_where_threads_take_the_workers_cores(script, monkeypatch, capsys, flags, cores, variable, warnings):
    monkeypatch.setattr(crew, "count_cores", lambda: cores)
    for name in "GOMP_SPINCOUNT", "OMP_WAIT_POLICY":
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "10000")
    script.module.train(script.args(script.small(), RANDOM, flags, "--eval-episodes 2"))
    assert capsys.readouterr().err.count("GOMP_SPINCOUNT") == warnings
