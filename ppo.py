# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.4", "numpy>=2", "tyro>=1", "tensorboard>=2.20",
#                 "wandb>=0.32", "ale-py>=0.12.1", "tqdm>=4.66", "filelock>=3.16"]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017) for any Gymnasium environment.

Act for a few steps in several environments, estimate how much better than expected each action was,
then take several epochs of gradient steps that make the better ones likelier, but not by too much.

    python ppo.py                                                 # CartPole
    python ppo.py --env-id HalfCheetah-v5 --run-dir runs/cheetah  # run it again to continue
    python ppo.py --run-dir runs/cheetah --eval-only --capture-video

The method is all above the line `==== Plumbing`, and ends with `train`, which is the place to start reading.
The names that it takes from below are listed at that line. Shapes: T steps of N environments, time first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor, nn

if "__file__" not in globals():
    raise SystemExit("Each run keeps a copy of its script: save this one as a file, and import it or %run it")

Data = dict[str, Any]  # tensors by name; an entry may itself be such a dictionary

# ---- Flags -----------------------------------------------------------------------------------------------------------
#
# A flag is one line, whose comment is its help. An `Amount` or a `Whole` number is 0 or more, a `Count` 1 or more,
# and a `Fraction` from 0 to 1. Only a `Free` flag may change when a run continues: any other makes another experiment.


@dataclass
class Args:
    """Train PPO. The defaults shown are the `discrete` preset's; a flag that you give always wins."""

    # -- Task
    env_id: EnvId = "CartPole-v1"  # a Gymnasium or EnvPool id; or module:name, of an id, a class or a function
    env_kwargs: Json = field(default_factory=dict)  # for the environment; max_episode_steps works too
    preset: Literal["discrete", "continuous", "atari", "procgen", "robot", "game"] | None = None  # None: by environment
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"  # async needs the package
    seed: Whole = 1  # the root of every random stream
    total_timesteps: Free[Steps] = 200_000  # transitions to train on, over all environments

    # -- Algorithm
    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 64  # steps per environment in a rollout
    learning_rate: Amount = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: Fraction = 0.999  # discount; if you give it, a preset's --final-gamma is dropped
    gae_lambda: Fraction = 0.98  # 0 gives one-step TD advantages, 1 gives n-step returns
    num_minibatches: Count = 4  # gradient steps per epoch
    update_epochs: Count = 4  # passes over each rollout
    clip_coef: Amount = 0.2  # how far the probability ratio may usefully move from 1
    clip_vloss: bool = False  # clip the value's movement by --clip-coef too
    target_kl: Amount | None = None  # end an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # standardise the advantages of each minibatch
    ent_coef: Amount = 0.01  # weight of the entropy bonus
    vf_coef: Amount = 0.5  # weight of the value loss; 0 leaves the critic untrained
    max_grad_norm: Amount = 0.5  # clip the gradient to this norm; 0 turns clipping off
    clip_apart: bool = False  # clip the critic's layers on their own, so that a large policy gradient cannot slow them
    recompute_adv: bool = False  # estimate the advantages again before each epoch, with the critic as it then is
    final_gamma: Fraction | None = None  # move --gamma linearly to this over the run; None keeps it fixed
    adaptive_kl: Amount | None = None  # steer the learning rate to hold an update's mean KL near this; no annealing

    # -- Network
    encoder: Literal["auto", "mlp", "small", "nature", "impala"] = "auto"  # for images; auto: by size
    hidden_size: Count | None = None  # layer width; None: 64 in MLPs; 128, 512 and 256 after the three CNNs
    mlp_layers: tuple[Count, ...] = ()  # the widths of the actor's and the critic's layers; none: two of --hidden-size
    activation: Literal["tanh", "relu", "elu"] = "tanh"  # in those layers
    layer_norm: bool = False  # LayerNorm in the actor's and the critic's layers
    lstm_size: Whole = 0  # 0 means no memory
    critic_obs: tuple[str, ...] = ()  # keys of a Dict observation that only the critic sees
    value_gain: Amount = 1.0  # the size of the critic's first outputs; 0 suits small, unscaled returns
    init_log_std: Annotated[float, Range(-20, 20)] | None = -1.0  # noise for Box actions; None: by their number
    linear_std: bool = False  # learn that noise's deviation and not its log, so that it can shrink much faster
    action_momentum: Fraction = 0.0  # add this share of the last Box action to the next, so that noise builds up

    # -- Observations and rewards
    norm_obs: bool = True  # standardise observations, apart from pictures, by running statistics
    damp_rare: bool = False  # keep that from magnifying a feature that is mostly 0, such as a contact force
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    clip_reward: bool = False  # learn from the sign of the reward
    episodic_life: bool = False  # learn as if a drop in info["lives"] ended the episode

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
    cuda: Free[bool] = True  # use a GPU if there is one
    torch_deterministic: Free[bool] = True  # ask cuDNN for repeatable results
    tf32: Free[bool] = True  # on a GPU, multiply matrices at a lower precision, which is faster
    num_threads: Free[Count | None] = None  # None: 1 for small networks, else this process's share of the cores

    # -- Extras that need the package
    compile: Free[bool] = False  # compile acting and the gradient step: a wait, then faster on small networks
    num_workers: Free[Count] = 1  # processes that step the environments, this one among them; the run is the same
    mask_actions: bool = False  # take only the discrete actions that the environment's mask calls legal
    stagger: bool = False  # cut the first episodes short, to spread out the time limits; sync and async only
    log_info: Free[tuple[str, ...]] = ()  # numbers from `info` to chart; a/b is nested, and a dictionary gives all
    eval_interval: Free[Interval] = 0  # steps between evaluations in training, which keep the best agent; 0: none
    eval_env_kwargs: Free[Json] = field(default_factory=dict)  # laid over --env-kwargs in evaluation and video
    capture_video: Free[bool] = False  # film an evaluation episode after each quarter of the run


PRESETS: dict[str, dict[str, Any]] = {
    "discrete": {},
    "continuous": dict(  # lambda can be low because the advantages are recomputed
        total_timesteps=1_000_000, num_steps=128, learning_rate=4e-4, gamma=0.99, final_gamma=0.995, gae_lambda=0.75,
        num_minibatches=8, update_epochs=10, target_kl=0.05, recompute_adv=True, ent_coef=0.003, init_log_std=None,
        hidden_size=256, activation="relu", layer_norm=True, damp_rare=True,
    ),
    "atari": dict(
        total_timesteps=10_000_000, num_envs=8, num_steps=128, learning_rate=2.5e-4, gamma=0.99, gae_lambda=0.95,
        num_minibatches=4, update_epochs=4, clip_coef=0.1, clip_vloss=True, ent_coef=0.01,
        norm_obs=False, norm_reward=False, clip_reward=True, episodic_life=True,
    ),
    "procgen": dict(
        total_timesteps=25_000_000, num_envs=64, num_steps=256, learning_rate=5e-4, gamma=0.999, gae_lambda=0.95,
        num_minibatches=8, update_epochs=3, clip_vloss=True, ent_coef=0.01, anneal_lr=False,
        norm_obs=False, encoder="impala",
    ),
    "robot": dict(
        total_timesteps=150_000_000, num_envs=4096, num_steps=24, learning_rate=1e-3, gamma=0.99, gae_lambda=0.95,
        num_minibatches=4, update_epochs=5, adaptive_kl=0.01, target_kl=0.02,
        clip_vloss=True, ent_coef=0.01, vf_coef=2.0, max_grad_norm=1.0, clip_apart=True,
        mlp_layers=(512, 256, 128), activation="elu", value_gain=0.0, init_log_std=0.0, linear_std=True,
    ),
    "game": dict(  # with tanh layers and a long horizon, agents that bootstrap at a short time limit go astray
        total_timesteps=1_000_000, learning_rate=1e-3, gamma=0.97, gae_lambda=0.8,
        hidden_size=128, activation="relu", layer_norm=True,
    ),
}  # fmt: skip

WRAPPERS: list[Callable[[gym.Env], gym.Wrapper]] = []  # yours go here; they apply in training and evaluation
INFO_KEYS: list[str] = []  # numbers from each step's `info` to keep in the rollout, such as "cost"


def check_flags(args: Args) -> None:
    """Refuse flags that do not go together."""
    if args.num_minibatches > (most := args.num_envs * (1 if args.lstm_size else args.num_steps)):
        limit = "--num-envs, with an LSTM" if args.lstm_size else "--num-envs x --num-steps"
        raise UsageError(f"--num-minibatches cannot be more than {limit}: use {most} or fewer")


def diagnose(agent: Agent, metrics: dict[str, float], args: Args) -> Iterator[str]:
    """Warnings about flags that run without an error and learn badly."""
    value_loss = metrics.get("losses/value_loss", 0)
    if (agent.memory or agent.encoder.has_cnn) and args.vf_coef * value_loss > 100:
        yield "the value loss swamps the policy's in their shared layers: use --norm-reward or lower --vf-coef"
    if args.clip_vloss and math.sqrt(2 * value_loss) > 30 * args.clip_coef:
        yield "the value clip is far below the scale of the returns: use --no-clip-vloss or --norm-reward"


# ---- Network ---------------------------------------------------------------------------------------------------------


class Agent(nn.Module):
    """Observation -> encoder -> memory, if any -> features -> actor and critic.

    The encoder only standardises vectors, so actor and critic share no weight unless there is a CNN or memory.
    Whatever you add to this module is optimised, clipped and saved.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, args)
        self.critic_encoder = Encoder(observation_space, args, privileged=True)
        self.actions = Actions(action_space, args)
        self.head = make_head(self.actions, args)
        self.memory = Memory(self.encoder.size + self.actions.size, args.lstm_size) if args.lstm_size else None

        inputs = args.lstm_size or self.encoder.size
        depth = 2 if self.encoder.has_vectors or args.critic_obs else 0  # a CNN alone is deep enough
        hidden = args.mlp_layers or [args.hidden_size or 64] * depth
        widths = [inputs, *hidden]
        self.actor = make_mlp(widths, args)
        self.critic = make_mlp([inputs + self.critic_encoder.size, *hidden], args)
        self.policy_layer = init(nn.Linear(widths[-1], self.head.size), gain=0.01)
        self.value_layer = init(nn.Linear(widths[-1], 1), gain=args.value_gain)
        self.reward_scaler = RewardScaler(args.gamma)  # it sets the critic's unit, so it travels with the weights

    def values(self, features: Tensor, obs: Data) -> Data:
        """The critic's outputs by name, from the features that `forward` gives. The rollout records each."""
        if self.critic_encoder.size:  # --critic-obs joins only here, so that it cannot reach the actor or the memory
            features = torch.cat([features, self.critic_encoder(obs)], -1)
        return {"value": self.value_layer(self.critic(features)).squeeze(-1)}

    def forward(self, step: Data) -> tuple[Policy, Tensor, Data]:
        """The policy and the features, of one step [N, ...] or of many [T, N, ...]; after one, the next state too."""
        features, state = self.encoder(step["obs"]), step["state"]
        if self.memory:
            last_action = self.actions.features(step["last_action"]) * ~step["start"].unsqueeze(-1)
            features, state = self.memory(torch.cat([features, last_action], -1), step["start"], state)
        return self.head(self.policy_layer(self.actor(features)), step), features, state

    def initial_state(self, num_envs: int) -> Data:
        return self.memory.initial_state(num_envs) if self.memory else {}


def make_mlp(widths: list[int], args: Args) -> nn.Sequential:
    layers, Activation = nn.Sequential(), {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}[args.activation]
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(init(nn.Linear(inputs, outputs)))
        layers.extend([nn.LayerNorm(outputs), Activation()] if args.layer_norm else [Activation()])
    return layers


class Memory(nn.Module):
    """An LSTM that forgets where an episode starts. Only this class looks inside its state."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.cell = init(nn.LSTMCell(inputs, size), gain=1.0)
        self.has_stock_step = is_stock_step(self.step)

    def initial_state(self, num_envs: int) -> Data:
        zeros = self.cell.weight_hh.new_zeros(num_envs, self.size)
        return {"hidden": zeros, "cell": zeros}

    def step(self, x: Tensor, start: Tensor, state: Data) -> tuple[Tensor, Data]:
        keep = ~start.unsqueeze(-1)
        hidden, cell = self.cell(x, (state["hidden"] * keep, state["cell"] * keep))
        return hidden, {"hidden": hidden, "cell": cell}

    def replay(self, xs: Tensor, starts: Tensor, state: Data) -> Tensor:
        if self.has_stock_step and type(self.cell) is nn.LSTMCell:  # then this is the loop below, ten times faster
            return replay_lstm(self.cell, xs, starts, state["hidden"], state["cell"])
        outputs = []
        for x, start in zip(xs, starts, strict=True):
            output, state = self.step(x, start, state)
            outputs.append(output)
        return torch.stack(outputs)

    def forward(self, x: Tensor, start: Tensor, state: Data) -> tuple[Tensor, Data]:
        """Take one step [N, ...], or replay many [T, N, ...] from the state that was recorded at the first."""
        if start.ndim == 1:
            return self.step(x, start, state)
        return self.replay(x, start, tree_map(lambda recorded: recorded[0], state)), {}


def make_head(actions: Actions, args: Args) -> CategoricalHead | GaussianHead | MixedHead:
    """A head turns `size` numbers into a policy. All discrete parts of an action share one, and so do all Boxes."""
    if actions.counts and actions.dims:
        return MixedHead(CategoricalHead(actions), GaussianHead(actions, args))
    return CategoricalHead(actions) if actions.counts else GaussianHead(actions, args)


class CategoricalHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary actions."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.shape = len(actions.counts), max(actions.counts)
        self.size = math.prod(self.shape)
        exists = torch.arange(self.shape[1]) < torch.tensor(actions.counts).unsqueeze(-1)
        self.exists = None if exists.all() else nn.Buffer(exists, persistent=False)  # if some have fewer options

    def forward(self, outputs: Tensor, step: Data) -> Categorical:
        logits = outputs.view(outputs.shape[:-1] + self.shape)
        legal = step.get("legal", self.exists)  # the step has it under --mask-actions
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
    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))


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
            last_action = step["last_action"][..., -self.size :].clamp(-1, 1) * ~step["start"].unsqueeze(-1)
            outputs = outputs + self.momentum * last_action
        return Gaussian(outputs, self.linear_std.abs().log() if self.is_linear else self.log_std)


class Gaussian(NamedTuple):
    """D independent normals. An action is [..., D]; `Envs` stretches -1 to 1 over the Box, and clips the rest."""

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
        return (0.5 + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1).expand(self.mean.shape[:-1])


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


Policy = Categorical | Gaussian | Mixed  # or from torch.distributions, if `log_prob` is one number an action


# ---- Rollout ---------------------------------------------------------------------------------------------------------
#
# After an episode, most environments spend a step on resetting. It stays in the tensors, with `valid` false, and
# gets no weight anywhere. Most batched simulators reset at once, so a final observation has no row of its own.
#
#                a step to reset             at once
#   obs          last    final    first      last    first
#   terminated   True    False    False      True    False      (or truncated, at a time limit)
#   valid        True    False    True       True    True
#   start        False   False    True       False   True


def act(agent: Agent, step: Data) -> tuple[Data, Data]:
    """What to record of the agent's choice, and its next state."""
    policy, features, state = agent(step)
    action = policy.sample()
    return {"action": action, "log_prob": policy.log_prob(action), "features": features}, state


