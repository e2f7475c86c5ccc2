"""Policies as torch.distributions objects, built without the scripts' own formulas."""

from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import distributions


def factors(agent, batch):
    """The policy as a list of independent distributions, one for each entry of an action."""
    outputs = []
    with agent.policy_layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        agent(batch)
    raw, space = outputs[0], agent.actions.space
    if isinstance(space, spaces.Box):
        return [distributions.Normal(raw[..., i], log_std.exp()) for i, log_std in enumerate(agent.head.log_std)]
    if isinstance(space, spaces.MultiBinary):
        counts = [2] * int(np.prod(space.shape))
    else:
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    logits = raw.unflatten(-1, (len(counts), -1))
    return [distributions.Categorical(logits=logits[..., i, :count]) for i, count in enumerate(counts)]


def log_prob_and_entropy(agent, batch):
    policy = factors(agent, batch)
    return sum(p.log_prob(batch["action"][..., i]) for i, p in enumerate(policy)), sum(p.entropy() for p in policy)


def gradient(loss, agent):
    parts = torch.autograd.grad(loss, list(agent.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def stepped(setup, loss_function, batch):
    """The gradient that the script's own gradient step takes, and the means that it charts."""
    args = replace(setup.args, max_grad_norm=0)
    batch = batch | {"valid_per_rank": batch["valid"].sum()}  # only ppo_multigpu.py reads this
    optimizer = torch.optim.SGD(setup.agent.parameters(), 0)
    charted = setup.module.gradient_step(loss_function, setup.agent, optimizer, batch, args)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in setup.agent.parameters()]
    return torch.cat([grad.flatten() for grad in grads]), setup.module.mean_losses([charted])
