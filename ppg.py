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

The method is all above the line `==== Plumbing`: Flags, Network, Rollout, Algorithm. The names that it
takes from below are listed at that line. Shapes: T steps of N environments, time first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import torch
import tyro
from torch import Tensor, nn

Data = dict[str, Any]  # tensors by name; an entry may itself be such a dictionary

# ---- Flags -----------------------------------------------------------------------------------------------------------
#
# A flag is one line, whose comment is its help. A number must be 0 or more, a `Count` 1 or more, and a `Fraction`
# from 0 to 1. Only a `Free` flag may change when a run continues: any other would make it another experiment.


@dataclass
class Args:
    """Train PPG. The defaults shown are the `discrete` preset's; a flag that you give always wins."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, module:Id, or an EnvPool id
    env_kwargs: Json = field(default_factory=dict)  # for the environment; max_episode_steps works too
    preset: Literal["discrete", "continuous", "atari", "procgen", "robot"] | None = None  # None: by environment
    vectorization: Literal["auto", "sync", "async", "envpool"] = "auto"  # auto: native, else sync
    seed: int = 1  # the root of every random stream
    total_timesteps: Free[Steps] = 200_000  # transitions to train on, over all environments

    num_envs: Count = 16  # environments stepped together
    num_steps: Count = 128  # steps per environment in a rollout
    learning_rate: float = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: Fraction = 0.99  # discount; if you give it, a preset's --final-gamma is dropped
    gae_lambda: Fraction = 0.95  # 0 gives one-step TD advantages, 1 gives n-step returns
    num_minibatches: Count = 4  # gradient steps per epoch, each on the trajectories of some environments
    e_policy: Count = 4  # passes over each rollout for the policy
    e_value: Annotated[int, tyro.conf.arg(aliases=["--v-value"])] = 4  # and for the value
    clip_coef: float = 0.2  # how far the probability ratio may usefully move from 1
    clip_vloss: bool = False  # clip the value's movement by --clip-coef too
    target_kl: float | None = None  # end an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # standardise the advantages of each rollout
    ent_coef: float = 0.005  # weight of the entropy bonus
    vf_coef: float = 1.0  # weight of the value loss in the policy phase
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0 turns clipping off

    n_iteration: Count = 4  # rollouts in a policy phase
    e_auxiliary: int = 6  # passes over those rollouts in the auxiliary phase
    beta_clone: float = 1.0  # weight of the KL penalty that holds the policy still
    num_aux_rollouts: Count = 4  # trajectories in an auxiliary minibatch
    n_aux_grad_accum: Free[Count] = 1  # split each auxiliary minibatch this many ways: the same step in less memory
    arch: Literal["dual", "detach"] = "dual"  # a second network for the value, or a detached head on the first
    init: Literal["orthogonal", "ppg"] = "orthogonal"  # the first weights: as in PPO, or as in OpenAI's PPG

    encoder: Literal["auto", "mlp", "small", "nature", "impala"] = "auto"  # for images; auto: by size
    hidden_size: Count | None = None  # layer width; None: 64 in MLPs; 128, 512 and 256 after the three CNNs
    lstm_size: int = 0  # 0 means no memory
    init_log_std: Annotated[float, Range(-20, 20)] = -1.0  # initial noise for Box actions, which span -1 to 1
    norm_obs: bool = True  # standardise observations, apart from pictures, by running statistics
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    clip_reward: bool = False  # learn from the sign of the reward
    episodic_life: bool = False  # learn as if a drop in info["lives"] ended the episode

    exp_name: str = Path(__file__).stem  # part of the default folder's name
    run_dir: Free[str | None] = None  # continues the run found there; None: a new folder under runs/
    init_from: str | None = None  # start from the weights in this run folder
    checkpoint_interval: Free[float] = 60.0  # seconds between checkpoints; 0 means every iteration
    log_interval: Free[Interval] = 1000  # least steps between chart points, which average over the gap
    eval_episodes: Free[int] = 10  # episodes in the final evaluation; 0 skips it
    eval_greedy: Free[bool] = False  # evaluate the likeliest action instead of a sampled one
    eval_max_steps: Free[Steps] = 27_000  # cap on an evaluation episode
    eval_only: bool = False  # evaluate --run-dir without training
    capture_video: Free[bool] = False  # film an evaluation episode after each quarter of the run
    track: Free[bool] = False  # log to Weights & Biases too
    wandb_project_name: Free[str] = "onefile-rl"  # the W&B project
    wandb_entity: Free[str | None] = None  # the W&B team
    cuda: Free[bool] = True  # use a GPU if there is one
    torch_deterministic: Free[bool] = True  # ask cuDNN for repeatable results
    num_threads: Free[Count | None] = None  # None: 1 for small networks, else this process's share of the cores
    compile: Free[bool] = False  # compile acting and the gradient step: a wait, then faster on small networks

    mlp_layers: tuple[Count, ...] = ()  # the widths of the actor's and the critic's layers; none: two of --hidden-size
    activation: Literal["tanh", "relu", "elu"] = "tanh"  # in those layers
    critic_obs: tuple[str, ...] = ()  # keys of a Dict observation that only the critic sees
    adaptive_kl: float | None = None  # steer the learning rate to hold an update's mean KL near this; no annealing
    log_info: Free[tuple[str, ...]] = ()  # numbers from `info` to chart; a/b is nested, and a dictionary gives all
    mask_actions: bool = False  # take only the discrete actions that the environment's mask calls legal
    eval_interval: Free[Interval] = 0  # steps between evaluations in training, which keep the best agent; 0: none
    eval_env_kwargs: Free[Json] = field(default_factory=dict)  # laid over --env-kwargs in evaluation and video
    eval_seed: Free[int | None] = None  # of evaluation's episodes and noise; None: --seed
    layer_norm: bool = False  # LayerNorm in the actor's and the critic's layers
    action_momentum: Fraction = 0.0  # add this share of the last Box action to the next, so that noise builds up
    recompute_adv: bool = False  # estimate the advantages again before each epoch, with the critic as it then is
    final_gamma: Fraction | None = None  # move --gamma linearly to this over the run; None keeps it fixed
    stagger: bool = False  # cut the first episodes short, to spread out the time limits; sync and async only

    old_spaces: Hidden[bool] = False  # set for weights from version 0.1.0, which read some spaces otherwise
    _given: Hidden[tuple[str, ...]] = field(default=(), repr=False, compare=False)  # the flags that no preset may fill


PRESETS: dict[str, dict[str, Any]] = {
    "discrete": {},
    "continuous": dict(  # lambda can be low because the advantages are recomputed
        total_timesteps=1_000_000, learning_rate=6e-4, gamma=0.99, final_gamma=0.999, gae_lambda=0.75,
        e_policy=8, e_value=8, num_aux_rollouts=8, recompute_adv=True, ent_coef=0.003, init_log_std=-0.7, stagger=True,
        hidden_size=128, activation="relu", layer_norm=True,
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
    ),
}  # fmt: skip

WRAPPERS: list[Callable[[gym.Env], gym.Wrapper]] = []  # yours go here; they apply in training and evaluation
INFO_KEYS: list[str] = []  # numbers from each step's `info` to keep in the rollout, such as "cost"


def check_flags(args: Args) -> None:
    """Refuse flags that do not go together."""
    if args.num_minibatches > args.num_envs:
        raise UsageError(f"--num-minibatches cannot be more than --num-envs: use {args.num_envs} or fewer")


def diagnose(agent: Agent, metrics: dict[str, float], args: Args) -> Iterator[str]:
    """Warnings about flags that run without an error and learn badly."""
    value_loss = metrics.get("losses/value_loss", 0)
    if metrics.get("losses/aux/aux_value_loss", 0) > 100 * args.beta_clone:
        yield "the auxiliary value loss swamps the KL penalty: use --norm-reward or raise --beta-clone"
    if args.clip_vloss and math.sqrt(2 * value_loss) > 30 * args.clip_coef:
        yield "the value clip is far below the scale of the returns: use --no-clip-vloss or --norm-reward"


# ---- Network ---------------------------------------------------------------------------------------------------------


class Agent(nn.Module):
    """Observation -> encoder -> memory, if any -> actor -> the policy and an auxiliary value.

    The true value has a network of its own (`dual`), or reads the actor's output without training it (`detach`).
    Whatever you add to this module is optimised, clipped and saved.
    """

    training_only = ["aux_layer"]  # so that weights can move between this script and one without that layer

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
        critic_inputs = (inputs if args.arch == "dual" else widths[-1]) + self.critic_encoder.size
        critic_hidden = hidden if args.arch == "dual" or args.critic_obs else []
        self.critic, self.arch = make_mlp([critic_inputs, *critic_hidden], args), args.arch
        # Without a CNN or memory there are no weights below the critic, so there is nothing to double.
        is_doubled = args.arch == "dual" and (self.memory or self.encoder.has_cnn)
        self.value_encoder = Encoder(observation_space, args) if is_doubled else None
        self.value_memory = Memory(self.memory.cell.input_size, args.lstm_size) if is_doubled and self.memory else None
        self.policy_layer = init(nn.Linear(widths[-1], self.head.size), gain=0.01)
        self.value_layer = init(nn.Linear(widths[-1], 1), gain=1.0)
        self.aux_layer = init(nn.Linear(widths[-1], 1), gain=1.0)
        self.reward_scaler = RewardScaler(min(args.gamma, 0.99))  # OpenAI's PPG scales with 0.99, whatever --gamma is
        if args.init == "ppg":
            init_ppg(self)

    def values(self, features: Data, obs: Data) -> Data:
        """The critic's outputs by name, from the features that `forward` gives. The rollout records each."""
        x = features["for_critic"] if self.arch == "dual" else features["from_actor"].detach()
        if self.critic_encoder.size:  # --critic-obs joins only here, so that it cannot reach the actor or a memory
            x = torch.cat([x, self.critic_encoder(obs)], -1)
        return {"value": self.value_layer(self.critic(x)).squeeze(-1)}

    def aux_value(self, features: Data) -> Tensor:
        return self.aux_layer(features["from_actor"]).squeeze(-1)

    def forward(self, step: Data) -> tuple[Policy, Data, Data]:
        """The policy and the features, of one step [N, ...] or of many [T, N, ...]; after one, the next state too."""
        features, state = self.perceive(step, self.encoder, self.memory, "policy")
        hidden = self.actor(features)
        if self.value_encoder:
            features, value_state = self.perceive(step, self.value_encoder, self.value_memory, "value")
            state |= value_state
        return self.head(self.policy_layer(hidden), step), {"from_actor": hidden, "for_critic": features}, state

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

    def initial_state(self, num_envs: int) -> Data:
        zeros = self.cell.weight_hh.new_zeros(num_envs, self.size)
        return {"hidden": zeros, "cell": zeros}

    def step(self, x: Tensor, start: Tensor, state: Data) -> tuple[Tensor, Data]:
        keep = ~start.unsqueeze(-1)
        hidden, cell = self.cell(x, (state["hidden"] * keep, state["cell"] * keep))
        return hidden, {"hidden": hidden, "cell": cell}

    def replay(self, xs: Tensor, starts: Tensor, state: Data) -> Tensor:
        if isinstance(self.cell, nn.LSTMCell):  # a tenfold faster form of the loop; remove it if you change `step`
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

    def snapshot(self) -> Data:
        return {"log_probs": self.log_probs}

    def kl_from(self, old: Data) -> Tensor:
        return (old["log_probs"].exp() * (old["log_probs"] - self.log_probs)).sum((-2, -1))


class GaussianHead(nn.Module):
    """For Box actions. The deviation is learned, and the same in every state."""

    def __init__(self, actions: Actions, args: Args) -> None:
        super().__init__()
        self.size, self.momentum = actions.dims, args.action_momentum
        self.log_std = nn.Parameter(torch.full((actions.dims,), float(args.init_log_std)))

    def forward(self, outputs: Tensor, step: Data) -> Gaussian:
        if self.momentum:
            last_action = step["last_action"][..., -self.size :].clamp(-1, 1) * ~step["start"].unsqueeze(-1)
            outputs = outputs + self.momentum * last_action
        return Gaussian(outputs, self.log_std)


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

    def snapshot(self) -> Data:
        return {"mean": self.mean, "log_std": self.log_std.expand_as(self.mean)}

    def kl_from(self, old: Data) -> Tensor:
        log_ratio, z = old["log_std"] - self.log_std, (old["mean"] - self.mean) / self.log_std.exp()
        return (0.5 * (z.square() + (2 * log_ratio).expm1()) - log_ratio).sum(-1)


class MixedHead(nn.Module):
    """For a Dict or Tuple that has both kinds of action."""

    def __init__(self, discrete: CategoricalHead, box: GaussianHead) -> None:
        super().__init__()
        self.discrete, self.box, self.size = discrete, box, discrete.size + box.size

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

    [T + 1, N, ...]  obs, start, last_action, state, value; with --mask-actions, legal [..., K, options]
    [T, N, ...]      action, log_prob, reward, terminated, truncated, valid, next (see `look_ahead`)

    Rewards and observations are raw. `obs` is a dictionary of parts: {"obs": x}, or {"obs/KEY": x, ...} for a Dict.
    With --norm-obs, a part that float32 cannot hold stays float64 until the encoder has standardised it.
    """
    steps = []
    with torch.inference_mode():
        for _ in range(num_steps):
            step: Data = envs.observe() | {"state": state}
            choice, state = compiled(act)(agent, step)
            steps.append(step | choice | envs.step(choice["action"]))
        last_step: Data = envs.observe() | {"state": state}
        _, last_step["features"], _ = agent(last_step)
    rollout = stack([*steps, last_step])
    features = rollout.pop("features")  # acting needs no values, so the critic sees all steps at once
    return with_values(agent, rollout, features), state


@torch.no_grad()
def with_values(agent: Agent, rollout: Data, features: Any = None) -> Data:
    """The rollout with the values of the agent as it is now. Its features, if given, save a forward pass."""
    values = agent.values(agent(rollout)[1] if features is None else features, rollout["obs"])
    return rollout | values | {"next": look_ahead(agent, rollout, values)}


def look_ahead(agent: Agent, rollout: Data, values: Data) -> Data:
    """What each step led to [T, N, ...]: its obs, and the values to bootstrap from. Mostly that is the next row.

    After a termination the values mean nothing, and GAE ignores them.
    """
    ahead = tree_map(lambda x: x[1:], {key: rollout[key] for key in ("obs", "last_action", "state")} | values)
    if "next" in rollout:  # where environments reset at once, `envs.step` gives the final obs
        ahead["obs"] = rollout["next"]["obs"]
    cut = (rollout["truncated"] & rollout["start"][1:]).nonzero(as_tuple=True)  # time limits whose final obs has no row
    if len(cut[0]):
        final: Data = tree_map(lambda x: x[cut], ahead) | {"start": torch.zeros_like(cut[0], dtype=torch.bool)}
        _, features, _ = agent(final)
        ahead |= {name: ahead[name].index_put(cut, x) for name, x in agent.values(features, final["obs"]).items()}
    return ahead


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
        running_sum, sums = self.running_sum, []
        for reward, decay in zip(rewards, self.gamma * ~rollout["start"][:-1], strict=True):
            running_sum = reward.addcmul(decay, running_sum)  # reward + decay * running_sum
            sums.append(running_sum)
        self.running_sum = running_sum
        self.statistics.observe(torch.stack(sums)[rollout["valid"]])
        # A rare reward is many deviations large. Clipping would make all such rewards equal, so widen the scale.
        return rewards / torch.max(self.statistics.std, self.statistics.peak / 10)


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
    ahead = batch.pop("next")  # no loss reads it, so the update need not copy it
    batch["advantage"] = compute_gae(
        rewards, batch["value"], ahead["value"], batch["terminated"], batch["truncated"], args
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
    kept = (x * valid).double()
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
    for_policy, for_value = policy_loss - args.ent_coef * entropy, args.vf_coef * value_loss
    loss = {"policy": for_policy, "value": for_value, "both": for_policy + for_value}[trained]
    charted = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
    charted |= dict(old_approx_kl=-log_ratio, approx_kl=ratio - 1 - log_ratio, clipfrac=ratio != clipped_ratio)
    return loss, charted


def gradient_step(
    loss_function: Callable, agent: Agent, optimizer: torch.optim.Optimizer, batch: Data, args: Args
) -> Data:
    """Descend the mean loss of the valid steps. Returns what to chart, with the `weight` of each step in its mean."""
    loss, charted = loss_function(agent, batch, args)
    weights = batch["valid"] / batch["valid"].sum()
    optimizer.zero_grad()
    (weights * loss).sum().backward()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    grad_norm = clip_grad_norm(parameters, args.max_grad_norm or math.inf)
    optimizer.step()
    return tree_map(Tensor.detach, charted) | {"grad_norm": grad_norm, "weight": weights}


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: Data, rollout: Data, rewards: Tensor, args: Args
) -> dict[str, float]:
    """Train on one rollout. Returns the charted losses, averaged over the gradient steps."""
    epochs = ["both"] * args.e_policy
    if args.e_value != args.e_policy:  # then each epoch trains one of the two, the value first
        epochs = ["value"] * args.e_value + ["policy"] * args.e_policy
    history = []
    for index, trained in enumerate(epochs):
        if args.recompute_adv and index > 0:  # a better critic each epoch carries credit to earlier steps
            batch = make_batch(with_values(agent, rollout), rewards, args)
        epoch = []
        for minibatch in minibatches(batch, args):
            check_signals()
            charted = compiled(gradient_step)(partial(ppo_loss, trained=trained), agent, optimizer, minibatch, args)
            if trained != "value":  # there the ratio is 1, and would water down the KL
                epoch.append(charted)
        history += epoch
        if args.target_kl is not None and mean_losses(epoch).get("losses/approx_kl", 0) > args.target_kl:
            break
    return mean_losses(history)


@torch.no_grad()
def with_old_policy(agent: Agent, batch: Data, args: Args) -> Data:
    """A batch of the buffer, with the policy as it is now. It goes to the device in pieces, as in learning."""
    pieces = []
    for indices in torch.arange(args.num_envs).split(math.ceil(args.num_aux_rollouts / args.n_aux_grad_accum)):
        check_signals()
        policy, _, _ = agent(to_device(select(batch, 1, indices), agent))
        pieces.append(tree_map(Tensor.cpu, policy.snapshot()))
    return batch | {"old_policy": join(pieces)}


def take_trajectories(buffer: list[Data], indices: Tensor, args: Args) -> Data:
    """The buffer's trajectories are numbered through its batches, N to each."""
    batches, envs = indices // args.num_envs, indices % args.num_envs
    return join([select(buffer[i], 1, envs[batches == i]) for i in batches.unique()])


def join(batches: list[Data]) -> Data:
    return tree_map(lambda *parts: torch.cat(parts, 1), *batches)


def aux_loss(agent: Agent, batch: Data, args: Args) -> tuple[Tensor, Data]:
    """The returns are those that were computed for each rollout's first epoch."""
    policy, features, _ = agent(batch)
    kl = policy.kl_from(batch["old_policy"])
    aux_value_loss = 0.5 * (agent.aux_value(features) - batch["return"]).square()
    real_value_loss = 0.5 * (agent.values(features, batch["obs"])["value"] - batch["return"]).square()
    charted = {"aux/kl_loss": kl, "aux/aux_value_loss": aux_value_loss, "aux/real_value_loss": real_value_loss}
    return args.beta_clone * kl + aux_value_loss + real_value_loss, charted


def backpropagate(loss_function: Callable, agent: Agent, batch: Data, args: Args) -> Data:
    """Add the gradient of the weighted loss to the parameters' own. Returns what to chart."""
    loss, charted = loss_function(agent, batch, args)
    (batch["weight"] * loss).sum().backward()
    return tree_map(Tensor.detach, charted) | {"weight": batch["weight"]}


