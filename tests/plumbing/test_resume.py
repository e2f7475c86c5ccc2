"""Stopping, killing and continuing real processes."""

import os
import pickle
import pty
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import make_dataclass, replace

import numpy as np
import pytest
import torch
from copies import plant
from harness import (
    ROOT,
    Folder,
    Script,
    every_script,
    has_clean_logs,
    no_process_is_left,
    plumbing,
    same_weights,
    wait_until,
    words,
)
from stored import stored

pytestmark = plumbing
COUNTER = "--env-id probes:Counter-v0 --num-envs 8 --total-timesteps 1e9 --run-dir run"


def has_rows(count):
    return lambda: os.path.exists("run/episodes.csv") and len(open("run/episodes.csv").readlines()) > count  # noqa: SIM115


@pytest.mark.parametrize(
    ("number", "vectorization"),
    [
        (signal.SIGINT, "async"),
        (signal.SIGTERM, "async"),
        (signal.SIGUSR1, "async"),
        (signal.SIGTERM, "sync"),
        (signal.SIGHUP, "async"),
    ],
)
def test_a_signal_to_the_group_saves(script, number, vectorization):
    job = script.start(script.small(), COUNTER, "--vectorization", vectorization)
    wait_until(has_rows(100))
    job.signal(number)
    assert job.wait(20) == 128 + number, job.output
    assert "--run-dir run" in job.output and "Traceback" not in job.output
    assert Folder("run").step() >= 100, "not saved"
    assert has_clean_logs(Folder("run")) and no_process_is_left(job)


@every_script
def test_a_signal_during_an_update_is_answered(script):
    epochs = script.optional(update_epochs=10**6, e_policy=10**6, e_value=10**6)
    job = script.start(script.small(), COUNTER, epochs)
    wait_until(lambda: "folder" in job.output)
    time.sleep(1)
    job.signal(signal.SIGTERM)
    assert job.wait(10) == 143 and Folder("run").checkpoint()["optimizer"]["state"]


@every_script
def test_only_free_flags_may_change(script):
    free = """total_timesteps run_dir checkpoint_interval log_interval eval_episodes eval_greedy eval_max_steps track
        capture_video wandb_project_name wandb_entity cuda torch_deterministic num_threads compile num_workers tf32
        backend dist_timeout n_aux_grad_accum log_info eval_interval eval_env_kwargs eval_seed""".split()
    args = script.module.Args()
    for name in vars(args).keys() - {"_given", "_is_parsed", "eval_only"}:
        stored = {"args": {name: "another"}, "progress": {"script": "none.py"}}
        with nullcontext() if name in free else pytest.raises(script.module.UsageError, match="another experiment"):
            script.module.check_same_experiment(args, stored)


def test_the_flags_of_a_subclass_are_checked_too(script):
    Mine = make_dataclass("Mine", [("bonus", float, 0.1)], bases=(script.module.Args,))
    args = Mine(**vars(script.args("--run-dir run")))
    script.module.train(args)
    for bonus, message in (5.0, "--bonus is 0.1"), (np.inf, "--bonus must be"):
        with pytest.raises(script.module.UsageError, match=message):
            script.module.train(replace(args, bonus=bonus))


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_a_hangup_under_nohup_is_ignored(script):
    job = script.start(script.small(), COUNTER, prepare=ignore_hangups)
    wait_until(has_rows(100))
    job.signal(signal.SIGHUP)
    wait_until(has_rows(len(Folder("run").episodes()) + 1000))
    assert job.process.is_alive()


@pytest.mark.slow
def test_a_closed_terminal_saves(script):
    ours, theirs = pty.openpty()
    command = [sys.executable, script.path, *words([script.small(), COUNTER])]
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs)) as process:
        os.close(theirs)
        wait_until(has_rows(100))
        os.close(ours)
        assert process.wait(20) != 0
    assert Folder("run").step() >= 100 and has_clean_logs(Folder("run"))


