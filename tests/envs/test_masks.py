"""Actions of several parts, and action masks. The environments themselves refuse an illegal action."""

import masked_envs
import numpy as np
import pytest
import torch
from drawn import nested, simple_spaces
from gymnasium import spaces
from harness import ROOT, Folder, Script, Setup, ppo_only, trained
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import factors, log_prob_and_entropy, option_counts
from torch.distributions import kl_divergence

from onefile_rl import join_masks
from onefile_rl.errors import EnvError, UsageError

pytestmark = ppo_only
MASKED, BATCH = "--env-id masked_envs:Masked-v0", "--env-id masked_envs:MaskedBatch-v0"
BUTTONS = spaces.Dict(fire=spaces.MultiBinary(2), move=spaces.Discrete(3))
GRID = spaces.MultiDiscrete([2, 2])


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
    step.update(start=torch.ones(2, 50, dtype=torch.bool), last_action=new.actions.zero.expand(2, 50, -1))
    if is_masked and counts:
        draws = torch.rand(2, 50, len(counts), max(counts)) * new.actions.exists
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
    flags = "--env-id masked_envs:Match-v0 --num-envs 16 --total-timesteps 8000 --learning-rate 5e-3 --hidden-size 64"
    assert min(Folder(trained(script, flags, "--eval-episodes 20 --eval-greedy")).json("eval")["returns"]) > 1.8


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (BUTTONS, [{"fire": [1, 0, 1, 1], "move": None}, {"move": [0, 1, 1]}, None], "1011111 1111011 0000000"),
        (BUTTONS, {"move": np.eye(3)[:2], "_move": [True, False]}, "1111100 0000000"),
        (BUTTONS, {"move": torch.eye(3)[:2]}, "1111100 1111010"),
        (spaces.Tuple([spaces.Box(0, 1), spaces.Dict(a=spaces.Discrete(2))]), [({"a": [1, 0]},)], "10"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1), GRID]), [(None, None, [0, 2, 1, 0])], "110110"),
        (GRID, [np.int8([1, 0, 1, 0]), np.int8([0, 1, 1, 1])], "1010 0111"),
        (GRID, [np.eye(2), np.ones((2, 2))], "1011 0111"),
    ],
)
def test_a_mask_reaches_the_rows_and_parts_that_it_names(space, mask, legal):
    expected = [[bit == "1" for bit in row] for row in legal.split()]
    assert join_masks(mask, space, len(expected)).tolist() == expected


@pytest.mark.parametrize("mask", [([1], [1, 1, 1]), ([1, 1],), {"tol": [1]}, "all"])
def test_a_mask_that_does_not_fit_is_named(mask):
    for space in GRID, BUTTONS:
        with pytest.raises(EnvError, match="action mask"):
            join_masks([mask], space, 1)


@pytest.mark.parametrize("batched_by", [None, "workers", "SameStep", "Tensors"])
@pytest.mark.parametrize(
    ("space", "place", "form"),
    [("discrete", "info", "joined"), ("multi", "obs", "tuple"), ("multi", "method", "list"), ("multi", "info", "tuple"),
     ("mixed", "info", "nested"), ("mixed", "method", "tuple"), ("bits", "obs", "joined")],
)  # fmt: skip
def test_every_place_and_form_of_mask_is_obeyed_and_replayed(script, space, place, form, batched_by):
    kwargs = {"space": space, "place": place, "form": form}
    flags = [f"--env-id simulators:{batched_by}-v0", kwargs | {"env_id": "masked_envs:Masked-v0"}]
    if batched_by in (None, "workers"):
        flags = [MASKED, kwargs, f"--num-workers {2 if batched_by else 1}"]
    setup = Setup(script, *flags, "--lstm-size 4 --num-steps 24")
    setup.perturb()
    batch = setup.batch()
    assert batch["ended"].sum() > 10
    torch.testing.assert_close(setup.agent(batch)[0].log_prob(batch["action"]), batch["log_prob"])


def test_the_method_is_found_in_your_own_async_batch(script):
    kwargs = {"env_id": "masked_envs:Masked-v0", "place": "method", "kind": "async"}
    assert len(Folder(trained(script, "--env-id simulators:same_step --eval-episodes 3", kwargs)).episodes()) > 10


@pytest.mark.parametrize("place", ["obs", "info"])
def test_the_observation_s_mask_comes_first_and_then_the_info_s(script, place, monkeypatch):
    monkeypatch.setattr(masked_envs.Masked, "action_masks", lambda env: 1 - env.mask(), raising=False)
    assert len(Folder(trained(script, MASKED, {"place": place})).episodes()) > 10


def test_the_entropy_counts_only_legal_actions(script):
    noise = "--init-log-std 0 --ladder-steps 0"
    run = Folder(trained(script, BATCH, noise, "--learning-rate 0 --lstm-size 4 --eval-episodes 3"))
    assert set(run.episodes()[:, 1]) == set(run.json("eval")["returns"]) == {4}
    assert run.chart("losses/entropy")[:, 1] == pytest.approx(np.log(2 * np.pi * np.e)), "that of the two Box entries"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--mask-actions", {"place": "nowhere"}], UsageError),
        ([{"fault": [1, 1, 1]}], UsageError),
        ([BATCH, {"transposed": True}], UsageError),
        ([BATCH, {"empty_at": 9}], EnvError),
        ([{"space": "multi", "fault": [1, 1, 0, 0, 0, 0, 1, 1, 1], "after": 9}], EnvError),
        ([{"fault": [0, -1e9, 0, 0, 0]}], EnvError),
        ([{"fault": None, "after": 9}], EnvError),
        (["--vectorization async", {"fault": [1] * 6, "after": 9}], EnvError),
    ],
)
def test_a_missing_or_bad_mask_stops_the_run(script, flags, error):
    with pytest.raises(error, match="mask"):
        trained(script, MASKED, *flags)