def aux_gradient_step(
    loss_function: Callable, agent: Agent, optimizer: torch.optim.Optimizer, batch: Data, args: Args
) -> list[Data]:
    """`gradient_step` in --n-aux-grad-accum pieces, of which only one is on the device at a time."""
    batch = batch | {"weight": batch["valid"] / batch["valid"].sum()}
    if not args.lstm_size:  # an LSTM needs whole trajectories in each piece too
        batch = tree_map(lambda x: x.flatten(0, 1), batch)
    axis, history = batch["valid"].ndim - 1, []
    optimizer.zero_grad()
    for indices in filter(len, torch.arange(batch["valid"].shape[axis]).tensor_split(args.n_aux_grad_accum)):
        check_signals()
        piece = to_device(select(batch, axis, indices), agent)
        history.append(compiled(backpropagate)(loss_function, agent, piece, args))
    if args.max_grad_norm:
        clip_grad_norm(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    return history


def auxiliary_phase(
    agent: Agent, optimizer: torch.optim.Optimizer, buffer: list[Data], args: Args, show: Callable[[str], None]
) -> dict[str, float]:
    """Train on a policy phase's batches. Returns the charted losses, averaged over the gradient steps."""
    buffer = [with_old_policy(agent, batch, args) for batch in buffer]
    history = []
    for epoch in range(args.e_auxiliary):
        show(f"auxiliary epoch {epoch + 1}/{args.e_auxiliary} ")
        for indices in torch.randperm(len(buffer) * args.num_envs).split(args.num_aux_rollouts):
            minibatch = take_trajectories(buffer, indices, args)
            if minibatch["valid"].any():
                history += aux_gradient_step(aux_loss, agent, optimizer, minibatch, args)
    show("")
    return mean_losses(history)


def to_device(data: Data, agent: Agent) -> Data:
    device = agent.policy_layer.weight.device
    return tree_map(lambda x: x.to(device), data)


def adapt_rate(rate: float, kl: float, target: float) -> float:
    """The next learning rate under --adaptive-kl, by rsl_rl's factors and bounds."""
    if kl > 2 * target:
        return min(rate, max(rate / 1.5, 1e-5))
    if kl < target / 2:
        return max(rate, min(rate * 1.5, 1e-2))
    return rate


def train(args: Args, callback: Callback | None = None) -> dict[str, Any]:
    """Run or continue an experiment and return its summary; with --eval-only, its evaluation."""
    args = replace(args, anneal_lr=False) if args.adaptive_kl else args
    agent = make_agent(args)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)  # OpenAI's PPG keeps Adam's eps
    aux_optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
    checkpoint = Checkpoint(args, agent, optimizer=optimizer, aux_optimizer=aux_optimizer)  # restored, and later saved
    if args.eval_only:
        return evaluate(checkpoint)

    buffer_size = check_room(agent, args, args.n_iteration, "--n-iteration or --num-envs")
    with start_run(checkpoint, callback) as run:
        print(f"  with the auxiliary phase's buffer, {buffer_size / 2**20:,.1f} MiB on the host", flush=True)
        state, settings = agent.initial_state(run.envs.num_envs), optimizer.param_groups[0]
        buffer: list[Data] = []
        while not run.is_finished:  # at --total-timesteps, or when the callback says so
            remaining = 1 - run.global_step / args.total_timesteps
            if args.anneal_lr:
                settings["lr"] = args.learning_rate * remaining
            aux_optimizer.param_groups[0]["lr"] = settings["lr"]
            if args.final_gamma is not None:  # a short horizon learns fast; a long one then heeds distant failures
                args = replace(run.args, gamma=remaining * run.args.gamma + (1 - remaining) * args.final_gamma)
            metrics: dict[str, Any] = {"charts/learning_rate": settings["lr"]}

            with run.timed("time/rollout"):
                rollout, state = collect(agent, run.envs, state, args.num_steps)
            with run.timed("time/update"):
                rewards = learning_rewards(agent, rollout, args)
                batch = make_batch(rollout, rewards, args)
                metrics |= update(agent, optimizer, batch, rollout, rewards, args)
                update_normalizers(agent, batch)  # only now, so that the update saw what acting saw
                buffer.append(tree_map(Tensor.cpu, batch))  # the host has room for a whole policy phase

            # Checkpoints hold the iteration but not the buffer, so after a restart this phase is on time but short.
            is_last = run.global_step + batch["valid"].sum().item() >= args.total_timesteps
            if (run.progress["iteration"] + 1) % args.n_iteration == 0 and not is_last:
                with run.timed("time/auxiliary"):
                    metrics |= auxiliary_phase(agent, aux_optimizer, buffer, args, run.show)
                buffer.clear()

            if args.adaptive_kl and "losses/approx_kl" in metrics:
                settings["lr"] = adapt_rate(settings["lr"], metrics["losses/approx_kl"], args.adaptive_kl)
            metrics |= value_metrics(batch)
            run.warn(diagnose(agent, metrics, args))
            run.record(rollout, metrics)
        return run.finish()


# ==== Plumbing ========================================================================================================
#
# The same in all the scripts; tools/sync.py brings a copy's up to date. The method may use its imports, and:
#
# Flags     Count, Fraction, Range, Free   see Args; also Json, Hidden, and Steps and Interval, which accept 1e6
#           UsageError, EnvError           a mistake in the flags, or by the environment: one message, no traceback
# Data      tree_map(f, data, ...)         f of every tensor; select(data, axis, indices) is index_select of each
#           stack(steps)                   each entry along a new first axis, over the steps that have it
# Layers    init(layer, gain)              orthogonal weights and zero biases
#           clip_grad_norm(params, limit)  nn.utils.clip_grad_norm_, in half the time on small networks
#           Encoder(space, args)           step["obs"] -> [..., .size]: images through a CNN (.has_cnn; IMPALA's has
#                                          Residual blocks), the rest flattened (.has_vectors); with Normalizers.
#                                          It leaves out --critic-obs; with `privileged=True` it takes those alone
#           Actions(space, args)           the .counts of options in its K discrete choices, and its .dims, the D
#                                          entries of its Boxes; .features(action) is [..., .size]
#           replay_lstm(cell, ...)         an LSTMCell's outputs over a sequence, its state zeroed at each start
#           Statistics(size)               the .mean, .std and .peak size of all that you have given to .observe(x)
#           Normalizer(size)               standardises its input, by statistics that only this call moves:
#           update_normalizers(...)        shows an Encoder's the batch's obs, and any other its input in the agent
# Set-up    make_agent(args)               checks the flags, seeds the process, and builds `Agent` on its device
#           take_gpu(index)                makes it the current one, if it works
#           Checkpoint(args, agent, ...)   the agent and anything else with a state_dict, restored from --run-dir
#           evaluate(checkpoint)           what --eval-only does
#           check_room(agent, args, n)     refuses to start if n more rollouts would not fit in the machine
# Run       Callback                       f(global_step, metrics), which follows each iteration; true ends the run
#           start_run(checkpoint, f)       opens the environments and the run folder, and gives `run`:
#           .envs                          an Envs. .observe() gives obs, start, last_action and legal; .step(action)
#                                          gives reward, terminated, truncated, valid and next; .vector is Gymnasium's
#           .record(rollout, metrics)      ends an iteration: moves .global_step and .is_finished, charts and saves
#           .progress                      saved too: "iteration", "recent_returns", and plain values that you add
#           .timed, .warn, .show, .finish  chart a block's time; print each message once; label the bar; wind up
#           compiled(function)             the function; under --compile, as one graph, if it can be captured
#           check_signals()                a safe place to save and exit, if a signal has come (see SIGNALS)
#           mean_losses, value_metrics     gradient steps' results as losses/NAME; the critic's mean and its fit
#           ranks                          the processes that share the run; the statistics above cover them all
#
# `train` is wrapped at the end: it gets its Args with the preset filled in, and leaves the caller's generators alone.

# ruff: noqa: E402, F811
import copy
import ctypes
import errno
import gc
import importlib
import importlib.metadata
import inspect
import io
import itertools
import json
import math
import multiprocessing
import operator
import os
import random
import re
import secrets
import shlex
import signal
import socket
import sys
import tempfile
import textwrap
import threading
import time
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache, partial, reduce, wraps
from pathlib import Path
from statistics import fmean
from types import FunctionType, MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["WRAPPERS", "Args", "UsageError", "load_policy", "parse_args", "train"]

# ---- Reading the flags -----------------------------------------------------------------------------------------------


class UsageError(Exception):
    """A mistake in the request, found before training. The message names the cause and the remedy."""


class EnvError(Exception):
    """The environment broke its contract."""


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = math.inf


def flag_format(name: str, parse: Callable[[str], Any], kind: type) -> Any:
    """Tells tyro how to read a type of flag."""
    return tyro.constructors.PrimitiveConstructorSpec(
        1, name, lambda words: parse(words[0]), lambda x: isinstance(x, kind), lambda x: [json.dumps(x)]
    )


