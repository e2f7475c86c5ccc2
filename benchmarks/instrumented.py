"""Measurements from inside a script, for speed.py and memory.py: `instrumented.py KIND SCRIPT FLAGS...`.

The last line is JSON.
"""

import ctypes
import importlib
import json
import re
import sys
import time
from pathlib import Path
from typing import Any


def time_calls(owner: Any, name: str) -> list[float]:
    """A list that receives the duration of each call from now on."""
    real, durations = getattr(owner, name), []

    def timed(*arguments: Any) -> Any:
        start, result = time.perf_counter(), real(*arguments)
        durations.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)
    return durations


def overhead(script: Any, args: Any) -> dict[str, float]:
    """Timed directly: a few per cent would vanish in the noise between a run with logs and one without."""
    calls = [(script.Run, "record"), (script, "value_metrics"), (script, "log_histograms")]
    logging = [time_calls(owner, name) for owner, name in calls if hasattr(owner, name)]
    checkpoints = time_calls(script.Run, "checkpoint")
    seconds = script.train(args)["seconds"]
    return {"logging": sum(map(sum, logging)) / seconds, "checkpoints": checkpoints[-1] / args.checkpoint_interval}


def compiled(script: Any, args: Any) -> dict[str, float]:
    """Compiling happens in the first update, so the speed is that of the iterations after it."""
    updates, ends, real = time_calls(script, "update"), [], script.Run.record

    def record(run: Any, *arguments: Any) -> None:
        real(run, *arguments)
        ends.append((run.global_step, run.progress["seconds"]))

    script.Run.record = record
    script.train(args)
    return {"sps": (ends[-1][0] - ends[0][0]) / (ends[-1][1] - ends[0][1]), "seconds": updates[0] - updates[-1]}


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
    function = {"overhead": overhead, "compiled": compiled, "auxiliary": auxiliary_memory}[sys.argv[1]]
    module = importlib.import_module(sys.argv[2])
    print(json.dumps(function(module, module.parse_args(sys.argv[3:]))))
