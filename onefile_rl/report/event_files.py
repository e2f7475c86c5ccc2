"""Reads one tag from TensorBoard's event files. TensorBoard's own reader decodes every tag, which is far slower."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

# A record is a header, an encoded Event, and the Event's checksum.
HEADER = struct.Struct("<Q4x")  # the Event's size, and the checksum of that
CHECKSUM = struct.Struct("<I")
RESTART = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()


def read_chart(folder: Path, tag: str) -> dict[int, float]:
    """The tag's values by step, without those that a continued run took back."""
    values: dict[int, float] = {}
    for event in read_events(folder, tag.encode(errors="replace")):
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            values = {step: value for step, value in values.items() if step < event.step}
        for entry in event.summary.value:
            if entry.tag == tag and entry.HasField("simple_value"):
                values[event.step] = entry.simple_value
    return values


def list_tags(folder: Path) -> set[str]:
    """The tags of all the run's scalars."""
    entries = (entry for event in read_events(folder, b"") for entry in event.summary.value)
    return {entry.tag for entry in entries if entry.HasField("simple_value")}


def read_events(folder: Path, marker: bytes) -> Iterator[Event]:
    """The restarts, and the events whose bytes hold the marker. Damaged and half-written records are left out."""
    for path in sorted(folder.glob("*tfevents*")):
        data = path.read_bytes()
        last_end = len(data) - CHECKSUM.size
        start = HEADER.size
        while start <= last_end:
            end = start + HEADER.unpack_from(data, start - HEADER.size)[0]
            encoded = data[start:end]
            is_wanted = encoded.find(marker) >= 0 or encoded.endswith(RESTART)
            if is_wanted and end <= last_end and checksum(encoded) == CHECKSUM.unpack_from(data, end)[0]:
                yield Event.FromString(encoded)
            start = end + CHECKSUM.size + HEADER.size


def checksum(encoded: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(encoded)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + 0xA282EAD8) & 0xFFFFFFFF
