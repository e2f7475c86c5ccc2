"""Stores runs of this clone's scripts, with their policies' answers, for later releases to open.

    python tests/support/store_release.py

It writes tests/data/runs-VERSION.tar.xz, and never replaces one.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stored import DATA, RUN_FLAGS, STUDY_FLAGS, SWEEP_FLAGS, map_leaves, read_answers, unpacked

from onefile_rl.policy.export import import_script

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
SHORT = """--env-kwargs '{"max_episode_steps": 10}'"""
PENDULUM = f"--env-id Pendulum-v1 {SHORT}"
STEPS = 40


def cues(obs="vector", action="discrete"):
    return f"--env-id frozen_envs:FrozenCues-v0 --env-kwargs '{json.dumps({'obs': obs, 'action': action})}'"


RUNS = {  # the script or the recipe, and its flags
    "discrete": ("ppo", ""),
    "continuous": ("ppo", PENDULUM),
    "impala": ("ppo", f"{cues('picture')} --preset procgen --learning-rate 1e-3"),
    "nature": ("ppo", f"{cues('picture')} --preset atari --learning-rate 1e-3"),
    "robot": ("ppo", f"--env-id examples.point_mass:PointMass-v0 {SHORT} --preset robot --critic-obs wind"),
    "game": ("ppo", "--env-id frozen_envs:Team --critic-obs state"),
    "self-play": ("ppo", "--env-id pettingzoo.classic.tictactoe.tictactoe:env --total-timesteps 4096"),
    "masks-lstm": ("ppo", "--env-id frozen_envs:FrozenMasked-v0 --lstm-size 4"),
    "huge-discrete": ("ppo", cues("huge-discrete")),
    "critic-obs": ("ppo", f"{cues('dict', 'one-bound')} --critic-obs secret --action-momentum 0.5"),
    "float64": ("ppo", "--env-id frozen_envs:FrozenRare-v0 --damp-rare"),
    "simulator-state": ("ppo", "--env-id frozen_envs:FrozenCurriculum-v0"),
    "with-best": ("ppo", f"{PENDULUM} --eval-interval 128"),
    "new-budget": ("ppo", cues()),
    "unfinished": ("ppo", f"{cues()} --total-timesteps 32768 --checkpoint-interval 0"),
    "ppg-dual": ("ppg", f"{PENDULUM} --n-iteration 3 --e-auxiliary 1"),
    "ppg-detach": ("ppg", f"{cues(action='multi-discrete')} --n-iteration 4 --e-auxiliary 1 --arch detach"),
    "a2c": ("a2c_gae", f"{cues(action='box')} --average-reward-lr 0.1 --gamma 1 --no-norm-reward"),
    "two-ranks": ("ppo_multigpu", cues(action="box")),
    "gru": ("gru", f"{cues()} --lstm-size 4"),
    "transformer": ("transformer", f"{cues()} --lstm-size 8 --window 3 --memory-heads 2"),
}


def run(command):
    subprocess.run(shlex.split(command), check=True)


def train(name, script, flags):
    path = Path(f"scripts/{script}.py")
    if not path.exists():
        run(f"patch -so {path} scripts/ppo.py {ROOT}/recipes/{script}.patch")
    command = f"python {TORCHRUN * (script == 'ppo_multigpu')} {path} {RUN_FLAGS} {flags} --no-cuda --run-dir {name}"
    if name == "unfinished":
        stop_midway(command, Path(name, "episodes.csv"))
        command = f"python {path} --run-dir {name} --eval-only"
    run(command)
    if name == "new-budget":
        run(f"{command} --total-timesteps 1024")
    return path


def stop_midway(command, episodes):
    with subprocess.Popen(shlex.split(command)) as process:
        while process.poll() is None and not (episodes.exists() and episodes.read_text().count("\n") > 150):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 143


def launch(tool, flags):
    """The tools record the interpreter's whole path, so they are told a short one."""
    program = f"import sys; from onefile_rl.launch.{tool} import main; sys.executable = 'python'; sys.exit(main())"
    run(f"python -c {shlex.quote(program)} {flags} -- scripts/ppo.py {RUN_FLAGS}")


def answer(policy, start, **arguments):
    """The value comes first, as acting moves the memory on."""
    if start:
        policy.reset()
    value = policy.value(arguments["obs"], batched=arguments.get("batched", False))
    return {"start": start, "arguments": arguments, "value": value, "action": policy(**arguments)}


def play(policy):
    env = gym.make(policy.args.env_id, **policy.args.env_kwargs)
    obs, info = env.reset(seed=0)
    start = True
    for _ in range(STEPS):
        yield (step := answer(policy, start, obs=obs, action_mask=info.get("action_mask")))
        obs, _, terminated, truncated, info = env.step(step["action"])
        if start := bool(terminated or truncated):
            obs, info = env.reset()


def play_batch(policy):
    envs = gym.make_vec(policy.args.env_id, 3, **policy.args.env_kwargs)
    obs, _ = envs.reset(seed=0)
    for index in range(STEPS):
        yield (step := answer(policy, index == 0, obs=obs, batched=True))
        obs = envs.step(step["action"])[0]


def ask_as_before(name):
    """For a game: on the observations that the first archive of it holds."""
    steps = read_answers(unpacked("runs-0.3.0") / name)
    return lambda policy: (answer(policy, step["start"], **step["arguments"]) for step in steps)


def write_answers(folder, script):
    players = {"robot": play_batch, "simulator-state": play_batch}
    players |= {name: ask_as_before(name) for name in ("game", "self-play")}
    for checkpoint in folder.rglob("checkpoint.pt"):
        steps = list(players.get(folder.name, play)(import_script(script).load_policy(checkpoint.parent)))
        torch.save(map_leaves(lambda x: torch.tensor(np.asarray(x)), steps), checkpoint.with_name("answers.pt"))


def pack(path):
    def anonymous(member):
        if member.name.endswith(".lock"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    for events in list(Path().rglob("events.*")):  # their names hold the host's
        events.rename(events.with_name(".".join([*events.name.split(".")[:4], "stored"])))
    with tarfile.open(path, "x:xz") as archive:
        for child in sorted(Path().iterdir()):
            archive.add(child, filter=anonymous)


def store():
    shutil.copy(unpacked("runs-0.3.0") / "frozen_envs.py", ".")
    Path("scripts").mkdir()
    for script in ROOT.glob("*.py"):
        shutil.copy(script, "scripts")
    for name, (script, flags) in RUNS.items():
        write_answers(Path(name), train(name, script, flags))
    launch("sweep", SWEEP_FLAGS)
    launch("tune", STUDY_FLAGS)


if __name__ == "__main__":
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as configuration:
        os.environ.update(PYTHON_EXEC="python", GLOO_SOCKET_IFNAME="lo", PYTHONDONTWRITEBYTECODE="1")
        os.environ.update(PYTHONPATH=str(ROOT), XDG_CONFIG_HOME=configuration)  # a key that nobody keeps
        sys.path += [folder, str(ROOT)]
        os.chdir(folder)
        store()
        pack(DATA / f"runs-{version}.tar.xz")
