# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "numpy>=2", "tyro>=1", "tensorboard>=2.20",
#                 "wandb>=0.32", "ale-py>=0.12.1", "tqdm>=4.66", "filelock>=3.24", "platformdirs>=4",
#                 "psutil>=6"]
# ///
"""Phasic Policy Gradient (Cobbe et al., 2020) for any Gymnasium environment.

PPO in which the value loss never reaches the policy's network. Instead, after every --n-iteration rollouts, an
auxiliary phase teaches that network to predict the returns, while a KL penalty holds the policy where it was.

    python ppg.py                                                     # CartPole
    python ppg.py --env-id StarpilotEasy-v0 --run-dir runs/starpilot  # run it again to continue
    python ppg.py --run-dir runs/starpilot --eval-only --capture-video

Start reading at `train`. All that follows it is bookkeeping. Shapes: T steps of N environments, time first.
"""

from __future__ import annotations

import ast
import copy
import ctypes
import errno
import faulthandler
import hashlib
import hmac
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import random
import re
import secrets
import signal
import sys
import tempfile
import threading
import time
import traceback
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import InitVar, asdict, dataclass, field, fields, make_dataclass, replace
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import platformdirs
import psutil
import torch
import tyro
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

if HAS_PACKAGE := importlib.util.find_spec("onefile_rl"):  # an ordinary run trains without it
    import onefile_rl

Data = dict[str, Any]  # tensors by name; an entry may itself be such a dictionary
HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")  # on AMD, torch's maths library, MKL, is slow

# ---- Flags -----------------------------------------------------------------------------------------------------------
#
# A flag is one line, whose comment is its help. An `Amount` or a `Whole` number is 0 or more, a `Count` 1 or more,
# and a `Fraction` from 0 to 1. Only a `Free` flag may change when a run continues: any other makes another experiment.
# Those types are defined below, under "Reading the flags".


@dataclass(frozen=True, kw_only=True)
class Args:
    """Train PPG. The defaults shown are the `discrete` preset's; a flag that you give always wins."""

    given: InitVar[Any] = ()  # no flag: see __new__

    # -- Task
    env_id: EnvId = "CartPole-v1"  # a Gymnasium or EnvPool id; or module:name, of an id, a class or a function
    env_kwargs: Json = field(default_factory=dict)  # the environment's, as '{"size": 5}'; max_episode_steps too
    preset: Literal["discrete", "continuous", "atari", "procgen", "robot", "game", "turns"] | None = None  # None: auto
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"  # async needs the package
    seed: Whole = 1  # the root of every random stream
    total_timesteps: Free[Steps] = 200_000  # transitions to train on, over all environments

    # -- Algorithm
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 128  # steps per environment in a rollout
    learning_rate: Amount = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: Fraction = 0.99  # discount; if you give it, a preset's --final-gamma is dropped
    gae_lambda: Fraction = 0.95  # 0 gives one-step TD advantages, 1 gives n-step returns
    num_minibatches: Count = 4  # gradient steps per epoch, each on the trajectories of some environments
    e_policy: Count = 4  # passes over each rollout for the policy
    e_value: Whole = 4  # and for the value; CleanRL's --v-value works too
    clip_coef: Amount = 0.2  # how far the probability ratio may usefully move from 1
    clip_vloss: bool = False  # clip the value's movement by --clip-coef too
    target_kl: Amount | None = None  # end an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # standardise the advantages of each rollout
    ent_coef: Amount = 0.005  # weight of the entropy bonus
    vf_coef: Amount = 1.0  # weight of the value loss in the policy phase
    bound_coef: Amount = 0.0  # weight of a penalty on a mean action that lies outside the Box
    max_grad_norm: Amount = 0.0  # clip the gradient to this norm; 0 turns clipping off
    clip_apart: bool = False  # clip the critic's layers on their own, so that a large policy gradient cannot slow them
    recompute_adv: bool = False  # estimate the advantages again before each epoch, with the critic as it then is
    final_gamma: Fraction | None = None  # move --gamma linearly to this over the run; None keeps it fixed
    adaptive_kl: Amount | None = None  # steer the learning rate to hold an update's mean KL near this; no annealing

    # -- Auxiliary phase
    n_iteration: Count = 4  # rollouts in a policy phase
    e_auxiliary: Whole = 6  # passes over those rollouts in the auxiliary phase
    beta_clone: Amount = 1.0  # weight of the KL penalty that holds the policy still
    num_aux_rollouts: Count = 4  # trajectories in an auxiliary minibatch
    n_aux_grad_accum: Free[Count] = 1  # split each auxiliary minibatch this many ways: the same step in less memory

    # -- Network
    encoder: Literal["auto", "mlp", "small", "nature", "impala"] = "auto"  # for images; auto: by size
    arch: Literal["dual", "detach"] = "dual"  # a second network for the value, or a detached head on the first
    init: Literal["orthogonal", "ppg"] = "orthogonal"  # the first weights: as in PPO, or as in OpenAI's PPG
    hidden_size: Count | None = None  # layer width; None: 64 in MLPs; 128, 512 and 256 after the three CNNs
    small_channels: Count = 16  # of the `small` CNN's one layer
    mlp_layers: tuple[Count, ...] = ()  # the widths of the actor's and the critic's layers; none: two of --hidden-size
    activation: Literal["tanh", "relu", "elu"] = "tanh"  # in those layers
    layer_norm: bool = False  # LayerNorm in the actor's and the critic's layers
    bias_std: Amount = 0.0  # spread of the first layers' initial biases; with 0, LayerNorm hides an input's size
    lstm_size: Whole = 0  # 0 means no memory
    critic_obs: tuple[str, ...] = ()  # keys of a Dict observation that only the critic sees
    value_gain: Amount = 1.0  # the size of the critic's first outputs; 0 suits small, unscaled returns
    init_log_std: Annotated[float, (-20, 20)] | None = -1.0  # noise for Box actions; None: by their number
    linear_std: bool = False  # learn that noise's deviation and not its log, so that it can shrink much faster
    action_momentum: Fraction = 0.0  # add this share of the last Box action to the next, so that noise builds up
    ladder_steps: Interval | None = None  # for this long, some environments get bolder noise in Box actions

    # -- Observations and rewards
    norm_obs: bool = True  # standardise observations, apart from pictures, by running statistics
    norm_obs_until: Fraction = 1.0  # freeze the observations' statistics after this share of the run
    damp_rare: bool = False  # keep --norm-obs from magnifying a feature that is mostly 0, such as a contact force
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    pop_art: bool = False  # make --norm-reward follow the recent returns, and convert the critic as the scale moves
    clip_reward: bool = False  # learn from the sign of the reward
    episodic_life: bool = False  # learn as if a drop in info["lives"] ended the episode
    mask_actions: bool = True  # take only legal actions, if the environment offers a mask

    # -- Folder and logs
    exp_name: str = Path(__file__).stem  # part of the default folder's name
    run_dir: Free[str | None] = None  # continues the run found there; None: a new folder under runs/
    init_from: str | None = None  # start from the weights in this run folder
    checkpoint_interval: Free[Amount] = 60.0  # seconds between checkpoints; 0 means every iteration
    log_interval: Free[Interval] = 1000  # least steps between chart points, which average over the gap
    track: Free[bool] = False  # log to Weights & Biases too
    wandb_project_name: Free[str] = "onefile-rl"  # the W&B project
    wandb_entity: Free[str | None] = None  # the W&B team

    # -- Evaluation
    eval_episodes: Free[Whole] = 10  # episodes in the final evaluation; 0 skips it
    eval_greedy: Free[bool] = False  # evaluate the likeliest action instead of a sampled one
    eval_max_steps: Free[Steps] = 27_000  # cap on an evaluation episode
    eval_seed: Free[Whole | None] = None  # of evaluation's episodes and noise; None: --seed
    eval_only: bool = False  # evaluate --run-dir without training

    # -- Machine
    cuda: Free[bool] = True  # use a CUDA GPU if there is one; for a small network, only if you give this flag
    device: Free[str | None] = None  # cpu, cuda, or mps for Apple's GPU; None: as --cuda says
    torch_deterministic: Free[bool] = True  # ask cuDNN for repeatable results
    tf32: Free[bool] = True  # on a GPU, multiply matrices at a lower precision, which is faster
    bf16: Free[bool] = True  # train the `nature` CNN in bfloat16, if the CPU has it; never with Box actions
    num_threads: Free[Count | None] = None  # None: 1 for small networks, else the free cores; set it to repeat a run

    # -- Extras that need the package
    flags_from: str | None = None  # a run's config.json, or a tuner's best.json; a flag that you give wins
    compile: Free[bool] = False  # compile acting and the gradient step: a wait, then faster on small networks
    num_workers: Free[Count] = 1  # processes that step the environments, this one among them
    stagger: bool = False  # cut the first episodes short, to spread out the time limits; sync and async only
    agent_index: bool = True  # in a game where all move at once, tell the policy which agent it is
    magnet: Amount = 0.0  # in a game in turns, pull the policy this hard towards a slowly moving copy of itself
    log_info: Free[tuple[str, ...]] = ()  # numbers from `info` to chart; a/b is nested, and a dictionary gives all
    eval_interval: Free[Interval] = 0  # steps between evaluations in training, which keep the best agent; 0: none
    eval_env_kwargs: Free[Json] = field(default_factory=dict)  # laid over --env-kwargs in evaluation and video
    capture_video: Free[bool] = False  # film an evaluation episode after each quarter of the run

    def __new__(cls, **flags: Any) -> Args:
        """Notes which flags were given, as even one at its default value overrides the preset."""
        args = super().__new__(cls)
        # `replace(args, seed=2)` passes seed, then `given`, and then all the other fields, which it only copies.
        named = itertools.takewhile(lambda name: name != "given", flags)
        vars(args)["given"] = {*named, *flags.get("given", ())}
        return args


PRESETS: dict[str, dict[str, Any]] = {
    "discrete": {},
    "continuous": dict(  # lambda can be low because the advantages are recomputed
        total_timesteps=1_000_000, learning_rate=6e-4, gamma=0.99, final_gamma=0.999, gae_lambda=0.75,
        e_policy=8, e_value=8, num_aux_rollouts=8, recompute_adv=True, ent_coef=0.003, init_log_std=None,
        hidden_size=128, activation="relu", layer_norm=True,
        bias_std=0.3, value_gain=0.0, pop_art=True, bound_coef=0.01, ladder_steps=200_000,
    ),
    "atari": dict(
        total_timesteps=10_000_000, num_envs=8, num_steps=128, learning_rate=2.5e-4, gamma=0.99, gae_lambda=0.95,
        num_minibatches=4, e_policy=1, e_value=1, clip_coef=0.1, ent_coef=0.01, n_iteration=32, num_aux_rollouts=4,
        norm_obs=False, norm_reward=False, clip_reward=True, episodic_life=True,
    ),
    "procgen": dict(
        total_timesteps=25_000_000, num_envs=64, num_steps=256, learning_rate=5e-4, gamma=0.999, gae_lambda=0.95,
        num_minibatches=8, e_policy=1, e_value=1, ent_coef=0.01, n_iteration=32, num_aux_rollouts=4, anneal_lr=False,
        norm_obs=False, encoder="impala", init="ppg",
    ),
    "robot": dict(
        total_timesteps=150_000_000, num_envs=4096, num_steps=24, learning_rate=1e-3, gamma=0.99, gae_lambda=0.95,
        num_minibatches=4, e_policy=5, e_value=5, adaptive_kl=0.01, ent_coef=0.01, max_grad_norm=1.0,
        n_iteration=8, e_auxiliary=1, num_aux_rollouts=1024,
        mlp_layers=(512, 256, 128), activation="elu", init_log_std=0.0,
        bias_std=0.3, value_gain=0.0, pop_art=True, norm_obs_until=0.1,
    ),
    "game": dict(  # with tanh layers and a long horizon, agents that bootstrap at a short time limit go astray
        total_timesteps=1_000_000, gamma=0.97, gae_lambda=0.8,
        hidden_size=128, activation="relu", layer_norm=True,
    ),
    "turns": dict(  # a low lambda spares a move the luck of all later ones
        total_timesteps=1_000_000, num_envs=64, num_steps=32, learning_rate=2.5e-3, gamma=0.95, gae_lambda=0.3,
        num_aux_rollouts=16, ent_coef=0.05, magnet=0.8,
        small_channels=64, hidden_size=128, activation="relu", layer_norm=True,
    ),
}  # fmt: skip

ATARI = dict(img_height=84, img_width=84, grayscale=True, stack_num=4, frameskip=4, full_action_space=False)
WRAPPERS: list[Callable[[gym.Env], gym.Wrapper]] = []  # yours go here; they apply in training and evaluation
INFO_KEYS: list[str] = []  # numbers from each step's `info` to keep in the rollout, such as "cost"


def check_flags(args: Args) -> None:
    """Refuse flags that do not go together."""
    if args.num_minibatches > args.num_envs:
        raise UsageError(f"--num-minibatches cannot be more than --num-envs: use {args.num_envs} or fewer")
    if args.anneal_lr and args.adaptive_kl:
        raise UsageError("--anneal-lr and --adaptive-kl both set the learning rate: leave one out")


def diagnose(agent: Agent, metrics: dict[str, float], args: Args) -> Iterator[str]:
    """Warnings about flags that run without an error and learn badly."""
    value_loss = metrics.get("losses/value_loss", 0)
    if metrics.get("losses/aux/aux_value_loss", 0) > 100 * args.beta_clone:
        yield "the auxiliary value loss swamps the KL penalty: use --norm-reward or raise --beta-clone"
    if args.clip_vloss and math.sqrt(2 * value_loss) > 30 * args.clip_coef:
        yield "the value clip is far below the scale of the returns: use --no-clip-vloss or --norm-reward"


# ---- Environments ----------------------------------------------------------------------------------------------------


def make_env(spec: EnvSpec, wrappers: list[Callable], args: Args) -> gym.Env:
    if spec.entry_point == "ale_py.env:AtariEnv":
        env = make_atari(**atari_settings(args))
    else:
        env = gym.make(spec, **{"disable_env_checker": True} | args.env_kwargs)
    if args.env_kwargs.get("max_episode_steps"):  # a function's own gym.make would overrule it
        for inner_limit in [layer for layer in layers_of(env) if isinstance(layer, gym.wrappers.TimeLimit)][1:]:
            inner_limit._max_episode_steps = sys.maxsize
    for wrapper in wrappers:
        env = wrapper(env)
    return Checked(env, args)


def make_vector(args: Args, seeds: list[int]) -> Any:
    """A Gymnasium vector environment, with one seeded environment for each seed."""
    family = env_family(args)
    allows_own_batch = not WRAPPERS and args.vectorization in ("auto", "envpool")
    if family == "atari" and not allows_own_batch and args.vectorization != "envpool":
        family = "gymnasium"  # each game is then an environment of its own
    if family != "gymnasium" and not allows_own_batch:
        raise UsageError(f"{args.env_id} comes only as a batch: use no WRAPPERS, nor --vectorization sync or async")
    if family in ("atari", "procgen", "envpool"):
        check_separate_envs(args)
        return make_atari_or_envpool(args, seeds)
    spec: Any = find_spec(args.env_id)
    if (maker := spec.vector_entry_point) and allows_own_batch:
        parameters = inspect.signature(maker if callable(maker) else load_env_creator(maker)).parameters
        device: Data = {"device": str(find_device(args))} if "device" in parameters.keys() - spec.kwargs.keys() else {}
        if family == "simulator" or args.env_kwargs.keys() <= parameters.keys():
            return seed_batch(gym.make_vec(spec, len(seeds), **device | args.env_kwargs), seeds[0])
    if family != "simulator":
        check_separate_envs(args)
    maker = partial(make_env, spec, WRAPPERS, args) if family == "gymnasium" else spec.entry_point
    if family != "gymnasium" or args.vectorization == "async" or args.num_workers > 1 or args.stagger or args.log_info:
        require_package("A game, a function's batch, --vectorization async, --num-workers, --stagger or --log-info")
        return onefile_rl.make_vector(args, seeds, family, maker)
    vector = SyncVectorEnv([maker] * len(seeds), copy=False)
    if len({id(env.unwrapped) for env in vector.envs}) < len(seeds):
        raise EnvError("it gave the same environment twice, and must make a new one at each call")
    return seed_batch(vector, seeds)


@torch.inference_mode()  # as in stepping, or a simulator could not change the tensors that it makes here
def seed_batch(vector: VectorEnv, seed: Any) -> VectorEnv:
    vector.reset(seed=seed)
    return vector


def make_atari_or_envpool(args: Args, seeds: list[int]) -> Any:
    """EnvPool, or ALE's own vector environment."""
    family = env_family(args)
    settings: Data = dict(num_envs=len(seeds), num_threads=min(len(seeds), args.num_threads or count_cores()))
    if family == "atari" and args.vectorization != "envpool":
        settings |= atari_settings(args) | {"reward_clipping": False}
        return seed_batch(importlib.import_module("ale_py").AtariVectorEnv(**settings), np.array(seeds))
    check_whole_games(args.env_id, args.env_kwargs, is_procgen=family == "procgen")
    if family == "atari":
        renamed = {"grayscale": "gray_scale", "frameskip": "frame_skip"}
        settings |= {renamed.get(name, name): x for name, x in ATARI.items()}
    return importlib.import_module("envpool").make_gymnasium(args.env_id, seed=seeds, **settings | args.env_kwargs)


def check_whole_games(env_id: str, settings: Data, is_procgen: bool = False) -> None:
    """An episode is a whole game, with its raw score."""
    unsafe = {"episodic_life", "life_loss_info", "reward_clip", "reward_clipping", "autoreset_mode", "batch_size"}
    unsafe |= {"max_episode_steps"} if is_procgen else set()
    if names := unsafe & settings.keys():
        raise UsageError(
            f"{min(names)} would change what an episode of {env_id} is: see --episodic-life and --clip-reward"
        )


def atari_settings(args: Args) -> Data:
    """The id's, then ATARI's, then --env-kwargs. An id of your own keeps its frame skip and its actions."""
    spec = find_spec(args.env_id)
    registered = dict(repeat_action_probability=0.25, max_episode_steps=spec.max_episode_steps) | spec.kwargs
    usual: Data = dict(
        frameskip=(1, 4), full_action_space=[False], obs_type=["rgb", "grayscale"], render_mode=["rgb_array"]
    )
    registered = {name: x for name, x in registered.items() if x is not None and x not in usual.get(name, ())}
    own = {name: x for name, x in registered.items() if name in usual}
    settings: Data = registered | ATARI | own | args.env_kwargs
    check_whole_games(args.env_id, settings)
    if spec.additional_wrappers or not isinstance(settings["frameskip"], int):
        raise UsageError(f"cannot use {args.env_id} as it is registered: use ALE/...-v5 or NoFrameskip-v4")
    for name in "img_height", "img_width", "stack_num", "frameskip":
        if type(settings[name]) is not int or not 1 <= settings[name] <= 1024:
            raise UsageError(f"Atari's {name} must be a whole number from 1 to 1,024, not {settings[name]!r}")
    if "max_episode_steps" in settings:
        settings["max_num_frames_per_episode"] = settings.pop("max_episode_steps") * settings["frameskip"]
    return settings


