"""Actions of several parts, and action masks."""

from functools import partial

import gymnasium as gym
import masked_envs
import numpy as np
import pytest
import torch
from drawn import nested, simple_spaces
from gymnasium import spaces
from harness import ROOT, Folder, Script, Setup, plumbing, refused
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import factors, log_prob_and_entropy, option_counts
from torch.distributions import kl_divergence

from onefile_rl.envs.mask_layout import MaskLayout
from onefile_rl.envs.masks import find_mask

MASKED = "--env-id masked_envs:Masked-v0 --mask-actions"
BATCH = "--env-id masked_envs:MaskedBatch-v0 --mask-actions"
BUTTONS = spaces.Dict(fire=spaces.MultiBinary(2), move=spaces.Discrete(4))


def train(script, *flags):
    """In this process. The environments themselves refuse an illegal action."""
    script.module.train(script.args("--eval-episodes 3 --run-dir run", *flags))
    return Folder("run")


@pytest.mark.parametrize("name", ["ppo", "ppg"])
@settings(suppress_health_check=list(HealthCheck))
@given(space=nested(simple_spaces), is_masked=st.booleans(), seed=st.integers(0, 999))
def test_a_policy_is_the_product_of_its_parts_over_the_legal_options(name, space, is_masked, seed):
    module, counts = Script(ROOT / f"{name}.py").module, option_counts(space)
    torch.manual_seed(seed)
    old, new = (module.Agent(spaces.Box(-1, 1, (3,)), space, module.Args(hidden_size=4)) for _ in range(2))
    for parameter in [*old.parameters(), *new.parameters()]:
        torch.nn.init.normal_(parameter, std=0.5)
    step = {"obs": {"obs": torch.randn(2, 50, 3)}, "state": {}}
    if is_masked and counts:
        exists = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        draws = torch.rand(2, 50, *exists.shape) * exists
        step["legal"] = (draws > 0.6) | (draws == draws.amax(-1, keepdim=True))
    policy = new(step)[0]
    for action in policy.sample(), policy.mode:
        log_prob, entropy = log_prob_and_entropy(new, step | {"action": action})
        torch.testing.assert_close((policy.log_prob(action), policy.entropy()), (log_prob, entropy))
        assert log_prob.isfinite().all(), "an illegal option was chosen"
    total = policy.entropy() + policy.log_prob(action.detach())
    if name == "ppg":
        kl = policy.kl_from(old(step)[0].snapshot())
        expected = sum(map(kl_divergence, factors(old, step), factors(new, step)))
        torch.testing.assert_close(kl, expected, rtol=1e-4, atol=1e-5)
        total = total + kl
    total.sum().backward()
    assert all(p.grad.isfinite().all() for p in new.parameters() if p.grad is not None)


def test_each_part_of_an_action_is_learned(script):
    flags = "--env-id masked_envs:Match-v0 --num-envs 16 --total-timesteps 8000 --learning-rate 5e-3"
    flags += " --num-steps 4" * (script.name == "a2c_gae")  # the rollout's length decides how often it updates
    assert min(train(script, flags, "--eval-episodes 20 --eval-greedy").json("eval")["returns"]) > 1.8


@plumbing
@pytest.mark.parametrize(
    ("space", "place", "form"),
    [
        *[("discrete", place, "joined") for place in ("obs", "info", "method")],
        *[("multi", place, form) for place in ("obs", "info", "method") for form in ("joined", "tuple")],
        *[("mixed", "info", form) for form in ("joined", "tuple", "nested")],
        ("multi", "method", "list"),
        ("bits", "info", "joined"),
        ("bits", "info", "no-bits"),
    ],
)
@pytest.mark.parametrize("batched_by", [None, "SameStep", "Tensors"])
def test_every_place_and_form_of_mask_is_obeyed(script, space, place, form, batched_by):
    kwargs = {"space": space, "place": place, "form": form}
    batched = [f"--env-id simulators:{batched_by}-v0", kwargs | {"env_id": "masked_envs:Masked-v0"}]
    assert len(train(script, MASKED, *batched if batched_by else [kwargs]).episodes()) > 10


@pytest.mark.parametrize(
    "flags",
    ["--lstm-size 4 --eval-greedy", pytest.param("--vectorization async --capture-video", marks=pytest.mark.slow)],
)
def test_no_illegal_action_is_sent_and_the_losses_stay_finite(script, flags):
    run = script.train(script.small(), MASKED, flags, "--eval-episodes 5 --total-timesteps 200", {"space": "mixed"})
    script.run("--total-timesteps 300 --run-dir", run.path)
    script.run("--eval-only --run-dir", run.path)
    assert run.step() >= 300 and len(run.json("eval")["returns"]) == 5 and "Warning" not in run.output


def test_the_entropy_counts_only_legal_actions(script):
    run = train(script, BATCH, "--init-log-std 0 --learning-rate 0 --lstm-size 4")
    assert set(run.episodes()[:, 1]) == set(run.json("eval")["returns"]) == {4}
    assert run.chart("losses/entropy")[:, 1] == pytest.approx(np.log(2 * np.pi * np.e)), "that of the two Box entries"


