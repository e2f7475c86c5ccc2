"""Measurements from inside a script, for speed.py and memory.py: `instrumented.py KIND SCRIPT FLAGS...`."""

import ctypes
import importlib
import itertools
import json
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from targets import Watch
from turns import Clock


def time_calls(owner: Any, name: str) -> list[float]:
    """A list that receives the duration of each call from now on."""
    real, durations = getattr(owner, name), []

    def timed(*arguments: Any, **options: Any) -> Any:
        start, result = time.perf_counter(), real(*arguments, **options)
        durations.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)
    return durations


def overhead(script: Any, args: Any) -> dict[str, float]:
    """Timed directly: a few per cent would vanish in the noise between a run with logs and one without."""
    logging = [time_calls(script.Run, "record"), time_calls(script, "value_metrics")]
    checkpoints = time_calls(script.Run, "save")
    summary = script.train(replace(args, checkpoint_interval=1e9))  # `record` would count a checkpoint as logging
    shares = sum(map(sum, logging)) / summary["seconds"], checkpoints[-1] / args.checkpoint_interval
    return {"logging": shares[0], "checkpoints": shares[1], "sps": summary["sps"]}


def turns(script: Any, args: Any) -> dict[str, float]:
    """Train as usual, logs included, but only in this process's turns."""
    clock, real = Clock(), script.Run.record

    def record(run: Any, *arguments: Any) -> None:
        real(run, *arguments)
        start = time.monotonic()
        clock.tick(run.global_step)
        if hasattr(run, "threads") and time.monotonic() - start > 0.01:  # the others' turns took no core from it
            run.threads.read_at, run.threads.last_reading = time.monotonic(), script.cpu_seconds_of_others()

    script.Run.record = record
    return script.train(args)


def solve(script: Any, args: Any) -> None:
    watch, real = Watch(args.env_id), script.Logs.add_episodes

    def add_episodes(logs: Any, steps: Any, episodes: Any) -> Any:
        for episode_return in episodes["return"]:
            watch.add(episode_return)
        return real(logs, steps, episodes)

    script.Logs.add_episodes = add_episodes
    script.train(replace(args, eval_episodes=0))
    watch.end(is_solved=False)


def floor(script: Any, args: Any) -> None:
    """The script's environments stepped alone, with random actions, in turns."""
    step_for_ever(script.make_vector(args, list(range(args.num_envs))), args.num_envs)


def gymnasium_floor(script: Any, args: Any) -> None:
    """The same with Gymnasium's own sync or async environments, which check nothing."""
    step_for_ever(gym.make_vec(args.env_id, args.num_envs, args.vectorization), args.num_envs)


def step_for_ever(envs: Any, num_envs: int) -> None:
    envs.reset()
    space = gym.vector.utils.batch_space(envs.single_action_space, num_envs)
    actions, clock = [space.sample() for _ in range(100)], Clock()
    for count, action in enumerate(itertools.cycle(actions), 1):
        envs.step(action)
        clock.tick(count * num_envs)


def shares(script: Any, args: Any) -> dict[str, float]:
    """Of the training time, after three iterations in which anything is compiled."""
    durations = {"rollout": time_calls(script, "collect"), "update": time_calls(script, "update")}
    real = script.make_vector
    ends: list[float] = []

    def make_vector(*arguments: Any) -> Any:
        vector = real(*arguments)
        durations["environments"] = time_calls(vector, "step")
        return vector

    def callback(step: int, metrics: Any) -> bool:
        ends.append(time.perf_counter())
        if len(ends) == 3:
            for each in durations.values():
                each.clear()
        return len(ends) > 3 and ends[-1] - ends[2] > 6

    script.make_vector = make_vector
    script.train(replace(args, total_timesteps=10**9, eval_episodes=0), callback)
    return {name: sum(each) / (ends[-1] - ends[2]) for name, each in durations.items()}


def evaluation(script: Any, args: Any) -> dict[str, float]:
    """A whole --eval-only, after the imports."""
    start, result = time.perf_counter(), script.train(args)
    return {"seconds": time.perf_counter() - start, "steps": sum(result["lengths"])}


def auxiliary_memory(script: Any, args: Any) -> dict[str, float]:
    """Resident MiB when PPG's auxiliary phase starts, and at its peak."""
    result, real = {}, script.auxiliary_phase

    def status(name: str) -> float:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    def phase(*arguments: Any) -> Any:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that the policy phase has freed would count as in use
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        result["before"], metrics = status("VmRSS"), real(*arguments)
        result["peak"] = status("VmHWM")
        return metrics

    script.auxiliary_phase = phase
    script.train(args)
    return result


if __name__ == "__main__":
    kinds = overhead, turns, solve, floor, gymnasium_floor, shares, evaluation, auxiliary_memory
    function = {each.__name__: each for each in kinds}[sys.argv[1]]
    sys.path.insert(0, str(Path(sys.argv[2]).parent))  # SCRIPT is a module's name or a file
    module = importlib.import_module(Path(sys.argv[2]).stem)
    print(json.dumps(function(module, module.parse_args(sys.argv[3:]))))
