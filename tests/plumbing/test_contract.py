"""Environments that break their contract get one message, and those that keep it in an unusual way train."""

import re
import signal
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path

import numpy as np
import probes
import pytest
from harness import Folder, no_process_is_left, plumbing, refused, same_weights, wait_until

from onefile_rl.envs import crew

pytestmark = plumbing
QUANTITIES = {
    "shape": "observation (obs)",
    "broadcastable": "observation (obs)",
    "below": "observation (obs)",
    "above": "observation (obs)",
    "fraction": "observation (obs)",
    "none": "observation (obs)",
    "multi-discrete": "observation (obs)",
    "multi-binary": "observation (obs)",
    "wraps round": "observation (obs)",
    "key": "observation (obs/b)",
    "nested": "observation (obs/1/x)",
    "reward": "reward",
    "no reward": "reward",
    "terminated": "terminated",
    "exit": "sys.exit(0)",
    "nan": "reward",
}


def back_end(name, env):
    return (
        f"--env-id odd_envs:Native{env}-v0"
        if name == "native"
        else f"--env-id odd_envs:{env}-v0 --vectorization {name}"
    )


@pytest.mark.parametrize("kind", ["sync", "native"])
@pytest.mark.parametrize("fault", QUANTITIES)
def test_a_misfit_is_named_and_the_checkpoint_stands(script, fault, kind):
    args = script.args(back_end(kind, "Misfit"), "--checkpoint-interval 0 --run-dir run", {"fault": fault})
    with pytest.raises((script.module.EnvError, FloatingPointError)) as caught:
        script.module.train(args)
    assert QUANTITIES[fault] in str(caught.value) and (fault == "exit" or "Misfit-v0" in str(caught.value))
    assert Folder("run").step() == 64 and not Folder("run").path.joinpath("summary.json").exists()


@pytest.mark.parametrize("kind", ["sync", "async", "native"])
@pytest.mark.parametrize("fault", ["shape", "below", "exit"])
def test_one_message_with_code_2_before_training_and_code_1_after(script, fault, kind):
    flags = script.small(), back_end(kind, "Misfit")
    assert refused(script, *flags, {"fault": fault, "at": 0}).count(QUANTITIES[fault]) == 1
    job = script.run(*flags, "--run-dir run", {"fault": fault}, code=1)
    assert job.output.count(QUANTITIES[fault]) == 1 and "Traceback" not in job.output and no_process_is_left(job)


@pytest.mark.parametrize("fault", ["shape", "below", "reward", "exit", "nan"])
def test_evaluation_is_checked_too(script, fault):
    args = script.args("--env-id odd_envs:Misfit-v0 --eval-episodes 1 --run-dir run", {"fault": fault, "at": 30})
    with pytest.raises((script.module.EnvError, FloatingPointError), match=re.escape(QUANTITIES[fault])):
        script.module.train(args)
    assert Folder("run").step() == 96 and not Folder("run").path.joinpath("eval.json").exists()


@pytest.mark.parametrize("kind", ["sync", "async", "native"])
def test_arrays_of_one_and_an_info_that_varies(script, kind):
    flags = "--episodic-life --total-timesteps 3000 --num-envs 8 --learning-rate 1e-2 --eval-episodes 5 --eval-greedy"
    run = script.train(script.small(), back_end(kind, "Arrays"), flags)
    assert run.json("summary")["train_return"] > 0.9 and set(run.chart("charts/success_rate")[:, 1]) == {0.5}
    assert run.json("eval")["returns"] == run.json("eval")["lengths"] == [1] * 5


@pytest.mark.parametrize("source", ["numpy", "python", "torch"])
def test_each_worker_has_its_own_global_generators(script, source):
    flags = script.small(), back_end("async", "Global"), {"source": source}
    first, again, other = (script.train(*flags, f"--seed {seed}") for seed in (1, 1, 2))
    assert (first.episodes()[:, 1] == again.episodes()[:, 1]).all()
    script.train("--total-timesteps 192", folder=first.path)
    assert len({*first.episodes()[:, 1], *other.episodes()[:, 1]}) == 192 + 96