@every_script
@pytest.mark.parametrize("anneal", [True, False])
def test_a_new_budget_for_an_annealed_run_is_noted(script, anneal):
    run = script.train(
        script.small(), "--env-id probes:Constant-v0 --learning-rate 3e-3", "--no-anneal-lr" * (not anneal)
    )
    output = script.train("--total-timesteps 960", folder=run.path).output
    assert ("Note" in output and "10%" in output) == anneal and "Note" not in script.train(folder=run.path).output
    assert run.json("config")["earlier_budgets"] == [96] * anneal
    assert run.chart("charts/learning_rate")[2:4, 1] == pytest.approx([1e-3, 2.7e-3] if anneal else 3e-3)


def test_missing_episodes_are_noted_on_continuing(script):
    run = script.train(script.small(), "--env-id probes:Counter-v0")
    path = run.path / "episodes.csv"
    path.write_text("".join(path.read_text().splitlines(True)[:-6]))
    assert "episodes.csv has 90 of the run's 96" in script.train("--total-timesteps 97", folder=run.path).output


def test_a_second_interrupt_stops_at_once(script):
    job = script.start(script.small(), "--env-id probes:Faulty-v0 --run-dir run", {"fault": "hang", "at": 10})
    wait_until(lambda: "hanging" in job.output)
    job.signal(signal.SIGINT)
    time.sleep(0.5)
    job.signal(signal.SIGINT)
    assert job.wait(10) == -signal.SIGINT and Folder("run").step() == 0


def test_a_repeated_signal_to_stop_is_taken_quietly(script):
    def twice(global_step, metrics):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        script.module.train(script.args("--run-dir run"), twice)
    assert Folder("run").step() > 0


def test_continuing_within_a_second_keeps_the_charts(script, monkeypatch):
    def train(budget, folder="run"):
        flags = f"--env-id probes:Counter-v0 --total-timesteps {budget} --run-dir {folder}"
        script.module.train(script.args(flags))

    train(64, "warm-up")
    # TensorBoard numbers a process's files without padding, so the 10th sorts before the 9th.
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer._global_uid._value", 9)
    time.sleep(1 - time.time() % 1)
    train(64)
    train(128)
    assert has_clean_logs(Folder("run"))


@every_script
def test_everything_continues(script):
    flags = "--env-id probes:Sign-v0 --num-envs 16 --learning-rate 3e-3 --total-timesteps 20000 --run-dir run"
    job, run = script.start(script.small(), flags), Folder("run")
    wait_until(has_rows(10_000))
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    before = run.checkpoint()
    step = before["global_step"]
    script.run(script.small(), flags)
    after, rates = run.checkpoint(), run.chart("charts/learning_rate")

    assert run.episodes()[step : step + 64, 1].mean() > 0.9, "weights"
    assert len(run.episodes()) == after["global_step"] == 20_032 and after["progress"]["iteration"] == 313, "step"
    assert rates[rates[:, 0] > step][0, 1] == pytest.approx(3e-3 * (1 - step / 20_000)), "rate"
    assert (
        after["agent"]["encoder.parts.obs.moments"][0]
        >= 20_032
        <= after["agent"]["reward_scaler.statistics.moments"][0]
    ), "statistics"
    assert after["optimizer"]["state"][0]["step"] >= 313, "Adam"


@every_script
def test_a_finished_run_trains_only_if_its_budget_is_raised(script):
    run = script.train(script.small(), "--env-id probes:Counter-v0")
    before, summary = run.checkpoint(), run.json("summary")
    script.train(folder=run.path)
    for part in "agent", "optimizer":
        key = (lambda x: x["state"]) if part == "optimizer" else dict
        torch.testing.assert_close(key(run.checkpoint()[part]), key(before[part]), rtol=0, atol=0)
    assert torch.equal(run.checkpoint()["generators"]["torch"], before["generators"]["torch"])
    assert run.json("summary") == summary
    script.train("--total-timesteps 192 --num-threads 1 --eval-episodes 1", folder=run.path)
    assert run.step() == 192 == run.json("config")["args"]["total_timesteps"] and has_clean_logs(run)
    script.train("--total-timesteps 96", folder=run.path)
    assert run.step() == 192 == run.json("config")["args"]["total_timesteps"]


