"""What earlier releases stored and assumed: format 1, its rules for spaces, and the order of the flags."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box

from onefile_rl.script import ActionPart, Args, Data, Part, Script

RENAMED_WEIGHTS = {
    r"core\.lstm\.(\w+)_l0": r"memory.cell.\1",
    r"^return_scale": "reward_scaler.statistics",
    r"^(actor|critic)\.first": r"\1.0",
    r"^(actor|critic)\.second": r"\1.2",
}

# The flags of all four scripts, as version 0.2.0 ordered them.
RELEASED_ORDER = """env_id env_kwargs preset vectorization seed total_timesteps num_envs num_steps learning_rate
    anneal_lr adam_beta1 gamma gae_lambda average_reward_lr num_minibatches update_epochs e_policy e_value clip_coef
    clip_vloss target_kl norm_adv ent_coef vf_coef max_grad_norm n_iteration e_auxiliary beta_clone num_aux_rollouts
    n_aux_grad_accum arch init encoder hidden_size lstm_size init_log_std norm_obs norm_reward clip_reward
    episodic_life exp_name run_dir init_from checkpoint_interval log_interval eval_episodes eval_greedy eval_max_steps
    eval_only capture_video track wandb_project_name wandb_entity cuda torch_deterministic num_threads compile
    local_num_envs sync_frac backend dist_timeout mlp_layers activation critic_obs adaptive_kl log_info mask_actions
    eval_interval eval_env_kwargs eval_seed layer_norm action_momentum recompute_adv final_gamma stagger old_spaces
    _given""".split()


def positions(script: Script, declared: list[str], values: Sequence[object]) -> list[str]:
    """The flags that values given to `Args` by position are for."""
    known = [name for name in declared if name in RELEASED_ORDER]
    released = sorted(known, key=RELEASED_ORDER.index)
    if released == known or len(values) == len(declared):  # a method of that version, or dataclasses.astuple
        return declared
    return released + [name for name in declared if name not in known]


def convert(script: Script, stored: Data) -> Data:
    """Format 1 had other names in the same order, sums for statistics, and one more, untrained, input to each LSTM."""
    weights = stored["agent"]
    optimizers = [part for part in stored.values() if isinstance(part, dict) and "param_groups" in part]
    parameters = [key for key in weights if not key.endswith((".sums", ".mean", ".std"))]
    for index, key in enumerate(parameters):
        if key.endswith("lstm.weight_ih_l0"):
            for optimizer in optimizers:
                state = optimizer["state"].get(index, {})
                state |= {name: x[:, :-1].contiguous() for name, x in state.items() if x.shape == weights[key].shape}
            weights[key] = weights[key][:, :-1]

    for prefix in [key.removesuffix("sums") for key in weights if key.endswith(".sums")]:
        count, total, _ = weights.pop(prefix + "sums")
        variance = weights[prefix + "std"].double().square().where(count > 0, 0)
        weights[prefix + "moments"] = torch.stack(
            [count, total / count.clamp(min=1), variance, torch.zeros_like(count)]
        )

    for old, new in RENAMED_WEIGHTS.items():
        weights = {re.sub(old, new, key): x for key, x in weights.items()}
    return stored | {"agent": weights, "args": stored["args"] | {"old_spaces": True}, "training_only": ["aux_layer"]}


def read_as_before(script: Script, part: Part, args: Args) -> None:
    """Version 0.1.0 took only three axes for an image, kept nothing in float64, and spelled no choice in digits."""
    if not isinstance(part.space, Box):
        return
    if len(part.space.shape) != 3:
        part.image_axes = ()
        part.shape = (math.prod(part.space.shape),)
        part.is_picture = False
        part.is_standardized = args.norm_obs
    if part.dtype == np.float64 or not part.image_axes:
        part.dtype = np.float32


def act_as_before(script: Script, part: ActionPart) -> None:
    """Version 0.1.0 centred an entry with one bound on 0, and took the limits of an integer type for bounds."""
    is_bounded = (part.low > -1e30) & (part.high < 1e30)
    if part.space.dtype.kind == "f":
        is_bounded &= part.space.bounded_below & part.space.bounded_above
    part.centre = np.where(is_bounded, part.high / 2 + part.low / 2, 0)
    part.radius = np.where(is_bounded, part.high / 2 - part.low / 2, 1)
