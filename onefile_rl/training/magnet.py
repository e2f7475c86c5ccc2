"""--magnet: pulls the policy towards a slowly moving copy of itself (Perolat et al., 2021; Sokota et al., 2023).

Self-play otherwise circles round an equilibrium. The copy starts out random, so the pull acts as an entropy bonus.
As the copy follows, that fades where one move is best, and the pull only damps the circling.
"""

import copy
import math
from typing import Any

import torch
from torch.utils._pytree import tree_map

from onefile_rl.errors import UsageError
from onefile_rl.protocols import Data, Run

LAG = 0.2  # of the copy, as a share of the run

AMONG_PARTNERS = 0.4  # of the pull; all of it would keep them from agreeing on a convention


class Magnet:
    def __init__(self, run: Run) -> None:
        if run.args.clip_reward:
            raise UsageError("--clip-reward would make the magnet's pull as large as a win: add --magnet 0")
        self.run = run
        self.copy: Any = copy.deepcopy(run.agent).eval()
        self.saved: Data = run.progress.setdefault("magnet", {"step": 0, "reward_spread": 0.0})
        if "weights" in self.saved:
            self.copy.load_state_dict(self.saved["weights"])

    @torch.no_grad()
    def __call__(self, rollout: Data) -> Any:
        """A reward [T, N] for each move. Its mean is minus the KL from the copy, in units of the rewards' spread."""
        run, saved = self.run, self.saved
        # The largest so far, as a game that ends in draws still has its stakes.
        saved["reward_spread"] = max(saved["reward_spread"], reward_spread(rollout))

        if not run.progress.get("are_rivals"):  # they circle little, so a fading pull towards random play is enough
            pull = AMONG_PARTNERS * run.args.magnet * (1 - run.global_step / run.args.total_timesteps)
            return -pull * saved["reward_spread"] * rollout["log_prob"] * rollout["valid"]

        self.follow()
        steps = {key: rollout[key] for key in rollout.keys() & {"obs", "start", "last_action", "legal", "state"}}
        policy, _, _ = self.copy(tree_map(lambda x: x[: len(rollout["action"])], steps))
        log_ratio = (rollout["log_prob"] - policy.log_prob(rollout["action"])).clamp(-10, 10)
        return -run.args.magnet * saved["reward_spread"] * log_ratio * rollout["valid"]

    def follow(self) -> None:
        """A running average of the weights, with the agent's present statistics."""
        run = self.run
        lag = LAG * run.args.total_timesteps
        share = -math.expm1(-(run.global_step - self.saved["step"]) / lag)
        own, parameters = self.copy.state_dict(), dict(self.copy.named_parameters())
        for key, x in run.agent.state_dict().items():
            own[key].copy_(own[key].lerp(x, share) if key in parameters else x)
        self.saved.update(step=run.global_step, weights={key: x.cpu() for key, x in own.items()})


def reward_spread(rollout: Data) -> float:
    """The standard deviation of the rewards, with final steps and other steps each centred on their own mean."""
    rewards, ended = rollout["reward"], rollout["ended"]
    kinds = rewards[ended], rewards[rollout["valid"] & ~ended]
    return torch.cat([x - x.mean() for x in kinds]).square().mean().nan_to_num().sqrt().item()