def test_replay_sees_the_masks_that_acting_saw(script):
    setup = Setup(script, MASKED, "--lstm-size 4", {"space": "mixed"})
    setup.perturb()
    batch = setup.batch()
    torch.testing.assert_close(setup.agent(batch)[0].log_prob(batch["action"]), batch["log_prob"])


def layout(module, space):
    return MaskLayout(module, module.Actions(space, module.Args()), "a test")


@plumbing
@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (BUTTONS, {"fire": [1, 0, 1, 1], "move": None}, "10 11 1111"),
        (BUTTONS, {"move": [1, 0, 1, 1]}, "11 11 1011"),
        (BUTTONS, [1, 0, 1, 1], "11 11 1011"),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Dict(a=spaces.Discrete(2))]), ({"a": [1, 0]},), "10"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1), spaces.Discrete(3)]), (None, None, [0, 2, 0]), "11 010"),
        (spaces.MultiDiscrete([3, 3]), np.array([[1, 0, 0], [0, 1, 1]]), "100 011"),
    ],
)
def test_a_mask_reaches_the_part_that_it_names(script, space, mask, legal):
    masks = layout(script.module, space)
    assert [np.flatnonzero(row).tolist() for row in masks.join(mask)] == [
        [i for i, bit in enumerate(word) if bit == "1"] for word in legal.split()
    ]


@plumbing
def test_a_batch_may_be_a_list_of_rows_or_of_parts(script):
    masks = layout(script.module, spaces.MultiDiscrete([3, 3]))
    legal = np.eye(3, dtype=bool)[[[0, 1], [2, 0]]]
    assert (masks.join(list(legal.reshape(2, 6)), (2,)).numpy() == legal).all()
    assert (masks.join([legal[:, 0], legal[:, 1]], (2,)).numpy() == legal).all()


@plumbing
def test_the_method_is_found_in_your_own_async_batch(script):
    kwargs = {"env_id": "masked_envs:Masked-v0", "place": "method", "kind": "async"}
    assert len(train(script, MASKED, "--env-id simulators:SameStep-v0", kwargs).episodes()) > 10


@plumbing
def test_the_observation_s_mask_comes_first_and_then_the_info_s(script):
    class Offers(gym.Wrapper):
        def action_masks(self):
            return "method"

    env, find = gym.Wrapper(Offers(masked_envs.Masked())), partial(find_mask, script.module, script.args())
    obs, info = {"action_mask": "obs"}, {"action_mask": "info"}
    assert [find(env, *places) for places in [(obs, info), ({}, info), ({}, {})]] == ["obs", "info", "method"]


@plumbing
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-id CartPole-v1"], "gave no mask"),
        ([{"place": "nowhere"}], "gave no mask"),
        (["--env-id Pendulum-v1"], "--mask-actions needs a discrete action"),
        ([{"fault": [1, 1, 1]}], "mask of size 3, but Discrete(5, start=-1) needs 5 entries"),
        ([{"space": "multi", "fault": {"tuple": [[1] * 4, [1] * 2, [1] * 3]}}], "mask of size 4 + 2 + 3"),
        ([{"space": "mixed", "fault": {"tol": [1] * 4}}], "mask with the key 'tol'"),
        ([{"fault": "all"}], "mask that is not made of arrays"),
        ([{"fault": [0, -1e9, 0, 0, 0]}], "mask that holds -1"),
        ([{"space": "multi", "fault": [1, 1, 0, 0, 0, 0, 1, 1, 1]}], "no legal action"),
        ([BATCH, {"empty_at": 0}], "no legal action"),
        ([BATCH, {"transposed": True}], "mask of shape (3, 4) for 4 environments"),
    ],
)
def test_a_bad_first_mask_is_refused(script, flags, message):
    assert message in refused(script, script.small(), MASKED, *flags)


@plumbing
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([{"fault": [0] * 5, "after": 9}], "no legal action"),
        (["--vectorization async", {"fault": [0] * 5, "after": 9}], "no legal action"),
        (
            ["--env-id simulators:Tensors-v0", {"env_id": "masked_envs:Masked-v0", "fault": [0] * 5, "after": 9}],
            "no legal",
        ),
        ([BATCH, {"empty_at": 9}], "no legal action"),
        ([{"fault": None, "after": 9}], "gave no mask"),
        ([{"fault": [1] * 6, "after": 9}], "mask of size 6"),
    ],
)
def test_a_bad_mask_later_stops_the_run(script, flags, message):
    output = script.run(script.small(), MASKED, *flags, "--run-dir run --checkpoint-interval 0", code=1).output
    assert message in output and "Traceback" not in output and 0 < Folder("run").step() < 96


@plumbing
@pytest.mark.parametrize("env", ["Taxi-v4", "masked_envs:MaskedBatch-v0", "CartPole-v1"])
def test_a_mask_that_is_not_used_gets_one_notice(script, env, capsys):
    train(script, "--env-id", env)
    assert capsys.readouterr().err.count("--mask-actions") == (env != "CartPole-v1")


@plumbing
def test_taxi_never_pays_the_fine_for_an_illegal_action(script):
    flags = "--env-id Taxi-v4 --mask-actions --lstm-size 8 --num-steps 64 --total-timesteps 2000"
    _, returns, lengths, _ = train(script, flags).episodes().T
    assert len(returns) > 4 and (returns >= -lengths).all()
