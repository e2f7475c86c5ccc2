"""Opens an --env-id that is no single environment: a simulator, another vector environment, or a game."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from onefile_rl.envs import curriculum, simulators
from onefile_rl.envs.games import Games
from onefile_rl.envs.simultaneous import AgentEpisodes, SimultaneousGames
from onefile_rl.envs.tensor_envs import TensorEnvs
from onefile_rl.envs.turns import TurnGames
from onefile_rl.script import Args, Data, Envs, Run, Script
from onefile_rl.training.self_play import Pool


def is_game(script: Script, args: Args) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # a game has imported it
    if not (pettingzoo and script.find_maker(args.env_id)):
        return False
    return issubclass(script.made_type(args), pettingzoo.ParallelEnv | pettingzoo.AECEnv)


def open_vector(script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> VectorEnv:
    if script.WRAPPERS or args.vectorization != "auto":
        remedy = "use no WRAPPERS, nor --vectorization sync or async"
        raise script.UsageError(f"{args.env_id} comes only as a batch: {remedy}")
    made = script.made_type(args) if script.find_maker(args.env_id) else VectorEnv
    if issubclass(made, VectorEnv):
        return simulators.open_vector(script, args, seeds, cleanup)
    if not is_game(script, args):
        remedy = "it must give a Gymnasium Env or VectorEnv, or a PettingZoo game"
        raise script.UsageError(f"{args.env_id} gives a {made.__module__}.{made.__qualname__}: {remedy}")
    make = SimultaneousGames if issubclass(made, sys.modules["pettingzoo"].ParallelEnv) else TurnGames
    games = make(script, args, seeds, cleanup)
    script.call_env(games.reset, seed=seeds)
    return games


def make_envs(script: Script, vector: VectorEnv, args: Args, device: torch.device, obs: Any, info: Data) -> Envs:
    """What the script's own `Envs` is to a single environment."""
    if not isinstance(getattr(vector, "unwrapped", vector), Games):
        return TensorEnvs(script, vector, args, device, obs, info)
    envs = script.Envs(vector, args, device, obs, info)
    return AgentEpisodes(envs) if isinstance(vector.unwrapped, SimultaneousGames) else envs


@contextmanager
def attach(script: Script, run: Run) -> Iterator[None]:
    """Surrounds training."""
    if isinstance(run.envs.vector, TurnGames):
        run.extra_callbacks.append(Pool(script, run).after_iteration)
    if hasattr(run.envs.vector, "load_state_dict"):
        run.extra_callbacks.append(partial(curriculum.keep, script, run))
    yield