def make_atari(
    img_height: int, img_width: int, grayscale: bool, stack_num: int, frameskip: int,
    noop_max: int = 30, use_fire_reset: bool = True, **settings: Any,
) -> gym.Env:  # fmt: skip
    """One game, preprocessed as in ALE's vector environment."""
    colours = "grayscale" if grayscale else "rgb"
    env = importlib.import_module("ale_py.env").AtariEnv(frameskip=1, obs_type=colours, **settings)
    if use_fire_reset and env.get_action_meanings()[1] == "FIRE":
        env = FireAtStart(env)
    env = gym.wrappers.AtariPreprocessing(env, noop_max, frameskip, (img_width, img_height), grayscale_obs=grayscale)
    return gym.wrappers.FrameStackObservation(env, stack_num, padding_type="zero")


class FireAtStart(gym.Wrapper):
    def reset(self, **options: Any) -> Any:
        self.env.reset(**options)
        obs, _, _, _, info = self.env.step(1)
        return obs, info


def env_family(args: Args) -> Literal["gymnasium", "atari", "procgen", "envpool", "simulator", "game", "turns"]:
    """A simulator comes only as a batch, and a game has several agents. A function is called, to see what it gives."""
    if re.fullmatch(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0", str(args.env_id)):  # as in CoinrunEasy-v0
        return "gymnasium" if args.env_id in gym.registry else "procgen"
    if args.vectorization == "envpool":
        importlib.import_module("ale_py")
        return "atari" if f"ALE/{args.env_id}" in gym.registry else "envpool"
    spec = find_spec(args.env_id)
    maker: Any = spec.entry_point
    if maker is None:  # it is registered with a vector_entry_point alone
        return "simulator"
    if spec.id != "Unregistered-v0":
        return "atari" if maker == "ale_py.env:AtariEnv" else "gymnasium"
    if not inspect.isclass(maker):
        if "num_envs" in inspect.signature(maker).parameters:
            return "simulator"
        with closing(maker(**{key: x for key, x in args.env_kwargs.items() if key != "max_episode_steps"})) as made:
            maker = type(made)
    if issubclass(maker, VectorEnv | gym.Env):
        return "simulator" if issubclass(maker, VectorEnv) else "gymnasium"
    return "turns" if hasattr(maker, "agent_iter") else "game"  # PettingZoo's AECEnv and ParallelEnv


def find_spec(env_id: Any) -> EnvSpec:
    """From an id, module:id, module:name of a class or a function, or such a class or function itself."""
    if isinstance(env_id, str):
        module, _, name = env_id.rpartition(":")
        if "<" in name or (module == "__main__" and not hasattr(sys.modules[module], name)):
            raise UsageError(f"{env_id} cannot be imported: pass it again, as in train(Args(env_id=..., run_dir=...))")
        if module and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        provider = importlib.import_module(module or "ale_py")
        namespace, base, version = parse_env_id(name)
        latest = find_highest_version(namespace, base)
        if latest is not None or not (module and hasattr(provider, name)):
            return gym.spec(get_env_id(namespace, base, latest if version is None else version))
        env_id = getattr(provider, name)
    if not callable(env_id):
        raise UsageError(f"a run makes many environments: pass the class of {env_id!s:.100}, or a function")
    return EnvSpec("Unregistered-v0", env_id)


class Checked(gym.Wrapper):
    """One environment, made fit for Gymnasium to batch: there, a wrong shape or a varied `info` fails obscurely."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.parts = observed_parts(env.observation_space)
        self.reads_lives = args.episodic_life
        self.mask_method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return self.checked(obs), self.kept(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        kept = self.kept(info)
        if terminated or truncated:
            kept["is_success"] = as_number(info.get("is_success", info.get("success")))
        return self.checked(obs), as_number(reward), bool(terminated), bool(truncated), kept

    def checked(self, obs: Any) -> Any:
        for path, space in self.parts.items():
            x = np.asarray(part_at(obs, path))
            fits = x.shape == space.shape
            if fits and x.dtype != space.dtype:
                fits = np.can_cast(x.dtype, space.dtype, "same_kind")
                if fits and space.dtype.kind in "iu":
                    fits = (x.astype(space.dtype) == x).all()  # or 256 would become 0 in a byte
            if not fits:
                raise EnvError(f"the observation {key_of(path)} does not fit {space!s:.200}: it is {x!r:.200}")
        return obs

    def kept(self, info: Data) -> Data:
        self.whole_info = info  # for --log-info
        kept: Data = {key: as_number(info.get(key, 0)) for key in INFO_KEYS}
        if self.reads_lives:
            kept["lives"] = as_number(info.get("lives"))
        mask = info.get("action_mask") if "action_mask" in info or not self.mask_method else self.mask_method()
        if mask is not None:
            kept["action_mask"] = np.hstack(mask) if isinstance(mask, list) else mask
        return kept


class Envs:
    """A vector environment, of arrays or of tensors, as the agent meets it.

    After an episode, most environments spend a step on resetting. It stays in the rollout, with `valid` false, and
    gets no weight anywhere. Most batched simulators reset at once, so a final observation has no row of its own.

                     a step to reset             at once
        obs          last    final    first      last    first
        terminated   True    False    False      True    False      (or truncated, at a time limit)
        valid        True    False    True       True    True
        start        False   False    True       False   True
    """

    def __init__(self, vector: VectorEnv, actions: Actions, args: Args) -> None:
        self.vector = vector
        self.actions = actions
        self.args = args
        self.device = actions.zero.device
        self.to_env: Callable = actions
        if widest_float(self.device) != torch.float64:  # the Box's bounds would be rounded there
            on_cpu = Actions(actions.space)
            self.to_env = lambda action, convert: on_cpu(action.cpu(), convert)
        self.num_envs = vector.num_envs
        self.parts = observed_parts(vector.single_observation_space)
        self.extra_obs: Data = {}  # joins every observation, the final ones too
        mode = vector.metadata.get("autoreset_mode")
        if mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
            raise EnvError(f'its metadata["autoreset_mode"] is {mode!r}, and not AutoresetMode.NEXT_STEP or SAME_STEP')
        self.resets_at_once = mode == AutoresetMode.SAME_STEP
        self.lacks_final_obs = self.resets_at_once  # until a step gives one
        self.mask_method = find_method(vector, "action_masks") or ask_each(vector, "action_masks")
        obs, info = vector.reset()
        self.env_device = next((x.device for x in leaves(obs).values() if isinstance(x, Tensor)), None)
        self.lives = self.unknown = self.column(np.full(self.num_envs, math.nan))
        self.will_reset = self.column(info.get("is_absent", [False] * self.num_envs), bool)  # a game's agent may be out
        self.has_mask = args.mask_actions and bool(actions.counts) and self.find_mask(obs, info) is not None
        self.show(obs, info, start=[True] * self.num_envs, last_action=actions.zero.expand(self.num_envs, -1))

    def step(self, action: Tensor) -> Data:
        """Act, and return what followed. Arrays stay arrays until the rollout is stacked."""
        env_action = self.to_env(action, lambda x: x.to(self.env_device) if self.env_device else x.cpu().numpy())
        obs, reward, terminated, truncated, info = self.vector.step(env_action)
        if "final_info" in info:
            require_package("Gymnasium's own way to reset at once")
            info = onefile_rl.merge_finals(obs, info)
        terminated, truncated = self.column(terminated, bool), self.column(truncated, bool)
        ended = terminated | truncated
        valid = ~self.will_reset
        outcome = dict(reward=self.column(reward), terminated=terminated, truncated=truncated, valid=valid)
        outcome.update(ended=ended & valid, success=self.unknown)
        if "episode_is_over" in info:  # an agent that has left its game may be paid until that ends
            outcome["ended"] = self.column(info["episode_is_over"], bool)
        if (success := info.get("is_success", info.get("success"))) is not None:
            with suppress(TypeError, ValueError, RuntimeError, EnvError):  # `info` may hold anything
                is_mixed = getattr(success, "dtype", None) == np.object_
                outcome["success"] = self.column(list(map(as_number, success)) if is_mixed else success)
        for key in INFO_KEYS:
            outcome[key] = self.column(info[key]) if key in info else 0 * outcome["reward"]
        if self.args.episodic_life and "lives" in info:
            outcome["terminated"] = terminated | (valid & (self.column(info["lives"]) < self.lives))
            self.lives = self.column(info["lives"])
        if self.resets_at_once:
            final = info.get("final_obs", info.get("final_observation"))
            self.lacks_final_obs &= final is None
            outcome["final_obs"] = self.now["obs"] if final is None else self.tensors(final)
            self.show(obs, info, start=ended, last_action=action)
        else:
            self.show(obs, info, start=self.will_reset, last_action=action)
            self.will_reset = ended
        return outcome

    def show(self, obs: Any, info: Data, start: Any, last_action: Tensor) -> None:
        """Set `now`, which is what the agent acts on."""
        self.now: Data = {"obs": self.tensors(obs), "start": as_tensor(start, self.device), "last_action": last_action}
        if self.has_mask:
            self.now["legal"] = self.actions.legal(self.find_mask(obs, info), self.num_envs)

    def find_mask(self, obs: Any, info: Data) -> Any:
        if isinstance(obs, Mapping) and "action_mask" in obs:
            return obs["action_mask"]
        return info["action_mask"] if "action_mask" in info else self.mask_method and self.mask_method()

    def tensors(self, obs: Any) -> Data:
        parts = {key_of(path): as_tensor(part_at(obs, path), self.device) for path in self.parts}
        return parts | self.extra_obs

    def column(self, x: Any, dtype: Any = float) -> Any:
        """A copy with one entry for each environment: a tensor if the simulator gives those, and else an array."""
        if self.env_device:
            x = as_tensor(x, self.device).to(widest_float(self.device) if dtype is float else dtype)
        else:
            x = np.array(x, dtype)
        try:
            return x.reshape(self.num_envs)
        except (ValueError, RuntimeError):
            raise EnvError(f"a reward or a flag has the shape {tuple(x.shape)}: {ONE_NUMBER}") from None

    def check(self, rollout: Data, when: str) -> None:
        """Stop at what would otherwise be learned from in silence."""
        if not rollout["reward"].isfinite().all():
            raise EnvError(f"a reward was not one finite number {when}: {ONE_NUMBER}")
        if self.has_mask and not rollout["legal"][: len(rollout["valid"])][rollout["valid"]].any(-1).all():
            raise EnvError(f"an action mask was missing or had no legal action {when}")
        for path, space in self.parts.items():
            x = rollout["obs"][key_of(path)]
            fits = x.shape[2:] == space.shape and (not x.is_floating_point() or x.isfinite().all())
            if fits and not isinstance(space, Box):
                index = x.cpu().numpy().reshape(-1, math.prod(space.shape)) - np.ravel(getattr(space, "start", 0))
                fits = ((index >= 0) & (index < option_counts(space)) & (index % 1 == 0)).all()
            if not fits:
                raise EnvError(f"the observation {key_of(path)} was not finite, or did not fit {space!s:.200}, {when}")
        if self.lacks_final_obs and rollout["truncated"].any():
            warn('there is no info["final_obs"], so a time limit bootstraps from the observation before')


ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary
ONE_NUMBER = "if it has several parts, add them up, as TransformReward(env, np.sum) does"


def leaves(tree: Any, path: tuple = ()) -> dict[tuple, Any]:
    """The parts of a nested space or value, each under the path of keys that leads to it."""
    if not isinstance(tree, Mapping | gym.spaces.Tuple | tuple):
        return {path: tree}
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {inner: leaf for key, child in children for inner, leaf in leaves(child, (*path, key)).items()}


def part_at(obs: Any, path: tuple) -> Any:
    try:
        return reduce(getitem, path, obs)
    except (LookupError, TypeError):
        raise EnvError(f"the observation lacks {key_of(path)}, which is in its space: it is {obs!r:.200}") from None


def observed_parts(space: Space) -> dict[tuple, Any]:
    """The arrays of an observation. Text is left out."""
    parts = {path: part for path, part in leaves(space).items() if np.dtype(part.dtype).kind != "U"}
    if not parts or not all(isinstance(part, ArraySpace) for part in parts.values()):
        raise UsageError(f"cannot observe {space}: wrap the environment to turn it into a Box")
    return parts


@cache
def key_of(path: tuple) -> str:
    return "/".join(map(str, ["obs", *path])).replace(".", ",")  # a module's name cannot hold a dot


def option_counts(space: Any) -> list[int]:
    """How many options each choice of a space has. A Box has no choices."""
    options = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
    return [] if isinstance(space, Box) else np.full(space.shape, options).ravel().tolist()


def has_box(space: Space) -> bool:
    return any(isinstance(part, Box) for part in leaves(space).values())


def layers_of(env: Any) -> list[Any]:
    """Its wrappers, from the outside in, and then the environment itself."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def find_method(vector: Any, name: str) -> Callable | None:
    """Of a vector environment, or of one that it wraps."""
    return next((getattr(layer, name) for layer in layers_of(vector) if hasattr(layer, name)), None)


def ask_each(vector: Any, name: str) -> Callable | None:
    """A function that gives a method's results, or an attribute, of all the single environments, if they have it."""
    call = find_method(vector, "call")
    return (lambda: np.fromiter(call(name), object)) if call and all(call("has_wrapper_attr", name)) else None


def as_tensor(x: Any, device: torch.device) -> Tensor:
    """A copy, as environments may refill their arrays."""
    return move(x.clone() if isinstance(x, Tensor) else torch.from_numpy(np.array(x)), device)


def as_number(x: Any) -> float:
    """NaN if it is not one number."""
    try:
        return float(x) if isinstance(x, float | int) else np.asarray(x, float).item()
    except (TypeError, ValueError, RuntimeError):
        return math.nan


# ---- Network ---------------------------------------------------------------------------------------------------------


class Agent(nn.Module):
    """Observation -> encoder -> memory, if any -> actor -> the policy and an auxiliary value.

    The true value has a network of its own (`dual`), or reads the actor's output without training it (`detach`).
    Whatever you add to this module is optimised, clipped and saved.
    """

    training_only = ["aux_layer"]  # so that weights can move between this script and one without that layer

    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        super().__init__()
        if has_box(action_space):  # bfloat16's rounding alone can push a narrow Gaussian's ratio past the clip
            args = replace(args, bf16=False)
        self.encoder = Encoder(observation_space, args)
        self.critic_encoder = Encoder(observation_space, args, privileged=True)
        self.actions = Actions(action_space)
        self.head = make_head(self.actions, args)
        self.memory = Memory(self.encoder.size + self.actions.size, args.lstm_size) if args.lstm_size else None

        inputs = args.lstm_size or self.encoder.size
        depth = 2 if self.encoder.has_vectors or args.critic_obs else 0  # a CNN alone is deep enough
        hidden = args.mlp_layers or [args.hidden_size or 64] * depth
        widths = [inputs, *hidden]
        self.actor = make_mlp(widths, args)
        critic_inputs = (inputs if args.arch == "dual" else widths[-1]) + self.critic_encoder.size
        critic_hidden = hidden if args.arch == "dual" or args.critic_obs else []
        self.has_ladder = args.ladder_steps is not None
        critic_widths = [critic_inputs + self.has_ladder, *critic_hidden]
        self.critic = make_mlp(critic_widths, args)
        self.arch = args.arch
        # Without a CNN or memory there are no weights below the critic, so there is nothing to double.
        is_doubled = args.arch == "dual" and (self.memory or self.encoder.has_cnn)
        self.value_encoder = Encoder(observation_space, args) if is_doubled else None
        self.value_memory = Memory(self.memory.cell.input_size, args.lstm_size) if is_doubled and self.memory else None
        self.policy_layer = init(nn.Linear(widths[-1], self.head.size), gain=0.01)
        self.value_layer = init(nn.Linear(critic_widths[-1], 1), gain=args.value_gain)
        self.aux_layer = init(nn.Linear(widths[-1], 1), gain=1.0)
        self.reward_scaler = RewardScaler(min(args.gamma, 0.99))  # OpenAI's PPG scales with 0.99, whatever --gamma is
        if args.init == "ppg":
            init_ppg(self, args.value_gain)

    def values(self, features: Data, obs: Data) -> Data:
        """The critic's outputs by name. The rollout records each."""
        x = features["for_critic"] if self.arch == "dual" else features["from_actor"].detach()
        if self.critic_encoder.size:  # --critic-obs joins only here, so that it cannot reach the actor or a memory
            x = torch.cat([x, self.critic_encoder(obs)], -1)
        if self.has_ladder:  # the return to expect depends on the noise
            x = torch.cat([x, obs.get("boldness", 0 * x[..., :1])], -1)
        return {"value": self.value_layer(self.critic(x)).squeeze(-1)}

    def aux_value(self, features: Data) -> Tensor:
        return self.aux_layer(features["from_actor"]).squeeze(-1)

    def features(self, step: Data) -> tuple[Data, Data]:
        """What the last layers read, of one step [N, ...] or of many [T, N, ...]. For one, also the next state."""
        features, state = self.perceive(step, self.encoder, self.memory, "policy")
        hidden = self.actor(features)
        if self.value_encoder:
            features, value_state = self.perceive(step, self.value_encoder, self.value_memory, "value")
            state |= value_state
        return {"from_actor": hidden, "for_critic": features}, state

    def forward(self, step: Data) -> tuple[Policy, Data, Data]:
        """The policy, the features and the next state."""
        features, state = self.features(step)
        return self.head(self.policy_layer(features["from_actor"]), step), features, state

    def perceive(self, step: Data, encoder: Encoder, memory: Memory | None, side: str) -> tuple[Tensor, Data]:
        features = encoder(step["obs"])
        if not memory:
            return features, {}
        last_action = self.actions.features(step["last_action"]) * ~step["start"].unsqueeze(-1)
        features, state = memory(torch.cat([features, last_action], -1), step["start"], step["state"][side])
        return features, {side: state}

    def initial_state(self, num_envs: int) -> Data:
        memories = {"policy": self.memory, "value": self.value_memory}
        return {side: memory.initial_state(num_envs) for side, memory in memories.items() if memory}


@torch.no_grad()
def init_ppg(agent: Agent, value_gain: float) -> None:
    """Draw the weights again, uniformly as PyTorch does, and give each unit's incoming weights a set length."""
    lengths: dict[nn.Module, float] = {agent.policy_layer: 0.1, agent.aux_layer: 0.1}
    lengths[agent.value_layer] = 0.1 * value_gain
    for module in agent.modules():
        if isinstance(module, Residual):
            lengths[module.first] = lengths[module.second] = 6**-0.25
        if isinstance(module, nn.Linear | nn.Conv2d):
            rows = nn.functional.normalize(torch.empty(module.weight.shape).uniform_(-1, 1).flatten(1))
            length = lengths.get(module, 1.4 if isinstance(module, nn.Linear) else 1.0)
            module.weight.copy_(length * rows.view(module.weight.shape))


def init(layer: Any, gain: float = 2**0.5) -> Any:
    """Orthogonal weights and zero biases."""
    for name, parameter in layer.named_parameters():
        if parameter.ndim > 1:
            nn.init.orthogonal_(parameter, gain)
        elif "bias" in name:
            nn.init.zeros_(parameter)
    return layer


def make_mlp(widths: list[int], args: Args) -> nn.Sequential:
    kinds: Data = {"tanh": Tanh, "relu": partial(nn.ReLU, inplace=True), "elu": partial(nn.ELU, inplace=True)}
    Activation = kinds[args.activation]
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(init(nn.Linear(inputs, outputs)))
        layers.extend([nn.LayerNorm(outputs), Activation()] if args.layer_norm else [Activation()])
    if layers and args.bias_std:
        nn.init.normal_(layers.get_parameter("0.bias"), std=args.bias_std)
    return layers


class Tanh(nn.Tanh):
    """On AMD's CPUs, a large batch is up to five times faster as 2 sigmoid(2x) - 1. An export keeps the plain form."""

    def forward(self, x: Tensor) -> Tensor:
        is_slow = IS_AMD and self.training and x.is_cpu and x.dtype == torch.float32
        if is_slow and 2**14 <= x.numel() <= 2**19:  # above that, one more tensor to keep would take much memory
            return (2 * (x + x).sigmoid_()).sub_(1)
        return x.tanh()


class Encoder(nn.Module):
    """Encodes each part of a raw observation and joins the results. With `privileged`, the --critic-obs parts alone."""

    def __init__(self, space: Space, args: Args, privileged: bool = False) -> None:
        super().__init__()
        if args.critic_obs and not set(args.critic_obs) < set(map(str, getattr(space, "spaces", ()))):
            raise UsageError(f"--critic-obs must name some keys of a Dict observation, but not all: it is {space}")
        parts = {}
        for path, part in observed_parts(space).items():
            is_for_critic = len(path) > 0 and str(path[0]) in args.critic_obs
            if is_for_critic == privileged:
                parts[key_of(path)] = make_encoder(part, args)
        self.parts = nn.ModuleDict(parts)
        self.size = sum(part.size for part in parts.values())
        are_cnns = [isinstance(part, ImageEncoder) and args.encoder != "mlp" for part in parts.values()]
        self.has_cnn = any(are_cnns)
        self.has_vectors = not all(are_cnns)
        if args.encoder not in ("auto", "mlp") and not (self.has_cnn or privileged or args.critic_obs):
            raise UsageError(f"--encoder {args.encoder} needs an image, and {space} has none: use --encoder auto")

    def forward(self, obs: Data) -> Tensor:
        encoded = [part(obs[key]) for key, part in self.parts.items()]
        return torch.cat(encoded, -1) if len(encoded) > 1 else encoded[0]


def make_encoder(space: Any, args: Args) -> Any:
    """For one array of an observation. It gives [..., size], whatever axes stand in front of the space's own."""
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHot(space)
    is_image = isinstance(space, Box) and image_axes(space, args)
    return ImageEncoder(space, args) if is_image else VectorEncoder(space, args)


def image_axes(space: Box, args: Args) -> tuple[int, ...]:
    """The axes of an image's height and width; none if the Box is no image."""
    if len(space.shape) == 3:
        return (1, 2) if space.shape[0] < space.shape[2] else (0, 1)  # the shorter end holds the channels
    # A grey picture, or a stack of frames, has two neighbouring axes that are long, and the bounds of pixels.
    shorter_sides = [min(pair) for pair in itertools.pairwise(space.shape)]
    if max(shorter_sides, default=0) < 32 or args.encoder == "mlp":
        return ()
    if args.encoder == "auto" and (space.low.min() < -1 or space.high.max() > 255):
        return ()
    axis = shorter_sides.index(max(shorter_sides))
    return axis, axis + 1


class VectorEncoder(nn.Module):
    def __init__(self, space: Any, args: Args) -> None:
        super().__init__()
        self.ndim = len(space.shape)
        self.size = math.prod(space.shape)
        is_standardized = args.norm_obs and isinstance(space, Box)
        self.normalizer = Normalizer(self.size, space.dtype, args.damp_rare) if is_standardized else None

    def arrange(self, x: Tensor) -> Tensor:
        """As [..., size]."""
        return x if self.ndim == 1 else x.reshape(*x.shape[: x.ndim - self.ndim], self.size)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer(self.arrange(x)) if self.normalizer else self.arrange(x).float()


class OneHot(nn.Module):
    """A code for each choice. One among more than 1,024 options is spelled as digits in base 64, to stay narrow."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.ndim = len(space.shape)
        self.size = 0
        digits = []  # a choice among 3 is one digit, of unit 1 and width 3; one among 4,096 is two, of units 1 and 64
        for choice, (count, start) in enumerate(zip(option_counts(space), np.ravel(space.start), strict=True)):
            units = [1] if count <= 1024 else [64**power for power in range(11) if 64**power < count]
            for unit in units:
                width = count if count <= 1024 else min(64, math.ceil(count / unit))
                digits.append((choice, int(start), unit, width, self.size))
                self.size += width
        self.digits = nn.Buffer(torch.tensor(digits).T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        choice, start, unit, width, first_column = self.digits
        x = x.unsqueeze(-1) if self.ndim == 0 else x.flatten(-self.ndim)
        columns = first_column + (x.long()[..., choice] - start) // unit % width
        return torch.zeros(*x.shape[:-1], self.size, device=x.device).scatter_(-1, columns, 1.0)


class ImageEncoder(nn.Module):
    """A CNN and a linear layer. With --encoder mlp it has neither, and only flattens the image."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.ndim = len(space.shape)
        self.axes = [axis - self.ndim for axis in image_axes(space, args)]
        height, width = (space.shape[axis] for axis in self.axes)
        channels = math.prod(space.shape) // (height * width)
        self.shape = height, width, channels
        side = min(height, width)
        # Small grids often declare 0 to 255 but hold codes up to 10, so they are not taken for pictures.
        self.is_picture = side >= 32 and space.dtype == np.uint8 and space.high.max().item() == 255
        is_standardized = args.norm_obs and not self.is_picture
        self.normalizer = Normalizer(channels, space.dtype, args.damp_rare) if is_standardized else None

        kind = args.encoder if args.encoder != "auto" else "nature" if side >= 36 else "small"
        # bfloat16 holds a picture's 0 to 255 exactly. IMPALA's many layers would add up more of its rounding.
        self.bf16 = args.bf16 and HAS_BF16 and self.is_picture and kind == "nature"
        self.convs = nn.Sequential(*conv_layers(kind, channels, side, args))
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = self.convs(torch.zeros(1, channels, height, width)).numel()
        self.dense = nn.Sequential()
        if kind != "mlp":
            outputs = args.hidden_size or {"small": 128, "nature": 512, "impala": 256}[kind]
            self.dense.extend([init(nn.Linear(self.size, outputs)), nn.ReLU(inplace=True)])
            self.size = outputs

    def arrange(self, images: Tensor) -> Tensor:
        """As [B, height, width, channels]."""
        return images.movedim(self.axes, [-self.ndim, 1 - self.ndim]).reshape(-1, *self.shape).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        in_bf16 = self.bf16 and self.training and images.is_cpu
        x = self.arrange(images)
        x = self.normalizer(x) if self.normalizer else x.to(torch.bfloat16 if in_bf16 else torch.float32)
        x = x.div_(255) if self.is_picture else x
        with torch.autocast("cpu", torch.bfloat16) if in_bf16 else nullcontext():
            x = self.convs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # in memory, the channels stay last
            x = self.dense(x.flatten(1))
        return x.float().unflatten(0, images.shape[: -self.ndim])


def conv_layers(kind: str, channels: int, side: int, args: Args) -> list[nn.Module]:
    layers: list[nn.Module] = []
    if kind == "small":
        layers += [init(nn.Conv2d(channels, args.small_channels, min(3, side))), nn.ReLU(inplace=True)]
    elif kind == "nature" and side >= 36:
        for inputs, outputs, kernel, stride in (channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            layers += [init(nn.Conv2d(inputs, outputs, kernel, stride)), nn.ReLU(inplace=True)]
    elif kind == "impala":
        for inputs, outputs in (channels, 16), (16, 32), (32, 32):
            layers.append(init(nn.Conv2d(inputs, outputs, 3, padding=1), gain=1.0))
            layers += [nn.MaxPool2d(3, stride=2, padding=1), Residual(outputs), Residual(outputs)]
        layers.append(nn.ReLU())
    elif kind != "mlp":
        raise UsageError(f"--encoder {kind} has no layers for {side} pixels a side: use --encoder small")
    return layers


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        gain = 6**-0.25  # so that the six blocks together leave the scale about as it was
        self.first = init(nn.Conv2d(channels, channels, 3, padding=1), gain)
        self.second = init(nn.Conv2d(channels, channels, 3, padding=1), gain)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class Statistics(nn.Module):
    """The mean and the standard deviation of each column, over all rows so far. For observations and for rewards."""

    def __init__(self, size: int, dtype: Any = np.float32, damp_rare: bool = False) -> None:
        super().__init__()
        precision = torch.float32 if np.can_cast(dtype, np.float32) else torch.float64  # a large offset needs digits
        self.moments = nn.Buffer(torch.zeros(4, size, dtype=torch.float64))  # count, mean, variance, largest size
        self.mean = nn.Buffer(torch.zeros(size, dtype=precision))
        self.std = nn.Buffer(torch.ones(size, dtype=precision))
        self.nonzeros = nn.Buffer(torch.zeros(size, dtype=torch.float64)) if damp_rare else None
        self.first_size = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # see `forget_early_outliers`

    @property
    def spread(self) -> Tensor:
        """Unlike `std`, 0 while nothing has varied."""
        return self.moments[2].sqrt().to(self.std.dtype)

    @property
    def peak(self) -> Tensor:
        return self.moments[3].to(self.std.dtype)

    def add(self, rows: Tensor) -> None:
        if not len(rows):
            return
        count, mean, variance, peak = self.moments
        rows = rows.to(self.mean.dtype)
        offset = rows[0]  # taken off first, or a large one costs the variance its digits
        new_variance, new_mean = torch.var_mean(rows - offset, 0, correction=0)
        share = len(rows) / (count + len(rows))
        shift = offset.to(mean.dtype) + new_mean - mean
        variance.copy_((1 - share) * (variance + share * shift.square()) + share * new_variance)  # Chan et al., 1979
        mean += share * shift
        count += len(rows)
        peak.clamp_(min=rows.abs().amax(0))
        self.mean.copy_(mean)
        self.std.copy_(torch.where(variance == 0, 1, variance.sqrt()))
        if self.nonzeros is not None:  # divide a feature that is mostly 0 by about its size when it is not
            self.nonzeros.add_(rows.count_nonzero(0))
            self.std.div_(torch.where(self.nonzeros > 0, (self.nonzeros / count).sqrt(), 1))

    def fade(self, new_count: Tensor) -> None:
        """Call it before adding that many rows. They then weigh four times their share, and an old peak shrinks too."""
        count, _, _, peak = self.moments
        kept = 1 - 0.75 * new_count / count.clamp(min=new_count).clamp(min=1)
        count *= kept
        peak *= kept

    def forget_early_outliers(self, size: Tensor) -> Tensor:
        """A column's first variation has nothing to be judged by, so start it anew if the next is far smaller.

        `size` is how much each column varies in this rollout. Returns which ones start anew.
        """
        was_outlier = (size > 0) & (self.first_size > 100 * size)
        self.moments.masked_fill_(was_outlier, 0)
        if self.nonzeros is not None:
            self.nonzeros.masked_fill_(was_outlier, 0)
        self.first_size.copy_(torch.where(size > 0, size * (self.spread == 0), self.first_size))
        return was_outlier


class Normalizer(Statistics):
    """Standardises the last axis. Your own needs only these two methods, and buffers for what it learns."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.mean.dtype) - self.mean).div_(self.std).clamp_(-10, 10).float()

    def observe(self, rows: Tensor) -> None:
        """Learn from a rollout's inputs [rows, size]."""
        self.forget_early_outliers(range_of(rows.to(self.mean.dtype)))
        self.add(limit_outliers(rows, self.spread))


@torch.no_grad()
def update_normalizers(agent: Agent, batch: Data) -> None:
    """Show each module that has an `observe` method, wherever it is, its inputs at the batch's valid steps."""
    waiting = {module for module in agent.modules() if hasattr(module, "observe")}

    def show_once(normalizer: Any, inputs: tuple[Tensor, ...]) -> None:
        if normalizer in waiting:
            waiting.remove(normalizer)
            steps = inputs[0].reshape(*batch["valid"].shape, -1, inputs[0].shape[-1])
            teach(normalizer, steps[batch["valid"]].flatten(0, 1))

    for encoder in (module for module in agent.modules() if isinstance(module, Encoder)):
        for key, part in encoder.parts.items():
            if isinstance(part, VectorEncoder | ImageEncoder) and part.normalizer:  # it reads the observation itself
                show_once(part.normalizer, (part.arrange(batch["obs"][key]),))
    if waiting:  # only a forward pass shows the inputs of the others
        with ExitStack() as hooks:
            for normalizer in waiting:
                hooks.enter_context(normalizer.register_forward_pre_hook(show_once))
            agent.values(agent(batch)[1], batch["obs"])


def teach(normalizer: Any, rows: Tensor) -> None:
    """Call its `observe`. What that learned outside its buffers would be missing from a loaded policy."""
    before = unsaved_attributes(normalizer)
    normalizer.observe(rows)
    if changed := [name for name, x in unsaved_attributes(normalizer).items() if x != before.get(name)]:
        raise UsageError(f"{type(normalizer).__name__}.{changed[0]} would not be saved: make it a persistent nn.Buffer")


def unsaved_attributes(module: nn.Module) -> Data:
    attributes = vars(module) | dict(module.named_buffers())
    names = attributes.keys() - module.state_dict().keys() - nn.Module.__annotations__.keys()
    return {name: describe(attributes[name]) for name in sorted(names)}


def range_of(rows: Tensor) -> Tensor:
    return rows.amax(0) - rows.amin(0) if len(rows) else rows.sum(0)


def limit_outliers(rows: Tensor, spread: Tensor) -> Tensor:
    """For statistics to learn from: each column clipped to 20 spreads below and above its quartiles.

    So one outlier moves the statistics little, and a size that keeps coming moves them a step each time.
    """
    if rows.itemsize == 1 or not len(rows):  # a byte cannot be huge
        return rows
    rows = rows.to(spread.dtype)
    sample = rows[torch.linspace(0, len(rows) - 1, min(len(rows), 255), dtype=torch.float64).long()].sort(0).values
    low, high = sample[len(sample) // 4], sample[-1 - len(sample) // 4]
    spread = torch.max(spread, high - low)
    spread = spread.where(spread > 0, math.inf)  # while nothing has varied, there is nothing to judge by
    return rows.clamp(low - 20 * spread, high + 20 * spread)


class Memory(nn.Module):
    """An LSTM that forgets where an episode starts. Only this class looks inside its state."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.cell = init(nn.LSTMCell(inputs, size), gain=1.0)
        self.check_replay(inputs)

    def initial_state(self, num_envs: int) -> Data:
        zeros = self.cell.weight_hh.new_zeros(num_envs, self.size)
        return {"hidden": zeros, "cell": zeros}

    def step(self, x: Tensor, start: Tensor, state: Data) -> tuple[Tensor, Data]:
        keep = ~start.unsqueeze(-1)
        hidden, cell = self.cell(x, (state["hidden"] * keep, state["cell"] * keep))
        return hidden, {"hidden": hidden, "cell": cell}

    def replay(self, xs: Tensor, starts: Tensor, state: Data) -> Tensor:
        """What a loop over `step` gives, ten times faster. If you change `step`, write that loop here."""
        return replay_lstm(starts, xs, state["hidden"], state["cell"], *self.cell.parameters())

    def forward(self, x: Tensor, start: Tensor, state: Data) -> tuple[Tensor, Data]:
        """Take one step [N, ...], or replay many [T, N, ...] from the state that was recorded at the first."""
        if start.ndim == 1:
            return self.step(x, start, state)
        return self.replay(x, start, tree_map(lambda recorded: recorded[0], state)), {}

    def check_replay(self, inputs: int) -> None:
        """Acting uses `step` and learning uses `replay`, so an edit must change both."""
        xs = torch.arange(8 * 2 * inputs).sin().view(8, 2, inputs)  # any numbers will do
        starts = torch.arange(8 * 2).view(8, 2) % 5 == 0
        state = self.eval().initial_state(2)
        for x, start, replayed in zip(xs, starts, self.replay(xs, starts, state), strict=True):
            output, state = self.step(x, start, state)
            if not torch.allclose(output, replayed, atol=1e-3):
                raise UsageError("Memory.replay does not give what Memory.step does: make it a loop over `step`")
        self.train()


def replay_lstm(starts: Tensor, xs: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Tensor:
    """A cell's outputs over a sequence [T, N, ...], in one call to torch's LSTM, which cannot zero its state midway.

    So a filler step goes before each start. In it, one extra input with a huge negative weight shuts every gate.
    """
    steps, num_envs, size = xs.shape
    rows = (torch.arange(steps, device=xs.device).unsqueeze(-1) + starts.cumsum(0)).unsqueeze(-1)  # [T, N, 1]
    length = int(rows.max()) + 1 if xs.is_cpu else 2 * steps  # to count the starts, a GPU would have to wait
    fillers = nn.functional.pad(xs.new_zeros(length, num_envs, size), (0, 1), value=1.0)
    sequence = fillers.scatter(0, rows.expand(-1, -1, size + 1), nn.functional.pad(xs, (0, 1)))

    weights = nn.functional.pad(weights[0], (0, 1), value=-1e6), *weights[1:]
    block = torch.cat([x.flatten() for x in weights])  # cuDNN wants them side by side in memory
    views = [piece.view_as(x) for piece, x in zip(block.split([x.numel() for x in weights]), weights, strict=True)]
    state = hidden[None].contiguous(), cell[None].contiguous()
    options: Any = dict(has_biases=True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=False)
    outputs, _, _ = torch.lstm(sequence, state, views, **options)
    return outputs.gather(0, rows.expand(-1, -1, hidden.shape[-1]))


class Actions(nn.Module):
    """An action space as the agent sees it: the index of each discrete choice, then each Box entry from -1 to 1."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        spaces = list(leaves(space).values())
        if not spaces or not all(isinstance(part, ArraySpace) for part in spaces):
            raise UsageError(f"cannot act in {space}: wrap it as Box, Discrete, MultiDiscrete or MultiBinary parts")
        self.counts = [count for part in spaces for count in option_counts(part)]
        self.dims = sum(part.low.size for part in spaces if isinstance(part, Box))
        self.size = len(self.counts) * max(self.counts, default=0) + self.dims
        zero = torch.zeros(len(self.counts) + self.dims, dtype=torch.float32 if self.dims else torch.long)
        self.zero = nn.Buffer(zero, persistent=False)
        exists = torch.arange(max(self.counts, default=0)) < torch.tensor(self.counts).unsqueeze(-1)
        self.exists = nn.Buffer(exists, persistent=False)  # [K, options]; some choices may have fewer options
        self.entries = nn.Buffer(exists.flatten().cumsum(0).view_as(exists) - 1, persistent=False)  # in a joined mask
        self.parts = nn.ModuleList()
        next_column = {"choice": 0, "box": len(self.counts)}
        for part in spaces:
            kind = "box" if isinstance(part, Box) else "choice"
            self.parts.append(ActionPart(part, next_column[kind]))
            next_column[kind] += math.prod(part.shape)
        limits = [part.get_buffer("limits").reshape(2, -1) for part in self.parts if part.is_box]
        self.limits = nn.Buffer(torch.cat([torch.zeros(2, 0), *limits], 1).float(), persistent=False)  # [2, D]
        self.is_index = isinstance(space, Discrete) and space == Discrete(space.n)
        is_vector = isinstance(space, Box) and space.dtype == np.float32 and len(space.shape) == 1
        self.is_unit_box = is_vector and bool((spaces[0].low == -1).all() and (spaces[0].high == 1).all())

    def forward(self, action: Tensor, convert: Callable) -> Any:
        """The action as the environment takes it. Only there is it clipped: learning needs the one that was drawn."""
        if self.is_index:  # shortcuts for the two usual spaces, which save a tenth of a compiled step
            return convert(action.flatten().clone())
        if self.is_unit_box:
            return convert(action.nan_to_num(-1.0).clamp_(-1, 1))
        return nest(self.space, (convert(part(action)) for part in self.parts))

    def features(self, action: Tensor) -> Tensor:
        """The choices as one-hot codes, then the Box entries."""
        choices, rest = action.tensor_split([len(self.counts)], -1)
        codes = choices.unsqueeze(-1) == torch.arange(self.exists.shape[1], device=action.device)
        return torch.cat([codes.flatten(-2), rest], -1).float()

    def overshoot(self, action: Tensor) -> Tensor:
        """How far each Box entry lies beyond its bounds."""
        entries = action[..., len(self.counts) :]
        return entries - entries.clamp(self.limits[0], self.limits[1])

    def legal(self, mask: Any, count: int) -> Tensor:
        """[N, K, options], from the masks of `count` environments, each with those of all choices joined."""
        if mask is None:  # final observations need none
            mask = np.zeros((count, sum(self.counts)))
        if isinstance(mask, Mapping | tuple | list) or mask.dtype == np.object_:
            require_package("An action mask in several parts")
            mask = onefile_rl.join_masks(mask, self.space, count)
        mask = as_tensor(mask, self.exists.device).flatten(1) > 0
        if mask.shape != (count, sum(self.counts)):
            raise EnvError(f"the action masks have the shape {tuple(mask.shape)}, for {sum(self.counts)} options each")
        return mask[:, self.entries] & self.exists


class ActionPart(nn.Module):
    """One array of an action, which is made from some columns of the agent's."""

    def __init__(self, space: Any, first_column: int) -> None:
        super().__init__()
        self.shape = space.shape
        self.columns = slice(first_column, first_column + math.prod(space.shape))
        self.dtype = getattr(torch, space.dtype.name)
        self.is_box = isinstance(space, Box)
        constants = {"start": np.array(getattr(space, "start", 0), int)}
        if self.is_box:  # -1 to 1 is stretched over the bounds; with one bound or none, it lies as near 0 as it can
            largest = np.finfo(space.dtype).max.item() if space.dtype.kind == "f" else np.nextafter(2.0**63, 0)
            low = space.low.astype(float).clip(min=-largest)
            high = space.high.astype(float).clip(max=largest)
            is_bounded = space.bounded_below & space.bounded_above & (low > -1e30) & (high < 1e30)
            centre = np.where(is_bounded, high / 2 + low / 2, np.clip(0, low + 1, high - 1))
            constants = dict(low=low, high=high, centre=centre, radius=np.where(is_bounded, high / 2 - low / 2, 1))
            limits = np.where(is_bounded, -1, low - centre), np.where(is_bounded, 1, high - centre)
            constants["limits"] = np.stack(limits)  # the bounds, as the agent sees them
            if self.dtype == torch.long:  # float64 cannot hold its largest bounds
                constants.update(exact_low=space.low, exact_high=space.high)
        for name, x in constants.items():
            self.register_buffer(name, torch.tensor(x), persistent=False)

    def forward(self: Any, action: Tensor) -> Tensor:
        x = action[:, self.columns].reshape(-1, *self.shape)
        if not self.is_box:
            return (x.long() + self.start).to(self.dtype)
        x = self.centre.addcmul(self.radius, x.to(self.centre.dtype))
        x = x.fmax(self.low).fmin(self.high)  # unlike clamp, legal even from NaN
        x = (x if self.dtype.is_floating_point else x.round()).to(self.dtype)
        return x.maximum(self.exact_low).minimum(self.exact_high) if self.dtype == torch.long else x


def nest(space: Space, values: Iterator[Any]) -> Any:
    """The reverse of `leaves`: one value for each part, nested as the space is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nest(part, values) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nest(part, values) for part in space)
    return next(values)


def make_head(actions: Actions, args: Args) -> CategoricalHead | GaussianHead | MixedHead:
    """A head turns `size` numbers into a policy. All discrete parts of an action share one, and so do all Boxes."""
    if actions.counts and actions.dims:
        return MixedHead(CategoricalHead(actions), GaussianHead(actions, args))
    return CategoricalHead(actions) if actions.counts else GaussianHead(actions, args)


class CategoricalHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.shape = tuple(actions.exists.shape)
        self.size = actions.exists.numel()
        self.exists = None if actions.exists.all() else nn.Buffer(actions.exists, persistent=False)

    def forward(self, outputs: Tensor, step: Data) -> Categorical:
        logits = torch.unflatten(outputs, -1, self.shape)
        legal = step.get("legal", self.exists)  # the step has it if the environment offers a mask
        if legal is not None:
            logits = logits.masked_fill(~legal, -1e9)  # with -inf, the entropy's 0 * log 0 would be NaN
        return Categorical(logits.log_softmax(-1))


class Categorical(NamedTuple):
    """K independent choices. An action is their indices [..., K]."""

    log_probs: Tensor  # [..., K, options]

    def sample(self) -> Tensor:
        noise = torch.empty_like(self.log_probs).exponential_().log_()
        return (self.log_probs - noise).argmax(-1)  # the Gumbel-max way to draw from a softmax

    @property
    def probs(self) -> Tensor:
        # Both give the same. `exp` is slow when it underflows, as for illegal actions, and `softmax` for few options.
        return self.log_probs.softmax(-1) if self.log_probs.shape[-1] > 16 else self.log_probs.exp()

    @property
    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.probs * self.log_probs).sum((-2, -1))

    def snapshot(self) -> Data:
        return {"log_probs": self.log_probs}

    def kl_from(self, old: Data) -> Tensor:
        return (Categorical(old["log_probs"]).probs * (old["log_probs"] - self.log_probs)).sum((-2, -1))


class GaussianHead(nn.Module):
    """For Box actions. The deviation is learned, and the same in every state."""

    def __init__(self, actions: Actions, args: Args) -> None:
        super().__init__()
        self.size, self.momentum = actions.dims, args.action_momentum
        log_std = args.init_log_std
        if log_std is None:  # noise that explores well with one or two actions topples a robot with many joints
            log_std = -0.7 if actions.dims <= 2 else -1.1
        self.is_linear = args.linear_std
        if self.is_linear:
            self.linear_std = nn.Parameter(torch.full((actions.dims,), math.exp(log_std)))
        else:
            self.log_std = nn.Parameter(torch.full((actions.dims,), float(log_std)))

    def forward(self, outputs: Tensor, step: Data) -> Gaussian:
        if self.momentum:
            outputs = outputs + self.momentum * self.last_action(step).clamp(-1, 1)
        log_std = self.linear_std.abs().log() if self.is_linear else self.log_std
        if (boldness := step["obs"].get("boldness")) is not None:  # only in training: see `noise_ladder`
            log_std = log_std + boldness
            push = self.last_action(step).clamp(-3, 3)  # loud noise would soon reverse a push clipped to the Box
            outputs = outputs + boldness * (1 - self.momentum) * push
        return Gaussian(outputs, log_std)

    def last_action(self, step: Data) -> Tensor:
        return step["last_action"][..., -self.size :] * ~step["start"].unsqueeze(-1)


class Gaussian(NamedTuple):
    """D independent normals. An action is [..., D]; `Actions` stretches -1 to 1 over the Box, and clips the rest."""

    mean: Tensor  # [..., D]
    log_std: Tensor  # [D], or [..., D]

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    @property
    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return -0.5 * math.log(2 * math.pi) * z.shape[-1] - self.log_std.addcmul(z, z, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).expand(self.mean.shape[:-1])

    def snapshot(self) -> Data:
        return {"mean": self.mean, "log_std": self.log_std.expand_as(self.mean)}

    def kl_from(self, old: Data) -> Tensor:
        log_ratio = old["log_std"] - self.log_std
        z = (old["mean"] - self.mean) / self.log_std.exp()
        return (0.5 * (z.square() + (2 * log_ratio).expm1()) - log_ratio).sum(-1)


class MixedHead(nn.Module):
    """For a Dict or Tuple that has both kinds of action."""

    def __init__(self, discrete: CategoricalHead, box: GaussianHead) -> None:
        super().__init__()
        self.discrete = discrete
        self.box = box
        self.size = discrete.size + box.size

    def forward(self, outputs: Tensor, step: Data) -> Mixed:
        for_discrete, for_box = outputs.split([self.discrete.size, self.box.size], -1)
        return Mixed(self.discrete(for_discrete, step), self.box(for_box, step))


class Mixed(NamedTuple):
    """Both, independently. An action is [..., K + D]: the indices, as floats, and then the rest."""

    discrete: Categorical
    box: Gaussian

    def sample(self) -> Tensor:
        return torch.cat([self.discrete.sample(), self.box.sample()], -1)

    @property
    def mode(self) -> Tensor:
        return torch.cat([self.discrete.mode, self.box.mode], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        indices, rest = action.tensor_split([self.discrete.log_probs.shape[-2]], -1)
        return self.discrete.log_prob(indices.long()) + self.box.log_prob(rest)

    def entropy(self) -> Tensor:
        return self.discrete.entropy() + self.box.entropy()

    def snapshot(self) -> Data:
        return self.discrete.snapshot() | self.box.snapshot()

    def kl_from(self, old: Data) -> Tensor:
        return self.discrete.kl_from(old) + self.box.kl_from(old)


Policy = Categorical | Gaussian | Mixed  # `kl_from` is KL(old || this one), where `old` is a `snapshot`


# ---- Rollout ---------------------------------------------------------------------------------------------------------


def act(agent: Agent, step: Data) -> tuple[Data, Data]:
    """What to record of the agent's choice, and its next state."""
    policy, features, state = agent(step)
    action = policy.sample()
    return {"action": action, "log_prob": policy.log_prob(action), "features": features}, state


def noise_ladder(envs: Envs, run: Run) -> Tensor:
    """Each environment's boldness [N, 1]: bold noise is louder and lasts longer, so it finds what plain noise misses.

    The first environment has none, and the last has up to 1. All of it fades, by midway at the latest.
    """
    duration = min(run.args.ladder_steps or 0, run.args.total_timesteps / 2)
    strength = 1 - run.global_step / duration if run.global_step < duration else 0
    strength *= math.sqrt(2 / max(2, envs.actions.dims))  # the noise of many joints adds up
    return torch.linspace(0, strength, envs.num_envs, device=envs.device).unsqueeze(-1)


def collect(agent: Agent, envs: Envs, state: Data, run: Run) -> tuple[Data, Data]:
    """Act for T steps. Returns the rollout buffer, and the state to go on from.

    [1, N, ...]      state, as it was before the first step: replay reads no more, and a memory may be large
    [T + 1, N, ...]  obs, start, last_action, value; with a mask, legal [..., K, options]
    [T, N, ...]      action, log_prob, reward, terminated, truncated, ended, valid, success, next_value

    Rewards and observations are raw. `obs` is a dictionary of parts: {"obs": x}, or {"obs/KEY": x, ...} for a Dict.
    Where environments reset at once, `final_obs` and `final_state` [T, N, ...] are those of the steps that `ended`.
    """
    if agent.has_ladder:
        envs.extra_obs["boldness"] = envs.now["obs"]["boldness"] = noise_ladder(envs, run)
    first_state = state
    steps = []
    with torch.inference_mode():
        for _ in range(run.args.num_steps):
            run.check_signals()
            step = envs.now
            choice, state = run.compiled(act)(agent, step | {"state": state})
            steps.append(step | choice | envs.step(choice["action"]))
            if envs.resets_at_once:
                steps[-1]["final_state"] = state
        last_features, _ = agent.features(envs.now | {"state": state})
    rollout = stack([*steps, envs.now | {"features": last_features}], envs.device)
    rollout["state"] = stack([first_state], envs.device)
    envs.check(rollout, f"after step {run.global_step:,}")
    if extra_rewards := find_method(envs.vector, "extra_rewards"):  # a game's, to learn from and not to report
        rollout["extra_reward"] = extra_rewards(rollout)
    features = rollout.pop("features")  # acting needs no values, so the critic sees all steps at once
    return with_values(agent, rollout, features), state


@torch.no_grad()
def with_values(agent: Agent, rollout: Data, features: Any = None) -> Data:
    """The rollout with the values of the agent as it is now. Its features, if given, save a forward pass."""
    if features is None:
        features, _ = agent.features(rollout)
    values = agent.values(features, rollout["obs"])
    next_values = look_ahead(agent, rollout, values)
    return rollout | values | {f"next_{name}": x for name, x in next_values.items()}


def look_ahead(agent: Agent, rollout: Data, values: Data) -> Data:
    """The values [T, N] to bootstrap from, which are mostly the next row's. After a termination, GAE ignores them."""
    next_values = tree_map(lambda x: x[1:], values)
    if "final_obs" not in rollout or not rollout["truncated"].any():
        return next_values
    where = rollout["truncated"].nonzero(as_tuple=True)  # time limits, after which the environment reset at once
    final_step = dict(obs=rollout["final_obs"], state=rollout["final_state"], last_action=rollout["action"])
    final_step = tree_map(lambda x: x[where], final_step) | {"start": torch.zeros_like(where[0], dtype=torch.bool)}
    features, _ = agent.features(final_step)
    final_values = agent.values(features, final_step["obs"])
    return {name: x.index_put(where, final_values[name]) for name, x in next_values.items()}


def learning_rewards(agent: Agent, rollout: Data, args: Args) -> Tensor:
    """The rewards [T, N] that are learned from. Call it once a rollout, as the scaler learns from each call."""
    rewards = rollout["reward"] + rollout.get("extra_reward", 0)
    rewards = (rewards.sign() if args.clip_reward else rewards).float()
    if not args.norm_reward:
        return rewards
    earlier_scale = agent.reward_scaler.scale
    rewards = agent.reward_scaler(rewards, rollout, fades=args.pop_art)
    if args.pop_art:
        convert_critic(agent, rollout, earlier_scale / agent.reward_scaler.scale)
    return rewards


@torch.no_grad()
def convert_critic(agent: Agent, rollout: Data, factor: Tensor) -> None:
    """Keep the values' meaning as the reward scale moves (van Hasselt et al., 2016)."""
    factor = factor.where(factor < 5, 1)  # only a scale that starts anew falls so fast, and that would magnify noise
    for parameter in agent.value_layer.parameters():
        parameter *= factor
    rollout.update(value=factor * rollout["value"], next_value=factor * rollout["next_value"])


class RewardScaler(nn.Module):
    """Divides rewards by the running standard deviation of their discounted sum.

    A rare reward is many deviations large. Clipping would make all such rewards equal, so the divisor is instead
    raised until no reward or sum is above 10.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.running_sum = torch.tensor(0.0)  # not saved: a continued run starts new episodes
        self.statistics = Statistics(1)
        self.known_size = torch.tensor(0.0)  # of the largest reward that has counted
        self.is_inherited = False  # by --init-from, and not yet compared with this task

    @property
    def scale(self) -> Tensor:
        return torch.max(self.statistics.std, self.statistics.peak / 10)

    def forward(self, rewards: Tensor, rollout: Data, fades: bool = False) -> Tensor:
        statistics = self.statistics
        was_outlier = statistics.forget_early_outliers(rewards.abs().max())
        self.running_sum = self.running_sum * ~was_outlier
        usual_size = statistics.spread.clamp(min=statistics.peak / 10).clamp(min=rewards.abs().median())
        limited = limit_outliers(rewards.reshape(-1, 1), usual_size).view_as(rewards)
        if fades:  # a rare prize is no outlier, even if the statistics have forgotten it
            self.known_size = self.known_size * ~was_outlier
            limited = rewards.where(rewards.abs() <= self.known_size, limited)
            self.known_size = self.known_size.maximum(limited.abs().max())
        sums = []
        for reward, decay in zip(limited, self.gamma * ~rollout["start"][:-1], strict=True):
            self.running_sum = reward.addcmul(decay, self.running_sum)  # reward + decay * running_sum
            sums.append(self.running_sum)
        returns = torch.stack(sums)
        if self.is_inherited and returns.any():
            self.is_inherited = False
            ratio = returns.abs().max() / torch.max(statistics.peak, statistics.spread)
            if not 1 / 30 < ratio < 30:  # this task's rewards are on another scale, so start anew
                statistics.moments.zero_()
        if fades:  # early returns can be a hundred times the later ones, whose differences would then be lost
            statistics.fade(rollout["valid"].sum() * (rewards.abs().max() > 0))
        statistics.add(returns[rollout["valid"]].unsqueeze(-1))
        return rewards / torch.max(self.scale, rewards.abs().max() / 10)


# ---- Algorithm -------------------------------------------------------------------------------------------------------


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, args: Args
) -> Tensor:
    """Generalised advantage estimates. Every tensor is [T, N]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    td_errors = rewards + args.gamma * next_values * ~terminated - values
    decays = args.gamma * args.gae_lambda * ~(terminated | truncated)
    advantage, advantages = torch.zeros_like(values[0]), []
    for td_error, decay in zip(reversed(td_errors), reversed(decays), strict=True):
        advantage = td_error.addcmul(decay, advantage)  # td_error + decay * advantage
        advantages.append(advantage)
    return torch.stack(advantages[::-1])


def make_batch(rollout: Data, rewards: Tensor, args: Args) -> Data:
    """The first T rows of everything in the rollout, with the advantages and the critic's targets."""
    kept = {name: x for name, x in rollout.items() if not name.startswith("final_")}  # no loss reads those
    batch = tree_map(lambda x: x[: len(rewards)], kept)
    batch["advantage"] = compute_gae(
        rewards, batch["value"], batch["next_value"], batch["terminated"], batch["truncated"], args
    )
    batch["return"] = batch["value"] + batch["advantage"]
    if args.norm_adv:
        batch["advantage"] = standardize(batch["advantage"], batch["valid"])
    return batch


def minibatches(batch: Data, args: Args) -> Iterator[Data]:
    """One shuffled epoch of whole trajectories [T, B, ...]."""
    valid = batch["valid"].cpu()
    for indices in torch.randperm(valid.shape[1]).tensor_split(args.num_minibatches):
        if valid.index_select(1, indices).any():  # with nothing to learn, momentum would still move the weights
            yield select(batch, 1, indices)


def standardize(x: Tensor, valid: Tensor) -> Tensor:
    """To a mean of 0 and a deviation of 1 over the valid entries, unless there is only one."""
    kept = (x * valid).to(widest_float(x.device))
    count, total, squares = valid.sum(), kept.sum(), kept.square().sum()
    mean = total / count
    variance = squares / count - mean.square()
    return torch.where(count > 1, (x - mean) / variance.clamp(min=1e-12).sqrt(), x)


def ppo_loss(agent: Agent, batch: Data, args: Args, trained: str = "both") -> tuple[Tensor, Data]:
    """The loss of each step, and other numbers of each to chart. `gradient_step` averages over the valid ones."""
    policy, features, _ = agent(batch)
    value = agent.values(features, batch["obs"])["value"]  # the batch's value and log_prob predate this step

    # How much likelier each action is now than when it was taken. On reset steps that could overflow, hence the mask.
    log_ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]) * batch["valid"]
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    # The more pessimistic of the two, so that moving the ratio past the clip gains nothing.
    policy_loss = -torch.min(ratio * batch["advantage"], clipped_ratio * batch["advantage"])

    value_loss = 0.5 * (value - batch["return"]).square()
    if args.clip_vloss:
        clipped_value = batch["value"] + (value - batch["value"]).clamp(-args.clip_coef, args.clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_value - batch["return"]).square())

    entropy = policy.entropy()
    # The two share no parameter, and Adam skips those that get no gradient, so one optimiser serves both.
    for_policy = policy_loss - args.ent_coef * entropy
    if args.bound_coef:  # beyond a bound all actions are clipped alike, so nothing else draws the mean back
        for_policy = for_policy + args.bound_coef * agent.actions.overshoot(policy.mode).square().sum(-1)
    for_value = args.vf_coef * value_loss
    loss = {"policy": for_policy, "value": for_value, "both": for_policy + for_value}[trained]
    charted = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
    charted |= dict(old_approx_kl=-log_ratio, approx_kl=ratio - 1 - log_ratio, clipfrac=ratio != clipped_ratio)
    return loss, charted


