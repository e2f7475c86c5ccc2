"""Known answers, checked through a script's flags and run folder alone."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onefile_rl.check.runs import Copy, Failed, Folder, Refused, same_weights, words

ENVS = "onefile_rl.check.envs:Probe"
ENDLESS = "--gamma 0.9 --gae-lambda 0.9 --no-norm-reward --no-norm-obs --learning-rate 2e-2", {"max_episode_steps": 5}
BUGS = "Memory.replay", "would not be saved", "would be overruled"  # in refusals that are no choice of the copy's
PROBES: dict[str, Callable[[Copy], None]] = {}


class Excused(Exception):
    """The probe does not apply to this script."""


def probe(*cases: tuple) -> Callable[[Callable], Callable]:
    """Adds a function to PROBES: once, or once with each of these sets of arguments."""

    def add(function: Callable) -> Callable:
        for case in cases or [()]:
            arguments = f" ({', '.join(map(str, case))})" if case else ""
            PROBES[function.__name__ + arguments] = partial(function, *case)
        return function

    return add


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)


def learn(script: Copy, env: str, steps: int, *flags: object) -> Folder:
    work = script.optional(
        num_minibatches=2, update_epochs=2, e_policy=2, e_value=2, n_iteration=8, e_auxiliary=1, num_aux_rollouts=32
    )
    if not work:  # one gradient step a rollout needs more rollouts
        steps *= 2
    common = "--num-envs 16 --num-steps 16 --learning-rate 5e-3 --anneal-lr --ent-coef 0 --log-interval 0"
    common += f" --eval-episodes 0 --env-id {ENVS}/{env}-v0 --total-timesteps {steps}"
    return script.train(*script.known(common, work, *flags))


def learn_if_able(script: Copy, env: str, steps: int, *flags: object) -> Folder:
    """For Box actions and for memory, which an algorithm may do without."""
    if "--lstm-size" in words(flags):
        require(script, "--lstm-size")
    try:
        return learn(script, env, steps, *flags)
    except Refused as refusal:
        message = str(refusal).strip().rpartition("\n")[2].removeprefix("Error: ")
        if any(text in message for text in BUGS):
            raise
        raise Excused(f"the script refuses it: {message}") from None


def require_chart(run: Folder, tag: str) -> None:
    if tag not in run.events().Tags()["scalars"]:
        raise Excused(f"this script does not chart {tag}")


def require(script: Copy, flag: str) -> None:
    if flag not in script.flags:
        raise Excused(f"this script has no {flag}")


def settled_value(run: Folder) -> float:
    require_chart(run, "rollout/value_mean")
    return run.chart("rollout/value_mean")[-3:, 1].mean()


@probe()
def a_time_limit_bootstraps(script: Copy) -> None:
    value = settled_value(learn(script, "Constant", 16_000, *ENDLESS))
    if value < 3.5:
        cause = "is truncation treated as termination?"
    else:
        cause = "is the discount right, and does the GAE trace stop at a time limit?"
    expect(abs(value - 10) < 0.2, f"the value of a truncated episode settled at {value:.1f}, expected 10: {cause}")


@probe()
def a_time_limit_bootstraps_in_a_simulator(script: Copy) -> None:
    value = settled_value(learn(script, "Simulator", 12_000, "--num-envs 8 --num-steps 8", *ENDLESS))
    expect(abs(value - 10) < 0.5, f"a simulator's value settled at {value:.1f}, expected 10: is `look_ahead` used?")


@probe()
def values_follow_the_discount_and_stop_at_termination(script: Copy) -> None:
    value = settled_value(learn(script, "Chain", 8000, "--gamma 0.5 --gae-lambda 0 --no-norm-reward"))
    expect(
        abs(value - 0.75) < 0.02,
        f"the two states before a final reward of 1 average {value:.2f}, expected 0.75 with a discount of 0.5: "
        "is the discount right, is `terminated` used on its own step, and are reset steps masked out?",
    )


@probe()
def the_best_discrete_action_is_legal_and_learned(script: Copy) -> None:
    run = learn(script, "Offset", 4000, "--eval-episodes 20")
    score = run.json("summary")["train_return"]
    cause = "is the sign of the advantage flipped?" if score < 0.2 else "does the policy get a gradient?"
    expect(score > 0.9, f"a three-armed bandit scored {score:.2f}, expected 1: {cause}")
    expect(np.mean(run.json("eval")["returns"]) > 0.8, "evaluation is worse than training: does it use these weights?")


@probe()
def the_best_continuous_action_is_legal_and_learned(script: Copy) -> None:
    error = -learn_if_able(script, "Target", 8000, "--eval-episodes 1 --eval-greedy").json("eval")["returns"][0]
    expect(
        error < 0.6,
        f"the action is {error:.1f} from the best one, (17, 20) in a Box from 10 to 20: "
        "are actions rescaled, and is the log-probability that of the sampled action?",
    )


@probe((5, "inf", 6.5), ("-inf", -5, -5.5))
def a_half_open_bound_is_honoured(low: object, high: object, best: float, script: Copy) -> None:
    run = learn_if_able(
        script, "Target", 4000, "--eval-episodes 1 --eval-greedy", {"low": low, "high": high, "best": [best]}
    )
    error = -run.json("eval")["returns"][0]
    message = f"the action is {error:.1f} from the best one, {best}, in a Box from {low} to {high}"
    expect(error < 0.3, f"{message}: do the first actions all lie outside it?")


@probe(("float64", 2e7, 1), ("int64", 2e7, 1), ("float32", 0, 1e-9))
def observations_of_any_offset_and_scale_are_learned(dtype: str, offset: float, scale: float, script: Copy) -> None:
    require(script, "--norm-obs")
    run = learn(script, "Cue", 4000, "--norm-obs --gamma 0.5", {"dtype": dtype, "offset": offset, "scale": scale})
    score = run.json("summary")["train_return"]
    message = f"a bit shown as {offset:g} + {scale:g} x bit in {dtype} scored {score:.1f}, expected 8"
    expect(score > 7.5, f"{message}: is it cast to float32 first, or has the deviation a floor?")


@probe()
def a_rare_reward_keeps_its_size(script: Copy) -> None:
    require(script, "--norm-reward")
    flags = "--norm-reward --gamma 0 --no-norm-adv --num-envs 8 --num-steps 201"
    run = learn(script, "Late", 60_000, flags, "--eval-episodes 1 --eval-greedy")
    require_chart(run, "losses/entropy")  # a greedy policy would try the other action too seldom
    score = run.json("summary")["train_return"]
    message = f"a last step that pays 1 or 0.8 scored {score:.2f}, expected 1"
    expect(score > 0.96, f"{message}: are both clipped to the same value after scaling?")


@probe()
def an_array_that_is_refilled_is_copied(script: Copy) -> None:
    flags = "--gamma 0.9", {"max_episode_steps": 3}
    expect(
        same_weights(learn(script, "Refilled", 500, *flags), learn(script, "Fresh", 500, *flags)),
        "an environment that refills one array trains differently: are observations copied, the final one too?",
    )


@probe()
def the_entropy_bonus_has_its_known_optimum(script: Copy) -> None:
    require(script, "--ent-coef")
    run = learn(script, "Bandit", 8000, "--ent-coef 1 --no-norm-adv --no-norm-reward")
    require_chart(run, "losses/entropy")  # a copy may have kept the flag, and have no entropy
    share, best = run.episodes()[-2000:, 1].mean(), math.e / (1 + math.e)
    expect(
        abs(share - best) < 0.06,
        f"the better arm is played {share:.2f} of the time, expected {best:.2f} with --ent-coef 1: "
        "is the sign of the entropy bonus right, and are actions sampled from the policy?",
    )


@probe()
def memory_recalls_a_cue(script: Copy) -> None:
    """The median of three seeds, as about one correct run in twenty learns the cue and then loses it."""
    runs = [learn_if_able(script, "Recall", 20_000, f"--lstm-size 32 --seed {seed}") for seed in (1, 2, 3)]
    score = np.median([run.json("summary")["train_return"] for run in runs])
    expect(score > 0.9, f"recalling a cue scored {score:.2f}, expected 1: is the state carried from step to step?")


@probe()
def memory_is_cleared_between_episodes(script: Copy) -> None:
    score = (
        learn_if_able(script, "Leak", 4000, "--lstm-size 32 --num-steps 2 --num-envs 64").episodes()[-1000:, 1].mean()
    )
    expect(
        score < 0.58,
        f"a task that only the previous episode can help with scored {score:.2f}, expected 0.5: "
        "is memory cleared when an episode starts?",
    )


@probe()
def replay_matches_acting(script: Copy) -> None:
    work = script.optional(num_minibatches=1, update_epochs=1, e_policy=1, e_value=1)
    run = learn_if_able(script, "Noise", 2000, "--lstm-size 16 --learning-rate 2e-2", work)
    require_chart(run, "losses/old_approx_kl")
    gap = np.abs(run.chart("losses/old_approx_kl")[:, 1]).max()
    expect(
        gap < 1e-5,
        f"before any gradient step the log-probabilities differ by {gap:.1e} from those of acting, expected 0: "
        "does the update see the same observation statistics and memory resets as the rollout?",
    )


@probe()
def episodes_and_steps_are_counted_raw(script: Copy) -> None:
    run = learn(script, "Constant", 1000, "--norm-reward --num-steps 8", {"max_episode_steps": 3, "reward": 5})
    rows = {(score, length) for _, score, length, _ in run.episodes().tolist()}
    expect(
        rows == {(15, 3)},
        f"three steps of reward 5 were logged as (return, length) {sorted(rows)[:3]}, expected (15, 3): "
        "are the counters reset, and the rewards logged before scaling?",
    )
    steps, logged = run.json("summary")["global_step"], 3 * len(run.episodes())
    expect(steps == logged, f"global_step is {steps} after {logged} transitions: are reset steps counted?")


@probe()
def a_seed_repeats(script: Copy) -> None:
    first, again, other = (learn(script, "Noise", 500, f"--seed {seed}") for seed in (1, 1, 2))
    expect(same_weights(first, again), "one seed gave two results: are torch and the environments both seeded?")
    expect(not same_weights(first, other), "two seeds gave one result: is --seed used?")


@probe()
def a_run_resumes_and_evaluates_from_its_folder(script: Copy) -> None:
    run = learn(script, "Sign", 5000, "--norm-obs", {"offset": 1000 if "--norm-obs" in script.flags else 0})
    before, episodes = run.checkpoint(), run.episodes()
    expect(episodes[-100:, 1].mean() > 0.9, "observations of 1000 +- 1 were not learned: are they normalised?")

    (run.path / "eval.json").unlink(missing_ok=True)  # or it would stay, as the run's own test
    script.run("--eval-only --eval-episodes 40 --eval-greedy --run-dir", run.path)
    score = np.mean(run.json("eval")["returns"])
    expect(score == 1, f"a new process scored {score:.2f}, expected 1: are weights and normaliser saved and loaded?")

    script.run(f"--total-timesteps {before['global_step'] + 1} --run-dir", run.path)
    added = run.episodes()[len(episodes) :]
    expect(
        np.array_equal(run.episodes()[: len(episodes)], episodes) and 0 < len(added) <= 256,
        f"one more rollout after {len(episodes)} episodes left {len(run.episodes())}: is the step restored?",
    )
    expect(added[:, 1].mean() > 0.9, "the resumed run forgot what it had learned: are the weights loaded?")
    after = run.checkpoint()
    for name, part in before.items():
        if isinstance(part, dict) and "param_groups" in part and (old := count_steps(part)):
            new = count_steps(after[name])
            expect(new >= old, f"the step count of {name} went from {old} to {new}: is it restored?")
            expect(new > old or name != "optimizer", f"{name} stayed at step {old}: is it the one that trains?")


def count_steps(optimizer: dict) -> int:
    """0 if it does not count them, as SGD does not."""
    return max((int(state.get("step", 0)) for state in optimizer["state"].values()), default=0)
