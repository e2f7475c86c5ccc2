"""--num-workers against one process and against the peers, as Markdown tables. Run it on an idle machine.

python benchmarks/workers.py
python benchmarks/workers.py training --tasks Ant-v5
"""

import argparse
from collections.abc import Sequence
from statistics import median

from launch import CORES, measure, print_header, print_machine, print_row
from speed import INSTRUMENTED, PEER, ratio
from turns import contest
from workloads import ROBOTS

WAYS: dict[str, Sequence[object]] = {
    "one": [],
    "workers": ["--num-workers", CORES],
    "envpool": ["--vectorization", "envpool"],
}


def alone(task: str, seconds: float) -> list[object]:
    flags = ["ppo", "--env-id", task]
    commands: dict[str, Sequence[object]] = {way: [INSTRUMENTED, "floor", *flags, *WAYS[way]] for way in WAYS}
    commands |= {kind: [INSTRUMENTED, "gymnasium_floor", *flags, "--vectorization", kind] for kind in ("sync", "async")}
    speeds = {name: each.speeds for name, each in contest(commands, seconds).items()}
    others = (ratio(speeds["workers"], speeds[name]) for name in ("one", "sync", "async", "envpool"))
    return [median(speeds["workers"]), *others]


def training(task: str, seconds: float) -> list[object]:
    flags = ["ppo", "--env-id", task]
    results = contest({way: [INSTRUMENTED, "turns", *flags, *WAYS[way]] for way in WAYS}, seconds)
    one, workers, envpool = (results[way].speeds for way in WAYS)
    share = measure(INSTRUMENTED, "shares", *flags)["environments"]
    estimates = " / ".join(f"{1 / (1 - share + share / cores):.1f}x" for cores in (2, 8, 16))  # Amdahl's law
    return [median(workers), ratio(workers, one), ratio(workers, envpool), f"{share:.0%}", estimates]


def peer(task: str, seconds: float) -> list[object]:
    flags = [*ROBOTS[task].flags(), "--total-timesteps", 1e9, *WAYS["workers"]]
    commands: dict[str, Sequence[object]] = {
        f"{kind}, {threads} thread(s)": [PEER, task, threads, 1, kind]
        for kind in ("dummy", "subproc")
        for threads in sorted({1, min(4, CORES)})
    }
    results = contest(commands | {"ours": [INSTRUMENTED, "turns", "ppo", *flags]}, seconds)
    best = max(commands, key=lambda name: median(results[name].speeds))
    ours, theirs = results["ours"].speeds, results[best].speeds
    return [median(ours), f"{median(theirs):,.0f} ({best})", ratio(ours, theirs)]


HEADERS = {
    alone: ["Against one process", "Gymnasium's sync", "Gymnasium's async", "EnvPool"],
    training: [
        "Against one process",
        "EnvPool",
        "The environments' share in one process",
        "Estimate: 2 / 8 / 16 cores",
    ],
    peer: ["SB3 at its best", "Ratio (quartiles)"],
}


def main() -> None:
    tables = {table.__name__: table for table in HEADERS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; default: all")
    parser.add_argument("--tasks", nargs="+", choices=list(ROBOTS), default=list(ROBOTS))
    parser.add_argument("--seconds", type=float, default=30, help="for each row; default: 30")
    args = parser.parse_args()
    if unknown := set(args.tables) - tables.keys():
        parser.error(f"there is no table {unknown.pop()}")
    print_machine()
    for name in args.tables or tables:
        print_header(name.capitalize(), f"Steps/s with {CORES} workers", *HEADERS[tables[name]])
        for task in args.tasks:
            print_row(task, *tables[name](task, args.seconds))


if __name__ == "__main__":
    main()
