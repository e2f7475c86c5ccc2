"""How the runs in data/format-1.tar.xz that have an answers.npz were made. It needs the scripts of commit 70b1d49:

    git archive 70b1d49 | tar -x -C RELEASE && cd RELEASE && PYTHONPATH=.:TESTS python TESTS/store_format_1.py

The runs appear in RELEASE/format-1. Those that are stored already stay as they were written.
"""

import importlib
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

PHASES = "--n-iteration 2 --e-auxiliary 1"
RUNS = {  # script, observations, actions, flags
    "ppo-box": ("ppo", "four-axes", "box", ""),
    "ppo-lstm-box": ("ppo", "matrix", "box", "--lstm-size 11"),  # both of its weight matrices have one shape
    "ppo-lstm-dict": ("ppo", "nested", "multi-discrete", "--lstm-size 4"),
    "ppo-small": ("ppo", "bool-grid", "multi-binary", ""),
    "ppo-nature": ("ppo", "picture", "discrete", "--learning-rate 1e-3"),
    "ppo-impala": ("ppo", "grid", "integer-box", "--encoder impala --learning-rate 1e-3"),
    "ppg-dual-lstm": ("ppg", "nested", "box", f"{PHASES} --lstm-size 4"),
    "ppg-detach": ("ppg", "multi-discrete", "multi-discrete", f"{PHASES} --arch detach"),
    "a2c-lstm": ("a2c_gae", "discrete", "discrete", "--lstm-size 4"),
    "two-ranks": ("ppo_multigpu", "matrix", "multi-discrete", "--lstm-size 4"),
}
COMMON = "--env-id probes:Random-v0 --num-envs 8 --num-steps 8 --total-timesteps 256 --hidden-size 8"
COMMON += " --learning-rate 2e-2 --eval-episodes 3 --eval-greedy"


@torch.no_grad()
def answers(module, folder):
    """Three greedy episodes on fixed observations, and the names of the weights in the optimisers' order."""
    args = module.parse_args(["--run-dir", str(folder)])
    agent = module.make_agent(args)
    module.Run(args, agent)
    space = module.env_spaces(args)[0]
    space.seed(0)
    observations = json.dumps(space.to_jsonable([space.sample() for _ in range(15)])).encode()
    kwargs = args.env_kwargs | {"observations": observations}
    envs, values, entropies = module.make_envs(replace(args, env_id="probes:Playback-v0"), [1], kwargs), [], []
    for _ in range(3):
        obs, memory = envs.reset()[0], torch.zeros(1, agent.memory_size)
        for _ in range(4):
            tensors = {key: torch.tensor(x.copy()) for key, x in agent.encoder.arrays(obs).items()}
            action, features, memory = agent.act(tensors, memory, agent.head.noise(1).zero_())
            for_policy, for_value = features.chunk(2, -1) if module.__name__ == "ppg" else (features, features)
            values.append(agent.value(for_value).item())
            entropies.append(agent.head.entropy(agent.policy(for_policy)).item())
            obs = envs.step(agent.head.to_env(action))[0]
    actions, weights = envs.get_attr("actions")[0], [name for name, _ in agent.named_parameters()]
    return dict(observations=observations, actions=actions, values=values, entropies=entropies, weights=weights)


if __name__ == "__main__":
    for name, (script, obs, action, flags) in RUNS.items():
        folder, ranks = Path("format-1", name), "-m torch.distributed.run --standalone --local-addr 127.0.0.1"
        launcher = f"python {ranks} --nproc-per-node 2" if script == "ppo_multigpu" else "python"
        command = f"{launcher} {script}.py {COMMON} {flags} --run-dir {folder} --env-kwargs".split()
        environment = os.environ | {"PYTHON_EXEC": "python"}  # or config.json would hold its whole path
        subprocess.run([*command, json.dumps({"obs": obs, "action": action})], check=True, env=environment)
        np.savez_compressed(folder / "answers.npz", **answers(importlib.import_module(script), folder))
        (folder / ".lock").unlink(missing_ok=True)
        for events in folder.glob("events.*"):  # their names hold the host's
            events.rename(folder / ".".join([*events.name.split(".")[:4], "stored"]))
