"""Weights that meet another environment than the one that they were trained on."""

import json
from functools import partial

import pytest
from gymnasium.wrappers import TransformReward
from harness import Folder, every_script, plumbing

pytestmark = plumbing
KEYED = "--env-id glitches:Keyed-v0 --eval-episodes 2"
USES = {
    "continuing": "--run-dir run --total-timesteps 200",
    "evaluating": "--run-dir run --eval-only",
    "fine-tuning": f"{KEYED} --init-from run --run-dir new --total-timesteps 1",
}


def train(script, flags):
    return script.module.train(script.module.parse_args(f"{flags} --no-cuda".split()))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("task", [{"obs": "ba"}, {"action": "yx"}], ids=["obs", "action"])
def test_keys_in_another_order_are_refused(script, task, use, monkeypatch):
    train(script, f"{script.small()} {KEYED} --run-dir run")
    before = Folder(".").contents()
    monkeypatch.setenv("TASK", json.dumps(task))
    with pytest.raises(script.module.UsageError, match=f"order.*{min(task)}/"):
        train(script, USES[use])
    assert Folder(".").contents() == before


@pytest.mark.parametrize("use", USES)
def test_other_action_bounds_are_told(script, use, monkeypatch, capsys):
    train(script, f"{script.small()} {KEYED} --run-dir run")
    own = Folder("run").json("eval")
    monkeypatch.setenv("TASK", json.dumps({"bound": 7}))
    train(script, USES[use])
    (line,) = [line for line in "".join(capsys.readouterr()).splitlines() if "action/x" in line]
    assert "[-1.]" in line and "[-7.]" in line
    assert use == "continuing" or Folder("run").json("eval") == own


def ninefold(env, factor=9):
    return TransformReward(env, lambda reward: factor * reward)


@pytest.mark.parametrize("wrapper", [ninefold, partial(ninefold, factor=3)], ids=["function", "partial"])
def test_missing_wrappers_are_named_and_the_score_stays(script, wrapper, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(script.module, "WRAPPERS", [wrapper])
        train(script, f"{script.small()} {KEYED} --run-dir run")
        train(script, USES["continuing"])
    assert "Warning" not in capsys.readouterr().err
    before = Folder("run").contents()
    with pytest.raises(script.module.UsageError, match="ninefold"):
        train(script, USES["continuing"])
    for use in "evaluating", "fine-tuning":
        train(script, USES[use])
        assert "ninefold" in "".join(capsys.readouterr())
    assert Folder("run").contents() == before


@every_script
@pytest.mark.parametrize(("flag", "expected"), [("", -3), ("--init-log-std 0", 0), ("--init-log-std -1", -1)])
def test_a_given_deviation_replaces_the_learned_one(script, flag, expected):
    flags = f"{script.small()} --env-id Pendulum-v1 --learning-rate 0"
    train(script, f"{flags} --init-log-std -3 --run-dir run")
    train(script, f"{flags} --init-from run --run-dir new {flag}")
    assert Folder("new").checkpoint()["agent"]["head.log_std"] == expected


@every_script
@pytest.mark.parametrize(("scale", "is_kept"), [(1000, False), (0.001, False), (2, True)])
def test_rewards_on_another_scale_are_scaled_anew(script, scale, is_kept):
    flags = f"{script.small()} --env-id glitches:Glitchy-v0"
    train(script, f'{flags} --run-dir run --env-kwargs {{"scale":{scale}}}')
    train(script, f"{flags} --run-dir new --init-from run")
    train(script, f"{flags} --run-dir fresh")
    new, fresh = (Folder(name).checkpoint()["agent"] for name in ("new", "fresh"))
    assert new["reward_scaler.statistics.moments"][0] == (192 if is_kept else 96)
    assert is_kept or new["reward_scaler.statistics.std"] == pytest.approx(fresh["reward_scaler.statistics.std"], 0.2)
    assert new["encoder.parts.obs.moments"][0, 0] == 192