def gradient_step(loss_function: Callable, agent: Agent, optimizer: Any, batch: Data, args: Args) -> Data:
    """Descend the mean loss of the valid steps. Returns the means to chart."""
    weights = batch["valid"] / batch["valid"].sum()
    loss, charted = loss_function(agent, batch, args)
    optimizer.zero_grad()
    (weights * loss).sum().backward()
    grad_norm = clip_gradients(agent, optimizer, args)
    optimizer.step()
    with torch.no_grad():
        _, *columns = torch.broadcast_tensors(weights, *charted.values())  # an entry may be a mean already
        means = torch.stack(columns).flatten(1).float() @ weights.flatten()
    return dict(zip(charted, means, strict=True), grad_norm=grad_norm)


def clip_gradients(agent: Agent, optimizer: Any, args: Args) -> Tensor:
    """Returns their norm before clipping; with --clip-apart, that of all but the critic's layers."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if args.clip_apart:
        critic = {*agent.critic.parameters(), *agent.value_layer.parameters()}
        clip_norm([p for p in parameters if p in critic], args.max_grad_norm or math.inf)
        parameters = [p for p in parameters if p not in critic]
    return clip_norm(parameters, args.max_grad_norm or math.inf)


def clip_norm(parameters: list[Any], limit: float) -> Tensor:
    """A leaner clip_grad_norm_: torch's own takes a tenth of a small network's gradient step."""
    grads = [p.grad for p in parameters if p.grad is not None] or [torch.zeros(())]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    torch._foreach_div_(grads, (norm / limit).clamp(min=1))
    return norm


def update(agent: Agent, optimizer: Any, rollout: Data, rewards: Tensor, args: Args, run: Run) -> tuple[Data, Data]:
    """Train on one rollout. Returns the first epoch's batch, and the losses averaged over the gradient steps."""
    batch = first_batch = make_batch(rollout, rewards, args)
    epochs = ["both"] * args.e_policy
    if args.e_value != args.e_policy:  # then each epoch trains one of the two, the value first
        epochs = ["value"] * args.e_value + ["policy"] * args.e_policy
    history = []
    for index, trained in enumerate(epochs):
        if args.recompute_adv and index > 0:  # a better critic each epoch carries credit to earlier steps
            batch = make_batch(with_values(agent, rollout), rewards, args)
        epoch = []
        for minibatch in minibatches(batch, args):
            run.check_signals()
            loss_function = partial(ppo_loss, trained=trained)
            charted = run.compiled(gradient_step)(loss_function, agent, optimizer, minibatch, args)
            if trained != "value":  # there the ratio is 1, and would water down the KL
                epoch.append(charted)
        history += epoch
        if args.target_kl is not None and mean_losses(epoch).get("losses/approx_kl", 0) > args.target_kl:
            break
    return first_batch, mean_losses(history)


