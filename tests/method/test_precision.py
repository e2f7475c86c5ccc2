"""The faster arithmetic on a CPU gives the numbers of plain float32, or is kept to where rounding does no harm."""

import pytest
import torch
from harness import Setup, every_script
from in_process import train

pytestmark = pytest.mark.scripts("ppo")
RANDOM = "--env-id probes:Random-v0"


def dtypes_of_convs(agent, batch):
    seen = set()
    for conv in (x for x in agent.modules() if isinstance(x, torch.nn.Conv2d)):
        conv.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    agent(batch)
    return seen


@every_script
@pytest.mark.parametrize(
    ("action", "flags", "has_bf16", "expected"),
    [
        ("discrete", "", True, torch.bfloat16),
        ("discrete", "", False, torch.float32),
        ("discrete", "--no-bf16", True, torch.float32),
        ("discrete", "--encoder impala", True, torch.float32),
        ("box", "", True, torch.float32),
        ("mixed", "", True, torch.float32),
    ],
)
def test_only_a_discrete_policy_trains_its_cnn_in_bfloat16(script, monkeypatch, action, flags, has_bf16, expected):
    monkeypatch.setattr(script.module, "HAS_BF16", has_bf16)
    setup = Setup(script, RANDOM, flags, {"obs": "picture", "action": action})
    batch = setup.batch()
    assert dtypes_of_convs(setup.agent, batch) == {expected}
    assert dtypes_of_convs(setup.agent.eval(), batch) == {torch.float32}
    assert {x.dtype for x in (batch["log_prob"], batch["value"], *setup.agent.parameters())} == {torch.float32}


def test_the_gradient_in_bfloat16_points_as_that_in_float32(script, monkeypatch):
    monkeypatch.setattr(script.module, "HAS_BF16", True)
    setup = Setup(script, RANDOM, {"obs": "picture", "action": "discrete"})
    batch, gradients = setup.batch(), []
    for is_training in True, False:
        loss, _ = script.module.ppo_loss(setup.agent.train(is_training), batch, setup.args)
        grads = torch.autograd.grad(loss[batch["valid"]].mean(), list(setup.agent.encoder.parameters()))
        gradients.append(torch.cat([x.flatten() for x in grads]))
    assert not torch.equal(*gradients) and torch.cosine_similarity(*gradients, dim=0) > 0.98


def test_a_wide_continuous_policy_learns_the_same_with_either_matrix_library(script, monkeypatch):
    before, runs = torch.backends.mkldnn.matmul.fp32_precision, []
    for is_amd in True, False:
        monkeypatch.setattr(script.module, "IS_AMD", is_amd)
        size = "--num-envs 16 --num-steps 32 --total-timesteps 500 --update-epochs 1 --activation tanh"
        runs.append(train(script, "--env-id Pendulum-v1 --init-log-std -4 --learning-rate 0", size))
    for tag in "losses/value_loss", "losses/grad_norm":
        assert runs[0].chart(tag) == pytest.approx(runs[1].chart(tag), rel=1e-4)
    assert runs[0].chart("losses/approx_kl")[0, 1] < 1e-7
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_tanh_of_a_large_batch(script, monkeypatch):
    monkeypatch.setattr(script.module, "IS_AMD", True)
    x = torch.cat([torch.linspace(-20, 20, 50_000), torch.tensor([0, 1e30, -1e30])]).requires_grad_()
    ours, exact = script.module.Tanh()(x), x.double().tanh()
    torch.testing.assert_close(ours, exact.float(), atol=3e-7, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, exact)), atol=6e-7, rtol=0)


@pytest.mark.parametrize("options", [5, 500])
def test_masked_choices_have_torch_s_entropy_and_are_drawn_as_often_as_they_should_be(script, options):
    logits = torch.full((options,), -1e9).index_copy(0, torch.tensor([1, 2, 4]), torch.tensor([0.5, -2.0, 1.0]))
    exact = torch.distributions.Categorical(logits=logits)
    policy = script.module.Categorical(logits.log_softmax(-1).expand(10_000, 1, -1))
    torch.testing.assert_close(policy.entropy()[0], exact.entropy())
    with script.module.seeded(1):
        shares = policy.sample().flatten().bincount(minlength=options) / 10_000
    assert torch.equal(shares > 0, exact.probs > 0) and (shares - exact.probs).abs().max() < 0.02
