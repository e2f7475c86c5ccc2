"""Opens ids that come only as a batch. Some can start only once in a process, so `train` keeps its own to the end."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from onefile_rl.script import Args, Data, Script


@dataclass
class Keeper:
    """The simulator of one call of `train`."""

    args: Args
    cleanup: ExitStack
    vector: VectorEnv | None = None

    def serves(self, args: Args) -> bool:
        """Whether its simulator is the one that these flags ask for."""
        if self.args.eval_only:
            return args.env_id == self.args.env_id
        is_same = args.env_id == self.args.env_id and args.env_kwargs.keys() == self.args.env_kwargs.keys()
        return is_same and not (args.eval_only and evaluates_apart(args))


KEEPER = ContextVar[Keeper | None]("keeper", default=None)
STARTED: set[str] = set()  # the ids that this process has made


def evaluates_apart(args: Args) -> bool:
    """Whether evaluation cannot use the simulator that trains."""
    return bool(args.eval_interval or args.eval_env_kwargs)


@contextmanager
def keeping(script: Script, args: Args) -> Iterator[None]:
    with ExitStack() as cleanup:
        cleanup.callback(KEEPER.reset, KEEPER.set(Keeper(args, cleanup)))
        yield


def open_vector(script: Script, args: Args, seeds: list[int], cleanup: ExitStack) -> VectorEnv:
    """The simulator that is kept, whatever its size, or else a new one."""
    keeper = KEEPER.get()
    if keeper and keeper.vector is None:  # the first call only reads the spaces
        keeper.vector = make_full_size(script, args, keeper.cleanup)
        return keeper.vector
    if keeper and keeper.vector and keeper.serves(args):
        vector = keeper.vector
    else:
        vector = make(script, args, len(seeds), args.env_kwargs, cleanup)
    with torch.inference_mode():  # as its steps are
        script.call_env(vector.reset, seed=seeds[0])
    return vector


def make_full_size(script: Script, args: Args, cleanup: ExitStack) -> VectorEnv:
    script.seed_generators(args, f"simulator {script.ranks.rank}")  # for what it draws as it is built
    count = args.num_envs // script.ranks.size
    kwargs = args.env_kwargs
    if args.eval_only:
        kwargs = kwargs | args.eval_env_kwargs
        if args.capture_video:
            kwargs["render_mode"] = "rgb_array"
        if evaluates_apart(args):
            count = script.count_side_by_side(args) if args.eval_episodes else 1
    return make(script, args, count, kwargs, cleanup)


def make(script: Script, args: Args, count: int, kwargs: Data, cleanup: ExitStack) -> VectorEnv:
    maker = script.find_maker(args.env_id)
    if maker:  # it may be able to make only the size that the user chose
        count = args.num_envs // script.ranks.size
    if args.cuda and script.ranks.size > 1 and torch.cuda.is_available():
        # To choose a preset, the simulator is opened before the method has given this rank its GPU.
        script.take_gpu(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    kwargs = device_argument(script, args) | kwargs
    warnings.filterwarnings("ignore", ".*The VectorEnv .*AutoresetMode")  # it would come before our one message
    try:
        if maker:
            size = {"num_envs": count} if "num_envs" in inspect.signature(maker).parameters else {}
            vector = script.call_env(maker, **size | kwargs)
        else:
            vector = script.call_env(gym.make_vec, args.env_id, count, **kwargs)
    except Exception as error:
        if args.env_id not in STARTED or isinstance(error, TypeError):
            raise
        remedy = "if it starts only once in a process, give --preset, and evaluate later (--eval-only --capture-video)"
        raise script.UsageError(f"{args.env_id} has started before, and now fails with {error!r}: {remedy}") from error
    STARTED.add(args.env_id)
    cleanup.callback(script.close_env, vector)

    mode = vector.metadata.get("autoreset_mode")
    if mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        remedy = "declare AutoresetMode.NEXT_STEP or SAME_STEP"
        raise script.UsageError(f'cannot step {args.env_id}, as its metadata["autoreset_mode"] is {mode!r}: {remedy}')
    if vector.num_envs != count and not (maker and args.eval_only):
        problem = f"{args.env_id} made {vector.num_envs} environments for num_envs={count}"
        total = vector.num_envs * script.ranks.size
        raise script.UsageError(f"{problem}: have it take num_envs and make that many, or use --num-envs {total}")
    return vector


def device_argument(script: Script, args: Args) -> Data:
    """The script's device, for a simulator that names such an argument."""
    spec = script.env_spec(args)
    maker: Any = spec.vector_entry_point
    with suppress(ValueError):  # a class in C may have no signature
        parameters = inspect.signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters
        if "device" in parameters and "device" not in spec.kwargs:
            has_gpu = args.cuda and torch.cuda.is_available()
            return {"device": f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu"}
    return {}
