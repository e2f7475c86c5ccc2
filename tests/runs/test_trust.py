"""A run folder is data: someone else's imports, calls, executes and overwrites nothing until the user says so."""

import shutil
from pathlib import Path

import pytest
import torch
from copies import edited
from harness import Folder, every_script, ppo_only
from in_process import again, call, refusal, train
from stored import stored

from onefile_rl.errors import UsageError
from onefile_rl.policy import export

pytestmark = ppo_only
PLANS = {
    "a function": dict(env_id="os:mkdir", env_kwargs={"path": "called"}),
    "a module in the folder": dict(env_id="run.module:Env-v0"),
    "a path for a known id": dict(env_id="Hopper-v5", env_kwargs={"xml_file": "called"}),
    "a path in evaluation": dict(eval_env_kwargs={"paths": ["called"]}),
}


def forge(path, change):
    checkpoint = Folder(path).checkpoint()
    change(checkpoint)
    torch.save(checkpoint, Path(path, "checkpoint.pt"))
    Path(path, "module.py").write_text("import os; os.mkdir('called')")


def become_someone_else(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another user").absolute()))
    Path("another user/onefile-rl").mkdir(parents=True)
    Path("another user/onefile-rl/key").write_text("theirs")


@every_script
@pytest.mark.parametrize("plan", PLANS)
def test_nothing_that_a_forged_folder_names_is_imported_or_called(script, plan):
    train(script, folder="run")
    forge("run", lambda checkpoint: checkpoint.update(args=checkpoint["args"] | PLANS[plan], is_own=True))
    for use in "--eval-only", "--total-timesteps 200", "--check-flags":
        assert "--env-id" in refusal(script, "--run-dir run", use)
    train(script, "--init-from run")
    script.module.load_policy("run")
    assert not Path("called").exists()


def test_a_run_that_has_no_spaces_opens_no_environment_to_load_or_export(script):
    shutil.copytree(stored(1) / "ppo-box", "run")
    forge("run", lambda checkpoint: checkpoint["args"].update(PLANS["a function"]))
    with pytest.raises(UsageError, match="env_id"):
        script.module.load_policy("run")
    assert "--env-id" in call(export.main, "run --out policy.onnx", code=2)[1] and not Path("called").exists()


def test_one_s_own_run_continues_anywhere_and_another_s_after_its_id_is_repeated(script, monkeypatch):
    train(script, "--env-id probes:Bandit-v0", folder="first").path.rename("run")
    plain = train(script, {"max_episode_steps": 5})
    assert again(script, Folder("run"), "--total-timesteps 192").step() == 192
    become_someone_else(monkeypatch)
    assert "probes:Bandit-v0" in refusal(script, "--run-dir run --eval-only")
    again(script, Folder("run"), "--env-id probes:Bandit-v0")
    assert again(script, Folder("run"), "--total-timesteps 288").step() == 288
    assert again(script, plain, "--total-timesteps 192").step() >= 192


def test_a_forged_folder_cannot_send_the_logs_away_or_write_outside_itself(script):
    Path("precious").write_text("kept")
    train(script, folder="run")
    Path("run/eval.json.partial").symlink_to("../precious")
    forge("run", lambda checkpoint: checkpoint["args"].update(track=True, wandb_entity="theirs"))
    assert again(script, Folder("run"), "--eval-only").json("eval") and Path("precious").read_text() == "kept"
    assert "W&B" in refusal(script, "--run-dir run")
    forge("run", lambda checkpoint: checkpoint["progress"].update(script="../sitecustomize.py"))
    assert "outside" in refusal(script, "--run-dir run --env-id CartPole-v1")


@pytest.mark.slow
def test_the_export_executes_only_one_s_own_copy_or_the_one_that_is_named(script, monkeypatch):
    copy = edited(("\nFORMAT = ", "\nPath('executed').touch()\nFORMAT = "))
    copy.train(script.small(), folder="run")
    Path("executed").unlink()
    Path("run/my_ppo.py").write_text(copy.path.read_text() + "# changed since")
    assert "--script" in call(export.main, "run --out policy.onnx", code=2)[1]
    shutil.copy(copy.path, "run")
    with monkeypatch.context() as patch:
        become_someone_else(patch)
        assert "--script" in call(export.main, "run --out policy.onnx", code=2)[1] and not Path("executed").exists()
        assert export.load(Path("run"), Path("run/my_ppo.py"), None)
    assert export.load(Path("run"), None, None) and Path("executed").exists()
