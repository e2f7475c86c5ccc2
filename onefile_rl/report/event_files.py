"""Reads one tag from TensorBoard's event files. TensorBoard's own reader decodes every tag, which is far slower."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

# A record is a header, an encoded Event, and the Event's checksum.
HEADER = struct.Struct("<Q4x")  # the Event's size, and the checksum of that
CHECKSUM = struct.Struct("<I")
RESTART = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()


def read_chart(folder: Path, tag: str) -> dict[int, float]:
    """The tag's values by step, without those that a continued run took back."""
    values: dict[int, float] = {}
    for event in read_events(folder, [tag.encode(errors="replace"), RESTART]):
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            values = {step: value for step, value in values.items() if step < event.step}
        for entry in event.summary.value:
            if entry.tag == tag and entry.HasField("simple_value"):
                values[event.step] = entry.simple_value
    return values


def list_tags(folder: Path) -> set[str]:
    """The tags of all the run's scalars."""
    entries = (entry for event in read_events(folder) for entry in event.summary.value)
    return {entry.tag for entry in entries if entry.HasField("simple_value")}


def read_events(folder: Path, markers: list[bytes] | None = None) -> Iterator[Event]:
    """The undamaged events in the order of writing: all, or only those whose bytes hold one of the markers."""
    for path in sorted(folder.glob("*tfevents*")):
        if not path.is_file():
            continue
        data = path.read_bytes()
        bounds = record_bounds(data)
        records = np.arange(len(bounds) - 1) if markers is None else find_records(data, bounds, markers)
        starts = bounds[records] + HEADER.size
        ends = bounds[records + 1] - CHECKSUM.size
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            encoded = data[start:end]
            if checksum(encoded) == CHECKSUM.unpack_from(data, end)[0]:
                yield Event.FromString(encoded)


def record_bounds(data: bytes) -> np.ndarray:
    """Where each whole record starts, and where the last ends. A live or killed run may have written half of one."""
    framing = HEADER.size + CHECKSUM.size
    last_start = len(data) - framing
    read_header = HEADER.unpack_from
    position = 0
    bounds = [position]
    while position <= last_start:
        position += read_header(data, position)[0] + framing
        bounds.append(position)
    if position > len(data):
        bounds.pop()
    return np.array(bounds)


def find_records(data: bytes, bounds: np.ndarray, markers: list[bytes]) -> np.ndarray:
    """The indices of the whole records in which a marker starts."""
    positions = [match.start() for marker in markers for match in re.finditer(re.escape(marker), data)]
    records = np.unique(np.searchsorted(bounds, positions, side="right") - 1)
    return records[records < len(bounds) - 1]


def checksum(encoded: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(encoded)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + 0xA282EAD8) & 0xFFFFFFFF
