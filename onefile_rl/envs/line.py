"""A line between two processes, which carries an empty message in about a microsecond."""

import ctypes
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

SPIN_SECONDS = 0.002  # longer than acting takes, and shorter than an update
give_way = getattr(os, "sched_yield", lambda: None)


class Bell(NamedTuple):
    ring: Any  # a semaphore
    has_message: Any  # a shared flag: whether to read the pipe


class Line:
    """One end. The two ends must take turns to send."""

    def __init__(self, pipe: Any, ours: Bell, theirs: Bell, spin: bool) -> None:
        self.pipe = pipe
        self.ours = ours
        self.theirs = theirs
        self.spin_seconds = SPIN_SECONDS if spin else 0

    def send(self, message: Any) -> None:
        data = b"" if message is None else pickle.dumps(message)
        self.theirs.has_message.value = bool(data)
        self.theirs.ring.release()  # first, as a long message needs its reader
        if data:
            self.pipe.send_bytes(data)

    def receive(self, is_sender_alive: Callable[[], bool]) -> Any:
        """Raises EOFError if the sender has gone."""
        if not self.spin():
            while not self.ours.ring.acquire(timeout=0.2):
                if not is_sender_alive():
                    if self.ours.ring.acquire(False):  # its last words
                        break
                    raise EOFError
        return pickle.loads(self.pipe.recv_bytes()) if self.ours.has_message.value else None

    def spin(self) -> bool:
        """Wait awake for a moment: to wake from sleep can take longer than a step."""
        deadline = time.perf_counter() + self.spin_seconds
        while time.perf_counter() < deadline:
            if self.ours.ring.acquire(False):
                return True
            give_way()
        return False

    def close(self) -> None:
        self.pipe.close()


def make_line(context: Any, spin: bool) -> tuple[Line, Line]:
    """Both ends. Spinning pays only if each has a core to itself."""
    near, far = (Bell(context.Semaphore(0), context.RawValue(ctypes.c_bool)) for _ in range(2))
    near_pipe, far_pipe = context.Pipe()
    return Line(near_pipe, near, far, spin), Line(far_pipe, far, near, spin)