def auxiliary_phase(agent: Agent, optimizer: Any, buffer: list[Data], args: Args, run: Run) -> dict[str, float]:
    """Train on a policy phase's batches. Returns the charted losses, averaged over the gradient steps."""
    buffer = [with_old_policy(agent, batch, args, run) for batch in buffer]
    history = []
    for epoch in range(args.e_auxiliary):
        run.logs.bar.set_description_str(f"auxiliary epoch {epoch + 1}/{args.e_auxiliary} ")
        for indices in torch.randperm(len(buffer) * width(buffer[0])).split(args.num_aux_rollouts):
            minibatch = take_trajectories(buffer, indices)
            if minibatch["valid"].any():
                history.append(aux_gradient_step(agent, optimizer, minibatch, args, run))
    run.logs.bar.set_description_str("")
    return mean_losses(history)


@torch.no_grad()
def with_old_policy(agent: Agent, batch: Data, args: Args, run: Run) -> Data:
    """A batch of the buffer, with the policy as it is now. It goes to the device in pieces, as in learning."""
    pieces = []
    for indices in torch.arange(width(batch)).split(math.ceil(args.num_aux_rollouts / args.n_aux_grad_accum)):
        run.check_signals()
        policy, _, _ = agent(to_device(select(batch, 1, indices), run.device))
        pieces.append(tree_map(Tensor.cpu, policy.snapshot()))
    return batch | {"old_policy": join(pieces)}


