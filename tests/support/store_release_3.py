"""How data/runs-0.3.0.tar.xz was made. It needs release 0.3.0, which is commit 0445670, and commit 70b1d49 as OLD:

    git archive 0445670 | tar -x -C RELEASE && git archive 70b1d49 | tar -x -C OLD
    cd EMPTY && PYTHONPATH=RELEASE:RELEASE/tests/support python -P SUPPORT/store_release_3.py RELEASE OLD

Give whole paths. The archive appears in EMPTY. The one that is stored already stays as it was written.
"""

import functools
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from store_format_2 import PHASES, STEPS, TORCHRUN, pack, write_answers

import onefile_rl

COMMON = "--num-envs 8 --num-steps 8 --total-timesteps 512 --hidden-size 8 --learning-rate 2e-2"
COMMON += " --eval-episodes 3 --eval-greedy"
CARTPOLE = "--env-id CartPole-v1"
PENDULUM = """--env-id Pendulum-v1 --env-kwargs '{"max_episode_steps": 10}'"""
MASKED = "--env-id frozen_envs:FrozenMasked-v0"
TOOLS = {
    "sweep": "--out sweep --seeds 1 2 --grid clip-coef=0.1,0.3 --jobs 1",
    "tune": "--out study --trials 8 --seeds 1 2 --reruns 2 --space ent-coef=1e-3:1e-1:log gamma=0.9,0.99 --jobs 1",
}


def cues(obs="vector", action="discrete"):
    return f"--env-id frozen_envs:FrozenCues-v0 --env-kwargs '{json.dumps({'obs': obs, 'action': action})}'"


class Run(NamedTuple):
    covers: str
    flags: str
    script: str = "ppo.py"
    recipe: str | None = None


RUNS = {
    "discrete": Run("the discrete preset", f"{CARTPOLE} --total-timesteps 1024"),
    "continuous": Run("the continuous preset", PENDULUM),
    "atari": Run(
        "the atari preset, on a real game",
        """--env-id ALE/Pong-v5 --env-kwargs '{"max_episode_steps": 100}'"""
        " --hidden-size 6 --learning-rate 3e-4 --total-timesteps 1024 --seed 8",  # most seeds give only one action
    ),
    "procgen": Run(
        "the procgen preset and its IMPALA CNN, on plain pictures",
        f"{cues('picture')} --preset procgen --learning-rate 1e-3 --total-timesteps 2048",
    ),
    "robot": Run(
        "the robot preset, on a batched simulator",
        """--env-id examples.point_mass:PointMass-v0 --env-kwargs '{"max_episode_steps": 10}'"""
        " --preset robot --critic-obs wind --log-info terms",
    ),
    "game": Run("the game preset, on a simultaneous game", "--env-id frozen_envs:Team --critic-obs state"),
    "self-play": Run(
        "a self-play pool of three opponents",
        "--env-id pettingzoo.classic.tictactoe.tictactoe:env --mask-actions --num-steps 64 --total-timesteps 22000",
    ),
    "ppg-dual": Run("PPG with two networks, and its continuous preset", f"{PENDULUM} {PHASES}", "ppg.py"),
    "ppg-detach": Run("PPG with a detached head", f"{cues(action='multi-discrete')} {PHASES} --arch detach", "ppg.py"),
    "a2c": Run("A2C", cues(), "a2c_gae.py"),
    "a2c-average-reward": Run(
        "A2C with a reward rate, and its continuous preset",
        f"{cues(action='box')} --average-reward-lr 0.1 --gamma 1 --no-norm-reward",
        "a2c_gae.py",
    ),
    "two-ranks": Run("two ranks", cues(action="box"), "ppo_multigpu.py"),
    "damp-rare": Run("float64 features that are mostly 0", "--env-id frozen_envs:FrozenRare-v0 --damp-rare"),
    "linear-std": Run("a deviation that is learned without its log", f"{cues(action='box')} --linear-std"),
    "masks-lstm": Run("masks with an LSTM", f"{MASKED} --mask-actions --lstm-size 4"),
    "mask-unused": Run("a mask that is offered and not used", f"""{MASKED} --env-kwargs '{{"strict": false}}'"""),
    "huge-discrete": Run("a huge Discrete observation", cues("huge-discrete")),
    "huge-entry": Run("a MultiDiscrete observation with a huge entry", cues("huge-entry")),
    "mlp-on-image": Run("no CNN on an image with its channels first", f"{cues('grid')} --encoder mlp"),
    "critic-obs": Run("a nested Dict with a key for the critic alone", f"{cues('dict')} --critic-obs secret"),
    "one-bound": Run("Box actions with one bound", cues(action="one-bound")),
    "simulator-state": Run("a simulator with a state_dict", "--env-id frozen_envs:FrozenCurriculum-v0"),
    "with-best": Run("best/ and evals.csv", f"{PENDULUM} --eval-interval 128"),
    "new-budget": Run("a budget that was raised from 512 to 1,024", cues()),
    "unfinished": Run("a run that SIGTERM stopped", f"{cues()} --total-timesteps 8192 --checkpoint-interval 0"),
    "format-1-continued": Run("ppo-lstm-box of format-1.tar.xz, continued by 0.3.0; it names probes:Random-v0", ""),
    "old-spaces": Run(
        "format 1, on spaces that 0.1.0 read otherwise",
        f"{cues('changed', 'one-bound')} --hidden-size 4 --learning-rate 2e-3",
    ),
    "old-spaces-continued": Run("old-spaces, continued by 0.3.0", ""),
    "gru": Run("a GRU", f"{cues()} --lstm-size 4", "my_ppo.py", "gru"),
    "transformer": Run(
        "a transformer", f"{cues()} --lstm-size 8 --window 3 --memory-heads 2", "my_ppo.py", "transformer"
    ),
    "entity-encoder": Run(
        "attention over entities",
        "--env-id examples.forage:Forage --entity-size 8 --total-timesteps 1024",
        "my_ppo.py",
        "entity-encoder",
    ),
}