def collect(agent: Agent, envs: Envs, state: Data, num_steps: int) -> tuple[Data, Data]:
    """Act for T steps. Returns the rollout, and the state to go on from.

    [1, N, ...]      state, as it was before the first step: replay reads no more, and a memory may be large
    [T + 1, N, ...]  obs, start, last_action, value; with --mask-actions, legal [..., K, options]
    [T, N, ...]      action, log_prob, reward, terminated, truncated, valid, next, next_values

    Rewards and observations are raw. `obs` is a dictionary of parts: {"obs": x}, or {"obs/KEY": x, ...} for a Dict.
    `next["obs"]` is the observation that each step led to, and `next_values` are its values.
    With --norm-obs, a part that float32 cannot hold stays float64 until the encoder has standardised it.
    """
    first_state = state
    steps = []
    with torch.inference_mode():
        for _ in range(num_steps):
            step = envs.observe()
            choice, state = compiled(act)(agent, step | {"state": state})
            steps.append(step | choice | envs.step(choice["action"]))
        last_step = envs.observe()
        _, last_step["features"], _ = agent(last_step | {"state": state})
    rollout = stack([*steps, last_step])
    rollout["state"] = stack([first_state])
    if "next" not in rollout:  # `envs.step` gives it only where a final obs has no row of its own
        rollout["next"] = {"obs": tree_map(lambda x: x[1:], rollout["obs"])}
    features = rollout.pop("features")  # acting needs no values, so the critic sees all steps at once
    return with_values(agent, rollout, features), state


@torch.no_grad()
def with_values(agent: Agent, rollout: Data, features: Any = None) -> Data:
    """The rollout with the values of the agent as it is now. Its features, if given, save a forward pass."""
    if features is None:
        _, features, _ = agent(rollout)
    values = agent.values(features, rollout["obs"])
    return rollout | values | {"next_values": look_ahead(agent, rollout, values)}


def look_ahead(agent: Agent, rollout: Data, values: Data) -> Data:
    """The values [T, N] to bootstrap from, which are mostly the next row's. After a termination, GAE ignores them."""
    next_values = tree_map(lambda x: x[1:], values)
    lacks_row = rollout["truncated"] & rollout["start"][1:]  # a time limit, after which the environment reset at once
    if not lacks_row.any():
        return next_values
    where = lacks_row.nonzero(as_tuple=True)
    final_step = tree_map(lambda x: x[where], rollout["next"] | {"last_action": rollout["last_action"][1:]})
    final_step["state"] = states_after(agent, rollout, lacks_row) if rollout["state"] else {}
    final_step["start"] = torch.zeros_like(where[0], dtype=torch.bool)
    _, features, _ = agent(final_step)
    final_values = agent.values(features, final_step["obs"])
    return tree_map(lambda x, final: x.index_put(where, final), next_values, final_values)


def states_after(agent: Agent, rollout: Data, is_chosen: Tensor) -> Data:
    """The memory after each chosen step [T, N], found by taking the steps again with the agent as it is now."""
    steps = {key: x for key, x in rollout.items() if key != "state"}
    state = tree_map(itemgetter(0), rollout["state"])
    _, chosen_envs = is_chosen.nonzero(as_tuple=True)
    kept = []
    for t, indices in enumerate(chosen_envs.split(is_chosen.sum(1).tolist())):
        _, _, state = agent(tree_map(itemgetter(t), steps) | {"state": state})
        kept.append(tree_map(itemgetter(indices), state))
    return tree_map(lambda *rows: torch.cat(rows), *kept)


def learning_rewards(agent: Agent, rollout: Data, args: Args) -> Tensor:
    """The rewards [T, N] that are learned from. Call it once a rollout, as the scaler learns from each call."""
    rewards = rollout["reward"].sign() if args.clip_reward else rollout["reward"]
    return agent.reward_scaler(rewards, rollout) if args.norm_reward else rewards


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of their discounted sum."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.running_sum = torch.tensor(0.0)  # not saved: a continued run starts new episodes
        self.statistics = Statistics(1)

    def forward(self, rewards: Tensor, rollout: Data) -> Tensor:
        valid, statistics = rollout["valid"], self.statistics
        usual_size = torch.max(statistics.peak / 10, rewards.abs().median())
        tamed = tame(rewards.reshape(-1, 1), torch.max(statistics.deviation, usual_size), "reward").view_as(rewards)
        sums = []
        for reward, decay in zip(tamed, self.gamma * ~rollout["start"][:-1], strict=True):
            self.running_sum = reward.addcmul(decay, self.running_sum)  # reward + decay * running_sum
            sums.append(self.running_sum)
        statistics.observe(torch.stack(sums)[valid])
        # A rare reward is many deviations large. Clipping would make all such rewards equal, so widen the scale.
        *_, largest_reward = moments(rewards[valid].unsqueeze(-1)).float()
        return rewards / torch.max(statistics.std, torch.max(statistics.peak, largest_reward) / 10)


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
        advantage = td_error + decay * advantage
        advantages.append(advantage)
    return torch.stack(advantages[::-1])


def make_batch(rollout: Data, rewards: Tensor, args: Args) -> Data:
    """The first T rows of everything in the rollout, with the advantages and the critic's targets."""
    batch = tree_map(lambda x: x[: len(rewards)], rollout)
    del batch["next"]  # no loss reads these two, so the update need not copy them
    next_values = batch.pop("next_values")
    batch["advantage"] = compute_gae(
        rewards, batch["value"], next_values["value"], batch["terminated"], batch["truncated"], args
    )
    batch["return"] = batch["value"] + batch["advantage"]
    return batch


def minibatches(batch: Data, args: Args) -> Iterator[Data]:
    """One shuffled epoch: of single steps [B, ...], or of whole trajectories [T, B, ...] for an LSTM."""
    if not args.lstm_size:
        batch = tree_map(lambda x: x.flatten(0, 1), batch)
    valid = batch["valid"].cpu()
    axis = valid.ndim - 1
    for indices in torch.randperm(valid.shape[axis]).tensor_split(args.num_minibatches):
        if valid.index_select(axis, indices).any():  # with nothing to learn, momentum would still move the weights
            yield select(batch, axis, indices)


def standardize(x: Tensor, valid: Tensor) -> Tensor:
    """To a mean of 0 and a deviation of 1 over the valid entries, unless there is only one."""
    kept = (x * valid).double()
    count, total, squares = valid.sum(), kept.sum(), kept.square().sum()
    mean = total / count
    variance = squares / count - mean.square()
    return torch.where(count > 1, (x - mean) / variance.clamp(min=1e-12).sqrt(), x)


def ppo_loss(agent: Agent, batch: Data, args: Args) -> tuple[Tensor, Data]:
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
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    charted = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
    charted |= dict(old_approx_kl=-log_ratio, approx_kl=ratio - 1 - log_ratio, clipfrac=ratio != clipped_ratio)
    return loss, charted


def clip_gradients(agent: Agent, parameters: list[Tensor], args: Args) -> Tensor:
    """Returns their norm before clipping; with --clip-apart, that of all but the critic's layers."""
    limit = args.max_grad_norm or math.inf
    if args.clip_apart:
        critic = [*agent.critic.parameters(), *agent.value_layer.parameters()]
        clip_grad_norm(critic, limit)
        parameters = [p for p in parameters if p not in set(critic)]
    return clip_grad_norm(parameters, limit)


def gradient_step(
    loss_function: Callable, agent: Agent, optimizer: torch.optim.Optimizer, batch: Data, args: Args
) -> Data:
    """Descend the mean loss of the valid steps. Returns what to chart, with the `weight` of each step in its mean."""
    loss, charted = loss_function(agent, batch, args)
    weights = batch["valid"] / batch["valid"].sum()
    optimizer.zero_grad()
    (weights * loss).sum().backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    grad_norm = clip_gradients(agent, parameters, args)
    optimizer.step()
    return tree_map(Tensor.detach, charted) | {"grad_norm": grad_norm, "weight": weights}


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Data, rewards: Tensor, args: Args
) -> tuple[Data, dict[str, float]]:
    """Train on one rollout. Returns the first epoch's batch, and the losses averaged over the gradient steps."""
    batch = first_batch = make_batch(rollout, rewards, args)
    history: list[Data] = []
    for index in range(args.update_epochs):
        if args.recompute_adv and index > 0:  # a better critic each epoch carries credit to earlier steps
            batch = make_batch(with_values(agent, rollout), rewards, args)
        epoch: list[Data] = []
        for minibatch in minibatches(batch, args):
            check_signals()
            if args.norm_adv:
                minibatch["advantage"] = standardize(minibatch["advantage"], minibatch["valid"])
            epoch.append(compiled(gradient_step)(ppo_loss, agent, optimizer, minibatch, args))
        history += epoch
        if args.target_kl is not None and mean_losses(epoch).get("losses/approx_kl", 0) > args.target_kl:
            break
    return first_batch, mean_losses(history)


def with_scheduled_gamma(args: Args, remaining: float) -> Args:
    """A short horizon learns fast, and a long one then heeds distant failures."""
    if args.final_gamma is None:
        return args
    return replace(args, gamma=remaining * args.gamma + (1 - remaining) * args.final_gamma)


def adapt_rate(rate: float, kl: float, target: float) -> float:
    """The next learning rate under --adaptive-kl, by rsl_rl's factors and bounds."""
    if kl > 2 * target:
        return min(rate, max(rate / 1.5, 1e-5))
    if kl < target / 2:
        return max(rate, min(rate * 1.5, 1e-2))
    return rate


# ---- The training loop -----------------------------------------------------------------------------------------------
#
# The plumbing wraps `train`, so that its `args` come with the preset, or the stored run's flags, filled in.


def train(args: Args, callback: Callback | None = None) -> dict[str, Any]:
    """Run or continue an experiment and return its summary; with --eval-only, its evaluation."""
    args = replace(args, anneal_lr=False) if args.adaptive_kl else args
    agent = make_agent(args)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    checkpoint = Checkpoint(args, agent, optimizer=optimizer)  # whatever is named here is restored, and later saved
    if args.eval_only:
        return evaluate(checkpoint)

    with start_run(checkpoint, callback) as run:
        state = agent.initial_state(run.envs.num_envs)
        settings = optimizer.param_groups[0]
        while not run.is_finished:  # at --total-timesteps, or when the callback says so
            remaining = 1 - run.global_step / args.total_timesteps
            if args.anneal_lr:
                settings["lr"] = args.learning_rate * remaining
            metrics: dict[str, Any] = {"charts/learning_rate": settings["lr"]}

            with run.timed("time/rollout"):
                rollout, state = collect(agent, run.envs, state, args.num_steps)
            with run.timed("time/update"):
                rewards = learning_rewards(agent, rollout, args)
                batch, losses = update(agent, optimizer, rollout, rewards, with_scheduled_gamma(args, remaining))
                update_normalizers(agent, batch)  # only now, so that the update saw what acting saw

            if args.adaptive_kl and "losses/approx_kl" in losses:
                settings["lr"] = adapt_rate(settings["lr"], losses["losses/approx_kl"], args.adaptive_kl)
            metrics |= losses | value_metrics(batch)
            run.warn(diagnose(agent, metrics, args))
            run.record(rollout, metrics)
            del rollout, batch  # or they would take memory beside the next ones
        return run.finish()


# ==== Plumbing ========================================================================================================
#
# What an ordinary run needs beside its method. It is the same in all four scripts, and tools/sync.py brings a copy's
# up to date. Each call of `extra` is a place where a flag or an unusual environment needs the package `onefile_rl`.
# The method may use the imports below, and these names:
#
# Flags     Amount, Whole, Count, Fraction see Args; also Range, Free, Hidden, Json, EnvId, Steps and Interval
#           UsageError, EnvError           a mistake in the flags, or by the environment: one message, no traceback
# Data      tree_map, select, stack        on dictionaries of tensors: f of each, index_select of each, and stacking
#           mean_losses, value_metrics     what to chart of the gradient steps, and of the critic
#           moments                        each column's count, mean, variance and largest size
# Layers    init, clip_grad_norm           orthogonal weights and zero biases; torch's clip_grad_norm_
#           Encoder, Residual, Actions     observations as vectors; IMPALA's block; the layout of an action
#           replay_lstm, is_stock_step     an LSTM over a whole sequence in one call, and whether Memory may use it
#           Statistics, Normalizer         running statistics; a layer that standardises by them, which only
#           update_normalizers, tame       this call moves; the limit on what a glitch can do to them
# Set-up    make_agent, take_gpu           check the flags, seed the process and build Agent; choose a GPU
#           Checkpoint, evaluate           what is saved and restored; what --eval-only does
#           stored_flags, load_policy      the flags as plain values; another run's agent, such as a teacher
#           check_room                     refuses to start if the rollouts would not fit in memory
# Run       start_run, Callback            opens the environments and the folder, and gives a Run, which has Envs
#           compiled(function)             the function itself or, under --compile, its graph
#           check_signals, SIGNALS         a safe place to save and exit, if a signal has come
#           ranks                          the processes that share the run; all statistics cover them all

METHOD_NAMES = dict(globals())

# ruff: noqa: E402, F811
import copy
import ctypes
import errno
import importlib.metadata
import importlib.util
import inspect
import io
import json
import operator
import os
import random
import re
import secrets
import shlex
import signal
import socket
import sys
import threading
import time
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import fields, make_dataclass, replace
from functools import partial, reduce, wraps
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeVar, get_args, get_origin, get_type_hints

import filelock
import numpy as np
import tyro
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

SCRIPT = Path(__file__)
if not TYPE_CHECKING:  # mypy would hide the other names, which it checks for the package
    __all__ = ["WRAPPERS", "Args", "UsageError", "load_policy", "parse_args", "train"]


class UsageError(Exception):
    """A mistake in the request, found before training. The message names the cause and the remedy."""


class EnvError(Exception):
    """The environment broke its contract."""


@contextmanager
def refusing(kinds: Any, problem: str, remedy: str) -> Iterator[None]:
    """Turns errors of these kinds into a UsageError."""
    try:
        yield
    except UsageError:
        raise
    except kinds as error:
        raise UsageError(f"{problem} ({error}): {remedy}") from error


# ---- The optional package --------------------------------------------------------------------------------------------


def extra(name: str, wanted_by: str) -> Callable:
    """A function of the package, such as "training.video.film", which is given this file's names as `script`."""
    if not importlib.util.find_spec("onefile_rl"):
        remedy = f"run `pip install .` in a clone of Onefile RL, or put its folder onefile_rl beside {SCRIPT.name}"
        raise UsageError(f"{wanted_by} needs the package onefile_rl: {remedy}")
    module, _, function = f"onefile_rl.{name}".rpartition(".")
    return partial(getattr(importlib.import_module(module), function), SimpleNamespace(**globals()))