def test_workers_that_call_torch_do_not_deadlock(script):
    job = script.start(
        script.small(), back_end("async", "Threaded"), "--num-threads 2 --eval-episodes 1 --hidden-size 512"
    )
    assert job.wait(60) == 0 and "return 160,000.00" in job.output


@pytest.mark.parametrize(
    ("rule", "flags"),
    [("one", "--num-envs 1"), ("one", "--vectorization async"), ("all", ""), ("raise", ""), ("exit", "")],
)
def test_a_delicate_simulator_trains_and_evaluates(script, rule, flags):
    run = script.train(script.small(), "--env-id odd_envs:Simulator-v0 --eval-episodes 2", flags, {"rule": rule})
    assert run.json("eval")["lengths"] == [3, 3] and "Traceback" not in run.output
    assert ("close() failed" in run.output) == (rule in ("raise", "exit"))


@pytest.mark.parametrize("rule", ["one", "all"])
def test_what_needs_a_second_simulator_is_refused_at_the_start(script, rule):
    flags = script.small(), "--env-id odd_envs:Simulator-v0", {"rule": rule}
    assert "--eval-only --capture-video" in refused(script, *flags, "--num-envs 1 --capture-video")
    assert rule == "all" or "--num-envs 1 or --vectorization async" in refused(script, *flags)
    later = script.train("--eval-only --capture-video", folder=script.train(*flags, "--num-envs 1").path)
    apart = script.train(*flags, "--vectorization async --capture-video")
    assert [len(list(run.path.glob("videos/*.mp4"))) for run in (later, apart)] == [1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "kind", "number"),
    [("python", "async", signal.SIGTERM), ("c", "sync", signal.SIGTERM), ("c", "sync", signal.SIGINT)],
)
def test_a_signal_ends_a_step_that_never_returns(script, where, kind, number):
    job = script.start(
        script.small(), back_end(kind, "Hang"), "--run-dir run --checkpoint-interval 0", {"where": where}
    )
    wait_until(lambda: "hanging" in job.output)
    job.signal(number)
    assert job.wait(10) == 128 + number
    assert Folder("run").step() == 64 == Folder("run").chart("charts/SPS")[-1, 0] and no_process_is_left(job)
    assert np.isfinite(Folder("run").chart("losses/value_loss")).all()


def test_a_refusal_leaves_no_simulator_open(script):
    with pytest.raises(script.module.UsageError, match="--num-envs 1"):
        script.module.train(script.args("--env-id odd_envs:Simulator-v0"))
    assert script.module.train(script.args("--env-id odd_envs:Simulator-v0 --num-envs 1"))["global_step"] >= 96


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.ones(1, np.float32), "reset .* 2 things"),
        ("step", (np.ones(1, np.float32), 0.0, False, {}), "step .* 5 things"),
        ("step", (np.ones(1, np.float32), [1.0, [2, 3]], False, False, {}), "as its reward"),
        ("step", (np.ones(1, np.float32), Fraction(3, 2), 1, None, {}), None),
    ],
)
def test_results_of_other_forms(script, monkeypatch, method, result, message):
    monkeypatch.setattr(probes.Bandit, method, lambda *arguments, **options: result)
    errors = script.module.EnvError, script.module.UsageError
    with pytest.raises(errors, match=message) if message else nullcontext():
        assert script.module.train(script.args("--env-id probes:Bandit-v0"))["train_return"] == 1.5


def spawn_workers():
    crew.START_METHOD = "spawn"


@pytest.mark.slow
def test_spawned_workers_give_the_run_of_forked_ones(script):
    flags = script.small(), back_end("async", "Global"), "--num-envs 2"
    assert same_weights(script.train(*flags), script.train(*flags, prepare=spawn_workers))


@pytest.mark.slow
def test_ctrl_c_saves_where_workers_are_spawned(script):
    flags = "--num-envs 2 --total-timesteps 1e9 --run-dir run"
    job = script.start(script.small(), back_end("async", "Global"), flags, prepare=spawn_workers)
    wait_until(lambda: Path("run/episodes.csv").exists() and Path("run/episodes.csv").stat().st_size > 1000)
    job.signal(signal.SIGINT)
    assert job.wait(20) == 130 and "Traceback" not in job.output and Folder("run").step() > 0
