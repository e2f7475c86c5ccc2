"""Reads a checkpoint's count of episodes, without torch and without running anything that the file names."""

import pickle
import zipfile
from pathlib import Path
from typing import Any


def count_episodes(folder: Path) -> int:
    """As many as the checkpoint knows of. A folder that was copied without one cannot be checked."""
    if not (path := folder / "checkpoint.pt").exists():
        return 0
    try:
        return read_plain_values(path)["progress"]["episodes"]
    except Exception:  # damage shows up as almost any type of error, and is no reason to withhold the curve
        return 0


class Skipped:
    """Stands in for any object in a checkpoint that is not a plain value, such as a tensor."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class PlainUnpickler(pickle.Unpickler):
    """Imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return Skipped

    def persistent_load(self, storage_id: Any) -> None:
        return None


def read_plain_values(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint without its tensors, which needs no torch. `torch.save` writes a zip archive with one pickle."""
    with zipfile.ZipFile(checkpoint) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        with archive.open(name) as file:
            return PlainUnpickler(file).load()
