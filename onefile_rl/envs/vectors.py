"""Opens the vector environment that a script asks the package for."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from onefile_rl.envs.shared_memory import SharedMemoryVectorEnv
from onefile_rl.envs.simultaneous import SimultaneousGames
from onefile_rl.envs.stagger import StaggeredVectorEnv
from onefile_rl.envs.turns import TurnGames
from onefile_rl.envs.workers import close_env
from onefile_rl.errors import UsageError
from onefile_rl.protocols import Args


def make_vector(args: Args, seeds: list[int], family: str, maker: Callable[..., Any]) -> VectorEnv:
    """A seeded vector environment. By `family`, `maker` gives a single environment, a simulator or a game."""
    if family == "simulator":
        vector = make_simulator(args, seeds, maker)
    elif family in ("game", "turns"):
        vector = make_games(args, seeds, maker)
    elif args.stagger:
        vector = StaggeredVectorEnv(args, seeds, maker)
    else:
        vector = SharedMemoryVectorEnv(args, seeds, maker)
    seed: Any = seeds[0] if family == "simulator" else seeds
    try:
        with torch.inference_mode():  # as in stepping, or a simulator could not change the tensors that it makes here
            vector.reset(seed=seed)
    except BaseException:
        close_env(vector)
        raise
    return vector


def make_simulator(args: Args, seeds: list[int], maker: Callable[..., VectorEnv]) -> VectorEnv:
    """Of --num-envs environments, however few the seeds are: it may be able to make only the size that was chosen."""
    device = args.device or ("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
    offered = {
        "num_envs": args.num_envs,
        "device": f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device,
    }
    parameters = inspect.signature(maker).parameters
    vector = maker(**{name: x for name, x in offered.items() if name in parameters} | args.env_kwargs)
    if len(seeds) == args.num_envs != vector.num_envs and not args.eval_only:
        close_env(vector)
        problem = f"{args.env_id} made {vector.num_envs} environments for num_envs={args.num_envs}"
        raise UsageError(f"{problem}: have it take num_envs and make that many, or use --num-envs {vector.num_envs}")
    return vector


def make_games(args: Args, seeds: list[int], maker: Callable[..., Any]) -> VectorEnv:
    make_game = partial(maker, **{name: x for name, x in args.env_kwargs.items() if name != "max_episode_steps"})
    example = make_game()
    pettingzoo = sys.modules.get("pettingzoo")  # a game has imported it
    if not (pettingzoo and isinstance(example, pettingzoo.ParallelEnv | pettingzoo.AECEnv)):
        remedy = "it must give a Gymnasium Env or VectorEnv, or a PettingZoo game"
        raise UsageError(f"{args.env_id} gives a {type(example).__qualname__}: {remedy}")
    kind = SimultaneousGames if isinstance(example, pettingzoo.ParallelEnv) else TurnGames
    try:
        games = kind(args, example)
    finally:
        close_env(example)
    games.start(make_game, seeds)
    return games
