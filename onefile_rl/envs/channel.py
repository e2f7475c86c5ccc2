"""A pipe between two processes, whose reader can wait for a moment without sleeping."""

import ctypes
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

SPIN_SECONDS = 0.002  # longer than acting takes, and shorter than an update
PIPE_SIZE = 8192  # bytes that any system buffers
yield_core = getattr(os, "sched_yield", lambda: None)


class Channel:
    """One end. Each end counts its messages in shared memory, which the other can watch without a system call."""

    def __init__(self, pipe: Any, sent: Any, sent_to_us: Any, spins: bool) -> None:
        self.pipe = pipe
        self.sent = sent
        self.sent_to_us = sent_to_us
        self.received = 0
        self.spin_seconds = SPIN_SECONDS if spins else 0

    def send(self, message: Any) -> None:
        data = b"" if message is None else pickle.dumps(message)
        count = self.sent.value + 1
        if len(data) > PIPE_SIZE:  # it needs its reader before it can all be written
            self.sent.value = count
        self.pipe.send_bytes(data)
        self.sent.value = count

    def receive(self, is_sender_alive: Callable[[], bool]) -> Any:
        """Raises EOFError if the sender has gone."""
        if not self.spin():
            while not self.pipe.poll(0.2):  # a child of the sender may hold its end open
                if not is_sender_alive() and not self.pipe.poll():
                    raise EOFError
        data = self.pipe.recv_bytes()
        self.received += 1
        return pickle.loads(data) if data else None

    def spin(self) -> bool:
        """To wake from sleep can take longer than a step."""
        deadline = time.perf_counter() + self.spin_seconds
        while time.perf_counter() < deadline:
            if self.sent_to_us.value > self.received:
                return True
            yield_core()
        return False


def make_channel(context: Any, spins: bool) -> tuple[Channel, Channel]:
    """Both ends. Spinning pays only if each has a core to itself."""
    near, far = (context.RawValue(ctypes.c_int64) for _ in range(2))
    near_pipe, far_pipe = context.Pipe()
    return Channel(near_pipe, near, far, spins), Channel(far_pipe, far, near, spins)
