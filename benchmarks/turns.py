"""Lets several training processes take short turns on the machine, so that its changes of pace hit them all alike."""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from launch import Process

TURN_SECONDS = 0.25


class Clock:
    """A contestant's side. It calls `tick` after each iteration, and waits there when its turn is over."""

    def __init__(self) -> None:
        self.step, self.start = 0, time.perf_counter()

    def tick(self, step: int) -> None:
        seconds = time.perf_counter() - self.start
        if seconds >= TURN_SECONDS:
            print(json.dumps({"sps": (step - self.step) / seconds}), flush=True)
            if not sys.stdin.readline():
                for child in multiprocessing.active_children():  # a peer's workers would wait for ever
                    child.kill()
                os._exit(0)
            self.step, self.start = step, time.perf_counter()


class Contestant:
    def __init__(self, process: Process) -> None:
        self.process, self.speeds, self.memory = process, list[float](), 0.0
        process.read()  # the first turn warms up and compiles

    def take_turn(self) -> None:
        self.process.nudge()
        self.speeds.append(self.process.read()["sps"])


def contest(commands: dict[str, Sequence[object]], seconds: float) -> dict[str, Contestant]:
    """Go round the contestants for that long, and at least eleven times."""
    with ExitStack() as stack:
        contestants = {name: Contestant(Process(stack, *command)) for name, command in commands.items()}
        rounds, deadline = 0, time.monotonic() + seconds
        while rounds < 11 or time.monotonic() < deadline:
            for contestant in contestants.values():
                contestant.take_turn()
            rounds += 1
        for contestant in contestants.values():
            contestant.memory = contestant.process.finish()
    return contestants
