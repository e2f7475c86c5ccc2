"""Action masks on Taxi, beside sb3-contrib's MaskablePPO, and a mixed action on Courier, as Markdown tables.

Two runs train at a time, one thread each. The speed on equal work is `speed.py peers --rows taxi`.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any

from launch import ROOT, measure, print_header, print_machine, print_row, train

STEPS, SEEDS = 300_000, (1, 2, 3)


def ours(flags: str, seed: int) -> dict[str, Any]:
    return train("ppo", f"{flags} --seed {seed} --num-threads 1".split())


def peer(seed: int) -> dict[str, Any]:
    return measure(ROOT / "benchmarks/peers.py", "masks", 1, seed, STEPS)


def main() -> None:
    taxi = f"--env-id Taxi-v4 --total-timesteps {STEPS} --eval-episodes 0"
    courier = f"--env-id courier:Courier-v0 --total-timesteps {STEPS} --eval-episodes 0"
    rows: dict[str, Any] = {
        "Taxi, `ppo.py`": partial(ours, taxi),
        "Taxi, `ppo.py --no-mask-actions`": partial(ours, f"{taxi} --no-mask-actions"),
        "Taxi, MaskablePPO": peer,
        "Courier, `ppo.py`": partial(ours, courier),
    }
    print_machine()
    print_header("Run", "Score", "Each seed", "Steps/s")
    with ThreadPoolExecutor(2) as pool:
        for title, jobs in {title: [pool.submit(run, seed) for seed in SEEDS] for title, run in rows.items()}.items():
            scores, speeds = ([job.result()[key] for job in jobs] for key in ("train_return", "sps"))
            print_row(title, f"{fmean(scores):.2f}", " / ".join(f"{x:.2f}" for x in scores), fmean(speeds))


if __name__ == "__main__":
    main()
