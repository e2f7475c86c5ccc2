"""The charts that show whether a task's scales suit the agent."""

import torch

from onefile_rl.protocols import Agent, Args, Data


def scale_metrics(agent: Agent, rollout: Data, args: Args) -> dict[str, float]:
    """What rewards and observations are divided by, and the share of Box entries that were clipped."""
    metrics = {"scales/reward": agent.reward_scaler.scale.item()} if args.norm_reward else {}
    normalizers = [module for module in agent.modules() if hasattr(module, "observe")]
    if stds := [x.std.flatten() for x in normalizers if isinstance(getattr(x, "std", None), torch.Tensor)]:
        metrics["scales/obs_smallest"] = torch.cat(stds).min().item()
        metrics["scales/obs_largest"] = torch.cat(stds).max().item()
    if agent.actions.dims and rollout["valid"].any():
        is_clipped = agent.actions.overshoot(rollout["action"][rollout["valid"]]) != 0
        metrics["rollout/clipped_actions"] = is_clipped.float().mean().item()
    return metrics
