"""Checks that need to look inside several ranks. test_ranks.py launches this under torchrun."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from copies import PLAIN
from harness import CLEANUP, Setup, words
from reference import gradient

import ppo
import ppo_multigpu as multi

ranks = multi.ranks
RANK, WORLD_SIZE = ranks.rank, ranks.size
RUN = SimpleNamespace(threads=multi.Threads(), signal=0, compiled=lambda function: function)


def own_share(*flags):
    """Every rank collects the same 12 environments alone, with ppo.py, and keeps its own."""
    setup = Setup(PLAIN, "--env-id probes:Random-v0 --num-envs 12 --ent-coef 0.1", *flags)
    steps = 2 if RANK == 0 else None  # as if rank 0 had been cut short
    batch = ppo.tree_map(lambda x: x.chunk(WORLD_SIZE, 1)[RANK][:steps], setup.batch())
    setup.perturb(0.02)
    CLEANUP.close()
    return setup.agent, batch, setup.args


def update_on(agent, optimizer, batch, args):
    with mock.patch.object(multi, "make_batch", return_value=batch):
        return multi.update(agent, optimizer, None, None, args, RUN)[1]


def assert_equal_on_all_ranks(agent):
    for weights in ranks.gather(agent.state_dict()):
        torch.testing.assert_close(weights, agent.state_dict(), rtol=0, atol=0)


def check_the_gradient_is_that_of_the_joined_batch(lstm_size, obs, action):
    agent, batch, args = own_share(f"--lstm-size {lstm_size}", {"obs": obs, "action": action})
    args, counts = replace(args, max_grad_norm=0), []
    for part in multi.minibatches(batch, args):
        parts = ranks.gather(dict(part))
        part["advantage"] = multi.standardize(part["advantage"], part["valid"])
        multi.gradient_step(multi.ppo_loss, agent, torch.optim.SGD(agent.parameters(), 0), part, args, RUN)

        counts.append({int(each["valid"].sum()) for each in parts})
        raw = torch.cat([each["advantage"][each["valid"]] for each in parts])
        parts = [each | {"advantage": (each["advantage"] - raw.mean()) / raw.std(correction=0)} for each in parts]
        joined = torch.cat([ppo.ppo_loss(agent, each, args)[0][each["valid"]] for each in parts])
        expected = gradient(joined.mean(), agent)
        actual = torch.cat([p.grad.flatten() for p in agent.parameters()])
        assert (actual - expected).norm() < 1e-5 * expected.norm()
    assert max(map(len, counts)) > 1, "the ranks' shares are always equal, so their weights go untested"


def check_a_kl_stop_on_one_rank_stops_all():
    agent, batch, args = own_share("--target-kl 0.1 --update-epochs 5 --learning-rate 1e-6")
    batch["log_prob"].add_(2.0 * (RANK == 1))
    optimizer = torch.optim.Adam(agent.parameters(), 1e-6)
    update_on(agent, optimizer, batch, args)
    assert optimizer.state_dict()["state"][0]["step"] == 2
    assert_equal_on_all_ranks(agent)


def check_a_rank_too_short_to_fill_every_minibatch():
    agent, batch, args = own_share("--num-minibatches 16", {"obs": "nested"})
    assert RANK > 0 or batch["valid"].numel() < 16
    losses = update_on(agent, torch.optim.Adam(agent.parameters()), batch, args)
    assert all(map(math.isfinite, losses.values())) and ranks.gather(losses) == [losses] * WORLD_SIZE
    assert_equal_on_all_ranks(agent)


def check_training_with_unreached_layers():
    class Edited(multi.Agent):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.unused, self.rare = (torch.nn.Parameter(torch.tensor(1.0 + RANK)) for _ in range(2))
            agents.append(self)

        def values(self, *inputs):
            return {"value": super().values(*inputs)["value"] + (self.rare if RANK == 1 else 0)}

    agents, multi.Agent = [], Edited
    flags = "--env-id probes:Random-v0 --local-num-envs 2 --num-steps 8 --num-minibatches 2 --total-timesteps 200"
    flags += " --recompute-adv"
    multi.train(multi.parse_args(words([flags, "--eval-episodes 0 --lstm-size 4 --no-cuda", {"obs": "nested"}])))
    assert_equal_on_all_ranks(agents[0])
    assert agents[0].unused == 1 and agents[0].rare != 1


def check_fused_adam_gets_gradients_in_its_layout():
    torch.manual_seed(0)
    weight, grad = torch.randn(2, 4, 3, 2, 2).unbind()
    weight = weight.contiguous(memory_format=torch.channels_last).requires_grad_()
    expected = weight.detach() - 0.1 * grad.sign()
    if RANK == 0:
        (weight * grad).sum().backward()
    multi.sum_gradients([weight], RUN)
    torch.optim.Adam([weight], 0.1, fused=True).step()
    torch.testing.assert_close(weight.detach(), expected)


def check_statistics_are_those_of_all_ranks():
    data = torch.arange(24.0).view(12, 2).where(torch.arange(12).unsqueeze(-1) < 3, 0)
    shared, alone = multi.Normalizer(2, damp_rare=True), ppo.Normalizer(2, damp_rare=True)
    shared.add(data.chunk(WORLD_SIZE)[RANK])
    shared.add(data[: 5 if RANK == 1 else 0])  # the other ranks have no valid step
    alone.add(torch.cat([data, data[:5]]))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict(), rtol=1e-5, atol=1e-5)


if __name__ == "__main__":
    ranks.connect(multi.Args())
    check_the_gradient_is_that_of_the_joined_batch(0, "nested", "multi-discrete")
    check_the_gradient_is_that_of_the_joined_batch(4, "matrix", "box")
    check_a_kl_stop_on_one_rank_stops_all()
    check_a_rank_too_short_to_fill_every_minibatch()
    check_fused_adam_gets_gradients_in_its_layout()
    check_statistics_are_those_of_all_ranks()
    check_training_with_unreached_layers()
    print(f"rank {RANK} passed")
