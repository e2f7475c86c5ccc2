"""A channel between two processes, which carries an empty message in about a microsecond."""

import ctypes
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

SPIN_SECONDS = 0.002  # longer than acting takes, and shorter than an update
yield_core = getattr(os, "sched_yield", lambda: None)


class Inbox(NamedTuple):
    semaphore: Any  # released for each message
    has_data: Any  # a shared flag: whether to read the pipe


class Channel:
    """One end. The two ends must take turns to send."""

    def __init__(self, pipe: Any, ours: Inbox, theirs: Inbox, spins: bool) -> None:
        self.pipe = pipe
        self.ours = ours
        self.theirs = theirs
        self.spin_seconds = SPIN_SECONDS if spins else 0

    def send(self, message: Any) -> None:
        data = b"" if message is None else pickle.dumps(message)
        self.theirs.has_data.value = bool(data)
        self.theirs.semaphore.release()  # first, as a long message needs its reader
        if data:
            self.pipe.send_bytes(data)

    def receive(self, is_sender_alive: Callable[[], bool]) -> Any:
        """Raises EOFError if the sender has gone."""
        if not self.spin():
            while not self.ours.semaphore.acquire(timeout=0.2):
                if not is_sender_alive():
                    if self.ours.semaphore.acquire(False):  # it sent one more as it ended
                        break
                    raise EOFError
        return pickle.loads(self.pipe.recv_bytes()) if self.ours.has_data.value else None

    def spin(self) -> bool:
        """Wait awake for a moment: to wake from sleep can take longer than a step."""
        deadline = time.perf_counter() + self.spin_seconds
        while time.perf_counter() < deadline:
            if self.ours.semaphore.acquire(False):
                return True
            yield_core()
        return False


def make_channel(context: Any, spins: bool) -> tuple[Channel, Channel]:
    """Both ends. Spinning pays only if each has a core to itself."""
    near, far = (Inbox(context.Semaphore(0), context.RawValue(ctypes.c_bool)) for _ in range(2))
    near_pipe, far_pipe = context.Pipe()
    return Channel(near_pipe, near, far, spins), Channel(far_pipe, far, near, spins)