def extra_features(args: Args) -> list[Any]:
    """An object for each extra flag that is on. It may check the run, wrap the environments, and attach itself."""
    flags = ["mask_actions", "eval_env_kwargs", "capture_video"]
    if not args.eval_only:
        flags = ["stagger", "log_info", "eval_interval", *flags, "compile"]
    return [extra("features.for_flag", as_flag(flag))(flag, args) for flag in flags if getattr(args, flag, None)]


COMPILER = ContextVar[Callable]("compiler", default=lambda function: function)  # --compile sets another


def compiled(function: Callable) -> Callable:
    return COMPILER.get()(function)


def load_policy(run_dir: str | os.PathLike) -> Any:
    """The policy of a run, or of its best/, on the CPU: `policy(obs)` gives an action, `policy.reset()` forgets."""
    return extra("policy.trained.load_policy", "load_policy")(run_dir)


# ---- Reading the flags -----------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = math.inf


def read_with(parse: Callable[[str], Any], kind: type, shown_as: str) -> Any:
    """Tells tyro how to read a type of flag, how to recognise it, and how to show it."""
    return tyro.constructors.PrimitiveConstructorSpec(
        1, shown_as, lambda words: parse(words[0]), lambda x: isinstance(x, kind), lambda x: [json.dumps(x)]
    )