def test_a_run_that_skipped_its_evaluation_can_be_evaluated(script):
    run = script.train(script.small(), "--env-id probes:Counter-v0 --eval-episodes 0")
    script.train("--eval-only", folder=run.path)
    assert len(run.json("eval")["returns"]) == 10


def test_logs_are_cut_back_after_kills(script):
    run = script.train(script.small(), COUNTER, "--total-timesteps 320", folder="run")
    for _ in range(2):
        events = set(run.path.glob("events*"))
        job = script.start("--run-dir run --total-timesteps 1e9")
        wait_until(lambda: sum(path.stat().st_size for path in set(run.path.glob("events*")) - events) > 20_000)  # noqa: B023
        job.signal(signal.SIGKILL)
        job.wait()
        assert run.step() == 320 < run.chart("charts/learning_rate")[-1, 0] and has_rows(400)()
        assert not (run.path / "summary.json").exists()
    script.run("--run-dir run --total-timesteps 480")
    assert run.step() == 480 and has_clean_logs(run)


def die_while_saving():
    def fsync(descriptor):
        if "checkpoint" in os.readlink(f"/proc/self/fd/{descriptor}"):
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize(("accident", "code"), [(die_while_saving, -9), (fill_the_disk, 2)])
def test_a_failed_save_keeps_the_previous_checkpoint(script, accident, code):
    run = script.train(script.small(), "--env-id probes:Counter-v0")
    before = (run.path / "checkpoint.pt").read_bytes()
    script.run("--total-timesteps 192 --run-dir", run.path, prepare=accident, code=code)
    assert (run.path / "checkpoint.pt").read_bytes() == before
    assert has_clean_logs(script.train("--total-timesteps 192", folder=run.path))


@pytest.mark.parametrize("fault", ["exception", "death"])
def test_a_broken_worker_leaves_a_checkpoint_and_no_process(script, fault):
    flags = "--env-id probes:Faulty-v0 --vectorization async --checkpoint-interval 0 --run-dir run"
    job = script.run(script.small(), flags, {"fault": fault, "at": 20}, code=1)
    assert fault == "death" or job.output.strip().endswith("ZeroDivisionError: a bug in the environment")
    assert fault == "exception" or "Error: an environment's worker process has ended" in job.output
    assert Folder("run").step() == 64 and no_process_is_left(job)


def test_the_stored_copy_continues_and_an_edit_is_noted(script, tmp_path):
    run = script.train(script.small())
    assert "differs" not in Script(run.path / script.path.name).train("--total-timesteps 200", folder=run.path).output
    (tmp_path / "edited.py").write_text(script.path.read_text() + "# edited\n")
    assert "differs" in Script("edited.py").train("--total-timesteps 300", folder=run.path).output
    assert run.step() >= 300 and (run.path / script.path.name).read_bytes() == script.path.read_bytes()


@pytest.mark.parametrize("source", ["ppo", "ppg"])
@every_script
def test_init_from_starts_a_new_run_with_old_weights(script, source):
    source = Script(ROOT / f"{source}.py")
    flags = "--env-id probes:Sign-v0 --num-envs 16 --learning-rate 3e-3"
    old = source.train(source.small(), flags, "--total-timesteps 3000")
    new = script.train(script.small(), flags, "--total-timesteps 1 --init-from", old.path)
    assert new.step() == 64 and new.episodes()[:, 1].mean() > 0.9 and not same_weights(old, new)


@pytest.mark.parametrize("expected", ["tanh", "relu"])
def test_init_from_keeps_the_activation_of_the_weights(script, expected):
    released = stored(1) / "ppo-box"
    folder = released if expected == "tanh" else script.train(script.small(), "--activation relu").path
    flags = f"--env-id Pendulum-v1 --preset robot --init-from {folder}".split()
    assert script.module.parse_args(flags).activation == expected
    assert script.module.parse_args([*flags, "--activation", "elu"]).activation == "elu"


