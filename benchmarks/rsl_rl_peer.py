"""mjlab's own trainer with its own settings, on one thread: `rsl_rl_peer.py TASK SEED NUM_ENVS STEPS FOLDER`."""

import json
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg


class Recorded(RslRlVecEnvWrapper):
    """Keeps whole episodes as our scripts do. The first of each environment starts at a random age, and is left out."""

    def begin(self) -> None:
        self.scores, self.lengths = torch.full((2, self.num_envs), torch.nan, dtype=torch.float64)
        self.steps, self.rows, self.start = 0, ["global_step,return,length,seconds"], time.perf_counter()

    def step(self, actions: torch.Tensor) -> Any:
        _, rewards, dones, _ = result = super().step(actions)
        self.scores, self.lengths, self.steps = self.scores + rewards, self.lengths + 1, self.steps + self.num_envs
        for i in dones.nonzero().flatten().tolist():
            if not self.scores[i].isnan():
                self.rows.append(f"{self.steps},{self.scores[i]},{self.lengths[i]},{time.perf_counter() - self.start}")
            self.scores[i] = self.lengths[i] = 0
        return result


def main(task: str, seed: int, num_envs: int, steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    cfg, settings = load_env_cfg(task), load_rl_cfg(task)
    cfg.scene.num_envs, cfg.seed, settings.seed, settings.logger = num_envs, seed, seed, "tensorboard"
    envs = Recorded(ManagerBasedRlEnv(cfg, "cpu"))
    runner = MjlabOnPolicyRunner(envs, asdict(settings), str(folder), "cpu")
    envs.begin()
    runner.learn(math.ceil(steps / num_envs / settings.num_steps_per_env), init_at_random_ep_len=True)
    (folder / "episodes.csv").write_text("\n".join(envs.rows))
    (folder / "summary.json").write_text(json.dumps({"sps": envs.steps / (time.perf_counter() - envs.start)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
