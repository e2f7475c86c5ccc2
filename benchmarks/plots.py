"""The plot tool's time and peak memory on large studies, as a Markdown table. It needs 4 GB of temporary space."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from onefile_rl.report.event_files import checksum  # noqa: E402

CHARTS = "episodic_return episodic_length learning_rate SPS gamma reward_scale"
LOSSES = "value_loss policy_loss entropy approx_kl old_approx_kl clipfrac explained_variance grad_norm total_loss"
TAGS = [f"charts/{name}" for name in CHARTS.split()] + [f"losses/{name}" for name in LOSSES.split()]
INTERVAL = 1024  # steps between chart points


def make_run(folder: Path, seed: int) -> None:
    """All but the run's data. The runs fall into three groups."""
    folder.mkdir()
    args = dict(env_id="CartPole-v1", exp_name="ppo", preset="discrete", seed=seed, clip_coef=(1 + seed % 3) / 10)
    config = {"args": args, "given": ["clip_coef", "seed"], "free": ["total_timesteps"], "script_hashes": ["0" * 64]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "summary.json").write_text("{}")


def write_episodes(folder: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    with (folder / "episodes.csv").open("w") as file:
        file.write("global_step,return,length,seconds\n")
        for first in range(0, count, 10_000):
            for index, score in enumerate(rng.normal(-200, 50, 10_000).tolist(), first + 1):
                file.write(f"{200 * index},{score},200,{index / 500:.3f}\n")


def record(event: Event) -> bytes:
    encoded = event.SerializeToString()
    size = struct.pack("<Q", len(encoded))
    return size + struct.pack("<I", checksum(size)) + encoded + struct.pack("<I", checksum(encoded))


def write_events(path: Path, first: int, last: int) -> None:
    """One start of a run, which takes back any points from `first` on. Each point has 15 scalars and a histogram."""
    rng = np.random.default_rng(first)
    histogram = HistogramProto(bucket_limit=range(21), bucket=range(21))
    with path.open("wb") as file:
        file.write(record(Event(file_version="brain.Event:2")))
        file.write(record(Event(step=first * INTERVAL, session_log=SessionLog(status=SessionLog.START))))
        for point in range(first, last + 1):
            entries = [Summary.Value(tag=tag, simple_value=rng.normal()) for tag in TAGS]
            entries.append(Summary.Value(tag="histograms/advantages", histo=histogram))
            for entry in entries:
                event = Event(wall_time=time.time(), step=point * INTERVAL, summary=Summary(value=[entry]))
                file.write(record(event))


def make_episodes(study: Path, runs: int) -> None:
    """5M episodes in all."""
    for seed in range(runs):
        make_run(study / str(seed), seed)
        write_episodes(study / str(seed), 5_000_000 // runs, seed)


def make_charts(study: Path, runs: int) -> None:
    """Runs of 10,000 points and 10,000 episodes, each continued once. They hold copies of the same data."""
    first = study / "0"
    make_run(first, 0)
    write_episodes(first, 10_000, 0)
    write_events(first / "events.out.tfevents.1", 1, 5200)
    write_events(first / "events.out.tfevents.2", 5001, 10_000)
    for seed in range(1, runs):
        make_run(study / str(seed), seed)
        for path in first.glob("e*"):
            shutil.copy(path, study / str(seed))


def measure(title: str, study: Path, *flags: str) -> None:
    size = sum(path.stat().st_size for path in study.glob("*/e*"))
    command = [sys.executable, str(ROOT / "tools/plot.py"), str(study), "--out", str(study / "plot.png"), *flags]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"the plot of {title} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {title} | {size / 1e6:,.0f} | {seconds:.1f} | {cpu_seconds:.1f} | {peak / 1e6:.0f} |", flush=True)


def main() -> None:
    print("| Study | Data, MB | Seconds | CPU seconds | Peak memory, MB |")
    print("|---|---|---|---|---|")
    for title, runs in ("5M episodes in one run", 1), ("5M episodes in 10 runs", 10):
        with tempfile.TemporaryDirectory() as study:
            make_episodes(Path(study), runs)
            measure(title, Path(study))
    with tempfile.TemporaryDirectory() as study:
        make_charts(Path(study), 300)
        measure("`--metric` over 300 runs of 10,000 points", Path(study), "--metric", "losses/entropy")


if __name__ == "__main__":
    main()