def take_trajectories(buffer: list[Data], indices: Tensor) -> Data:
    """The buffer's trajectories are numbered through its batches, N to each."""
    batches, envs = indices // width(buffer[0]), indices % width(buffer[0])
    return join([select(buffer[i], 1, envs[batches == i]) for i in batches.unique()])


def width(batch: Data) -> int:
    return batch["valid"].shape[1]


def join(batches: list[Any]) -> Any:
    """Side by side, along the axis of the environments."""
    if isinstance(batches[0], Tensor):
        return torch.cat(batches, 1)
    return {key: join([batch[key] for batch in batches]) for key in batches[0]}


def to_device(data: Data, device: torch.device) -> Data:
    return tree_map(lambda x: move(x, device), data)


def aux_loss(agent: Agent, batch: Data, args: Args) -> tuple[Tensor, Data]:
    """The returns are those that were computed for each rollout's first epoch."""
    policy, features, _ = agent(batch)
    kl = policy.kl_from(batch["old_policy"])
    aux_value_loss = 0.5 * (agent.aux_value(features) - batch["return"]).square()
    real_value_loss = 0.5 * (agent.values(features, batch["obs"])["value"] - batch["return"]).square()
    charted = {"aux/kl_loss": kl, "aux/aux_value_loss": aux_value_loss, "aux/real_value_loss": real_value_loss}
    return args.beta_clone * kl + aux_value_loss + real_value_loss, charted


def aux_gradient_step(agent: Agent, optimizer: Any, batch: Data, args: Args, run: Run) -> Data:
    """`gradient_step` in --n-aux-grad-accum pieces, of which only one is on the device at a time."""
    batch = batch | {"weight": batch["valid"] / batch["valid"].sum()}
    if not args.lstm_size:  # an LSTM needs whole trajectories in each piece too
        batch = tree_map(lambda x: x.flatten(0, 1), batch)
    axis = batch["valid"].ndim - 1
    shares = []
    optimizer.zero_grad()
    for indices in filter(len, torch.arange(batch["valid"].shape[axis]).tensor_split(args.n_aux_grad_accum)):
        run.check_signals()
        piece = to_device(select(batch, axis, indices), run.device)
        shares.append(run.compiled(backpropagate)(aux_loss, agent, piece, args))
    if args.max_grad_norm:
        clip_gradients(agent, optimizer, args)
    optimizer.step()
    return tree_map(Tensor.sum, stack(shares, run.device))


def backpropagate(loss_function: Callable, agent: Agent, batch: Data, args: Args) -> Data:
    """Add the gradient of the weighted loss to the parameters' own. Returns the weighted sums to chart."""
    loss, charted = loss_function(agent, batch, args)
    (batch["weight"] * loss).sum().backward()
    with torch.no_grad():
        _, *columns = torch.broadcast_tensors(batch["weight"], *charted.values())  # an entry may be a mean already
        sums = torch.stack(columns).flatten(1).float() @ batch["weight"].flatten()
    return dict(zip(charted, sums, strict=True))


def with_scheduled_gamma(args: Args, remaining: float) -> Args:
    """A short horizon learns fast, and a long one then heeds distant failures."""
    if args.final_gamma is None:
        return args
    return replace(args, gamma=remaining * args.gamma + (1 - remaining) * args.final_gamma)


def convert_buffer(buffer: list[Data], factor: float) -> None:
    """Its returns follow the reward scale as `convert_critic` does, or the auxiliary phase would undo that."""
    if factor < 5:
        for batch in buffer:
            batch["return"] = factor * batch["return"]


@contextmanager
def keep_buffer(run: Run) -> Iterator[list[Data]]:
    """The batches of the present policy phase. They can take gigabytes, so they are saved only as the run stops.

    After a kill they are gone, and the phase begins again.
    """
    path = run.folder / "buffer.pt"
    saved = {}
    with suppress(OSError, RuntimeError, EOFError):  # there is none, or the run was killed while it wrote this
        saved = torch.load(path, weights_only=True)
    buffer = saved.get(run.global_step, [])
    try:
        yield buffer
    finally:
        if not isinstance(sys.exception(), Exception):  # else the checkpoint is older than the buffer
            size = sum(x.nbytes for batch in buffer for x in leaves(batch).values())
            is_worth_keeping = size < 10**8 or run.global_step < run.args.total_timesteps
            path.unlink(missing_ok=True)
            if buffer and is_worth_keeping:
                with path.open("wb") as file:
                    torch.save({run.global_step: buffer}, file)


def adapt_rates(param_groups: list[Data], kl: float, target: float) -> None:
    """--adaptive-kl: the first learning rate moves by rsl_rl's factors and bounds, and the others in proportion."""
    earlier = rate = next((group["lr"] for group in param_groups if group["lr"]), 0)  # a group may be frozen
    if kl > 2 * target:
        rate = min(rate, max(rate / 1.5, 1e-5))
    elif kl < target / 2:
        rate = max(rate, min(rate * 1.5, 1e-2))
    if rate != earlier:
        for group in param_groups:
            group["lr"] = rate * (group["lr"] / earlier)


# ---- The training loop -----------------------------------------------------------------------------------------------


def train(args: Args, callback: Callable | None = None) -> Data:
    """Run or continue an experiment and return its summary; with --eval-only, its evaluation."""
    with ExitStack() as cleanup:
        run = Run(args, callback, cleanup)
        args = run.args  # with the preset, or the stored run's flags, filled in
        agent = run.place(Agent(*run.spaces, args))
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)  # OpenAI keeps Adam's eps
        aux_optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
        run.restore(agent, optimizer=optimizer, aux_optimizer=aux_optimizer)  # whatever is named here is also saved
        if args.eval_only:
            return run.report_evaluation()

        run.check_room(args.n_iteration, "--n-iteration or --num-envs")
        envs = run.start()
        state = agent.initial_state(envs.num_envs)
        buffer = cleanup.enter_context(keep_buffer(run))
        while not run.is_finished:  # at --total-timesteps, or when the callback says so
            remaining = 1 - run.global_step / args.total_timesteps
            if args.anneal_lr:
                for group in run.param_groups:  # of every optimiser
                    group["lr"] = group.setdefault("initial_lr", group["lr"]) * remaining
            metrics: dict[str, Any] = {"charts/learning_rate": run.param_groups[0]["lr"]}

            with run.phase("rollout"):
                rollout, state = collect(agent, envs, state, run)
            with run.phase("update"):
                earlier_scale = agent.reward_scaler.scale
                rewards = learning_rewards(agent, rollout, args)
                if args.pop_art:
                    convert_buffer(buffer, (earlier_scale / agent.reward_scaler.scale).item())
                batch, losses = update(agent, optimizer, rollout, rewards, with_scheduled_gamma(args, remaining), run)
                if 1 - remaining < args.norm_obs_until:
                    update_normalizers(agent, batch)  # only now, so that the update saw what acting saw
                buffer.append(tree_map(Tensor.cpu, batch))  # the host has room for a whole policy phase
                del buffer[: -args.n_iteration]  # a run may have stopped with a full one

            is_last = run.global_step + batch["valid"].sum().item() >= args.total_timesteps
            if len(buffer) == args.n_iteration and not is_last:
                with run.phase("auxiliary"):
                    metrics |= auxiliary_phase(agent, aux_optimizer, buffer, args, run)
                buffer.clear()

            if args.adaptive_kl and "losses/approx_kl" in losses:
                adapt_rates(run.param_groups, losses["losses/approx_kl"], args.adaptive_kl)
            metrics |= losses | value_metrics(batch)
            for message in diagnose(agent, metrics, args):
                warn(message)
            run.record(rollout, metrics)
            del rollout, batch  # or they would take memory beside the next ones
        return run.finish()


# ---- Helpers ---------------------------------------------------------------------------------------------------------


class UsageError(Exception):
    """A mistake in the request, found before training. The message names the cause and the remedy."""


class EnvError(Exception):
    """The environment broke its contract."""


if HAS_PACKAGE:  # it raises the same two, so that a caller has only these to catch
    from onefile_rl.errors import EnvError, UsageError  # type: ignore[assignment]  # noqa: F811


@contextmanager
def refusing(kinds: Any, problem: str, remedy: str) -> Iterator[None]:
    """Turns errors of these kinds into a UsageError."""
    try:
        yield
    except kinds as error:
        raise UsageError(f"{problem} ({error}): {remedy}") from error


def require_package(wanted_by: str) -> None:
    if not HAS_PACKAGE:
        raise UsageError(f"{wanted_by} needs the package onefile_rl: run `pip install .` in a clone of Onefile RL")


@cache
def warn(message: str) -> None:
    tqdm.write(f"Warning: {message}", sys.stderr)


@contextmanager
def closing(env: Any) -> Iterator[Any]:
    try:
        yield env
    finally:
        try:
            env.close()
        except (Exception, SystemExit) as error:  # that must not cost a run its evaluation
            warn(f"the environment's close() failed, and is ignored: {error!r}")


def tree_map(function: Callable[..., Any], data: Data) -> Data:
    return {key: tree_map(function, x) if isinstance(x, dict) else function(x) for key, x in data.items()}


def select(data: Data, axis: int, indices: Tensor) -> Data:
    indices = move(indices, data["valid"].device)
    return tree_map(lambda x: x.index_select(axis, indices), data)


def stack(steps: list[Data], device: torch.device) -> Data:
    """Stack each of the first step's entries, over the steps that have it."""
    result: Data = {}
    for key, first in steps[0].items():
        rows = [step[key] for step in steps if key in step]
        if isinstance(first, dict):
            result[key] = stack(rows, device)
        else:
            result[key] = torch.stack(rows) if isinstance(first, Tensor) else as_tensor(rows, device)
    return result


def mean_losses(history: list[Data]) -> dict[str, float]:
    columns = stack(history, torch.device("cpu")) if history else {}
    return {f"losses/{name}": x.mean().item() for name, x in columns.items()}


def value_metrics(batch: Data) -> dict[str, float]:
    """The mean reward and value of a step, and the share of the returns' variance that the critic explains."""
    rewards, values, returns = (batch[key][batch["valid"]] for key in ("reward", "value", "return"))
    if not len(values):
        return {}
    metrics = {"charts/step_reward": rewards.mean().item(), "rollout/value_mean": values.mean().item()}
    if len(returns) > 1 and returns.var() > 1e-10:
        metrics["losses/explained_variance"] = (1 - (returns - values).var() / returns.var()).item()
    return metrics


def find_device(args: Args) -> torch.device:
    if not has_device(args.device):
        raise UsageError(f"torch finds no device {args.device!r} here: --device takes cpu, cuda or mps, with no number")
    if args.compile and args.device not in (None, "cpu", "cuda"):
        raise UsageError(f"--compile does not work with --device {args.device}: leave one out")
    name = args.device or ("cuda" if args.cuda and torch.cuda.device_count() else "cpu")
    with refusing(Exception, "torch counts a GPU, but cannot use it", "check its driver, or use --no-cuda"):
        return torch.ones(1, device=name).device


def has_device(name: str | None) -> bool:
    if name in (None, "cpu"):
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == name


@cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.ones(1, dtype=torch.float64, device=device).dtype
    except TypeError:  # on Apple's GPUs
        return torch.float32


def move(x: Tensor, device: torch.device) -> Tensor:
    if x.device == device:  # as in every step on a CPU, where the lines below would cost 2% of the time
        return x
    if x.dtype == torch.float64:
        x = x.to(widest_float(device))
    return x.to(device, non_blocking=x.is_cpu and device.type != "mps")  # Apple's may read memory that has been freed


def make_seeds(seed: int, purpose: str, count: int) -> list[int]:
    """Seeds that are independent of those for any other --seed or purpose."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))
    return (sequence.generate_state(count) >> 1).tolist()  # ALE and EnvPool take 31 bits


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, and afterwards puts them back as they were."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as cleanup, torch.random.fork_rng(gpus, device_type="cuda"):
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        if torch.mps.is_available():
            cleanup.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        yield


# ---- Using the CPU well ----------------------------------------------------------------------------------------------


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def count_cores() -> int:
    """This process's share of the allowed cores."""
    cores = len(allowed_cores())
    with suppress(OSError, ValueError):  # a container may have a quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def cpu_seconds_of_others() -> float:
    """The time that other processes have so far spent on the allowed cores."""
    allowed = allowed_cores()
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    return sum(times.user + times.system + getattr(times, "nice", 0) for times in cores) - time.process_time()


