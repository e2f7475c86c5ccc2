"""The returns that solve.py times each library to, and the watch that each of them runs under."""

import json
import os
import time
from statistics import fmean
from typing import NoReturn

TARGETS = {"CartPole-v1": 475, "LunarLander-v3": 200, "HalfCheetah-v5": 3000}
EPISODES = 20
LIMIT_SECONDS = 120


class Watch:
    """Ends the process once its latest episodes average the target, or its time is up."""

    def __init__(self, env_id: str) -> None:
        self.target = TARGETS[env_id]
        self.returns: list[float] = []
        self.deadline = time.monotonic() + LIMIT_SECONDS

    def add(self, episode_return: float) -> None:
        self.returns.append(episode_return)
        is_solved = len(self.returns) >= EPISODES and fmean(self.returns[-EPISODES:]) >= self.target
        if is_solved or time.monotonic() > self.deadline:
            self.end(is_solved)

    def end(self, is_solved: bool) -> NoReturn:
        print(json.dumps({"is_solved": is_solved, "return": fmean(self.returns[-EPISODES:])}), flush=True)
        os._exit(0)