def test_init_from_keeps_the_flags_that_the_weights_depend_on(script):
    def shape(args):
        return args.mlp_layers, args.layer_norm, args.action_momentum

    run = script.train(script.small(), "--mlp-layers 5 --layer-norm --action-momentum 0.5")
    assert shape(script.module.parse_args(["--init-from", str(run.path)])) == ((5,), True, 0.5)
    flags = f"--env-id Pendulum-v1 --init-from {stored(1) / 'ppo-box'}".split()
    assert shape(script.module.parse_args(flags)) == ((), False, 0)


@pytest.mark.exhaustive
def test_fifty_kills_at_random_moments(script):
    rng, run, steps = random.Random(0), Folder("run"), []
    flags = script.small(), COUNTER, "--checkpoint-interval 0.05"
    for after in ["launch", "save", "save", "banner", "save"] * 10:
        before, job = run.step(), script.start(*flags)
        if after == "banner":
            wait_until(lambda: "folder" in job.output)  # noqa: B023
        elif after == "save":
            wait_until(lambda: run.step() > max(before, 0))  # noqa: B023
        time.sleep(rng.uniform(0, 0.6))
        job.process.kill()
        assert job.wait() == -9, job.output
        steps.append(run.step())
    script.run(*flags, f"--total-timesteps {run.step() + 1000}")
    assert steps == sorted(steps) and len(set(steps)) > 25 and has_clean_logs(run)
    assert run.episodes()[3200:, 1].reshape(-1, 32).mean(1).min() > 0.8, "it forgot what it had learned"
    print(f"{len(set(steps))} checkpoints, {run.step()} steps")


def test_a_run_that_saved_while_we_were_starting_is_not_overwritten(script):
    run, args = script.train(script.small(), folder="run"), script.args("--run-dir run")
    late = script.module.Checkpoint(args, script.module.make_agent(args))
    script.train("--total-timesteps 200", folder="run")
    with pytest.raises(script.module.UsageError, match="start it again"), script.module.start_run(late):
        pass
    assert run.step() >= 200


def test_the_stored_copy_continues_after_a_script_with_more_flags(script):
    script.train(script.small(), folder="run")
    Script(ROOT / "ppo_multigpu.py").train("--total-timesteps 200", folder="run")
    assert Script("run/ppo.py").train("--total-timesteps 300", folder="run").step() >= 300


def test_a_value_that_would_not_load_never_replaces_the_checkpoint(script):
    run, args = script.train(script.small(), folder="run"), script.args("--run-dir run")
    edited = script.module.Checkpoint(args, script.module.make_agent(args))
    edited.progress["best"] = np.float64(1)
    with pytest.raises(pickle.UnpicklingError):
        script.module.write_checkpoint(run.path, edited.contents())
    assert "best" not in run.checkpoint()["progress"]


RESUME_BUGS = {
    "weights not loaded": (
        "load_weights(self.agent, stored, self.folder)",
        "pass",
        "everything_continues",
        "weights",
    ),
    "step restarts": ('= stored["global_step"]', "= 0", "everything_continues", "step"),
    "rows not cut back": ("self.csv.truncate(sum(line_sizes))", "pass", "logs_are_cut_back_after_kills", "repeated"),
    "charts not cut back": (
        "purge_step=step + 1 if step else 0",
        "purge_step=None",
        "logs_are_cut_back_after_kills",
        "TensorBoard",
    ),
    "a signal saves nothing": (
        "except SystemExit:\n            run.save()",
        "except SystemExit:",
        "a_signal_to_the_group_saves",
        "not saved",
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("bug", RESUME_BUGS)
def test_the_resume_tests_catch(bug, tmp_path):
    old, new, name, message = RESUME_BUGS[bug]
    extra = (15, "sync") if "signal" in name else ()
    with pytest.raises(AssertionError, match=f"^[^\n]*{message}"):
        globals()[f"test_{name}"](Script(plant(old, new, tmp_path / "planted.py")), *extra)
