"""At the end of a run whose return did not improve, names the likely cause that its charts show."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onefile_rl.protocols import Run

Charts = dict[str, np.ndarray]
LEAST_ITERATIONS = 20  # a shorter run has had no chance
LEAST_EPISODES = 20  # at either end


def explain_stall(run: Run) -> None:
    # Rivals' returns stay level however well they learn, and inherited weights may have nothing left to learn.
    if run.family in ("game", "turns") or run.args.init_from or run.progress["iteration"] < LEAST_ITERATIONS:
        return
    first, last = first_and_last_returns(run)
    if len(last) < LEAST_EPISODES or last.mean() - first.mean() > standard_error(first, last):
        return
    print(f"The return did not improve: it was {first.mean():,.4g} at first, and {last.mean():,.4g} at the end.")
    more_steps = f"none stands out, so it may need longer: try --total-timesteps {10 * run.global_step:.0e}"
    for cause in list(itertools.islice(causes(run, read_charts(run), first, last), 2)) or [more_steps]:
        print(f"  Likely cause: {cause}.")
    print("  docs/not-learning.md works through such cases.")


def first_and_last_returns(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The first are at least two for each environment, as the episodes that end soonest are no fair sample."""
    quarter = run.progress["episodes"] // 4
    count = min(max(50, 2 * run.args.num_envs), quarter)
    with (run.folder / "episodes.csv").open("rb") as file:
        first = [float(row.split(b",")[1]) for row in itertools.islice(file, 1, count + 1)]
    return np.array(first), np.array(run.progress["recent_returns"][::-1][:quarter])


def standard_error(first: np.ndarray, last: np.ndarray) -> float:
    """Of the difference between their means."""
    return math.sqrt(first.var() / len(first) + last.var() / len(last))


def causes(run: Run, charts: Charts, first: np.ndarray, last: np.ndarray) -> Iterator[str]:
    """Those that the run shows signs of, with the surest first. A chart that it lacks gives NaN, which shows none."""
    args, dims = run.args, run.agent.actions.dims
    if np.ptp([*first, *last]) == 0 and np.ptp(charts["charts/episodic_return"]) == 0:
        remedy = "--action-momentum 0.95" if dims else "more --total-timesteps"
        yield f"every episode had the same return, so nothing better was found: try {remedy}, or reward progress"
        return

    value_error = math.sqrt(2 * early(charts["losses/value_loss"]))
    if not args.norm_reward and value_error > 10:
        yield f"the rewards are not scaled, and the critic is off by about {value_error:,.0f}: try --norm-reward"

    kl = charts["losses/approx_kl"]
    rate_flag = "adaptive_kl" if getattr(args, "adaptive_kl", None) else "learning_rate"
    flag = "--" + rate_flag.replace("_", "-")
    lower_rate = f"{flag} {getattr(args, rate_flag) / 10:.1g}"
    if kl.max() > 0.3:
        yield f"updates moved the policy by a KL of up to {kl.max():.2g}, where 0.01 is usual: try {lower_rate}"
    if early(kl) < 1e-5:
        yield f"updates moved the policy by a KL of {early(kl):.1g}, where 0.01 is usual: try a higher {flag}"

    if (clipped := late(charts["rollout/clipped_actions"])) > 0.6:
        remedy = f"--bound-coef {max(10 * args.bound_coef, 0.01):g}, or a Box that fits the useful actions"
        yield f"{clipped:.0%} of the actions were clipped, and beyond a bound they all act alike: try {remedy}"

    entropy = charts["losses/entropy"]
    too_little = (entropy[0] - 2 * dims) if dims else 0.02  # for a Box, noise of a seventh of its first size
    if late(entropy) < too_little:
        remedy = f"--ent-coef {max(10 * args.ent_coef, 0.01):g}, or {lower_rate}"
        yield f"the entropy fell to {late(entropy):.2g}, so the policy stopped exploring: try {remedy}"

    returns = charts["charts/episodic_return"]
    best = max(tenth.mean() for tenth in np.array_split(returns, min(10, len(returns))))
    if best > first.mean() + 3 * max(first.std(), last.std()):
        yield f"it reached {best:,.4g} and lost that: try {lower_rate}, and --eval-interval to keep the best agent"

    length = late(charts["charts/episodic_length"])
    if (1 - args.gamma) * length > 20:
        horizon = f"episodes last {length:,.0f} steps, and the agent looks about {1 / (1 - args.gamma):,.0f} ahead"
        yield f"{horizon}: if rewards come late, try --gamma {1 - 1 / length:.6g}"

    if not args.lstm_size and late(charts["losses/explained_variance"]) < 0.1:
        yield "the critic cannot foresee the returns: if the observation hides what matters, try --lstm-size 64"


def read_charts(run: Run) -> Charts:
    """With TensorBoard's own slow reader, which a script can count on. Only a run that has stalled waits for it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.folder), {"scalars": 0}).Reload()
    charts = {tag: np.array([point.value for point in events.Scalars(tag)]) for tag in events.Tags()["scalars"]}
    return defaultdict(lambda: np.array([math.nan]), charts)


def early(points: np.ndarray) -> float:
    """Their median in the first half of the run, before annealing has stilled it."""
    return float(np.median(points[: math.ceil(len(points) / 2)]))


def late(points: np.ndarray) -> float:
    return early(points[::-1])