Kind = TypeVar("Kind")
Free = Annotated[Kind, "free"]
Hidden = Annotated[Kind, tyro.conf.Suppress]
Whole = Annotated[int, Range(0)]
Count = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Scientific = Annotated[int, read_with(lambda text: int(float(text) // 1), int, "STEPS")]
Interval = Annotated[Scientific, Range(0)]
Steps = Annotated[Scientific, Range(1)]
EnvId = Annotated[Any, tyro.constructors.PrimitiveConstructorSpec(1, "ID", "".join, bool, lambda x: [x])]
Json = Annotated[dict[str, Any], read_with(json.loads, dict, "JSON")]


class NotesGivenFlags(type):
    """Records the flags that a program passes to `Args`, so that even one given at its default beats the preset."""

    def __call__(cls: Any, *values: Any, **flags: Any) -> Any:
        declared = by_position = [each.name for each in fields(cls)]
        if len(values) > 16:  # the later flags once stood in another order
            by_position = extra("training.formats.positions", "Args with over 16 values by position")(declared, values)
        flags = dict(zip(by_position[: len(values)], values, strict=True), **flags)
        args = super().__call__(**flags)
        given = list(flags)
        if "_given" in flags:  # dataclasses.replace passes its changes, and then all other fields in declared order
            unchanged = [given.pop()]
            while given and declared.index(given[-1]) < declared.index(unchanged[-1]):
                unchanged.append(given.pop())
            given += flags["_given"]
        args._given = tuple(given)
        return args


DeclaredArgs = Args


@dataclass
class Args(DeclaredArgs, metaclass=NotesGivenFlags):  # type: ignore[no-redef]
    old_spaces: Hidden[bool] = False  # set for weights from version 0.1.0, which read some spaces otherwise
    _given: Hidden[Any] = field(default=(), repr=False, compare=False)  # the names of the flags that the user chose
    _is_parsed: Hidden[bool] = field(default=False, repr=False, compare=False)  # then the others have their defaults

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name[0] != "_":  # the first time, it is only being initialised
            self._given += (name,)
        super().__setattr__(name, value)


FLAG_TYPES = get_type_hints(Args, globals(), include_extras=True)
GIVEN: list[str] = []  # the flags that the user gave to this run, without those that the method sets


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nested_types(hint: Any) -> list[Any]:
    """A flag's type and all that is inside it, such as its Range and "free"."""
    return [hint, *(inner for part in get_args(hint) for inner in nested_types(part))]


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Read the flags twice, as their defaults depend on them: those are the continued run's, or else the preset's."""
    words = sys.argv[1:] if argv is None else argv
    if "--help" in words or "-h" in words:
        show_help()
    typed = re.findall(r"(?m)^--(?:no[-_])?([\w-]+)", "\n".join(words))
    given = tuple(name.replace("-", "_") for name in typed)
    with caller_undisturbed():
        args: Any = tyro.cli(Args, args=words)
        args._given = given
        args = tyro.cli(Args, args=words, default=default_args(args))
    args._given = given
    args._is_parsed = True
    return args


def show_help() -> None:
    """List the flags under the headings that they have in Args, and exit."""
    groups: list[Any] = []
    for text in inspect.getsource(DeclaredArgs).split("\n    # -- "):
        flags = []
        for name, comment in re.findall(r"(?m)^    (\w+): .*?(?:  # (.*))?$", text):
            default = field(default_factory=partial(getattr, Args(), name))
            flags.append((name, Annotated[FLAG_TYPES[name], tyro.conf.arg(help=comment)], default))
        title = re.sub(r"\W+", "_", text.partition("\n")[0].lower()).strip("_")
        groups.append((title, make_dataclass(title, flags)))
    Groups = make_dataclass("Groups", groups)
    tyro.cli(Groups, args=["--help"], description=DeclaredArgs.__doc__, config=[tyro.conf.OmitArgPrefixes])


def resolve(args: Any) -> Args:
    """The Args that the same flags would give on the command line."""
    flags = {each.name: as_declared(each.name, getattr(args, each.name)) for each in fields(args)}
    defaults: Any = default_args(replace(args, **flags))
    flags.update(preset=flags["preset"] or defaults.preset, old_spaces=defaults.old_spaces)
    for name, stock in stored_flags(Args()).items():
        is_open = not args._is_parsed and plain(flags[name]) == stock
        is_dropped = name == "final_gamma" and "gamma" in args._given  # a program may give gamma after parsing
        if (is_open or is_dropped) and name not in args._given:
            flags[name] = getattr(defaults, name)
    resolved = replace(args, **flags)
    usual = stored_flags(defaults)
    GIVEN[:] = [name for name, x in stored_flags(resolved).items() if name in args._given or x != usual.get(name, x)]
    return resolved


def as_declared(name: str, value: Any) -> Any:
    """A value from a program, such as a path, a list or a NumPy number, in the type that the flag declares."""
    if name == "env_id":
        return value if isinstance(value, str) else Maker.of(value)
    types = nested_types(FLAG_TYPES.get(name))
    stored = plain(value)
    if isinstance(value, dict):  # the environment gets its paths and arrays as they are
        return {key: x.item() if isinstance(x, np.generic) else x for key, x in value.items()}
    if any(get_origin(each) is tuple for each in types):
        return tuple(stored) if isinstance(stored, list | tuple) else (stored,)
    return int(stored) if int in types and isinstance(stored, float) and stored.is_integer() else stored


def plain(x: Any) -> Any:
    """A flag's value in the types that JSON and checkpoints hold."""
    if isinstance(x, dict):
        return {plain(key): plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(plain, x)) if isinstance(x, list) else tuple(map(plain, x))
    if isinstance(x, np.generic | np.ndarray | os.PathLike):
        return os.fspath(x) if isinstance(x, os.PathLike) else plain(x.tolist())
    if isinstance(x, Maker):
        return str(x)
    if x is None or type(x) in (bool, int, float, str):
        return x
    raise UsageError(f"a flag holds {x!r}, which cannot be stored with the run: give numbers, text or paths")


def default_args(args: Any) -> Args:
    """The flags of the run being continued, or else the preset's."""
    ranks.connect(args)
    if stored := share_checkpoint(args.run_dir):
        defaults = stored_args(stored)
        if args.eval_only and not defaults.eval_episodes:  # the run skipped its own evaluation
            defaults.eval_episodes = Args.eval_episodes
        return defaults
    with ranks.together():
        preset = args.preset or choose_preset(args)
        if preset not in PRESETS:
            raise UsageError(f"there is no --preset {preset}: use one of {', '.join(PRESETS)}")
    flags: Data = PRESETS[preset] | {"preset": preset}
    if source := share_checkpoint(args.init_from):  # its weights need the network that they had
        network = "hidden_size mlp_layers activation layer_norm linear_std action_momentum damp_rare old_spaces".split()
        flags |= {name: value for name, value in vars(stored_args(source)).items() if name in network}
    if args.hidden_size:  # a flag that is given wins, even over another of the preset's
        flags.pop("mlp_layers", None)
    if "gamma" in args._given:
        flags.pop("final_gamma", None)
    return Args(**flags)


def choose_preset(args: Args) -> str:
    _, action_space = env_spaces(args)
    if env_family(args) in PRESETS:
        return env_family(args)
    if env_family(args) == "simulator" and "game" in PRESETS and extra("envs.batches.is_game", args.env_id)(args):
        return "game"
    return "continuous" if any(isinstance(part, Box) for part in leaves(action_space).values()) else "discrete"


def check_ranges(args: Args) -> None:
    for name, value in vars(args).items():
        ranges = [each for each in nested_types(FLAG_TYPES.get(name)) if isinstance(each, Range)]
        allowed = ranges[0] if ranges else Range(-math.inf)
        values = value if isinstance(value, tuple) else [value]
        for x in values:
            if isinstance(x, int | float) and not (math.isfinite(x) and allowed.low <= x <= allowed.high):
                raise UsageError(f"{as_flag(name)} must be finite and from {allowed.low} to {allowed.high}, not {x}")


# ---- Dictionaries of tensors -----------------------------------------------------------------------------------------


def tree_map(function: Callable[..., Any], data: Data, *others: Data) -> Data:
    result = {}
    for key, x in data.items():
        other_xs = [other[key] for other in others]
        result[key] = tree_map(function, x, *other_xs) if isinstance(x, dict) else function(x, *other_xs)
    return result


def select(data: Data, axis: int, indices: Tensor) -> Data:
    indices = indices.to(data["valid"].device, non_blocking=True)
    return tree_map(lambda x: x.index_select(axis, indices), data)


def stack(steps: list[Data]) -> Data:
    """Stack each of the first step's entries, over the steps that have it."""
    result = {}
    for key, first in steps[0].items():
        rows = [step[key] for step in steps if key in step]
        result[key] = stack(rows) if isinstance(first, dict) else torch.stack(rows)
    return result


def mean_losses(history: list[Data]) -> dict[str, float]:
    """The mean of each charted number, over the valid steps of all gradient steps on all ranks."""
    if not history:
        return {}
    names = [name for name in history[0] if name != "weight"]
    weights = torch.cat([step["weight"] for step in history], -1)
    sums = []
    for name in names:
        values = torch.cat([step[name].expand_as(step["weight"]) for step in history], -1)
        sums.append((values * weights).sum())
    *totals, total_weight = ranks.sum(torch.stack([*sums, weights.sum()])).tolist()
    return {f"losses/{name}": total / total_weight for name, total in zip(names, totals, strict=True)}


def value_metrics(batch: Data) -> dict[str, float]:
    """The critic's mean, and the share of the returns' variance that it explains."""
    columns = torch.stack([batch["value"], batch["return"], batch["return"] - batch["value"]], -1)
    counts, means, variances, _ = moments(columns[batch["valid"]]).tolist()
    _, return_variance, error_variance = variances
    metrics = {"rollout/value_mean": means[0]} if counts[0] else {}
    if return_variance > 1e-10:
        metrics["losses/explained_variance"] = 1 - error_variance / return_variance
    return metrics


# ---- Stock layers ----------------------------------------------------------------------------------------------------

Layer = TypeVar("Layer", bound=nn.Module)
clip_grad_norm = nn.utils.clip_grad_norm_


def init(layer: Layer, gain: float = 2**0.5) -> Layer:
    for parameter in layer.parameters():
        if parameter.ndim > 1:
            nn.init.orthogonal_(parameter, gain)
        else:
            nn.init.zeros_(parameter)
    return layer


class Encoder(nn.Module):
    """Encodes each part of an observation and joins the results. With `privileged`, the --critic-obs parts alone.

    An image comes as [..., height, width, channels]. Any other part comes flat: a Box of (5, 5) as [..., 25].
    """

    def __init__(self, space: Space, args: Args, privileged: bool = False) -> None:
        super().__init__()
        parts = observed_parts(space, args)
        if args.encoder not in ("auto", "mlp") and not any(part.image_axes for part in parts):
            raise UsageError(f"--encoder {args.encoder} needs an image, and {space} has none: use --encoder auto")
        self.parts = nn.ModuleDict()
        self.size = 0
        self.kinds: set[str] = set()
        for part in parts:
            if part.is_privileged == privileged:
                module: Any = ImageEncoder(part, args) if part.image_axes else part.normalizer()
                self.parts[part.key] = module
                self.size += module.size if part.image_axes else part.shape[0]
                self.kinds.add(module.kind if part.image_axes else "mlp")
        self.has_vectors: bool = "mlp" in self.kinds
        self.has_cnn: bool = bool(self.kinds - {"mlp"})

    def forward(self, obs: Data) -> Tensor:
        encoded = [module(obs[key]) for key, module in self.parts.items()]
        return torch.cat(encoded, -1) if len(encoded) > 1 else encoded[0]


class ImageEncoder(nn.Module):
    """[..., height, width, channels] -> [..., size]."""

    def __init__(self, part: Part, args: Args) -> None:
        super().__init__()
        height, width, channels = part.shape
        side = min(height, width)
        self.kind: str = args.encoder
        if self.kind == "auto":
            self.kind = "nature" if side >= 36 else "small"
        if self.kind == "nature" and side < 36:
            raise UsageError(f"--encoder nature needs 36 pixels a side, not {side}: use --encoder small")
        self.is_picture = part.is_picture
        self.normalizer = part.normalizer()
        self.convs = nn.Sequential(*conv_layers(self.kind, channels, side))
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = self.convs(torch.zeros(1, channels, height, width)).numel()
        self.dense = nn.Sequential()
        if self.kind != "mlp":
            outputs = args.hidden_size or {"small": 128, "nature": 512, "impala": 256}[self.kind]
            self.dense.extend([init(nn.Linear(self.size, outputs)), nn.ReLU(inplace=True)])
            self.size = outputs

    def forward(self, images: Tensor) -> Tensor:
        x = images.float().div_(255) if self.is_picture else self.normalizer(images).float()
        x = self.convs(x.flatten(0, -4).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # in memory, channels stay last
        return self.dense(x.flatten(1)).unflatten(0, images.shape[:-3])


def conv_layers(kind: str, channels: int, side: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    if kind == "small":
        layers += [init(nn.Conv2d(channels, 16, min(3, side))), nn.ReLU(inplace=True)]
    if kind == "nature":
        for inputs, outputs, kernel, stride in (channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            layers += [init(nn.Conv2d(inputs, outputs, kernel, stride)), nn.ReLU(inplace=True)]
    if kind == "impala":
        for inputs, outputs in (channels, 16), (16, 32), (32, 32):
            layers.append(init(nn.Conv2d(inputs, outputs, 3, padding=1), gain=1.0))
            layers += [nn.MaxPool2d(3, stride=2, padding=1), Residual(outputs), Residual(outputs)]
        layers.append(nn.ReLU())
    return layers


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        gain = 6**-0.25  # so that the six blocks together leave the scale about as it was
        self.first = init(nn.Conv2d(channels, channels, 3, padding=1), gain)
        self.second = init(nn.Conv2d(channels, channels, 3, padding=1), gain)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


def is_stock_step(step: Callable) -> bool:
    """Whether `Memory.step` is unedited, and so does what `replay_lstm` does."""
    return checksum(inspect.getsource(step)) == 3201086586  # that of its text as we ship it


def replay_lstm(lstm: nn.LSTMCell, xs: Tensor, starts: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
    """A cell's outputs over a sequence [T, N, ...], in one call to torch's LSTM, which cannot zero its state midway.

    So a filler step goes before each start. In it, one extra input with a huge negative weight shuts every gate.
    """
    others = [lstm.weight_hh, lstm.bias_ih, lstm.bias_hh]
    if torch.compiler.is_compiling():  # --compile has made this function an operator
        return torch.ops.onefile_rl.lstm(starts, [xs, hidden, cell, lstm.weight_ih, *others])
    steps, num_envs, size = xs.shape
    fillers_so_far = starts.cumsum(0)
    new_rows = (torch.arange(steps, device=xs.device).unsqueeze(-1) + fillers_so_far).unsqueeze(-1)  # [T, N, 1]
    length = int(new_rows.max()) + 1 if xs.is_cpu else 2 * steps  # to count the starts, a GPU would have to wait
    fillers = nn.functional.pad(xs.new_zeros(length, num_envs, size), (0, 1), value=1.0)
    sequence = fillers.scatter(0, new_rows.expand(-1, -1, size + 1), nn.functional.pad(xs, (0, 1)))

    weights = [nn.functional.pad(lstm.weight_ih, (0, 1), value=-1e6), *others]
    block = torch.cat([x.flatten() for x in weights])  # cuDNN wants them side by side in memory
    views = [piece.view_as(x) for piece, x in zip(block.split([x.numel() for x in weights]), weights, strict=True)]
    state = hidden[None].contiguous(), cell[None].contiguous()
    options: Any = dict(has_biases=True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=False)
    outputs, _, _ = torch.lstm(sequence, state, views, **options)
    return outputs.gather(0, new_rows.expand(-1, -1, hidden.shape[-1]))


class Statistics(nn.Module):
    """For each entry of the last axis, of all that every rank has observed. `std` is 1 while nothing varies."""

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(4, size, dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=dtype))
        self.std = nn.Buffer(torch.ones(size, dtype=dtype))
        self.is_inherited = False  # by --init-from, and not yet compared with this task

    @property
    def deviation(self) -> Tensor:
        return self.moments[2].sqrt().to(self.std.dtype)

    @property
    def peak(self) -> Tensor:
        return self.moments[3].to(self.std.dtype)

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        new = moments(x.reshape(-1, len(self.mean)))
        if self.is_inherited and new[3].any():
            self.is_inherited = False
            old_size = torch.max(self.peak, self.deviation).max()  # version 0.1.0 kept no peak
            if old_size and not 1 / 30 < new[3].max() / old_size < 30:
                say("Note: the rewards are on another scale than in --init-from's run, so their scaling starts anew.")
                self.moments.zero_()
        self.moments[:] = merge_moments(self.moments, new)
        _, mean, variance, _ = self.moments
        self.mean[:] = mean
        self.std[:] = torch.where(variance == 0, 1, variance.sqrt())


def tame(rows: Tensor, deviation: Tensor, name: str) -> Tensor:
    """For statistics to learn from: the rows, with no value more than 20 deviations outside their middle half.

    So one glitch moves the statistics little, and a size that keeps coming moves them a step each time.
    """
    if not rows.is_floating_point() or not len(rows):
        return rows
    sample = rows[torch.linspace(0, len(rows) - 1, min(len(rows), 255)).long()].sort(0).values
    low, high = sample[len(sample) // 4], sample[-1 - len(sample) // 4]
    spread = torch.max(deviation, high - low)
    spread = spread.where(spread > 0, math.inf)  # while nothing has varied, there is nothing to judge by
    tamed = rows.clamp(low - 20 * spread, high + 20 * spread)
    for row, column in ((rows - tamed).abs() > 1000 * spread).nonzero()[:1].tolist():
        what = f"{name}[{column}]" if len(spread) > 1 else name
        problem = f"{what} was {rows[row, column]:.3g}, where {low[column]:.3g} to {high[column]:.3g} is usual"
        warn_once(f"{problem}. If that is a glitch, mend it; the scaling gives it little weight", topic=name)
    return tamed


def moments(rows: Tensor) -> Tensor:
    """The count, mean, variance and largest size of each column, over the rows of all ranks: [4, columns]."""
    columns = rows.shape[1]
    chunks = []
    for chunk in filter(len, rows.split(1 + 2**20 // columns)):  # all at once in float64 could be huge
        offset = chunk[0].double()  # taken off first, or a large one costs the variance its digits
        variance, mean = torch.var_mean(chunk - offset, 0, correction=0)
        chunks.append(torch.stack([torch.full_like(mean, len(chunk)), offset + mean, variance, chunk.abs().amax(0)]))
    by_rank = rows.new_zeros(ranks.size, 4, columns, dtype=torch.float64)
    if chunks:
        by_rank[ranks.rank] = reduce(merge_moments, chunks)
    return reduce(merge_moments, ranks.sum(by_rank))


def merge_moments(old: Tensor, new: Tensor) -> Tensor:
    """From differences, where sums of squares would lose a small variance beside a large mean (Chan et al., 1979)."""
    count, mean, variance, peak = old
    new_count, new_mean, new_variance, new_peak = new
    share = new_count / (count + new_count).clamp(min=1)
    shift = new_mean - mean
    variance = (1 - share) * (variance + share * shift * shift) + share * new_variance
    return torch.stack([count + new_count, mean + share * shift, variance, torch.max(peak, new_peak)])


class Normalizer(Statistics):
    """Standardises the last axis, and clips it. It starts with a mean of 0 and a deviation of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.std).clamp_(-10, 10).float()


class DampedNormalizer(Normalizer):
    """Divides a feature that is mostly 0 by about its size when it is not, in place of its far smaller deviation."""

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(size, dtype)
        self.nonzeros = nn.Buffer(torch.zeros(size, dtype=torch.float64))

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        super().observe(x)
        self.nonzeros.add_(ranks.sum(x.reshape(-1, len(self.mean)).count_nonzero(0)))
        share = self.nonzeros / self.moments[0]
        self.std.div_(torch.where(share > 0, share.sqrt(), 1))


@torch.no_grad()
def update_normalizers(agent: Agent, batch: Data) -> None:
    """Updates every `Normalizer` in the agent from this batch."""
    waiting = {module for module in agent.modules() if isinstance(module, Normalizer)}
    for encoder in (module for module in agent.modules() if waiting and isinstance(module, Encoder)):
        for key, part in encoder.parts.items():
            normalizer = getattr(part, "normalizer", part)
            if normalizer in waiting and key in batch["obs"]:
                waiting.remove(normalizer)
                rows = batch["obs"][key][batch["valid"]].flatten(0, -2)
                normalizer.observe(tame(rows, normalizer.deviation, key))
    if waiting:
        extra("training.normalizers.update", "a Normalizer outside an Encoder")(waiting, agent, batch)


def rounding_warnings(agent: Agent) -> Iterator[str]:
    for name, module in agent.named_modules():
        if isinstance(module, Normalizer) and "parts." in name:
            is_tiny = (module.deviation > 0) & (module.deviation < 5e-7 * module.mean.abs().clamp(min=1))
            for index in is_tiny.nonzero()[:1, 0].tolist():
                feature = f"{name.partition('parts.')[2]}[{index}]"
                yield f"{feature} varies as little as rounding does, which --norm-obs magnifies: drop it if it is noise"


# ---- Spaces ----------------------------------------------------------------------------------------------------------

ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary


def leaves(tree: Any, path: tuple = ()) -> dict[tuple, Any]:
    """The parts of a nested space or value, each under the path of keys that leads to it."""
    if not isinstance(tree, Mapping | gym.spaces.Tuple | tuple):
        return {path: tree}
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    result: dict[tuple, Any] = {}
    for key, child in children:
        result |= leaves(child, (*path, key))
    return result


def nest(space: Space, values: Iterator[Any]) -> Any:
    """The reverse of `leaves`: one value for each part, nested as the space is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nest(part, values) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nest(part, values) for part in space)
    return next(values)


def option_counts(space: Any) -> list[int]:
    """How many options each choice of a space has. A Box has no choices."""
    options = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
    return [] if isinstance(space, Box) else np.full(space.shape, options).ravel().tolist()


def observed_parts(space: Space, args: Args) -> list[Part]:
    """The arrays of an observation. Text is left out."""
    kept = {path: leaf for path, leaf in leaves(space).items() if np.dtype(leaf.dtype).kind != "U"}
    if not kept or not all(isinstance(leaf, ArraySpace) for leaf in kept.values()):
        raise UsageError(f"cannot observe {space}: wrap the environment to turn it into a Box")
    keys = {str(path[0]) for path in kept} if isinstance(space, gym.spaces.Dict) else set()
    if args.critic_obs and not set(args.critic_obs) < keys:
        raise UsageError(f"--critic-obs must name some keys of a Dict observation, but not all: it has {sorted(keys)}")
    parts = [Part(path, leaf, args) for path, leaf in kept.items()]
    for part in parts:
        if vars(args)["old_spaces"]:
            extra("training.formats.read_as_before", "a run of version 0.1.0")(part, args)
        elif max(part.counts, default=0) > 1024:
            extra("envs.huge_discrete.spell_in_digits", f"the huge observation {part.space}")(part)
    return parts


class Part:
    """One array of an observation. It is stored as an image [height, width, channels], or else as a vector."""

    def __init__(self, path: tuple, space: Any, args: Args) -> None:
        self.path = path
        self.space = space
        self.env_id = args.env_id
        self.key = "/".join(map(str, ["obs", *path])).replace(".", ",")  # a module's name cannot hold a dot
        self.is_privileged = bool(path) and str(path[0]) in args.critic_obs
        self.counts = option_counts(space)
        self.image_axes = image_axes(space, args) if isinstance(space, Box) else ()
        self.shape: tuple[int, ...] = (math.prod(space.shape),)
        if self.image_axes:
            height, width = (space.shape[axis] for axis in self.image_axes)
            self.shape = height, width, math.prod(space.shape) // (height * width)
        elif isinstance(space, Discrete | MultiDiscrete):
            self.shape = (sum(self.counts),)
        # Small grids often declare 0 to 255 but hold codes up to 10, so they are not taken for pictures.
        is_large = bool(self.image_axes) and min(self.shape[:2]) >= 32
        self.is_picture = is_large and space.dtype == np.uint8 and space.high.max().item() == 255
        self.is_standardized = args.norm_obs and isinstance(space, Box) and not self.is_picture
        self.is_damped = getattr(args, "damp_rare", False)
        self.dtype: type = np.float32
        if self.image_axes and space.dtype in (np.uint8, np.bool_):
            self.dtype = np.uint8
        elif self.is_standardized and not np.can_cast(space.dtype, np.float32):  # a large offset needs its digits
            self.dtype = np.float64

    def normalizer(self) -> nn.Module:
        dtype = torch.float64 if self.dtype == np.float64 else torch.float32
        kind = DampedNormalizer if self.is_damped else Normalizer
        return kind(self.shape[-1], dtype) if self.is_standardized else nn.Identity()

    def find(self, obs: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """This part of one observation, or of a batch, if it has the shape of its space and holds numbers."""
        try:
            x = np.asarray(reduce(operator.getitem, self.path, obs))
        except (LookupError, TypeError, ValueError):
            raise self.misfit("no array") from None
        shape = batch + self.space.shape
        if x.shape != shape and batch and x.squeeze().shape == np.empty(shape).squeeze().shape:
            x = x.reshape(shape)  # a vector environment may differ in axes of length 1
        if x.shape != shape or x.dtype.kind not in "biuf":
            raise self.misfit(f"{x.dtype} values of shape {x.shape[len(batch) :]}")
        return x

    def misfit(self, what: str) -> EnvError:
        return EnvError(f"{self.env_id} gave {what} as its observation ({self.key}), in the space {self.space!s:.200}")

    def encode(self, x: np.ndarray) -> np.ndarray:
        """This part of a batch, as it is stored. It is a copy, as environments may refill their arrays."""
        if self.image_axes:
            x = np.moveaxis(x, [1 + axis for axis in self.image_axes], [1, 2])
        elif self.counts:
            choices = (x.astype(float) - getattr(self.space, "start", 0)).reshape(-1, len(self.counts))
            if ((choices < 0) | (choices >= self.counts) | (choices % 1 != 0)).any():
                raise self.misfit("a value out of range")
            x = choices if isinstance(self.space, MultiBinary) else self.one_hot(choices.astype(int))
        return np.array(x, self.dtype, order="C").reshape(-1, *self.shape)

    def one_hot(self, choices: np.ndarray) -> np.ndarray:
        return np.hstack([column[:, None] == np.arange(n) for column, n in zip(choices.T, self.counts, strict=True)])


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


class Actions:
    """An action space as the agent sees it: the index of each discrete choice, then each Box entry from -1 to 1."""

    def __init__(self, space: Space, args: Args) -> None:
        self.space = space
        spaces = list(leaves(space).values())
        if not spaces or not all(isinstance(part, ArraySpace) for part in spaces):
            raise UsageError(f"cannot act in {space}: wrap it as Box, Discrete, MultiDiscrete or MultiBinary parts")
        self.counts: list[int] = [count for part in spaces for count in option_counts(part)]
        self.dims: int = sum(x.low.size for x in spaces if isinstance(x, Box))
        self.size = len(self.counts) * max(self.counts, default=0) + self.dims
        self.parts: list[ActionPart] = []
        next_column = {"choice": 0, "box": len(self.counts)}
        for part in spaces:
            kind = "box" if isinstance(part, Box) else "choice"
            columns = slice(next_column[kind], next_column[kind] + math.prod(part.shape))
            next_column[kind] = columns.stop
            self.parts.append(ActionPart(part, columns, args))

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, len(self.counts) + self.dims, dtype=torch.float32 if self.dims else torch.long)

    def features(self, action: Tensor) -> Tensor:
        """The choices as one-hot codes, then the Box entries."""
        if not self.counts:
            return action
        choices = action[..., : len(self.counts), None]
        codes = (choices == torch.arange(max(self.counts), device=action.device)).flatten(-2).float()
        return torch.cat([codes, action[..., len(self.counts) :]], -1) if self.dims else codes

    def to_env(self, action: Tensor) -> Any:
        array = action.cpu().numpy()
        return nest(self.space, (part.to_env(array) for part in self.parts))


class ActionPart:
    """One array of an action, which is made from some `columns` of the agent's."""

    def __init__(self, space: Any, columns: slice, args: Args) -> None:
        self.space = space
        self.columns = columns
        if isinstance(space, Box):
            largest = np.finfo(space.dtype).max.item() if space.dtype.kind == "f" else np.nextafter(2.0**63, 0)
            self.low = space.low.astype(float).clip(min=-largest)
            self.high = space.high.astype(float).clip(max=largest)
            # -1 to 1 is stretched over the bounds. With one bound or none, it lies as near 0 as it can.
            is_bounded = space.bounded_below & space.bounded_above & (self.low > -1e30) & (self.high < 1e30)
            nearest_zero = np.clip(0, self.low + 1, self.high - 1)
            self.centre = np.where(is_bounded, self.high / 2 + self.low / 2, nearest_zero)
            self.radius = np.where(is_bounded, self.high / 2 - self.low / 2, 1)
            if vars(args)["old_spaces"]:
                extra("training.formats.act_as_before", "a run of version 0.1.0")(self)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Only the environment sees a clipped action: learning needs the one that was sampled."""
        space = self.space
        x = action[:, self.columns].reshape(-1, *space.shape)
        if not isinstance(space, Box):
            return (x.astype(int) + getattr(space, "start", 0)).astype(space.dtype)
        x = np.fmin(np.fmax(self.centre + self.radius * x, self.low), self.high)  # unlike clip, legal even from NaN
        if space.dtype.kind == "f":
            return x.astype(space.dtype)
        return x.round().astype(space.dtype).clip(space.low, space.high)  # a float rounds a huge bound


def pack_space(space: Any) -> Data:
    """In the types that a checkpoint can hold, so that `load_policy` need open no environment."""
    if isinstance(space, gym.spaces.Dict):
        return {"kind": "Dict", "parts": [(plain(key), pack_space(part)) for key, part in space.items()]}
    if isinstance(space, gym.spaces.Tuple):
        return {"kind": "Tuple", "parts": list(enumerate(map(pack_space, space)))}
    kind = next((each.__name__ for each in get_args(ArraySpace) if isinstance(space, each)), "Text")
    names = {"low", "high", "bounded_below", "bounded_above", "n", "nvec", "start"} & vars(space).keys()
    arrays = {name: torch.tensor(np.array(getattr(space, name))) for name in sorted(names)}
    return {"kind": kind, "dtype": str(space.dtype), **arrays}


# ---- Opening environments --------------------------------------------------------------------------------------------


class Maker(str):
    """A class or function that a program gave as the --env-id. As text, and in a checkpoint, it is its import path."""

    function: Callable

    @classmethod
    def of(cls, function: Any) -> Maker:
        if not callable(function):
            raise UsageError(f"a run makes many environments: pass the class of {function!s:.100}, or a function")
        maker = cls(f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '<object>')}")
        maker.function = function
        return maker


def find_maker(env_id: str) -> Any:
    """The class or function that the id names, or None for a registered id."""
    module, _, name = env_id.rpartition(":")
    if isinstance(env_id, Maker):
        return env_id.function
    if name in gym.registry or find_highest_version(None, name) is not None:
        return None
    with suppress(AttributeError, KeyError):
        return Maker.of(operator.attrgetter(name)(sys.modules[module])).function
    if "<" in name or module == "__main__":
        raise UsageError(f"{env_id} cannot be imported: pass it again, as in train(Args(env_id=..., run_dir=...))")


MADE_TYPES: dict[tuple, type] = {}


def made_type(args: Args) -> type:
    """What the maker gives. One that takes `num_envs` gives a batch, and any other function is tried once."""
    maker = find_maker(args.env_id)
    if isinstance(maker, type):
        return maker
    if "num_envs" in inspect.signature(maker).parameters:
        return VectorEnv
    key = maker, repr(args.env_kwargs)
    if key not in MADE_TYPES:
        made = call_env(maker, **{name: x for name, x in args.env_kwargs.items() if name != "max_episode_steps"})
        MADE_TYPES[key] = type(made)
        close_env(made)
    return MADE_TYPES[key]


def env_family(args: Args) -> Literal["gymnasium", "atari", "procgen", "simulator"]:
    """Import whatever provides the id, and say whose it is. A simulator comes only as a batch, as a game does."""
    module, _, name = args.env_id.rpartition(":")
    is_unknown = name not in gym.registry
    if is_unknown and not module and re.fullmatch(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0", name):
        return "procgen"
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    remedy = "give a registered id, or module:Id with a module's name and not its path"
    with refusing((ImportError, gym.error.Error), f"cannot find --env-id {args.env_id}", remedy):
        if (module or is_unknown) and not isinstance(args.env_id, Maker):
            __import__(module or "ale_py")
        if args.vectorization == "envpool":
            return "atari" if f"ALE/{name}" in gym.registry else "gymnasium"
        entry_point = env_spec(args).entry_point
    if entry_point is None:
        return "simulator"
    return "atari" if entry_point == "ale_py.env:AtariEnv" else "gymnasium"


def env_spec(args: Args) -> EnvSpec:
    """As in gym.make, an id without a version means the latest."""
    if maker := find_maker(args.env_id):
        with refusing((TypeError, AttributeError), f"cannot call {args.env_id}", "check it and its --env-kwargs"):
            is_single = issubclass(made_type(args), gym.Env)
        return EnvSpec("Unregistered-v0", maker) if is_single else EnvSpec("Batch-v0", vector_entry_point=maker)
    namespace, name, version = parse_env_id(args.env_id.rpartition(":")[2])
    return gym.spec(get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version))


def comes_as_batch(args: Args) -> bool:
    """Whether the id has a vector environment of its own that the flags allow."""
    if env_family(args) != "gymnasium" or args.vectorization == "envpool":
        return True
    return bool(env_spec(args).vector_entry_point) and args.vectorization == "auto" and not WRAPPERS


def env_spaces(args: Args) -> tuple[Space, Space]:
    """The observation and action spaces. A bad argument or a missing package shows up here."""
    if not isinstance(args.env_kwargs, dict):
        raise UsageError("""--env-kwargs must be a JSON object, such as '{"size": 5}'""")
    limit = args.env_kwargs.get("max_episode_steps", 1)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"max_episode_steps must be a whole number above 0, not {limit}")
    failures: tuple = ImportError, gym.error.Error, EnvError
    if args.env_kwargs:  # otherwise a TypeError is a bug, which needs its traceback
        failures += (TypeError,)
    remedy = "check --env-kwargs, and install what it needs, such as the extra '.[mujoco]', '.[box2d]' or '.[envpool]'"
    with refusing(failures, f"cannot open {args.env_id}", remedy), ExitStack() as cleanup:
        vector = open_vector(args, [0], cleanup)
        return vector.single_observation_space, vector.single_action_space


def open_vector(args: Args, seeds: list[int], cleanup: ExitStack) -> VectorEnv:
    """One seeded environment for each seed, as a Gymnasium vector environment that `cleanup` closes."""
    if env_family(args) == "simulator":
        return extra("envs.batches.open_vector", f"the batch or game {args.env_id}")(args, seeds, cleanup)
    if env_family(args) != "gymnasium" or args.vectorization == "envpool":
        vector = make_in_cpp(args, seeds)
        cleanup.callback(close_env, vector)
        return vector
    if args.vectorization == "async":
        return extra("envs.workers.open_vector", "--vectorization async")(args, seeds, cleanup)
    if comes_as_batch(args):
        with suppress(TypeError):  # it may take fewer arguments than the single environment
            vector = call_env(gym.make_vec, args.env_id, len(seeds), **args.env_kwargs)
            resets_itself = vector.metadata.get("autoreset_mode") in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
            if resets_itself and vector.num_envs == len(seeds):
                cleanup.callback(close_env, vector)
                call_env(vector.reset, seed=seeds[0])
                return vector
            close_env(vector)
    if min(getattr(args, "num_workers", 1), len(seeds)) > 1:
        return extra("envs.workers.open_vector", "--num-workers")(args, seeds, cleanup)
    vector = SyncVectorEnv([lambda: cleanup.enter_context(call_env(make_env, args))] * len(seeds), copy=False)
    call_env(vector.reset, seed=seeds)
    return vector


def make_in_cpp(args: Args, seeds: list[int]) -> Any:
    """EnvPool, or ALE's own vector environment: 4 frames a step, 84 x 84 grey, 4 stacked, whole games, raw scores."""
    if WRAPPERS or args.vectorization in ("sync", "async"):
        raise UsageError(f"{args.env_id} is vectorised in C++ here: use no WRAPPERS, nor --vectorization sync or async")
    for name in "episodic_life", "life_loss_info", "reward_clip", "reward_clipping", "autoreset_mode", "batch_size":
        if name in args.env_kwargs:  # it would change what a step or an episode means
            raise UsageError(f"--env-kwargs cannot set {name}: see --episodic-life and --clip-reward")
    size: Data = dict(num_envs=len(seeds), num_threads=min(len(seeds), thread_share(args)))
    if env_family(args) == "procgen" or args.vectorization == "envpool":
        import envpool

        if args.env_id not in envpool.list_all_envs():
            raise UsageError(f"EnvPool has no {args.env_id}: see envpool.list_all_envs(); Atari's ids are like Pong-v5")
        if env_family(args) == "procgen" and "max_episode_steps" in args.env_kwargs:
            raise UsageError("Procgen cannot shorten its episodes: remove max_episode_steps from --env-kwargs")
        return envpool.make_gymnasium(args.env_id, seed=seeds, **size, **args.env_kwargs)

    from ale_py.vector_env import AtariVectorEnv

    spec = env_spec(args)
    settings: Data = {name: spec.kwargs.get(name) for name in ("game", "repeat_action_probability")}
    usual = [settings | dict(full_action_space=False, max_num_frames_per_episode=108_000, frameskip=n) for n in (1, 4)]
    if spec.kwargs not in usual or spec.max_episode_steps or spec.additional_wrappers:
        settings = extra("envs.atari.settings", f"{args.env_id}, which has settings of its own,")(args, spec)
    settings |= {"reward_clipping": False} | args.env_kwargs
    if "max_episode_steps" in settings:
        settings["max_num_frames_per_episode"] = settings.pop("max_episode_steps") * settings.get("frameskip", 4)
    vector = AtariVectorEnv(**size, **settings)
    vector.reset(seed=np.array(seeds))
    return vector


def make_env(args: Args) -> gym.Env:
    env_family(args)  # a spawned worker has yet to import the id's module
    env = gym.make(env_spec(args), **{"disable_env_checker": True} | args.env_kwargs)  # it sees only the first step
    for wrapper in WRAPPERS:
        env = wrapper(env)
    env = Checked(env, args)
    for feature in extra_features(args):
        env = feature.wrap_env(env)
    return env


class Checked(gym.Wrapper):
    """One environment, checked before Gymnasium batches it: there, a misfit or a varied `info` fails obscurely."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.parts = observed_parts(env.observation_space, args)
        self.info_keys = ["is_success", "success", "lives", *INFO_KEYS]

    def reset(self, **options: Any) -> Any:
        obs, numbers = self.checked(self.env.reset(**options), "reset", 2)
        has_mask = "action_mask" in self.whole_info or self.has_wrapper_attr("action_masks")
        return obs, numbers | {"has_mask": has_mask}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, numbers = self.checked(self.env.step(action), "step", 5)
        if not (isinstance(reward, float | int) and isinstance(terminated, bool) and isinstance(truncated, bool)):
            reward, terminated, truncated = (x.item() for x in as_outcome(self.args, 1, reward, terminated, truncated))
        return obs, reward, terminated, truncated, numbers

    def checked(self, result: Any, method: str, length: int) -> tuple:
        """The result, with only the numbers that are read in place of its `info`."""
        if not isinstance(result, tuple | list) or len(result) != length or not isinstance(result[-1], dict):
            raise EnvError(f"the {method} of {self.args.env_id} must return {length} things, from observation to info")
        for part in self.parts:
            x = part.find(result[0])
            dtype = part.space.dtype
            if x.dtype != dtype and dtype.kind != "f" and (x.astype(dtype) != x).any():  # a cast would change it
                raise part.misfit(str(x))
        self.whole_info = result[-1]
        keys = [key for key in self.info_keys if key in self.whole_info or "/" in key]
        return *result[:-1], {key: info_numbers(self.whole_info, key, 1).item() for key in keys}

    def close(self) -> None:
        close_env(self.env)


def as_outcome(args: Args, count: int, reward: Any, terminated: Any, truncated: Any) -> list[np.ndarray]:
    """New arrays of these three, with one entry for each environment."""
    arrays = []
    for name, x, dtype in ("reward", reward, float), ("terminated", terminated, bool), ("truncated", truncated, bool):
        try:
            arrays.append(np.array(x, dtype).reshape(count))
        except (TypeError, ValueError):
            raise EnvError(f"{args.env_id} gave {x!r:.100} as its {name}, which must be one number") from None
    return arrays


def info_numbers(info: Mapping, key: str, count: int) -> np.ndarray:
    """One number for each environment, or NaN where there is none. The key a/b is nested."""
    outer, _, inner = key.partition("/")
    if inner and isinstance(info.get(outer), Mapping):
        return info_numbers(info[outer], inner, count)
    numbers = np.full(count, math.nan)
    if key in info:
        with suppress(TypeError, ValueError, RuntimeError):  # Gymnasium notes under _key which environments gave it
            numbers[:] = np.where(info.get(f"_{key}", True), np.asarray(info[key], float).ravel(), math.nan)
    return numbers


ENV_CALLS: list[Callable] = []  # those that have not returned


def call_env(function: Callable, *arguments: Any, **options: Any) -> Any:
    ENV_CALLS.append(function)
    try:
        return function(*arguments, **options)
    except SystemExit as error:  # it must not pass for a finished run
        raise EnvError(f"the environment called sys.exit({error.code!r})") from None
    finally:
        ENV_CALLS.pop()


def close_env(env: Any) -> None:
    try:
        call_env(env.close)
    except Exception as error:
        say(f"Warning: the environment's close() failed, and is ignored: {error!r}")


# ---- Stepping environments -------------------------------------------------------------------------------------------

# `step` is the episode's last row in the rollout, and once recorded, the global step. `score` is its raw return.
# `success` is NaN if the environment does not say.
EPISODE = np.dtype([("step", int), ("env", int), ("score", float), ("length", int), ("success", float)])


@torch.inference_mode()  # steps are taken in this mode, and only in it can a simulator change the tensors that it made
def start_envs(vector: VectorEnv, args: Args, device: torch.device) -> Envs:
    """Reset the environments, and wrap them for the agent."""
    obs, info = call_env(vector.reset)
    has_tensors = any(isinstance(x, Tensor) for x in leaves(obs).values())
    resets_at_once = getattr(vector, "metadata", {}).get("autoreset_mode") == AutoresetMode.SAME_STEP
    make: Callable = Envs
    if has_tensors or resets_at_once or env_family(args) == "simulator":
        make = extra("envs.batches.make_envs", f"the vector version of {args.env_id}")
    envs = make(vector, args, device, obs, info)
    for feature in extra_features(args):
        envs = feature.wrap_envs(envs)
    return envs


class Envs:
    """A vector environment as tensors on the agent's device, with the records of its episodes."""

    def __init__(self, vector: VectorEnv, args: Args, device: torch.device, obs: Any, info: Data) -> None:
        self.vector = vector
        self.args = args
        self.device = device
        self.num_envs = vector.num_envs
        self.parts = observed_parts(vector.single_observation_space, args)
        self.actions = Actions(vector.single_action_space, args)
        self.last_action = self.actions.zeros(self.num_envs).to(device)
        self.start = np.ones(self.num_envs, bool)
        self.has_ended = np.zeros(self.num_envs, bool)  # then the next step only resets
        self.lives = info_numbers(info, "lives", self.num_envs)
        self.scores = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, int)
        self.row = 0  # of the rollout
        self.ended: list[tuple] = []
        self.info = info
        self.hand_over(obs, {})

    def observe(self) -> Data:
        """What the agent acts on. With --mask-actions, the package adds `legal`."""
        return {"obs": self.obs, "start": self.start_on_device, "last_action": self.last_action}

    def step(self, action: Tensor) -> Data:
        """What followed the action. Where environments reset at once, the package adds the `next` obs."""
        obs, *outcome, info = call_env(self.vector.step, self.actions.to_env(action))
        check_signals()
        reward, terminated, truncated = as_outcome(self.args, self.num_envs, *outcome)
        self.info = info
        self.last_action = action
        ended = terminated | truncated
        self.count(reward, ended)
        valid = ~self.has_ended
        self.start = self.has_ended  # if this step only reset, the new observation starts an episode
        self.has_ended = ended

        if self.args.episodic_life:
            lives = info_numbers(info, "lives", self.num_envs)
            terminated = terminated | (valid & (lives < self.lives))
            self.lives = np.where(np.isnan(lives), self.lives, lives)
        arrays = dict(reward=reward.astype(np.float32), terminated=terminated, truncated=truncated, valid=valid)
        for key in INFO_KEYS:
            numbers = info_numbers(info, key, self.num_envs)
            arrays[key] = np.where(np.isnan(numbers), 0, numbers).astype(np.float32)
        return self.hand_over(obs, arrays)

    def hand_over(self, obs: Any, outcome: Data) -> Data:
        """Keep what `observe` gives, and return the outcome as tensors."""
        self.raw_obs = obs
        encoded = {part.key: part.encode(part.find(obs, (self.num_envs,))) for part in self.parts}
        tensors = upload(encoded | outcome | {"start": self.start}, self.device)
        self.obs = {key: tensors.pop(key) for key in encoded}
        self.start_on_device = tensors.pop("start")
        return tensors

    def count(self, reward: np.ndarray, ended: np.ndarray) -> None:
        self.scores[self.start] = 0
        self.lengths[self.start] = 0
        self.scores += reward
        self.lengths += 1
        if np.count_nonzero(ended):
            self.ended += self.records(ended.nonzero()[0])
        self.row += 1

    def records(self, envs: np.ndarray) -> Iterable[tuple]:
        successes = info_numbers(self.info, "is_success" if "is_success" in self.info else "success", self.num_envs)
        columns = envs, self.scores[envs], self.lengths[envs], successes[envs]
        return zip(itertools.repeat(self.row), *(column.tolist() for column in columns))

    @property
    def playing(self) -> np.ndarray:
        """Each environment's episode so far."""
        return np.fromiter(self.records(np.arange(self.num_envs)), EPISODE)

    def take_episodes(self) -> np.ndarray:
        """Those that have ended since the last call."""
        episodes = np.array(self.ended, EPISODE)
        self.ended.clear()
        self.row = 0
        return episodes


def upload(arrays: dict[Any, np.ndarray], device: torch.device) -> dict[Any, Tensor]:
    """The arrays as tensors. To a GPU they go as one block of bytes, since each transfer has a fixed cost."""
    tensors = {key: torch.from_numpy(x) for key, x in arrays.items()}
    if device.type == "cpu":
        return tensors
    keys = sorted(arrays, key=lambda key: -arrays[key].itemsize)  # the widest type first, so that each is aligned
    block = torch.cat([tensors[key].flatten().view(torch.uint8) for key in keys])
    pieces = block.to(device, non_blocking=True).split([arrays[key].nbytes for key in keys])
    return {key: x.view(tensors[key].dtype).view(arrays[key].shape) for key, x in zip(keys, pieces, strict=True)}


def check_finite(args: Args, rollout: Data, steps: Sequence[object]) -> None:
    """Stop at the first NaN or infinity from the environment. `steps` names the rows of the rollout."""
    rewards = rollout["reward"]
    quantities = {f"observation ({key})": x for key, x in rollout["obs"].items()} | {"reward": rewards}
    for name, x in quantities.items():
        if x.is_floating_point() and not math.isfinite(x.sum()) and not x.isfinite().all():  # the sum is quicker
            row = int((~x.isfinite()).nonzero()[0, 0]) - (len(x) - len(rewards))  # observations start a row earlier
            step = steps[int(np.clip(row, 0, len(steps) - 1))]
            raise FloatingPointError(f"{args.env_id} gave a NaN or infinite {name} at step {step}")


# ---- The process -----------------------------------------------------------------------------------------------------


class OneRank:
    """The processes that share a run. A script that runs as several defines `Ranks`, like this, above the fence."""

    rank = 0
    size = local_size = 1
    launcher = ["python"]
    together: Any = nullcontext  # whatever stops one rank in this block stops them all

    def connect(self, args: Args) -> None:
        pass

    def sum(self, x: Tensor) -> Tensor:
        return x

    def gather(self, item: Any) -> list[Any]:
        return [item]

    def broadcast(self, item: Any) -> Any:
        return item


ranks = globals().get("Ranks", OneRank)()


def say(message: str) -> None:
    """Print, on rank 0 alone and above the progress bar."""
    if ranks.rank == 0:
        with suppress(OSError):  # the terminal may have gone, and that must not keep a run from saving
            tqdm.write(message, sys.stderr if message.startswith("Warning") else sys.stdout)
            sys.stdout.flush()


WARNED: set[str] = set()


def warn_once(message: str, topic: str = "") -> None:
    """Once in a run. A topic is for what one rank may see alone, in words that vary."""
    if (topic or message) not in WARNED and (topic or ranks.rank == 0):
        WARNED.add(topic or message)
        with suppress(OSError):
            tqdm.write(f"Warning: {message}", sys.stderr)


def make_agent(args: Args) -> Agent:
    """Check the flags, seed the process, and build `Agent` on its device."""
    for name in REPLACED_NAMES - {"Args"}:
        raise UsageError(f"{name} is defined twice in {SCRIPT.name}: give yours another name")
    check_ranges(args)
    check_flags(args)
    extra_features(args)  # to refuse at once what needs a package that is missing
    device = torch.device("cpu")
    if args.cuda and torch.cuda.is_available():
        device = take_gpu(None)
    elif args.cuda and torch.cuda.device_count():
        say("Warning: torch counts a GPU but cannot use it, so this runs on the CPU: see its driver")
    spaces = env_spaces(args)
    seed_generators(args, "agent")
    torch.set_num_threads(1)  # orthogonal weights depend on the thread count
    agent: Any = Agent(*spaces, args)
    agent.env_spaces = spaces
    torch.set_num_threads(args.num_threads or useful_threads(agent, args))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    allow_tf32(getattr(args, "tf32", True), getattr(args, "tf32", True))
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # By default glibc gives a CNN's activations back to the system after every step, only to fault them in again.
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
    return agent.to(device)


def take_gpu(index: int | None) -> torch.device:
    with refusing(Exception, "the GPU cannot be used", "check its driver, or use --no-cuda"):
        torch.cuda.set_device(torch.cuda.current_device() if index is None else index)
        (torch.ones(1, device="cuda") + 1).item()
    return torch.device("cuda")


def allow_tf32(in_matmul: bool, in_cudnn: bool) -> None:
    if torch.cuda.is_initialized():
        torch.backends.cuda.matmul.allow_tf32 = in_matmul
        torch.backends.cudnn.allow_tf32 = in_cudnn


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def useful_threads(agent: nn.Module, args: Args) -> int:
    size = sum(parameter.numel() for parameter in agent.parameters())
    if size <= 500_000 and size * args.num_envs * args.num_steps <= 5e8:  # the time goes on calls, not on arithmetic
        return 1
    asked = re.match(r"[1-9]\d*", os.environ.get("OMP_NUM_THREADS", ""))
    return min(thread_share(args), int(asked[0])) if asked else thread_share(args)


def thread_share(args: Args) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = math.ceil(min(cores, container_limit("cpu.max")))
    return args.num_threads or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def container_limit(name: str, cgroup: str = "/sys/fs/cgroup") -> float:
    """The file holds a limit, a quota and its period, or "max"."""
    with suppress(OSError, ValueError):
        limit, *period = map(int, Path(cgroup, name).read_text().split())
        return limit / math.prod(period)
    return math.inf


def check_room(agent: Any, args: Args, kept: int = 0, flags: str = "--num-envs or --num-steps") -> int:
    """About how many bytes a rank's rollouts take: the last, the new one twice, and `kept` more on the host."""
    parts = observed_parts(agent.env_spaces[0], args)
    obs_size = sum(math.prod(part.shape) * np.dtype(part.dtype).itemsize for part in parts)
    state_size = sum(x.nbytes for x in leaves(agent.initial_state(1)).values())
    rollout_size = args.num_envs // ranks.size * ((args.num_steps + 1) * (obs_size + 32) + state_size)
    counts = Counter({device_of(agent): 3}) + Counter({torch.device("cpu"): kept})
    for device, count in counts.items():
        if (size := count * rollout_size) > memory_of_rank(device):
            raise UsageError(f"{size / 2**30:,.0f} GiB of buffers do not fit in memory on {device}: lower {flags}")
    return counts.total() * rollout_size


def memory_of_rank(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.cuda.get_device_properties(device).total_memory
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min(memory, container_limit("memory.max")) / ranks.local_size


def seed_stream(args: Args, purpose: str, count: int) -> list[int]:
    """Seeds that are independent of those for any other --seed or purpose."""
    sequence = np.random.SeedSequence(args.seed, spawn_key=tuple(purpose.encode()))
    return (sequence.generate_state(count) >> 1).tolist()  # ALE and EnvPool take 31 bits


def seed_generators(args: Args, purpose: str, index: int = 0) -> None:
    seed = seed_stream(args, purpose, index + 1)[index]
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_generators() -> Data:
    state = dict(python=random.getstate(), numpy=plain(np.random.get_state()), torch=torch.get_rng_state())
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_generators(state: Data) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def caller_undisturbed() -> Iterator[None]:
    """Afterwards, the random generators and torch's settings are as they were."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with ExitStack() as cleanup:
        cleanup.callback(allow_tf32, *(each.fp32_precision == "tf32" for each in backends))
        cleanup.callback(set_generators, get_generators())
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        yield


STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
SIGNALS: list[int] = []  # those received; they are acted on between environment or gradient steps


def check_signals() -> None:
    if SIGNALS:
        raise SystemExit(128 + SIGNALS[0])


def catch_signals(cleanup: ExitStack) -> None:
    def note(number: int, frame: Any) -> None:
        SIGNALS.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C stops at once

    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        return
    cleanup.callback(SIGNALS.clear)
    for number in STOP_SIGNALS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            earlier_handler = signal.signal(number, note)
            cleanup.callback(signal.signal, number, earlier_handler)


def exit_if_env_hangs() -> None:
    """While an environment hangs in C no handler runs, but Python still writes each signal to a wake-up socket."""

    def watch() -> None:
        while number := receiver.recv(1)[0]:
            time.sleep(5)
            if ENV_CALLS and number in STOP_SIGNALS:
                os._exit(128 + number)  # the last checkpoint stands

    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    threading.Thread(target=watch, daemon=True).start()


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

FORMAT = 2  # of checkpoint.pt
# The `method_of` each script in each release.
RELEASED_METHODS = {
    *(1883230693, 1078782355, 316892240, 2678249605),  # 0.1.0
    *(503102691, 1764220002, 1943853497, 100175055),  # 0.2.0
    *(3020812607, 4005922604, 986058728, 3589299481),  # 0.3.0
}


class Checkpoint:
    """All that a run saves. Making one restores the parts from --run-dir, or the agent from --init-from."""

    def __init__(self, args: Args, agent: Agent, **parts: Any) -> None:
        self.args = args
        self.agent = agent
        self.parts = parts
        self.global_step = 0
        run_id = secrets.token_hex(4)
        self.progress: Data = dict(id=run_id, script=SCRIPT.name, given=sorted(GIVEN))
        self.progress.update(iteration=0, seconds=0.0, episodes=0, recent_returns=[])
        name = re.sub(r"[^A-Za-z0-9_]", "-", f"{args.env_id[:60]}__{args.exp_name[:60]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{int(time.time())}__{run_id}")
        if stored := share_checkpoint(args.run_dir):
            self.restore(stored)
        elif args.eval_only:
            raise UsageError(f"no checkpoint.pt in {self.folder}: --eval-only needs the folder of a run as --run-dir")
        elif args.init_from is not None:
            if not (stored := share_checkpoint(args.init_from)):
                raise UsageError(f"no checkpoint.pt in {args.init_from}: --init-from needs the folder of a run")
            self.inherit(stored)

    def inherit(self, stored: Data) -> None:
        for change in task_changes(self.agent, stored):
            say(f"Note: {change}.")
        if "init_log_std" in GIVEN:
            ours = self.agent.state_dict()
            stored["agent"] |= {key: ours[key] for key in ours if key.endswith(("log_std", "linear_std"))}
        load_weights(self.agent, stored, self.args.init_from)
        for module in self.agent.modules():
            if type(module) is Statistics:  # a reward's; the weights depend on a Normalizer's
                module.is_inherited = True

    def restore(self, stored: Data) -> None:
        self.global_step = stored["global_step"]
        self.progress = stored["progress"]
        self.earlier_args = stored_args(stored)  # those that the run was last trained with
        with ranks.together():
            if ranks.rank == 0:
                check_same_experiment(self.args, stored)
        load_weights(self.agent, stored, self.folder)
        self.changes = task_changes(self.agent, stored)
        if not self.args.eval_only and set(stored.get("wrappers", [])) - set(wrapper_names()):
            raise UsageError(f"{self.changes[0]}: add them again, or start a new run with --init-from")
        for change in self.changes:
            say(f"Warning: {change}")
        set_generators(stored["generators"])
        if not self.args.eval_only:
            for name, part in self.parts.items():
                part.load_state_dict(stored[name])
            if "given" in self.progress:  # an older release did not record it
                self.progress["given"] = sorted({*self.progress["given"], *GIVEN})
            self.note_budget()
            self.note_script(stored["format"])

    def note_budget(self) -> None:
        """A run whose schedule gets a new budget midway is not the run that had it from the start."""
        earlier = self.earlier_args.total_timesteps
        spent = min(self.global_step, earlier)  # the last iteration may have gone over
        budget = max(self.args.total_timesteps, spent)
        self.args = replace(self.args, total_timesteps=budget)
        has_schedule = self.args.anneal_lr or getattr(self.args, "final_gamma", None) is not None
        if has_schedule and self.global_step and budget != earlier:
            self.progress.setdefault("earlier_budgets", []).append(earlier)
            say(f"Note: the budget was {earlier:,}, so the schedule is now {self.global_step / budget:.0%} through.")

    def note_script(self, stored_format: int) -> None:
        """The folder keeps each method that has trained the run, and the checkpoint names the latest."""
        latest = self.folder / self.progress["script"]
        if not latest.exists() or latest.read_bytes() == SCRIPT.read_bytes():
            return
        say(f"Note: this script differs from {latest}, which trained the run.")
        if stored_format < FORMAT:
            self.progress["script"] = f"{SCRIPT.stem}_format_{FORMAT}.py"
        elif method_of(latest) != method_of(SCRIPT):
            self.progress["script"] = f"{SCRIPT.stem}_edit_{method_of(SCRIPT)}.py"

    def contents(self) -> Data:
        agent: Any = self.agent
        if any(x.isnan().any() for x in agent.buffers()) or not all(x.isfinite().all() for x in agent.parameters()):
            raise FloatingPointError(f"the weights are NaN or infinite at step {self.global_step}")
        stored = {name: part.state_dict() for name, part in self.parts.items()}
        stored.update(format=FORMAT, agent=agent.state_dict(), training_only=list(getattr(agent, "training_only", [])))
        stored.update(global_step=self.global_step, progress=self.progress)
        stored.update(args=stored_flags(self.args), generators=get_generators(), wrappers=wrapper_names())
        with suppress(UsageError):  # a Dict may have a key that no checkpoint can hold
            stored["spaces"] = [pack_space(space) for space in agent.env_spaces]
        return stored


def stored_flags(args: Args) -> Data:
    names = [each.name for each in fields(args) if each.name not in ("eval_only", "_given", "_is_parsed")]
    return {name: plain(getattr(args, name)) for name in names}


def stored_args(stored: Data) -> Args:
    return Args(**{name: value for name, value in stored["args"].items() if name in FLAG_TYPES})


def check_same_experiment(args: Args, stored: Data) -> None:
    flags = stored["args"]
    folder = Path(args.run_dir or "")
    if stored.get("is_best") and not args.eval_only:
        raise UsageError(f"{folder} is a run's best agent: continue the folder above it, or use --init-from")
    is_kept_here = method_of(SCRIPT) in map(method_of, folder.glob("*.py"))
    if flags.keys() - vars(args).keys() and not (is_kept_here or args.eval_only):
        script = folder / stored["progress"]["script"]
        raise UsageError(f"a script with other flags trained this run: continue it with {script}")
    for name, value in stored_flags(args).items():
        if flags.get(name, value) != value and "free" not in nested_types(FLAG_TYPES.get(name)):
            raise UsageError(
                f"{as_flag(name)} is {flags[name]} in {folder}, and {value} would be another experiment: "
                "leave the flag out, or use a new --run-dir (--init-from keeps the weights)"
            )


def task_changes(agent: Any, stored: Data) -> list[str]:
    """How the environment differs from the one that the stored weights were trained on."""
    changes = []
    if stored.get("wrappers", wrapper_names()) != wrapper_names():
        changes.append(f"the weights were trained with WRAPPERS {stored['wrappers']}, and now have {wrapper_names()}")
    for root, packed, space in zip(("obs", "action"), stored.get("spaces", []), agent.env_spaces, strict=False):
        old, new = part_texts(packed, root), part_texts(pack_space(space), root)
        if [name for name in old if name in new] != [name for name in new if name in old]:
            raise UsageError(f"the weights know the parts in the order {list(old)}, not {list(new)}: restore it")
        for name in old | new:
            if old.get(name) != new.get(name):
                changes.append(f"{name} was {old.get(name, 'absent')} in training, and is {new.get(name, 'absent')}")
    return changes


def part_texts(packed: Data, name: str) -> dict[str, str]:
    """What the weights depend on in each part of a packed space. The bounds of an observation do not matter."""
    if "parts" in packed:
        return reduce(operator.or_, [part_texts(part, f"{name}/{key}") for key, part in packed["parts"]], {})
    keys = ["n", "nvec", "start"] if name.startswith("obs") else ["n", "nvec", "start", "low", "high"]
    numbers = [f"{key}={packed[key].numpy().astype(float)}" for key in keys if key in packed]
    return {name: f"{packed['kind']}({', '.join(numbers)})"}


def wrapper_names() -> list[str]:
    makers = [getattr(wrapper, "func", wrapper) for wrapper in WRAPPERS]  # a partial's function
    return [getattr(maker, "__name__", type(maker).__name__) for maker in makers]


def checksum(text: str) -> int:
    return zlib.crc32("".join(text.split()).encode())


def method_of(script: Path) -> int:
    """A checksum of all above the fence."""
    return checksum(script.read_text("utf-8-sig", "replace").partition("\n# ==== Plumbing")[0])


def network_of(script: Path) -> bytes:
    return script.read_bytes().partition(b"\n# ---- Network")[2].partition(b"\n# ---- Rollout")[0]


def is_foreign(script: Path) -> bool:
    """Whether a stored script's method is neither ours nor a released one, so that its weights may act otherwise."""
    return script.exists() and method_of(script) not in {method_of(SCRIPT), *RELEASED_METHODS}


def load_weights(agent: nn.Module, stored: Data, folder: object) -> None:
    """All of them, apart from layers that either agent lists as `training_only`."""
    ours = {(key, x.shape) for key, x in agent.state_dict().items()}
    theirs = {(key, x.shape) for key, x in stored["agent"].items()}
    optional = {*getattr(agent, "training_only", []), *stored["training_only"]}
    if different := [key for key, _ in ours ^ theirs if key.split(".")[0] not in optional]:
        script = stored["progress"]["script"]
        raise UsageError(f"the network in {folder} differs at {min(different)}: use its {script} and its network flags")
    agent.load_state_dict(stored["agent"], strict=False)


def write_checkpoint(folder: Path, stored: Data) -> None:
    data = io.BytesIO()
    torch.save(stored, data)
    torch.load(io.BytesIO(data.getvalue()), "cpu")  # a NumPy number, say, saves well and then will not load
    write_atomically(folder / "checkpoint.pt", data.getvalue())


def write_atomically(path: Path, content: bytes | Data) -> None:
    """Whenever this is killed, and whenever the disk fills, `path` holds the old content or the new."""
    unfinished = path.with_name(path.name + ".partial")
    try:
        with unfinished.open("wb") as file:
            file.write(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_checkpoint(folder: str | os.PathLike | None) -> Data:
    """The folder's checkpoint in today's layout, or an empty dict if it has none."""
    if folder is None or not os.path.exists(path := Path(folder, "checkpoint.pt")):
        return {}
    with refusing(Exception, f"cannot read {path}", "restore a backup, or use another folder"):
        data = path.read_bytes()  # in one read, as a live run may replace it
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError("wrong checksum")
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if stored["format"] <= FORMAT and not {"agent", "args", "progress"} <= stored.keys():
            raise ValueError("it is not one of ours")
    if stored["format"] > FORMAT:
        raise UsageError(f"{path} has the newer format {stored['format']}: run the script that is stored beside it")
    if stored["format"] < FORMAT:
        return extra("training.formats.convert", f"{path}, which has the older format {stored['format']},")(stored)
    return stored


def share_checkpoint(folder: str | None) -> Data:
    """Rank 0 reads for all, so that other machines need not share its disk."""
    with ranks.together():
        stored = read_checkpoint(folder) if ranks.rank == 0 else {}
    return ranks.broadcast(stored)


# ---- A run -----------------------------------------------------------------------------------------------------------

Callback = Callable[[int, dict[str, float]], Any]


@contextmanager
def start_run(checkpoint: Checkpoint, callback: Callback | None = None) -> Iterator[Run]:
    """Open the training environments and the folder, and save if a signal stops the run. Rank 0 alone has files."""
    args = checkpoint.args
    with ExitStack() as cleanup:
        catch_signals(cleanup)
        with ranks.together():
            buffer_size = check_room(checkpoint.agent, args)
            if ranks.rank == 0:
                check_wandb(args)
                for feature in extra_features(args):
                    feature.check(checkpoint.agent)
            else:  # the checkpoint holds rank 0's generators
                seed_generators(args, f"rank {ranks.rank} from {checkpoint.global_step}")
            run = Run(checkpoint, callback, cleanup)
        with ranks.together():
            if ranks.rank == 0:
                open_folder(checkpoint, cleanup)
                describe(run, buffer_size)
                run.logs = Logs(checkpoint, cleanup)
            for feature in extra_features(args):
                cleanup.enter_context(feature.attach(run))
            if env_family(args) == "simulator":
                cleanup.enter_context(extra("envs.batches.attach", f"the batch or game {args.env_id}")(run))
        run.began_at = time.perf_counter()
        try:
            yield run
        except SystemExit:
            run.save()
            command = [*ranks.launcher, os.path.relpath(SCRIPT), "--run-dir", str(checkpoint.folder)]
            say(f"Saved at step {run.global_step:,}. To continue: {shlex.join(command)}")
            raise


def open_training_envs(checkpoint: Checkpoint, cleanup: ExitStack) -> Envs:
    args = checkpoint.args
    all_seeds = seed_stream(args, f"training from {checkpoint.global_step}", args.num_envs)
    seeds = np.array_split(all_seeds, ranks.size)[ranks.rank].tolist()
    remedy = "if a process can hold only one, use --num-envs 1 or --vectorization async"
    with refusing(Exception, f"one {args.env_id} opens, but {len(seeds)} do not", remedy):
        vector = open_vector(args, seeds, cleanup)
    if "simulator" in checkpoint.progress:
        extra("envs.curriculum.restore", f"the saved state of {args.env_id}")(vector, checkpoint)
    with refusing(EnvError, f"cannot start {args.env_id}", "correct it, or wrap it"):
        envs = start_envs(vector, args, device_of(checkpoint.agent))
    if args.stagger or hasattr(vector, "stagger"):
        return extra("envs.stagger.stagger", f"the `stagger` method of {args.env_id}")(envs)
    return envs


def open_folder(checkpoint: Checkpoint, cleanup: ExitStack) -> None:
    """Lock the folder, and write what describes the run."""
    folder = checkpoint.folder
    progress = checkpoint.progress
    for name in "config.json", "episodes.csv", "evals.csv", "best", progress["script"]:
        if os.path.exists(folder / name) and not os.path.exists(folder / "checkpoint.pt"):
            raise UsageError(f"{folder / name} is in the way, with no checkpoint to continue: use another --run-dir")
    with refusing(OSError, f"cannot write to {folder}", "use another --run-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        with refusing(filelock.Timeout, f"a live run holds {folder}", "stop it or, if none is alive, remove that file"):
            cleanup.enter_context(lock(folder))
        latest = read_checkpoint(folder)
        if latest and latest["progress"]["seconds"] != progress["seconds"]:  # it has trained since we read it
            raise UsageError(f"another run saved to {folder} while this one was starting: start it again")
        write_checkpoint(folder, checkpoint.contents())
    if not (folder / progress["script"]).exists():
        write_atomically(folder / progress["script"], SCRIPT.read_bytes())
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    config = dict(args=stored_flags(checkpoint.args), command=sys.orig_argv, versions=versions)
    config["earlier_budgets"] = progress.get("earlier_budgets", [])
    if "given" in progress:
        config["given"] = progress["given"]
    write_atomically(folder / "config.json", config)
    if checkpoint.global_step < checkpoint.args.total_timesteps:
        (folder / "summary.json").unlink(missing_ok=True)


def lock(folder: Path) -> Any:
    try:
        return filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise
    except OSError:  # the file system may have no flock
        return filelock.SoftFileLock(folder / ".lock.soft", timeout=0).acquire()


def describe(run: Run, buffer_size: int) -> None:
    args = run.args
    agent = run.checkpoint.agent
    vector = run.envs.vector
    layers = sorted({kind for module in agent.modules() if isinstance(module, Encoder) for kind in module.kinds})
    if agent.initial_state(1):
        layers.append("memory")
    say(f"{args.env_id} on {type(vector).__name__}, preset {args.preset}")
    say(f"  observations  {vector.single_observation_space!s:.200}")
    for path in leaves(vector.single_observation_space).keys() - {part.path for part in run.envs.parts}:
        say(f"                text is dropped: obs/{'/'.join(map(str, path))}")
    if args.critic_obs:
        say(f"                only the critic sees: {', '.join(args.critic_obs)}")
    say(f"  actions       {vector.single_action_space}")
    say(f"  network       {' + '.join(layers) or 'custom'}, {sum(p.numel() for p in agent.parameters()):,} parameters")
    say(f"  device        {device_of(agent)}, {torch.get_num_threads()} thread(s), {ranks.size} rank(s)")
    say(f"  batch         {args.num_envs} x {args.num_steps} steps, {buffer_size / 2**20:,.1f} MiB of buffers")
    say(f"  folder        {run.checkpoint.folder}, from step {run.global_step:,}")
    if getattr(args, "num_workers", 1) > 1 and not hasattr(vector, "crew"):
        say("Note: --num-workers is not used, as it needs several single environments: see --vectorization sync.")
    is_in_obs = any(part.path[:1] == ("action_mask",) for part in run.envs.parts)
    is_in_info = "action_mask" in run.envs.info or np.any(run.envs.info.get("has_mask"))
    has_method = hasattr(vector, "action_masks") or hasattr(vector.unwrapped, "action_masks")
    if (is_in_obs or is_in_info or has_method) and run.envs.actions.counts and not args.mask_actions:
        say(f"Warning: {args.env_id} offers an action mask, which only --mask-actions obeys")


class Run:
    """Training in progress. It counts the iterations, and knows when to log and save."""

    def __init__(self, checkpoint: Checkpoint, callback: Callback | None, cleanup: ExitStack) -> None:
        self.checkpoint = checkpoint
        self.args = checkpoint.args
        self.progress = checkpoint.progress  # saved too, with any plain values that you add
        self.env_cleanup = cleanup.enter_context(ExitStack())
        self.envs = open_training_envs(checkpoint, self.env_cleanup)
        self.logs: Logs | None = None  # rank 0 alone gets them
        self.callback = callback
        self.extra_callbacks: list[Callable[[], dict[str, float]]] = []  # the package's; each gives more metrics
        self.is_finished = self.global_step >= self.args.total_timesteps
        self.began_at = self.saved_at = time.perf_counter()
        self.evaluation: Data = {}  # the latest

    @property
    def global_step(self) -> int:
        return self.checkpoint.global_step

    @contextmanager
    def timed(self, tag: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.logs:
            self.logs.add({tag: time.perf_counter() - start})

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            warn_once(message)

    def show(self, label: str) -> None:
        if self.logs:
            self.logs.bar.set_description_str(label)

    def record(self, rollout: Data, metrics: Data) -> None:
        """End an iteration. A metric is a number, or a tensor [T, N] for a histogram of its valid steps."""
        histograms = {tag: x for tag, x in metrics.items() if isinstance(x, Tensor) and x.ndim == 2}
        numbers = {tag: float(x) for tag, x in metrics.items() if tag not in histograms}
        with ranks.together():
            valid = rollout["valid"]
            report = valid.sum(1).tolist(), self.envs.take_episodes(), float((rollout["reward"] * valid).sum())
        counts, ended, reward_sums = zip(*ranks.gather(report), strict=True)
        steps, episodes = self.in_order(counts, ended)
        if steps[-1] > self.global_step:
            numbers["charts/step_reward"] = sum(reward_sums) / (steps[-1] - self.global_step)
        with ranks.together():
            check_finite(self.args, rollout, steps)  # first, as it names a cause
        with ranks.together():
            for tag, number in numbers.items():
                if not math.isfinite(number):
                    raise FloatingPointError(f"{tag} is {number} at step {steps[-1]}")

        self.checkpoint.global_step = steps[-1]
        self.progress["iteration"] += 1
        self.progress["seconds"] += time.perf_counter() - self.began_at
        self.progress["episodes"] += len(episodes)
        returns = self.progress["recent_returns"] + episodes["score"][-100:].tolist()
        self.progress["recent_returns"] = returns[-100:]
        if self.logs:
            self.logs.add(numbers)
            self.logs.add_rollout(episodes, histograms, rollout["valid"])
        for callback in self.extra_callbacks:
            numbers |= callback()
        if self.logs and self.global_step - self.logs.charted_at >= self.args.log_interval:
            self.logs.chart()
        if time.perf_counter() - self.saved_at >= self.args.checkpoint_interval:
            self.save()

        numbers |= {tag: fmean(values) for tag, values in episode_metrics(episodes).items() if values}
        wants_end = bool(self.callback and self.callback(self.global_step, numbers))
        any_wants_end = bool(ranks.sum(torch.tensor(int(wants_end))))
        self.is_finished = any_wants_end or self.global_step >= self.args.total_timesteps
        self.began_at = time.perf_counter()  # so that `seconds` counts training alone

    def in_order(self, counts: Sequence[list[int]], ended: Sequence[np.ndarray]) -> tuple[list[int], np.ndarray]:
        """From all ranks' valid steps and episodes: the global step after each row, and the episodes as they ended."""
        row_counts = [sum(row) for row in itertools.zip_longest(*counts, fillvalue=0)]  # a slow rank has fewer rows
        steps = self.global_step + np.cumsum(row_counts)
        episodes = np.concatenate(ended)
        episodes["step"] = steps[episodes["step"]]
        return steps.tolist(), episodes[episodes["step"].argsort(kind="stable")]

    def save(self) -> None:
        if self.logs:
            self.warn(rounding_warnings(self.checkpoint.agent))
            self.logs.flush()  # first, so that the logs are never behind the checkpoint
            write_checkpoint(self.checkpoint.folder, self.checkpoint.contents())
        self.saved_at = time.perf_counter()

    def evaluate(self) -> Data:
        """Score the agent as it is now, once, and chart that."""
        if self.logs and self.evaluation.get("global_step") != self.global_step:
            self.evaluation = score(self.checkpoint)
            if self.evaluation != self.progress.get("evaluation"):  # --eval-interval may have charted it before
                self.logs.add(evaluation_metrics(self.evaluation))
                self.logs.chart()
        return self.evaluation

    def finish(self) -> Data:
        if not self.logs:
            return {"global_step": self.global_step}
        folder = self.checkpoint.folder
        self.save()
        self.logs.bar.close()
        summary = self.logs.summary() | {"eval_return": None, "eval_capped": None}
        write_atomically(folder / "summary.json", summary)
        say(f"Trained {self.global_step:,} steps in {summary['seconds']:,.1f} s: {self.logs.status()}")
        self.env_cleanup.close()  # some environments allow only one at a time
        if self.args.eval_episodes:
            report_evaluation(self.evaluate(), folder)
            summary.update(eval_return=fmean(self.evaluation["returns"]), eval_capped=self.evaluation["capped"])
            write_atomically(folder / "summary.json", summary)
        return summary


# ---- Logs ------------------------------------------------------------------------------------------------------------


class Logs:
    """episodes.csv, TensorBoard, W&B and the terminal. Opening them cuts the files back to the checkpoint."""

    def __init__(self, checkpoint: Checkpoint, cleanup: ExitStack) -> None:
        self.checkpoint = checkpoint
        self.args = checkpoint.args
        step = self.charted_at = checkpoint.global_step
        self.printed_at = time.monotonic()
        self.pending: dict[str, list[float]] = defaultdict(list)  # the next chart point will be their means
        self.histograms: Data = {}  # those of the latest rollout
        self.csv = cleanup.enter_context((checkpoint.folder / "episodes.csv").open("a+b"))
        self.cut_back_csv(checkpoint.progress["episodes"])

        if any(checkpoint.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)  # TensorBoard reads files in order of name, which is only right for different seconds
        board = SummaryWriter(checkpoint.folder, purge_step=step + 1 if step else 0, flush_secs=10)
        self.board = cleanup.enter_context(board)
        self.board.add_text("hyperparameters", f"```\n{json.dumps(stored_flags(self.args), indent=2)}\n```", step)
        self.wandb = start_wandb(checkpoint, cleanup) if self.args.track else None
        bar = tqdm(total=self.args.total_timesteps, initial=step, unit_scale=True, leave=False, disable=None)
        self.bar = cleanup.enter_context(bar)

    def cut_back_csv(self, count: int) -> None:
        self.csv.seek(0)
        line_sizes = [len(line) for line in itertools.islice(self.csv, 1 + count)]
        if len(line_sizes[1:]) < count:
            say(f"Warning: {self.csv.name} has {len(line_sizes[1:]):,} of the run's {count:,} episodes")
        self.csv.truncate(sum(line_sizes))
        if not line_sizes:
            self.csv.write(b"global_step,return,length,seconds\n")

    def add(self, metrics: dict[str, float]) -> None:
        for tag, value in metrics.items():
            self.pending[tag].append(value)

    def add_rollout(self, episodes: np.ndarray, histograms: Data, valid: Tensor) -> None:
        step = self.checkpoint.global_step
        seconds = self.checkpoint.progress["seconds"]
        template = "{},{},{}," + f"{seconds:.3f}\n"
        lines = itertools.starmap(template.format, episodes[["step", "score", "length"]].tolist())
        self.csv.write("".join(lines).encode())  # with no loop in Python, as a simulator may end thousands
        for tag, values in episode_metrics(episodes).items():
            self.pending[tag] += values
        self.pending["charts/SPS"] = [step / seconds]
        self.histograms = {tag: (x, valid) for tag, x in histograms.items()}

    def chart(self) -> None:
        step = self.charted_at = self.checkpoint.global_step
        point = {tag: fmean(values) for tag, values in self.pending.items() if values}
        self.pending.clear()
        self.csv.flush()
        for tag, value in point.items():
            self.board.add_scalar(tag, value, step)
        for tag, (x, valid) in self.histograms.items():
            if valid.any():
                self.board.add_histogram(tag, x[valid], step, bins=20)  # few, as event files grow
        self.histograms = {}
        if self.wandb and point:
            self.wandb.log(point | {"global_step": step})
        if not self.bar.disable:
            self.bar.set_postfix_str(self.status(), refresh=False)
            self.bar.update(min(step, self.args.total_timesteps) - self.bar.n)
        elif time.monotonic() - self.printed_at > 10 and step < self.args.total_timesteps:  # there is no terminal
            self.printed_at = time.monotonic()
            say(f"Step {step:,} of {self.args.total_timesteps:,}: {self.status()}")

    def flush(self) -> None:
        self.chart()
        self.board.flush()
        os.fsync(self.csv.fileno())

    def summary(self) -> Data:
        step = self.checkpoint.global_step
        seconds = self.checkpoint.progress["seconds"]
        recent = self.checkpoint.progress["recent_returns"]
        train_return = fmean(recent) if recent else None
        return dict(global_step=step, seconds=seconds, sps=step / (seconds or 1), train_return=train_return)

    def status(self) -> str:
        summary = self.summary()
        score = "no episode has ended" if summary["train_return"] is None else f"return {summary['train_return']:,.2f}"
        return f"{score}, {summary['sps']:,.0f} steps/s"


def episode_metrics(episodes: np.ndarray) -> dict[str, list[float]]:
    successes = episodes["success"]
    return {
        "charts/episodic_return": episodes["score"].tolist(),
        "charts/episodic_length": episodes["length"].tolist(),
        "charts/success_rate": successes[~np.isnan(successes)].tolist(),
    }


def check_wandb(args: Args) -> None:
    if args.track:
        import wandb

        with refusing(wandb.Error, "--track cannot start", "see the flags that start with --wandb"):
            wandb.Settings(project=args.wandb_project_name)
            if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                raise UsageError("--track needs a login: run `wandb login`, or set WANDB_MODE=offline")


def start_wandb(checkpoint: Checkpoint, cleanup: ExitStack) -> Any:
    import wandb

    args = checkpoint.args
    folder = checkpoint.folder
    options: Any = dict(dir=folder, name=folder.name, id=checkpoint.progress["id"], resume="allow")
    tracker = wandb.init(args.wandb_entity, args.wandb_project_name, **options)
    cleanup.callback(lambda: tracker.finish(int(isinstance(sys.exception(), Exception))))  # a signal is no failure
    tracker.config.update(stored_flags(args), allow_val_change=True)
    tracker.define_metric("*", step_metric="global_step")
    tracker.save(folder / checkpoint.progress["script"], base_path=folder, policy="now", glob=False)
    return tracker


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def evaluate(checkpoint: Checkpoint) -> Data:
    """What --eval-only does. It takes no lock, so the run may be training meanwhile."""
    if ranks.rank > 0:
        return {}
    args = checkpoint.args
    earlier = checkpoint.earlier_args
    for feature in extra_features(args):
        feature.check(checkpoint.agent)
    is_own_test = plain(args.eval_env_kwargs) == earlier.eval_env_kwargs and args.eval_seed == earlier.eval_seed
    is_own_test &= not checkpoint.changes
    script = checkpoint.folder / checkpoint.progress["script"]
    if is_foreign(script):
        say(f"Warning: {script} trained this run, and its method differs from ours: the weights may act otherwise here")
        is_own_test &= vars(args)["old_spaces"] or network_of(script) == network_of(SCRIPT)
    if args.capture_video:
        say(f"Video: {extra('training.video.film', '--capture-video')(checkpoint, is_own_test)}")
    if not args.eval_episodes:
        return {}
    result = score(checkpoint)
    report_evaluation(result, checkpoint.folder if is_own_test else None)  # another test leaves eval.json alone
    return result


def for_evaluation(args: Args) -> Args:
    seed = args.seed if args.eval_seed is None else args.eval_seed
    return replace(args, eval_only=True, seed=seed, env_kwargs=args.env_kwargs | args.eval_env_kwargs)


def score(checkpoint: Checkpoint) -> Data:
    return play(checkpoint.agent, checkpoint.args) | {"global_step": checkpoint.global_step}


def play(agent: Agent, args: Args, opener: Callable = open_vector) -> Data:
    """Play --eval-episodes episodes, in rounds of one for each environment, so that short ones are not favoured."""
    args = for_evaluation(args)
    agent = copy.deepcopy(agent).eval()
    first, _, *others = seed_stream(args, "evaluation", 1 + count_side_by_side(args))  # the second seeds the agent
    with ExitStack() as cleanup:
        cleanup.callback(set_generators, get_generators())  # training goes on as if this had never happened
        seed_generators(args, "evaluation", index=1)
        vector = opener(args, [first, *others], cleanup)
        count = math.ceil(args.eval_episodes / vector.num_envs)
        rounds = [play_one_each(agent, start_envs(vector, args, device_of(agent)), args) for _ in range(count)]
    episodes, is_capped = (np.concatenate(arrays) for arrays in zip(*rounds, strict=True))
    reports_all = env_family(args) == "simulator" and vector.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
    if not reports_all:  # a simulator plays thousands at no extra cost
        episodes = episodes[: args.eval_episodes]
        is_capped = is_capped[: args.eval_episodes]
    result = dict(returns=episodes["score"].tolist(), lengths=episodes["length"].tolist(), capped=int(is_capped.sum()))
    is_told = ~np.isnan(episodes["success"])
    if is_told.any():  # one that was stopped at the cap, and does not say, has failed
        result["success_rate"] = np.nan_to_num(episodes["success"][is_told | is_capped]).mean().item()
    return result


def count_side_by_side(args: Args) -> int:
    """As many environments as training has, or more if they come as a batch; evenly, if they must take turns."""
    if vars(args)["old_spaces"]:  # so that version 0.1.0's scores repeat
        return 1
    most = max(args.num_envs, 128) if comes_as_batch(args) else args.num_envs
    rounds = math.ceil(args.eval_episodes / most)
    return math.ceil(args.eval_episodes / rounds)


@torch.inference_mode()
def play_one_each(agent: Agent, envs: Envs, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """Each environment's first episode, and whether it was stopped at --eval-max-steps."""
    state = agent.initial_state(envs.num_envs)
    episodes = np.zeros(envs.num_envs, EPISODE)
    is_playing = np.ones(envs.num_envs, bool)
    for length in range(1, args.eval_max_steps + 1):
        step = envs.observe() | {"state": state}
        policy, _, state = agent(step)
        outcome = envs.step(policy.mode if args.eval_greedy else policy.sample())
        check_finite(args, step | outcome, [f"{length} of an evaluation episode"])
        episodes[is_playing] = envs.playing[is_playing]
        is_playing[envs.take_episodes()["env"]] = False
        if not is_playing.any():
            break
    return episodes, is_playing


def evaluation_metrics(result: Data) -> dict[str, float]:
    metrics = {"eval/episodic_return": fmean(result["returns"]), "eval/episodic_length": fmean(result["lengths"])}
    if "success_rate" in result:
        metrics["eval/success_rate"] = result["success_rate"]
    return metrics


def report_evaluation(result: Data, folder: Path | None) -> None:
    returns = result["returns"]
    line = f"Evaluation: return {fmean(returns):,.2f} +- {np.std(returns):,.2f} over {len(returns)} episodes"
    if "success_rate" in result:
        line += f", success rate {result['success_rate']:.1%}"
    if result["capped"]:
        line += f", {result['capped']} stopped at the cap (--eval-max-steps)"
    say(line)
    if folder:
        try:
            write_atomically(folder / "eval.json", result)
        except OSError as error:  # it may be someone else's folder
            say(f"Warning: eval.json is not saved: {error}")


# ---- Entry points ----------------------------------------------------------------------------------------------------


def for_callers(method: Callable[..., Data]) -> Any:
    @wraps(method)
    def wrapped(args: Args, callback: Callback | None = None) -> Data:
        if callback is not None and not callable(callback):
            raise UsageError(f"the callback must be a function of global_step and metrics, not {callback!r}")
        with caller_undisturbed(), ExitStack() as cleanup:
            WARNED.clear()
            args = resolve(args)
            with ranks.together():
                if env_family(args) == "simulator":  # some start only once in a process
                    keeping = extra("envs.simulators.keeping", f"the batch or game {args.env_id}")
                    cleanup.enter_context(keeping(args))
            return method(args, callback)

    return wrapped


def main() -> None:
    exit_if_env_hangs()
    try:
        train(parse_args())
    except (UsageError, EnvError, FloatingPointError) as error:
        if ranks.rank % ranks.local_size == 0:  # once on each machine
            print(f"Error: {error}", file=sys.stderr, flush=True)
        ranks.gather(None)  # wait for the message: a launcher ends all ranks when the first one exits
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"Error: cannot write ({error}): make room, and run this again. The last checkpoint stands")


REPLACED_NAMES = {name for name, x in METHOD_NAMES.items() if globals()[name] is not x}
train = for_callers(train)

if __name__ == "__main__":
    main()
