"""Policies as torch.distributions objects, built without the scripts' own formulas."""

from dataclasses import replace

import numpy as np
import torch
from gymnasium import spaces
from torch import distributions


def parts(space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [x for part in (space.values() if isinstance(space, spaces.Dict) else space) for x in parts(part)]
    return [space]


def option_counts(space):
    """Of each discrete choice in a space."""
    discrete = [x for x in parts(space) if not isinstance(x, spaces.Box)]
    sizes = [np.full(x.shape, x.n if isinstance(x, spaces.Discrete) else getattr(x, "nvec", 2)) for x in discrete]
    return [int(count) for each in sizes for count in each.flat]


def factors(agent, batch):
    """The policy as a list of independent distributions, one for each entry of an action."""
    outputs = []
    with agent.policy_layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        agent(batch)
    raw, counts, result = outputs[0], option_counts(agent.actions.space), []
    for i, count in enumerate(counts):
        logits = raw[..., i * max(counts) :][..., :count]
        if "legal" in batch:
            logits = logits.masked_fill(~batch["legal"][..., i, :count], -torch.inf)
        result.append(distributions.Categorical(logits=logits))
    for log_stds in agent.head.parameters():
        boldness = batch["obs"].get("boldness", torch.zeros(1)).squeeze(-1)
        for i in range(-len(log_stds), 0):
            push = torch.where(batch["start"], 0, batch["last_action"][..., i].clamp(-3, 3))
            result.append(distributions.Normal(raw[..., i] + boldness * push, (log_stds[i] + boldness).exp()))
    return result


def log_prob_and_entropy(agent, batch):
    policy = factors(agent, batch)
    return sum(p.log_prob(batch["action"][..., i]) for i, p in enumerate(policy)), sum(p.entropy() for p in policy)


def gradient(loss, agent):
    parts = torch.autograd.grad(loss, list(agent.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def stepped(setup, loss_function, batch):
    """The gradient that the script's own gradient step takes, and the means that it charts."""
    args = replace(setup.args, max_grad_norm=0)
    batch = batch | {"weight": batch["valid"] / batch["valid"].sum()}  # only ppo_multigpu.py reads this
    optimizer = torch.optim.SGD(setup.agent.parameters(), 0)
    run = [setup.run] if hasattr(setup.module, "ranks") else []
    charted = setup.module.gradient_step(loss_function, setup.agent, optimizer, batch, args, *run)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in setup.agent.parameters()]
    return torch.cat([grad.flatten() for grad in grads]), setup.module.mean_losses([charted])
