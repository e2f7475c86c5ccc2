"""Speed against peers and earlier commits, across ranks and sizes, as Markdown tables. Run it on an idle machine.

    python benchmarks/speed.py                       # everything
    python benchmarks/speed.py peers --rows cartpole
    python benchmarks/speed.py commit --commit HEAD~1

The contestants take turns, and each ratio is the median over the rounds, so that drift in the machine cancels.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any
from unittest import mock

from launch import CORES, ROOT, measure, print_header, print_machine, print_row, train
from turns import contest
from workloads import WORKLOADS

PEER, SBX, RL_GAMES = (ROOT / f"benchmarks/{name}.py" for name in ("peers", "sbx_peer", "rl_games_peer"))
INSTRUMENTED = ROOT / "benchmarks/instrumented.py"
POINT_MASS = "--env-id examples.point_mass:PointMass-v0 --preset robot --critic-obs wind --log-info terms"
Results = list[dict[str, Any]]


def ratio(first: list[float], second: list[float]) -> str:
    """The median over pairs, and the quartiles."""
    low, middle, high = quantiles([a / b for a, b in zip(first, second, strict=True)], method="inclusive")
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def speeds(results: Results) -> list[float]:
    return [result["sps"] for result in results]


def both_ways(flags: Sequence[object], args: argparse.Namespace) -> dict[str, Sequence[object]]:
    command = [INSTRUMENTED, "turns", *flags, "--total-timesteps", 1e9]
    return {"ours": command} | ({"compiled": [*command, "--compile"]} if args.compile else {})


def peers(args: argparse.Namespace) -> None:
    titles = "Steps/s", "SB3 (threads)", "Ratio (quartiles)", "With `--compile`", "Environments alone"
    print_header("Work", *titles, "MiB", "MiB with `--compile`", "SB3 MiB")
    for name in args.rows:
        work, counts = WORKLOADS[name], sorted({1, min(4, CORES), CORES})
        commands = both_ways([work.script, *work.flags()], args)
        commands |= {str(count): [PEER, name, count, 1] for count in counts}
        commands |= {"floor": [INSTRUMENTED, "floor", work.script, *work.flags()]}
        results = contest(commands, args.seconds)
        threads = max(counts, key=lambda count: median(results[str(count)].speeds))
        ours, theirs, compiled = results["ours"], results[str(threads)], results.get("compiled")
        print_row(
            work.title,
            median(ours.speeds),
            f"{median(theirs.speeds):,.0f} ({threads})",
            ratio(ours.speeds, theirs.speeds),
            ratio(compiled.speeds, theirs.speeds) if compiled else "",
            ratio(results["floor"].speeds, theirs.speeds).split()[0],
            ours.memory,
            compiled.memory if compiled else "",
            theirs.memory,
        )


def sharing(args: argparse.Namespace) -> None:
    """Default runs on Qbert, started together. The Python program has imported torch before the script."""
    flags = dict(env_id="QbertNoFrameskip-v4", total_timesteps=10_000, eval_episodes=0)
    words = [word for name, x in flags.items() for word in ("--" + name.replace("_", "-"), x)]
    ways = {
        "the command line": lambda _: train("ppo", words),
        "Python": lambda _: measure(
            "-c", f"import json, torch, ppo; print(json.dumps(ppo.train(ppo.Args(**{flags}))))"
        ),
    }
    print_header("From", "One run, steps/s", "Two at once, in all", "Four at once, in all")
    for way, run in ways.items():
        totals = []
        for count in 1, 2, 4:
            with ThreadPoolExecutor(count) as pool:
                results = list(pool.map(run, range(count)))
            totals.append(sum(x["global_step"] for x in results) / max(x["seconds"] for x in results))
        print_row(way, totals[0], *(f"{total:,.0f} ({total / totals[0]:.2f}x)" for total in totals[1:]))


def shares(args: argparse.Namespace) -> None:
    print_header("Share of the time", "Environments", "Acting and recording", "Update", "Logs and the rest")
    for name, way in itertools.product(args.rows, [[], ["--compile"]] if args.compile else [[]]):
        work = WORKLOADS[name]
        share = measure(INSTRUMENTED, "shares", work.script, *work.flags(), *way)
        cells = share["environments"], share["rollout"] - share["environments"], share["update"]
        print_row(work.title + ", compiled" * len(way), *(f"{x:.0%}" for x in (*cells, 1 - sum(cells))))


def wait(args: argparse.Namespace) -> None:
    """HalfCheetah with its preset. The short runs show the wait alone."""

    def cell(flags: str) -> str:
        start, score = time.perf_counter(), train("ppo", f"--env-id HalfCheetah-v5 {flags}".split())["train_return"]
        return f"{time.perf_counter() - start:.0f}" + (f" (return {score:,.0f})" if score else "")

    print_header("Seconds from launch to exit", "Without", "`--compile`, empty cache", "`--compile`, again")
    for title, flags in ("4,000 steps", "--total-timesteps 4000 --eval-episodes 0"), ("1M steps", ""):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TMPDIR=cache):
            os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch then keeps all of its cache in TMPDIR
            print_row(title, cell(flags), cell(f"{flags} --compile"), cell(f"{flags} --compile") if flags else "")


def gpu(args: argparse.Namespace) -> None:
    """For `make gpu`. On a CPU it takes long, so it runs only when named."""
    print_header("Work", "Steps/s", "With `--compile`", "SB3", "Ratio (quartiles)", "With `--compile`")
    pong = WORKLOADS["pong"]
    commands = both_ways(["ppo", *pong.flags()], args) | {"peer": [PEER, "pong", 1, 1]}
    *ours, theirs = (each.speeds for each in contest(commands, args.seconds).values())
    print_row(pong.title, *map(median, ours), median(theirs), *(ratio(each, theirs) for each in ours))
    results = contest(both_ways(["ppo", *POINT_MASS.split()], args), args.seconds)
    print_row("PointMass, 4,096 x 24, 5 x 4", *(median(each.speeds) for each in results.values()), "", "", "")


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def commit(args: argparse.Namespace) -> None:
    """What a change to the scripts has cost or gained. Each side has its own commit's package."""
    print_header("Work", "Steps/s", f"At {args.commit}", "Ratio (quartiles)", "Rounds", "MiB", f"MiB at {args.commit}")
    ways = {"": [], ", compiled": ["--compile"]} if args.compile else {"": []}
    with checked_out(args.commit) as earlier:
        for name, way in itertools.product(args.rows, ways):
            work = WORKLOADS[name]
            flags = [*work.flags(), *ways[way], "--total-timesteps", 1e9]
            scripts = {"now": ROOT / f"{work.script}.py", "then": earlier / f"{work.script}.py"}
            results = contest({side: [INSTRUMENTED, "turns", x, *flags] for side, x in scripts.items()}, args.seconds)
            now, then = results["now"], results["then"]
            cells = median(now.speeds), median(then.speeds), ratio(now.speeds, then.speeds), len(now.speeds)
            print_row(work.title + way, *cells, now.memory, then.memory)


