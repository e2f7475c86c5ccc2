"""Speed against Stable-Baselines3, and across ranks, as Markdown tables. Run it on an idle machine.

    python benchmarks/speed.py                       # everything
    python benchmarks/speed.py peers --rows cartpole

The contestants take turns, and each ratio is the median over the turns, so slow drift in the machine cancels.
"""

import argparse
import math
from statistics import fmean, median
from typing import Any

from launch import CORES, ROOT, measure, print_header, print_machine, print_row, train
from workloads import WORKLOADS

PEER, INSTRUMENTED = ROOT / "benchmarks/peers.py", ROOT / "benchmarks/instrumented.py"
Results = list[dict[str, Any]]


def middle(results: Results, key: str = "sps") -> float:
    return median(result[key] for result in results)


def ratio(first: Results, second: Results) -> str:
    ratios = sorted(a["sps"] / b["sps"] for a, b in zip(first, second, strict=True))
    return f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def peers(args: argparse.Namespace) -> None:
    print_header("Work", "Steps/s", "SB3 (threads)", "Ratio (range)", "MiB", "SB3 MiB", "`--compile` steps/s (wait)")
    for name in args.rows:
        work, ours, theirs = WORKLOADS[name], [], []
        threads = max({1, min(4, CORES), CORES}, key=lambda count: measure(PEER, name, count, 0)["sps"])
        for seed in range(1, args.pairs + 1):
            ours.append(train(work.script, [*work.flags(), "--seed", seed]))
            theirs.append(measure(PEER, name, threads, seed))
        compiled = measure(INSTRUMENTED, "compiled", work.script, *work.flags(), "--compile") if args.compile else None
        print_row(
            work.title,
            middle(ours),
            f"{middle(theirs):,.0f} ({threads})",
            ratio(ours, theirs),
            middle(ours, "memory"),
            middle(theirs, "memory"),
            f"{compiled['sps']:,.0f} ({compiled['seconds']:.0f} s)" if compiled else "",
        )


def solve(args: argparse.Namespace) -> None:
    def seconds_to_solve(episodes: Results) -> float:
        windows = (episodes[end - 20 : end] for end in range(20, len(episodes) + 1))
        return next((w[-1]["seconds"] for w in windows if fmean(e["return"] for e in w) >= 475), math.inf)

    ours, theirs = [], []
    threads = min({1, CORES}, key=lambda count: measure(PEER, "solve", count, 0)["seconds"])
    for seed in range(1, 6):
        ours.append(seconds_to_solve(train("ppo", ["--seed", seed, "--eval-episodes", 0])["episodes"]))
        theirs.append(measure(PEER, "solve", threads, seed)["seconds"])
    print_header("Seconds until CartPole averages 475", "Seeds 1 to 5", "Median", "Ratio")
    for title, times in ("`ppo.py`, its preset", ours), (f"SB3, the RL Zoo's settings ({threads} thread)", theirs):
        each = " / ".join(f"{x:.1f}" for x in times)
        print_row(title, each, f"{median(times):.1f}", f"{median(theirs) / median(times):.1f}x")


def overhead(args: argparse.Namespace) -> None:
    print_header("Share of training time", "Logging", "A checkpoint a minute")
    for work in map(WORKLOADS.__getitem__, args.rows):
        result = measure(INSTRUMENTED, "overhead", work.script, *work.flags())
        print_row(work.title, f"{result['logging']:.2%}", f"{result['checkpoints']:.2%}")


def ranks(args: argparse.Namespace) -> None:
    print_header("Work", "Two ranks, steps/s", "Against one rank", "Against `ppo.py` on two threads")
    cheetah = "--env-id HalfCheetah-v5 --total-timesteps 3e4 --eval-episodes 0".split()
    for title, flags in (WORKLOADS["pong"].title, WORKLOADS["pong"].flags()), ("HalfCheetah, its preset", cheetah):
        one, two, threaded = [], [], []
        for _ in range(args.pairs):
            one.append(train("ppo_multigpu", [*flags, "--num-threads", 1], ranks=1))
            two.append(train("ppo_multigpu", [*flags, "--num-threads", 1], ranks=2))
            threaded.append(train("ppo", [*flags, "--num-threads", 2]))
        print_row(title, middle(two), ratio(two, one), ratio(two, threaded))


def stragglers(args: argparse.Namespace) -> None:
    flags = "--env-id slow_env:SometimesSlow-v0 --num-envs 8 --num-steps 64 --total-timesteps 5e4 --eval-episodes 0"
    results: dict[float, Results] = {1: [], 0.5: []}
    for seed in range(1, args.pairs + 1):
        for share, runs in results.items():
            runs.append(train("ppo_multigpu", f"{flags} --num-threads 1 --seed {seed} --sync-frac {share}".split(), 2))
    print_header("`--sync-frac`", "Steps/s", "Ratio (range)", "Return of the last 20 episodes, each seed")
    for share, runs in results.items():
        returns = " / ".join(f"{fmean(e['return'] for e in run['episodes'][-20:]):.0f}" for run in runs)
        print_row(str(share), middle(runs), ratio(runs, results[1]), returns)


def main() -> None:
    tables = {table.__name__: table for table in (peers, solve, overhead, ranks, stragglers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; default: all")
    parser.add_argument("--rows", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=3, help="turns for each contestant; default: 3")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time --compile too")
    args = parser.parse_args()
    if unknown := set(args.tables) - tables.keys():
        parser.error(f"there is no table {unknown.pop()}")
    print_machine()
    for name in args.tables or tables:
        tables[name](args)


if __name__ == "__main__":
    main()
