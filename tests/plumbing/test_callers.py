"""`train` and `Args`, as another program uses them."""

import copy
import pickle
import random
import re
import runpy
from dataclasses import asdict, fields, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from copies import edited
from harness import Folder, every_script, plumbing, same_weights
from stored import released_module

pytestmark = plumbing
SHORT = dict(total_timesteps=1, eval_episodes=0, num_steps=8)


@pytest.mark.parametrize("env_id", ["odd_envs:Global-v0", "odd_envs:Misfit-v0"])
def test_the_callers_process_is_as_it_was_after_success_or_failure(script, env_id, monkeypatch):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5), torch.set_num_threads(2)
        between()
        return random.random(), np.random.random(), torch.rand(1).item(), torch.get_num_threads()

    def trial():
        try:
            script.module.train(script.args("--eval-episodes 1 --env-id", env_id))
        except script.module.EnvError:
            assert "Misfit" in env_id

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    assert draws(trial) == draws(lambda: None) and not torch.backends.cudnn.deterministic
    torch.set_num_threads(1)


@every_script
@pytest.mark.parametrize("given", [dict(env_id="Pendulum-v1"), dict(preset="continuous")])
def test_args_give_the_run_of_the_same_flags(script, given):
    given = given | SHORT | dict(ent_coef=script.module.Args.ent_coef)  # a default that is given beats the preset
    args = script.module.Args(**given, run_dir="called")
    before = copy.deepcopy(vars(args))
    script.module.train(args)
    typed = script.train(*(f"--{name.replace('_', '-')} {value}" for name, value in given.items()))
    flags = Folder("called").json("config")["args"]
    assert flags | {"run_dir": 0} == typed.json("config")["args"] | {"run_dir": 0} and flags["preset"] == "continuous"
    assert same_weights(Folder("called"), typed) and vars(args) == before


def assigned(args, **values):
    for name, value in values.items():
        setattr(args, name, value)
    return args


WAYS = {
    "by position": lambda Args, **flags: Args(flags.pop("env_id"), **flags),
    "assigned": lambda Args, **flags: assigned(Args(), **flags),
    "replaced": lambda Args, **flags: replace(Args(), **flags),
    "pickled": lambda Args, **flags: pickle.loads(pickle.dumps(Args(**flags))),
    "from vars": lambda Args, **flags: Args(**vars(Args(**flags))),
    "from a dict": lambda Args, **flags: Args(**asdict(Args(**flags))),
    "named, then replaced": lambda Args, **flags: replace(Args(preset="continuous"), **flags),
    "replaced, then named": lambda Args, **flags: replace(Args(**flags), preset="continuous"),
    "pickled, then replaced": lambda Args, **flags: replace(pickle.loads(pickle.dumps(Args())), **flags),
    "copied, then assigned": lambda Args, **flags: assigned(copy.deepcopy(Args(seed=9)), **flags),
    "subclassed": lambda Args, **flags: make_dataclass("Mine", [], bases=(Args,))(**flags),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_make_args_keeps_what_was_given(script, way):
    """All but the id and the seed are the class's defaults, which the preset would change."""
    expected = script.module.parse_args("--env-id Pendulum-v1 --gamma 0.999 --update-epochs 4 --seed 3".split())
    args = WAYS[way](script.module.Args, env_id="Pendulum-v1", update_epochs=4, gamma=0.999, seed=3)
    assert script.module.stored_flags(script.module.resolve(args)) == script.module.stored_flags(expected)
    assert script.module.resolve(replace(expected, seed=3)) == expected


def test_a_subclass_gets_the_preset_and_kwargs_added_in_place_are_kept(script):
    Mine = make_dataclass("Mine", [("bonus", float, 0.1)], bases=(script.module.Args,))
    assert script.module.resolve(Mine("Pendulum-v1", bonus=2)).update_epochs == 10
    args = script.module.Args()
    args.env_kwargs["max_episode_steps"] = 3
    assert script.module.resolve(args).env_kwargs == {"max_episode_steps": 3}


def test_args_continue_a_run_with_its_stored_flags(script):
    run = script.train(script.small(), "--env-id probes:Counter-v0 --gamma 0.5")
    assert script.module.train(script.module.Args(run_dir=run.path, total_timesteps=192))["global_step"] == 192
    with pytest.raises(script.module.UsageError, match="--gamma is 0.5"):
        script.module.train(script.module.Args(run_dir=run.path, gamma=script.module.Args.gamma))


def test_paths_and_numpy_numbers(script):
    kwargs = {"seed_file": Path("seeds"), "max_episode_steps": np.int64(5)}
    flags = dict(
        learning_rate=np.float64(1e-3),
        gamma=np.float32(0.5),
        num_envs=np.int64(4),
        lstm_size=np.float64(2),
        norm_obs=np.False_,
    )
    args = script.module.Args(np.str_("probes:Ranked-v0"), kwargs, run_dir=Path("run"), **flags, **SHORT)
    assert script.module.resolve(args).env_kwargs["seed_file"] == Path("seeds")
    script.module.train(args)
    assert script.module.train(assigned(args, total_timesteps=np.int64(40)))["global_step"] == 48
    stored = Folder("run").checkpoint()["args"]
    assert stored["env_kwargs"] == {"seed_file": "seeds", "max_episode_steps": 5} and stored["gamma"] == 0.5
    script.module.train(script.module.Args("probes:Ranked-v0", init_from=Path("run"), **flags, **SHORT))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_kwargs={"reward": object()}), "cannot be stored"),
        (dict(preset="typo"), "no --preset typo"),
        (dict(gamma=np.float32(2)), "--gamma must be"),
    ],
)
def test_args_that_cannot_work(script, flags, message):
    with pytest.raises(script.module.UsageError, match=message):
        script.module.train(script.module.Args(**flags))
    assert Folder(".").contents() == {}


