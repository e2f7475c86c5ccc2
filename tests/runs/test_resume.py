"""Stopping, killing and continuing a run, and starting a new one from its weights."""

import ctypes
import errno
import fcntl
import importlib
import json
import os
import pickle
import random
import resource
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from copies import edited, train_with_a_stop
from gymnasium.wrappers import TransformReward
from harness import ROOT, Folder, Script, every_script, has_clean_logs, no_process_is_left, refused, wait_until
from in_process import again, refusal, run, train

from onefile_rl.check.runs import same_weights

pytestmark = pytest.mark.scripts("ppo")
COUNTER = "--env-id probes:Counter-v0"
ENDLESS = f"{COUNTER} --total-timesteps 1e9 --run-dir run"
KEYED = "--env-id glitches:Keyed-v0 --eval-episodes 2"
USES = (
    "--run-dir run --eval-only",
    f"{KEYED} --init-from run --total-timesteps 1",
    "--run-dir run --total-timesteps 200",
)
FREE = """total_timesteps run_dir checkpoint_interval log_interval eval_episodes eval_greedy eval_max_steps track
    capture_video wandb_project_name wandb_entity cuda torch_deterministic num_threads compile num_workers tf32
    bf16 device backend dist_timeout n_aux_grad_accum log_info eval_interval eval_env_kwargs eval_seed"""


def wait_for_rows(count):
    wait_until(lambda: Path("run/episodes.csv").exists() and Path("run/episodes.csv").read_text().count("\n") > count)


@every_script
def test_everything_continues(script):
    flags = "--env-id probes:Sign-v0 --num-envs 16 --learning-rate 3e-3"
    folder = train_with_a_stop(script, 12_800, script.small(), flags)
    before, after, rates = folder.stopped, folder.checkpoint(), folder.chart("charts/learning_rate")
    assert folder.episodes()[6400:6464, 1].mean() > 0.9 and before["global_step"] == 6400, "weights"
    assert len(folder.episodes()) == 12_800 and rates[:, 1] == pytest.approx(3e-3 * (1 - np.arange(200) / 200)), "step"
    for name in "encoder.parts.obs.normalizer.moments", "reward_scaler.statistics.moments":
        assert after["agent"][name][0] == 12_800, "statistics"
    assert after["optimizer"]["state"][0]["step"] > 1.9 * before["optimizer"]["state"][0]["step"], "Adam"


@every_script
def test_a_finished_run_trains_only_if_its_budget_is_raised(script):
    folder = train(script, COUNTER)
    before, summary, after = folder.checkpoint(), folder.json("summary"), again(script, folder).checkpoint()
    kept = [(each["agent"], each["optimizer"]["state"]) for each in (before, after)]
    torch.testing.assert_close(*kept, rtol=0, atol=0)
    assert folder.json("summary") == summary
    for budget in 192, 96:
        again(script, folder, f"--total-timesteps {budget} --num-threads 1")
        assert folder.step() == 192 == folder.json("config")["args"]["total_timesteps"] and has_clean_logs(folder)
    assert "num_threads" in folder.json("config")["given"]


@every_script
def test_only_free_flags_may_change_and_no_other_experiment_enters_the_folder(script):
    folder = train(script, folder="a folder, é")
    config, other = folder.json("config"), Script(ROOT / ("ppg.py" if script.name == "a2c_gae" else "a2c_gae.py"))
    assert set(config["free"]) == set(FREE.split()) & config["args"].keys()
    for flag in "--env-id Acrobot-v1", "--num-envs 16", "--gamma 0.5 --check-flags":  # the second is the default
        assert flag.split()[0] in refusal(script, flag, "--run-dir", folder.path)
    assert "network differs" in refusal(script, "--hidden-size 7 --init-from", folder.path)
    assert script.path.name in refusal(other, "--run-dir", folder.path)
    (folder.path / "checkpoint.pt").unlink()
    assert "in the way" in refusal(script, "--run-dir", folder.path)


