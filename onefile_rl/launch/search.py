"""The tuner's search. Optuna stores, samples and prunes the trials, and this keeps their runs going."""

import hashlib
import itertools
import json
import math
import shlex
import sqlite3
import sys
import tempfile
import warnings
from argparse import Namespace
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from onefile_rl.errors import UsageError
from onefile_rl.launch.jobs import shell_line
from onefile_rl.launch.pool import Pool
from onefile_rl.launch.scores import ScoredJob, print_scores
from onefile_rl.run_folder import read_config
from onefile_rl.system import write_atomically
from onefile_rl.window import Window

DEFAULT_WINDOW = Window(share=0.05)
QUARTERS = 4  # a trial is compared with the others after each quarter of a run
PATIENCE = 8  # if so many trials fail from the start, the fault is not in their values
STORAGE_ERRORS = SQLAlchemyError, optuna.exceptions.StorageInternalError

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def setting_of(trial: Trial | FrozenTrial) -> dict[str, Any]:
    return {name: json.loads(x) if isinstance(x, str) else x for name, x in sorted(trial.params.items())}


class Search:
    def __init__(self, args: Namespace, pool: Pool) -> None:
        self.args = args
        self.pool = pool
        self.folder = args.out / "search"
        self.script_bytes = args.script.read_bytes()
        self.active: dict[Trial, list[ScoredJob]] = {}
        self.reported: dict[Trial, int] = {}  # the last step, counted in quarters of a run
        if (self.folder / "abandoned").exists():  # it has no score to keep, and the corrected command needs the room
            self.folder.rename(tempfile.mkdtemp(prefix="abandoned-", dir=args.out))
        self.folder.mkdir(exist_ok=True)
        connect = {"creator": lambda: sqlite3.connect(self.folder / "study.db")}  # a URL would end at a question mark
        self.storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
        self.study = optuna.create_study(
            storage=self.storage, study_name="tune", direction="maximize", load_if_exists=True
        )
        self.check_same_search()
        # Keep the best three quarters, and prune none before half of a run and a quarter of the trial is done.
        warmup = max(QUARTERS // 2, len(args.seeds) * len(args.envs))
        self.pruner = optuna.pruners.PercentilePruner(75, n_startup_trials=5, n_warmup_steps=warmup, n_min_trials=5)

    def check_same_search(self) -> None:
        """Also settles `args.window`: if none is given, a stored search keeps its own."""
        args = self.args
        stored = self.study.user_attrs.get("request")
        if stored:
            stored["parts"].setdefault("--window", [100, 0.0])  # the first searches had no choice
        args.window = args.window or (Window(*stored["parts"]["--window"]) if stored else DEFAULT_WINDOW)
        parts = {
            "--space": args.space,
            "--seeds": args.seeds,
            "--envs": args.envs,
            "--score": args.score,
            "--window": args.window,
            "the script's flags": args.flags,
            "the script": hashlib.sha256(self.script_bytes).hexdigest(),
        }
        if not stored:
            self.study.set_user_attr("request", {"parts": parts, "words": shlex.join(sys.argv[1:])})
            return
        for name, value in json.loads(json.dumps(parts)).items():
            if value != stored["parts"][name]:
                raise UsageError(
                    f"{args.out} holds a search that differs in {name}: use a new --out. To continue that one, use "
                    f"the script that is stored with each of its runs, and:\n    {stored['words']}"
                )

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def run(self) -> FrozenTrial:
        """Goes on until --trials trials have ended, and returns the best."""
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
            # Each trial goes a run at a time, so that pruning wastes nothing. Spare slots take later runs.
            unfinished = [[job for job in jobs if not job.is_over] for jobs in self.active.values()]
            self.advance([job for turn in itertools.zip_longest(*unfinished) for job in turn if job])
            for trial in list(self.active):
                self.update(trial)
        if not self.trials(TrialState.COMPLETE):
            raise self.abandon("every trial failed: see their logs, and correct the script, its flags or --space")
        self.save_best()
        return self.study.best_trial

    def advance(self, jobs: list[ScoredJob]) -> None:
        """Starts the first of these unfinished jobs, and scores those that end in the next moment."""
        if not all(self.pool.slots) and self.args.script.read_bytes() != self.script_bytes:
            raise UsageError(f"{self.args.script} changed during the search: restore it from a run's folder to go on")
        self.pool.fill(jobs)
        ended = self.pool.poll()
        for job in jobs:
            if job in ended:
                job.finish()
                if job.score is not None:
                    self.check_same_environment(job)

    def check_same_environment(self, job: ScoredJob) -> None:
        config = read_config(job.folder)
        key = f"environment {config.args['env_id']} {config.args.get('env_kwargs')}"
        first = self.study.user_attrs.get(key, config.env_hashes)
        self.study.set_user_attr(key, first)
        if config.env_hashes != first:
            job.folder.rename(tempfile.mkdtemp(prefix="other-environment-", dir=self.args.out))  # so it is not scored
            remedy = "restore it from environment/ in an earlier run's folder, or use a new --out"
            raise UsageError(f"{config.args['env_id']} changed during the search: {remedy}")

    def begin(self, trial: Trial) -> None:
        """Samples its values, or recalls them. Seeding by its number keeps a continued search from repeating itself."""
        self.study.sampler = optuna.samplers.TPESampler(seed=trial.number, multivariate=True, constant_liar=True)
        for name, axis in self.args.space.items():
            if isinstance(axis, list):
                trial.suggest_categorical(name, axis)
            elif isinstance(axis.low, int):
                trial.suggest_int(name, axis.low, axis.high, log=axis.log)
            else:
                trial.suggest_float(name, axis.low, axis.high, log=axis.log)
        # A setting that comes twice uses the first one's runs, which the same seeds would only repeat.
        first = next((other for other in self.trials(TrialState.COMPLETE) if other.params == trial.params), trial)
        folder = self.folder / f"trial-{first.number}"
        pairs = itertools.product(self.args.seeds, self.args.envs)
        self.active[trial] = [ScoredJob(self.args, folder, setting_of(trial), task, seed) for seed, task in pairs]
        self.reported[trial] = self.trials()[trial.number].last_step or 0

    def update(self, trial: Trial) -> None:
        """Reports its new scores, and ends it if it has failed, is pruned or is complete."""
        jobs = self.active[trial]
        if failed := next((job for job in jobs if job.failure), None):
            trial.set_user_attr("failure", failed.failure)
            self.end(trial, None, "failed", f"  ({failed.failure}; see {failed.log})")
            self.stop_if_all_fail(failed)
            return
        scores = [job.score for job in jobs if job.score is not None]
        last_step = len(jobs) * QUARTERS
        for step in range(self.reported[trial] + 1, last_step + 1):
            # A step stands for the same tasks, seeds and share of the budget in every trial.
            index, quarter = divmod(step - 1, QUARTERS)
            latest = jobs[index].score_at((quarter + 1) / QUARTERS)
            if latest is None:
                return
            value = fmean([*scores[:index], latest])
            trial.report(value, step)
            self.reported[trial] = step
            if self.args.prune and len(scores) < len(jobs) and self.should_prune(value, step):
                self.end(trial, None, f"pruned at {step / last_step:.0%}")
                return
        self.end(trial, fmean(scores), f"score {fmean(scores):.5g}")

    def should_prune(self, value: float, step: int) -> bool:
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
        shown = {name: f"{x:.4g}" if isinstance(x, float) else json.dumps(x) for name, x in setting_of(trial).items()}
        values = " ".join(f"{name}={text}" for name, text in shown.items())
        print(f"Trial {trial.number:<3} {outcome:<15} best {best:<9} {values}{note}", flush=True)
        self.pool.stop(self.active.pop(trial))

    def save_best(self) -> None:
        text = json.dumps(setting_of(self.study.best_trial), indent=2) + "\n"
        write_atomically(self.args.out / "best.json", text.encode())

    def stop_if_all_fail(self, failed: ScoredJob) -> None:
        count = min(PATIENCE, self.args.trials)
        failures = sum("failure" in trial.user_attrs for trial in self.trials()[:count])
        if failures == count and not self.trials(TrialState.COMPLETE):
            problem = f"the first {count} trial(s) all failed: correct the script or its flags, or narrow --space"
            raise self.abandon(f"{problem}\n{failed.log} ({failed.failure}):\n{failed.last_lines()}")

    def abandon(self, message: str) -> UsageError:
        (self.folder / "abandoned").touch()
        return UsageError(message)

    def rerun(self, best: FrozenTrial) -> int:
        """The best of many noisy scores is too high, so the honest one comes from seeds that the search never saw."""
        args = self.args
        folder = args.out / f"rerun-{best.number}"
        first = max(args.seeds) + 1
        seeds = range(first, first + args.reruns)
        jobs = [ScoredJob(args, folder, setting_of(best), task, seed) for seed in seeds for task in args.envs]
        if jobs:
            print(f"Running them on fresh seeds, {' '.join(map(str, seeds))}, in {folder}", flush=True)
            while unfinished := [job for job in jobs if not job.is_over]:
                self.advance(unfinished)
            print_scores(jobs)
        print("To train with them:")
        for task in args.envs:
            command = ScoredJob(args, folder, setting_of(best), task, first).command[:-2]  # without --run-dir
            print(f"    {shell_line(command)}")
        return 1 if any(job.failure for job in jobs) else 0