def plain(x: Any, depth: int = 0) -> Any:
    """A flag's value in the types that JSON and checkpoints hold."""
    if depth > 50:
        raise ValueError("it is nested more than 50 deep")
    if isinstance(x, dict):
        return {plain(key): plain(value, depth + 1) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(plain(each, depth + 1) for each in x)
    x = os.fspath(x) if isinstance(x, os.PathLike) else x.tolist() if isinstance(x, np.generic | np.ndarray) else x
    if x is None or type(x) in (bool, int, float, str, list):
        return x
    raise ValueError(f"a {type(x).__name__} cannot be stored with the run")


def parse_json(text: str) -> Any:
    try:
        return plain(json.loads(text))
    except RecursionError:
        raise ValueError("it is nested more than 50 deep") from None


Kind = TypeVar("Kind")
Free = Annotated[Kind, "free"]
Hidden = Annotated[Kind, tyro.conf.Suppress]
Count = Annotated[int, Range(1)]
Fraction = Annotated[float, Range(0, 1)]
Interval = Annotated[int, flag_format("STEPS", lambda text: int(float(text) // 1), int)]
Steps = Annotated[Interval, Range(1)]
Json = Annotated[dict[str, Any], flag_format("JSON", parse_json, dict)]


def flag_marks(name: str) -> list[Any]:
    """All that is nested in a flag's type, such as its Range."""

    def nested(hint: Any) -> list[Any]:
        return [each for part in get_args(hint) for each in (part, *nested(part))]

    return nested(flag_types().get(name))


@cache
def flag_types() -> dict[str, Any]:
    return get_type_hints(Args, globals(), include_extras=True)


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Read the flags. Their defaults come from the run being continued, or else from the preset."""
    with caller_undisturbed():
        args, words = tyro.cli(Args, args=argv), sys.argv if argv is None else argv
        given = tuple(x[2:].partition("=")[0].replace("-", "_") for x in words if x.startswith("--"))
        vars(args)["_given"] = given
        args = tyro.cli(Args, args=argv, default=default_args(args))
    vars(args)["_given"] = (*given, *flag_types().keys() - {"gamma", "final_gamma"})  # a program may yet fix gamma
    return args


def default_args(args: Args) -> Args:
    ranks.connect(args)
    if stored := share_checkpoint(args.run_dir):
        defaults = {name: value for name, value in stored["args"].items() if name in flag_types()}
        if args.eval_only and not defaults.get("eval_episodes"):  # the run skipped its own evaluation
            defaults["eval_episodes"] = Args.eval_episodes
        return Args(**defaults)
    source = share_checkpoint(args.init_from)
    with ranks.together():
        if (preset := args.preset or choose_preset(args)) not in PRESETS:
            raise UsageError(f"there is no --preset {preset}: use one of {', '.join(PRESETS)}")
    defaults = PRESETS[preset] | {"preset": preset}
    for name in ["hidden_size", "mlp_layers", "activation", "layer_norm", "action_momentum"] if source else []:
        if name in flag_types():  # with another value, the weights would not load, or would act otherwise
            defaults[name] = source["args"].get(name, getattr(Args, name))
    if args.hidden_size:  # a flag that is given wins, even over another of the preset's
        defaults.pop("mlp_layers", None)
    if "gamma" in args._given:
        defaults.pop("final_gamma", None)
    return Args(**defaults, old_spaces=bool(source and source["args"].get("old_spaces")))


def note_given_flags(cls: Any) -> None:
    """Keep `_given` true, so that a flag which a program sets to its default still beats the preset."""

    def create(kind: Any, *values: Any, **named: Any) -> Any:
        args, order, names = object.__new__(kind), list(kind.__dataclass_fields__), list(named)
        if "_given" in named:  # a copy: dataclasses.replace passes its changes, then all other flags in their order
            places = [order.index(name) for name in names if name in order]
            names = names[: next(i for i in range(len(names)) if places[i:] == sorted(places[i:]))]
        vars(args)["_given"] = (*order[: len(values)], *names, *named.get("_given", ()))
        return args

    def assign(args: Any, name: str, value: Any) -> None:
        if name != "_given":
            vars(args)["_given"] += (name,) * (name in vars(args))  # the first time, it is only being initialised
            vars(args)[name] = value

    cls.__new__, cls.__setattr__ = staticmethod(create), assign


def resolve(args: Args) -> Args:
    """The Args that the same flags would give on the command line."""
    values = {}
    for name, value in ((name, getattr(args, name)) for name in args.__dataclass_fields__):
        try:
            values[name] = plain(value)
        except ValueError as error:
            raise UsageError(f"--{name.replace('_', '-')} is refused: {error}") from None
        if isinstance(values[name], float) and int in (flag_types().get(name), *flag_marks(name)) and value % 1 == 0:
            values[name] = int(value)
        if any(get_origin(hint) is tuple for hint in (flag_types().get(name), *flag_marks(name))):
            values[name] = tuple(values[name]) if isinstance(values[name], list | tuple) else (values[name],)
        if isinstance(value, dict):  # the environment gets its paths and arrays as they are
            values[name] = {key: x.item() if isinstance(x, np.generic) else x for key, x in value.items()}
    defaults, unchanged = default_args(replace(args, **values)), stored_flags(Args())
    unset = [name for name in unchanged if name not in args._given and plain(values[name]) == unchanged[name]]
    filled = ["old_spaces", *unset] + ["preset"] * (args.preset is None)
    if "gamma" in args._given and "final_gamma" in values.keys() - set(args._given):
        filled.append("final_gamma")
    return replace(args, **values | {name: getattr(defaults, name) for name in filled})


def choose_preset(args: Args) -> str:
    action_space, family = env_spaces(args)[1], env_family(args)
    is_continuous = any(isinstance(part, Box) for _, part in leaves(action_space).values())
    return family if family in PRESETS else "continuous" if is_continuous else "discrete"


def check_ranges(args: Args) -> None:
    for name, value in vars(args).items():
        low, high = astuple(next((mark for mark in flag_marks(name) if isinstance(mark, Range)), Range()))
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, int | float) and not (low <= x <= high and x < math.inf):
                allowed = f"finite and {low} or more" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"--{name.replace('_', '-')} must be {allowed}, not {x}")


# ---- Dictionaries of tensors -----------------------------------------------------------------------------------------


def tree_map(function: Callable[..., Any], data: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
    result = {}
    for key, x in data.items():
        xs = [other[key] for other in others]
        result[key] = tree_map(function, x, *xs) if isinstance(x, dict) else function(x, *xs)
    return result


def select(data: dict[str, Any], axis: int, indices: Tensor) -> dict[str, Any]:
    indices = indices.to(data["valid"].device, non_blocking=True)
    return tree_map(lambda x: x.index_select(axis, indices), data)


def stack(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack each of the first step's entries, over the steps that have it."""
    result = {}
    for key, first in steps[0].items():
        rows = [step[key] for step in steps if key in step]
        # On small tensors, torch.cat takes a quarter of the time of torch.stack.
        result[key] = stack(rows) if isinstance(first, dict) else torch.cat(rows).view(len(rows), *first.shape)
    return result


def mean_losses(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """Over the valid steps of each gradient step, then over those and the ranks, so that every rank sees the same."""
    if not history:
        return {}
    names, weights = [name for name in history[0] if name != "weight"], torch.cat([x["weight"] for x in history], -1)
    columns = [torch.cat([step[name].expand_as(step["weight"]) for step in history], -1) for name in names]
    *sums, total = ranks.sum(torch.stack([*(x * weights for x in columns), weights]).flatten(1).sum(1)).tolist()
    return {f"losses/{name}": x / total for name, x in zip(names, sums, strict=True)}


def value_metrics(batch: dict[str, Any]) -> dict[str, float]:
    x = (torch.stack([batch["value"], batch["return"], batch["return"] - batch["value"]]) * batch["valid"]).double()
    sums = ranks.sum(torch.stack([batch["valid"].expand_as(x), x, x * x]).sum((2, 3)))
    counts, (means, mean_squares) = sums[0], sums[1:] / sums[0]
    table = torch.stack([counts, means, (mean_squares - means * means).clamp(min=0).sqrt()])
    (count, _, _), (value_mean, _, _), (_, spread, error) = table.tolist()
    explained = {"losses/explained_variance": 1 - (error / spread) ** 2} if spread > 1e-5 else {}
    return {"rollout/value_mean": value_mean} | explained if count else {}


# ---- Stock layers ----------------------------------------------------------------------------------------------------

Layer = TypeVar("Layer", bound=nn.Module)


def init(layer: Layer, gain: float = 2**0.5) -> Layer:
    for parameter in layer.parameters():
        nn.init.orthogonal_(parameter, gain) if parameter.ndim > 1 else nn.init.zeros_(parameter)
    return layer


def clip_grad_norm(parameters: Iterable[Tensor], limit: float) -> Tensor:
    grads = [p.grad for p in parameters if p.grad is not None]
    if not grads:
        return torch.zeros(())
    if torch.compiler.is_compiling():  # it cannot fuse the call below
        norm = sum((grad.square().sum() for grad in grads), start=grads[0].new_zeros(())).sqrt()
    else:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    if limit < math.inf:
        torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp_(max=1))
    return norm


class Encoder(nn.Module):
    """Encodes each part of an observation and joins the results into one vector."""

    def __init__(self, space: Space, args: Args, privileged: bool = False) -> None:
        super().__init__()
        parts = observed_parts(space, args)
        if args.encoder not in ("auto", "mlp") and not any(part.is_image for part in parts):
            raise UsageError(f"--encoder {args.encoder} needs an image, and {space} has none: use --encoder auto")
        self.parts, self.size, self.kinds = nn.ModuleDict(), 0, set[str]()
        for part in (part for part in parts if part.is_privileged == privileged):
            if part.is_image:
                self.parts[part.key] = image = ImageEncoder(part, args)
                size, kind = image.size, image.kind
            else:
                self.parts[part.key], size, kind = make_normalizer(part), part.shape[0], "mlp"
            self.size += size
            self.kinds.add(kind)
        self.has_vectors: bool = "mlp" in self.kinds
        self.has_cnn: bool = bool(self.kinds - {"mlp"})

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        encoded = [part(obs[key]) for key, part in self.parts.items()]
        return torch.cat(encoded, -1) if len(encoded) > 1 else encoded[0]


def make_normalizer(part: Part) -> nn.Module:
    dtype = torch.float64 if part.dtype == np.float64 else torch.float32
    return Normalizer(part.shape[-1], dtype) if part.is_standardized else nn.Identity()


class ImageEncoder(nn.Module):
    """[..., height, width, channels] -> [..., size]."""

    def __init__(self, part: Part, args: Args) -> None:
        super().__init__()
        height, width, channels = part.shape
        side = min(height, width)
        self.kind = args.encoder if args.encoder != "auto" else "nature" if side >= 36 else "small"
        if self.kind == "nature" and side < 36:
            raise UsageError(f"--encoder nature needs 36 pixels a side, not {side}: use --encoder small")
        self.is_picture, self.normalizer = bool(part.is_picture), make_normalizer(part)
        self.convs, self.dense = nn.Sequential(*conv_layers(self.kind, channels, side)), nn.Sequential()
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.size = flat = self.convs(torch.zeros(1, channels, height, width)).numel()
        if self.kind != "mlp":
            self.size = args.hidden_size or {"small": 128, "nature": 512, "impala": 256}[self.kind]
            self.dense.extend([init(nn.Linear(flat, self.size)), nn.ReLU(inplace=True)])

    def forward(self, images: Tensor) -> Tensor:
        x = images.float().div_(255) if self.is_picture else self.normalizer(images).float()
        x = self.convs(x.flatten(0, -4).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # in memory, channels stay last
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


def replay_lstm(lstm: nn.LSTMCell, xs: Tensor, starts: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
    inputs = [xs, hidden, cell, lstm.weight_ih, lstm.weight_hh, lstm.bias_ih, lstm.bias_hh]
    return (torch.ops.onefile_rl.lstm if torch.compiler.is_compiling() else fused_lstm)(starts, inputs)


def fused_lstm(starts: Tensor, inputs: list[Tensor]) -> Tensor:
    """One fused call, which cannot zero its state. So each start gets a filler step before it, in which an extra
    input shuts every gate. Off the CPU there is room for the most starts possible, as counting them means waiting."""
    xs, hidden, cell, input_weight, *others = inputs
    rows = torch.arange(len(xs), device=xs.device).unsqueeze(-1) + starts.cumsum(0)
    length = int(rows.max()) + 1 if xs.is_cpu else 2 * len(xs)
    rows, xs = rows.unsqueeze(-1), nn.functional.pad(xs, (0, 1))
    fillers = nn.functional.pad(xs.new_zeros(length, *xs.shape[1:])[..., :-1], (0, 1), value=1.0)
    spread = fillers.scatter(0, rows.expand_as(xs), xs)
    weights = [nn.functional.pad(input_weight, (0, 1), value=-1e6), *others]
    options: Any = dict(has_biases=True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=False)
    outputs = torch.lstm(spread, (hidden[None].contiguous(), cell[None].contiguous()), weights, **options)[0]
    return outputs.gather(0, rows.expand(-1, -1, hidden.shape[-1]))


class Statistics(nn.Module):
    """For each entry of the last axis, of all that every rank has observed. `std` is 1 while nothing varies."""

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.moments = nn.Buffer(torch.zeros(4, size, dtype=torch.float64))  # count, mean, variance, peak
        self.mean, self.std = nn.Buffer(torch.zeros(size, dtype=dtype)), nn.Buffer(torch.ones(size, dtype=dtype))

    @property
    def peak(self) -> Tensor:
        return self.moments[3].to(self.std.dtype)

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        by_rank = self.moments.new_zeros(ranks.size, *self.moments.shape)
        rows = x.reshape(-1, len(self.mean))
        for chunk in filter(len, rows.split(1 + 2**20 // len(self.mean))):  # all in float64 could be huge
            first = chunk[0].double()  # taken off first, or a large offset costs the variance its digits
            variance, mean = torch.var_mean(chunk - first, 0, correction=0)
            moments = torch.stack([torch.full_like(mean, len(chunk)), first + mean, variance, chunk.abs().amax(0)])
            by_rank[ranks.rank] = merge_moments(by_rank[ranks.rank], moments)
        _, mean, variance, _ = self.moments.copy_(reduce(merge_moments, [self.moments, *ranks.sum(by_rank)]))
        self.mean[:], self.std[:] = mean, torch.where(variance == 0, 1, variance.sqrt())


def merge_moments(old: Tensor, new: Tensor) -> Tensor:
    """From differences, where sums of squares would lose a small variance beside a large mean (Chan et al., 1979)."""
    (count, mean, variance, peak), (new_count, new_mean, new_variance, new_peak) = old, new
    share, shift = new_count / (count + new_count).clamp(min=1), new_mean - mean
    variance = (1 - share) * (variance + share * shift * shift) + share * new_variance
    return torch.stack([count + new_count, mean + share * shift, variance, torch.max(peak, new_peak)])


class Normalizer(Statistics):
    """Standardises the last axis, and clips it. It starts with a mean of 0 and a deviation of 1."""

    def forward(self, x: Tensor) -> Tensor:
        buffers: Any = self._buffers  # `self.mean` takes as long to find as to subtract
        return (x - buffers["mean"]).div_(buffers["std"]).clamp_(-10, 10).float()


@torch.no_grad()
def update_normalizers(agent: Agent, batch: dict[str, Any]) -> None:
    """An Encoder's see the observations. It takes a forward pass to find what any others see."""
    waiting = {module for module in agent.modules() if isinstance(module, Normalizer)}

    def observe(normalizer: Any, inputs: tuple[Tensor, ...]) -> None:
        if normalizer in waiting:
            waiting.remove(normalizer)
            normalizer.observe(inputs[0][batch["valid"]])

    for encoder in (module for module in agent.modules() if waiting and isinstance(module, Encoder)):
        for key, part in encoder.parts.items():
            if key in batch["obs"]:
                observe(getattr(part, "normalizer", part), (batch["obs"][key],))
    if waiting:
        with ExitStack() as hooks:
            for normalizer in waiting:
                hooks.enter_context(normalizer.register_forward_pre_hook(observe))
            agent.values(agent(batch)[1], batch["obs"])


# ---- Compiling -------------------------------------------------------------------------------------------------------

COMPILED = ContextVar[Callable[[Callable], Callable]]("compiled", default=lambda function: function)


def compiled(function: Callable) -> Callable:
    return COMPILED.get()(function)


def start_compiling(run: Run, cleanup: ExitStack) -> None:
    register_lstm()
    cleanup.callback(COMPILED.reset, COMPILED.set(cache(partial(Compiled, run))))


def check_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise UsageError("--compile needs a C++ compiler: install g++, name one in CXX, or use --no-compile") from None


def call(function: Callable, arguments: list[Any]) -> Any:
    return function(*arguments)


class Compiled:
    """A function as one graph, or else as it is. In pieces, it could skip `backward` or `step` and say nothing."""

    def __init__(self, run: Run, function: Callable) -> None:
        self.run, self.function, self.calls, self.has_failed = run, function, 0, False
        self.name = getattr(function, "__name__", function)
        self.on_gpu = device_of(run.checkpoint.agent).type == "cuda"
        # torch files its graphs under the code and its name, so each function of each run needs its own.
        self.code = call.__code__.replace(co_name=f"call_{secrets.token_hex(4)}")
        self.traced = torch.compile(FunctionType(self.code, globals()), fullgraph=True, backend=self.build)
        self.shortcuts, self.stand_in = list[tuple[Callable, Callable]](), lru_cache(8)(TracedAdam)
        self.places: dict[Tensor, Tensor] = {}

    def __call__(self, *arguments: Any) -> Any:
        self.calls += 1
        if self.calls > 2 and not self.has_failed:  # so that a mistake shows at once, with a plain traceback
            try:
                given = [self.stand_in(x).refreshed() if isinstance(x, torch.optim.Optimizer) else x for x in arguments]
                return self.run_on_gpu(given) if self.on_gpu else self.run_on_cpu(given)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self.give_up("a Python number or a shape keeps changing; hold a number in a buffer of the agent")
            except torch._dynamo.exc.TorchDynamoException as error:
                self.give_up(str(getattr(error, "inner_exception", error)).strip().partition("\n")[0])
        return self.function(*arguments)

    def give_up(self, reason: str) -> None:
        self.has_failed = True
        self.run.warn([f"--compile cannot capture {self.name}, which runs as without the flag: {reason}"])

    def run_on_cpu(self, arguments: list[Any]) -> Any:
        """torch.compile's own way in takes longer than acting does, so go straight to its guards and its code."""
        for fits, code in self.shortcuts:
            if fits({"function": self.function, "arguments": arguments}):
                return code(self.function, arguments)
        result = self.run_traced(arguments)
        with suppress(AttributeError):  # they are private, and another torch may keep them elsewhere
            entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self.code)
            self.shortcuts = [(x.guard_manager.check, FunctionType(x.code, globals())) for x in entries]
        return result

    def run_on_gpu(self, arguments: list[Any]) -> Any:
        """A CUDA graph adds only to gradients that stay in place, and any next replay overwrites its results."""
        parameters = list(self.run.checkpoint.agent.parameters()) if torch.is_grad_enabled() else []
        for p in [] if any(isinstance(x, TracedAdam) for x in arguments) else parameters:
            p.grad = None if p.grad is None else self.place_for(p).copy_(p.grad)
        torch.compiler.cudagraph_mark_step_begin()
        result = torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, self.run_traced(arguments))
        for p in parameters:
            p.grad = None if p.grad is None else p.grad.clone()
        return result

    def place_for(self, p: Tensor) -> Tensor:
        if p not in self.places:
            torch._dynamo.mark_static_address(self.places.setdefault(p, torch.empty_like(p)))
        return self.places[p]

    def run_traced(self, arguments: list[Any]) -> Any:
        settings = dict(trace_autograd_ops=True, skip_nnmodule_hook_guards=False, record_runtime_overhead=False)
        with torch._dynamo.config.patch(settings | {"trace_numpy": False}):  # it would draw NumPy's noise from torch
            return self.traced(self.function, arguments)

    def build(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable:
        for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if isinstance(x, nn.Parameter) and len(node.users) > 32:
                raise NotImplementedError("it has a long loop, which would take minutes to compile")
            if isinstance(x, Tensor) and (x._backward_hooks or x._post_accumulate_grad_hooks):
                raise NotImplementedError("a parameter has a hook, which the graph would leave out")
        for node in graph.graph.find_nodes(op="call_function", target=nn.functional.linear):
            x, y = node.all_input_nodes[0].meta["example_value"], node.meta["example_value"]
            is_acting = x.is_cpu and y.dtype == torch.float32 and not torch.is_grad_enabled()  # and not in autocast
            if is_acting and x.numel() * y.shape[-1] <= 2**16:
                node.target = small_linear
        graph.recompile()
        if self.run.logs:
            say(f"Compiling {self.name}")
        options = {"triton.cudagraphs" if self.on_gpu else "cpp_wrapper": True, "compile_threads": 1}
        options |= {"cpp.use_decompose_tanh": True, "size_asserts": False}
        options |= {"fallback_random": True}  # the noise that the run would draw without the flag
        result = torch._inductor.compile(graph, inputs, options)
        gc.freeze()  # see `start_run`
        return result


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As loops that the compiler can fuse. For a few rows, a call to the matrix library costs more than its work."""
    return (x.unsqueeze(-2) * weight).sum(-1) + (0 if bias is None else bias)


class TracedAdam:
    """Stands in for Adam or AdamW inside a graph, where their own `step` cannot go. It moves their state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        is_odd = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or is_odd or has_hooks:
            raise torch._dynamo.exc.TorchDynamoException("its optimiser is not a plain Adam or AdamW")
        self.optimizer, self.rates = optimizer, dict[int, Tensor]()

    def refreshed(self) -> TracedAdam:
        """With today's settings. The rates are tensors, so that a new one needs no new graph."""
        self.param_groups: list[Mapping[str, Any]] = []
        for index, group in enumerate(self.optimizer.param_groups):
            params = [p for p in group["params"] if p.requires_grad]  # given a frozen one, torch mixes up the gradients
            states = [self.optimizer.state[p] or self.first_state(p) for p in params]
            if index not in self.rates:
                self.rates[index] = group["params"][0].new_zeros(())
            rate = self.rates[index].fill_(group["lr"])
            for x in [] if rate.is_cpu else [rate, *(x for state in states for x in state.values())]:
                torch._dynamo.mark_static_address(x)  # or a CUDA graph may not change it
            self.param_groups.append(MappingProxyType(group | {"params": params, "lr": rate, "states": states}))
        return self

    def first_state(self, p: Tensor) -> dict[str, Tensor]:
        state = self.optimizer.state[p]
        state.update(step=p.new_zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        return state

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            rate, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
            for p, state in zip(group["params"], group["states"], strict=True):
                if (grad := p.grad) is None:
                    continue
                if decay and group["decoupled_weight_decay"]:
                    p.mul_(1 - rate * decay)
                elif decay:
                    grad = grad + decay * p
                count = state["step"].add_(1).double()
                # 1 - beta**count. The compiler takes an exp once, and would take a power again for every weight.
                fill1, fill2 = (1 - (count * torch.full_like(count, x).log()).exp() for x in (beta1, beta2))
                mean = state["exp_avg"].lerp_(grad, 1 - beta1) / fill1
                square = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2) / fill2
                p.sub_(rate * mean / (square.sqrt() + group["eps"]))


def register_lstm() -> None:
    """As operators that the compiler calls but does not look into, where it would unroll the loop over time."""

    def record(starts: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with torch._C._ForceDispatchKeyGuard(*usual_keys), torch.enable_grad():  # an operator runs below autograd
            inputs = [x.detach().requires_grad_() for x in inputs]
            return fused_lstm(starts, inputs), inputs

    def outputs(starts: Tensor, inputs: list[Tensor]) -> Tensor:
        recorded = record(starts, inputs)
        if starts.is_cpu:  # a CUDA graph may keep no tensor aside, so there `gradients` records again
            tapes[inputs[-1].data_ptr()] = [x.data_ptr() for x in (starts, *inputs)], recorded
        return recorded[0].detach()

    def gradients(grad: Tensor, starts: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        addresses, recorded = tapes.pop(inputs[-1].data_ptr(), ([], ()))
        if addresses != [x.data_ptr() for x in (starts, *inputs)]:
            recorded = record(starts, inputs)
        grads = torch.autograd.grad(recorded[0], recorded[1], grad)
        return [x.clone(memory_format=torch.contiguous_format) for x in grads]

    def keep(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], *inputs[1])

    def differentiate(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
        starts, *inputs = ctx.saved_tensors
        return None, backward(grad, starts, inputs)

    tapes: dict[int, Any] = {}  # each LSTM's latest forward pass, with the addresses of its inputs
    usual_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    forward = torch.library.custom_op("onefile_rl::lstm", outputs, mutates_args=())
    backward = torch.library.custom_op("onefile_rl::lstm_gradients", gradients, mutates_args=())
    forward.register_fake(lambda starts, inputs: inputs[1].new_empty(*starts.shape, inputs[1].shape[-1]))
    backward.register_fake(lambda grad, starts, inputs: [x.new_empty(x.shape) for x in inputs])
    forward.register_autograd(differentiate, setup_context=keep)


# ---- Environments ----------------------------------------------------------------------------------------------------


Array = Any  # of the back end's kind


class Arrays(NamedTuple):
    """A back end's kind of array: NumPy's or, given a device, tensors there. `xp` has what the two libraries share."""

    device: torch.device | None = None

    @property
    def xp(self) -> Any:
        return np if self.device is None else torch

    def copy(self, x: Any, dtype: Any) -> Array:
        """Of an array of any kind. Always a copy, as back ends refill theirs."""
        if self.device is None:
            return np.array(x.numpy(force=True) if isinstance(x, Tensor) else x, dtype, order="C")
        x = x.detach() if isinstance(x, Tensor) else torch.from_numpy(np.array(x, dtype))
        dtype = getattr(torch, np.dtype(dtype).name)
        return x.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def full(self, count: int, value: float, dtype: type) -> Array:
        return self.xp.full((count,), value, dtype=getattr(self.xp, np.dtype(dtype).name), device=self.device)

    def rows(self, rows: Sequence[Array]) -> Array:
        return np.array(rows) if self.device is None else torch.stack(list(rows))


NUMPY = Arrays()


class Episodes(NamedTuple):
    """Those that have ended, as columns."""

    step: np.ndarray  # the last row of each in the rollout; once recorded, the global step
    env: np.ndarray
    score: np.ndarray  # the raw return
    length: np.ndarray
    success: np.ndarray  # or NaN


class Envs:
    """Any back end's vector environment, as tensors on the agent's device. It keeps the episode records.

    Its own work is done in the back end's kind of array. With tensors no step reads a value, so none waits for a GPU.
    """

    def __init__(self, vector: VectorEnv, args: Args, device: torch.device) -> None:
        self.vector, self.args, self.device, self.num_envs = vector, args, device, vector.num_envs
        self.is_same_step = getattr(vector, "metadata", {}).get("autoreset_mode") == AutoresetMode.SAME_STEP
        self.info_keys, self.unseen, self.has_guessed = info_keys(args), set(args.log_info), False

    def reset(self) -> None:
        obs, info = reset_env(self.vector)
        devices = [x.device for _, x in leaves(obs).values() if isinstance(x, Tensor)]
        self.arrays = arrays = Arrays(*devices[:1])
        self.parts = observed_parts(self.vector.single_observation_space, self.args, arrays)
        self.actions = Actions(self.vector.single_action_space, self.args, arrays)
        is_direct = arrays.device is None and self.device.type == "cpu"
        self.tensor: Callable = torch.from_numpy if is_direct else partial(torch.as_tensor, device=self.device)

        self.obs, self.last_action = self.read(obs), self.actions.zeros(self.num_envs).to(self.device)
        self.never, self.missing = arrays.full(self.num_envs, False, bool), arrays.full(self.num_envs, math.nan, float)
        self.start, self.is_resetting = ~self.never, self.never
        self.score, self.length = arrays.full(self.num_envs, 0, float), np.zeros(self.num_envs, int)
        self.lives = self.read_info(info, self.never).get("lives", self.missing)
        self.history, self.logged = list[tuple](), defaultdict[str, list](list)
        self.ignores_mask = not self.args.mask_actions and self.actions.counts and find_mask(self.vector, obs, info)
        self.masks = Masks(self.actions) if self.args.mask_actions else None
        self.is_stuck, self.legal = self.never, dict[str, Tensor]()
        self.read_mask(obs, info)
        self.check_masks()
        self.is_partial = np.zeros(self.num_envs, bool)

    def stagger(self) -> None:
        """Spread the first episodes' ends, so that a rollout holds all stages of the task. They are not recorded."""
        if hasattr(self.vector, "stagger"):
            with torch.inference_mode():
                call_env(self.vector.stagger)
            self.is_partial[:] = True
        elif self.args.stagger and is_guarded(self.vector):
            limit = self.args.env_kwargs.get("max_episode_steps") or env_spec(self.args).max_episode_steps or 0
            cuts = np.arange(self.num_envs) * limit // self.num_envs
            self.vector.set_attr("steps_to_cut", cuts.tolist())  # type: ignore[attr-defined]
            self.is_partial = cuts > 0

    def observe(self) -> dict[str, Any]:
        """What the agent acts on."""
        return {"obs": self.obs, "start": self.tensor(self.start), "last_action": self.last_action, **self.legal}

    def step(self, action: Tensor) -> dict[str, Any]:
        try:
            obs, reward, terminated, truncated, info = call_env(self.vector.step, self.actions.to_env(action))
        except Exception:
            self.check_masks()  # the likelier cause, if there was no legal action to send
            raise
        check_signals()
        arrays, before, self.obs, self.last_action = self.arrays, self.obs, self.read(obs), action
        reward = one_each("reward", reward, float, self.num_envs, arrays)
        terminated = one_each("terminated", terminated, bool, self.num_envs, arrays)
        truncated = one_each("truncated", truncated, bool, self.num_envs, arrays)
        valid, ended = ~self.is_resetting, terminated | truncated
        numbers = self.read_info(info, ended) if info else {}
        guessed = truncated & ~terminated if self.is_same_step and info.get("final_obs") is None else self.never
        self.count(reward, ended, guessed, numbers)
        self.start, self.is_resetting = (ended, self.never) if self.is_same_step else (self.is_resetting, ended)
        self.read_mask(obs, info)

        if self.args.episodic_life:
            lives = self.filled(numbers.get("lives", self.missing), self.lives)
            terminated, self.lives = terminated | valid & (lives < self.lives), lives
        outcome = dict(reward=arrays.copy(reward, np.float32), terminated=terminated, truncated=truncated, valid=valid)
        for key in INFO_KEYS:
            outcome[key] = arrays.copy(self.filled(numbers.get(key, self.missing), 0), np.float32)
        outcome = {key: self.tensor(x) for key, x in outcome.items()}
        if self.is_same_step:
            outcome["next"] = {"obs": self.read_final(info.get("final_obs"), obs, before, ended)}
        return outcome

    def read(self, obs: Any) -> dict[str, Tensor]:
        return {part.key: self.tensor(part.encode(part.find(obs, (self.num_envs,)))) for part in self.parts}

    def read_final(self, final: Any, obs: Any, before: dict[str, Tensor], ended: Array) -> dict[str, Tensor]:
        """The observations that a step led to. Without final ones, those from before the step stand in."""
        if final is None:
            ended = self.tensor(ended)
            return tree_map(lambda old, new: torch.where(for_rows(ended, new), old, new), before, self.obs)
        return {part.key: self.tensor(part.encode(part.with_final(obs, final, ended))) for part in self.parts}

    def read_mask(self, obs: Any, info: dict[str, Any]) -> None:
        if self.masks:
            legal, is_empty = self.masks.read(find_mask(self.vector, obs, info), self.num_envs)
            self.legal, self.is_stuck = {"legal": self.tensor(legal)}, self.is_stuck | is_empty & ~self.is_resetting
            if self.arrays.device is None:  # with tensors, to look now would be to wait: see `check_finite`
                self.check_masks()

    def check_masks(self) -> None:
        if self.masks and self.is_stuck.any():
            raise EnvError("the environment gave an action mask with no legal action, in an episode that has not ended")

    def read_info(self, info: dict[str, Any], ended: Array) -> dict[str, Array]:
        """The entries that are used, each as a number for every environment; NaN for one that gave none."""
        xp, numbers = self.arrays.xp, {}
        for name, x, given in info_entries(info, self.info_keys):
            x = self.read_numbers(x)
            numbers[name] = x if given is None else xp.where(self.arrays.copy(given, bool), x, math.nan)
        if isinstance(final := info.get("final_info"), Mapping):  # the rest may be about the next episode already
            for name, x in self.read_info(dict(final), ended).items():
                numbers[name] = xp.where(ended & ~xp.isnan(x), x, numbers.get(name, self.missing))
        return numbers

    def read_numbers(self, x: Any) -> Array:
        if isinstance(x, list | tuple) or isinstance(x, np.ndarray) and x.dtype.kind not in "biuf":
            x = np.array([as_number(each) for each in getattr(x, "flat", x)])
        if not isinstance(x, np.ndarray | Tensor):
            return self.arrays.full(self.num_envs, as_number(x), float)
        if math.prod(x.shape) not in (1, self.num_envs):
            return self.missing
        return self.arrays.xp.broadcast_to(self.arrays.copy(x, float).reshape(-1), (self.num_envs,))

    def filled(self, x: Array, default: Any) -> Array:
        return self.arrays.xp.where(self.arrays.xp.isnan(x), default, x)

    def count(self, reward: Array, ended: Array, guessed: Array, numbers: dict[str, Array]) -> None:
        where = self.arrays.xp.where
        self.score = where(self.start, reward, self.score + reward)
        self.success = numbers.get("is_success", numbers.get("success", self.missing))
        self.history.append((self.start, ended, guessed, self.score, self.success))
        for name, x in numbers.items():
            if is_within(name, self.args.log_info):
                self.logged[name].append(x if self.is_same_step else where(self.is_resetting, math.nan, x))

    def take_episodes(self) -> Episodes:
        """Those that have ended since the last call, which was at least a step ago."""
        tables = [NUMPY.copy(self.arrays.rows(rows), None) for rows in zip(*self.history, strict=True)]
        self.history.clear()
        start, ended, guessed, score, success = tables
        rows = np.arange(len(start))[:, None]
        length = rows + 1 - np.maximum.accumulate(np.where(start, rows, -self.length))  # since each one's last start
        self.length = length[-1]
        self.has_guessed |= guessed.any()
        if self.is_partial.any():
            ended, self.is_partial = ended & (ended.cumsum(0) > self.is_partial), self.is_partial & ~ended.any(0)
        return Episodes(*(at := ended.nonzero()), score[at], length[at], success[at])  # type: ignore

    def take_logged(self) -> dict[str, tuple[float, float]]:
        """The sum and the count of each number for --log-info, since the last call."""
        xp, sums = self.arrays.xp, {}
        for name, rows in self.logged.items():
            is_given = xp.isfinite(table := self.arrays.rows(rows))
            if count := float(is_given.sum()):
                sums[name] = float(xp.where(is_given, table, 0).sum()), count
        self.logged.clear()
        self.unseen = {key for key in self.unseen if not any(is_within(name, (key,)) for name in sums)}
        return sums

    def notices(self) -> Iterator[str]:
        """For when an episode has ended, as some entries of `info` come only then."""
        if self.has_guessed:
            yield 'there is no info["final_obs"], so a time limit bootstraps from the last observation before it'
        for key in sorted(self.unseen):
            yield f"--log-info {key}: `info` has held no such number so far"

    def check_finite(self, rollout: dict[str, Any], steps: Sequence[object]) -> None:
        """`steps` names the rollout's rows."""
        self.check_masks()
        checked = []
        for obs in [rollout["obs"], rollout["next"]["obs"]] if self.is_same_step else [rollout["obs"]]:
            checked += [(part.describe_nan(), obs[part.key]) for part in self.parts if part.dtype.kind == "f"]
        for what, x in [*checked, ("a NaN or infinite reward", rollout["reward"])]:
            if not math.isfinite(x.sum()) and (rows := x.isfinite().logical_not().nonzero()[:, 0]).numel():
                t = max(0, int(rows[0]) + len(rollout["reward"]) - len(x))  # observations have one more row in front
                raise FloatingPointError(f"the environment gave {what} at step {steps[min(t, len(steps) - 1)]}")


def for_rows(mask: Array, x: Array) -> Array:
    return mask.reshape(-1, *[1] * (x.ndim - 1))


def info_keys(args: Args) -> tuple[str, ...]:
    return "is_success", "success", *["lives"] * args.episodic_life, *INFO_KEYS, *args.log_info


def info_entries(info: Mapping, keys: tuple[str, ...], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Those within `keys`, by names such as a/b. Each comes with Gymnasium's mask of who gave it, or None."""
    for key, x in info.items():
        if is_near(name := f"{prefix}{key}", keys) and not (str(key).startswith("_") and key[1:] in info):
            if isinstance(x, Mapping):
                yield from info_entries(x, keys, f"{name}/")
            elif is_within(name, keys):
                yield name, x, info.get(f"_{key}")


@lru_cache(4096)
def is_within(name: str, keys: tuple[str, ...]) -> bool:
    return any(f"{name}/".startswith(f"{key}/") for key in keys)


@lru_cache(4096)
def is_near(name: str, keys: tuple[str, ...]) -> bool:
    return is_within(name, keys) or any(is_within(key, (name,)) for key in keys)


@lru_cache(256)
def any_is_near(names: tuple, keys: tuple[str, ...]) -> bool:
    return any(is_near(str(name), keys) for name in names)


def as_number(x: Any) -> float:
    """An entry of `info`, or NaN if it is not one number."""
    with suppress(TypeError, ValueError, RuntimeError):
        return np.asarray(x, float).item()
    return math.nan


def one_each(name: str, x: Any, dtype: type, count: int, arrays: Arrays = NUMPY) -> Array:
    try:
        array = arrays.copy(x, dtype)
        return array if array.shape == (count,) else array.reshape(count)
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else textwrap.shorten(repr(x), 100)
        raise EnvError(f"the environment gave {what} as its {name}, which must be one number") from None


ENV_CALLS: list[Callable] = []  # those that have not returned


def call_env(function: Callable, *arguments: Any) -> Any:
    ENV_CALLS.append(function)
    try:
        return function(*arguments)
    except SystemExit as error:  # it must not pass for a finished run
        raise EnvError(f"the environment called sys.exit({error.code!r})") from None
    except (EOFError, ConnectionError) as error:
        if not isinstance(getattr(function, "__self__", None), gym.vector.AsyncVectorEnv):
            raise
        raise EnvError(f"an environment's worker process has ended, with {error!r}") from None
    finally:
        ENV_CALLS.pop()


@torch.inference_mode()  # steps are taken in this mode, and only in it can the tensors that they made be changed
def reset_env(vector: VectorEnv, **options: Any) -> Any:
    return call_env(partial(vector.reset, **options) if options else vector.reset)


class Part:
    """One array of an observation. It is stored as an image [height, width, channels], or else as a vector."""

    def __init__(self, key: str, path: tuple, space: Any, args: Args, arrays: Arrays) -> None:
        self.key, self.path, self.space, self.is_box = key, path, space, isinstance(space, Box)
        self.arrays, self.is_privileged = arrays, bool(path) and str(path[0]) in args.critic_obs
        shape = self.given_shape = space.shape
        self.is_whole = not path and arrays.device is None
        row = image_row_axis(space, args) if self.is_box else None
        self.is_image, self.is_picture = row is not None, False
        self.shape: tuple[int, ...] = (math.prod(shape),)
        if row is not None:
            others = [axis for axis in range(len(shape)) if axis not in (row, row + 1)]
            self.image_axes = row + 1, row + 2  # in a batch
            self.shape = (*shape[row : row + 2], math.prod(shape[axis] for axis in others))
            # Small grids often declare 0 to 255 but hold codes up to 10, so they are not taken for pictures.
            self.is_picture = space.dtype == np.uint8 and space.high.max() == 255 and min(self.shape[:2]) >= 32
        self.is_standardized = args.norm_obs and self.is_box and not self.is_picture
        is_wide = self.is_standardized and not np.can_cast(space.dtype, np.float32) and not args.old_spaces
        is_bytes = self.is_image and space.dtype in (np.uint8, np.bool_)
        self.dtype = np.dtype(np.uint8 if is_bytes else np.float64 if is_wide else np.float32)
        if not self.is_box:
            self.counts = arrays.copy(option_counts(space), int)
            self.first = arrays.copy(np.ravel(getattr(space, "start", 0)), int)
        if isinstance(space, Discrete | MultiDiscrete):
            codes = [(i, *digit) for i, count in enumerate(option_counts(space)) for digit in digits(count, args)]
            columns = [(i, value) for i, (*_, width) in enumerate(codes) for value in range(width)]
            self.entries, self.units, self.widths = arrays.copy(np.transpose(codes), int)
            self.column_digits, self.column_values = arrays.copy(np.transpose(columns), int)
            self.shape = (len(columns),)

    def find(self, obs: Any, batch: tuple[int, ...] = (), is_list: bool = False) -> Array:
        """This part of one observation, or of a batch or list of them, if its shape and type fit the space."""
        is_usual = self.is_whole and type(obs) is np.ndarray and obs.dtype == self.space.dtype
        if is_usual and obs.shape == batch + self.given_shape:
            return obs
        try:
            for key in self.path:
                obs = list(map(operator.itemgetter(key), obs)) if is_list else obs[key]
            obs = torch.stack(obs) if is_list and isinstance(obs[0], Tensor) else obs
            x = obs if self.arrays.device and isinstance(obs, Tensor) else np.asarray(obs)
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise self.misfit("nothing that is an array") from None
        if x.shape != batch + self.given_shape:
            if not batch or x.squeeze().shape != tuple(n for n in batch + self.given_shape if n != 1):
                each = tuple(x.shape[len(batch) :])
                raise self.misfit(f"shape {each}" if x.shape[: len(batch)] == batch else f"a batch {tuple(x.shape)}")
            x = x.reshape(batch + self.given_shape)
        if isinstance(x, np.ndarray) and x.dtype != (dtype := self.space.dtype):
            if not np.can_cast(x.dtype, float if batch else dtype, "same_kind"):
                raise self.misfit(f"{x.dtype} values")
            if not batch and dtype.kind != "f" and (wraps_round := x.astype(dtype) != x).any():
                raise self.misfit(str(x[wraps_round][0]))
        return torch.as_tensor(x, device=self.arrays.device) if self.arrays.device else x

    def with_final(self, obs: Any, final: Any, ended: Array) -> Array:
        """This part of a batch, with the rows that have ended taken from `final`."""
        x = self.find(obs, tuple(ended.shape))
        if not (isinstance(final, np.ndarray) and final.dtype == object):  # a whole batch, whose other rows are stale
            return self.arrays.xp.where(for_rows(ended, x), self.find(final, tuple(ended.shape)), x)
        x, (rows,) = self.arrays.xp.asarray(x, copy=True), NUMPY.copy(ended, bool).nonzero()
        if len(rows):
            x[rows] = self.arrays.xp.asarray(self.find(final[rows].tolist(), rows.shape, is_list=True), dtype=x.dtype)
        return x

    def misfit(self, what: str) -> EnvError:
        space = textwrap.shorten(str(self.space), 200)
        return EnvError(f"the environment gave {what} as its observation ({self.key}), but its space is {space}")

    def describe_nan(self) -> str:
        what = (
            "a NaN or infinite" if self.is_box else f"a value outside {textwrap.shorten(str(self.space), 200)} as its"
        )
        return f"{what} observation ({self.key})"

    def encode(self, x: Array) -> Array:
        """A copy of this part of a batch, as it is stored."""
        arrays = self.arrays
        if self.is_box:
            x = arrays.copy(arrays.xp.moveaxis(x, self.image_axes, (1, 2)) if self.is_image else x, self.dtype)
            return x if x.shape[1:] == self.shape else x.reshape(-1, *self.shape)
        codes = x = x.reshape(-1, len(self.counts))
        choices = arrays.copy(x, int) - self.first
        if not isinstance(self.space, MultiBinary):
            codes = (choices[:, self.entries] // self.units % self.widths)[:, self.column_digits] == self.column_values
        codes, outside = arrays.copy(codes, self.dtype), (choices < 0) | (choices >= self.counts)
        outside |= choices + self.first != x
        if arrays.device:  # to look now would be to wait, so `check_finite` is left to find it
            return codes.masked_fill(outside.any(1, keepdim=True), math.nan)
        if outside.any():
            raise self.misfit(str(x[outside][0]))
        return codes


def image_row_axis(space: Box, args: Args) -> int | None:
    """The axis of an image's height, which that of its width follows; None if it is no image."""
    if len(space.shape) == 3:
        return int(space.shape[0] < space.shape[2])
    sides = [min(pair) for pair in itertools.pairwise(space.shape)]
    if max(sides, default=0) < 32 or args.encoder == "mlp" or args.old_spaces:
        return None
    has_pixels = space.low.min() >= -1 and space.high.max() <= 255  # or it is a table, whose columns differ in scale
    return sides.index(max(sides)) if has_pixels or args.encoder != "auto" else None


def option_counts(space: Any) -> np.ndarray:
    options = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
    return np.full(space.shape, options, int).ravel()


def digits(count: int, args: Args) -> list[tuple[int, int]]:
    """The unit and width of each one-hot code for a choice. A huge one is spelled in base 64, to stay narrow."""
    if count <= 1024 or args.old_spaces:
        return [(1, count)]
    units = itertools.takewhile(lambda unit: unit < count, (64**power for power in itertools.count()))
    return [(unit, min(64, math.ceil(count / unit))) for unit in units]


def leaves(tree: Any, name: str = "obs", path: tuple = ()) -> dict[str, tuple[tuple, Any]]:
    """The parts of a nested space or dictionary by name, each with the keys that lead to it."""
    if not isinstance(tree, Mapping | gym.spaces.Tuple | tuple):
        return {name: (path, tree)}
    result: dict[str, Any] = {}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        result |= leaves(child, f"{name}/{key}".replace(".", ","), (*path, key))  # module names cannot hold dots
    return result


def observed_parts(space: Space, args: Args, arrays: Arrays = NUMPY) -> list[Part]:
    kept = {key: leaf for key, leaf in leaves(space).items() if np.dtype(leaf[1].dtype).kind != "U"}  # no text
    if not (kept and all(isinstance(x, Box | Discrete | MultiDiscrete | MultiBinary) for _, x in kept.values())):
        raise UsageError(f"cannot observe {space}: wrap the environment to turn it into a Box")
    keys = {str(path[0]) for path, _ in kept.values()} if isinstance(space, gym.spaces.Dict) else set()
    if unknown := [key for key in args.critic_obs if key not in keys]:
        remedy = f"its keys are {', '.join(sorted(keys))}" if keys else "it is not a Dict, so leave the flag out"
        raise UsageError(f"--critic-obs {unknown[0]} is not in the observation: {remedy}")
    if keys and keys == set(args.critic_obs):
        raise UsageError("--critic-obs names the whole observation: leave a key for the actor")
    return [Part(key, path, part, args, arrays) for key, (path, part) in kept.items()]


class Actions:
    """An action space as the agent sees it: the index of each discrete choice, then each Box entry from -1 to 1."""

    def __init__(self, space: Space, args: Args, arrays: Arrays = NUMPY) -> None:
        self.space, self.arrays, spaces = space, arrays, list[Any]()
        map_space(spaces.append, space)
        if not (spaces and all(isinstance(x, Box | Discrete | MultiDiscrete | MultiBinary) for x in spaces)):
            raise UsageError(f"cannot act in {space}: wrap it as Box, Discrete, MultiDiscrete or MultiBinary parts")
        self.choices = [x for x in spaces if not isinstance(x, Box)]
        self.counts: list[int] = [count for x in self.choices for count in option_counts(x).tolist()]
        self.dims = sum(x.low.size for x in spaces if isinstance(x, Box))
        self.size = len(self.counts) * max(self.counts, default=0) + self.dims
        if args.mask_actions and not self.counts:
            raise UsageError(f"--mask-actions needs a discrete action, and {space} has none: leave the flag out")
        self.parts, ends = list[ActionPart](), {False: 0, True: len(self.counts)}
        for x in spaces:
            first = ends[is_box := isinstance(x, Box)]
            ends[is_box] += math.prod(x.shape)
            self.parts.append(ActionPart(x, slice(first, ends[is_box]), args, arrays))

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, len(self.counts) + self.dims, dtype=torch.float32 if self.dims else torch.long)

    def features(self, action: Tensor) -> Tensor:
        if not self.counts:
            return action
        indices = action[..., : len(self.counts), None]
        codes = (indices == torch.arange(max(self.counts), device=action.device)).flatten(-2).float()
        return torch.cat([codes, action[..., len(self.counts) :]], -1) if self.dims else codes

    def to_env(self, action: Tensor) -> Any:
        x = action.to(self.arrays.device) if self.arrays.device else action.cpu().numpy()
        if self.space is self.parts[0].space:
            return self.parts[0].to_env(x)
        arrays = (part.to_env(x[:, part.columns]) for part in self.parts)
        return map_space(lambda _: next(arrays), self.space)


def map_space(function: Callable[[Any], Any], space: Any) -> Any:
    """A result for each part, nested as the space is."""
    if isinstance(space, gym.spaces.Dict):
        return {key: map_space(function, part) for key, part in space.items()}
    return tuple(map_space(function, x) for x in space) if isinstance(space, gym.spaces.Tuple) else function(space)


class ActionPart:
    """One array of an action, which is made from some `columns` of the agent's."""

    def __init__(self, space: Any, columns: slice, args: Args, arrays: Arrays) -> None:
        self.space, self.columns, self.arrays, self.is_box = space, columns, arrays, isinstance(space, Box)
        self.shape = -1, *space.shape
        if not self.is_box:
            self.start = arrays.copy(getattr(space, "start", 0), int)
            return
        dtype = space.dtype
        largest = np.finfo(dtype).max.item() if dtype.kind == "f" else np.nextafter(2.0**63, 0)
        low, high = space.low.astype(float).clip(min=-largest), space.high.astype(float).clip(max=largest)
        bounded = (low > -1e30) & (high < 1e30)  # the largest float32 often stands for infinity
        if not (args.old_spaces and dtype.kind != "f"):
            bounded &= space.bounded_below & space.bounded_above
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        centre, radius = (top + bottom) / 2, (top - bottom) / 2
        if not args.old_spaces:  # with one bound, -1 to 1 lies around 0 if it can, and else against that bound
            centre = np.where(bounded, centre, np.clip(0, low + 1, high - 1))
        self.low, self.high, self.centre, self.radius = (arrays.copy(x, float) for x in (low, high, centre, radius))
        self.is_unit = dtype == np.float32 and bool(((low == -1) & (high == 1)).all())
        self.exact_bounds = arrays.copy(space.low, dtype), arrays.copy(space.high, dtype)  # a float rounds huge ones

    def to_env(self, action: Array) -> Array:
        """Only the environment sees a clipped action: learning needs the one that was sampled."""
        arrays, xp, dtype = self.arrays, self.arrays.xp, self.space.dtype
        x = action.reshape(self.shape)
        if not self.is_box:
            return arrays.copy(xp.asarray(x, dtype=xp.int64) + self.start, dtype)
        if self.is_unit and x.dtype == xp.float32:  # the usual case, in two calls for five
            return xp.fmin(xp.fmax(x, self.exact_bounds[0]), self.exact_bounds[1])
        x = xp.fmin(xp.fmax(self.centre + self.radius * x, self.low), self.high)  # unlike clip, legal even from NaN
        return arrays.copy(x, dtype) if dtype.kind == "f" else arrays.copy(x.round(), dtype).clip(*self.exact_bounds)


def find_mask(env: Any, obs: Any, info: dict[str, Any]) -> Callable[[], Any] | None:
    """A function that gives the action mask of an environment, or of a batch of them, if there is one."""
    for place in obs, info:
        if isinstance(place, Mapping) and place.get("action_mask") is not None:
            return partial(place.get, "action_mask")
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) and not hasattr(env, "action_masks"):
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        has_method = all(env.call("has_wrapper_attr", "action_masks"))
        return (lambda: np.fromiter(env.call("action_masks"), object)) if has_method else None
    return method if callable(method := getattr(env, "action_masks", None)) else None


class Masks:
    """A mask has an entry for each option of each choice: joined in one array, or in a tuple or dictionary of them."""

    def __init__(self, actions: Actions) -> None:
        self.space, self.arrays, counts = actions.space, actions.arrays, np.array(actions.counts)
        exists = np.arange(counts.max()) < counts[:, None]
        is_bit = np.concatenate([[isinstance(x, MultiBinary)] * math.prod(x.shape) for x in actions.choices])
        self.size, self.exists = int(counts.sum()), self.arrays.copy(exists, bool)
        self.layouts = {}  # by a mask's size: where each choice ends in it, and the entry of each option, or -1
        for covered in ~is_bit, np.ones_like(is_bit):  # it may leave out the MultiBinary parts
            entries = np.where(kept := exists & covered[:, None], kept.cumsum().reshape(kept.shape) - 1, -1)
            self.layouts[int(kept.sum())] = set(counts[covered].cumsum()), self.arrays.copy(entries, int)

    def join(self, mask: Any, batch: tuple[int, ...] = ()) -> Array:
        """A mask, or a batch of them, as booleans [..., K, options]."""
        is_list = isinstance(mask, list) and all(getattr(row, "ndim", 1) == 1 for row in mask[:1])
        if (is_list or getattr(mask, "dtype", None) == np.object_) and (len(mask),) == batch:  # of single masks
            return self.arrays.rows([self.exists & False if row is None else self.join(row) for row in mask])
        try:
            pieces = [self.arrays.copy(x, np.float32) for x in self.pieces(mask, self.space, batch)]
        except (TypeError, ValueError):
            raise self.misfit("that is not made of arrays") from None
        if odd := [tuple(x.shape) for x in pieces if x.shape[: len(batch)] != batch]:
            raise self.misfit(f"of shape {odd[0]} for {batch[0]} environments")
        sizes = [math.prod(x.shape[len(batch) :]) for x in pieces]
        ends, entries = self.layouts.get(sum(sizes), (set(), self.exists))
        if not sizes or not ends.issuperset(itertools.accumulate(sizes)):
            raise self.misfit(f"of size {' + '.join(map(str, sizes)) or 0}")
        joined = self.arrays.xp.concatenate([x.reshape(*batch, -1) for x in pieces], -1)
        if self.arrays.device is None and not joined.min() >= 0:  # such as one of 0 and -inf, to add to logits
            raise self.misfit(f"that holds {joined.min()}")
        return ((joined > 0)[..., entries] | (entries < 0)) & self.exists

    def pieces(self, mask: Any, space: Any, batch: tuple[int, ...]) -> list[Array]:
        """A mask's arrays, in the order of the action space. As in Gymnasium, None allows all of a part."""
        if isinstance(space, Box) or mask is None and space is None:
            return []
        if mask is None:
            sizes = [option_counts(x).sum() for _, x in leaves(space).values() if not isinstance(x, Box)]
            return [self.arrays.xp.ones((*batch, int(sum(sizes))), device=self.arrays.device)] if sizes else []
        if batch and getattr(mask, "dtype", None) == np.object_:  # as Gymnasium batches a tuple in `info`
            return [np.stack(rows) for rows in zip(*(self.pieces(row, space, ()) for row in mask), strict=True)]
        if isinstance(mask, Mapping) and isinstance(space, gym.spaces.Dict):
            if odd := [key for key in mask if key not in space.keys() and str(key)[1:] not in mask]:  # noqa: SIM118
                raise self.misfit(f"with the key {odd[0]!r}")
            pairs: Iterable = [(mask.get(key), part) for key, part in space.items()]
        elif isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
            parts = list(space) if isinstance(space, gym.spaces.Tuple) else []
            parts = parts if len(parts) == len(mask) else [x for x in parts if not isinstance(x, Box)]
            pairs = zip(mask, parts if len(parts) == len(mask) else itertools.repeat(None), strict=False)
        else:
            return [mask]
        return [piece for each, part in pairs for piece in self.pieces(each, part, batch)]

    def read(self, source: Callable[[], Any] | None, count: int) -> tuple[Array, Array]:
        """The legal options, and which environments have a choice with none. There, all are let through."""
        legal = self.join(take_mask(source), (count,))
        is_empty = ~legal.any(-1)
        return legal | is_empty[..., None] & self.exists, is_empty.any(-1)

    def misfit(self, what: str) -> EnvError:
        needs = f"{textwrap.shorten(str(self.space), 200)} needs {self.size} entries, true for each legal option"
        return EnvError(f"the environment gave an action mask {what}, but {needs}")


def take_mask(source: Callable[[], Any] | None) -> Any:
    if source is None or (mask := call_env(source)) is None:
        places = 'the observation\'s "action_mask", info["action_mask"] or action_masks()'
        raise EnvError(f"--mask-actions is on, but the environment gave no mask in {places}")
    return mask


def env_family(args: Args) -> Literal["gymnasium", "atari", "procgen"]:
    """Import whatever registers the id, and say whose it is."""
    module, _, name = args.env_id.rpartition(":")
    if module and not all(map(str.isidentifier, module.split("."))):
        raise UsageError(f"--env-id {args.env_id} should be module:Id, with a module's name and not its path")
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if module or name not in gym.registry:
        if not module and re.fullmatch(r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0", name):
            return "procgen"
        importlib.import_module(module or "ale_py")
    if args.vectorization == "envpool":
        return "atari" if f"ALE/{name}" in gym.registry else "gymnasium"
    return "atari" if env_spec(args).entry_point == "ale_py.env:AtariEnv" else "gymnasium"


def env_spec(args: Args) -> EnvSpec:
    """As in gym.make, an id without a version means the latest."""
    namespace, name, version = parse_env_id(args.env_id.rpartition(":")[2])
    return gym.spec(get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version))


class Guarded(gym.Wrapper):
    """One environment, checked before Gymnasium batches it: there, a misfit or a varied `info` fails obscurely."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.parts, self.keys = observed_parts(env.observation_space, args), info_keys(args)
        self.masks = Masks(Actions(env.action_space, args)) if args.mask_actions else None
        self.has_ended, self.steps_to_cut = False, 0  # above 0, it is a time limit for this episode alone

    def checked(self, result: Any, method: str, length: int) -> tuple:
        if not isinstance(result, (tuple, list)) or len(result) != length or not isinstance(result[-1], dict):
            raise EnvError(f"the environment's {method} must return {length} things, from observation to info")
        for part in self.parts:
            part.find(result[0])
        entries = info_entries(result[-1], self.keys) if any_is_near(tuple(result[-1]), self.keys) else ()
        return *result[:-1], {name: as_number(x) for name, x, _ in entries}

    def mask_entry(self, obs: Any, info: dict[str, Any], is_final: bool = False) -> dict[str, Any]:
        """Wherever the mask is, it goes on in `info`, in one form. Without the flag, only word of it does."""
        source = find_mask(self.env, obs, info)
        if not self.masks:
            return {"action_mask": True} if source else {}
        mask = np.ones(self.masks.size) if is_final else take_mask(source)
        if not (type(mask) is np.ndarray and mask.shape == (self.masks.size,) and mask.dtype.kind in "biuf"):
            mask = self.masks.join(mask)[self.masks.exists]  # slow, so the usual form waits for the batch's one call
        return {"action_mask": mask.astype(np.float32)}

    def reset(self, **options: Any) -> Any:
        obs, info = self.checked(result := call_env(partial(self.env.reset, **options)), "reset", 2)
        self.has_ended = False
        return obs, info | self.mask_entry(obs, result[-1])

    def step(self, action: Any) -> Any:
        if self.has_ended:  # for an async worker: Gymnasium's own would still spend this step after a `reset`
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        obs, reward, terminated, truncated, info = self.checked(result := call_env(self.env.step, action), "step", 5)
        if not isinstance(reward, float) and type(reward) is not int:
            reward = one_each("reward", reward, float, 1).item()
        if not isinstance(terminated, bool) or not isinstance(truncated, bool):
            terminated = one_each("terminated", terminated, bool, 1).item()
            truncated = one_each("truncated", truncated, bool, 1).item()
        truncated = truncated or self.steps_to_cut == 1
        self.has_ended = terminated or truncated
        self.steps_to_cut = 0 if self.has_ended else self.steps_to_cut - 1
        if self.masks:
            info |= self.mask_entry(obs, result[-1], is_final=self.has_ended)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        close_or_warn(self.env)  # each on its own, so that one failure leaves no other open


def is_guarded(vector: Any) -> bool:
    """Whether it holds `Guarded` environments. An id's own vector environment may be of the same class, and not."""
    is_stock = type(vector) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
    return is_stock and all(vector.call("has_wrapper_attr", "steps_to_cut"))


def close_or_warn(env: Any) -> None:
    try:
        call_env(env.close)
    except Exception as error:
        warnings.warn(f"the environment's close() failed, and is ignored: {error!r}", stacklevel=1)


def make_env(args: Args, seed: int, kwargs: dict[str, Any], parent: int) -> gym.Env:
    if os.getpid() != parent:  # a worker starts with its parent's generators, and a thread pool that would deadlock
        torch.set_num_threads(1)
        seed_generators(*seed_stream(args, f"worker {seed}", 1))
    env = gym.make(args.env_id, **{"disable_env_checker": True} | kwargs)  # ours checks every step, not the first
    return Guarded(reduce(lambda inner, wrapper: wrapper(inner), WRAPPERS, env), args)


def make_envs(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> VectorEnv:
    """One environment for each seed, seeded."""
    family, needs_python = env_family(args), WRAPPERS or args.vectorization in ("sync", "async")
    if (family != "gymnasium" or args.vectorization == "envpool") and needs_python:
        raise UsageError(f"{args.env_id} is vectorised in C++ here: use no WRAPPERS, nor --vectorization sync or async")
    if family == "procgen" or args.vectorization == "envpool":
        return make_envpool(args, seeds, kwargs)
    if family == "atari":
        return make_atari(args, seeds, kwargs)
    if is_simulator(args):
        (envs := make_simulator(args, len(seeds), kwargs)).reset(seed=seeds[0])
        return envs
    if not needs_python and env_spec(args).vector_entry_point:
        with suppress(TypeError, UsageError):  # it may take fewer arguments than the single one, or reset otherwise
            (envs := make_native(args, len(seeds), kwargs)).reset(seed=seeds[0])
            return envs
    makers: Any = [partial(make_env, args, seed, kwargs, os.getpid()) for seed in seeds]
    with ExitStack() as on_failure:
        if args.vectorization == "async":
            # Gymnasium would print a worker's traceback before our one message.
            warnings.filterwarnings("ignore", r"(?s).*(Received the following error|EnvError: |Raising the last exc)")
            # Forked workers inherit our signal handlers, so Ctrl-C spares them. Text cannot share memory.
            context = "fork" if sys.platform == "linux" else None
            envs = gym.vector.AsyncVectorEnv(makers, shared_memory=False, context=context, autoreset_mode="Disabled")
            on_failure.callback(close_envs, envs)
        else:
            makers = [lambda make=make: on_failure.enter_context(make()) for make in makers]
            envs = gym.vector.SyncVectorEnv(makers, copy=False)
        envs.reset(seed=seeds)  # type: ignore[arg-type]
        on_failure.pop_all()
    return envs


def make_native(args: Args, count: int, kwargs: dict[str, Any]) -> VectorEnv:
    warnings.filterwarnings("ignore", ".*The VectorEnv .*AutoresetMode")  # it would come before our one message
    envs = gym.make_vec(args.env_id, count, **kwargs)
    if (mode := envs.metadata.get("autoreset_mode")) not in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        fault = f'its metadata["autoreset_mode"] is {mode!r}: declare AutoresetMode.NEXT_STEP or SAME_STEP'
    elif envs.num_envs != count:
        fault = f"it made {envs.num_envs} environments for num_envs={count}: have it make that many"
    else:
        return envs
    close_or_warn(envs)
    raise UsageError(f"cannot step {args.env_id}, as {fault}")


def is_simulator(args: Args) -> bool:
    """An id that comes only as a batch. Some can start only once in a process, so `train` keeps its own to the end."""
    is_gymnasium = env_family(args) == "gymnasium" and args.vectorization != "envpool"
    return is_gymnasium and env_spec(args).entry_point is None


KEPT = ContextVar[list[VectorEnv]]("kept")  # while `train` runs: its simulator, once that is made
STARTED: set[str] = set()  # the ids of the simulators that this process has made


@contextmanager
def keeping_simulator() -> Iterator[None]:
    token = KEPT.set(kept := list[VectorEnv]())
    try:
        yield
    finally:
        KEPT.reset(token)
        for simulator in kept:
            close_envs(simulator)


def make_simulator(args: Args, count: int, kwargs: dict[str, Any]) -> VectorEnv:
    if WRAPPERS or args.vectorization != "auto":
        raise UsageError(f"{args.env_id} comes only as a batch: use no WRAPPERS, nor --vectorization sync or async")
    maker: Any = (spec := env_spec(args)).vector_entry_point
    with suppress(ValueError):  # a class in C may have no signature
        parameters = inspect.signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters
        if "device" in parameters.keys() - spec.kwargs.keys():
            has_gpu = args.cuda and torch.cuda.is_available()
            kwargs = {"device": f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu"} | kwargs
    try:
        envs = make_native(args, count, kwargs)
    except Exception as error:
        if args.env_id not in STARTED or isinstance(error, UsageError | TypeError):
            raise
        remedy = "if it starts only once in a process, give --preset, and evaluate later (--eval-only --capture-video)"
        raise UsageError(f"{args.env_id} has started before, and now fails with {error!r}: {remedy}") from error
    STARTED.add(args.env_id)
    return envs


def make_atari(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> VectorEnv:
    """ALE's own vector environment: 4 frames a step, 84 x 84 grey, 4 stacked, whole games, raw scores."""
    from ale_py.vector_env import AtariVectorEnv

    spec = env_spec(args)
    registered = dict(repeat_action_probability=0.25, max_episode_steps=spec.max_episode_steps) | spec.kwargs
    implied = ("frameskip", 1), ("obs_type", "rgb"), ("obs_type", "grayscale"), ("render_mode", "rgb_array")
    registered = {key: x for key, x in registered.items() if x is not None and (key, x) not in implied}
    if not isinstance(registered.get("frameskip", 4), int):
        raise UsageError(f"{args.env_id} skips frames at random: use an ALE/...-v5 or NoFrameskip-v4 id")
    if args.old_spaces:
        registered = {key: registered[key] for key in ("game", "repeat_action_probability")}
    known = {*inspect.signature(AtariVectorEnv).parameters, "max_episode_steps"} - BACK_END_OPTIONS
    if odd := sorted(registered.keys() - known) + [
        wrapper.name for wrapper in spec.additional_wrappers if not args.old_spaces
    ]:
        raise UsageError(f"{args.env_id} is registered with {odd[0]}, which ALE's vector environment lacks: remove it")
    kwargs = registered | dict(reward_clipping=False) | kwargs
    if "max_episode_steps" in kwargs:
        kwargs["max_num_frames_per_episode"] = kwargs.pop("max_episode_steps") * kwargs.get("frameskip", 4)
    envs = AtariVectorEnv(num_envs=len(seeds), num_threads=min(len(seeds), thread_share(args)), **kwargs)
    envs.reset(seed=np.array(seeds))
    return envs


# Of ALE and EnvPool. They would change what a step or an episode means.
BACK_END_OPTIONS = {"episodic_life", "life_loss_info", "reward_clip", "reward_clipping", "autoreset_mode", "batch_size"}


def make_envpool(args: Args, seeds: list[int], kwargs: dict[str, Any]) -> Any:
    import envpool

    if args.env_id not in envpool.list_all_envs():
        raise UsageError(f"EnvPool has no {args.env_id}: see envpool.list_all_envs(); Atari's ids are like Pong-v5")
    if env_family(args) == "procgen" and "max_episode_steps" in kwargs:
        raise UsageError("Procgen cannot shorten its episodes: remove max_episode_steps from --env-kwargs")
    threads = min(len(seeds), thread_share(args))
    return envpool.make_gymnasium(args.env_id, num_envs=len(seeds), seed=seeds, num_threads=threads, **kwargs)


@contextmanager
def open_envs(args: Args, seeds: list[int], is_apart: bool = False, **kwargs: Any) -> Iterator[VectorEnv]:
    """The simulator that is kept, whatever its size, unless they must be apart from it; or else new environments."""
    if (kept := KEPT.get([])) and (args.eval_only or not (kwargs or is_apart)):
        reset_env(kept[0], seed=seeds[0])
        yield kept[0]
        return
    envs = call_env(make_envs, args, seeds, args.env_kwargs | kwargs)
    try:
        yield envs
    finally:
        close_envs(envs)


def close_envs(envs: VectorEnv) -> None:
    workers = getattr(envs, "processes", [])
    if not getattr(envs, "closed", False):
        with warnings.catch_warnings(action="ignore") if workers else nullcontext():  # each worker warns for itself
            close_or_warn(envs)
    for worker in workers:
        worker.kill()
    envs.closed = True


def open_for_spaces(args: Args) -> Any:
    """A simulator is made at its full size, as the one that `train` goes on to use."""
    if not is_simulator(args) or (kept := KEPT.get(None)) is None:
        return open_envs(args, [0])
    if not kept:
        seed_generators(*seed_stream(args, f"simulator {ranks.rank}", 1))  # for what it draws as it is built
        count, kwargs = args.num_envs // ranks.size, args.env_kwargs
        if args.eval_only:
            count = count_side_by_side(args, args.eval_episodes or 1) if evaluates_apart(args) else count
            kwargs = kwargs | args.eval_env_kwargs | ({"render_mode": "rgb_array"} if args.capture_video else {})
        kept.append(call_env(make_simulator, args, count, kwargs))
    return nullcontext(kept[0])


def env_spaces(args: Args, keep: bool = False, is_apart: bool = False) -> tuple[Space, Space]:
    """The observation and action spaces. A bad id or argument, or a missing package, shows up here."""
    for flag, kwargs in ("--env-kwargs", args.env_kwargs), ("--eval-env-kwargs", args.eval_env_kwargs):
        if not isinstance(kwargs, dict):
            raise UsageError(f"""{flag} must be a JSON object, such as '{{"max_episode_steps": 200}}'""")
    if not (isinstance(limit := args.env_kwargs.get("max_episode_steps", 1), int) and limit > 0):
        raise UsageError(f"max_episode_steps in --env-kwargs must be a whole number above 0, not {limit!r}")
    try:
        is_native = call_env(env_family, args) != "gymnasium" or args.vectorization == "envpool"
        if is_native and (ours := sorted(BACK_END_OPTIONS & args.env_kwargs.keys())):
            raise UsageError(f"--env-kwargs cannot set {ours[0]}: see --episodic-life and --clip-reward")
        with open_for_spaces(args) if keep else open_envs(args, [0], is_apart) as envs:
            return envs.single_observation_space, envs.single_action_space
    except EnvError as error:
        raise UsageError(f"{error}: correct {args.env_id}, or wrap it") from None
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        remedy = "Install it: the extras are '.[mujoco]', '.[box2d]' and '.[envpool]'; Procgen also needs Qt 5"
        raise UsageError(f"--env-id {args.env_id} needs something that is missing: {error}\n{remedy}") from error
    except gym.error.Error as error:
        raise UsageError(f"--env-id {args.env_id}: {error}\nFor a package's own ids, use module:Id") from error
    except TypeError as error:
        if args.env_kwargs and "argument" in str(error):
            raise UsageError(f"{args.env_id} refuses these --env-kwargs: {error}") from error
        raise


# ---- The process -----------------------------------------------------------------------------------------------------


class OneRank:
    """The processes that share a run. A script that runs as several defines `Ranks`, like this, above the fence."""

    rank, size, local_size, launcher = 0, 1, 1, ["python"]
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


def make_agent(args: Args) -> Agent:
    names = re.findall(r"(?m)^(?:def|class) (\w+)", Path(__file__).read_text("utf-8"))
    if twice := [name for name in names if names.count(name) > 1]:  # the plumbing's would silently replace yours
        raise UsageError(f"{twice[0]} is defined twice in {Path(__file__).name}: give yours another name")
    check_ranges(args)
    check_flags(args)
    if args.eval_interval and not (args.eval_episodes or args.eval_only):
        raise UsageError("--eval-interval needs episodes to play: raise --eval-episodes, or use --eval-interval 0")
    if args.compile and not args.eval_only:
        check_compiler()
    device = take_gpu(None) if args.cuda and torch.cuda.is_available() else torch.device("cpu")
    spaces = env_spaces(args, keep=True)
    seed_generators(*seed_stream(args, "agent", 1))
    torch.set_num_threads(1)  # orthogonal weights depend on the thread count
    agent: Any = Agent(*spaces, args)
    agent.env_spaces = spaces
    if args.num_threads or not is_small(agent, args):
        asked = re.match(r"[1-9]\d*", os.environ.get("OMP_NUM_THREADS", ""))
        torch.set_num_threads(args.num_threads or min(thread_share(args), int(asked[0]) if asked else sys.maxsize))
    reuse_freed_memory()
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if args.cuda and device.type == "cpu" and torch.cuda.device_count() and ranks.rank == 0:
        print("Warning: torch counts a GPU but cannot use it, so this runs on the CPU: see its driver", file=sys.stderr)
    return agent.to(device)


def is_small(agent: nn.Module, args: Args) -> bool:
    """Whether its time goes on PyTorch's cost for each call, and not on arithmetic."""
    size = sum(p.numel() for p in agent.parameters())
    return size <= 500_000 and size * args.num_envs * args.num_steps <= 5e8


def take_gpu(index: int | None) -> torch.device:
    try:
        torch.cuda.set_device(torch.cuda.current_device() if index is None else index)
        (torch.ones(1, device="cuda") + 1).item()
    except Exception as error:  # its type depends on the build of torch
        raise UsageError(f"the GPU cannot be used ({error}): check its driver, or use --no-cuda") from error
    return torch.device("cuda")


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def check_room(agent: Any, args: Args, kept: int = 0, flags: str = "--num-envs or --num-steps") -> int:
    """About how many bytes the rollouts take, if the machine has them: the last, the new one twice, and `kept` more."""
    step = sum(math.prod(part.shape) * part.dtype.itemsize for part in observed_parts(agent.env_spaces[0], args))
    step += sum(x.nbytes for _, x in leaves(agent.initial_state(1)).values()) + 32
    size = int((3 + kept) * (args.num_steps + 1) * args.num_envs * step * ranks.local_size / ranks.size)
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if size > min(room, container_limit("memory.max", "memory.limit_in_bytes")):
        raise UsageError(f"{size / 2**30:,.0f} GiB of buffers do not fit in memory: lower {flags}")
    return size


def thread_share(args: Args) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = math.ceil(min(cores, container_limit("cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")))
    return max(1, args.num_threads or cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def container_limit(*files: str, root: Path = Path("/")) -> float:
    """The tightest limit of our control groups and their parents. Two numbers, or two files, are a quota and period."""
    limits, membership = [math.inf], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        for group, names in itertools.product([Path(path), *Path(path).parents], files):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit, *period = map(int, " ".join((folder / name).read_text() for name in names.split()).split())
                limits.append(limit / math.prod(period) if limit > 0 else math.inf)
    return min(limits)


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


@contextmanager
def caller_undisturbed() -> Iterator[None]:
    with ExitStack() as cleanup:
        cleanup.callback(set_generators, get_generators())
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        yield


def reuse_freed_memory() -> None:
    """By default glibc gives a CNN's activations back to the system after every step, only to fault them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD


SIGNALS: list[int] = []  # those received; they are acted on between steps, where the state is whole


def check_signals() -> None:
    if SIGNALS:
        raise SystemExit(128 + SIGNALS[0])


def catch_signals(cleanup: ExitStack, saves: list[Callable[[], None]]) -> None:
    def note(number: int, frame: Any) -> None:
        SIGNALS.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C stops at once

    def watch() -> None:
        """An environment that hangs in C lets no handler run, so the signal also reaches this thread, by a socket."""
        number = next((byte[0] for byte in iter(partial(receiver.recv, 1), b"") if byte[0] in numbers), 0)
        while number and not is_over.wait(8 if ranks.rank else 5):  # rank 0 saves before the others go
            if ENV_CALLS or ranks.size > 1:  # another rank's hang holds this one in a collective
                for save in saves:
                    save()
                if number == signal.SIGINT and __name__ != "__main__":  # spare a notebook; a second Ctrl-C stops
                    return
                for worker in multiprocessing.active_children():
                    worker.kill()
                os._exit(128 + number)

    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        return
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
    numbers = [x for x in numbers if x.name != "SIGHUP" or signal.getsignal(x) != signal.SIG_IGN]  # as under nohup
    cleanup.callback(SIGNALS.clear)
    for number in numbers:
        cleanup.callback(signal.signal, number, signal.signal(number, note))
    (receiver, sender), is_over = socket.socketpair(), threading.Event()
    cleanup.enter_context(receiver)
    cleanup.enter_context(sender).setblocking(False)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    cleanup.callback(watcher.join)  # it holds tensors, and freeing one while Python exits aborts the process
    cleanup.callback(sender.shutdown, socket.SHUT_WR)
    cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
    cleanup.callback(is_over.set)
    if hasattr(os, "register_at_fork"):  # a child's signals are not ours
        os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))


# ---- Checkpoints -----------------------------------------------------------------------------------------------------

FORMAT = 2  # of checkpoint.pt


class Checkpoint:
    """All that a run saves. Making one restores the parts from --run-dir, or the agent from --init-from."""

    def __init__(self, args: Args, agent: Agent, **parts: Any) -> None:
        self.args, self.agent, self.parts, self.global_step = args, agent, parts, 0
        self.progress: dict[str, Any] = dict(iteration=0, seconds=0.0, episodes=0, recent_returns=[])
        self.progress |= dict(id=secrets.token_hex(4), script=Path(__file__).name)
        name = re.sub(r"[^A-Za-z0-9_]", "-", f"{args.env_id[:60]}__{args.exp_name[:60]}__{args.seed}")
        self.folder = Path(args.run_dir or f"runs/{name}__{int(time.time())}__{self.progress['id']}")
        self.own_flags: dict[str, Any] = {}  # those that the run was last trained with
        self.is_altered = False  # whether this script makes the stored weights act otherwise
        if stored := share_checkpoint(args.run_dir):
            self.restore(stored)
        elif args.eval_only:
            raise UsageError(f"no checkpoint.pt in {args.run_dir}: --eval-only needs the --run-dir of a run")
        elif args.init_from is not None:
            load_weights(agent, share_checkpoint(args.init_from), args.init_from)

    def restore(self, stored: dict[str, Any]) -> None:
        if stored.get("is_best") and not self.args.eval_only:
            raise UsageError(f"{self.folder} is a run's best agent: continue the folder above it, or use --init-from")
        with ranks.together():
            if ranks.rank == 0:
                check_same_experiment(self.args, stored)
        load_weights(self.agent, stored, self.args.run_dir)
        for name, part in {} if self.args.eval_only else self.parts.items():
            part.load_state_dict(stored[name])
        set_generators(stored["generators"])
        self.global_step, self.progress, self.own_flags = stored["global_step"], stored["progress"], stored["args"]
        spent = min(self.global_step, stored["args"]["total_timesteps"])  # the folder must not claim a smaller budget
        self.args = replace(self.args, total_timesteps=max(self.args.total_timesteps, spent))
        self.note_new_budget(stored)
        if stored["format"] < FORMAT:  # the script that started the run cannot read what we will save
            self.progress["script"] = f"{Path(__file__).stem}_format_{FORMAT}.py"
        self.is_altered = acts_otherwise(self.agent, self.args, stored)
        if self.is_altered:  # nor would it act rightly on it
            if ranks.rank == 0:
                print(f"Warning: these weights act otherwise here than in {self.progress['script']}", file=sys.stderr)
            self.progress["script"] = f"{Path(__file__).stem}_edit_{zlib.crc32(Path(__file__).read_bytes())}.py"

    def note_new_budget(self, stored: dict[str, Any]) -> None:
        """A run with a schedule that changes its budget is not the run that had it from the start."""
        args, earlier = self.args, stored["args"]["total_timesteps"]
        has_schedule = args.anneal_lr or getattr(args, "final_gamma", None) is not None
        if has_schedule and self.global_step and args.total_timesteps != earlier and not args.eval_only:
            self.progress["earlier_budgets"] = [*self.progress.get("earlier_budgets", []), earlier]
            old = next((part["param_groups"][0]["lr"] for part in optimizer_states(stored)), math.nan)
            new = args.learning_rate * max(0, 1 - self.global_step / args.total_timesteps)
            if ranks.rank == 0 and args.anneal_lr:
                print(f"Note: the budget was {earlier:,}, so the annealed rate now goes from {old:.3g} to {new:.3g}.")

    def save(self, is_best: bool = False) -> None:
        agent, parts = self.agent, {} if is_best else self.parts
        if any(x.isnan().any() for x in agent.buffers()) or not all(x.isfinite().all() for x in agent.parameters()):
            raise FloatingPointError(f"the weights are NaN or infinite at step {self.global_step}")
        stored = {name: part.state_dict() for name, part in ({"agent": agent} | parts).items()}
        stored |= dict(format=FORMAT, global_step=self.global_step, progress=self.progress, is_best=is_best)
        stored |= dict(args=stored_flags(self.args), generators=get_generators(), training_only=training_only(agent))
        stored |= describe_policy(agent, self.args)
        torch.save(stored, data := io.BytesIO())
        torch.load(io.BytesIO(data.getvalue()), "cpu")  # a NumPy number, say, saves well and then will not load
        write_atomically(self.folder / ("best/checkpoint.pt" if is_best else "checkpoint.pt"), data.getvalue())


def stored_flags(args: Args) -> dict[str, Any]:
    names = [name for name in args.__dataclass_fields__ if name not in ("eval_only", "_given")]
    return {name: plain(getattr(args, name)) for name in names}


def optimizer_states(stored: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in stored.values() if isinstance(part, dict) and "param_groups" in part]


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


def share_checkpoint(folder: str | None) -> dict[str, Any]:
    """Rank 0 reads for all, so that other machines need not share its disk."""
    with ranks.together():
        stored = read_checkpoint(folder) if ranks.rank == 0 else {}
    return ranks.broadcast(stored)


def read_checkpoint(folder: str | None) -> dict[str, Any]:
    """The folder's checkpoint in today's layout, or an empty dict if it has none."""
    if folder is None or not os.path.exists(path := Path(folder, "checkpoint.pt")):
        return {}
    try:
        data = path.read_bytes()  # in one read, as a live run may replace it
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError("wrong checksum")
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if stored["format"] <= FORMAT:
            stored = from_format_1(stored) if stored["format"] == 1 else stored
            return stored | {key: stored[key] for key in ("agent", "args", "progress")}  # or it is not ours
    except Exception as error:  # damage shows up as almost any type of error
        raise UsageError(f"cannot read {path} ({error}): restore a backup, or use another folder") from error
    raise UsageError(f"{path} has the newer format {stored['format']}: run the script that is stored beside it")


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had other names in the same order, sums for statistics, and one more, untrained, input to each LSTM."""
    weights, optimizers = stored["agent"], optimizer_states(stored)
    for index, key in enumerate(key for key in list(weights) if not key.endswith((".sums", ".mean", ".std"))):
        if key.endswith("lstm.weight_ih_l0"):
            for state in (optimizer["state"].get(index, {}) for optimizer in optimizers):
                state |= {name: x[:, :-1].contiguous() for name, x in state.items() if x.shape == weights[key].shape}
            weights[key] = weights[key][:, :-1]
    for key in [key for key in weights if key.endswith(".sums")]:
        (count, total, _), std = weights.pop(key), weights[key.removesuffix("sums") + "std"].double()
        moments = [count, total / count.clamp(min=1), std.square() * (count > 0), torch.zeros_like(count)]
        weights[key.removesuffix("sums") + "moments"] = torch.stack(moments)
    renames = {r"core\.lstm\.(\w+)_l0": r"memory.cell.\1", "^return_scale": "reward_scaler.statistics"}
    renames |= {r"^(actor|critic)\.first": r"\1.0", r"^(actor|critic)\.second": r"\1.2"}
    for old, new in renames.items():
        weights = {re.sub(old, new, key): x for key, x in weights.items()}
    return stored | {"agent": weights, "args": stored["args"] | {"old_spaces": True}, "training_only": ["aux_layer"]}


def check_same_experiment(args: Args, stored: dict[str, Any]) -> None:
    flags, script = stored["args"], Path(args.run_dir or "", stored["progress"]["script"])
    is_same_script = script.exists() and script.read_bytes() == Path(__file__).read_bytes()
    if flags.keys() - vars(args).keys() and not (is_same_script or args.eval_only):
        raise UsageError(f"a script with other flags started this run: continue it with {script}")
    for name, value in vars(args).items():
        if "free" not in flag_marks(name) and name in flags and flags[name] != plain(value):
            raise UsageError(
                f"--{name.replace('_', '-')} is {flags[name]} in {args.run_dir}, and {value} would be another "
                "experiment: leave the flag out, or use a new --run-dir (--init-from keeps the weights)"
            )
    if script.exists() and not is_same_script:
        print(f"Note: this script differs from {script}, which started the run.")


def training_only(agent: nn.Module) -> list[str]:
    """The parts that an agent says it can act without. Another script's agent need not have them."""
    return list(getattr(agent, "training_only", []))


def load_weights(agent: nn.Module, stored: dict[str, Any], folder: str | None) -> None:
    if not stored:
        raise UsageError(f"no checkpoint.pt in {folder}: --init-from needs the folder of a run")
    ours, theirs = ({(key, x.shape) for key, x in each.items()} for each in (agent.state_dict(), stored["agent"]))
    optional = {*training_only(agent), *stored["training_only"]}
    if odd := [key for key, _ in ours ^ theirs if key.split(".")[0] not in optional]:
        raise UsageError(f"the network in {folder} differs at {min(odd)}: use that run's script and network flags")
    agent.load_state_dict(stored["agent"], strict=False)


# ---- Running and logging ---------------------------------------------------------------------------------------------


Callback = Callable[[int, dict[str, float]], Any]


@contextmanager
def start_run(checkpoint: Checkpoint, callback: Callback | None = None) -> Iterator[Run]:
    """Open the training environments and the folder, and save if a signal stops the run. Rank 0 alone has files."""
    args, step, share = checkpoint.args, checkpoint.global_step, checkpoint.args.num_envs // ranks.size
    with ExitStack() as cleanup:
        catch_signals(cleanup, saves := list[Callable]())
        with ranks.together():
            buffer_size = check_room(checkpoint.agent, args)
            if ranks.rank == 0:
                check_wandb(args)
                check_evaluation(checkpoint.agent, args)
                evaluations = Evaluations(checkpoint)
            else:  # the checkpoint holds rank 0's generators
                seed_generators(*seed_stream(args, f"rank {ranks.rank} from {step}", 1))
            seeds = seed_stream(args, f"training from {step}", args.num_envs)[ranks.rank * share :][:share]
            envs = open_training_envs(args, seeds, device_of(checkpoint.agent), cleanup)
        with ranks.together():
            if ranks.rank == 0:
                open_folder(checkpoint, cleanup)
                evaluations.write()
                describe(checkpoint, envs, buffer_size)
            run = Run(checkpoint, envs, Logs(checkpoint, evaluations, cleanup) if ranks.rank == 0 else None, callback)
        saves.append(run.stop)
        if args.compile:
            start_compiling(run, cleanup)
        gc.freeze()  # or a rollout's many small objects set off searches for garbage through all of torch's
        cleanup.callback(gc.unfreeze)
        try:
            yield run
        except SystemExit:
            run.stop()
            raise


def open_training_envs(args: Args, seeds: list[int], device: torch.device, cleanup: ExitStack) -> Envs:
    try:
        envs = Envs(cleanup.enter_context(open_envs(args, seeds)), args, device)
        envs.reset()
        envs.stagger()
    except EnvError as error:
        raise UsageError(f"{error}: correct {args.env_id}, or wrap it") from None
    except Exception as error:
        if len(seeds) == 1 or is_simulator(args):
            raise
        remedy = "if a process can hold only one, use --num-envs 1 or --vectorization async"
        raise UsageError(f"one {args.env_id} opens, but {len(seeds)} fail with {error!r}: {remedy}") from error
    return envs


def open_folder(checkpoint: Checkpoint, cleanup: ExitStack) -> None:
    """Lock the folder, and write what describes the run."""
    folder, progress = checkpoint.folder, checkpoint.progress
    script = folder / progress["script"]
    for path in (folder / name for name in ("config.json", "episodes.csv", "evals.csv", "best", script.name)):
        if os.path.exists(path) and not os.path.exists(folder / "checkpoint.pt"):
            raise UsageError(f"{path} is in the way, and there is no checkpoint to continue: use another --run-dir")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock_file(folder / ".lock", cleanup)
        if read_checkpoint(str(folder)).get("progress", progress)["seconds"] != progress["seconds"]:
            raise UsageError(f"another run saved to {folder} while this one was starting: start it again")
        checkpoint.save()
    except filelock.Timeout as error:
        remedy = f"stop it, or use another --run-dir. If none is alive, remove {error.lock_file}"
        raise UsageError(f"a live run holds {folder}: {remedy}") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder} ({error}): use another --run-dir") from error
    if not script.exists():
        write_atomically(script, Path(__file__).read_bytes())
    versions = {x["Name"]: x["Version"] for x in (package.metadata for package in importlib.metadata.distributions())}
    config = dict(args=stored_flags(checkpoint.args), command=sys.orig_argv, versions=versions)
    write_atomically(folder / "config.json", config | {"earlier_budgets": progress.get("earlier_budgets", [])})
    if checkpoint.global_step < checkpoint.args.total_timesteps:
        (folder / "summary.json").unlink(missing_ok=True)


def lock_file(path: Path, cleanup: ExitStack) -> None:
    try:
        cleanup.enter_context(filelock.FileLock(path, timeout=0))
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # filelock itself knows only ENOSYS for "no flock"
            raise
        cleanup.enter_context(filelock.SoftFileLock(path.with_suffix(".soft"), timeout=0))


def describe(checkpoint: Checkpoint, envs: Envs, buffer_size: int) -> None:
    args, agent, vector = checkpoint.args, checkpoint.agent, envs.vector
    kinds = {kind for module in agent.modules() if isinstance(module, Encoder) for kind in module.kinds}
    network = " + ".join(sorted(kinds) + ["memory"] * bool(agent.initial_state(1)))
    print(f"{args.env_id} on {type(vector).__name__}, preset {args.preset}")
    print(f"  observations  {textwrap.shorten(str(vector.single_observation_space), 200)}")
    if dropped := leaves(vector.single_observation_space).keys() - {part.key for part in envs.parts}:
        print(f"                text is dropped: {', '.join(sorted(dropped))}")
    if args.critic_obs:
        print(f"                only the critic sees: {', '.join(args.critic_obs)}")
    print(f"  actions       {vector.single_action_space}")
    print(f"  network       {network}, {sum(p.numel() for p in agent.parameters()):,} parameters")
    print(f"  device        {device_of(agent)}, {torch.get_num_threads()} thread(s), {ranks.size} rank(s)")
    print(f"  batch         {args.num_envs} x {args.num_steps} steps, {buffer_size / 2**20:,.1f} MiB of buffers")
    print(f"  folder        {checkpoint.folder}, from step {checkpoint.global_step:,}", flush=True)
    if envs.ignores_mask:
        print(f"Warning: {args.env_id} offers an action mask, which only --mask-actions obeys", file=sys.stderr)


SUGGEST_AFTER = 10  # seconds


class Run:
    """Training in progress: it counts the iterations, and knows when to log, save, evaluate and film."""

    def __init__(self, checkpoint: Checkpoint, envs: Envs, logs: Logs | None, callback: Callback | None) -> None:
        self.checkpoint, self.envs, self.logs, self.callback = checkpoint, envs, logs, callback
        self.args, self.progress = checkpoint.args, checkpoint.progress
        self.is_finished = self.global_step >= self.args.total_timesteps
        self.evaluated_at = max((step for step, *_ in self.progress.get("evaluations", [])), default=0)
        self.clock = self.saved_at = time.perf_counter()
        self.spent, self.first_step = defaultdict[str, float](float), checkpoint.global_step
        is_on_cpu = device_of(checkpoint.agent).type == "cpu"
        self.may_suggest = bool(logs) and is_on_cpu and is_small(checkpoint.agent, self.args) and not self.args.compile
        self.warned, self.is_stopped, self.saving = set[str](), False, threading.RLock()

    @property
    def global_step(self) -> int:
        return self.checkpoint.global_step

    @contextmanager
    def timed(self, tag: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.spent[tag] += (seconds := time.perf_counter() - start)
        if self.logs:
            self.logs.pending[tag].append(seconds)

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            if self.logs and message not in self.warned:
                self.warned.add(message)
                tqdm.write(f"Warning: {message}", file=sys.stderr)

    def show(self, label: str) -> None:
        if self.logs:
            self.logs.bar.set_description_str(label)

    def record(self, rollout: dict[str, Any], metrics: dict[str, Any]) -> None:
        """A metric is a number, or a tensor [T, N] for a histogram of its valid steps."""
        report = rollout["valid"].sum(1).tolist(), self.envs.take_episodes(), self.envs.take_logged()
        counts, ended, logged = zip(*ranks.gather(report), strict=True)
        rows = map(sum, itertools.zip_longest(*counts, fillvalue=0))
        before, *steps = itertools.accumulate(rows, initial=self.global_step)  # the global step after each row
        row, *columns = map(np.concatenate, zip(*ended, strict=True))
        order = row.argsort(kind="stable")
        episodes = Episodes(*(x[order] for x in (np.array(steps)[row], *columns)))
        for name in dict.fromkeys(itertools.chain(*logged)):
            total, count = np.sum([each[name] for each in logged if name in each], 0)
            metrics = metrics | {f"info/{name}": total / count}
        self.warn(self.envs.notices() if len(ended[0].step) else [])
        histograms = {tag: x for tag, x in metrics.items() if isinstance(x, Tensor) and x.numel() and x.ndim == 2}
        numbers = {tag: float(x) for tag, x in metrics.items() if tag not in histograms}
        with ranks.together():
            self.envs.check_finite(rollout, steps)
        with ranks.together():
            for tag, number in numbers.items():
                if not math.isfinite(number):
                    raise FloatingPointError(f"{tag} is {number} at step {steps[-1]}")
            self.advance(steps[-1], episodes)
            is_due = self.is_evaluation_due()
            if self.logs:
                self.logs.write(episodes, numbers)
                self.logs.write_histograms(histograms, rollout["valid"], before)
                numbers |= self.between_iterations(self.logs, before, is_due)
        if is_due:
            numbers, self.evaluated_at = ranks.broadcast(numbers), self.global_step
        self.call_back(episodes, numbers)
        if self.may_suggest and sum(self.spent.values()) > SUGGEST_AFTER:
            self.suggest_compiling()

    def suggest_compiling(self) -> None:
        """On the CPU it saves about half of a small network's updates, which must outweigh the wait."""
        self.may_suggest, done = False, max(1, self.global_step - self.first_step)
        to_come = self.spent["time/update"] / done * (self.args.total_timesteps - self.global_step)
        if to_come > 180 and self.spent["time/update"] > self.spent["time/rollout"] / 4:
            say(f"Note: {to_come / 60:,.0f} minutes of updates are to come; --compile can about halve them.")

    def advance(self, global_step: int, episodes: Episodes) -> None:
        progress, now = self.progress, time.perf_counter()
        progress["iteration"] += 1
        progress["seconds"] += now - self.clock
        progress["episodes"] += len(episodes.step)
        progress["recent_returns"] = [*progress["recent_returns"], *episodes.score[-100:].tolist()][-100:]
        self.checkpoint.global_step, self.clock = global_step, now

    def is_evaluation_due(self) -> bool:
        """Counted from the last one, so that one which a signal cut short is made up for."""
        interval = self.args.eval_interval
        return bool(interval) and self.evaluated_at // interval < self.global_step // interval

    def between_iterations(self, logs: Logs, previous_step: int, is_due: bool) -> dict[str, float]:
        """Evaluate, save and film, each when it is due. Returns the evaluation's metrics."""
        with self.off_the_clock():
            metrics = self.evaluate(logs) if is_due else {}
        if time.perf_counter() - self.saved_at >= self.args.checkpoint_interval:
            self.save(logs)
        quarters = [4 * step // self.args.total_timesteps for step in (previous_step, self.global_step)]
        if self.args.capture_video and quarters[0] < quarters[1] < 4:  # `finish` films the last one
            with self.off_the_clock():
                logs.video(film(self.checkpoint))
        return metrics

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """`seconds` counts training alone."""
        start = time.perf_counter()
        yield
        self.clock += time.perf_counter() - start

    def evaluate(self, logs: Logs) -> dict[str, float]:
        earlier, result = self.progress.get("evaluation"), logs.evaluations.add()
        metrics = {"eval/episodic_return": fmean(result["returns"]), "eval/episodic_length": fmean(result["lengths"])}
        metrics |= {"eval/success_rate": result["success_rate"]} if "success_rate" in result else {}
        if result != earlier:  # a finished run that is started again has this point already
            logs.pending.update({tag: [x] for tag, x in metrics.items()})
            logs.chart()
        if logs.evaluations.is_best():
            self.save(logs)  # first, so that best/ is never ahead of the run
        logs.evaluations.write()
        return metrics

    def call_back(self, episodes: Episodes, metrics: dict[str, float]) -> None:
        """Each rank calls its own callback, and any of them can end the run."""
        wants_end = False
        if self.callback:
            means = {tag: fmean(values) for tag, values in episode_metrics(episodes).items() if values}
            with self.off_the_clock():
                wants_end = bool(self.callback(self.global_step, metrics | means))
        is_spent = self.global_step >= self.args.total_timesteps
        self.is_finished = bool(ranks.sum(torch.tensor(int(wants_end)))) or is_spent

    def save(self, logs: Logs) -> None:
        with self.saving:
            logs.flush()  # first, so that the logs are never behind the checkpoint
            self.checkpoint.save()
        self.saved_at = time.perf_counter()

    def stop(self) -> None:
        """Save for a signal, once: the thread that watches for a hang calls this too."""
        with self.saving:
            if self.logs and not self.is_stopped:
                self.save(self.logs)
                self.is_stopped = True
                command = [*ranks.launcher, os.path.relpath(__file__), "--run-dir", str(self.checkpoint.folder)]
                say(f"Saved at step {self.global_step:,}. To continue: {shlex.join(command)}")

    def finish(self) -> dict[str, Any]:
        if not (logs := self.logs):
            return {"global_step": self.global_step}
        self.save(logs)
        logs.bar.close()
        write_atomically(self.checkpoint.folder / "summary.json", summary := logs.summary() | {"eval_return": None})
        print(f"Trained {self.global_step:,} steps in {self.progress['seconds']:,.1f} s: {logs.status()}")
        if not KEPT.get([]):
            close_envs(self.envs.vector)  # some environments allow only one at a time
        if self.args.eval_episodes:
            if logs.evaluations.latest.get("global_step") != self.global_step:
                self.evaluate(logs)
                self.save(logs)
            report_evaluation(logs.evaluations.latest, self.checkpoint.folder)
            summary["eval_return"] = fmean(logs.evaluations.latest["returns"])
            write_atomically(self.checkpoint.folder / "summary.json", summary)
        if self.args.capture_video:
            logs.video(film(self.checkpoint))
        return summary


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may have gone, and that must not keep a run from saving
        tqdm.write(message)
        sys.stdout.flush()


def episode_metrics(episodes: Episodes) -> dict[str, list[float]]:
    columns = episodes.score, episodes.length, episodes.success[~np.isnan(episodes.success)]
    tags = "charts/episodic_return", "charts/episodic_length", "charts/success_rate"
    return {tag: column.tolist() for tag, column in zip(tags, columns, strict=True)}


class Logs:
    """episodes.csv, TensorBoard, W&B and the terminal. Opening them cuts the files back to the checkpoint."""

    def __init__(self, checkpoint: Checkpoint, evaluations: Evaluations, cleanup: ExitStack) -> None:
        self.checkpoint, self.evaluations, self.args = checkpoint, evaluations, checkpoint.args
        folder, step = checkpoint.folder, checkpoint.global_step
        self.charted_at, self.printed_at = step, time.monotonic()
        self.pending = defaultdict[str, list[float]](list)
        self.csv = cleanup.enter_context((folder / "episodes.csv").open("a+b"))
        self.csv.seek(0)
        count = checkpoint.progress["episodes"]
        lengths = list(map(len, itertools.islice(self.csv, 1 + count))) if step else []
        if step and (rows := max(0, len(lengths) - 1)) < count:
            print(f"Warning: {self.csv.name} has {rows:,} of the run's {count:,} episodes", file=sys.stderr)
        size = sum(lengths)
        self.csv.truncate(size)
        self.csv.write(b"" if size else b"global_step,return,length,seconds\n")
        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)  # TensorBoard reads files in order of name, which is only right for different seconds
        self.board = cleanup.enter_context(SummaryWriter(folder, purge_step=step and step + 1, flush_secs=10))
        flags = textwrap.indent(json.dumps(stored_flags(self.args), indent=2), "    ")  # or it is read as Markdown
        self.board.add_text("hyperparameters", flags, step)
        self.wandb = cleanup.enter_context(start_wandb(checkpoint)) if self.args.track else None
        bar = tqdm(total=self.args.total_timesteps, initial=step, unit_scale=True, leave=False, disable=None)
        self.bar = cleanup.enter_context(bar)

    def write(self, episodes: Episodes, metrics: dict[str, float]) -> None:
        step, seconds = self.checkpoint.global_step, self.checkpoint.progress["seconds"]
        ends, scores, lengths = episodes.step.tolist(), episodes.score.tolist(), episodes.length.tolist()
        self.csv.write("".join(map(f"{{}},{{}},{{}},{seconds:.3f}\n".format, ends, scores, lengths)).encode())
        for tag, values in episode_metrics(episodes).items():
            self.pending[tag] += values
        self.pending["charts/SPS"] = [step / seconds]
        for tag, value in metrics.items():
            self.pending[tag].append(value)
        if step - self.charted_at >= self.args.log_interval:
            self.chart()

    def write_histograms(self, histograms: dict[str, Tensor], valid: Tensor, previous_step: int) -> None:
        """Once in every --log-interval steps, and with few bins, as event files grow."""
        step, interval = self.checkpoint.global_step, max(1, self.args.log_interval)
        if previous_step // interval < step // interval and valid.any():
            for tag, x in histograms.items():
                self.board.add_histogram(tag, x[valid], step, bins=20)

    def chart(self) -> None:
        self.charted_at = step = self.checkpoint.global_step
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
        elif time.monotonic() - self.printed_at > 10 and step < self.args.total_timesteps:
            self.printed_at = time.monotonic()
            say(f"Step {step:,} of {self.args.total_timesteps:,}: {self.status()}")

    def flush(self) -> None:
        self.chart()
        self.board.flush()
        os.fsync(self.csv.fileno())

    def summary(self) -> dict[str, Any]:
        step, progress = self.checkpoint.global_step, self.checkpoint.progress
        summary = dict(global_step=step, seconds=progress["seconds"], sps=step / (progress["seconds"] or 1))
        return summary | {"train_return": fmean(progress["recent_returns"]) if progress["recent_returns"] else None}

    def status(self) -> str:
        summary = self.summary()
        score = "no episode has ended" if summary["train_return"] is None else f"return {summary['train_return']:,.2f}"
        return f"{score}, {summary['sps']:,.0f} steps/s"

    def video(self, path: Path) -> None:
        if self.wandb:
            import wandb

            self.wandb.log({"video": wandb.Video(str(path), format="mp4"), "global_step": self.checkpoint.global_step})


def check_wandb(args: Args) -> None:
    if args.track:
        import wandb

        try:
            wandb.Settings(project=args.wandb_project_name)
            if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                raise UsageError("--track needs a login: run `wandb login`, or set WANDB_MODE=offline")
        except wandb.Error as error:
            raise UsageError(f"--track cannot start: {error}") from error


@contextmanager
def start_wandb(checkpoint: Checkpoint) -> Iterator[Any]:
    import wandb

    args, folder, progress = checkpoint.args, checkpoint.folder, checkpoint.progress
    project, entity = args.wandb_project_name, args.wandb_entity
    tracker = wandb.init(entity, project, dir=folder, name=folder.name, id=progress["id"], resume="allow")
    tracker.config.update(stored_flags(args), allow_val_change=True)
    tracker.define_metric("*", step_metric="global_step")
    tracker.save(folder / progress["script"], base_path=folder, policy="now", glob=False)
    try:
        yield tracker
    finally:
        tracker.finish(exit_code=int(isinstance(sys.exception(), Exception)))  # a signal is no failure


# ---- A trained policy ------------------------------------------------------------------------------------------------


class TrainedPolicy:
    """A frozen copy of an agent. Evaluation, video, `load_policy` and exports all act through `decide`."""

    def __init__(self, agent: Any, args: Args, arrays: Arrays = NUMPY) -> None:
        self.agent, self.args, (seen, taken) = copy.deepcopy(agent).eval().cpu(), args, agent.env_spaces
        self.parts = [part for part in observed_parts(seen, args, arrays) if not part.is_privileged]
        self.actions, self.memory = Actions(taken, args, arrays), dict[str, Any]()
        self.masks = Masks(self.actions) if self.actions.counts else None
        self.has_memory = bool(agent.initial_state(1) or args.action_momentum and self.actions.dims)
        self.noise = torch.Generator().manual_seed(seed_stream(for_evaluation(args), "evaluation", 2)[1]).get_state()

    def first_memory(self, count: int) -> dict[str, Any]:
        start, state = torch.ones(count, dtype=torch.bool), self.agent.initial_state(count)
        return {"start": start, "last_action": self.actions.zeros(count), "state": state}

    def decide(self, step: dict[str, Any], greedy: bool) -> tuple[Tensor, dict[str, Any]]:
        """From the encoded observations and the memory: the agent's action, and the next memory."""
        policy, _, state = self.agent(step)
        action = policy.mode if greedy else policy.sample()
        return action, {"start": torch.zeros_like(step["start"]), "last_action": action, "state": state}

    def reset(self, rows: Any = None) -> None:
        """Clear the memory: of all, or of some rows of a batch, given as indices or as booleans."""
        if rows is None:
            self.memory = {}
        elif self.memory and (rows := NUMPY.copy(rows, None)).size:
            start = self.memory["start"].numpy()
            are_flags = rows.dtype == bool and rows.shape == start.shape
            are_indices = rows.dtype.kind in "iu" and np.isin(range(len(start)), rows).sum() == rows.size
            if not (are_flags or are_indices):  # flags of 0 and 1 would be taken for the first two rows
                raise ValueError(f"reset takes {len(start)} booleans, or distinct indices below that, and got {rows}")
            start[rows] = True

    @torch.no_grad()
    def __call__(self, obs: Any, greedy: bool = True, action_mask: Any = None, batched: bool = False) -> Any:
        """The action for one observation, or with `batched`, for a vector environment's. Tensors give tensors."""
        try:
            step = {"obs": {part.key: self.read(part, obs, batched) for part in self.parts}}
            if len(counts := {len(x) for x in step["obs"].values()}) > 1:
                raise ValueError(f"the parts of the batch differ in length: {sorted(counts)}")
            step |= self.read_mask(obs, action_mask, count := counts.pop(), batched)
        except EnvError as error:
            raise ValueError(str(error).replace("the environment gave", "the policy got")) from None
        if (known := len(self.memory.get("start", ()))) != count or not self.memory:
            if self.memory and self.has_memory:
                raise ValueError(f"the policy remembers {known} episodes, and got {count}: call reset() first")
            self.memory = self.first_memory(count)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.noise)
            action, self.memory = self.decide(step | self.memory, greedy)
            self.noise = torch.get_rng_state()

        kind = Arrays(*[x.device for _, x in leaves(obs).values() if isinstance(x, Tensor)][:1])
        results = []
        for part in self.actions.parts:
            x = kind.copy(part.to_env(action.numpy()[:, part.columns]), part.space.dtype)
            results.append(x if batched else x[0] if isinstance(part.space, Discrete) else x[0, ...])
        return map_space(lambda _: results.pop(0), self.actions.space)

    def read(self, part: Part, obs: Any, batched: bool) -> Tensor:
        try:
            x = NUMPY.copy(reduce(operator.getitem, part.path, obs), None)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the observation holds no array for {part.key}") from None
        shape = (*(x.shape[:1] if x.ndim > len(part.given_shape) else [1]) * batched, *part.given_shape)
        if x.shape != shape:
            remedy = ": for a batch, pass batched=True" * (not batched and x.shape[1:] == shape)
            raise ValueError(f"{part.key} has shape {x.shape}, and the policy takes {shape}{remedy}")
        if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
            raise ValueError(f"{part.key} holds something that is not a finite number")
        if part.space.dtype.kind != "f" and (odd := x.astype(part.space.dtype) != x).any():
            raise part.misfit(str(x[odd][0]))
        return torch.from_numpy(part.encode(x if batched else x[None]))

    def read_mask(self, obs: Any, mask: Any, count: int, batched: bool) -> dict[str, Any]:
        if mask is None and self.args.mask_actions:
            mask = obs.get("action_mask") if isinstance(obs, Mapping) else None
            if mask is None:
                raise ValueError("the policy was trained with --mask-actions: pass action_mask=")
        if mask is None:
            return {}
        if not self.masks:
            raise ValueError(f"action_mask= needs a discrete action, and {self.actions.space} has none")
        # In a batch, a row with no legal action may be an episode's final observation.
        legal, is_empty = self.masks.read(lambda: mask if batched else np.fromiter([mask], object), count)
        if is_empty.any() and not batched:
            raise ValueError("the action mask has no legal action")
        return {"legal": torch.from_numpy(legal)}

    @torch.no_grad()
    def fingerprint(self) -> Tensor:
        """Answers to made-up observations. They show an edit that changes what the same weights do."""
        step: dict[str, Any] = self.first_memory(4) | {"obs": {}}
        for part in self.parts:
            wave = (1 + np.sin(np.arange(4 * math.prod(part.shape)))) * (127 if part.is_picture else 1)
            step["obs"][part.key] = torch.from_numpy(wave.astype(part.dtype)).view(4, *part.shape)
        if self.args.mask_actions and self.masks:
            step["legal"] = torch.from_numpy(self.masks.exists).repeat(4, 1, 1)
        action = torch.full_like(step["last_action"], 0.5)  # as an index, it is 0
        with torch.random.fork_rng([]):
            torch.set_rng_state(torch.Generator().manual_seed(0).get_state())
            policy, _, _ = self.agent(step | self.decide(step, greedy=True)[1] | {"last_action": action})
        return torch.cat([policy.log_prob(action), policy.mode[:, len(self.actions.counts) :].flatten()])


def describe_policy(agent: Any, args: Args) -> dict[str, Any]:
    """What `load_policy` needs of a checkpoint, beside the weights. It can do without either, and training must."""
    entries = dict[str, Any]()
    with suppress(ValueError):  # a Dict's key that no checkpoint can hold
        entries["spaces"] = [pack_space(space) for space in agent.env_spaces]
    with suppress(Exception):  # an edited agent may need more than observations
        entries["fingerprint"] = TrainedPolicy(agent, args).fingerprint()
    return entries


def acts_otherwise(agent: Any, args: Args, stored: dict[str, Any]) -> bool:
    """Whether an agent with the stored weights fails to repeat the stored answers."""
    if "fingerprint" not in stored:
        return False
    ours, theirs = describe_policy(agent, args).get("fingerprint", torch.empty(0)), stored["fingerprint"]
    return ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-3, 1e-4, equal_nan=True)


def pack_space(space: Any) -> dict[str, Any]:
    """In the types that load with weights_only=True."""
    if isinstance(space, gym.spaces.Dict):
        return {"kind": "Dict", "parts": [(plain(key), pack_space(part)) for key, part in space.items()]}
    if isinstance(space, gym.spaces.Tuple):
        return {"kind": "Tuple", "parts": [(i, pack_space(part)) for i, part in enumerate(space)]}
    names = "low", "high", "bounded_below", "bounded_above", "n", "nvec", "start"
    kinds = [kind.__name__ for kind in (Box, Discrete, MultiDiscrete, MultiBinary) if isinstance(space, kind)]
    arrays = {name: torch.tensor(np.array(getattr(space, name))) for name in names if kinds and hasattr(space, name)}
    return {"kind": kinds[0] if kinds else "Text", "dtype": str(space.dtype), **arrays}


def unpack_space(packed: dict[str, Any]) -> Any:
    kind, x = packed["kind"], {name: each.numpy() for name, each in packed.items() if isinstance(each, Tensor)}
    if kind in ("Dict", "Tuple"):
        parts = [(key, unpack_space(part)) for key, part in packed["parts"]]
        return gym.spaces.Dict(parts) if kind == "Dict" else gym.spaces.Tuple(part for _, part in parts)
    if kind == "Box":
        vars(space := Box(x.pop("low"), x.pop("high"), dtype=packed["dtype"])).update(x)  # integers can be unbounded
        return space
    if kind == "Discrete":
        return Discrete(x["n"].item(), start=x["start"].item(), dtype=packed["dtype"])
    if kind == "MultiDiscrete":
        return MultiDiscrete(x["nvec"], packed["dtype"], start=x["start"])
    return MultiBinary(x["n"].tolist()) if kind == "MultiBinary" else gym.spaces.Text(1)


def load_policy(run_dir: str | os.PathLike) -> TrainedPolicy:
    """The policy of a run, or of its best/, on the CPU: `policy(obs)` gives an action, `policy.reset()` forgets."""
    if not (stored := read_checkpoint(folder := os.fspath(run_dir))):
        raise UsageError(f"no checkpoint.pt in {folder}: load_policy needs the folder of a run")
    script = Path(folder, stored["progress"]["script"])
    where = f"which the run keeps as {script}" if script.exists() else script.name
    remedy = f"use the load_policy of the script that trained it, {where}"
    if stored["format"] == 1:
        remedy = f"its {script} has no load_policy: to convert the run, give it as --run-dir to a script like that one"
    if not is_like_ours(script):
        raise UsageError(f"an edited copy trained {folder}: {remedy}")
    args = Args(**{name: value for name, value in stored["args"].items() if name in flag_types()})
    with caller_undisturbed():
        spaces = tuple(map(unpack_space, stored["spaces"])) if "spaces" in stored else env_spaces(args)
        agent: Any = Agent(spaces[0], spaces[1], args)
        agent.env_spaces = spaces
        try:
            load_weights(agent, stored, folder)
        except UsageError as error:
            raise UsageError(f"{str(error).rpartition(': ')[0]}: {remedy}") from None
        if acts_otherwise(agent, args, stored):
            raise UsageError(f"the weights of {folder} act otherwise in {Path(__file__).name}: {remedy}")
        return TrainedPolicy(agent, args)


def is_like_ours(script: Path) -> bool:
    """Whether a stored script has our method or our name, or is one of the project's four, in any version."""
    texts = [path.read_text("utf-8") if path.exists() else "" for path in (script, Path(__file__))]
    theirs, ours = (text.partition("\n# ==== Plumbing")[0] for text in texts)
    name = re.sub(r"_(format|edit)_\d+$", "", script.stem)
    is_stock = f" {name}.py " in theirs  # the usage lines of a renamed copy still name the script that it came from
    return theirs == ours or name == Path(__file__).stem or is_stock


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def evaluate(checkpoint: Checkpoint) -> dict[str, Any]:
    """It takes no lock, so the run may be training meanwhile."""
    if ranks.rank > 0:
        return {}
    args, own = checkpoint.args, stored_flags(Args()) | checkpoint.own_flags
    check_evaluation(checkpoint.agent, args)
    is_own = all(plain(getattr(args, name)) == own[name] for name in ("eval_env_kwargs", "eval_seed"))
    is_own &= not checkpoint.is_altered
    if args.capture_video:
        if not os.access(checkpoint.folder, os.W_OK):
            raise UsageError(f"cannot write a video to {checkpoint.folder}: evaluate a copy of the folder")
        print(f"Video: {film(checkpoint, '' if is_own else '-other-settings')}")
    if not args.eval_episodes:
        return {}
    report_evaluation(result := score(checkpoint), checkpoint.folder if is_own else None)
    return result


def score(checkpoint: Checkpoint) -> dict[str, Any]:
    args = checkpoint.args
    return play(checkpoint.agent, args, args.eval_episodes) | {"global_step": checkpoint.global_step}


def report_evaluation(result: dict[str, Any], folder: Path | None) -> None:
    returns, capped = result["returns"], f", {result['capped']} stopped at the cap (--eval-max-steps)"
    line = f"Evaluation: return {fmean(returns):,.2f} +- {np.std(returns):,.2f} over {len(returns)} episodes"
    line += f", success rate {result['success_rate']:.1%}" if "success_rate" in result else ""
    print(line + capped * bool(result["capped"]))
    try:
        if folder:
            write_atomically(folder / "eval.json", result)
    except OSError as error:  # it may be someone else's folder
        print(f"Warning: eval.json is not saved: {error}", file=sys.stderr)


class Evaluations:
    """evals.csv and best/. The checkpoint's progress holds what they say, so after a kill they are written again."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.progress, self.latest = checkpoint, checkpoint.progress, dict[str, Any]()
        args, self.folder, self.best_return = checkpoint.args, checkpoint.folder / "best", -math.inf
        if best := read_checkpoint(str(self.folder)):
            result, flags = best["progress"]["evaluation"], stored_flags(args)
            names = "eval_episodes", "eval_greedy", "eval_max_steps", "eval_env_kwargs", "eval_seed"
            if args.eval_interval and any(best["args"][name] != flags[name] for name in names):
                load_weights(agent := copy.deepcopy(checkpoint.agent), best, str(self.folder))
                result = play(agent, args, args.eval_episodes)  # later agents must beat it on their own test
                self.progress.pop("evaluation", None)
            self.best_return = fmean(result["returns"])

    def add(self) -> dict[str, Any]:
        self.latest = result = score(self.checkpoint)
        if self.checkpoint.args.eval_interval:
            rows = [row for row in self.progress.get("evaluations", []) if row[0] < result["global_step"]]
            rows.append((result["global_step"], fmean(result["returns"]), fmean(result["lengths"])))
            self.progress |= dict(evaluations=rows, evaluation=result)
        return result

    def is_best(self) -> bool:
        """Whether the agent, as it is now, has beaten the one in best/."""
        result = self.progress.get("evaluation", {})
        return result.get("global_step") == self.checkpoint.global_step and fmean(result["returns"]) > self.best_return

    def write(self) -> None:
        path, rows = self.checkpoint.folder / "evals.csv", self.progress.get("evaluations", [])
        if self.checkpoint.args.eval_interval or path.exists():
            lines = ["global_step,return,length", *(",".join(map(str, row)) for row in rows), ""]
            write_atomically(path, "\n".join(lines).encode())
        if self.is_best():
            self.folder.mkdir(exist_ok=True)
            write_atomically(self.folder / self.progress["script"], Path(__file__).read_bytes())
            write_atomically(self.folder / "eval.json", self.progress["evaluation"])
            self.checkpoint.save(is_best=True)
            self.best_return = fmean(self.progress["evaluation"]["returns"])


def film(checkpoint: Checkpoint, suffix: str = "") -> Path:
    path = checkpoint.folder / "videos" / f"step-{checkpoint.global_step:010}{suffix}.mp4"
    path.parent.mkdir(exist_ok=True)
    play(checkpoint.agent, checkpoint.args, 1, path)
    return path


def for_evaluation(args: Args) -> Args:
    seed = args.seed if args.eval_seed is None else args.eval_seed
    return replace(args, seed=seed, env_kwargs=args.env_kwargs | args.eval_env_kwargs)


def evaluates_apart(args: Args) -> bool:
    """Whether evaluation cannot use the simulator that trains."""
    return bool(args.eval_interval or args.eval_env_kwargs)


def count_side_by_side(args: Args, episodes: int) -> int:
    """As many environments as training has, or more if they come as a batch; evenly, if they must take turns."""
    is_in_cpp = env_family(args) != "gymnasium" or args.vectorization == "envpool"
    is_batch = is_in_cpp or env_spec(args).vector_entry_point and args.vectorization == "auto" and not WRAPPERS
    most = 1 if args.old_spaces else max(args.num_envs, 128 if is_batch else 1)  # version 0.1.0's scores repeat
    return math.ceil(episodes / math.ceil(episodes / most))


def play(agent: Agent, args: Args, episodes: int, video: Path | None = None) -> dict[str, Any]:
    """Which episodes count is settled before they are played, so that short ones are not favoured."""
    policy, args, rounds = TrainedPolicy(agent, args), for_evaluation(args), []
    env_seed, seed, *more_seeds = seed_stream(args, "evaluation", 1 + count_side_by_side(args, episodes))
    with ExitStack() as cleanup:
        cleanup.callback(set_generators, get_generators())  # training goes on as if this had never happened
        seed_generators(seed)
        opened = (
            filming(args, env_seed, video) if video else open_envs(args, [env_seed, *more_seeds], evaluates_apart(args))
        )
        vector = cleanup.enter_context(opened)
        envs = Envs(vector, args, device_of(policy.agent.to(device_of(agent) if vector.num_envs > 1 else "cpu")))
        for _ in range(math.ceil(episodes / envs.num_envs)):
            envs.reset()
            rounds.append(play_one_each(policy, envs))
    kept = None if envs.is_same_step and is_simulator(args) else episodes
    returns, lengths, successes, capped = (np.concatenate(x)[:kept] for x in zip(*rounds, strict=True))
    result = {"returns": returns.tolist(), "lengths": lengths.tolist(), "capped": int(capped.sum())}
    known = np.nan_to_num(successes[capped | ~np.isnan(successes)])  # one stopped at the cap has not succeeded
    return result | ({} if np.isnan(successes).all() else {"success_rate": known.mean().item()})


@torch.inference_mode()
def play_one_each(policy: TrainedPolicy, envs: Envs) -> tuple[np.ndarray, ...]:
    """Of each environment's first episode: the return, length and success, and whether it was stopped at the cap."""
    memory, is_playing = policy.first_memory(envs.num_envs), np.ones(envs.num_envs, bool)
    scores, lengths, successes = (np.zeros(envs.num_envs, kind) for kind in (float, int, float))
    for length in range(1, envs.args.eval_max_steps + 1):
        action, memory = policy.decide(step := memory | envs.observe(), envs.args.eval_greedy)
        envs.check_finite(step | envs.step(action), [f"{length} of an evaluation episode"])
        scores[is_playing], lengths[is_playing] = NUMPY.copy(envs.score, float)[is_playing], length
        successes[is_playing] = NUMPY.copy(envs.success, float)[is_playing]
        is_playing[envs.take_episodes().env] = False
        envs.logged.clear()
        if not is_playing.any():
            break
    return scores, lengths, successes, is_playing


@contextmanager
def filming(args: Args, seed: int, path: Path) -> Iterator[VectorEnv]:
    """One environment, for one episode, that adds a frame to the video at each step."""
    import imageio.v2 as imageio

    with ExitStack() as cleanup:
        twin = None
        if env_family(args) == "atari" and args.vectorization != "envpool":
            # ALE cannot render, so a twin with the same seed plays the same game in colour.
            colour: Any = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)
            twin = cleanup.enter_context(open_envs(args, [seed], **colour))
            twin.reset()
        camera: Any = {} if twin else {"render_mode": "rgb_array"}
        envs = cleanup.enter_context(open_envs(args, [seed], **camera))
        fps = envs.metadata.get("render_fps", 15)
        writer = cleanup.enter_context(imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2))

        class Filmed(gym.vector.VectorWrapper):
            def step(self, actions: np.ndarray) -> Any:
                result = envs.step(actions)
                writer.append_data(twin.step(actions)[0][0, 0] if twin else np.asarray(envs.render())[0])
                return result

        yield Filmed(envs)


def check_evaluation(agent: Agent, args: Args) -> None:
    """Try a step of what is to come, so that whatever fails does so now rather than hours in."""
    args = replace(args, eval_max_steps=1)
    if args.eval_env_kwargs:
        check_eval_kwargs(agent, args)
    if args.capture_video:
        check_video(agent, args)
    elif args.eval_interval and not args.eval_only:
        play(agent, args, 1)  # an error here is the environment's own, or that of a simulator that starts only once
    if args.eval_only or is_simulator(args) or not (args.capture_video or args.eval_interval):
        return
    try:  # in training, these environments come and go beside the others
        with caller_undisturbed(), open_envs(args, [0]) as vector:
            (envs := Envs(vector, args, torch.device("cpu"))).reset()
            play(agent, args, 1)
            play_one_each(TrainedPolicy(agent, args), envs)
    except Exception as error:
        flag = "--eval-interval" if args.eval_interval else "--capture-video"
        raise UsageError(
            f"{flag} needs a second {args.env_id} beside those that train, and that fails: {error!r}\n"
            "Use --vectorization async, or evaluate and film afterwards with --eval-only --capture-video"
        ) from error


def check_eval_kwargs(agent: Any, args: Args) -> None:
    def layout(seen: Space, taken: Space) -> tuple:
        return taken, [(x.key, x.given_shape, x.shape, x.dtype, x.is_picture) for x in observed_parts(seen, args)]

    try:
        with caller_undisturbed():
            spaces = env_spaces(for_evaluation(args), is_apart=True)
    except UsageError as error:
        raise UsageError(f"with --eval-env-kwargs, {error}") from error
    if layout(*spaces) != layout(*agent.env_spaces):
        ours, theirs = (textwrap.shorten(" and ".join(map(str, x)), 300) for x in (agent.env_spaces, spaces))
        raise UsageError(f"--eval-env-kwargs must keep the spaces that the agent knows, {ours}, and gives {theirs}")


def check_video(agent: Agent, args: Args) -> None:
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    play(agent, args, 1)  # an error without the camera is the environment's own
    try:
        with tempfile.TemporaryDirectory() as folder:
            play(agent, args, 1, Path(folder, "trial.mp4"))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"--capture-video cannot film {args.env_id}: {error!r}\nIt needs the '.[video]' extra, an environment "
            "that renders rgb_array and, for MuJoCo, EGL (or OSMesa, with MUJOCO_GL=osmesa)"
        ) from error


# ---- Entry points ----------------------------------------------------------------------------------------------------


def for_callers(method: Callable[..., dict[str, Any]]) -> Any:
    @wraps(method)
    def wrapped(args: Args, callback: Callback | None = None) -> dict[str, Any]:
        if not (callback is None or callable(callback)):
            raise UsageError(f"the callback must be a function of global_step and metrics, not {callback!r}")
        with caller_undisturbed(), keeping_simulator():
            return method(resolve(args), callback)

    return wrapped


note_given_flags(Args)
train = for_callers(train)


def main() -> None:
    try:
        train(parse_args())
    except (UsageError, EnvError, FloatingPointError) as error:
        if ranks.rank % ranks.local_size == 0:  # once on each machine
            print(f"Error: {error}", file=sys.stderr, flush=True)
        ranks.gather(None)  # wait for the message: a launcher ends all ranks when the first one exits
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