def test_the_folder_keeps_each_script_that_trained_it_and_each_can_continue(script):
    folder, mine = train(script, folder="run"), edited(("    # -- Network\n", "    bonus: int = 1\n    # -- Network\n"))
    assert "differs" not in Script("run/ppo.py").train("--total-timesteps 200", folder="run").output
    assert "differs" in mine.train("--total-timesteps 300", folder="run").output
    config = folder.json("config")
    assert Path("run", config["script"]).read_text() == mine.path.read_text() and len(config["script_hashes"]) == 2
    assert Path("run/ppo.py").read_text() == script.path.read_text()
    assert Script("run/ppo.py").train("--total-timesteps 400", folder="run").step() >= 400


@every_script
def test_a_mended_start_is_the_run_that_never_failed(script, monkeypatch, capsys):
    source = "from odd_envs import Misfit\n\ndef make():\n    return Misfit(at={})\n"
    for name, at in ("run", 5), ("run", 1000), ("fresh", 1000):
        Path("mended.py").write_text(source.format(at))
        monkeypatch.delitem(sys.modules, "mended", raising=False)
        importlib.invalidate_caches()
        monkeypatch.syspath_prepend(Path.cwd())
        with pytest.raises(script.module.EnvError) if at == 5 else nullcontext():
            script.module.train(script.args("--env-id mended:make --run-dir", name))
    assert "Warning" not in capsys.readouterr().err
    assert Folder("run").json("config")["env_hashes"] == Folder("fresh").json("config")["env_hashes"]


