"""--eval-interval: evaluates during training, and keeps evals.csv and the best agent."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from onefile_rl.errors import UsageError
from onefile_rl.formats.checkpoints import migrate
from onefile_rl.protocols import Agent, Args, Data, Hook, Run
from onefile_rl.system import write_atomically
from onefile_rl.trees import observed_parts, option_counts

TEST_FLAGS = "eval_episodes", "eval_greedy", "eval_max_steps", "eval_env_kwargs", "eval_seed"
ONLY_ONE = "if a process can hold only one, use --vectorization async, or --eval-only later"


@contextmanager
def trying(problem: str, remedy: str) -> Iterator[None]:
    """For a trial, before training, of what would otherwise fail hours into it."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{problem} ({error}): {remedy}") from error


def play_anew(run: Run, agent: Agent, args: Args) -> Data:
    with run.open_for_evaluation(args) as vector:
        return run.play(agent, vector, args)


def merit(result: Data) -> float:
    """Among rivals, the mean return of all seats is the same however well they play."""
    return result.get("rating", fmean(result["returns"]))


def has_same_test(checkpoint: Data, args: Args) -> bool:
    return all(checkpoint["args"].get(name) == getattr(args, name) for name in TEST_FLAGS)


def write_table(path: Path, rows: list[tuple], settings: Data) -> None:
    lines = ["global_step,return,length", *(",".join(map(str, row)) for row in rows), ""]
    write_atomically(path, "\n".join(lines).encode())
    write_atomically(path.with_suffix(".json"), json.dumps({"settings": settings}, indent=2).encode() + b"\n")


def check_eval_spaces(run: Run) -> None:
    """--eval-env-kwargs must keep all of the spaces that the agent depends on. The bounds of observations may move."""

    def layout(observation_space: Any, action_space: Any) -> tuple:
        parts = observed_parts(observation_space).items()
        return action_space, [(path, x.shape, x.dtype, option_counts(x)) for path, x in parts]

    problem = f"cannot open {run.args.env_id} with --eval-env-kwargs"
    with (
        trying(problem, f"check them; {ONLY_ONE}"),
        run.open_for_evaluation(replace(run.args, eval_episodes=1)) as vector,
    ):
        spaces = vector.single_observation_space, vector.single_action_space
    if layout(*spaces) != layout(*run.spaces):
        raise UsageError(f"--eval-env-kwargs must keep the spaces {run.spaces!s:.300}, and gives {spaces!s:.300}")


class EvaluationCurve(Hook):
    """The checkpoint is saved before evals.csv and best/ are, so that neither is ever ahead of the run."""

    writes_files = True

    def __init__(self, run: Run) -> None:
        if not run.args.eval_episodes:
            raise UsageError("--eval-interval needs episodes to play: raise --eval-episodes, or use --eval-interval 0")
        with trying(f"--eval-interval needs a second {run.args.env_id}", ONLY_ONE):
            play_anew(run, run.agent, replace(run.args, eval_episodes=1, eval_max_steps=1))
        self.run = run
        self.stored_flags = {name: run.stored.get("args", {}).get(name) for name in TEST_FLAGS}
        self.best_folder = run.folder / "best"
        if run.stored and not has_same_test(run.stored, run.args):
            run.progress.pop("evaluation", None)
        self.best_merit = self.read_best_merit()
        latest = run.progress.get("evaluation", {})
        if latest.get("global_step") == run.global_step:  # a kill may have come before best/ was written
            self.keep_if_best(latest)

    def read_best_merit(self) -> float:
        run = self.run
        path = self.best_folder / "checkpoint.pt"
        if not path.exists():
            return -math.inf
        with trying(f"cannot read {path}", "restore it, or remove that folder"):
            best = migrate(torch.load(path, map_location="cpu", weights_only=True))
        if has_same_test(best, run.args) and (run.family != "turns" or "settings" in best["progress"]["evaluation"]):
            return merit(best["progress"]["evaluation"])
        agent = copy.deepcopy(run.agent)  # the test has changed, so the best agent takes the new one
        agent.load_state_dict(best["agent"])
        return merit(play_anew(run, agent, run.args))

    def after_iteration(self, rollout: Data) -> dict[str, float]:
        interval = self.run.args.eval_interval
        evaluated_at = max((step for step, *_ in self.run.progress.get("evaluations", [])), default=0)
        if self.run.global_step // interval == evaluated_at // interval:
            return {}
        result = self.record()
        metrics = {"eval/episodic_return": fmean(result["returns"]), "eval/episodic_length": fmean(result["lengths"])}
        return metrics | {f"eval/{name}": result[name] for name in ("success_rate", "rating") if name in result}

    def after_run(self) -> None:
        self.record()

    def record(self) -> Data:
        """Score the agent as it is now."""
        run = self.run
        result = run.evaluate()
        self.set_aside_other_test(result["settings"])
        rows = [row for row in run.progress.get("evaluations", []) if row[0] < run.global_step]
        rows.append((run.global_step, fmean(result["returns"]), fmean(result["lengths"])))
        run.progress.update(evaluations=rows, evaluation=result)
        run.save()
        write_table(run.folder / "evals.csv", rows, result["settings"])
        self.keep_if_best(result)
        return result

    def set_aside_other_test(self, settings: Data) -> None:
        """A curve holds one kind of evaluation."""
        progress = self.run.progress
        earlier = progress.get("evaluation_flags", self.stored_flags)
        progress["evaluation_flags"] = {name: settings[name] for name in TEST_FLAGS}
        if progress.get("evaluations") and earlier != progress["evaluation_flags"]:
            rows = progress.pop("evaluations")
            write_table(self.run.folder / f"evals-until-{rows[-1][0]}.csv", rows, earlier)

    def keep_if_best(self, result: Data) -> None:
        if merit(result) <= self.best_merit:
            return
        self.best_merit = merit(result)
        script = self.run.progress["script"]
        self.best_folder.mkdir(exist_ok=True)
        write_atomically(self.best_folder / script, (self.run.folder / script).read_bytes())
        write_atomically(self.best_folder / "eval.json", json.dumps(result, indent=2).encode() + b"\n")
        self.run.write_checkpoint(self.best_folder, is_best=True)
