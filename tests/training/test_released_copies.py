"""Copies of the scripts of release 0.3.0, which call into whichever version of the package is installed."""

import pytest
from harness import SCRIPTS, Script, plumbing
from stored import released_script, unpacked

SHORT_EPISODES = "--env-id Pendulum-v1", {"max_episode_steps": 10}
EXTRAS = {
    "masks": ("--env-id masked_envs:Masked-v0 --mask-actions", {"space": "mixed"}),
    "evaluations": (*SHORT_EPISODES, "--eval-interval 32"),
    "workers": (*SHORT_EPISODES, "--num-workers 2"),
    "stagger": (*SHORT_EPISODES, "--stagger"),
    "simulator": ("--env-id examples.point_mass:PointMass-v0 --log-info terms", {"max_episode_steps": 10}),
    "game": ("--env-id small_games:Nim --mask-actions",),
}


def released_copy(name):
    return unpacked("scripts-0.3.0") / f"{name}.py"


def check_that_todays_script_takes_over(script, flags):
    run = Script(released_copy(script.name)).train(script.small(), *flags, "--eval-episodes 3 --eval-greedy")
    expected = run.json("eval")["returns"]
    (run.path / "eval.json").unlink()
    script.train("--eval-only", folder=run.path)
    assert run.json("eval")["returns"] == pytest.approx(expected, rel=1e-4)

    budget = run.step() + 40
    assert script.train(f"--total-timesteps {budget}", folder=run.path).step() >= budget


@plumbing
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_copy_trains_with_each_extra_and_todays_script_takes_over(script, extra):
    check_that_todays_script_takes_over(script, EXTRAS[extra])


@pytest.mark.scripts("ppo_multigpu", "ppg", "a2c_gae")
def test_so_do_the_other_scripts(script):
    check_that_todays_script_takes_over(script, EXTRAS["masks"])


def test_no_released_method_is_taken_for_an_edited_one(script):
    for name in SCRIPTS:
        assert not script.module.is_foreign(released_script(name))
        assert not script.module.is_foreign(released_copy(name))