class Threads:
    """Gives torch a thread for each free core. Waiting threads spin, so one too many makes a run ten times slower.

    Each phase of an iteration has its own count, as the environments' workers take cores only in the rollout.
    """

    WINDOW = 0.25  # seconds of a phase over which the other processes are measured
    PAUSE = 3.0  # seconds from a fall to the next rise, or two runs would keep taking the same core

    def __init__(self) -> None:
        self.fixed: int | None = 1  # a count to keep, whatever else runs; None follows the free cores
        self.maximum = min(torch.get_num_threads(), count_cores())  # OMP_NUM_THREADS lowers torch's own
        self.phase, self.batch_size = "start", sys.maxsize
        self.counts = {"start": self.maximum}  # the other phases begin with what start-up found
        self.elapsed: dict[str, float] = defaultdict(float)  # seconds so far in each phase's window
        self.taken: dict[str, float] = defaultdict(float)  # the other processes' CPU seconds in that window
        self.read_at, self.last_reading = time.monotonic(), cpu_seconds_of_others()
        self.may_rise_at = self.read_at

    def enter(self, phase: str, batch_size: int = sys.maxsize) -> None:
        """Set the threads for this phase. A small batch gains from at most one for each 16 of its rows."""
        if not self.fixed:
            self.measure()
        self.phase, self.batch_size = phase, batch_size
        count = self.fixed or self.counts.setdefault(phase, self.counts["start"])
        count = min(count, max(1, batch_size // 16))
        if count != torch.get_num_threads():  # setting it empties torch's caches
            torch.set_num_threads(count)

    def adjust(self) -> None:
        """Set them again, if that is due. Call it often within a phase."""
        if not self.fixed and time.monotonic() - self.read_at >= self.WINDOW:
            self.enter(self.phase, self.batch_size)

    def measure(self) -> None:
        """Add the time since the last reading to the phase's window. Once that is full, choose the phase's count."""
        phase = self.phase
        now, reading = time.monotonic(), cpu_seconds_of_others()
        self.elapsed[phase] += now - self.read_at
        self.taken[phase] += reading - self.last_reading
        self.read_at, self.last_reading = now, reading
        if self.elapsed[phase] < self.WINDOW:
            return
        busy_cores = self.taken.pop(phase) / self.elapsed.pop(phase)
        free_cores = int(len(allowed_cores()) - busy_cores + 0.3)  # a core that is 30% busy counts as free
        count = min(max(free_cores, 1), self.maximum)
        if falls := count < self.counts[phase]:
            self.may_rise_at = now + self.PAUSE
        if falls or now >= self.may_rise_at:
            self.counts[phase] = count


@contextmanager
def in_onednn() -> Iterator[None]:
    """Multiply float32 matrices with oneDNN, which on AMD's CPUs is twice as fast as MKL for large ones.

    torch picks oneDNN only if bfloat16 is allowed. `onednn_keeps_float32` checks that none is in fact used.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier


def onednn_keeps_float32() -> bool:
    x = torch.full((256, 256), 1 + 2**-20)  # bfloat16 would round it to 1
    with in_onednn():
        return torch.equal(x @ torch.eye(256), x)


# ---- Reading the flags -----------------------------------------------------------------------------------------------


def read_with(parse: Callable[[str], Any], shown_as: str) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec(
        1, shown_as, lambda words: parse(words[0]), lambda x: True, lambda x: [str(x)]
    )


def parse_json(text: str) -> Any:
    with suppress(RecursionError, UsageError):
        return plain(json.loads(text))
    raise ValueError(f"the limit is {LIMITS['nesting']} levels of nesting")


Kind = TypeVar("Kind")
Free = Annotated[Kind, "free"]
Whole = Annotated[int, (0, math.inf)]
Count = Annotated[int, (1, 10**6)]
Amount = Annotated[float, (0, math.inf)]
Fraction = Annotated[float, (0, 1)]
Interval = Annotated[int, (0, math.inf), read_with(lambda text: int(float(text) // 1), "STEPS")]
Steps = Annotated[int, (1, math.inf), read_with(lambda text: int(float(text) // 1), "STEPS")]
EnvId = Annotated[Any, read_with(str, "ID")]
Json = Annotated[dict[str, Any], read_with(parse_json, "JSON")]

LIMITS = dict(  # far above real use, so that a slip of the finger gets a message and does not fill the memory
    hidden_size=8192, mlp_layers=8192, lstm_size=8192, small_channels=8192, entries=1024, nesting=100,
    num_envs=262_144, separate_envs=16_384, num_workers=1024, num_threads=1024, eval_episodes=100_000,
)  # fmt: skip


def marks_of(hint: Any) -> list[Any]:
    """All that is inside a flag's type, such as its range and "free"."""
    return [hint, *(inner for part in get_args(hint) for inner in marks_of(part))]


FLAG_TYPES = get_type_hints(Args, globals(), include_extras=True)
MARKS = {each.name: marks_of(FLAG_TYPES[each.name]) for each in fields(Args)}


def parse_args(argv: list[str] | None = None) -> Args:
    """The flags that were typed; `train` fills in the others. --help takes its text from the comments in `Args`."""
    words = sys.argv[1:] if argv is None else argv
    words = [re.sub("^--v[-_]value", "--e-value", word) for word in words]  # CleanRL's name for it
    groups = []
    # Not inspect.getsource, which is slow, and fails under a profiler.
    source = re.findall(r"(?ms)^class Args\b.*?(?=^\w)", importlib.util.decode_source(SOURCE))[0]
    for text in source.split("\n    # -- "):  # a group for each heading
        flags = []
        for name, comment in re.findall(r"(?m)^    (?!given:)(\w+): .*?(?:  # (.*))?$", text):
            default = field(default_factory=partial(getattr, Args(), name))
            flags.append((name, Annotated[FLAG_TYPES[name], tyro.conf.arg(help=comment, prefix_name=False)], default))
        title = re.sub(r"\W+", "_", text.partition("\n")[0].lower()).strip("_")
        groups.append((title, make_dataclass(title, flags)))
    description = f"{Args.__doc__} With --check-flags, it only checks them."
    parsed: Any = tyro.cli(make_dataclass("Flags", groups), args=words, description=description)
    values = {name: x for group in asdict(parsed).values() for name, x in group.items()}
    # tyro does not say which values were typed, and which are defaults.
    typed = {name.replace("-", "_") for name in re.findall(r"(?m)^--([\w-]+)", "\n".join(words))}
    return Args(**{name: x for name, x in values.items() if name in typed or f"no_{name}" in typed})


def check_separate_envs(args: Args) -> None:
    if args.num_envs > LIMITS["separate_envs"]:
        raise UsageError(f"the limit of --num-envs is {LIMITS['separate_envs']:,}, except for a batched simulator")


def given_flags(args: Args) -> Data:
    """The flags that the user chose, checked."""
    if type(args) is not Args:
        raise UsageError(f"the fields of {type(args).__name__} would be lost: add your flags to Args itself")
    flags = {name: getattr(args, name) for name in MARKS}
    given = {name: x for name, x in flags.items() if name in vars(args)["given"] or x != getattr(Args(), name)}
    if args.flags_from is not None:
        file = read_flag_file(args)
        if "env_id" not in given:
            sends_logs = "track" not in given and file.flags["track"]
            check_trust(file.as_stored(sign), "give --env-id too", sends_logs)
        if "cuda" in given and file.flags["device"]:  # which would overrule it
            given.setdefault("device", None)
        given = file.chosen | given
    return {name: checked_flag(name, x) for name, x in given.items()}


def read_flag_file(args: Args) -> Any:
    require_package("--flags-from")
    return onefile_rl.read_flag_file(args.flags_from, MARKS, plain_flags(Args()))


def checked_flag(name: str, value: Any) -> Any:
    if name == "env_id":
        return value
    if name.endswith("kwargs"):  # the environment gets those as they are, apart from the time limit
        if not isinstance(value, dict):
            raise UsageError(f"""{as_flag(name)} must be a JSON object, such as '{{"size": 5}}'""")
        if (limit := plain(value).get("max_episode_steps")) is not None and (type(limit) is not int or limit < 1):
            raise UsageError(f"max_episode_steps in {as_flag(name)} must be a whole number above 0, not {limit!r}")
        return value | ({"max_episode_steps": limit} if limit else {})
    if isinstance(getattr(Args, name, None), tuple):  # a program may give a list, or one entry alone
        value = tuple(value) if isinstance(value, list | tuple | np.ndarray) else (value,)
    value = plain(value)
    choices = [mark for mark in MARKS[name] if isinstance(mark, str) and mark != "free"]
    low, high = next((mark for mark in MARKS[name] if isinstance(mark, tuple)), (-math.inf, math.inf))
    high = min(high, LIMITS.get(name, math.inf))
    entries = value if isinstance(value, tuple) else [value]
    if len(entries) > LIMITS["entries"]:
        raise UsageError(f"{as_flag(name)} has {len(entries):,} entries, and the limit is {LIMITS['entries']:,}")
    for x in entries:
        if choices and isinstance(x, str) and x not in choices:
            raise UsageError(f"{as_flag(name)} must be one of {', '.join(choices)}, not {x}")
        if isinstance(x, int | float) and not (abs(x) < math.inf and low <= x <= high):
            raise UsageError(f"{as_flag(name)} must be finite and from {low} to {high:,}, not {x}")
    is_whole = int in MARKS[name] and isinstance(value, float) and value.is_integer()  # a program may write 1e6
    return int(value) if is_whole else value


def resolve(given: Data, stored: Data, source: Data) -> Args:
    """Fill in the flags that were not given: those of the `stored` run, or else the preset's."""
    args = Args(**given)
    if not source and (args.eval_only or args.init_from is not None):
        raise UsageError(f"no checkpoint.pt in {args.init_from or args.run_dir or '--run-dir'}: give a run's folder")
    flags = (stored_flags(args, stored) if stored else preset_flags(args, source)) | given
    if flags.get("adaptive_kl"):
        flags["anneal_lr"] = given.get("anneal_lr", False)
    if args.eval_only and not flags.get("eval_episodes"):  # the run may have skipped its own evaluation
        flags["eval_episodes"] = args.eval_episodes
    args = Args(**flags)
    check_flags(args)
    return args


def stored_flags(args: Args, stored: Data) -> Data:
    """Those of a run that is continued or evaluated. A flag that the run predates had its default."""
    flags = {name: stored["args"].get(name, x) for name, x in plain_flags(Args()).items()}
    if "cuda" in vars(args)["given"] or not has_device(flags["device"]):  # it may have trained elsewhere
        flags["device"] = None
    if "env_id" not in vars(args)["given"]:
        check_trust(stored, "repeat its --env-id", sends_logs=flags["track"] and not args.eval_only)
    if stored.get("is_best") and not args.eval_only:
        raise UsageError(f"{args.run_dir} is a run's best agent: continue the folder above it, or use --init-from")
    has_trained_it = SOURCE_HASH in stored["progress"]["script_hashes"]
    if stored["args"].keys() - flags.keys() and not (has_trained_it or args.eval_only):
        raise UsageError(f"a script with other flags trained this run: use its {stored['progress']['script']}")
    for name, value in plain_flags(args).items():
        if name in vars(args)["given"] and "free" not in MARKS[name] and value != flags[name]:
            raise UsageError(
                f"{as_flag(name)} is {flags[name]} in this run, and {value} would be another experiment: "
                "leave the flag out, or use a new --run-dir (--init-from keeps the weights)"
            )
    return flags


def preset_flags(args: Args, source: Data) -> Data:
    """The defaults for a new run. `source` is the checkpoint of --init-from, whose weights need their network."""
    with opening(args):
        preset: str = args.preset or env_family(args)
    if preset not in PRESETS and not args.preset:
        preset = "continuous" if has_box(find_spaces(args)[1]) else "discrete"
    flags = PRESETS[preset] | {"preset": preset}
    if args.flags_from is not None:  # the preset may have changed since that run
        recorded = read_flag_file(args).filled_in(plain_flags(args), SOURCE_HASH)
        flags |= {name: checked_flag(name, x) for name, x in recorded.items()}
    network = "encoder hidden_size mlp_layers activation layer_norm lstm_size linear_std action_momentum damp_rare"
    network += " small_channels agent_index"
    if source:
        flags |= {name: source["args"].get(name, getattr(Args, name)) for name in network.split()}
        has_ladder = source["args"].get("ladder_steps") is not None
        flags["ladder_steps"] = 0 if has_ladder else None  # 0 gives plain noise, and keeps the critic's input
    for name, overridden in ("hidden_size", "mlp_layers"), ("gamma", "final_gamma"):
        if name in vars(args)["given"]:
            flags.pop(overridden, None)
    return flags


def plain(x: Any, depth: int = 0) -> Any:
    """In the types that JSON and checkpoints hold."""
    if depth > LIMITS["nesting"]:
        raise UsageError(f"a flag is nested too deeply: the limit is {LIMITS['nesting']}")
    if isinstance(x, dict):
        return {plain(key): plain(value, depth + 1) for key, value in x.items()}
    if isinstance(x, list | tuple):
        entries = [plain(entry, depth + 1) for entry in x]
        return entries if isinstance(x, list) else tuple(entries)
    if x is None or type(x) in (bool, int, float, str):
        return x
    with refusing(TypeError, f"a flag holds {x!r}, which cannot be stored", "give numbers, text or paths"):
        return x.tolist() if isinstance(x, np.generic | np.ndarray) else os.fspath(x)


def plain_flags(args: Args) -> Data:
    """As they are stored. A class or a function becomes its import path."""
    flags = {name: plain(getattr(args, name)) for name in MARKS if name not in ("env_id", "eval_only", "flags_from")}
    if isinstance(args.env_id, str):
        return {"env_id": args.env_id} | flags
    return {"env_id": f"{args.env_id.__module__}:{getattr(args.env_id, '__qualname__', '<object>')}"} | flags


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_spaces(args: Args) -> tuple[Space, Space]:
    with seeded(0), opening(args), closing(make_vector(args, [0])) as vector:
        return vector.single_observation_space, vector.single_action_space


def opening(args: Args) -> Any:
    """A wrong id, a bad argument or a missing package shows up when an environment is first made."""
    remedy = "check --env-id, which is an id or module:Class with no .py, and --env-kwargs. "
    remedy += "A library's task may need an extra, such as '.[mujoco]', '.[atari]' or '.[envpool]'"
    kinds = ImportError, gym.error.Error, EnvError, TypeError, AssertionError
    return refusing(kinds, f"cannot open {args.env_id}", remedy)


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

FORMAT = 3
SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()  # now, as the file may be edited while it runs
SOURCE_HASH = hashlib.sha256(SOURCE).hexdigest()


def read_checkpoint(folder: str | os.PathLike | None) -> Data:
    """The folder's checkpoint in today's layout, or an empty dict if it has none."""
    if folder is None or not os.path.exists(path := Path(folder, "checkpoint.pt")):
        return {}
    with refusing(Exception, f"cannot read {path}", "restore a backup, or use another folder"):
        data = path.read_bytes()  # in one read, as a live run may replace it
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError("wrong checksum")
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        is_older = stored["format"] < FORMAT
        signature = stored.get("signature")
        stored["is_own"] = bool(signature) and signature == sign(stored["args"], stored["script_hash"])
        if not re.fullmatch(r"[^/\\:]+", stored["progress"]["script"]):
            raise ValueError("its script lies outside the folder")
    if stored["format"] > FORMAT:
        raise UsageError(f"{path} has the newer format {stored['format']}: run the script that is stored beside it")
    if is_older:
        require_package(f"{path}, which has the older format {stored['format']},")
    return onefile_rl.migrate(stored) if is_older else stored


def sign(*facts: Any) -> str | None:
    """A mark on them that only this user can make. None if there is nowhere for the key."""
    with suppress(OSError):
        key = platformdirs.user_config_path("onefile-rl", ensure_exists=True) / "key"
        if not key.exists():
            with tempfile.NamedTemporaryFile(dir=key.parent, buffering=0) as new, suppress(FileExistsError):
                new.write(secrets.token_bytes())
                os.link(new.name, key)  # of runs that start together, only the first succeeds
        return hmac.new(key.read_bytes(), repr(facts).encode(), "sha256").hexdigest()
    return None


def check_trust(stored: Data, remedy: str, sends_logs: bool = False) -> None:
    """A folder is data. Unless it is the user's own, it may name only an id without a module, and numbers for it."""
    env_id = stored["args"]["env_id"]
    arguments = [stored["args"].get(name, {}) for name in ("env_kwargs", "eval_env_kwargs")]
    arguments.append(stored.get("progress", {}).get("env_settings", {}))
    are_numbers = all(isinstance(x, int | float | None) for kwargs in arguments for x in kwargs.values())
    if not stored["is_own"] and (":" in env_id or not are_numbers or sends_logs):
        plan = f"call {env_id!r} with {[x for x in arguments if x]}" + (", and log to W&B" if sends_logs else "")
        raise UsageError(f"this run is not signed with your key, and would {plan}. If you trust that, {remedy}")


def write_atomically(path: Path, content: bytes | Data) -> None:
    """Whenever this is killed, and whenever the disk fills, `path` holds the old content or the new."""
    unfinished = path.with_name(path.name + ".partial")
    unfinished.unlink(missing_ok=True)  # in someone else's folder, it could be a link
    with unfinished.open("wb") as file:
        file.write(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def lock_folder(folder: Path) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError("it is read-only")
    try:
        return filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise
    except OSError:  # some network file systems have no flock
        return filelock.SoftFileLock(folder / ".lock.soft", timeout=0).acquire()


def load_weights(agent: nn.Module, stored: Data) -> None:
    """All of them, apart from layers that either agent lists as `training_only`."""
    ours = {(key, x.shape) for key, x in agent.state_dict().items()}
    theirs = {(key, x.shape) for key, x in stored["agent"].items()}
    optional = {*getattr(agent, "training_only", []), *stored["training_only"]}
    if different := [key for key, _ in ours ^ theirs if key.split(".")[0] not in optional]:
        script = stored["progress"]["script"]
        raise UsageError(f"the stored network differs at {min(different)}: use its {script} and its network flags")
    agent.load_state_dict(stored["agent"], strict=False)


def pack_space(space: Any) -> Data:
    """In the types that a checkpoint can hold, so that `load_policy` need open no environment."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        packed = [(key if type(key) is int else str(key), pack_space(part)) for key, part in parts]
        return {"kind": "Dict" if isinstance(space, gym.spaces.Dict) else "Tuple", "parts": packed}
    kind = next((each.__name__ for each in get_args(ArraySpace) if isinstance(space, each)), "Text")
    names = {"low", "high", "bounded_below", "bounded_above", "n", "nvec", "start"} & vars(space).keys()
    arrays = {name: torch.tensor(np.array(getattr(space, name))) for name in sorted(names)}
    return {"kind": kind, "dtype": str(space.dtype), **arrays}


def describe_task(observation_space: Space, action_space: Space) -> dict[str, str]:
    """What trained weights depend on, beside the flags. The bounds of an observation do not matter."""
    observed = {key_of(path): (x.shape, option_counts(x)) for path, x in observed_parts(observation_space).items()}
    task = {"observations": observed, "action parts": list(leaves(action_space)), "actions": action_space}
    wrappers = [getattr(wrapper, "func", wrapper) for wrapper in WRAPPERS]  # a partial's function
    task["WRAPPERS"] = [getattr(wrapper, "__name__", type(wrapper).__name__) for wrapper in wrappers]
    return {name: str(x) for name, x in task.items()}


def describe_code(args: Args, sources: dict[str, str], maker_hash: str) -> dict[str, str]:
    """Hashes of the user's code for the environment, by which a later edit is noticed."""
    hashes = {module: digest(text) for module, text in sources.items()}
    name = plain_flags(args)["env_id"]
    if not isinstance(args.env_id, str) and ("__main__" in hashes or name.startswith("__main__:")):
        hashes["__main__"] = maker_hash  # the rest of that program only launches runs
    is_nameless = "<" in name or inspect.ismethod(args.env_id)  # as a lambda is, so only its hash says which it is
    return ({"function": maker_hash} if is_nameless else {}) | {"environment's source": str(hashes)}


def env_sources(env_id: Any) -> dict[str, str]:
    """The texts of the user's own modules that an environment comes from, and of those that they import."""
    names = [env_id.rpartition(":")[0]] if isinstance(env_id, str) else []
    with suppress(gym.error.Error):  # EnvPool's ids have no spec
        spec = find_spec(env_id)
        maker: Any = spec.entry_point or spec.vector_entry_point
        names.append(maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "func", maker).__module__)
    sources = {}
    while names:
        module: Any = sys.modules.get(name := names.pop())
        path = getattr(module, "__file__", None) or ""
        is_library = "-packages" in path or name.partition(".")[0] in {*sys.stdlib_module_names, "onefile_rl"}
        if name in sources or is_library or not path.endswith(".py") or path == __file__:
            continue
        sources[name] = importlib.util.decode_source(Path(path).read_bytes()).partition("\nif __name__ ==")[0]
        for node in ast.walk(ast.parse(sources[name])):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return dict(sorted(sources.items()))


def describe(x: Any, outer: tuple = ()) -> Any:
    """What tells apart two objects, lambdas or classes of the main program, and is the same in another process."""
    is_in_main = getattr(x, "__module__", None) == "__main__"
    if any(x is each for each in outer):
        return "itself"
    outer += (x,)
    if inspect.isfunction(x) and (is_in_main or "<" in x.__qualname__):
        used = [value for scope in inspect.getclosurevars(x)[:2] for _, value in sorted(scope.items())]
        # Of `options.size`, only that attribute counts.
        used = [
            [vars(y)[name] for name in x.__code__.co_names if name in getattr(y, "__dict__", ())] or y for y in used
        ]
        x = x.__code__, x.__defaults__, x.__kwdefaults__, used
    elif inspect.isclass(x) and is_in_main:
        x = x.__bases__, {name: y for name, y in vars(x).items() if callable(y) or not name.startswith("_")}
    elif inspect.iscode(x):
        x = x.co_code, x.co_consts, x.co_names
    elif isinstance(x, partial):
        x = x.func, x.args, x.keywords
    elif inspect.ismethod(x):
        x = x.__func__, x.__self__
    elif type(x).__repr__ is object.__repr__:
        x = type(x), getattr(x, "__dict__", None)
    if not isinstance(x, tuple | list | dict | set | frozenset):
        return re.sub(r" (at 0x|from ').*", "", repr(x))  # without addresses and paths
    parts = x.items() if isinstance(x, dict) else x if isinstance(x, tuple | list) else sorted(x, key=repr)
    return [describe(part, outer) for part in parts if len(outer) < 16]


def digest(x: Any) -> str:
    return hashlib.sha256(str(x).encode()).hexdigest()[:8]


def is_same_script(folder: str | os.PathLike, stored: Data) -> bool:
    """Whether this script trained the run last. If not, the same weights may act otherwise here, so say that."""
    trainer = Path(folder, stored["progress"]["script"])
    differs = trainer.exists() and trainer.read_bytes() != SOURCE
    if differs and stored["global_step"]:
        warn(f"this script differs from {trainer}, which trained the run")
    return not differs


def load_policy(run_dir: str | os.PathLike, env_id: str | None = None) -> Any:
    """The policy of a run, or of its best/, on the CPU: `policy(obs)` gives an action, `policy.reset()` forgets."""
    require_package("load_policy")
    if not (stored := read_checkpoint(run_dir)):
        raise UsageError(f"no checkpoint.pt in {run_dir}: load_policy needs the folder of a run")
    if stored.get("is_adapted") and env_id != stored["args"]["env_id"]:  # only such a run opens its environment
        check_trust(stored, "repeat its id as load_policy's env_id, or as the export's --env-id")
    is_same_script(run_dir, stored)
    policy = onefile_rl.load_policy(stored, Agent, Args, find_spaces)
    load_weights(policy.agent, stored)
    return policy


# ---- A run -----------------------------------------------------------------------------------------------------------


class Run:
    """The bookkeeping of one experiment: its flags, its environments, its folder, and when to log and save."""

    read = staticmethod(read_checkpoint)

    def __init__(self, args: Args, callback: Callable | None, cleanup: ExitStack) -> None:
        self.callback = callback
        self.cleanup = cleanup
        self.given = given_flags(args)
        args = Args(**self.given)  # with those of --flags-from
        maker_hash = digest(describe(args.env_id))  # before a call can change what it holds
        self.stored = self.read(args.run_dir)  # the checkpoint to continue or evaluate; empty for a new run
        self.source = self.stored or self.read(args.init_from)  # the checkpoint that gives the first weights
        self.args = args = resolve(self.given, self.stored, self.source)
        self.global_step = self.stored.get("global_step", 0)
        fresh: Data = dict(id=secrets.token_hex(4), script=SCRIPT.name, script_hashes=[], given=[], earlier_budgets=[])
        fresh.update(iteration=0, seconds=0.0, episodes=0, recent_returns=[])
        self.progress: Data = self.stored.get("progress", fresh)  # saved too, with any plain values that you add
        if not (self.global_step or args.eval_only):  # if an earlier start failed, the mended code begins afresh
            self.progress.update(script_hashes=[], env_hashes=[])
            self.source = self.source if args.init_from else {}
        name = re.sub(r"(?a)\W", "-", f"{plain_flags(args)['env_id'][:60]}__{args.exp_name[:60]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{int(time.time())}__{self.progress['id']}")
        self.signal = 0
        self.evaluation: Data = {}  # the latest
        self.compiled: Callable[[Callable], Callable] = lambda function: function
        if args.compile:
            require_package("--compile")
            self.compiled = cleanup.enter_context(onefile_rl.compiler(replay_lstm))
        self.set_up_torch()

        self.env_cleanup = cleanup.enter_context(ExitStack())
        with opening(args):
            self.family = env_family(args)
            opened = self.open_for_evaluation(args) if args.eval_only else self.open_for_training()
            self.vector = self.env_cleanup.enter_context(opened)
        self.spaces = self.vector.single_observation_space, self.vector.single_action_space
        self.sources = env_sources(args.env_id)
        self.task = describe_task(*self.spaces) | describe_code(args, self.sources, maker_hash)

    def set_up_torch(self) -> None:
        warn.cache_clear()
        self.device = find_device(self.args)
        self.cleanup.enter_context(seeded(make_seeds(self.args.seed, "agent", 1)[0] + self.global_step))
        self.threads = Threads()
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # orthogonal weights depend on the thread count
        if self.device.type == "cuda":
            cudnn: Any = torch.backends.cudnn
            self.set_until_done(cudnn, "deterministic", self.args.torch_deterministic)
            for backend in torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn:
                self.set_until_done(backend, "fp32_precision", "tf32" if self.args.tf32 else "ieee")
        if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
            # By default glibc returns a CNN's activations to the system after every step, only to fault them in again.
            mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
            mallopt(-1, 2**28)  # M_TRIM_THRESHOLD

    def place(self, agent: Agent) -> Agent:
        """Choose between the GPU and the CPU, now that the network is known, and move the agent there."""
        if not self.wants_gpu(agent):
            self.device = torch.device("cpu")
        return agent.to(self.device, None if widest_float(self.device) == torch.float64 else torch.float32)

    def wants_gpu(self, agent: Agent) -> bool:
        """A CPU is done with a small network before a GPU has launched its kernels."""
        is_asked = not {"cuda", "device"}.isdisjoint([*self.given, *(self.progress["given"] or ())])
        work = sum(parameter.numel() for parameter in agent.parameters()) * self.args.num_envs * self.args.num_steps
        return is_asked or work > 5e7 or agent.encoder.has_cnn or self.family == "simulator"

    def choose_threads_and_library(self) -> None:
        """In a small network, calls cost more than arithmetic, and neither threads nor oneDNN gain anything."""
        is_on_cpu = self.device.type == "cpu"
        work = self.size * self.vector.num_envs * self.args.num_steps  # parameters x steps of a rollout
        needs_threads = is_on_cpu and (self.size > 500_000 or work > 5e8)
        self.threads.fixed = self.args.num_threads or (None if needs_threads else 1)
        self.threads.enter("start")
        self.learns_in_onednn = is_on_cpu and IS_AMD and work > 5e7 and onednn_keeps_float32()

    def set_until_done(self, settings: Any, name: str, value: Any) -> None:
        self.cleanup.callback(setattr, settings, name, getattr(settings, name))
        setattr(settings, name, value)

    def open(self, args: Args, seeds: list[int]) -> Any:
        with seeded(seeds[0]):  # for what environments draw from the global generators as they are made
            vector = make_vector(args, seeds)
        if self.source.get("is_adapted"):
            require_package("A run whose weights read the spaces otherwise")
            vector = onefile_rl.adapt_spaces(vector)
        return closing(vector)

    def open_for_training(self) -> Any:
        return self.open(self.args, make_seeds(self.args.seed, f"training from {self.global_step}", self.args.num_envs))

    def open_for_evaluation(self, args: Args) -> Any:
        kwargs = args.env_kwargs | args.eval_env_kwargs
        if self.family == "simulator" and args.eval_only and args.capture_video:  # it may start only once
            kwargs["render_mode"] = "rgb_array"
        return self.open(replace(args, env_kwargs=kwargs), evaluation_seeds(args, self.family)[1])

    def restore(self, agent: Agent, **parts: Any) -> None:
        """Load the agent and the other parts from --run-dir, or the agent alone from --init-from."""
        self.agent = agent
        self.parts = parts
        self.try_normalizers()
        for group in self.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self.size = sum(parameter.numel() for parameter in agent.parameters())
        self.choose_threads_and_library()
        if not self.source:
            return
        is_continued = self.stored and not self.args.eval_only
        is_transfer = not self.stored  # by --init-from
        for name, before in self.source["task"].items():
            if is_transfer and name in ("environment's source", "function"):
                continue
            if before != self.task.get(name):
                change = f"the weights were trained with the {name} {before}, and now meet {self.task.get(name)}"
                if name in ("observations", "action parts") or (name in ("WRAPPERS", "function") and is_continued):
                    remedy = "for any number of agents, train with --no-agent-index" if "obs/agent" in before else ""
                    raise UsageError(f"{change}: that is another experiment; {remedy or 'restore it, or start anew'}")
                warn(change)
        if is_transfer and "init_log_std" in self.given:
            self.source["agent"] |= {key: x for key, x in agent.state_dict().items() if key.endswith("_std")}
        load_weights(agent, self.source)
        agent.reward_scaler.is_inherited = is_transfer
        if is_continued:
            self.load_parts()
            self.note_budget()

    @property
    def param_groups(self) -> list[Data]:
        return [group for part in self.parts.values() for group in getattr(part, "param_groups", [])]

    def load_parts(self) -> None:
        initial_rates = [group["initial_lr"] for group in self.param_groups]  # a checkpoint may lack them
        remedy = f"continue the run with its {self.progress['script']}, or start a new one with --init-from"
        for name, part in self.parts.items():
            with refusing((KeyError, ValueError, RuntimeError), f"the checkpoint has no {name} like this", remedy):
                part.load_state_dict(self.stored[name])
        for group, rate in zip(self.param_groups, initial_rates, strict=True):
            group["initial_lr"] = rate

    def try_normalizers(self) -> None:
        """On copies, so that `teach` refuses a faulty one before there is a folder."""
        for normalizer in (x for x in self.agent.modules() if isinstance(x, Normalizer)):
            with suppress(RuntimeError, AttributeError):  # yours may take rows of another size, or keep no mean
                rows = torch.arange(8.0, device=self.device).unsqueeze(-1).repeat(1, len(normalizer.mean))
                teach(copy.deepcopy(normalizer), rows)

    def check_optimizers(self) -> None:
        """One that is not saved would start anew when the run continues, so look in `train` and in the agent."""
        modules = nn.ModuleList(x for x in (self.agent, *self.parts.values()) if isinstance(x, nn.Module))
        scopes = [frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is train.__code__]
        scopes += map(vars, modules.modules())
        for name, value in (item for scope in scopes for item in scope.items()):
            for x in tree_leaves(value):
                if isinstance(x, torch.optim.Optimizer | LRScheduler) and x not in self.parts.values():
                    raise UsageError(f"the {type(x).__name__} in `{name}` would not be saved: give it to run.restore")
        for name, part in self.parts.items():
            if {p for group in getattr(part, "param_groups", []) for p in group["params"]} - set(modules.parameters()):
                raise UsageError(f"{name} trains weights that would not be saved: make their module part of Agent")
            if isinstance(part, LRScheduler) and (self.args.anneal_lr or getattr(self.args, "adaptive_kl", None)):
                raise UsageError(f"{name} would be overruled: use --no-anneal-lr, and no --adaptive-kl")

    def note_budget(self) -> None:
        """A run whose schedule gets a new budget midway is not the run that had it from the start."""
        earlier = self.stored["args"]["total_timesteps"]
        budget = max(self.args.total_timesteps, min(self.global_step, earlier))  # steps cannot be taken back
        self.args = replace(self.args, total_timesteps=budget)
        has_schedule = self.args.anneal_lr or getattr(self.args, "final_gamma", None) is not None
        has_schedule |= bool(self.args.ladder_steps) or self.args.norm_obs_until < 1
        if has_schedule and self.global_step and budget != earlier:
            self.progress["earlier_budgets"].append(earlier)
            print(f"Note: the budget was {earlier:,}, so the schedule is now {self.global_step / budget:.0%} through.")

    def check_room(self, rollouts: int, flags: str) -> None:
        step_size = sum(math.prod(x.shape) * x.dtype.itemsize + 32 for x in observed_parts(self.spaces[0]).values())
        needed = rollouts * self.vector.num_envs * (self.args.num_steps + 1) * step_size
        if hasattr(os, "sysconf") and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UsageError(f"{needed / 2**30:,.0f} GiB of rollouts do not fit in memory: lower {flags}")

    def start(self) -> Envs:
        """Reset the training environments, and open the folder."""
        self.check_room(3 if self.device.type == "cpu" else 0, "--num-envs or --num-steps")  # a GPU says so itself
        ask = ask_each(self.vector, "update_running_mean")  # only Gymnasium's normalising wrappers have that
        if not self.stored and (find_method(self.vector, "update_running_mean") or (ask and ask().any())):
            raise UsageError("remove NormalizeObservation and NormalizeReward: the agent scales both, and saves how")
        self.check_optimizers()
        self.hooks = self.make_hooks()
        self.connect_callback()
        with refusing(EnvError, f"cannot start {self.args.env_id}", "correct it"), torch.inference_mode():
            envs = Envs(self.vector, self.agent.actions, self.args)
            if stagger := find_method(self.vector, "stagger"):
                stagger()
        if self.args.stagger and not stagger:
            warn("--stagger has no effect on a ready-made batch")
        needs_mask = self.given.get("mask_actions") or (self.stored and self.args.mask_actions)
        if needs_mask and not envs.has_mask:
            raise UsageError(f"--mask-actions needs discrete actions and a mask, and {self.args.env_id} gave none")
        self.args = replace(self.args, mask_actions=envs.has_mask)  # so that a loaded policy knows
        self.episodes = Episodes(envs.num_envs, skips_first=bool(stagger))
        self.catch_signals()
        self.open_folder()
        self.is_finished = self.global_step >= self.args.total_timesteps
        self.began_at = self.saved_at = time.perf_counter()
        return envs

    def connect_callback(self) -> None:
        takes_envs = inspect.isfunction(self.callback) and "envs" in inspect.signature(self.callback).parameters
        if takes_envs or "env_settings" in self.progress or (self.callback and HAS_PACKAGE):
            require_package("A callback that changes the environments")
            self.callback = onefile_rl.connect_callback(self.callback, self)

    def make_hooks(self) -> list[Any]:
        args = self.args
        has_state = self.family == "turns" or find_method(self.vector, "state_dict") or "simulator" in self.progress
        if not (has_state or args.eval_interval or args.eval_env_kwargs or args.capture_video or args.log_info):
            return []
        require_package("--eval-interval, --eval-env-kwargs, --capture-video, --log-info or a simulator's state")
        return onefile_rl.make_hooks(self)

    def open_folder(self) -> None:
        """Lock the folder, write what describes the run, and start the logs."""
        folder = self.folder
        if self.args.track:
            check_wandb(self.args)
        for name in "config.json", "episodes.csv", "evals.csv", "best", SCRIPT.name:
            if not self.stored and os.path.exists(folder / name):
                raise UsageError(f"{folder / name} is in the way, with no checkpoint to continue: use a new --run-dir")
        with refusing(OSError, f"{folder} is in use by a live run, or cannot be written", "use another --run-dir"):
            self.cleanup.enter_context(lock_folder(folder))
        if read_checkpoint(folder).get("global_step", 0) != self.global_step:
            raise UsageError(f"another run saved to {folder} while this one was starting: start it again")
        progress = self.progress
        progress["episodes"] = cut_back_episodes(folder / "episodes.csv", progress["episodes"], self.global_step)
        if self.stored and not is_same_script(folder, self.stored):  # the folder keeps each that has trained it
            progress["script"] = f"{SCRIPT.stem}_edit_{SOURCE_HASH[:8]}.py"
        progress["script_hashes"] = list(dict.fromkeys([*progress["script_hashes"], SOURCE_HASH]))
        progress["env_hashes"] = list(dict.fromkeys([*progress.get("env_hashes", []), digest(self.task)]))
        if progress["given"] is not None:  # an older run may have no record of them
            progress["given"] = sorted({*progress["given"], *self.given})
        self.write_checkpoint(folder)
        write_atomically(folder / progress["script"], SOURCE)
        for name, text in self.sources.items():
            (folder / "environment").mkdir(exist_ok=True)
            write_atomically(folder / "environment" / f"{name}-{digest(text)}.py", text.encode())
        config: Data = dict(args=plain_flags(self.args), free=[name for name in MARKS if "free" in MARKS[name]])
        config |= {key: progress[key] for key in ("given", "earlier_budgets", "script", "script_hashes", "env_hashes")}
        config["signature"] = sign(json.dumps(config["args"]))  # for --flags-from
        packages = (each.metadata for each in importlib.metadata.distributions())
        versions = {each["Name"]: each["Version"] for each in packages}
        write_atomically(folder / "config.json", config | dict(command=sys.orig_argv, versions=versions))
        (folder / "summary.json").unlink(missing_ok=True)
        self.logs = Logs(self)

    def catch_signals(self) -> None:
        def note(number: int, frame: Any) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C stops at once
            faulthandler.dump_traceback_later(20, exit=True, file=2)  # if a step hangs, the last checkpoint stands

        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            for number in signal.Signals:
                is_ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN  # under nohup
                if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") and not is_ignored:
                    earlier_handler = signal.signal(number, note)
                    self.cleanup.callback(signal.signal, number, earlier_handler)
            self.cleanup.callback(faulthandler.cancel_dump_traceback_later)

    def check_signals(self) -> None:
        """A safe place to change the threads, and to save and exit if a signal has come."""
        self.threads.adjust()
        if self.signal:
            faulthandler.cancel_dump_traceback_later()
            self.save()
            with suppress(OSError):  # the terminal may have gone
                tqdm.write(f"Saved at step {self.global_step:,}. To continue, give --run-dir {self.folder}")
            raise SystemExit(128 + self.signal)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A part of an iteration. It gets the threads and the matrix library that suit it, and its time is charted."""
        is_acting = name == "rollout"
        self.threads.enter(name, self.vector.num_envs if is_acting else sys.maxsize)
        start = time.perf_counter()
        with in_onednn() if self.learns_in_onednn and not is_acting else nullcontext():
            yield
        self.logs.add({f"time/{name}": time.perf_counter() - start, f"threads/{name}": torch.get_num_threads()})

    def record(self, rollout: Data, metrics: Data) -> None:
        """End an iteration. A metric is a number, a tensor [T, N] for a histogram of its valid steps, or an image."""
        arrays = {tag: x for tag, x in metrics.items() if math.prod(np.shape(x)) > 1}
        self.logs.add_arrays(arrays, rollout["valid"])
        metrics = {tag: float(x) for tag, x in metrics.items() if tag not in arrays}
        for tag, number in metrics.items():
            if not math.isfinite(number):
                raise FloatingPointError(f"{tag} is {number}, after step {self.global_step}")
        step_counts, episodes = self.episodes.add(rollout)
        steps = self.global_step + step_counts.cumsum()  # after each row
        self.global_step = int(steps[-1])
        self.progress["iteration"] += 1
        self.progress["seconds"] += time.perf_counter() - self.began_at
        self.progress["episodes"] += len(episodes["row"])
        self.progress["recent_returns"] = [*self.progress["recent_returns"], *episodes["return"].tolist()][-100:]
        self.logs.add(metrics)
        metrics |= self.logs.add_episodes(steps, episodes)
        for hook in self.hooks:
            more = hook.after_iteration(rollout)
            self.logs.add({tag: x for tag, x in more.items() if not tag.startswith("eval/")})  # `evaluate` charts those
            metrics |= more
        if self.global_step - self.logs.charted_at >= self.args.log_interval:
            if HAS_PACKAGE:
                self.logs.add(onefile_rl.scale_metrics(self.agent, rollout, self.args))
            self.logs.chart()
        if time.perf_counter() - self.saved_at >= self.args.checkpoint_interval:
            self.save()
        self.is_finished = self.call_back(metrics) or self.global_step >= self.args.total_timesteps
        self.began_at = time.perf_counter()  # so that `seconds` counts training alone

    def call_back(self, metrics: Data) -> bool:
        """Whether the callback asks the run to end."""
        return bool(self.callback and self.callback(self.global_step, metrics))

    def save(self) -> None:
        self.logs.flush()  # first, so that the logs are never behind the checkpoint
        self.write_checkpoint(self.folder)
        self.saved_at = time.perf_counter()

    def write_checkpoint(self, folder: Path, **more: Any) -> None:
        agent = self.agent
        if any(x.isnan().any() for x in agent.buffers()) or not all(x.isfinite().all() for x in agent.parameters()):
            raise FloatingPointError(f"the weights are NaN or infinite at step {self.global_step:,}")
        stored = {name: part.state_dict() for name, part in self.parts.items()}
        stored.update(format=FORMAT, agent=agent.state_dict(), training_only=getattr(agent, "training_only", []))
        stored.update(args=plain_flags(self.args), global_step=self.global_step, progress=self.progress, **more)
        stored.update(task=self.task, spaces=list(map(pack_space, self.spaces)))
        stored.update(is_adapted=self.source.get("is_adapted", False), script_hash=SOURCE_HASH)
        stored.update(signature=sign(stored["args"], SOURCE_HASH))
        data = io.BytesIO()
        torch.save(stored, data)
        torch.load(io.BytesIO(data.getvalue()), "cpu")  # a NumPy number, say, saves well and then will not load
        write_atomically(folder / "checkpoint.pt", data.getvalue())
        counts = dict(global_step=self.global_step, episodes=self.progress["episodes"])
        write_atomically(folder / "progress.json", counts)  # for tools that do not import torch

    def summary(self) -> Data:
        seconds = self.progress["seconds"]
        recent = self.progress["recent_returns"]
        summary = dict(global_step=self.global_step, seconds=seconds, sps=self.global_step / (seconds or 1))
        return summary | dict(train_return=fmean(recent) if recent else None, eval_return=None, eval_capped=None)

    def finish(self) -> Data:
        self.save()
        summary = self.summary()
        write_atomically(self.folder / "summary.json", summary)
        self.logs.bar.close()
        print(f"Trained {self.global_step:,} steps in {summary['seconds']:,.1f} s: {self.logs.status()}")
        if summary["train_return"] is None:
            print("If the episodes have no end of their own, give max_episode_steps in --env-kwargs.")
        if not shares_simulator(self.args, self.family):
            self.env_cleanup.close()  # some environments allow only one at a time
        if self.args.eval_episodes:
            result = self.evaluate()
            report(result, self.folder / "eval.json")
            summary.update(eval_return=fmean(result["returns"]), eval_capped=result["capped"])
            write_atomically(self.folder / "summary.json", summary)
        for hook in self.hooks:
            hook.after_run()
        if HAS_PACKAGE:
            onefile_rl.explain_stall(self)
        return summary

    def report_evaluation(self) -> Data:
        """What --eval-only does. It takes no lock, so the run may be training meanwhile."""
        own_flags = plain_flags(Args()) | self.stored["args"]
        own_flags["eval_episodes"] = own_flags["eval_episodes"] or Args.eval_episodes
        is_own_test = is_same_script(self.folder, self.stored) and self.stored["task"].items() <= self.task.items()
        is_own_test &= all(plain_flags(self.args)[name] == own_flags[name] for name in EVALUATION_FLAGS)
        result = {}
        if self.args.eval_episodes:
            result = self.play(self.agent, self.vector, self.args)
            path = self.folder / "eval.json"
            with suppress(FileNotFoundError, ValueError):  # then there is no result to keep
                step = json.loads(path.read_bytes())["global_step"]  # a live run may have gone on
                if step > self.global_step or (step == self.global_step and not is_own_test):
                    path = path.with_name(f"eval-{self.global_step}-{digest(result['settings'])}.json")
            report(result, path)
        if self.family != "simulator":
            self.env_cleanup.close()  # some environments allow only one at a time
        for hook in self.make_hooks():
            hook.after_run()
        return result

    def evaluate(self) -> Data:
        """Score the agent as it now is in training, once, and chart that."""
        if self.evaluation.get("global_step") != self.global_step:
            is_shared = shares_simulator(self.args, self.family)
            with nullcontext(self.vector) if is_shared else self.open_for_evaluation(self.args) as vector:
                self.evaluation = self.play(self.agent, vector, self.args)
            if self.evaluation != self.progress.get("evaluation"):  # else --eval-interval has charted it before
                self.logs.add(evaluation_metrics(self.evaluation))
                self.logs.chart()
        return self.evaluation

    @torch.inference_mode()
    def play(self, agent: Any, vector: Any, args: Args) -> Data:
        """An evaluation's result."""
        self.threads.enter("evaluation", vector.num_envs)
        play = onefile_rl.play_turns if self.family == "turns" else play_episodes
        with seeded(evaluation_seeds(args, self.family)[0]):
            result = play(self, copy.deepcopy(agent).eval(), vector, args)
        settings = {name: plain_flags(args)[name] for name in EVALUATION_FLAGS}
        settings.update(script_hash=SOURCE_HASH, env_hash=digest(self.task))
        return result | {"global_step": self.global_step, "settings": settings}


# ---- Logs and evaluation ---------------------------------------------------------------------------------------------

EVALUATION_FLAGS = "eval_episodes", "eval_greedy", "eval_max_steps", "eval_seed", "eval_env_kwargs"
HEADING = b"global_step,return,length,seconds"


class Episodes:
    """Adds up the raw rewards of each environment's episode, from one rollout to the next."""

    def __init__(self, num_envs: int, skips_first: bool) -> None:
        self.returns = np.zeros(num_envs)
        self.lengths = np.zeros(num_envs, int)
        self.is_whole = np.full(num_envs, not skips_first)  # after `stagger`, the first episodes are cut short

    def add(self, rollout: Data) -> tuple[np.ndarray, Data]:
        """The number of valid steps in each row, and the episodes that ended, each with its `row`."""
        rewards, valid, ended = (rollout[key].cpu().numpy() for key in ("reward", "valid", "ended"))
        num_envs = len(self.returns)
        # Environment n's k-th episode in this rollout is summed in slot k * N + n.
        episode = ended.cumsum(0) - ended
        slots = episode * num_envs + np.arange(num_envs)
        open_slots = ended.sum(0) * num_envs + np.arange(num_envs)  # of the episodes that go on
        in_order = np.append(slots[0], slots)  # what earlier rollouts have summed comes first
        size = open_slots.max() + 1
        returns = np.bincount(in_order, np.append(self.returns, rewards), size)
        lengths = np.bincount(in_order, np.append(self.lengths, valid), size).astype(int)
        self.returns, self.lengths = returns[open_slots], lengths[open_slots]
        kept = ended & (self.is_whole | (episode > 0))
        self.is_whole |= ended.any(0)
        episodes = {"row": kept.nonzero()[0], "return": returns[slots[kept]], "length": lengths[slots[kept]]}
        return valid.sum(1), episodes | {"success": rollout["success"].cpu().numpy()[kept]}


def episode_metrics(episodes: Data) -> dict[str, list[float]]:
    metrics = {f"charts/episodic_{name}": episodes[name].tolist() for name in ("return", "length")}
    return metrics | {"charts/success_rate": episodes["success"][~np.isnan(episodes["success"])].tolist()}


def cut_back_episodes(path: Path, count: int, step: int) -> int:
    """Drop the rows that a killed run wrote after its checkpoint, and no others. Returns how many are left."""
    if not path.exists() or not path.stat().st_size:
        write_atomically(path, HEADING + b"\n")
        return 0
    with path.open("r+b") as file:
        has_heading = file.readline().strip(b"\xef\xbb\xbf\r\n") == HEADING  # a spreadsheet may add those bytes
        kept = sum(row[:1].isdigit() and row.count(b",") == 3 for row in itertools.islice(file, count))
        end = file.tell()
        dropped = (row.partition(b",")[0] for row in file if row.endswith(b"\n") and row.strip(b",\r\n"))
        if not (has_heading and kept == count and all(x.isdigit() and int(x) > step for x in dropped)):
            cause = "other rows than the run wrote" if has_heading else "another first line or separator"
            form = f"the line {HEADING.decode()} and then {count:,} rows with commas, in order"
            raise UsageError(f"{path} has {cause}, as if a spreadsheet had saved it: make it {form}, or move it away")
        file.truncate(end)
        file.seek(end - 1)
        file.write(b"" if file.read(1) == b"\n" else b"\n")
    return count


class Logs:
    """episodes.csv, TensorBoard, W&B and the terminal. Opening them cuts the charts back to the checkpoint."""

    def __init__(self, run: Run) -> None:
        self.run = run
        step = self.charted_at = run.global_step
        self.pending: dict[str, list[float]] = defaultdict(list)  # the next chart point will be their means
        self.histograms: Data = {}  # the latest under each tag
        self.images: Data = {}
        self.csv = run.cleanup.enter_context((run.folder / "episodes.csv").open("ab"))
        if any(run.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)  # TensorBoard reads files in order of name, which is only right for different seconds
        self.board = run.cleanup.enter_context(SummaryWriter(run.folder, purge_step=step and step + 1, flush_secs=10))
        self.board.add_text("hyperparameters", f"```\n{json.dumps(plain_flags(run.args), indent=2)}\n```", step)
        self.wandb = start_wandb(run) if run.args.track else None
        print(f"{plain_flags(run.args)['env_id']} on {type(run.vector.unwrapped).__name__}, preset {run.args.preset}")
        print(f"  observations  {run.spaces[0]!s:.200}")
        print(f"  actions       {run.spaces[1]!s:.200}{', masked' if run.args.mask_actions else ''}")
        threads = run.threads.fixed or f"up to {run.threads.maximum}"
        print(f"  network       {run.size:,} parameters, on {run.device}, with {threads} thread(s)")
        print(f"  folder        {run.folder}, from step {step:,}", flush=True)
        self.printed_at = time.monotonic()
        bar = tqdm(total=run.args.total_timesteps, initial=step, unit_scale=True, leave=False, disable=None)
        self.bar = run.cleanup.enter_context(bar)

    def add(self, metrics: dict[str, float]) -> None:
        for tag, number in metrics.items():
            self.pending[tag].append(number)

    def add_arrays(self, arrays: Data, valid: Tensor) -> None:
        steps, num_envs = valid.shape
        for tag, array in arrays.items():
            x = array.detach() if isinstance(array, Tensor) else as_tensor(array, valid.device)
            if x.dtype != torch.uint8 and x.shape[:2] in ((steps, num_envs), (steps + 1, num_envs)):
                self.histograms[tag] = x[:steps][valid.to(x.device)]
            else:
                require_package(f"The image {tag}")
                self.images[tag] = onefile_rl.as_image(tag, x.cpu())

    def add_episodes(self, steps: np.ndarray, episodes: Data) -> dict[str, float]:
        """Returns their means. `steps` is the global step after each row of the rollout."""
        columns = steps[episodes["row"]], episodes["return"], episodes["length"]
        template = "{},{},{}," + f"{self.run.progress['seconds']:.3f}\n"
        self.csv.write("".join(map(template.format, *(x.tolist() for x in columns))).encode())
        values = episode_metrics(episodes)
        for tag, numbers in values.items():
            self.pending[tag] += numbers
        self.pending["charts/SPS"] = [self.run.summary()["sps"]]
        return {tag: fmean(numbers) for tag, numbers in values.items() if numbers}

    def chart(self) -> None:
        step = self.charted_at = self.run.global_step
        point: Data = {tag: fmean(numbers) for tag, numbers in self.pending.items() if numbers}
        self.pending.clear()
        self.csv.flush()
        for tag, value in point.items():
            self.board.add_scalar(tag, value, step)
        for tag, values in self.histograms.items():
            if len(values):
                self.board.add_histogram(tag, values, step, bins=20)  # few, as event files grow
        for tag, image in self.images.items():
            self.board.add_image(tag, image, step, dataformats="HWC")
            if self.wandb:
                point[tag] = importlib.import_module("wandb").Image(image)
        self.histograms.clear()
        self.images.clear()
        if self.wandb and point:
            self.wandb.log(point | {"global_step": step})
        self.bar.set_postfix_str(self.status(), refresh=False)
        self.bar.update(min(step, self.run.args.total_timesteps) - self.bar.n)
        if self.bar.disable and time.monotonic() - self.printed_at > 10:  # there is no terminal
            self.printed_at = time.monotonic()
            print(f"Step {step:,} of {self.run.args.total_timesteps:,}: {self.status()}", flush=True)

    def flush(self) -> None:
        self.chart()
        self.board.flush()
        os.fsync(self.csv.fileno())

    def status(self) -> str:
        summary = self.run.summary()
        score = "no episode has ended" if summary["train_return"] is None else f"return {summary['train_return']:,.2f}"
        return f"{score}, {summary['sps']:,.0f} steps/s"


def start_wandb(run: Run) -> Any:
    import wandb

    options: Any = dict(dir=run.folder, name=run.folder.name, id=run.progress["id"], resume="allow")
    tracker = wandb.init(run.args.wandb_entity, run.args.wandb_project_name, **options)
    run.cleanup.callback(lambda: tracker.finish(int(isinstance(sys.exception(), Exception))))  # a signal is no failure
    tracker.config.update(plain_flags(run.args), allow_val_change=True)
    tracker.define_metric("*", step_metric="global_step")
    tracker.save(run.folder / run.progress["script"], base_path=run.folder, policy="now", glob=False)
    return tracker


def check_wandb(args: Args) -> None:
    import wandb

    with refusing(wandb.Error, "--track cannot start", "see the flags that start with --wandb"):
        wandb.Settings(project=args.wandb_project_name)
        if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
            raise UsageError("--track needs a login: run `wandb login`, or set WANDB_MODE=offline")


def shares_simulator(args: Args, family: str) -> bool:
    """Whether the final evaluation uses the one that trained. Some start only once in a process."""
    return family == "simulator" and not args.eval_interval and not args.eval_env_kwargs


def evaluation_seeds(args: Args, family: str) -> tuple[int, list[int]]:
    """One for the policy's noise, and one for each environment that plays."""
    episodes = max(args.eval_episodes, 1)
    is_batch = family not in ("gymnasium", "game", "turns")
    most = max(args.num_envs, 128) if is_batch else args.num_envs  # a wide batch costs little
    rounds = math.ceil(episodes / most)
    count = args.num_envs if shares_simulator(args, family) else math.ceil(episodes / rounds)
    first, noise, *others = make_seeds(args.seed if args.eval_seed is None else args.eval_seed, "evaluation", count + 1)
    return noise, [first, *others]


def play_episodes(run: Any, agent: Any, vector: Any, args: Any) -> Data:
    """--eval-episodes of them, in rounds of one for each environment, so that short ones are not favoured."""
    wanted = args.eval_episodes * vector.metadata.get("num_agents", 1)  # each agent of a game has an episode
    episodes: list[tuple] = []
    if run.family == "simulator":  # it may have trained
        vector.reset(seed=evaluation_seeds(args, run.family)[1][0])
    while len(episodes) < wanted:
        episodes += play_one_each(agent, Envs(vector, agent.actions, args), args, run)
    episodes = episodes if run.family == "simulator" else episodes[:wanted]  # it plays thousands at no extra cost
    columns = [np.array(column) for column in zip(*episodes, strict=True)]
    returns, lengths, successes, is_capped = (x[columns[1] > 0] for x in columns)  # an absent agent's length is 0
    result = dict(returns=returns.tolist(), lengths=lengths.tolist(), capped=int(is_capped.sum()))
    is_told = ~np.isnan(successes)
    if is_told.any():  # one that was stopped at the cap, and does not say, has failed
        result["success_rate"] = np.nan_to_num(successes[is_told | is_capped]).mean().item()
    return result


def play_one_each(agent: Agent, envs: Envs, args: Args, run: Run) -> Iterator[tuple]:
    """Each environment's first episode: its return, length and success, and whether --eval-max-steps stopped it."""
    state = agent.initial_state(envs.num_envs)
    returns = np.zeros(envs.num_envs)
    lengths = np.zeros(envs.num_envs, int)
    successes = np.full(envs.num_envs, math.nan)
    has_ended = np.zeros(envs.num_envs, bool)
    for _ in range(args.eval_max_steps):
        run.check_signals()
        step = envs.now
        policy, _, state = agent(step | {"state": state})
        row = stack([step | envs.step(policy.mode if args.eval_greedy else policy.sample())], envs.device)
        envs.check(row, "in evaluation")
        reward, valid, ended, success = (row[key][0].cpu().numpy() for key in ("reward", "valid", "ended", "success"))
        counts = valid & ~has_ended
        returns += ~has_ended * reward
        lengths += counts
        successes[counts] = success[counts]
        has_ended |= ended
        if (has_ended | (lengths == 0)).all():
            break
    return zip(returns, lengths, successes, ~has_ended & (lengths > 0), strict=True)


def evaluation_metrics(result: Data) -> dict[str, float]:
    metrics = {"eval/episodic_return": fmean(result["returns"]), "eval/episodic_length": fmean(result["lengths"])}
    return metrics | {f"eval/{name}": result[name] for name in ("success_rate", "rating") if name in result}


def report(result: Data, path: Path) -> None:
    returns = result["returns"]
    line = f"Evaluation: return {fmean(returns):,.2f} +- {np.std(returns):,.2f} over {len(returns)} episodes"
    if "success_rate" in result:
        line += f", success rate {result['success_rate']:.1%}"
    if "rating" in result:
        line += f", Elo rating {result['rating']:,.0f}"
    if result["capped"]:
        line += f", {result['capped']} stopped at the cap (--eval-max-steps)"
    if os.access(path.parent, os.W_OK):  # it may be someone else's
        write_atomically(path, result)
        line += f", in {path.name}"
    print(line)


# ---- The command line ------------------------------------------------------------------------------------------------


def try_flags(args: Args) -> None:
    """What --check-flags does. A simulator is not opened, as that may take minutes and a GPU."""
    given = given_flags(args)
    args = Args(**given)
    stored = read_checkpoint(args.run_dir)
    if args.device:
        find_device(args)
    with opening(args):
        if not (stored or args.preset) and env_family(args) == "simulator":
            return  # the other flags depend on its spaces
        args = resolve(given, stored, stored or read_checkpoint(args.init_from))
        family = env_family(args)
    if family != "simulator":
        Agent(*find_spaces(args), args)


def main() -> None:
    args = parse_args([word for word in sys.argv[1:] if word != "--check-flags"])
    try:
        if "--check-flags" in sys.argv:
            try_flags(args)
        else:
            train(args)
    except (UsageError, EnvError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except SystemExit as error:  # it must not pass for a finished run
        sys.exit(error.code or "Error: the environment called sys.exit(0)")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"Error: cannot write ({error}): make room, and run this again. The last checkpoint stands")


if __name__ == "__main__":
    main()
