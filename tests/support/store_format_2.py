"""How data/format-2.tar.xz was made. It needs the scripts of release 0.2.0, which is commit 2da85cf:

    git archive 2da85cf | tar -x -C RELEASE && cd RELEASE && PYTHONPATH=.:SUPPORT python SUPPORT/store_format_2.py

The archive appears in RELEASE. The one that is stored already stays as it was written.
"""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

RANDOM = "--env-id probes:Random-v0"
MASKED = "--env-id masked_envs:Masked-v0 --mask-actions"
PENDULUM = "--env-id Pendulum-v1"
PHASES = "--n-iteration 2 --e-auxiliary 1"
RUNS = {  # script, flags, --env-kwargs
    "ppo": ("ppo", "--env-id CartPole-v1 --total-timesteps 1024", {}),
    "ppg": ("ppg", f"{PENDULUM} {PHASES} --no-stagger", {"max_episode_steps": 10}),
    "a2c_gae": ("a2c_gae", f"{RANDOM} --eval-greedy", {"obs": "multi-discrete", "action": "multi-discrete"}),
    "two-ranks": ("ppo_multigpu", f"{RANDOM} --no-stagger --eval-greedy", {"action": "box"}),
    "masks": ("ppo", MASKED, {"space": "multi"}),
    "masks-in-obs": ("ppo", f"{MASKED} --no-stagger --eval-greedy", {"space": "mixed", "place": "obs"}),
    "mixed": ("ppo", f"{RANDOM} --no-stagger --action-momentum 0.5", {"action": "mixed"}),
    "lstm-nested": ("ppo", f"{RANDOM} --no-stagger --lstm-size 4", {"obs": "nested", "action": "box"}),
    "ppg-lstm": ("ppg", f"{PENDULUM} {PHASES} --no-stagger --lstm-size 4 --eval-greedy", {"max_episode_steps": 10}),
    "huge-discrete": ("ppo", "--env-id probes:Table-v0 --eval-greedy", {"n": 5000}),
    "simulator": (
        "ppo",
        "--env-id examples.point_mass:PointMass-v0 --preset robot --critic-obs wind --log-info terms",
        {"max_episode_steps": 10},
    ),
    "stagger": ("ppo", f"{PENDULUM} --stagger --eval-greedy", {"max_episode_steps": 10}),
    "best": ("ppo", f"{PENDULUM} --no-stagger --eval-interval 64 --eval-greedy", {"max_episode_steps": 10}),
}
COMMON = "--num-envs 8 --num-steps 8 --total-timesteps 256 --hidden-size 8 --learning-rate 2e-2 --eval-episodes 3"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
STEPS = 40


def map_leaves(function, tree):
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map_leaves(function, part) for part in tree)
    if tree is None or isinstance(tree, str | bool):
        return tree
    return function(tree)


def write_answers(folder, steps):
    """As tensors, which load without running any code."""
    torch.save(map_leaves(lambda x: torch.tensor(np.asarray(x)), steps), folder / "answers.pt")


def read_answers(folder):
    """A list of steps. Each has the policy's arguments, its greedy action, and whether an episode starts there."""
    return map_leaves(lambda x: x.numpy()[()], torch.load(folder / "answers.pt", weights_only=True))


def play(policy, args):
    env = gym.make(args["env_id"], **args["env_kwargs"])
    obs, info = env.reset(seed=0)
    start = True
    steps = []
    for _ in range(STEPS):
        arguments = {"obs": obs, "action_mask": info.get("action_mask")}
        action = policy(**arguments)
        steps.append({"start": start, "arguments": arguments, "action": action})
        obs, _, terminated, truncated, info = env.step(action)
        start = bool(terminated or truncated)
        if start:
            obs, info = env.reset()
            policy.reset()
    return steps


def play_batch(policy, args):
    envs = gym.make_vec(args["env_id"], 3, **args["env_kwargs"])
    obs, _ = envs.reset(seed=0)
    steps = []
    for index in range(STEPS):
        arguments = {"obs": obs, "batched": True}
        action = policy(**arguments)
        steps.append({"start": index == 0, "arguments": arguments, "action": action})
        obs = envs.step(action)[0]
    return steps


def store(name, folder):
    script, flags, kwargs = RUNS[name]
    launcher = f"python {TORCHRUN}" if script == "ppo_multigpu" else "python"
    command = shlex.split(f"{launcher} {script}.py {COMMON} {flags} --run-dir {folder}")
    environment = os.environ | {"PYTHON_EXEC": "python"}  # or config.json would hold its whole path
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run([*command, "--env-kwargs", json.dumps(kwargs)], check=True, env=environment)

    args = json.loads((folder / "config.json").read_text())["args"]
    player = play_batch if name == "simulator" else play
    for checkpoint in folder.rglob("checkpoint.pt"):  # best/ has one too
        policy = importlib.import_module(script).load_policy(checkpoint.parent)
        write_answers(checkpoint.parent, player(policy, args))

    (folder / ".lock").unlink(missing_ok=True)
    for events in folder.glob("events.*"):  # their names hold the host's
        events.rename(folder / ".".join([*events.name.split(".")[:4], "stored"]))


def pack(folder, path):
    """Archive what is in the folder, with no owners. data/format-1.tar.xz was packed in this way too."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    with tarfile.open(path, "w:xz") as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=anonymous)


if __name__ == "__main__":
    root = Path("format-2")
    for name in RUNS:
        store(name, root / name)
    (root / "scripts").mkdir()
    for script in "ppo.py", "ppo_multigpu.py", "ppg.py", "a2c_gae.py":
        shutil.copy(script, root / "scripts")
    pack(root, "format-2.tar.xz")
