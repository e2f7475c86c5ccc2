"""Policies as torch.distributions objects, built without the scripts' own formulas."""

import numpy as np
import torch
from gymnasium import spaces
from torch import distributions


def factors(agent, obs, memory, valid):
    """The policy as a list of independent distributions, one for each entry of an action."""
    outputs = []
    with agent.policy_layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        features = agent(obs, memory, valid)
        agent.policy(features[0] if isinstance(features, tuple) else features)
    raw, space = outputs[0], agent.head.space
    if isinstance(space, spaces.Box):
        return [distributions.Normal(raw[..., i], log_std.exp()) for i, log_std in enumerate(agent.head.log_std)]
    if isinstance(space, spaces.MultiBinary):
        counts = [2] * int(np.prod(space.shape))
    else:
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    logits = raw.unflatten(-1, (len(counts), -1))
    return [distributions.Categorical(logits=logits[..., i, :count]) for i, count in enumerate(counts)]


def log_prob_and_entropy(agent, batch):
    policy = factors(agent, batch.obs, batch.memory, batch.valid)
    return sum(p.log_prob(batch.actions[..., i]) for i, p in enumerate(policy)), sum(p.entropy() for p in policy)


def gradient(loss, agent):
    parts = torch.autograd.grad(loss, list(agent.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])
