"""--flags-from: a run repeats from its config.json, and takes a tuner's best flags."""

import json
from pathlib import Path

import pytest
from harness import Folder, every_script, same_weights
from in_process import again, refusal, train
from launchers import SMALL, succeed, torchrun
from stored import unpacked

pytestmark = pytest.mark.scripts("ppo")


def repeat(script, first, *flags, folder="again"):
    return again(script, Folder(folder), "--flags-from", first.path / "config.json", *flags)


def flags_of(run):
    return run.json("config")["args"] | {"run_dir": None}


def written(content):
    Path("flags.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return "--flags-from flags.json"


@every_script
@pytest.mark.parametrize("task", ["--env-id Taxi-v4 --lstm-size 4", "--env-id probes:Target-v0 --mlp-layers 8 4"])
def test_it_gives_the_same_weights_and_record_even_after_the_preset_has_changed(script, task, monkeypatch):
    first = train(script, task, "--seed 5")
    for name, preset in script.module.PRESETS.items():
        monkeypatch.setitem(script.module.PRESETS, name, preset | {"learning_rate": 0.1, "norm_obs": False})
    second = repeat(script, first)
    assert same_weights(first, second) and flags_of(first) == flags_of(second) and "Warning" not in second.output
    assert set(second.json("config")["given"]) - {"flags_from"} == set(first.json("config")["given"])
    assert repeat(script, first, "--total-timesteps 200").step() >= 200 > first.step()


@pytest.mark.parametrize("more", ["--gamma 0.5", "--env-id Taxi-v4", "--preset robot", "--seed 2 --no-norm-obs"])
def test_a_flag_that_is_given_acts_as_it_would_have_in_the_first_command(script, more):
    flags = "--env-id Pendulum-v1 --hidden-size 8"
    assert flags_of(repeat(script, train(script, flags), more)) == flags_of(train(script, flags, more))


def test_a_run_that_began_from_weights_repeats(script):
    first = train(script, "--env-id Pendulum-v1 --init-from", train(script, "--env-id Pendulum-v1").path)
    assert same_weights(first, repeat(script, first))


@pytest.mark.slow
def test_ranks_repeat():
    first = Folder(succeed(torchrun(2, SMALL, "--gamma 0.5")).path.rename("first"))
    assert same_weights(first, succeed(torchrun(2, "--flags-from first/config.json --run-dir run")))


def test_it_takes_a_tuner_s_best_from_python_too(script):
    written({"learning-rate": 1, "target-kl": "None", "mlp-layers": [8, 4], "norm-obs": False, "num-steps": 4})
    script.module.train(script.module.Args(flags_from=Path("flags.json"), total_timesteps=1, num_steps=2, run_dir="a"))
    expected = dict(learning_rate=1, target_kl=None, mlp_layers=[8, 4], norm_obs=False, num_steps=2)
    assert expected.items() <= flags_of(Folder("a")).items()


@pytest.mark.parametrize("archive", ["format-1", "format-2", "runs-0.3.0"])
def test_it_reads_the_runs_of_earlier_releases(script, archive):
    paths = [path for path in unpacked(archive).rglob("config.json") if (path.parent / "ppo.py").exists()]
    assert paths
    for path in paths:
        recorded = json.loads(path.read_text())["args"]
        args = script.module.Args(flags_from=path, env_id=recorded["env_id"])
        with pytest.MonkeyPatch.context() as patch:  # their environments need not be at hand
            patch.setattr(script.module, "env_family", lambda args: "atari")
            flags = script.module.plain_flags(script.module.resolve(script.module.given_flags(args), {}, {}))
        shared = recorded.keys() & flags.keys() - {"run_dir", "exp_name"}
        assert {name: json.loads(json.dumps(flags[name])) for name in shared} == {
            name: recorded[name] for name in shared
        }
        assert flags["mask_actions"] == recorded.get("mask_actions", False) and flags["ladder_steps"] is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot read"),
        ("[" * 50_000, "cannot read"),
        ([1], "does not map"),
        ({"args": 3}, "does not map"),
        ({"args": {}, "given": 3}, "does not map"),
        ({"gama": 0.9}, "gama"),
        ({"gamma": 2}, "--gamma"),
        ({"gamma": "high"}, "a number"),
        ({"gamma": None}, "a number"),
        ({"gamma": [0.9]}, "a number"),
        ({"num-envs": 2.5}, "a whole number"),
        ({"norm-obs": "no"}, "true or false"),
        ({"activation": "gelu"}, "one of"),
        ({"mlp-layers": [8, "wide"]}, "a whole number"),
        ({"env-kwargs": 3}, "JSON object"),
        ({"env-id": 3}, "text"),
        ({"flags-from": "flags.json"}, "flags-from"),
        ({"env-id": "os:getcwd"}, "--env-id"),
        ({"track": True}, "W&B"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_file_gets_one_message_and_makes_no_folder(script, content, message):
    (line,) = refusal(script, written(content)).splitlines()
    assert message in line


def test_only_an_unedited_record_of_one_s_own_may_name_a_module(script):
    config = train(script, "--env-id probes:Target-v0").json("config")
    config["args"]["gamma"] = 0.5
    assert "--env-id" in refusal(script, written(config))
    assert flags_of(again(script, Folder("a"), written(config), "--env-id probes:Target-v0"))["gamma"] == 0.5
