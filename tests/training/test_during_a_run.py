"""--eval-interval, best/, evaluation on other settings, and the callback."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from curves import TRAP, evals, has_the_best
from harness import Folder, every_script, has_clean_logs, plumbing, refused, same_weights

pytestmark = plumbing
EVERY = "--eval-interval 60 --eval-episodes 4 --total-timesteps 300"
WORSE = """--eval-env-kwargs '{"pay": -1}'"""


@every_script
def test_a_row_for_each_interval_and_the_same_weights(script):
    flags = script.small(), "--env-id odd_envs:Global-v0 --lstm-size 4 --total-timesteps 300"
    plain, run = script.train(*flags), script.train(*flags, EVERY, "--eval-seed 5")
    assert same_weights(plain, run) and (plain.episodes()[:, :3] == run.episodes()[:, :3]).all()
    assert (evals(run)[:, 0] // 60).tolist() == [1, 2, 3, 4, 5] and has_the_best(run)
    assert (
        run.json("summary")["eval_return"] == evals(run)[-1, 1] == pytest.approx(np.mean(run.json("eval")["returns"]))
    )
    assert plain.json("summary")["eval_return"] is None and not {"best", "evals.csv"} & set(os.listdir(plain.path))


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "CartPole-v1 --vectorization async", "examples.point_mass:PointMass-v0 --preset continuous"]
)
def test_no_back_end_is_disturbed(script, env):
    flags = script.small(), "--total-timesteps 300 --eval-max-steps 30 --env-id", env
    run = script.train(*flags, EVERY)
    assert same_weights(script.train(*flags), run) and len(run.json("eval")["returns"]) == 4
    final = run.json("eval")
    assert script.train("--eval-only", folder=run.path).json("eval") == final


def test_best_is_the_best_and_not_the_last_and_can_be_used(script):
    run = script.train(script.small(), TRAP, WORSE, "--total-timesteps 400")
    best, before = Folder(run.path / "best"), run.contents()
    assert has_the_best(run) and best.step() < 100 and evals(run)[-1, 1] < -0.8 < evals(run)[:, 1].max()
    assert script.module.train(script.module.Args(run_dir=best.path, eval_only=True)) == best.json("eval")
    assert script.module.load_policy(best.path)([1.0]) in (0, 1)
    again = script.train(script.small(), TRAP, "--init-from", best.path)
    assert again.episodes()[:16, 1].mean() < 0.9 and run.contents() == before
    assert "best agent: continue the folder above it" in refused(script, "--run-dir", best.path)


def die_before(name, count):
    """SIGKILL just before the file of that name is replaced for the `count`th time."""
    replace, seen = Path.replace, []

    def replace_or_die(self, target):
        seen.extend([1] * str(target).endswith(name))
        if len(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(self, target)

    Path.replace = replace_or_die


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("run/checkpoint.pt", 2),
        ("run/checkpoint.pt", 3),
        ("evals.csv", 3),
        ("best/eval.json", 1),
        ("best/checkpoint.pt", 2),
    ],
)
def test_a_kill_at_each_write(script, name, count):
    flags = script.small(), TRAP, "--total-timesteps 200 --run-dir run"
    script.run(*flags, code=-signal.SIGKILL, prepare=partial(die_before, name, count))
    step = Folder("run").step()
    assert Folder("run/best").step() <= step
    if step:  # to open it and train no further shows what is mended
        assert has_the_best(
            script.train(f"--total-timesteps {step} --eval-episodes 100", folder=shutil.copytree("run", "copy"))
        )
    script.run(*flags)
    assert has_the_best(Folder("run")) and evals(Folder("run"))[:, 0].tolist() == list(range(16, 209, 16))


def test_rows_after_the_checkpoint_are_cut_and_the_bar_is_kept(script):
    flags = script.small(), TRAP, WORSE, "--total-timesteps 400 --run-dir run"
    script.run(*flags, code=-signal.SIGKILL, prepare=partial(die_before, "evals.csv", 20))
    run, kept = Folder("run"), Folder("run/best").contents()
    assert evals(run)[-1, 0] > run.step() == Folder("run/best").step()
    script.run(*flags, "--eval-interval 200")
    assert (
        evals(run)[-3:, 0].tolist() == [Folder("run/best").step(), 208, 400] and Folder("run/best").contents() == kept
    )


def test_with_new_settings_the_best_is_judged_again(script):
    run = script.train(script.small(), TRAP, """--eval-env-kwargs '{"pay": 100}' --total-timesteps 32""")
    script.train("--eval-env-kwargs {} --total-timesteps 400", folder=run.path)
    best = Folder(run.path / "best")
    assert evals(run)[0, 1] > 10 and best.step() > 32 and 0.8 < np.mean(best.json("eval")["returns"]) <= 1


def test_other_settings_are_laid_over_and_leave_the_runs_own_result(script):
    run = script.train(script.small(), "--env-id diaries:Levels-v0 --eval-episodes 20", {"long": 7})
    own, before, Args = run.json("eval"), run.contents(), script.module.Args
    paid = script.module.train(Args(run_dir=run.path, eval_only=True, eval_env_kwargs={"pay": 3}))
    assert paid["lengths"] == own["lengths"] and paid["returns"] == [3 * x for x in own["lengths"]]
    reseeded = script.module.train(Args(run_dir=run.path, eval_only=True, eval_seed=9))
    assert reseeded["lengths"] != own["lengths"] and set(reseeded["lengths"]) == {1, 7}
    assert "Evaluation: return" in script.run("--eval-only --eval-seed 9 --run-dir", run.path).output
    assert run.contents() == before
    other = script.train(
        script.small(), "--env-id diaries:Levels-v0 --eval-episodes 20 --seed 2 --eval-seed 9", {"long": 7}
    )
    assert other.json("eval")["lengths"] == reseeded["lengths"]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_short_episodes_are_not_favoured_and_success_is_counted(script, kind):
    flags = script.small(), "--env-id diaries:Levels-v0 --num-envs 7 --eval-episodes 200 --vectorization", kind
    run = script.train(*flags, {"long": 5}, "--eval-interval 1e6")
    result = run.json("eval")
    assert len(result["lengths"]) == 200 and set(result["lengths"]) == {1, 5} and result["returns"] == result["lengths"]
    assert 0.4 < result["success_rate"] == np.mean(np.array(result["lengths"]) == 5) < 0.6
    assert (
        run.chart("eval/success_rate")[0, 1] == pytest.approx(result["success_rate"]) and "success rate" in run.output
    )


def test_an_episode_at_the_cap_has_not_succeeded(script):
    run = script.train(script.small(), "--env-id diaries:Levels-v0 --eval-episodes 8 --eval-max-steps 3")
    assert run.json("eval")["success_rate"] == 0 and 0 < run.json("eval")["capped"] < 8
    assert "success_rate" not in script.train(script.small(), "--eval-episodes 2").json("eval")


def test_a_hundred_cartpoles_take_as_many_calls_as_the_longest(script):
    args, calls = script.args("--eval-episodes 100"), []
    agent = script.module.make_agent(args)
    agent.register_forward_hook(lambda *_: calls.append(1))
    result = script.module.play(agent, args)
    assert len(calls) == max(result["lengths"]) and len(result["lengths"]) == 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-interval 10", "raise --eval-episodes"),
        ("""--eval-env-kwargs '{"typo": 1}'""", "with --eval-env-kwargs"),
        ("""--eval-env-kwargs '{"size": 2}'""", "must keep the spaces"),
        ("--eval-env-kwargs [1]", "--eval-env-kwargs"),
        ("--eval-seed -1", "--eval-seed must be"),
        (f"{EVERY} --env-id odd_envs:Simulator-v0 --num-envs 1", "--eval-interval needs a second"),
        (f"""{EVERY} --env-id simulators:Scripted-v0 --preset discrete --env-kwargs '{{"once": 1}}'""", "--eval-only"),
    ],
)
def test_what_cannot_work_is_refused_before_training(script, flags, message):
    assert message in refused(script, script.small(), "--env-id diaries:Levels-v0", flags)


def test_a_simulator_that_starts_once_is_evaluated_on_other_settings_later(script):
    run = script.train(script.small(), "--env-id simulators:Scripted-v0 --preset discrete", {"once": 1})
    flags = """--eval-only --eval-episodes 3 --eval-greedy --eval-env-kwargs '{"limit": 9}' --run-dir"""
    script.run(flags, run.path)
    result = script.module.train(
        script.module.Args(run_dir=run.path, eval_only=True, eval_env_kwargs={"limit": 9, "once": 0}, eval_episodes=3)
    )
    assert result["lengths"] == [9, 9, 9]


@every_script
def test_the_callback_follows_each_iteration_and_can_end_the_run(script):
    def callback(global_step, metrics):
        seen[global_step] = metrics
        return torch.tensor(global_step >= 64)

    seen, run = {}, Folder("run")
    flags = "--env-id probes:Counter-v0 --eval-interval 48 --eval-episodes 2 --total-timesteps 128 --run-dir run"
    summary = script.module.train(script.args(flags), callback)
    assert (
        list(seen) == [16, 32, 48, 64] and summary == run.json("summary") and summary["global_step"] == run.step() == 64
    )
    assert summary["eval_return"] == np.mean(run.json("eval")["returns"]) and evals(run)[:, 0].tolist() == [48, 64]
    for tag in "losses/value_loss", "charts/episodic_return", "eval/episodic_return":
        called = [(step, metrics[tag]) for step, metrics in seen.items() if tag in metrics]
        assert called and np.array(called) == pytest.approx(run.chart(tag)[: len(called)])
    assert all(type(x) is float for metrics in seen.values() for x in metrics.values())
    assert script.module.train(script.args(flags))["global_step"] == 128 and has_clean_logs(run)


def test_a_callback_changes_nothing_and_its_errors_come_through(script):
    script.module.train(script.args("--run-dir plain"))
    script.module.train(script.args("--run-dir called"), callback=lambda step, metrics: metrics.clear())
    assert same_weights(Folder("plain"), Folder("called"))
    with pytest.raises(ZeroDivisionError):
        script.module.train(script.args("--run-dir failed"), lambda step, metrics: 1 / 0)
    with pytest.raises(script.module.UsageError, match="callback must be a function"):
        script.module.train(script.args(), True)