def run(command):
    subprocess.run(shlex.split(command), check=True)


def train(name, release, old):
    _, flags, script, recipe = RUNS[name]
    flags = f"{COMMON} {flags} --run-dir {name}"
    if recipe:
        run(f"patch -o my_ppo.py scripts/ppo.py recipes/{recipe}.patch")
        run(f"python my_ppo.py {flags}")
        Path("my_ppo.py").unlink()
    elif name == "old-spaces":
        shutil.copy(old / "ppo.py", "ppo.py")
        run(f"python ppo.py {flags}")
        Path("ppo.py").unlink()
    elif name == "old-spaces-continued":
        shutil.copytree("old-spaces", name, ignore=shutil.ignore_patterns("answers.pt"))
    elif name == "format-1-continued":
        with tarfile.open(release / "tests/data/format-1.tar.xz") as archive:
            archive.extractall("../format-1", filter="data")
        shutil.copytree("../format-1/ppo-lstm-box", name, ignore=shutil.ignore_patterns("answers.npz"))
    elif name == "unfinished":
        stop_midway(f"python scripts/{script} {flags}", Path(name, "episodes.csv"))
        run(f"python scripts/{script} --run-dir {name} --eval-only")
    else:
        run(f"python {TORCHRUN if script == 'ppo_multigpu.py' else ''} scripts/{script} {flags}")
    if name == "new-budget" or name.endswith("-continued"):
        run(f"python scripts/{script} --run-dir {name} --total-timesteps 1024")


def stop_midway(command, episodes):
    with subprocess.Popen(shlex.split(command)) as process:
        while process.poll() is None and not (episodes.exists() and episodes.read_text().count("\n") > 150):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 143


def launch(tool):
    """The tools record the interpreter's whole path, so they are told a short one."""
    program = f"import sys; from onefile_rl.launch.{tool} import main; sys.executable = 'python'; sys.exit(main())"
    run(f"python -c {shlex.quote(program)} {TOOLS[tool]} -- scripts/ppo.py {CARTPOLE} {COMMON}")


@functools.cache
def import_script(path):
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def answer(policy, start, **arguments):
    """The value and the entropy come first, as acting moves the memory on."""
    if start:
        policy.reset()
    value = policy.value(arguments["obs"], batched=arguments.get("batched", False))
    entropy = policy.distribution(**arguments).entropy().detach()
    return {"start": start, "arguments": arguments, "value": value, "entropy": entropy, "action": policy(**arguments)}