def cheetah(args: argparse.Namespace) -> None:
    """1M steps of HalfCheetah with each side's preset, from launch to exit. The two train at once, on a core each."""

    def run(script: Path, seed: int) -> tuple[float, float]:
        start = time.perf_counter()
        result = train(str(script), ["--env-id", "HalfCheetah-v5", "--seed", seed])
        return time.perf_counter() - start, result["train_return"]

    print_header("Seed", "Seconds", f"At {args.commit}", "Share of that time", "Return", f"At {args.commit}")
    with checked_out(args.commit) as earlier, ThreadPoolExecutor(2) as pool:
        for seed in 21, 22, 23:
            (now, score), (then, earlier_score) = pool.map(run, [ROOT / "ppo", earlier / "ppo"], [seed, seed])
            print_row(seed, now, then, f"{now / then:.2f}", score, earlier_score)


def evaluation(args: argparse.Namespace) -> None:
    """Each script plays an agent that it has trained on CartPole, in five pairs."""
    with checked_out(args.commit) as earlier:
        sides = {"now": ROOT, "then": earlier}
        runs = [[folder / "ppo.py", "--run-dir", earlier / f"{side}-run"] for side, folder in sides.items()]
        for run in runs:
            subprocess.run([sys.executable, *map(str, run)], capture_output=True, check=True)
        flags = "--eval-only", "--eval-episodes", 100
        pairs = [[measure(INSTRUMENTED, "evaluation", *run, *flags) for run in runs] for _ in range(5)]
    now, then = ([result["seconds"] for result in side] for side in zip(*pairs, strict=True))
    print_header("Steps in 100 episodes", "Seconds", f"At {args.commit}", "Ratio (quartiles)")
    steps = " and ".join(f"{result['steps']:,}" for result in pairs[0])
    print_row(steps, f"{median(now):.2f}", f"{median(then):.2f}", ratio(then, now))


def sbx(args: argparse.Namespace) -> None:
    """JAX compiles in the first turn, which is not counted."""
    print_header("Work", "Steps/s", "SBX (cores)", "Ratio (quartiles)", "With `--compile`", "SBX MiB")
    for name in (name for name in args.rows if name in ("cartpole", "wide", "cheetah")):
        work, counts = WORKLOADS[name], sorted({1, CORES})
        commands: dict[str, Sequence[object]] = {str(count): [SBX, name, count] for count in counts}
        results = contest(commands | both_ways([work.script, *work.flags()], args), args.seconds)
        cores = max(counts, key=lambda count: median(results[str(count)].speeds))
        ours, theirs = results["ours"], results[str(cores)]
        cells = median(ours.speeds), f"{median(theirs.speeds):,.0f} ({cores})", ratio(ours.speeds, theirs.speeds)
        compiled = ratio(results["compiled"].speeds, theirs.speeds) if args.compile else ""
        print_row(work.title, *cells, compiled, theirs.memory)


