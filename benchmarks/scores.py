"""Train the runs behind the score tables in docs/, then write their tables and plots to benchmarks/results/.

    python benchmarks/scores.py              # everything: many hours on two cores
    python benchmarks/scores.py ppo a2c

Run it again to continue. The runs are kept under runs/scores/.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MINATAR = "benchmarks.minatar_envs:MinAtar"
PIXELS = "--total-timesteps 2e6 --num-envs 32 --num-steps 64 --num-minibatches 8 --learning-rate 1e-3 --gamma 0.99"
PIXELS += " --gae-lambda 0.95 --ent-coef 0.01 --hidden-size 64"
# With PPG's published epochs (1, 1, 6), the one seed tried on MinAtar lost its entropy and stalled.
PHASIC = "--arch detach --e-policy 3 --e-value 3 --e-auxiliary 3 --n-iteration 16 --num-aux-rollouts 8"
STARPILOT = "--env-id StarpilotEasy-v0 --encoder nature --num-envs 16 --total-timesteps 1.5e6"  # what a CPU can do
THREE, FIVE = "--seeds 1 2 3", "--seeds 1 2 3 4 5"
FRESH, FRESH_FOR_A2C = "--seeds 21 22 23", "--seeds 14 15 16 17 18"  # they took no part in choosing `continuous`
RANK_SEEDS = "1 2 3 4 5 6 7 8 9 10"  # HalfCheetah's seeds differ too much for three to compare two scripts
FORTY = " ".join(map(str, range(301, 341)))  # to count how often a run unlearns its task
WALKERS = "env-id=HalfCheetah-v5,Hopper-v5,Walker2d-v5"
MUJOCO = f"{WALKERS},Ant-v5,Humanoid-v5,Swimmer-v5"
CONTROL_SUITE = (  # tune no preset on these tasks, nor on BipedalWalker
    "AcrobotSwingup-v1,FingerTurnHard-v1,FishSwim-v1,HopperStand-v1,"
    "SwimmerSwimmer6-v1,PendulumSwingup-v1,QuadrupedRun-v1"
)
HELD_OUT = {
    "box2d": ("BipedalWalker-v3", "--total-timesteps 3e5"),
    "suite": (CONTROL_SUITE, "--total-timesteps 3e5 --vectorization envpool"),
}
RELEASE = "runs/scores/release"  # version 0.3.0
TRAINERS = {"preset": "ppo.py", "0.3.0": f"{RELEASE}/ppo.py --exp-name 0.3.0", "sb3": "benchmarks/sb3_defaults.py"}
INVENTORY = "--env-id examples.inventory:Inventory"
SPARSE = {"car": "--env-id MountainCarContinuous-v0", "spin": "--env-id FingerSpin-v1 --vectorization envpool"}
DEFENCES = {
    "preset": "",
    "no-ladder": "--ladder-steps None",
    "no-pop-art": "--no-pop-art",
    "no-bound": "--bound-coef 0",
    "no-bias": "--bias-std 0",
    "plain-critic": "--value-gain 1 --no-clip-apart",
}
DEFENDED = {  # a task, its flags, and the arms that it runs
    "car": (SPARSE["car"], "preset no-ladder"),
    "spin": (SPARSE["spin"], "preset no-ladder"),
    "inventory": (INVENTORY, " ".join(DEFENCES)),
    "heating": ("--env-id benchmarks.badly_scaled:Heating", "preset no-bound no-bias plain-critic"),
    "fishery": ("--env-id benchmarks.badly_scaled:Fishery", "preset no-bound no-bias plain-critic"),
}
ABLATIONS = {
    "preset": "",
    "no-recompute": "--no-recompute-adv",
    "no-layer-norm": "--no-layer-norm",
    "fixed-gamma": "--gamma 0.995 --final-gamma None",
    "stagger": "--stagger",
}
COPIES = "runs/scores/copies"  # of ppo.py, each with one recipe
CARDS = (
    "--env-id popgym:popgym-RepeatPreviousMedium-v0 --lstm-size 32 --gamma 0.5 --gae-lambda 0.5 --total-timesteps 3e5"
)
FORAGE = "--env-id examples.forage:Forage --gamma 0.9 --update-epochs 4 --total-timesteps 1e5"
CAR = "--env-id MountainCarContinuous-v0 --init-log-std 0 --ladder-steps None --total-timesteps 1.5e5"
STUDENT = "--env-id examples.hidden_speeds:make --critic-obs speeds --lstm-size 64 --total-timesteps 1e5"
MIRROR = "--mirror-obs 1 2 6 7 8 3 4 5 9 10 11 15 16 17 12 13 14 --mirror-action 4 5 6 1 2 3"
BRICKS = f"--env-id {MINATAR}/Breakout-v1 --encoder impala --update-epochs 2 --learning-rate 1e-3 --gamma 0.99"
RECIPES = {  # a task, the flags that ppo.py and its recipes share, and each recipe's own
    "lander": ("--env-id LunarLander-v3 --total-timesteps 5e5", {"pqn": "", "muon": ""}),
    "walker": ("--env-id Walker2d-v5 --total-timesteps 3e5", {"mirror": MIRROR, "muon": "", "gsde": ""}),
    "bricks": (f"{BRICKS} --total-timesteps 3e5", {"impoola": ""}),
    "cards": (CARDS, {"transformer": "--window 40 --memory-layers 1"}),
    "forage": (FORAGE, {"entity-encoder": ""}),
    "car": (CAR, {"gsde": "--sde-interval 64"}),
    "student": (STUDENT, {"distillation": f"--teacher {COPIES}/teacher --distill-steps 6e4"}),
}
COMMON = "--num-threads 1 --eval-episodes 0"

# Each table's sweeps, by name, as arguments for tools/sweep.py.
TABLES = {
    "ppo": {
        "cartpole": f"{FIVE} -- ppo.py",
        "acrobot": f"{THREE} -- ppo.py --env-id Acrobot-v1 --total-timesteps 5e5",
        "pendulum": f"{FRESH} -- ppo.py --env-id Pendulum-v1 --total-timesteps 5e5",
        "lander": f"{THREE} -- ppo.py --env-id LunarLander-v3 --total-timesteps 1e6",
    },
    "mujoco": {
        "preset": f"{FRESH} --grid {MUJOCO} -- ppo.py --compile",
        "far-sighted": f"{FRESH} -- ppo.py --compile --env-id Swimmer-v5 --gamma 0.9999 --gae-lambda 0.99",
    },
    "held-out": {
        f"{name}/{family}": f"--seeds 31 32 33 --grid env-id={tasks} -- {trainer} {flags}"
        for name, trainer in TRAINERS.items()
        for family, (tasks, flags) in HELD_OUT.items()
    },
    "hard": {
        "inventory": f"{FRESH} -- ppo.py {INVENTORY}",
        "car": f"{FRESH} -- ppo.py {SPARSE['car']}",
        "spin": f"{FRESH} -- ppo.py {SPARSE['spin']} --total-timesteps 5e5",
    },
    "defences": {
        f"{name}/{task}": f"{THREE} -- ppo.py {flags} --total-timesteps 2e5 --exp-name {name} {DEFENCES[name]}"
        for task, (flags, names) in DEFENDED.items()
        for name in names.split()
    },
    "ablation": {
        name: f"{FRESH} --grid {WALKERS} -- ppo.py --compile --total-timesteps 3e5 --exp-name {name} {flags}"
        for name, flags in ABLATIONS.items()
    },
    "ranks": {"ppo": f"--seeds {RANK_SEEDS} -- ppo.py --env-id HalfCheetah-v5"},
    "atari": {"breakout": "--seeds 1 -- ppo.py --env-id BreakoutNoFrameskip-v4"},
    "ppg": {
        "cartpole": f"{THREE} --grid arch=dual,detach -- ppg.py",
        "pendulum": f"{THREE} -- ppg.py --env-id Pendulum-v1 --total-timesteps 3e5 --stagger",
    },
    "a2c": {
        "classic": f"{THREE} --grid env-id=CartPole-v1,Acrobot-v1 -- a2c_gae.py",
        "pendulum": f"{FRESH_FOR_A2C} -- a2c_gae.py --env-id Pendulum-v1 --stagger",
        "doorkey": f"{THREE} -- a2c_gae.py --env-id minigrid:MiniGrid-DoorKey-5x5-v0 --total-timesteps 1.5e5",
        "memory": f"--seeds {FORTY} -- a2c_gae.py --env-id tests.support.probes:BlindCartPole-v0 --lstm-size 64",
    },
    "minatar": {
        "breakout": f"{THREE} --grid init=ppg,orthogonal -- ppg.py --env-id {MINATAR}/Breakout-v1 {PIXELS} {PHASIC}",
        "ppo": f"{THREE} --grid env-id={MINATAR}/Breakout-v1,{MINATAR}/SpaceInvaders-v1"
        f" -- ppo.py {PIXELS} --update-epochs 3",
        "invaders": f"{THREE} -- ppg.py --env-id {MINATAR}/SpaceInvaders-v1 {PIXELS} {PHASIC}",
    },
    "procgen": {
        "ppo": f"{THREE} -- ppo.py {STARPILOT}",
        "ppg": f"{THREE} -- ppg.py {STARPILOT} --arch detach --n-iteration 8",
    },
    "recipes": {
        f"{task}/{recipe}": f"{THREE} -- {COPIES}/{recipe}.py {shared} {own}"
        for task, (shared, recipes) in RECIPES.items()
        for recipe, own in ({"ppo": ""} | recipes).items()
    },
}
# The tables' runs of ppo_multigpu.py on two ranks, by folder.
ON_TWO_RANKS = {
    "ranks": {f"two/seed={seed}": f"--env-id HalfCheetah-v5 --seed {seed} {COMMON}" for seed in RANK_SEEDS.split()},
}
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# The tables that also compare across tasks, and the returns that count as 0 and 1 there.
RANGES = {
    "ablation": "HalfCheetah-v5=0:6000 Hopper-v5=0:3500 Walker2d-v5=0:5000",
    "held-out": " ".join(["BipedalWalker-v3=-100:300", *(f"{task}=0:1000" for task in CONTROL_SUITE.split(","))]),
}
WINDOWS = dict.fromkeys(["held-out", "hard", "defences"], "--window 10%")  # 100 episodes may be a third of such a run


def python(command: str) -> None:
    subprocess.run([sys.executable, *command.split()], cwd=ROOT, check=True)


def prepare_recipes() -> None:
    (ROOT / COPIES).mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "ppo.py", ROOT / COPIES)
    for recipe in {recipe for _, recipes in RECIPES.values() for recipe in recipes}:
        subprocess.run(f"patch -o {COPIES}/{recipe}.py ppo.py recipes/{recipe}.patch".split(), cwd=ROOT, check=True)
    task = "--env-id examples.hidden_speeds:make --total-timesteps 3e5 --seed 0"
    python(f"{COPIES}/distillation.py {task} --run-dir {COPIES}/teacher {COMMON}")


def prepare_release() -> None:
    archive = subprocess.check_output(["git", "archive", "0445670"], cwd=ROOT)
    (ROOT / RELEASE).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", ROOT / RELEASE], input=archive, check=True)


def report(name: str, stem: str, options: str = "") -> None:
    command = f"tools/plot.py runs/scores/{name} --out benchmarks/results/{stem}.png {WINDOWS.get(name, '')} {options}"
    table = subprocess.check_output([sys.executable, *command.split()], cwd=ROOT, text=True)
    (ROOT / f"benchmarks/results/{stem}.md").write_text(f"{table}\n![The figure]({stem}.png)\n")
    (ROOT / f"benchmarks/results/{stem}.caption.txt").unlink()  # the table has it too
    print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; default: all")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := set(names) - TABLES.keys():
        parser.error(f"there is no table {unknown.pop()}")
    for name in names:
        if name == "recipes":
            prepare_recipes()
        if name == "held-out":
            prepare_release()
        for sweep, arguments in TABLES[name].items():
            python(f"tools/sweep.py --out runs/scores/{name}/{sweep} {arguments} {COMMON}")
        for folder, flags in ON_TWO_RANKS.get(name, {}).items():
            python(f"{TORCHRUN} ppo_multigpu.py --run-dir runs/scores/{name}/{folder} {flags}")
        report(name, name)
        if name in RANGES:
            report(name, f"{name}-aggregate", f"--aggregate --normalize {RANGES[name]}")


if __name__ == "__main__":
    main()
