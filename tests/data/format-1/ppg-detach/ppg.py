# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "numpy>=2", "tyro>=1", "tensorboard>=2.20",
#                 "wandb>=0.32", "ale-py>=0.12.1", "tqdm>=4.66", "filelock>=3.16"]
# ///
"""Phasic Policy Gradient (Cobbe et al., 2020) for any Gymnasium environment.

PPO in which the value loss never reaches the policy's network. Instead, after every --n-iteration rollouts, an
auxiliary phase teaches that network to predict the returns, while a KL penalty holds the policy where it was.

    python ppg.py                                                     # CartPole
    python ppg.py --env-id StarpilotEasy-v0 --run-dir runs/starpilot  # run it again to continue
    python ppg.py --run-dir runs/starpilot --eval-only --capture-video

Sections: Flags, Algorithm (the whole method), Rollout, Network, Environments, Set-up, Run folder,
Logs, Evaluation. Shapes: T steps of N environments, time first.
"""

from __future__ import annotations

import copy
import ctypes
import importlib
import importlib.metadata
import io
import itertools
import json
import math
import os
import random
import re
import secrets
import shlex
import signal
import sys
import tempfile
import textwrap
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector import VectorEnv
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "parse_args", "train"]

Array = np.ndarray

# ---- Flags -----------------------------------------------------------------------------------------------------------


def flag_format(name: str, parse: Callable[[str], Any], kind: type) -> Any:
    """Tells tyro how to read a type of flag."""
    return tyro.constructors.PrimitiveConstructorSpec(
        1, name, lambda words: parse(words[0]), lambda x: isinstance(x, kind), lambda x: [json.dumps(x)]
    )