def test_a_script_that_was_run_by_path(script):
    names = runpy.run_path(script.path)
    assert names["train"](names["Args"](**SHORT))["global_step"] > 0


@every_script
def test_args_by_position_keep_the_released_order(script):
    released = released_module(script.name).Args
    names = [each.name for each in fields(released) if each.name != "_given"]
    for count in 1, 16, 17, len(names):
        args = script.module.Args(*names[:count])  # each flag's value is its name
        assert [getattr(args, name) for name in names[:count]] == names[:count]


@every_script
def test_help_lists_every_flag_once_in_groups_with_the_extras_last(script):
    output = script.run("--help").output.replace("--v-value INT, ", "")  # an alias
    groups = [re.findall(r"(?m)^\W*--([a-z0-9-]+)", text) for text in output.split("╭")]
    groups = [group for group in groups if group]
    flags = vars(script.module.Args()).keys() - {"old_spaces", "_given", "_is_parsed"}
    assert sorted(sum(groups, [])) == sorted(name.replace("_", "-") for name in flags)
    assert len(groups) > 5 and "env-id" in groups[0] and "compile" in groups[-1]


def test_a_plain_number_may_be_negative():
    mine = edited(("    # -- Network\n", "    v_min: float = -15.0\n    shift: int = -1\n    # -- Network\n"))
    flags = mine.train(mine.small(), "--shift -2").json("config")["args"]
    assert (flags["v_min"], flags["shift"]) == (-15, -2)


def test_a_script_that_is_pasted_says_to_import_it(script):
    with pytest.raises(SystemExit, match="import it or %run it"):
        exec(script.path.read_text(), {"__name__": "__main__"})


@pytest.mark.parametrize("way", ["typed", *WAYS])
def test_the_config_records_which_flags_were_given(script, way):
    flags = dict(env_id="Pendulum-v1", gamma=script.module.Args.gamma, layer_norm=False, run_dir="run", **SHORT)
    if way == "typed":
        named = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if name != "layer_norm"]
        args = script.module.parse_args([*named, "--no-layer-norm"])
    else:
        args = WAYS[way](script.module.Args, **flags)
    script.module.train(args)
    script.module.train(script.module.Args(run_dir="run", log_interval=5))
    assert set(Folder("run").json("config")["given"]) - {"preset", "seed"} == {*flags, "log_interval"}
