"""--eval-interval: evaluates during training, and keeps evals.csv and the best agent."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from onefile_rl.feature import Feature
from onefile_rl.script import Agent, Run, Script
from onefile_rl.training.trials import SECOND_ENV, try_playing

TEST_FLAGS = "eval_episodes", "eval_greedy", "eval_max_steps", "eval_env_kwargs", "eval_seed"


class EvaluationCurve(Feature):
    def check(self, agent: Agent) -> None:
        script = self.script
        if not self.args.eval_episodes:
            remedy = "raise --eval-episodes, or use --eval-interval 0"
            raise script.UsageError(f"--eval-interval needs episodes to play: {remedy}")
        with script.refusing(Exception, f"--eval-interval needs a second {self.args.env_id}", SECOND_ENV):
            try_playing(script, agent, self.args, script.open_vector)

    @contextmanager
    def attach(self, run: Run) -> Iterator[None]:
        ranks = self.script.ranks
        interval = self.args.eval_interval
        # Counted from the last one, so that one which a signal cut short is made up for.
        evaluated_at = max((step for step, *_ in run.progress.get("evaluations", [])), default=0)
        records = Records(self.script, run) if run.logs else None

        def after_iteration() -> dict[str, float]:
            nonlocal evaluated_at
            if run.global_step // interval == evaluated_at // interval:
                return {}
            evaluated_at = run.global_step
            with ranks.together():
                metrics = records.add() if records else {}
            return ranks.broadcast(metrics)

        run.extra_callbacks.append(after_iteration)
        yield
        if records:  # the final evaluation
            records.add()
            run.save()


class Records:
    """evals.csv and best/. The checkpoint's progress holds what they say, so after a kill they are written again."""

    def __init__(self, script: Script, run: Run) -> None:
        self.script = script
        self.run = run
        self.progress = run.progress
        self.best_folder = run.checkpoint.folder / "best"
        self.best_return = self.read_best_return()
        self.write()

    def read_best_return(self) -> float:
        script = self.script
        if not (best := script.read_checkpoint(self.best_folder)):
            return -math.inf
        flags = script.stored_flags(self.run.args)
        if all(best["args"][name] == flags[name] for name in TEST_FLAGS):
            return fmean(best["progress"]["evaluation"]["returns"])
        self.progress.pop("evaluation", None)  # the test has changed, so the best agent takes the new one
        agent = copy.deepcopy(self.run.checkpoint.agent)
        script.load_weights(agent, best, self.best_folder)
        return fmean(script.play(agent, self.run.args)["returns"])

    def add(self) -> dict[str, float]:
        """Record the agent's score as it is now. Returns that as metrics."""
        result = self.run.evaluate()
        rows = [row for row in self.progress.get("evaluations", []) if row[0] < result["global_step"]]
        rows.append((result["global_step"], fmean(result["returns"]), fmean(result["lengths"])))
        self.progress.update(evaluations=rows, evaluation=result)
        if self.is_best():
            self.run.save()  # first, so that best/ is never ahead of the run
        self.write()
        return self.script.evaluation_metrics(result)

    def is_best(self) -> bool:
        """Whether the agent, as it is now, has beaten the one in best/."""
        result = self.progress.get("evaluation", {})
        return result.get("global_step") == self.run.global_step and fmean(result["returns"]) > self.best_return

    def write(self) -> None:
        script = self.script
        checkpoint = self.run.checkpoint
        rows = [",".join(map(str, row)) for row in self.progress.get("evaluations", [])]
        text = "\n".join(["global_step,return,length", *rows, ""])
        script.write_atomically(checkpoint.folder / "evals.csv", text.encode())
        if self.is_best():
            self.best_folder.mkdir(exist_ok=True)
            script.write_atomically(self.best_folder / self.progress["script"], script.SCRIPT.read_bytes())
            script.write_atomically(self.best_folder / "eval.json", self.progress["evaluation"])
            contents = {name: x for name, x in checkpoint.contents().items() if name not in checkpoint.parts}
            script.write_checkpoint(self.best_folder, contents | {"is_best": True})
            self.best_return = fmean(self.progress["evaluation"]["returns"])
