"""Reads one tag from TensorBoard's event files. TensorBoard's own reader decodes every tag, which is far slower."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

# A record is a header, an encoded Event, and the Event's checksum.
HEADER = struct.Struct("<Q4x")  # the Event's size, and the checksum of that
CHECKSUM = struct.Struct("<I")
RESTART = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()
SCALAR = b"\x15"  # in an encoded Event, this comes before each `simple_value`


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
    entries = (entry for event in read_events(folder, SCALAR) for entry in event.summary.value)
    return {entry.tag for entry in entries if entry.HasField("simple_value")}


def read_events(folder: Path, marker: bytes) -> Iterator[Event]:
    """The restarts, and the events whose bytes hold the marker. Damaged and half-written records are left out."""
    for path in sorted(folder.glob("*tfevents*")):
        data = path.read_bytes()
        positions = [match.start() for part in (marker, RESTART) for match in re.finditer(re.escape(part), data)]
        for record in find_records(data, sorted(positions)):
            encoded = record[HEADER.size : -CHECKSUM.size]
            if record.endswith(CHECKSUM.pack(checksum(encoded))):
                yield Event.FromString(encoded)


def find_records(data: bytes, positions: list[int]) -> Iterator[bytes]:
    """The records in which the positions lie, once each. Of the others, only the headers are read."""
    read_header = HEADER.unpack_from
    framing = HEADER.size + CHECKSUM.size
    end = 0
    with suppress(struct.error):  # the file ends within a header
        for position in positions:
            if position < end:
                continue
            while end <= position:
                start = end
                end += read_header(data, start)[0] + framing
            yield data[start:end]


def checksum(encoded: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(encoded)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + 0xA282EAD8) & 0xFFFFFFFF