def test_the_weights_of_a_failed_start_give_way_to_those_of_the_mended_script(script):
    broken = edited(("gain=0.01)", "gain=5.0)"), ("    ratio = log_ratio.exp()", "    ratio = 1 / 0"))
    broken.run(broken.small(), "--run-dir run", code=1)
    mended, fresh = train(script, folder="run"), train(script, folder="fresh")
    assert same_weights(mended, fresh)
    assert mended.json("config")["script_hashes"] == fresh.json("config")["script_hashes"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_a_signal_to_the_group_saves(script, name):
    job = script.start(script.small(), ENDLESS, "--vectorization async --num-envs 2" * (name != "SIGTERM"))
    wait_for_rows(100)
    job.signal(signal.Signals[name])
    assert (
        job.wait(20) == 128 + signal.Signals[name] and "--run-dir run" in job.output and "Traceback" not in job.output
    )
    assert Folder("run").step() >= 100 and has_clean_logs(Folder("run")) and no_process_is_left(job)


@pytest.mark.scripts("ppo", "ppo_multigpu", "ppg")
def test_repeated_signals_during_an_update_are_answered(script, monkeypatch):
    real, epochs = script.module.clip_gradients, script.optional(update_epochs=10**6, e_policy=10**6, e_value=10**6)
    monkeypatch.setattr(script.module, "clip_gradients", lambda *x: [*map(signal.raise_signal, [15, 15])] and real(*x))
    run(script, script.small(), ENDLESS, epochs, code=143)
    assert Folder("run").checkpoint()["optimizer"]["state"]


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_a_live_run_ignores_a_hangup_under_nohup_and_can_be_evaluated_but_not_trained(script):
    job = script.start(script.small(), ENDLESS, prepare=ignore_hangups)
    wait_for_rows(100)
    job.signal(signal.SIGHUP)
    assert len(again(script, Folder("run"), "--eval-only --eval-episodes 1").json("eval")["returns"]) == 1
    assert "live run" in run(script, "--run-dir run", code=2)
    wait_for_rows(Path("run/episodes.csv").read_text().count("\n") + 300)
    assert job.process.is_alive()


@pytest.mark.parametrize("numbers", [[signal.SIGINT] * 2, [signal.SIGTERM]])
@pytest.mark.sampled
def test_signals_end_a_step_that_never_returns(script, numbers):
    job = script.start(script.small(), "--env-id odd_envs:Hang-v0 --run-dir run --checkpoint-interval 0")
    wait_until(lambda: "hanging" in job.output)
    for number in numbers:
        time.sleep(0.5)
        job.signal(number)
    assert job.wait(5 if len(numbers) == 2 else 30) != 0 and Folder("run").step() == 64 and no_process_is_left(job)


def lose_flock(number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    fcntl.flock = flock


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_logs_are_cut_back_after_a_kill_even_where_there_is_no_flock(script, code):
    prepare = code and partial(lose_flock, code)
    folder = script.train(script.small(), COUNTER, folder="run", prepare=prepare)
    events, job = set(Path("run").glob("events*")), script.start(ENDLESS, prepare=prepare)
    wait_until(lambda: sum(x.stat().st_size for x in set(Path("run").glob("events*")) - events) > 20_000)
    script.run("--run-dir run", prepare=prepare, code=2)
    job.signal(signal.SIGKILL)
    assert job.wait() == -9 and folder.step() == 96 < folder.chart("charts/learning_rate")[-1, 0]
    assert folder.json("progress") == {"global_step": 96, "episodes": 96} and not Path("run/summary.json").exists()
    assert has_clean_logs(script.train("--total-timesteps 192", folder="run", prepare=prepare))


@pytest.mark.exhaustive
def test_fifty_kills_at_random_moments(script):
    rng, folder, steps = random.Random(0), Folder("run"), [-1]
    for waits_for_a_save in [False, True, True] * 17:
        job = script.start(script.small(), ENDLESS, "--checkpoint-interval 0.05")
        wait_until(lambda: not waits_for_a_save or folder.step() > max(steps[-1], 0))  # noqa: B023
        time.sleep(rng.uniform(0, 0.6))
        job.process.kill()
        assert job.wait() == -9, job.output
        steps.append(folder.step())
    assert steps == sorted(steps) and has_clean_logs(again(script, folder, f"--total-timesteps {steps[-1] + 1000}"))
    assert folder.episodes()[3200:, 1].reshape(-1, 16).mean(1).min() > 0.7, "it forgot what it had learned"


def test_continuing_within_a_second_keeps_the_charts(script, monkeypatch):
    train(script, COUNTER)  # so that the next is quick
    # TensorBoard numbers a process's files without padding, so the 10th sorts before the 9th.
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer._global_uid._value", 9)
    time.sleep(1 - time.time() % 1)
    assert has_clean_logs(again(script, train(script, COUNTER), "--total-timesteps 128"))


def fail_to_write(name):
    def fsync(descriptor):
        if name in os.readlink(f"/proc/self/fd/{descriptor}"):
            if name == "checkpoint":
                os.ftruncate(descriptor, 100)
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fsync
    if name == "large files":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("name", ["checkpoint", "large files", "episodes.csv", "summary.json", "eval.json"])
def test_a_kill_or_a_full_disk_while_saving_loses_nothing(script, name):
    folder, flags = train(script, COUNTER, folder="run"), "--total-timesteps 192 --eval-episodes 1 --run-dir run"
    job = script.run(flags, prepare=partial(fail_to_write, name), code=-9 if name == "checkpoint" else 1)
    assert "Traceback" not in job.output and folder.step() == (192 if "json" in name else 96)
    assert has_clean_logs(again(script, folder, flags)) and folder.json("eval")["global_step"] == 192


def test_no_checkpoint_is_replaced_by_an_older_one_or_by_one_that_would_not_load(script, monkeypatch):
    def restore_and(action):
        monkeypatch.setattr(script.module.Run, "restore", lambda *x, **named: real(*x, **named) or action(x[0]))

    folder, real = train(script, folder="run"), script.module.Run.restore
    restore_and(lambda _: script.train("--total-timesteps 200", folder="run"))  # another, while this one starts
    assert "start it again" in run(script, "--run-dir run", code=2)
    restore_and(lambda started: started.progress.update(best=np.float64(1)))
    with pytest.raises(pickle.UnpicklingError):
        again(script, folder)
    assert folder.step() >= 200 and "best" not in folder.checkpoint()["progress"]


def test_damaged_foreign_and_newer_checkpoints_are_refused(script):
    checkpoint, path = train(script, folder="run").checkpoint(), Path("run/checkpoint.pt")
    flipped = bytearray(data := path.read_bytes())
    flipped[data.index(checkpoint["agent"]["actor.2.weight"].numpy().tobytes()) + 9] ^= 1
    for content in b"", data[: len(data) // 2], flipped, {"weights": 1}, {"format": 1}, checkpoint | {"format": 99}:
        torch.save(content, path) if isinstance(content, dict) else path.write_bytes(content)
        assert path.name in refusal(script, "--run-dir run")


def lose_root_privileges():
    """Root writes anywhere unless it gives up its capabilities."""
    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, nothing) == 0


def test_a_read_only_folder_evaluates_but_does_not_train(script):
    train(script, folder="run").path.chmod(0o555)
    assert "--run-dir" in refused(script, "--run-dir run", prepare=lose_root_privileges)
    assert "Evaluation" in script.run("--run-dir run --eval-only", prepare=lose_root_privileges).output
    os.chmod("run", 0o755)


@every_script
@pytest.mark.parametrize("source", ["ppg", "ppo"])
def test_init_from_starts_a_new_run_with_any_script_s_weights(script, source):
    flags = "--env-id probes:Sign-v0 --num-envs 16 --learning-rate 3e-3"
    old = train(Script(ROOT / f"{source}.py"), flags, "--total-timesteps 3000")
    new = train(script, flags, "--total-timesteps 1 --init-from", old.path)
    assert new.step() == 64 and new.episodes()[:, 1].mean() > 0.9


@pytest.mark.parametrize(("flag", "expected"), [("", -3), ("--init-log-std -1", -1)])
def test_init_from_keeps_the_network_s_flags_and_the_noise_unless_it_is_given(script, flag, expected):
    flags, network = "--env-id Pendulum-v1 --learning-rate 0", "--mlp-layers 5 --activation tanh --action-momentum 0.5"
    old = train(script, flags, network, "--no-layer-norm --linear-std --init-log-std -3")
    new = train(script, flags, flag, "--preset robot --no-anneal-lr --adaptive-kl None --init-from", old.path)
    names = "mlp_layers", "activation", "action_momentum", "layer_norm"
    assert [new.json("config")["args"][name] for name in names] == [[5], "tanh", 0.5, False]
    assert new.checkpoint()["agent"]["head.linear_std"].log().item() == pytest.approx(expected)


def test_keys_in_another_order_are_refused_and_other_action_bounds_are_told(script, monkeypatch):
    own = train(script, KEYED, folder="run").json("eval")
    for task in {"obs": "ba"}, {"action": "yx"}:
        monkeypatch.setenv("TASK", json.dumps(task))
        assert all(min(task) in refusal(script, use) for use in USES)
    monkeypatch.setenv("TASK", json.dumps({"bound": 7}))
    for use in USES:
        assert Folder("run").json("eval") == own and "Warning" in run(script, use)


def ninefold(env, factor=9):
    return TransformReward(env, lambda reward: factor * reward)


def test_missing_wrappers_are_named_and_the_score_stays(script, monkeypatch):
    monkeypatch.setattr(script.module, "WRAPPERS", [partial(ninefold, factor=3)])
    assert "Warning" not in again(script, train(script, KEYED, folder="run"), USES[2]).output
    monkeypatch.setattr(script.module, "WRAPPERS", [])
    before = Folder("run").contents()
    assert "ninefold" in refusal(script, USES[2]) and all("ninefold" in run(script, use) for use in USES[:2])
    assert Folder("run").contents().items() > before.items()


SAVED_AGAIN = {
    "no last newline": (str.strip, True),
    "Windows": (lambda text: "\ufeff" + text.replace("\n", "\r\n"), True),
    "empty rows at the end": (lambda text: text + ",,,\n\n", True),
    "semicolons": (lambda text: text.replace(",", ";"), False),
    "a separator's line": (lambda text: "sep=,\n" + text, False),
    "an empty row": (lambda text: text.replace("\n", "\n\n", 2).strip(), False),
    "a total": (lambda text: text + "Total,5,,\n", False),
    "a row deleted": (lambda text: text[: text.rindex("\n", 0, -1) + 1], False),
}


@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_episodes_that_a_spreadsheet_saved_are_kept_whole_or_refused(script, change):
    folder, path, (save, is_accepted) = (
        train(script, COUNTER, folder="run"),
        Path("run/episodes.csv"),
        SAVED_AGAIN[change],
    )
    before = folder.episodes()
    path.write_bytes(save(path.read_text()).encode())
    if is_accepted:
        assert (
            has_clean_logs(again(script, folder, "--total-timesteps 192")) and (folder.episodes()[:96] == before).all()
        )
    else:
        assert "spreadsheet" in refusal(script, "--total-timesteps 192 --run-dir run")
        path.rename("moved.csv")
        assert (
            len(again(script, folder, "--total-timesteps 192").episodes()) == 96 == folder.json("progress")["episodes"]
        )
