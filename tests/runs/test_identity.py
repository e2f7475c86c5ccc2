"""A result belongs to a script, an environment, the flags and the settings of its evaluation. Only like ones pool."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import probes
import pytest
from harness import ROOT, Folder, every_script, ppo_only
from in_process import again, call, train
from made_runs import counts, plot

from onefile_rl.errors import UsageError
from onefile_rl.launch import sweep

pytestmark = ppo_only
SMALL = dict(num_envs=4, num_steps=8, total_timesteps=32, eval_episodes=1, eval_max_steps=2, cuda=False)
SHOP = """
import gymnasium as gym, probes
from .costs import COST
class Shop(probes.Bandit):
    def outcome(self, action):
        return -COST, True
"""


def write_shop(cost):
    """A package whose id, class and cost are in three files."""
    Path("shop").mkdir(exist_ok=True)
    Path("shop/__init__.py").write_text("import gymnasium\ngymnasium.register('Shop-v0', 'shop.env:Shop')")
    Path("shop/env.py").write_text(SHOP)
    Path("shop/costs.py").write_text(f"COST = {cost}")


@every_script
@pytest.mark.parametrize("flag", ["--eval-greedy", "--eval-max-steps 2", "--eval-episodes 1"])
def test_another_evaluation_is_stored_beside_the_run_s_own(script, flag):
    run = train(script, "--eval-episodes 3")
    own = run.json("eval")
    other = again(script, run, "--eval-only", flag).other_evaluation()
    (different,) = [name for name, x in other["settings"].items() if x != own["settings"][name]]
    assert run.json("eval") == own and flag.startswith("--" + different.replace("_", "-"))


def test_only_like_evaluations_are_pooled(script):
    for seed, flag in enumerate(["", "", "--eval-greedy", "--eval-episodes 1"]):
        again(script, train(script, f"--seed {seed}", folder=f"runs/{seed}"), "--eval-only", flag)
    assert sorted(count for _, count in counts("--metric eval")) == [1, 1, 2] and counts() == [("ppo", 4)]


def test_a_curve_holds_one_test_and_the_earlier_one_is_kept(script):
    run = train(script, "--eval-episodes 2 --eval-interval 32", folder="runs/a")
    before, step = (run.path / "evals.csv").read_text(), run.step()
    again(script, run, "--eval-max-steps 2 --total-timesteps 200")
    assert (run.path / f"evals-until-{step}.csv").read_text() == before
    assert {row.split(",")[1] for row in (run.path / "evals.csv").read_text().split()[1:]} == {"2.0"}
    assert run.json("evals")["settings"]["eval_max_steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["shop:Shop-v0", "shop.env:Shop"])
def test_an_edit_of_the_environment_is_kept_named_and_plotted_apart(script, env_id):
    def launch(seed, *flags):
        flags = script.small(), f"--env-id {env_id} --eval-episodes 1 --seed {seed}", *flags
        return script.train(*flags, folder=f"runs/{seed}")

    write_shop(1)
    first, second, _ = (launch(seed) for seed in (1, 2, 3))
    write_shop(200)
    launch(4)
    assert "shop.costs" in launch(1, "--eval-only").output and first.json("eval")["returns"] == [-1]
    assert first.other_evaluation()["returns"] == [-200]
    assert sorted(count for _, count in counts()) == [1, 3] and "env-hash" in plot()
    assert "shop.costs" in launch(2, "--total-timesteps 128").output and len(second.json("config")["env_hashes"]) == 2
    assert {path.read_text() for path in second.path.glob("environment/shop.costs*")} == {"COST = 1", "COST = 200"}


@pytest.mark.slow
def test_a_sweep_names_an_edit_between_its_seeds(script):
    def run_sweep(seeds):
        flags = f"--out runs --seeds {seeds} --", ROOT / "ppo.py", script.small(), "--env-id shop.env:Shop"
        return call(sweep.main, *flags)[1]

    write_shop(1)
    assert "changed" not in run_sweep("1")
    write_shop(200)
    assert "shop.env:Shop changed" in run_sweep("1 2")


class Settings:
    def __init__(self, reward):
        self.reward = reward

    def make(self):
        return probes.Constant(self.reward)


def from_settings(settings):
    return probes.Constant(settings.reward)


MAKERS = {
    "partial": lambda x: partial(probes.Constant, x),
    "keyword": lambda x: partial(probes.Constant, reward=x),
    "closure": lambda x: lambda: probes.Constant(x),
    "constant": lambda x: [lambda: probes.Constant(0), lambda: probes.Constant(1)][x],
    "method": lambda x: Settings(x).make,
    "default": lambda x: lambda *, reward=x: probes.Constant(reward),
    "nested": lambda x: partial(lambda table: probes.Constant(table["a"]["b"][0]), {"a": {"b": [x]}}),
    "object": lambda x: partial(from_settings, Settings(x)),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_function_with_other_contents_is_another_experiment(script, kind):
    def train_with(reward, steps):
        flags = SMALL | dict(env_id=MAKERS[kind](reward), total_timesteps=steps, run_dir="run")
        return script.module.train(script.module.Args(**flags))

    train_with(0, 32)
    with pytest.raises(UsageError, match="another experiment"):
        train_with(1, 64)
    assert train_with(0, 64)["global_step"] == 64


def test_an_edit_of_a_notebook_s_class_is_seen(script, monkeypatch):
    def hashes_after(reward, folder):
        notebook = monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__")) or sys.modules["__main__"]
        exec(f"import probes\nclass Mine(probes.Bandit):\n def outcome(*_): return {reward}, True", vars(notebook))
        script.module.train(script.module.Args(env_id=notebook.Mine, run_dir=folder, **SMALL))
        return json.dumps(Folder(folder).json("config")["env_hashes"])

    assert hashes_after(1, "a") == hashes_after(1, "b") != hashes_after(2, "c")


LAUNCHER = """
import argparse, ppo, probes
options = argparse.Namespace(cost={cost}, seed={seed})
class Mine(probes.Bandit):
    def outcome(self, action):
        return -options.cost, True
ppo.train(ppo.Args(env_id=Mine, seed=options.seed, run_dir="runs/{seed}", total_timesteps=1, eval_episodes=0))
"""


@pytest.mark.slow
def test_in_the_main_program_only_the_environment_counts():
    for seed, cost in enumerate([1, 1, 2]):
        Path("launch.py").write_text(LAUNCHER.format(seed=seed, cost=cost))
        subprocess.run([sys.executable, "launch.py"], check=True)
    assert sorted(count for _, count in counts()) == [1, 2]
