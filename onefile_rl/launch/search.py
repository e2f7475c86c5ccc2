"""A search for the best flags. Optuna stores, samples and prunes the trials, and this keeps their runs going."""

import hashlib
import itertools
import json
import math
import re
import shlex
import sqlite3
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState

from onefile_rl.launch.disk import REMEDY
from onefile_rl.launch.jobs import UsageError, last_lines
from onefile_rl.launch.trials import QUARTERS, SUMMARY_WINDOW, Pool, Run
from onefile_rl.window import REMEDY as SHORTER_WINDOW
from onefile_rl.window import WIDEST

PATIENCE = 8  # if so many trials fail from the start, the fault is not in their values
MISSPELT = re.compile(r"Unrecognized option|Error: (cannot find )?--env-id")  # of these, one is enough

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


@contextmanager
def storage_errors(out: Path) -> Iterator[None]:
    """Explains a study.db that cannot be written. SQLAlchemy and Optuna each wrap SQLite's error in their own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, sqlite3.OperationalError):
            cause = cause.__cause__ or cause.__context__
        if not getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise
        raise UsageError(f"cannot write {out}/search/study.db ({cause}): if the disk is full, {REMEDY}") from error


class Search:
    def __init__(self, args: Namespace, pool: Pool) -> None:
        self.args, self.pool, self.folder = args, pool, args.out / "search"
        self.active: dict[Trial, list[Run]] = {}
        self.reported: dict[Trial, int] = {}
        if (self.folder / "abandoned").exists():  # it has no score to keep, and the corrected command needs the room
            self.folder.rename(tempfile.mkdtemp(prefix="abandoned-", dir=args.out))
        self.folder.mkdir(exist_ok=True)
        # A path inside the URL would be cut at a question mark.
        connect = {"creator": lambda: sqlite3.connect(self.folder / "study.db")}
        try:
            self.storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
        except Exception as error:  # SQLAlchemy's, Alembic's or Optuna's own
            cause = str(error).splitlines()[0]
            raise UsageError(f"cannot open {self.folder}/study.db ({cause}): restore it, or use a new --out") from error
        # Keep the best three quarters, and judge none before half of a run and a quarter of the trial is done.
        warmup = max(QUARTERS // 2, len(args.seeds) * len(args.envs) * QUARTERS // 4)
        self.pruner = optuna.pruners.PercentilePruner(75, n_startup_trials=5, n_warmup_steps=warmup, n_min_trials=5)
        self.study = optuna.create_study(
            storage=self.storage, study_name="tune", direction="maximize", load_if_exists=True
        )
        self.check_same_search()

    def check_same_search(self) -> None:
        args = self.args
        ours = {"--space": dict(args.space), "--seeds": args.seeds, "--envs": args.envs, "--score": args.score}
        ours |= {"the script's flags": args.command[1:], "the script": hashlib.sha256(self.pool.source).hexdigest()}
        ours["--window"] = args.window
        if "request" not in self.study.user_attrs:
            self.study.set_user_attr("request", {"parts": ours, "words": shlex.join(sys.argv[1:])})
        request = self.study.user_attrs["request"]
        for name, theirs in ({"--window": list(SUMMARY_WINDOW)} | request["parts"]).items():  # 0.2.0 had none
            if json.loads(json.dumps(ours[name])) != theirs:
                raise UsageError(
                    f"{args.out} holds a search that differs in {name}: use a new --out. To continue that one, use "
                    f"the script that is stored with each of its runs, and:\n    {request['words']}"
                )

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def run(self) -> FrozenTrial:
        """Go on until --trials trials have ended, and return the best."""
        study_id = self.storage.get_study_id_from_name("tune")
        for stopped in self.trials(TrialState.RUNNING):
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, stopped.number)
            self.begin(Trial(self.study, trial_id))
        count = len(self.trials())
        print(f"{count - len(self.active)} of {self.args.trials} trials have ended, in {self.folder}", flush=True)
        while self.active or count < self.args.trials:
            while count < self.args.trials and len(self.active) < len(self.pool.slots):
                self.begin(self.study.ask())
                count += 1
            # Each trial goes a run at a time, so that pruning wastes nothing. Slots to spare take later runs.
            unfinished = [[run for run in runs if not run.is_over] for runs in self.active.values()]
            self.pool.fill(run for turn in itertools.zip_longest(*unfinished) for run in turn if run)
            self.pool.wait()
            for trial in list(self.active):
                self.judge(trial)
        if not self.trials(TrialState.COMPLETE):
            raise self.abandon("every trial failed: see their logs, and correct the script, its flags or --space")
        self.save_best()
        return self.study.best_trial

    def begin(self, trial: Trial) -> None:
        """Choose its values, or recall them. Seeding by its number keeps a continued search from repeating itself."""
        self.study.sampler = optuna.samplers.TPESampler(seed=trial.number, multivariate=True, constant_liar=True)
        for name, axis in self.args.space:
            if isinstance(axis, list):
                trial.suggest_categorical(name, axis)
            else:
                suggest: Any = trial.suggest_int if isinstance(axis.low, int) else trial.suggest_float
                suggest(name, axis.low, axis.high, log=axis.log)
        params = trial.params
        # The sampler may well propose a setting twice, and the same seeds would only give the same runs again.
        twin = next((other for other in self.trials(TrialState.COMPLETE) if other.params == params), trial)
        folder, flags = self.folder / f"trial-{twin.number}", self.flags(trial)
        pairs = itertools.product(self.args.seeds, self.args.envs)
        self.active[trial] = [Run(self.args, folder, flags, task, seed) for seed, task in pairs]
        self.reported[trial] = self.trials()[trial.number].last_step or 0

    def flags(self, trial: Trial | FrozenTrial) -> dict[str, Any]:
        """Optuna holds each choice as JSON text, as it cannot hold lists and objects."""
        return {name: json.loads(x) if isinstance(x, str) else x for name, x in sorted(trial.params.items())}

    def judge(self, trial: Trial) -> None:
        runs = self.active[trial]
        if failed := next((run for run in runs if run.failure), None):
            trial.set_user_attr("failure", failed.failure)
            self.end(trial, None, "failed", f"  ({failed.failure}; see {failed.log})")
            self.check_for_hope(failed)
            return
        scores = [run.score for run in runs if run.score is not None]
        while (step := self.reported[trial] + 1) <= len(runs) * QUARTERS:
            # A step stands for the same tasks, seeds and share of the budget in every trial.
            index, quarter = divmod(step - 1, QUARTERS)
            if (latest := runs[index].score_after(quarter + 1)) is None:
                return
            trial.report(value := fmean([*scores[:index], latest]), step)
            self.reported[trial] = step
            if self.args.prune and len(scores) < len(runs) and self.is_hopeless(value, step):
                self.end(trial, None, f"pruned at {step / len(runs) / QUARTERS:.0%}")
                return
        if not self.trials(TrialState.COMPLETE):
            self.warn_of_lag(runs)
        self.end(trial, fmean(scores), f"score {fmean(scores):.5g}")

    def warn_of_lag(self, runs: list[Run]) -> None:
        window = self.args.window
        if self.args.score == "train" and not window.share and (widest := max(map(Run.coverage, runs))) > WIDEST:
            problem = f"the last {window.size} episodes cover up to {widest:.0%} of a run"
            print(f"Note: {problem}, which favours settings that learn early: {SHORTER_WINDOW}", flush=True)

    def is_hopeless(self, value: float, step: int) -> bool:
        """The pruner sees this step alone, or it would hold a trial's best step against the others' latest."""
        latest = optuna.create_trial(state=TrialState.RUNNING, intermediate_values={step: value})
        return not math.isnan(value) and self.pruner.prune(self.study, latest)

    def end(self, trial: Trial, score: float | None, outcome: str, note: str = "") -> None:
        # A failure is stored as pruned too: the sampler steers away from those, but ignores Optuna's FAIL.
        self.study.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
        best = "none"
        if self.trials(TrialState.COMPLETE):
            self.save_best()
            best = f"{self.study.best_value:.5g}"
        shown = {name: f"{x:.4g}" if isinstance(x, float) else json.dumps(x) for name, x in self.flags(trial).items()}
        values = " ".join(f"{name}={text}" for name, text in shown.items())
        print(f"Trial {trial.number:<3} {outcome:<15} best {best:<9} {values}{note}", flush=True)
        self.pool.stop(self.active.pop(trial))

    def save_best(self) -> None:
        partial = self.args.out / "best.json.partial"
        partial.write_text(json.dumps(self.flags(self.study.best_trial), indent=2) + "\n")
        partial.replace(self.args.out / "best.json")

    def check_for_hope(self, failed: Run) -> None:
        if self.trials(TrialState.COMPLETE):
            return
        first, output = self.trials()[: min(PATIENCE, self.args.trials)], last_lines(failed.log)
        if any(map(MISSPELT.search, output)):
            cause = "the script refuses a flag or a task: correct its name"
        elif sum("failure" in trial.user_attrs for trial in first) == min(PATIENCE, self.args.trials):
            cause = f"the first {len(first)} trial(s) all failed: correct the script or its flags, or narrow --space"
        else:
            return
        raise self.abandon("\n    ".join([f"{cause}\n{failed.log} ({failed.failure}):", *output]))

    def abandon(self, message: str) -> UsageError:
        (self.folder / "abandoned").touch()
        return UsageError(message)