def play(policy):
    env = policy.script.make_env(policy.args)
    obs, info = env.reset(seed=0)
    start = True
    for _ in range(STEPS):
        mask = info["action_mask"] if policy.args.mask_actions else None
        yield (step := answer(policy, start, obs=obs, action_mask=mask))
        obs, _, terminated, truncated, info = env.step(step["action"])
        if start := bool(terminated or truncated):
            obs, info = env.reset()


def play_batch(policy):
    envs = gym.make_vec(policy.args.env_id, 3, **policy.args.env_kwargs)
    obs, _ = envs.reset(seed=0)
    for index in range(STEPS):
        yield (step := answer(policy, index == 0, obs=obs, batched=True))
        obs = envs.step(step["action"])[0]


def play_atari(policy):
    """A stack of frames from each of several games, as those of one game look too alike to change the action."""
    for game in "Breakout", "Pong", "Seaquest", "SpaceInvaders", "Freeway", "Boxing", "MsPacman", "Skiing":
        with ExitStack() as cleanup:
            envs = policy.script.open_vector(replace(policy.args, env_id=f"ALE/{game}-v5"), [1], cleanup)
            envs.reset()
            for _ in range(20):
                obs = envs.step(np.array([1]))[0]
            yield answer(policy, True, obs=obs[0].copy(), action_mask=None)


def play_team(policy):
    """What the first agent sees for a game, then the second, and so on."""
    env = importlib.import_module("frozen_envs").Team()
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        index = seed % 3
        agent = env.possible_agents[index]
        while agent in env.agents:
            seen = {"observation": obs[agent], "agent": index, "state": env.state()}
            yield (step := answer(policy, env.t == 0, obs=seen, action_mask=None))
            obs = env.step(dict.fromkeys(env.agents, step["action"]))[0]


def play_turns(policy):
    """Both seats, in random play."""
    env = importlib.import_module("pettingzoo.classic.tictactoe.tictactoe").env()
    generator = np.random.default_rng(0)
    for seed in range(5):
        env.reset(seed=seed)
        while not any(env.terminations.values()):
            obs = env.last()[0]
            yield answer(policy, bool(obs["action_mask"].all()), obs=obs, action_mask=None)
            env.step(generator.choice(np.flatnonzero(obs["action_mask"])))


PLAYERS = {
    "atari": play_atari,
    "robot": play_batch,
    "simulator-state": play_batch,
    "game": play_team,
    "self-play": play_turns,
}


def finish(folder, script):
    for checkpoint in folder.rglob("checkpoint.pt"):
        policy = import_script(script).load_policy(checkpoint.parent)
        write_answers(checkpoint.parent, list(PLAYERS.get(folder.name, play)(policy)))
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for events in folder.rglob("events.*"):  # their names hold the host's
        events.rename(events.with_name(".".join([*events.name.split(".")[:4], "stored"])))


def store(release, old):
    """Into the working directory. A folder that is there already is not trained again."""
    shutil.copy(Path(__file__).with_name("release_3_envs.py"), "frozen_envs.py")
    shutil.copytree(release / "recipes", "recipes", dirs_exist_ok=True)
    Path("scripts").mkdir(exist_ok=True)
    for script in release.glob("*.py"):
        shutil.copy(script, "scripts")

    index = {}
    for name, (covers, _, script, recipe) in RUNS.items():
        if not Path(name).exists():
            train(name, release, old)
        finish(Path(name), Path(name if recipe else "scripts", script))
        index[name] = {"script": script, "recipe": recipe, "covers": covers}
    for tool, name in ("sweep", "sweep"), ("tune", "study"):
        if not Path(name).exists():
            launch(tool)
        finish(Path(name), Path("scripts/ppo.py"))
        for config in sorted(Path(name).rglob("config.json")):
            index[str(config.parent)] = {"script": "ppo.py", "recipe": None, "covers": f"a run of the {name}"}
    Path("index.json").write_text(json.dumps(index, indent=2) + "\n")


if __name__ == "__main__":
    release, old = map(Path, sys.argv[1:])
    assert Path(onefile_rl.__file__).is_relative_to(release), "PYTHONPATH must start with the release"
    os.environ.update(PYTHON_EXEC="python", GLOO_SOCKET_IFNAME="lo", PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    Path("runs-0.3.0").mkdir(exist_ok=True)
    os.chdir("runs-0.3.0")
    sys.path.append(os.getcwd())
    store(release, old)
    pack(Path(), "../runs-0.3.0.tar.xz")
