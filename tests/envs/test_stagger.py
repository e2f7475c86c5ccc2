"""--stagger."""

import pytest
from harness import Setup, plumbing, same_weights

from onefile_rl.envs.stagger import stagger


@plumbing
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_stagger_cuts_each_first_episode_as_a_time_limit_would(script, vectorization):
    flags = f"--env-id probes:Constant-v0 --num-envs 4 --num-steps 20 --stagger --vectorization {vectorization}"
    setup = Setup(script, flags, {"max_episode_steps": 8})
    setup.envs = stagger(script.module, setup.envs)
    rollout, episodes = setup.collect(), setup.envs.take_episodes()
    ends = [column.nonzero().flatten().tolist() for column in rollout["truncated"].T]
    assert ends == [[7, 16], [1, 10, 19], [3, 12], [5, 14]] and not rollout["terminated"].any()
    assert episodes["step"].tolist() == [7, 10, 12, 14, 16, 19] and set(episodes["length"]) == set(
        episodes["score"]
    ) == {8}


@plumbing
def test_stagger_spares_evaluation_and_an_environment_without_a_time_limit(script):
    flags = script.small(), "--env-id probes:Constant-v0 --stagger --eval-episodes 4"
    assert script.train(*flags, {"max_episode_steps": 8}).json("eval")["lengths"] == [8] * 4
    plain, staggered = (script.train(script.small(), "--env-id probes:Chain-v0", x) for x in ("", "--stagger"))
    assert same_weights(plain, staggered) and len(plain.episodes()) == len(staggered.episodes()) > 0


@plumbing
@pytest.mark.parametrize(
    ("env_id", "warns"), [("Pendulum-v1", False), ("examples.hidden_speeds:make", True), ("CartPole-v1", True)]
)
def test_a_warning_where_stagger_has_no_effect(script, env_id, warns):
    assert ("Warning: --stagger" in script.train(script.small(), "--stagger --env-id", env_id).output) == warns