Steps = Annotated[int, flag_format("STEPS", lambda text: int(float(text) // 1), int)]  # accepts 1e6
Json = Annotated[dict[str, Any], flag_format("JSON", json.loads, dict)]


@dataclass
class Args:
    """Train PPG. The defaults shown are the `discrete` preset's; a flag that you give always wins."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, module:Id, or an EnvPool id
    env_kwargs: Json = field(default_factory=dict)  # for the environment; max_episode_steps works too
    preset: Literal["discrete", "continuous", "atari", "procgen"] | None = None  # None: by environment
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"  # auto: native, else sync
    seed: int = 1  # the root of every random stream
    total_timesteps: Steps = 200_000  # transitions to train on, over all environments

    num_envs: int = 16  # environments stepped together
    num_steps: int = 128  # steps per environment in a rollout
    learning_rate: float = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # 0 gives one-step TD advantages, 1 gives n-step returns
    num_minibatches: int = 4  # gradient steps per epoch, each on the trajectories of some environments
    e_policy: int = 4  # passes over each rollout for the policy
    e_value: Annotated[int, tyro.conf.arg(aliases=["--v-value"])] = 4  # and for the value
    clip_coef: float = 0.2  # how far the probability ratio may usefully move from 1
    clip_vloss: bool = False  # clip the value's movement by --clip-coef too
    target_kl: float | None = None  # end an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # standardise the advantages of each rollout
    ent_coef: float = 0.005  # weight of the entropy bonus
    vf_coef: float = 1.0  # weight of the value loss in the policy phase
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0 turns clipping off

    n_iteration: int = 4  # rollouts in a policy phase
    e_auxiliary: int = 6  # passes over those rollouts in the auxiliary phase
    beta_clone: float = 1.0  # weight of the KL penalty that holds the policy still
    num_aux_rollouts: int = 4  # trajectories in an auxiliary minibatch
    n_aux_grad_accum: int = 1  # split each auxiliary minibatch this many ways: the same step in less memory
    arch: Literal["dual", "detach"] = "dual"  # a second network for the value, or a detached head on the first
    init: Literal["orthogonal", "ppg"] = "orthogonal"  # as in PPO, or rows of equal length and heads at 0.1

    encoder: Literal["auto", "mlp", "small", "nature", "impala"] = "auto"  # for images; auto: by size
    hidden_size: int | None = None  # None: 64 in MLPs; 128, 512 and 256 after the three CNNs
    lstm_size: int = 0  # 0 means no memory
    init_log_std: float = -1.0  # initial exploration noise for Box actions, which span -1 to 1
    norm_obs: bool = True  # standardise observations, apart from pictures, by running statistics
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    clip_reward: bool = False  # learn from the sign of the reward
    episodic_life: bool = False  # learn as if a drop in info["lives"] ended the episode

    exp_name: str = Path(__file__).stem  # part of the default folder's name
    run_dir: str | None = None  # continues the run found there; None: a new folder under runs/
    init_from: str | None = None  # start from the weights in this run folder
    checkpoint_interval: float = 60.0  # seconds between checkpoints; 0 means every iteration
    log_interval: Steps = 1000  # least steps between chart points, which average over the gap
    eval_episodes: int = 10  # episodes in the final evaluation; 0 skips it
    eval_greedy: bool = False  # evaluate the likeliest action instead of a sampled one
    eval_max_steps: Steps = 27_000  # cap on an evaluation episode
    eval_only: bool = False  # evaluate --run-dir without training
    capture_video: bool = False  # film an evaluation episode after each quarter of the run
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "onefile-rl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # ask cuDNN for repeatable results
    num_threads: int | None = None  # None: 1 for small networks, else this process's share of the cores
    compile: bool = False  # torch.compile the loss


# ---- Algorithm -------------------------------------------------------------------------------------------------------
#
# The step that ends an episode returns its true final observation, and the step after it only resets
# the environment. Reset steps stay in the tensors, with `valid` false, and get no weight anywhere.


class Batch(NamedTuple):
    """Training data. Every tensor starts with [T, N]."""

    obs: dict[str, Tensor]
    memory: Tensor  # for an LSTM; empty without one
    actions: Tensor
    old_log_probs: Tensor  # as they were when the actions were taken
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the critic's targets
    valid: Tensor

    def map(self, function: Callable[..., Tensor], *extra: Any) -> Batch:
        """Apply `function(tensor, *extra)` to every tensor."""
        obs = {key: function(x, *extra) for key, x in self.obs.items()}
        return Batch(obs, *(function(x, *extra) for x in self[1:]))


def compute_gae(
    rewards: Tensor, values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates [T, N]. `values` is [T + 1, N]; the other tensors are [T, N]."""
    # A time limit is not the end of the task, so only termination stops the bootstrap.
    td_errors = rewards + gamma * values[1:] * ~terminated - values[:-1]
    advantages, decay = list(td_errors), list(gamma * gae_lambda * ~(terminated | truncated))
    for t in reversed(range(len(rewards) - 1)):
        advantages[t].addcmul_(decay[t], advantages[t + 1])  # A[t] = td_errors[t] + decay[t] * A[t + 1]
    return torch.stack(advantages)


@torch.no_grad()
def make_batch(agent: Agent, rollout: Rollout, args: Args) -> Batch:
    """Score a whole rollout in one pass, which is much cheaper than doing so while acting."""
    policy_features, value_features = rollout.features.chunk(2, -1)
    log_probs = agent.head.log_prob(agent.policy(policy_features[:-1]), rollout.actions)
    values = agent.value(value_features)
    advantages = compute_gae(
        rollout.rewards, values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
    )
    values, returns = values[:-1], values[:-1] + advantages
    count, mean, std = moments(powers(advantages[rollout.valid]).sum(1))
    if args.norm_adv and count > 1:
        advantages = (advantages - mean) / std
    return Batch(rollout.obs, rollout.memory, rollout.actions, log_probs, values, advantages, returns, rollout.valid)


def minibatches(batch: Batch, args: Args) -> Iterator[tuple[Batch, Tensor]]:
    """One shuffled epoch of whole trajectories, each minibatch with the weights that average over its valid steps."""
    counts = batch.valid.sum(0).cpu()
    for part in torch.randperm(len(counts)).tensor_split(args.num_minibatches):
        if count := int(counts[part].sum()):  # even with no gradient, Adam's momentum would move the weights
            minibatch = batch.map(torch.index_select, 1, part.to(batch.valid.device))
            yield minibatch, minibatch.valid / count


def ppo_loss(agent: Agent, batch: Batch, weights: Tensor, args: Args) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The policy phase's two losses, which share no parameter, and what to log."""
    policy_features, value_features = agent(batch.obs, batch.memory, batch.valid)
    policy, values = agent.policy(policy_features), agent.value(value_features)

    # How much likelier each action is now than when it was taken. On reset steps that could overflow, hence the mask.
    log_ratio = (agent.head.log_prob(policy, batch.actions) - batch.old_log_probs) * batch.valid
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    # The more pessimistic of the two, so that moving the ratio past the clip gains nothing.
    policy_loss = -torch.min(ratio * batch.advantages, clipped_ratio * batch.advantages)

    value_loss = 0.5 * nn.functional.mse_loss(values, batch.returns, reduction="none")
    if args.clip_vloss:
        clipped_values = batch.old_values + (values - batch.old_values).clamp(-args.clip_coef, args.clip_coef)
        value_loss = torch.max(value_loss, 0.5 * (clipped_values - batch.returns).square())

    entropy = agent.head.entropy(policy)
    diagnostics = dict(old_approx_kl=-log_ratio, approx_kl=ratio - 1 - log_ratio, clipfrac=ratio != clipped_ratio)
    logged = loss_means(weights, policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, **diagnostics)
    policy_total = (weights * (policy_loss - args.ent_coef * entropy)).sum()
    return policy_total, args.vf_coef * (weights * value_loss).sum(), logged


def clip_and_step(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> Tensor:
    """Apply the gradient. Returns its norm before clipping."""
    check_signals()
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))  # clip_grad_norm_, in half the time
    if max_grad_norm:
        torch._foreach_mul_(grads, (max_grad_norm / norm).clamp_(max=1))
    optimizer.step()
    return norm


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args) -> dict[str, float]:
    """Train on one rollout. Returns the losses, averaged over the gradient steps."""
    loss_function = torch.compile(ppo_loss) if args.compile else ppo_loss
    epochs = ["both"] * args.e_policy
    if args.e_value != args.e_policy:  # then each epoch trains one of the two, the value first
        epochs = ["value"] * args.e_value + ["policy"] * args.e_policy
    history = []
    for trained in epochs:
        epoch = []
        for minibatch, weights in minibatches(batch, args):
            policy_loss, value_loss, logged = loss_function(agent, minibatch, weights, args)
            optimizer.zero_grad()  # Adam skips parameters that get no gradient, so one optimiser serves both
            {"policy": policy_loss, "value": value_loss, "both": policy_loss + value_loss}[trained].backward()
            logged["losses/grad_norm"] = clip_and_step(optimizer, args.max_grad_norm)
            if trained != "value":  # there the ratio is 1, and would water down the KL
                epoch.append(logged)
        history += epoch
        if args.target_kl is not None and average(epoch).get("losses/approx_kl", 0) > args.target_kl:
            break
    return average(history)


class AuxBatch(NamedTuple):
    """What the auxiliary phase trains on."""

    obs: dict[str, Tensor]
    memory: Tensor
    returns: Tensor  # as they were computed for the policy phase
    valid: Tensor
    old_policy: Tensor  # as it stood when the auxiliary phase began


def aux_loss(
    agent: Agent, old_head: Categorical | Gaussian, batch: AuxBatch, weights: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    policy_features, value_features = agent(batch.obs, batch.memory, batch.valid)
    kl = agent.head.kl_from(old_head, batch.old_policy, agent.policy(policy_features))
    aux_value_loss = 0.5 * (agent.aux_value(policy_features) - batch.returns).square()
    real_value_loss = 0.5 * (agent.value(value_features) - batch.returns).square()
    terms = {"aux/kl_loss": kl, "aux/aux_value_loss": aux_value_loss, "aux/real_value_loss": real_value_loss}
    return (weights * (args.beta_clone * kl + aux_value_loss + real_value_loss)).sum(), loss_means(weights, **terms)


def auxiliary_phase(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: AuxBuffer, args: Args, show: Callable[[str], None]
) -> dict[str, float]:
    """Train on all the rollouts in the buffer, and empty it. Returns the losses, averaged over the gradient steps."""
    loss_function = torch.compile(aux_loss) if args.compile else aux_loss
    old_head = copy.deepcopy(agent.head).requires_grad_(False)
    with torch.no_grad():
        for piece in itertools.chain.from_iterable(pieces for pieces, _ in buffer.minibatches()):
            batch = buffer.load(piece)
            buffer.flat.old_policy[piece] = agent.policy(agent(batch.obs, batch.memory, batch.valid)[0]).cpu()
    history = []
    for epoch in range(args.e_auxiliary):
        show(f"auxiliary epoch {epoch + 1}/{args.e_auxiliary} ")
        for pieces, count in buffer.minibatches():
            optimizer.zero_grad()
            logs = []
            for batch in map(buffer.load, pieces):  # one piece's activations are freed before the next is loaded
                loss, logged = loss_function(agent, old_head, batch, batch.valid / count, args)
                loss.backward()
                logs.append(logged)
            clip_and_step(optimizer, args.max_grad_norm)
            history.append({tag: torch.stack([logged[tag] for logged in logs]).sum() for tag in logs[0]})
    show("")
    buffer.used = 0
    return average(history)


def train(args: Args) -> dict[str, Any]:
    """Run or continue an experiment and return its summary; with --eval-only, its evaluation."""
    agent = make_agent(args)
    optimizer, aux_optimizer = (torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True) for _ in range(2))
    run = Run(args, agent, optimizer=optimizer, aux_optimizer=aux_optimizer)  # all that is named is saved and restored
    if args.eval_only:
        return run.evaluate()

    with run.start() as envs:
        collector = Collector(envs, agent, replace(args, gamma=min(args.gamma, 0.99)))  # PPG's reward scaling
        buffer = AuxBuffer(collector, args)
        while run.global_step < args.total_timesteps:
            remaining = 1 - run.global_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = aux_optimizer.param_groups[0]["lr"] = learning_rate

            with run.timed("time/rollout"):
                rollout = collector.collect(run.global_step)
            with run.timed("time/update"):
                batch = make_batch(agent, rollout, args)
                metrics = update(agent, optimizer, batch, args)
                agent.update_statistics(batch.obs, batch.valid)  # only now: the update saw what acting saw
                buffer.add(batch)

            # Checkpoints hold the iteration but not the buffer, so after a restart this phase is on time but short.
            if (run.progress["iteration"] + 1) % args.n_iteration == 0 and rollout.global_step < args.total_timesteps:
                with run.timed("time/auxiliary"):
                    metrics |= auxiliary_phase(agent, aux_optimizer, buffer, args, run.logs.bar.set_description_str)

            metrics |= value_metrics(batch.old_values, batch.returns, batch.valid)
            run.record(rollout, metrics | {"charts/learning_rate": learning_rate})
        return run.finish()


# ---- Rollout ---------------------------------------------------------------------------------------------------------


class Episode(NamedTuple):
    global_step: int
    score: float  # the raw return
    length: int
    success: float  # info["is_success"], or NaN


class Rollout(NamedTuple):
    """T steps of N environments. Tensors start with [T, N]; `obs` lasts only until the next rollout."""

    obs: dict[str, Tensor]
    memory: Tensor  # what the agent brought to each step
    features: Tensor  # [T + 1, N, F]: what actor and critic read; the last row is for the bootstrap
    actions: Tensor
    rewards: Tensor  # clipped or scaled for learning
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # false on reset steps
    episodes: list[Episode]  # those that ended
    global_step: int  # at the end


class Collector:
    """Steps the environments, and carries unfinished episodes from one rollout to the next."""

    def __init__(self, envs: VectorEnv, agent: Agent, args: Args) -> None:
        self.envs, self.agent, self.args, self.device = envs, agent, args, next(agent.parameters()).device
        self.obs, info = envs.reset()
        self.lives, self.resetting = np.array(info.get("lives", 0)), np.zeros(envs.num_envs, bool)
        self.score, self.length, self.discounted = np.zeros((3, envs.num_envs))
        self.memory = torch.zeros(envs.num_envs, agent.memory_size, device=self.device)
        self.buffer = {
            key: torch.zeros(args.num_steps + 1, *x.shape, dtype=torch.tensor(x).dtype, pin_memory=self.memory.is_cuda)
            for key, x in agent.encoder.arrays(self.obs).items()
        }
        # Views of the buffer, made once: at each step, making them would cost more than the copy.
        self.arrays = {key: x.numpy() for key, x in self.buffer.items()}
        self.rows = [{key: x[t] for key, x in self.buffer.items()} for t in range(args.num_steps + 1)]

    def act(self, t: int, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Store the latest observation in row `t`, and sample with `noise`. Returns what `Agent.act` does."""
        for key, x in self.agent.encoder.arrays(self.obs).items():
            self.arrays[key][t] = x
        obs = {key: x.to(self.device, non_blocking=True) for key, x in self.rows[t].items()}
        return self.agent.act(obs, self.memory, noise)

    def collect(self, global_step: int) -> Rollout:
        shape = (self.args.num_steps, self.envs.num_envs)
        rewards, successes = np.zeros(shape), np.full(shape, np.nan)
        terminated, truncated, ended, valid = np.zeros((4, *shape), bool)
        memories, actions, features = [], [], []
        with torch.inference_mode():
            for t, noise in enumerate(self.agent.head.noise(*shape).to(self.device)):
                check_signals()
                memories.append(self.memory)
                action, feature, self.memory = self.act(t, noise)
                actions.append(action)
                features.append(feature)
                self.obs, rewards[t], terminated[t], truncated[t], info = self.envs.step(self.agent.head.to_env(action))
                valid[t] = ~self.resetting
                self.agent.core.forget(self.memory, self.resetting)  # only now: the final observation needed it
                ended[t] = self.resetting = terminated[t] | truncated[t]
                if self.args.episodic_life and "lives" in info:
                    terminated[t] |= valid[t] & (info["lives"] < self.lives)
                    self.lives = np.array(info["lives"])
                if "is_success" in info:
                    successes[t] = info["is_success"]
            _, last_features, _ = self.act(len(actions), noise)  # only for the bootstrap; no action is taken

        steps = (global_step + valid.sum(1).cumsum()).tolist()  # global_step after each row
        check_finite(steps, rewards, self.buffer)
        return Rollout(
            {key: x[:-1].to(self.device, non_blocking=True) for key, x in self.buffer.items()},
            memory=torch.stack(memories),
            features=torch.stack([*features, last_features]),
            actions=torch.stack(actions),
            rewards=self.learning_rewards(rewards, ended, valid),
            terminated=torch.tensor(terminated, device=self.device),
            truncated=torch.tensor(truncated, device=self.device),
            valid=torch.tensor(valid, device=self.device),
            episodes=list(self.finished_episodes(steps, rewards, successes, ended, valid)),
            global_step=steps[-1],
        )

    def learning_rewards(self, rewards: Array, ended: Array, valid: Array) -> Tensor:
        rewards = np.sign(rewards) if self.args.clip_reward else rewards
        if self.args.norm_reward:
            discounted, carry = rewards.copy(), self.args.gamma * ~ended
            for t in range(len(rewards)):
                discounted[t] += self.discounted
                self.discounted = carry[t] * discounted[t]
            self.agent.return_scale.observe(torch.tensor(discounted[valid], device=self.device))
            rewards = (rewards / self.agent.return_scale.std.item()).clip(-10, 10)
        return torch.tensor(rewards, dtype=torch.float32, device=self.device)

    def finished_episodes(
        self, steps: list[int], rewards: Array, successes: Array, ended: Array, valid: Array
    ) -> Iterator[Episode]:
        for t, step in enumerate(steps):
            self.score += rewards[t]
            self.length += valid[t]
            for i in ended[t].nonzero()[0].tolist():
                yield Episode(step, self.score.item(i), int(self.length[i]), successes.item(t, i))
                self.score[i] = self.length[i] = 0


class AuxBuffer:
    """A policy phase's rollouts side by side, [T, trajectories, ...], in host memory that is allocated once."""

    def __init__(self, collector: Collector, args: Args) -> None:
        self.args, self.device, self.used = args, collector.device, 0
        shape = (args.num_steps, args.n_iteration * args.num_envs)
        self.data = AuxBatch(
            {key: torch.empty(*shape, *x.shape[2:], dtype=x.dtype) for key, x in collector.buffer.items()},
            memory=torch.empty(*shape, collector.agent.memory_size),
            returns=torch.empty(shape),
            valid=torch.empty(shape, dtype=torch.bool),
            old_policy=torch.zeros(*shape, *collector.agent.head.noise(0).shape[1:]),  # reset steps may stay unfilled
        )
        obs = {key: x.flatten(0, 1) for key, x in self.data.obs.items()}
        self.flat = AuxBatch(obs, *(x.flatten(0, 1) for x in self.data[1:]))  # views, indexed by step
        size = sum(x.nbytes for x in (*obs.values(), *self.flat[1:]))
        tqdm.write(f"  auxiliary     {shape[1]} trajectories, {size / 2**20:,.1f} MiB on the host")

    def add(self, batch: Batch) -> None:
        data, new = self.data, slice(self.used, self.used + batch.valid.shape[1])
        for key, x in batch.obs.items():
            data.obs[key][:, new] = x
        data.memory[:, new], data.returns[:, new], data.valid[:, new] = batch.memory, batch.returns, batch.valid
        self.used = new.stop

    def minibatches(self) -> Iterator[tuple[list[Tensor], int]]:
        """One shuffled epoch of whole trajectories: each minibatch's pieces, as step indices, and its valid count."""
        length, width = self.data.valid.shape
        for columns in torch.randperm(self.used).split(self.args.num_aux_rollouts):
            steps = torch.arange(length)[:, None] * width + columns
            if count := int(self.flat.valid[steps].sum()):
                steps = steps if self.args.lstm_size else steps.flatten()  # an LSTM's pieces are whole trajectories too
                yield [piece for piece in steps.tensor_split(self.args.n_aux_grad_accum, -1) if piece.numel()], count

    def load(self, steps: Tensor) -> AuxBatch:
        def take(x: Tensor) -> Tensor:
            return x.index_select(0, steps.flatten()).unflatten(0, steps.shape).to(self.device)

        check_signals()
        return AuxBatch({key: take(x) for key, x in self.flat.obs.items()}, *map(take, self.flat[1:]))


# ---- Network ---------------------------------------------------------------------------------------------------------


class Agent(nn.Module):
    """Observation -> encoder -> core -> actor -> policy and auxiliary value. The true value has a network of its own
    (`dual`), or reads the actor's output without training it (`detach`)."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, args)
        self.head = Gaussian(action_space, args) if isinstance(action_space, Box) else Categorical(action_space)
        self.core = Core(self.encoder.size, self.head.size, args.lstm_size)
        self.actor, width = make_mlp(self.core.size, self.encoder, args)
        self.critic = make_mlp(self.core.size, self.encoder, args)[0] if args.arch == "dual" else None
        # Without a CNN or an LSTM there are no weights below the critic, so there is nothing to double.
        self.is_doubled = args.arch == "dual" and bool(args.lstm_size or self.encoder.kinds != {"mlp"})
        if self.is_doubled:
            self.value_encoder = Encoder(observation_space, args)
            self.value_core = Core(self.encoder.size, self.head.size, args.lstm_size)
        self.policy_layer = init(nn.Linear(width, self.head.size), gain=0.01)
        self.value_layer = init(nn.Linear(width, 1), gain=1.0)
        self.aux_layer = init(nn.Linear(width, 1), gain=1.0)
        self.return_scale = Normalizer(1)  # the critic's unit, so it travels with the weights
        self.memory_size = self.core.memory_size * (1 + self.is_doubled)  # the policy's, then the value's
        if args.init == "ppg":
            init_ppg(self)

    def forward(self, obs: dict[str, Tensor], memory: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Recompute the policy's and the value's features of recorded steps, with gradients."""
        own = self.core.memory_size
        x = y = self.core(self.encoder(obs), memory[..., :own], valid)
        if self.is_doubled:
            y = self.value_core(self.value_encoder(obs), memory[..., own:], valid)
        return self.features(x, y)

    def features(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x = self.actor(x)
        return x, x.detach() if self.critic is None else self.critic(y)

    def policy(self, features: Tensor) -> Tensor:
        """The action distribution's parameters, for `head` to interpret."""
        return self.head(self.policy_layer(features))

    def value(self, features: Tensor) -> Tensor:
        return self.value_layer(features).squeeze(-1)

    def aux_value(self, features: Tensor) -> Tensor:
        return self.aux_layer(features).squeeze(-1)

    def act(self, obs: dict[str, Tensor], memory: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of N environments: the action, both sets of features and next memory. Zero noise acts greedily."""
        own = self.core.memory_size
        x, state = self.core.step(self.encoder(obs), memory[:, :own])
        y, value_state = self.value_core.step(self.value_encoder(obs), memory[:, own:]) if self.is_doubled else (x, ())
        features = self.features(x, y)
        action = self.head.sample(self.policy(features[0]), noise)
        kept: list[Tensor] = []
        for each in filter(None, (state, value_state)):
            kept += [*each, self.head.to_features(action)]
        return action, torch.cat(features, -1), torch.cat(kept, -1) if kept else memory

    def update_statistics(self, obs: dict[str, Tensor], valid: Tensor) -> None:
        for module in self.children():
            if isinstance(module, Encoder):
                module.update_statistics(obs, valid)


def init(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class MLP(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = init(nn.Linear(inputs, width)), init(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).tanh_()).tanh_()


@torch.no_grad()
def init_ppg(agent: Agent) -> None:
    """Draw the weights again, uniformly as PyTorch does, and give each unit's incoming weights a set length."""
    lengths: dict[nn.Module, float] = dict.fromkeys([agent.policy_layer, agent.value_layer, agent.aux_layer], 0.1)
    for module in agent.modules():
        if isinstance(module, Residual):
            lengths[module.first] = lengths[module.second] = 6**-0.25
        if isinstance(module, nn.Linear | nn.Conv2d):
            rows = nn.functional.normalize(torch.empty(module.weight.shape).uniform_(-1, 1).flatten(1))
            length = lengths.get(module, 1.4 if isinstance(module, nn.Linear) else 1.0)
            module.weight.copy_(length * rows.view(module.weight.shape))


def make_mlp(inputs: int, encoder: Encoder, args: Args) -> tuple[nn.Module, int]:
    """Hidden layers for the actor or the critic, and their width. After CNNs alone there are none."""
    width = args.hidden_size or 64
    return (MLP(inputs, width), width) if "mlp" in encoder.kinds else (nn.Identity(), inputs)


class Categorical(nn.Module):
    """K independent choices. A policy is log-probabilities [..., K, most options]; an action is indices [..., K]."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        if not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            raise UsageError(f"cannot act in {space}: wrap it as a Box, Discrete, MultiDiscrete or MultiBinary")
        options = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
        counts = torch.tensor(np.full(space.shape or (), options, int)).reshape(-1, 1)
        self.padding = nn.Buffer(torch.where(torch.arange(int(counts.max())) < counts, 0.0, -1e9), persistent=False)
        self.space, self.start, self.size = space, getattr(space, "start", 0), self.padding.numel()
        self.shape, self.is_ragged = self.padding.shape, bool(self.padding.any())

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.view(logits.shape[:-1] + self.shape)
        return (logits + self.padding if self.is_ragged else logits).log_softmax(-1)

    def noise(self, *shape: int) -> Tensor:
        return -(-torch.rand(*shape, *self.shape).log()).log()  # Gumbel, so the argmax is a sample

    def sample(self, policy: Tensor, noise: Tensor) -> Tensor:
        return (policy + noise).argmax(-1)

    def log_prob(self, policy: Tensor, action: Tensor) -> Tensor:
        return policy.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def entropy(self, policy: Tensor) -> Tensor:
        return -(policy.exp() * policy).sum((-2, -1))

    def kl_from(self, old_head: Any, old_policy: Tensor, policy: Tensor) -> Tensor:
        """KL(old || new)."""
        return (old_policy.exp() * (old_policy - policy)).sum((-2, -1))

    def to_features(self, action: Tensor) -> Tensor:
        return nn.functional.one_hot(action, self.shape[1]).flatten(-2)

    def to_env(self, action: Tensor) -> Array:
        return (action.cpu().numpy().reshape(-1, *self.space.shape or ()) + self.start).astype(self.space.dtype)


class Gaussian(nn.Module):
    """Box actions. A policy is the mean [..., D]; the deviation is learned, and the same in every state."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.space, self.size = space, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.size,), float(args.init_log_std)))
        low, high = space.low.astype(float), space.high.astype(float)
        bounded = (low > -1e30) & (high < 1e30)  # the largest float32 often stands for infinity
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def forward(self, mean: Tensor) -> Tensor:
        return mean

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self.size)

    def sample(self, policy: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(policy, self.log_std.exp(), noise)

    def log_prob(self, policy: Tensor, action: Tensor) -> Tensor:
        z = (action - policy) / self.log_std.exp()
        return -0.5 * math.log(2 * math.pi) * self.size - torch.addcmul(self.log_std, z, z, value=0.5).sum(-1)

    def entropy(self, policy: Tensor) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(policy.shape[:-1])

    def kl_from(self, old_head: Any, old_policy: Tensor, policy: Tensor) -> Tensor:
        """KL(old || new)."""
        log_ratio, z = old_head.log_std - self.log_std, (old_policy - policy) / self.log_std.exp()
        return (0.5 * (z.square() + (2 * log_ratio).expm1()) - log_ratio).sum(-1)

    def to_features(self, action: Tensor) -> Tensor:
        return action

    def to_env(self, action: Tensor) -> Array:
        """Only the environment sees the clipped action: learning needs the one that was sampled."""
        scaled = self.centre + self.radius * action.cpu().numpy().reshape(-1, *self.space.shape)
        scaled = scaled if self.space.low.dtype.kind == "f" else scaled.round()
        return scaled.clip(self.space.low, self.space.high).astype(self.space.dtype)


class Core(nn.Module):
    """An optional LSTM. Memory is [..., hidden + cell + previous action]: zeros at first, and empty without it."""

    def __init__(self, inputs: int, action_size: int, size: int) -> None:
        super().__init__()
        self.sizes = [size, size, action_size] if size else []
        self.size, self.memory_size = size or inputs, sum(self.sizes)
        if size:
            self.lstm = nn.LSTM(inputs + action_size + 1, size)
            for name, parameter in self.lstm.named_parameters():
                (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
            # A huge last input shuts every gate, which zeroes both states. Giving it on reset steps lets one
            # fused call replay across episode ends. Shut gates pass no gradient, so these weights stay put.
            nn.init.constant_(self.lstm.get_parameter("weight_ih_l0")[:, -1], -1.0)

    def forward(self, x: Tensor, memory: Tensor, valid: Tensor) -> Tensor:
        """Replay trajectories [T, N, ...] from the state that was recorded at their first step."""
        if not self.memory_size:
            return x
        hidden, cell, previous_action = memory.split_with_sizes(self.sizes, -1)
        shut_gates = 1e6 * ~valid.unsqueeze(-1)  # see __init__
        x = torch.cat([x, previous_action, shut_gates], -1)
        return self.lstm(x, (hidden[:1].contiguous(), cell[:1].contiguous()))[0]

    def step(self, x: Tensor, memory: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """One step [N, ...]: the output, and the new hidden and cell states."""
        if not self.memory_size:
            return x, ()
        hidden, cell, previous_action = memory.split_with_sizes(self.sizes, -1)
        x = torch.cat([x, previous_action, x.new_zeros(len(x), 1)], -1)
        state = torch.lstm_cell(x, (hidden, cell), *self.lstm.parameters())  # twice as fast as self.lstm here
        return state[0], state

    def forget(self, memory: Tensor, resetting: Array) -> None:
        if self.memory_size:
            memory.masked_fill_(torch.as_tensor(resetting[:, None], device=memory.device), 0)


class Encoder(nn.Module):
    """Encodes each part of an observation and joins the results into one vector."""

    def __init__(self, space: Space, args: Args) -> None:
        super().__init__()
        self.spaces = {key: part for key, part in leaves(space).items() if np.dtype(part.dtype).kind != "U"}  # no text
        usable = [isinstance(part, Box | Discrete | MultiDiscrete | MultiBinary) for part in self.spaces.values()]
        if not (usable and all(usable)):
            raise UsageError(f"cannot observe {space}: wrap the environment to turn it into a Box")
        if args.encoder not in ("auto", "mlp") and not any(map(is_image, self.spaces.values())):
            raise UsageError(f"--encoder {args.encoder} needs an image, and {space} has none: use --encoder auto")
        self.parts, self.size, self.kinds = nn.ModuleDict(), 0, set[str]()
        for key, part in self.spaces.items():
            if is_image(part):
                self.parts[key] = image = ImageEncoder(part, args)
                size, kind = image.size, image.kind
            else:
                size, kind = gym.spaces.flatdim(part), "mlp"
                self.parts[key] = Normalizer(size) if args.norm_obs and isinstance(part, Box) else nn.Identity()
            self.size += size
            self.kinds.add(kind)

    def arrays(self, obs: Any) -> dict[str, Array]:
        """N observations as they are stored: images channels last, and everything else as float vectors."""
        parts, result = leaves(obs), {}
        for key, space in self.spaces.items():
            x = parts[key]
            if is_image(space):
                x = x.transpose(0, 2, 3, 1) if x.shape[1] < x.shape[3] else x
            elif isinstance(space, Box):
                x = x.reshape(len(x), -1)
            else:
                x = np.array([gym.spaces.flatten(space, one) for one in x])  # one-hot
            result[key] = x.astype(stored_type(space), copy=False)
        return result

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        encoded = [part(obs[key]) for key, part in self.parts.items()]
        return torch.cat(encoded, -1) if len(encoded) > 1 else encoded[0]

    def update_statistics(self, obs: dict[str, Tensor], valid: Tensor) -> None:
        for key, part in self.parts.items():
            normalizer = part.normalizer if isinstance(part, ImageEncoder) else part
            if isinstance(normalizer, Normalizer):
                normalizer.observe(obs[key][valid])


class ImageEncoder(nn.Module):
    """[..., height, width, channels] -> [..., size]."""

    def __init__(self, space: Any, args: Args) -> None:
        super().__init__()
        first, middle, last = space.shape
        channels, height, width = (first, middle, last) if first < last else (last, first, middle)
        side = min(height, width)
        self.kind = args.encoder if args.encoder != "auto" else "nature" if side >= 36 else "small"
        if self.kind == "nature" and side < 36:
            raise UsageError(f"--encoder nature needs 36 pixels a side, not {side}: use --encoder small")
        # Small grids often declare 0 to 255 but hold codes up to 10, so they are not taken for pictures.
        self.is_picture = space.dtype == np.uint8 and space.high.max() == 255 and side >= 32
        self.normalizer = Normalizer(channels) if args.norm_obs and not self.is_picture else nn.Identity()
        self.convs, self.dense = nn.Sequential(*conv_layers(self.kind, channels, side)), nn.Sequential()
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = flat = self.convs(torch.zeros(1, channels, height, width)).numel()
        if self.kind != "mlp":
            self.size = args.hidden_size or {"small": 128, "nature": 512, "impala": 256}[self.kind]
            self.dense.extend([init(nn.Linear(flat, self.size)), nn.ReLU(inplace=True)])

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(0, -4).float()
        x = x.div_(255) if self.is_picture else self.normalizer(x)
        x = self.convs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # views: in memory, channels stay last throughout
        return self.dense(x.flatten(1)).unflatten(0, images.shape[:-3])


def conv_layers(kind: str, channels: int, side: int) -> Iterator[nn.Module]:
    if kind == "small":
        yield from (init(nn.Conv2d(channels, 16, min(3, side))), nn.ReLU(inplace=True))
    if kind == "nature":
        for inputs, outputs, kernel, stride in (channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            yield from (init(nn.Conv2d(inputs, outputs, kernel, stride)), nn.ReLU(inplace=True))
    if kind == "impala":
        for inputs, outputs in (channels, 16), (16, 32), (32, 32):
            yield init(nn.Conv2d(inputs, outputs, 3, padding=1), gain=1.0)
            yield from (nn.MaxPool2d(3, stride=2, padding=1), Residual(outputs), Residual(outputs))
        yield nn.ReLU()


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        gain = 6**-0.25  # so that the six blocks together leave the scale about as it was
        self.first, self.second = (init(nn.Conv2d(channels, channels, 3, padding=1), gain) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class Normalizer(nn.Module):
    """Standardises the last axis by the statistics of all that it has observed. It starts as the identity."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.sums = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))
        self.mean, self.std = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.std).clamp_(-10, 10)

    def observe(self, x: Tensor) -> None:
        chunks = x.reshape(-1, len(self.mean)).split(2**14)  # a float64 copy of the whole could be huge
        self.sums.add_(torch.stack([powers(chunk).sum(1) for chunk in chunks]).sum(0))
        _, self.mean[:], self.std[:] = moments(self.sums)


def powers(x: Tensor) -> Tensor:
    """[1, x, x²] along a new first axis. Their sums give the moments, and add up across batches."""
    x = x.double()
    return torch.stack([torch.ones_like(x), x, x * x])


def moments(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and standard deviation, from summed `powers`."""
    count, (mean, mean_square) = sums[0], sums[1:] / sums[0].clamp(min=1)
    return count, mean, ((mean_square - mean * mean).clamp(min=0) + 1e-12).sqrt()


# ---- Environments ----------------------------------------------------------------------------------------------------


WRAPPERS: list[Callable[[gym.Env], gym.Wrapper]] = []  # yours go here; they apply in training and evaluation


def leaves(tree: Any, path: str = "obs") -> dict[str, Any]:
    """The parts of a nested space or observation, by path."""
    if isinstance(tree, np.ndarray) or not isinstance(tree, Mapping | tuple | gym.spaces.Tuple):
        return {path: tree}
    result: dict[str, Any] = {}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        result |= leaves(child, f"{path}/{key}".replace(".", ","))  # module names cannot hold dots
    return result


def is_image(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) == 3


def stored_type(space: Space) -> type:
    return np.uint8 if is_image(space) and space.dtype in (np.uint8, np.bool_) else np.float32


def env_family(args: Args) -> Literal["gymnasium", "atari", "procgen"]:
    """Import whatever registers the id, and say whose it is."""
    module, _, name = args.env_id.rpartition(":")
    if module and not all(map(str.isidentifier, module.split("."))):
        raise UsageError(f"--env-id {args.env_id} should be module:Id, with a module's name and not its path")
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if module or name not in gym.registry:
        if not module and re.fullmatch(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory)-v0", name):
            return "procgen"
        importlib.import_module(module or "ale_py")
    if args.vectorization == "envpool":
        return "atari" if f"ALE/{name}" in gym.registry else "gymnasium"
    return "atari" if gym.spec(name).entry_point == "ale_py.env:AtariEnv" else "gymnasium"


def make_envs(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> VectorEnv:
    """One seeded environment for each seed, in next-step autoreset mode."""
    family, needs_python = env_family(args), WRAPPERS or args.vectorization in ("sync", "async")
    if (family != "gymnasium" or args.vectorization == "envpool") and needs_python:
        raise UsageError(f"{args.env_id} is vectorised in C++ here: use no WRAPPERS, nor --vectorization sync or async")
    if family == "procgen" or args.vectorization == "envpool":
        return make_envpool(args, seeds, kwargs)
    if family == "atari":
        return make_atari(args, seeds, kwargs)
    if not needs_python and gym.spec(args.env_id.rpartition(":")[2]).vector_entry_point:
        with suppress(TypeError):  # the native version may take fewer arguments
            envs = gym.make_vec(args.env_id, len(seeds), **kwargs)
            if envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.NEXT_STEP:
                envs.reset(seed=seeds[0])
                return envs
            envs.close()
    if args.vectorization == "async":
        # Forked workers inherit our signal handlers, so Ctrl-C spares them. Text cannot share memory.
        options = dict(shared_memory=False, context="fork" if sys.platform == "linux" else None)
        envs = gym.make_vec(args.env_id, len(seeds), "async", options, WRAPPERS, **kwargs)
    else:
        envs = gym.make_vec(args.env_id, len(seeds), "sync", {"copy": False}, WRAPPERS, **kwargs)
    envs.reset(seed=seeds)  # type: ignore[arg-type]
    return envs


def make_atari(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> VectorEnv:
    """ALE's own vector environment: 4 frames a step, 84 x 84 grey, 4 stacked, whole games, raw scores."""
    from ale_py.vector_env import AtariVectorEnv

    spec = gym.spec(args.env_id.rpartition(":")[2]).kwargs
    if spec["frameskip"] not in (1, 4):
        raise UsageError(f"{args.env_id} skips frames at random: use an ALE/...-v5 or NoFrameskip-v4 id")
    kwargs = dict(repeat_action_probability=spec["repeat_action_probability"], reward_clipping=False) | kwargs
    if "max_episode_steps" in kwargs:
        kwargs["max_num_frames_per_episode"] = kwargs.pop("max_episode_steps") * kwargs.get("frameskip", 4)
    envs = AtariVectorEnv(spec["game"], len(seeds), num_threads=min(len(seeds), thread_share(args)), **kwargs)
    envs.reset(seed=np.array(seeds))
    return envs


def make_envpool(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> Any:
    import envpool

    if args.env_id not in envpool.list_all_envs():
        raise UsageError(f"EnvPool has no {args.env_id}: see envpool.list_all_envs(); Atari's ids are like Pong-v5")
    if env_family(args) == "procgen" and "max_episode_steps" in kwargs:
        raise UsageError("Procgen cannot shorten its episodes: remove max_episode_steps from --env-kwargs")
    threads = min(len(seeds), thread_share(args))
    return envpool.make_gymnasium(args.env_id, num_envs=len(seeds), seed=seeds, num_threads=threads, **kwargs)


@contextmanager
def open_envs(args: Args, seeds: list[int], **kwargs: Any) -> Iterator[VectorEnv]:
    envs = make_envs(args, seeds, args.env_kwargs | kwargs)
    try:
        yield envs
    finally:
        with suppress(OSError, EOFError):  # from a dead worker, and it would hide the first error
            envs.close()
        for worker in getattr(envs, "processes", []):
            worker.kill()
        envs.closed = True


def env_spaces(args: Args) -> tuple[Space, Space]:
    """The observation and action spaces. A bad id or argument, or a missing package, shows up here."""
    if not isinstance(args.env_kwargs, dict):
        raise UsageError("""--env-kwargs must be a JSON object, such as '{"max_episode_steps": 200}'""")
    if not (isinstance(limit := args.env_kwargs.get("max_episode_steps", 1), int) and limit > 0):
        raise UsageError(f"max_episode_steps in --env-kwargs must be a whole number above 0, not {limit!r}")
    ours = {"episodic_life", "life_loss_info", "reward_clip", "reward_clipping", "autoreset_mode", "batch_size"}
    try:
        if (env_family(args) != "gymnasium" or args.vectorization == "envpool") and ours & args.env_kwargs.keys():
            raise UsageError(f"--env-kwargs cannot set any of {sorted(ours)}: see --episodic-life and --clip-reward")
        with open_envs(args, [0]) as envs:
            return envs.single_observation_space, envs.single_action_space
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        remedy = "Install it: the extras are '.[mujoco]', '.[box2d]' and '.[envpool]'; Procgen also needs Qt 5"
        raise UsageError(f"--env-id {args.env_id} needs something that is missing: {error}\n{remedy}") from error
    except gym.error.Error as error:
        raise UsageError(f"--env-id {args.env_id}: {error}\nFor a package's own ids, use module:Id") from error
    except TypeError as error:
        if args.env_kwargs and "argument" in str(error):
            raise UsageError(f"{args.env_id} refuses these --env-kwargs: {error}") from error
        raise


# ---- Set-up ----------------------------------------------------------------------------------------------------------

PRESETS: dict[str, dict[str, Any]] = {
    "discrete": {},
    "continuous": dict(total_timesteps=1_000_000, ent_coef=0.0, e_policy=8, e_value=8, num_aux_rollouts=8),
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
}  # fmt: skip

# These change how a run is carried out, not the experiment, so they may differ when it continues.
FREE_FLAGS = """total_timesteps run_dir checkpoint_interval log_interval eval_episodes eval_greedy eval_max_steps
    capture_video track wandb_project_name wandb_entity cuda torch_deterministic num_threads compile
    n_aux_grad_accum""".split()

RANGES = {  # every other number must be 0 or more
    **dict.fromkeys("total_timesteps num_envs num_steps hidden_size eval_max_steps num_threads".split(), (1, math.inf)),
    **dict.fromkeys("num_minibatches e_policy n_iteration num_aux_rollouts n_aux_grad_accum".split(), (1, math.inf)),
    **dict(gamma=(0, 1), gae_lambda=(0, 1), init_log_std=(-20, 20)),
}


class UsageError(Exception):
    """A mistake in the request, found before training. The message names the cause and the remedy."""


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Read the flags. Their defaults come from the run being continued, or else from the preset."""
    args = tyro.cli(Args, args=argv)
    if checkpoint := read_checkpoint(args.run_dir):
        defaults = {name: value for name, value in checkpoint["args"].items() if name in vars(args)}
        if args.eval_only and not defaults.get("eval_episodes"):  # the run skipped its own evaluation
            defaults["eval_episodes"] = Args.eval_episodes
    else:
        preset = args.preset or choose_preset(args)
        defaults = PRESETS[preset] | {"preset": preset}
    return tyro.cli(Args, args=argv, default=Args(**defaults))


def choose_preset(args: Args) -> str:
    action_space, family = env_spaces(args)[1], env_family(args)
    return family if family in PRESETS else "continuous" if isinstance(action_space, Box) else "discrete"


def check_flags(args: Args) -> None:
    for name, value in vars(args).items():
        low, high = RANGES.get(name, (0, math.inf))
        if isinstance(value, int | float) and not (low <= value <= high and math.isfinite(value)):
            allowed = f"finite and {low} or more" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"--{name.replace('_', '-')} must be {allowed}, not {value}")
    if args.num_minibatches > args.num_envs:
        raise UsageError(f"--num-minibatches cannot be more than --num-envs: use {args.num_envs} or fewer")


def check_memory(agent: Agent, args: Args) -> int:
    """Returns about how many bytes the buffers take, if the machine has that many."""
    obs = sum(gym.spaces.flatdim(s) * np.dtype(stored_type(s)).itemsize for s in agent.encoder.spaces.values())
    size = (args.num_steps + 1) * args.num_envs * (obs + 4 * (agent.core.size + agent.memory_size + 16))
    size += args.n_iteration * args.num_steps * args.num_envs * (obs + 4 * (agent.memory_size + agent.head.size) + 5)
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UsageError(f"{size / 2**30:,.0f} GiB of buffers do not fit in memory: lower --n-iteration or --num-envs")
    return size


def check_finite(steps: list[int], rewards: Array, obs: dict[str, Tensor]) -> None:
    floats = {f"observation ({key})": x.numpy() for key, x in obs.items() if x.is_floating_point()}
    for name, x in (floats | {"reward": rewards}).items():
        if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
            t = max(0, int(finite.argmin()) + len(rewards) - len(x))  # observations have one more row in front
            raise FloatingPointError(f"the environment gave a NaN or infinite {name} at step {steps[t]}")


def thread_share(args: Args) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, args.num_threads or cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def seed_stream(args: Args, purpose: str, count: int) -> list[int]:
    """Seeds that are independent of those for any other --seed or purpose."""
    sequence = np.random.SeedSequence(args.seed, spawn_key=tuple(purpose.encode()))
    return (sequence.generate_state(count) >> 1).tolist()  # ALE and EnvPool take 31 bits


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_generators() -> dict[str, Any]:
    kind, keys, *position = np.random.get_state()  # as a list, for weights_only=True
    state = dict(python=random.getstate(), numpy=(kind, list(map(int, keys)), *position), torch=torch.get_rng_state())
    return state | {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else state


def set_generators(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def reuse_freed_memory() -> None:
    """By default glibc gives a CNN's activations back to the system after every step, only to fault them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD


def make_agent(args: Args) -> Agent:
    """Check the flags, seed the process and build the agent on its device."""
    check_flags(args)
    spaces = env_spaces(args)
    seed_generators(*seed_stream(args, "agent", 1))
    torch.set_num_threads(1)  # orthogonal weights depend on the thread count
    agent = Agent(*spaces, args)
    if args.num_threads or sum(p.numel() for p in agent.parameters()) > 500_000:
        torch.set_num_threads(thread_share(args))
    reuse_freed_memory()
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return agent.to("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


SIGNALS: list[int] = []  # those received; they are acted on between steps, where the state is whole


def check_signals() -> None:
    if SIGNALS:
        raise SystemExit(128 + SIGNALS[0])


def catch_signals(stack: ExitStack) -> None:
    def note(number: int, frame: Any) -> None:
        SIGNALS.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C stops at once

    stack.callback(SIGNALS.clear)
    for name in "SIGINT", "SIGTERM", "SIGUSR1":
        with suppress(AttributeError, ValueError):  # Windows has no SIGUSR1, and only the main thread may do this
            stack.callback(signal.signal, getattr(signal, name), signal.signal(getattr(signal, name), note))


# ---- Run folder ------------------------------------------------------------------------------------------------------

FORMAT = 1  # of checkpoint.pt


class Run:
    """One experiment's folder and checkpoint. Nothing is written before `start`."""

    def __init__(self, args: Args, agent: Agent, **parts: Any) -> None:
        self.args, self.agent, self.parts, self.global_step = args, agent, parts, 0
        self.progress: dict[str, Any] = dict(iteration=0, seconds=0.0, episodes=0, recent_returns=[])
        self.progress |= dict(id=secrets.token_hex(4), script=Path(__file__).name)
        name = re.sub(r"[^A-Za-z0-9_]", "-", f"{args.env_id[:60]}__{args.exp_name[:60]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{int(time.time())}__{self.progress['id']}")
        if checkpoint := read_checkpoint(args.run_dir):
            check_same_experiment(args, checkpoint)
            load_weights(agent, checkpoint, args.run_dir)
            self.global_step, self.progress = checkpoint["global_step"], checkpoint["progress"]
            spent = min(self.global_step, checkpoint["args"]["total_timesteps"])
            args.total_timesteps = max(args.total_timesteps, spent)  # or the folder would claim a smaller budget
            set_generators(checkpoint["generators"])
            for name, part in {} if args.eval_only else parts.items():
                part.load_state_dict(checkpoint[name])
        elif args.eval_only:
            raise UsageError(f"no checkpoint.pt in {args.run_dir}: --eval-only needs the --run-dir of a run")
        elif args.init_from is not None:
            load_weights(agent, read_checkpoint(args.init_from), args.init_from)

    @contextmanager
    def start(self) -> Iterator[VectorEnv]:
        """Open the training environments and the folder, and checkpoint if a signal stops the run."""
        args = self.args
        with ExitStack() as stack:
            catch_signals(stack)
            buffer_size = check_memory(self.agent, args)
            check_wandb(args)
            check_video(self.agent, args)
            seeds = seed_stream(args, f"training from {self.global_step}", args.num_envs)
            envs = stack.enter_context(open_envs(args, seeds))
            self.open_folder(stack, envs, buffer_size)
            try:
                yield envs
            except SystemExit:
                self.stop()
                raise

    def stop(self) -> None:
        self.checkpoint()
        command = shlex.join(["python", os.path.relpath(__file__), "--run-dir", str(self.folder)])
        tqdm.write(f"Saved at step {self.global_step:,}. To continue: {command}")

    def open_folder(self, stack: ExitStack, envs: VectorEnv, buffer_size: int) -> None:
        script = self.folder / self.progress["script"]
        for path in self.folder / "config.json", self.folder / "episodes.csv", script:
            if os.path.exists(path) and not os.path.exists(self.folder / "checkpoint.pt"):
                raise UsageError(f"{path} is in the way, and there is no checkpoint to continue: use another --run-dir")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
            if read_checkpoint(str(self.folder)).get("progress", self.progress)["seconds"] != self.progress["seconds"]:
                raise UsageError(f"another run saved to {self.folder} while this one was starting: start it again")
            self.save()
        except filelock.Timeout:
            raise UsageError(f"a live run holds {self.folder}: stop it, or use another --run-dir") from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder} ({error}): use another --run-dir") from error
        if not script.exists():
            write_atomically(script, Path(__file__).read_bytes())
        versions = {package.name: package.version for package in importlib.metadata.distributions()}
        config = dict(args=stored_flags(self.args), command=sys.orig_argv, versions=versions)
        write_atomically(self.folder / "config.json", config)
        if self.global_step < self.args.total_timesteps:
            (self.folder / "summary.json").unlink(missing_ok=True)
        describe(self, envs, buffer_size)
        self.logs, self.clock = Logs(self, stack), time.perf_counter()

    def save(self) -> None:
        if not all(x.isfinite().all() for x in self.agent.parameters()):
            raise FloatingPointError(f"the weights are NaN or infinite at step {self.global_step}")
        checkpoint = {name: part.state_dict() for name, part in ({"agent": self.agent} | self.parts).items()}
        checkpoint |= dict(format=FORMAT, global_step=self.global_step, progress=self.progress)
        checkpoint |= dict(args=stored_flags(self.args), generators=get_generators())
        torch.save(checkpoint, data := io.BytesIO())
        torch.load(io.BytesIO(data.getvalue()), "cpu")  # a NumPy number, say, saves well and then will not load
        write_atomically(self.folder / "checkpoint.pt", data.getvalue())
        self.saved_at = time.perf_counter()

    def checkpoint(self) -> None:
        self.logs.flush()  # first, so that the logs are never behind the checkpoint
        self.save()

    @contextmanager
    def timed(self, tag: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.logs.pending[tag].append(time.perf_counter() - start)

    def record(self, rollout: Rollout, metrics: dict[str, float]) -> None:
        """End an iteration: check it, log it, and checkpoint or film if it is time."""
        for tag, value in metrics.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value} at step {rollout.global_step}")
        quarters = [4 * step // self.args.total_timesteps for step in (self.global_step, rollout.global_step)]
        progress, now = self.progress, time.perf_counter()
        progress["iteration"] += 1
        progress["seconds"] += now - self.clock
        progress["episodes"] += len(rollout.episodes)
        progress["recent_returns"] = [*progress["recent_returns"], *(e.score for e in rollout.episodes)][-100:]
        self.global_step, self.clock = rollout.global_step, now
        self.logs.write(rollout.episodes, metrics)
        if now - self.saved_at >= self.args.checkpoint_interval:
            self.checkpoint()
        if self.args.capture_video and quarters[0] < quarters[1] < 4:  # `finish` films the last one
            start = time.perf_counter()
            self.logs.video(self.film())
            self.clock += time.perf_counter() - start  # `seconds` counts training alone

    def summary(self) -> dict[str, Any]:
        seconds, recent = self.progress["seconds"], self.progress["recent_returns"]
        summary = dict(global_step=self.global_step, seconds=seconds, sps=self.global_step / (seconds or 1))
        return summary | {"train_return": fmean(recent) if recent else None}

    def finish(self) -> dict[str, Any]:
        self.checkpoint()
        self.logs.bar.close()
        write_atomically(self.folder / "summary.json", self.summary())
        print(f"Trained {self.global_step:,} steps in {self.progress['seconds']:,.1f} s: {self.logs.status()}")
        if self.args.eval_episodes:
            self.logs.pending["eval/episodic_return"] = list(self.score()["returns"])
            self.logs.flush()
        if self.args.capture_video:
            self.logs.video(self.film())
        return self.summary()

    def evaluate(self) -> dict[str, Any]:
        """What --eval-only does. It takes no lock, so the run may be training meanwhile."""
        check_video(self.agent, self.args)
        if self.args.capture_video:
            if not os.access(self.folder, os.W_OK):
                raise UsageError(f"cannot write a video to {self.folder}: evaluate a copy of the folder")
            print(f"Video: {self.film()}")
        return self.score() if self.args.eval_episodes else {}

    def score(self) -> dict[str, Any]:
        result = play(self.agent, self.args, self.args.eval_episodes)
        result["global_step"] = self.global_step
        returns, capped = result["returns"], f", {result['capped']} stopped at the cap (--eval-max-steps)"
        line = f"Evaluation: return {fmean(returns):,.2f} +- {np.std(returns):,.2f} over {len(returns)} episodes"
        print(line + capped * bool(result["capped"]))
        try:
            write_atomically(self.folder / "eval.json", result)
        except OSError as error:  # it may be someone else's folder
            print(f"Warning: eval.json is not saved: {error}", file=sys.stderr)
        return result

    def film(self) -> Path:
        path = self.folder / "videos" / f"step-{self.global_step:010}.mp4"
        path.parent.mkdir(exist_ok=True)
        play(self.agent, self.args, 1, path)
        return path


def stored_flags(args: Args) -> dict[str, Any]:
    return {name: value for name, value in asdict(args).items() if name != "eval_only"}


def write_atomically(path: Path, content: bytes | dict[str, Any]) -> None:
    """Whenever this is killed, and whenever the disk fills, `path` holds the old content or the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(folder: str | None) -> dict[str, Any]:
    """The folder's checkpoint, or an empty dict if it has none."""
    if folder is None or not os.path.exists(path := Path(folder, "checkpoint.pt")):
        return {}
    try:
        data = path.read_bytes()  # in one read, as a live run may replace it
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError("wrong checksum")
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if checkpoint["format"] <= FORMAT:
            return checkpoint | {key: checkpoint[key] for key in ("agent", "args", "progress")}  # or it is not ours
    except Exception as error:  # damage shows up as almost any type of error
        raise UsageError(f"cannot read {path} ({error}): restore a backup, or use another folder") from error
    raise UsageError(f"{path} has the newer format {checkpoint['format']}: run the script that is stored beside it")


def check_same_experiment(args: Args, checkpoint: dict[str, Any]) -> None:
    stored, script = checkpoint["args"], Path(args.run_dir or "", checkpoint["progress"]["script"])
    is_same_script = script.exists() and script.read_bytes() == Path(__file__).read_bytes()
    if stored.keys() - vars(args).keys() and not (is_same_script or args.eval_only):
        raise UsageError(f"a script with other flags started this run: continue it with {script}")
    for name, value in vars(args).items():
        if name not in FREE_FLAGS and stored.get(name, value) != value:
            raise UsageError(
                f"--{name.replace('_', '-')} is {stored[name]} in {args.run_dir}, and {value} would be another "
                "experiment: leave the flag out, or use a new --run-dir (--init-from keeps the weights)"
            )
    if script.exists() and not is_same_script:
        print(f"Note: this script differs from {script}, which started the run.")


def load_weights(agent: Agent, checkpoint: dict[str, Any], folder: str | None) -> None:
    if not checkpoint:
        raise UsageError(f"no checkpoint.pt in {folder}: --init-from needs the folder of a run")
    ours, theirs = ({(key, x.shape) for key, x in each.items()} for each in (agent.state_dict(), checkpoint["agent"]))
    if odd := [key for key, _ in ours ^ theirs if not key.startswith("aux_")]:  # acting needs no auxiliary layer
        raise UsageError(f"the network in {folder} differs at {min(odd)}: use that run's script and network flags")
    agent.load_state_dict(checkpoint["agent"], strict=False)


# ---- Logs ------------------------------------------------------------------------------------------------------------


class Logs:
    """episodes.csv, TensorBoard, W&B and the terminal. Opening them cuts the files back to the run's step."""

    def __init__(self, run: Run, stack: ExitStack) -> None:
        self.run, self.args, step = run, run.args, run.global_step
        self.charted_at, self.printed_at = step, time.monotonic()
        self.pending, self.warned = defaultdict[str, list[float]](list), set[str]()
        self.csv = stack.enter_context((run.folder / "episodes.csv").open("a+b"))
        self.csv.seek(0)
        size = sum(map(len, itertools.islice(self.csv, 1 + run.progress["episodes"]))) if step else 0
        self.csv.truncate(size)
        self.csv.write(b"" if size else b"global_step,return,length,seconds\n")
        if any(run.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)  # TensorBoard reads files in order of name, which is only right for different seconds
        self.board = stack.enter_context(SummaryWriter(run.folder, purge_step=step and step + 1, flush_secs=10))
        flags = textwrap.indent(json.dumps(stored_flags(run.args), indent=2), "    ")  # or it is read as Markdown
        self.board.add_text("hyperparameters", flags, step)
        self.wandb = stack.enter_context(start_wandb(run)) if run.args.track else None
        bar = tqdm(total=run.args.total_timesteps, initial=step, unit_scale=True, leave=False, disable=None)
        self.bar = stack.enter_context(bar)

    def write(self, episodes: list[Episode], metrics: dict[str, float]) -> None:
        seconds = f"{self.run.progress['seconds']:.3f}"
        self.csv.write("".join(f"{e.global_step},{e.score},{e.length},{seconds}\n" for e in episodes).encode())
        self.pending["charts/episodic_return"] += [e.score for e in episodes]
        self.pending["charts/episodic_length"] += [e.length for e in episodes]
        self.pending["charts/success_rate"] += [e.success for e in episodes if not math.isnan(e.success)]
        self.pending["charts/SPS"] = [self.run.global_step / self.run.progress["seconds"]]
        for tag, value in metrics.items():
            self.pending[tag].append(value)
        for message in set(diagnose(self.run.agent, metrics, self.args)) - self.warned:
            self.warned.add(message)
            tqdm.write(f"Warning: {message}", file=sys.stderr)
        if self.run.global_step - self.charted_at >= self.args.log_interval:
            self.chart()

    def chart(self) -> None:
        self.charted_at = step = self.run.global_step
        point = {tag: fmean(values) for tag, values in self.pending.items() if values}
        self.pending.clear()
        self.csv.flush()
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in point.items()])
        self.board.file_writer.add_summary(summary, step)  # far cheaper than an add_scalar for each tag
        if self.wandb and point:
            self.wandb.log(point | {"global_step": step})
        if not self.bar.disable:
            self.bar.set_postfix_str(self.status(), refresh=False)
            self.bar.update(min(step, self.args.total_timesteps) - self.bar.n)
        elif time.monotonic() - self.printed_at > 10:
            self.printed_at = time.monotonic()
            print(f"Step {step:,} of {self.args.total_timesteps:,}: {self.status()}", flush=True)

    def flush(self) -> None:
        self.chart()
        self.board.flush()
        os.fsync(self.csv.fileno())

    def status(self) -> str:
        summary = self.run.summary()
        score = "no episode has ended" if summary["train_return"] is None else f"return {summary['train_return']:,.2f}"
        return f"{score}, {summary['sps']:,.0f} steps/s"

    def video(self, path: Path) -> None:
        if self.wandb:
            import wandb

            self.wandb.log({"video": wandb.Video(str(path), format="mp4"), "global_step": self.run.global_step})


def describe(run: Run, envs: VectorEnv, buffer_size: int) -> None:
    args, encoder, parameters = run.args, run.agent.encoder, list(run.agent.parameters())
    network = " + ".join(sorted(encoder.kinds) + ["lstm"] * bool(args.lstm_size))
    print(f"{args.env_id} on {type(envs).__name__}, preset {args.preset}")
    print(f"  observations  {textwrap.shorten(str(envs.single_observation_space), 200)}")
    if dropped := leaves(envs.single_observation_space).keys() - encoder.spaces.keys():
        print(f"                text is dropped: {', '.join(sorted(dropped))}")
    print(f"  actions       {envs.single_action_space}")
    print(f"  network       {network}, {sum(p.numel() for p in parameters):,} parameters")
    print(f"  device        {parameters[0].device}, {torch.get_num_threads()} thread(s)")
    print(f"  batch         {args.num_envs} x {args.num_steps} steps, {buffer_size / 2**20:,.1f} MiB of buffers")
    print(f"  folder        {run.folder}, from step {run.global_step:,}", flush=True)


@torch.no_grad()
def loss_means(weights: Tensor, **terms: Tensor) -> dict[str, Tensor]:
    """Per-step quantities as numbers to log. They stay on the device until `average`."""
    means = torch.stack(list(terms.values())).flatten(1) @ weights.flatten()
    return {f"losses/{name}": mean for name, mean in zip(terms, means.unbind(), strict=True)}


def average(history: list[dict[str, Tensor]]) -> dict[str, float]:
    return {tag: fmean(torch.stack([each[tag] for each in history]).tolist()) for tag in history[0]} if history else {}


def value_metrics(values: Tensor, returns: Tensor, valid: Tensor) -> dict[str, float]:
    rows = torch.stack([values, returns, returns - values])[:, valid].double()
    if not rows.numel():
        return {}
    (_, spread, error), (value_mean, _, _) = (x.tolist() for x in torch.std_mean(rows, 1, correction=0))
    explained = {"losses/explained_variance": 1 - (error / spread) ** 2} if spread > 1e-5 else {}
    return {"rollout/value_mean": value_mean} | explained


def diagnose(agent: Agent, metrics: dict[str, float], args: Args) -> Iterator[str]:
    """Warnings about settings that run without an error and learn badly."""
    if metrics.get("losses/aux/aux_value_loss", 0) > 100 * args.beta_clone:
        yield "the auxiliary value loss swamps the KL penalty: use --norm-reward or raise --beta-clone"
    if args.clip_vloss and math.sqrt(2 * metrics.get("losses/value_loss", 0)) > 30 * args.clip_coef:
        yield "the value clip is far below the scale of the returns: use --no-clip-vloss or --norm-reward"


def check_wandb(args: Args) -> None:
    if args.track:
        import wandb

        try:
            wandb.Settings(project=args.wandb_project_name)
            if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                raise UsageError("--track needs a login: run `wandb login`, or set WANDB_MODE=offline")
        except wandb.Error as error:
            raise UsageError(f"--track cannot start: {error}") from error


def start_wandb(run: Run) -> Any:
    import wandb

    project, entity, folder = run.args.wandb_project_name, run.args.wandb_entity, run.folder
    tracker = wandb.init(entity, project, dir=folder, name=folder.name, id=run.progress["id"], resume="allow")
    tracker.config.update(stored_flags(run.args), allow_val_change=True)
    tracker.define_metric("*", step_metric="global_step")
    tracker.save(folder / run.progress["script"], base_path=folder, policy="now", glob=False)
    return tracker


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def play(agent: Agent, args: Args, episodes: int, video: Path | None = None) -> dict[str, Any]:
    """Play whole episodes on the CPU, one after another, so that short ones are not over-counted."""
    agent, (env_seed, seed) = copy.deepcopy(agent).cpu().eval(), seed_stream(args, "evaluation", 2)
    result: dict[str, Any] = {"returns": [], "lengths": [], "capped": 0}
    with ExitStack() as stack, torch.inference_mode():
        stack.callback(set_generators, get_generators())  # training goes on as if this had never happened
        seed_generators(seed)
        envs = stack.enter_context(filming(args, env_seed, video) if video else open_envs(args, [env_seed]))
        for _ in range(episodes):
            obs, memory = envs.reset()[0], torch.zeros(1, agent.memory_size)
            score, length, ended = 0.0, 0, False
            while not ended and length < args.eval_max_steps:
                check_signals()
                tensors = {key: torch.tensor(x.copy()) for key, x in agent.encoder.arrays(obs).items()}
                noise = agent.head.noise(1)
                action, _, memory = agent.act(tensors, memory, noise.zero_() if args.eval_greedy else noise)
                obs, reward, terminated, truncated, _ = envs.step(agent.head.to_env(action))
                score, length, ended = score + float(reward[0]), length + 1, bool(terminated[0] or truncated[0])
            result["returns"].append(score)
            result["lengths"].append(length)
            result["capped"] += not ended
    return result


@contextmanager
def filming(args: Args, seed: int, path: Path) -> Iterator[VectorEnv]:
    """One environment, for one episode, that adds a frame to the video at each step."""
    import imageio.v2 as imageio

    with ExitStack() as stack:
        twin = None
        if env_family(args) == "atari" and args.vectorization != "envpool":
            # ALE cannot render, so a twin with the same seed plays the same game in colour.
            colour = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)
            twin = stack.enter_context(open_envs(args, [seed], **colour))
            twin.reset()
        envs = stack.enter_context(open_envs(args, [seed], **({} if twin else {"render_mode": "rgb_array"})))
        fps = envs.metadata.get("render_fps", 15)
        writer = stack.enter_context(imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2))

        class Filmed(gym.vector.VectorWrapper):
            def step(self, actions: Array) -> Any:
                result = envs.step(actions)
                writer.append_data(twin.step(actions)[0][0, 0] if twin else np.asarray(envs.render())[0])
                return result

        yield Filmed(envs)


def check_video(agent: Agent, args: Args) -> None:
    """Film one step, so that a missing renderer or encoder shows up now rather than hours in."""
    if not args.capture_video:
        return
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    args = replace(args, eval_max_steps=1)
    play(agent, args, 1)  # an error without the camera is the environment's own
    try:
        with tempfile.TemporaryDirectory() as folder:
            play(agent, args, 1, Path(folder, "trial.mp4"))
    except Exception as error:
        raise UsageError(
            f"--capture-video cannot film {args.env_id}: {error!r}\nIt needs the '.[video]' extra, an environment "
            "that renders rgb_array and, for MuJoCo, EGL (or OSMesa, with MUJOCO_GL=osmesa)"
        ) from error


def main() -> None:
    try:
        train(parse_args())
    except (UsageError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