def rl_games(args: argparse.Namespace) -> None:
    """It compiles its network by default. It gets the best of that or not, on one thread or on all."""
    print_header("Work", "Steps/s", "rl_games (its best way)", "Ratio (quartiles)", "With `--compile`", "rl_games MiB")
    for name in (name for name in args.rows if name in ("discrete", "continuous", "wide", "pong")):
        work = WORKLOADS[name]
        ways = itertools.product(sorted({1, CORES}), ["plain", "compiled"] if args.compile else ["plain"])
        theirs: dict[str, Sequence[object]] = {f"{n} thread(s), {way}": [RL_GAMES, name, n, way] for n, way in ways}
        results = contest(theirs | both_ways([work.script, *work.flags()], args), args.seconds)
        way = max(theirs, key=lambda way: median(results[way].speeds))
        ours, best = results["ours"], results[way]
        cells = median(ours.speeds), f"{median(best.speeds):,.0f} ({way})", ratio(ours.speeds, best.speeds)
        compiled = ratio(results["compiled"].speeds, best.speeds) if args.compile else ""
        print_row(work.title, *cells, compiled, best.memory)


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
        for _ in range(3):
            one.append(train("ppo_multigpu", [*flags, "--num-threads", 1], ranks=1))
            two.append(train("ppo_multigpu", [*flags, "--num-threads", 1], ranks=2))
            threaded.append(train("ppo", [*flags, "--num-threads", 2]))
        print_row(title, median(speeds(two)), ratio(speeds(two), speeds(one)), ratio(speeds(two), speeds(threaded)))


def stragglers(args: argparse.Namespace) -> None:
    flags = "--env-id slow_env:SometimesSlow-v0 --num-envs 8 --num-steps 64 --total-timesteps 3e4 --eval-episodes 0"
    results: dict[float, Results] = {1: [], 0.5: []}
    for seed in 1, 2, 3:
        for share, runs in results.items():
            runs.append(train("ppo_multigpu", f"{flags} --num-threads 1 --seed {seed} --sync-frac {share}".split(), 2))
    print_header("`--sync-frac`", "Steps/s", "Ratio (quartiles)", "Return of the last 20 episodes, each seed")
    for share, runs in results.items():
        returns = " / ".join(f"{fmean(e['return'] for e in run['episodes'][-20:]):.0f}" for run in runs)
        print_row(str(share), median(speeds(runs)), ratio(speeds(runs), speeds(results[1])), returns)


def scaling(args: argparse.Namespace) -> None:
    """Both larger runs do ten times the work of the first."""
    print_header("CartPole, the preset", "16 environments, 30k steps", "16, 300k", "160, 300k")
    for script in "ppo", "ppo_multigpu", "ppg", "a2c_gae":
        runs = [
            train(script, f"--num-envs {envs} --total-timesteps {steps} --eval-episodes 0".split())
            for envs, steps in ((16, 3e4), (16, 3e5), (160, 3e5))
        ]
        print_row(f"`{script}.py`", *(f"{run['seconds']:.1f} s, {run['memory']:.0f} MiB" for run in runs))


def simulator(args: argparse.Namespace) -> None:
    """examples/point_mass.py with the robot preset, for a few rollouts, with episodes as short as one of them."""
    flags = POINT_MASS + ' --env-kwargs {"max_episode_steps":24}'
    print_header("Environments", "Layers", "Steps/s", "Logging's share", "MiB")
    for (count, rollouts), layers in itertools.product([(4096, 5), (40_960, 2)], ["512 256 128", "64 64"]):
        size = f"--num-envs {count} --total-timesteps {24 * rollouts * count} --mlp-layers {layers} --eval-episodes 0"
        result = measure(INSTRUMENTED, "overhead", "ppo", *f"{flags} {size}".split())
        print_row(f"{count:,}", layers, result["sps"], f"{result['logging']:.2%}", result["memory"])


def main() -> None:
    functions = [peers, sharing, shares, wait, commit, cheetah, evaluation, sbx, rl_games, overhead]
    functions += [ranks, stragglers, scaling, simulator, gpu]
    tables = {table.__name__: table for table in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; default: all but gpu")
    parser.add_argument("--rows", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=45, help="for each row that takes turns; default: 45")
    parser.add_argument("--commit", default="HEAD", help="for `commit`, `cheetah` and `evaluation`; default: HEAD")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time --compile too")
    args = parser.parse_args()
    if unknown := set(args.tables) - tables.keys():
        parser.error(f"there is no table {unknown.pop()}")
    print_machine()
    for name in args.tables or list(tables)[:-1]:
        tables[name](args)


if __name__ == "__main__":
    main()
