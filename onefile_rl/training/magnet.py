"""--magnet: pulls the policy towards a slowly moving copy of itself (Perolat et al., 2021; Sokota et al., 2023).

Self-play otherwise circles round an equilibrium. The copy starts out random, so at first the pull acts as an entropy
bonus. As the copy follows, that fades where one move is best, and the pull only damps the circling.
"""

import copy
import math
from typing import Any

import torch
from torch.utils._pytree import tree_map

from onefile_rl.protocols import Data, Run

LAG = 0.25  # of the copy, as a share of the run


class Magnet:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.copy: Any = copy.deepcopy(run.agent).eval()
        self.step = run.global_step
        if "magnet" in run.progress:
            self.copy.load_state_dict(run.progress["magnet"])

    @torch.no_grad()
    def __call__(self, rollout: Data) -> Any:
        """A reward [T, N] for each move. Its mean is minus the KL from the copy, in units of the usual reward."""
        self.follow()
        steps = {key: rollout[key] for key in rollout.keys() & {"obs", "start", "last_action", "legal", "state"}}
        policy, _, _ = self.copy(tree_map(lambda x: x[: len(rollout["action"])], steps))
        log_ratio = (rollout["log_prob"] - policy.log_prob(rollout["action"])).clamp(-10, 10)
        # The largest so far, as a game that ends in draws still has its stakes.
        usual_reward = max(self.run.progress.get("usual_reward", 0), rollout["reward"].square().mean().sqrt().item())
        self.run.progress["usual_reward"] = usual_reward
        return -self.run.args.magnet * usual_reward * log_ratio * rollout["valid"]

    def follow(self) -> None:
        run = self.run
        share = -math.expm1(-(run.global_step - self.step) / (LAG * run.args.total_timesteps))
        self.step = run.global_step
        own = self.copy.state_dict()
        parameters = dict(self.copy.named_parameters())
        for key, x in run.agent.state_dict().items():
            own[key].copy_(own[key].lerp(x, share) if key in parameters else x)
        run.progress["magnet"] = {key: x.cpu() for key, x in own.items()}
