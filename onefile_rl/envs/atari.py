"""Atari ids that were registered with settings of their own."""

import inspect

from gymnasium.envs.registration import EnvSpec

from onefile_rl.script import Args, Data, Script

IMPLIED = ("frameskip", 1), ("obs_type", "rgb"), ("obs_type", "grayscale"), ("render_mode", "rgb_array")
OURS = {"episodic_life", "life_loss_info", "reward_clipping", "autoreset_mode", "batch_size"}  # flags decide these


def settings(script: Script, args: Args, spec: EnvSpec) -> Data:
    """The id's settings, as arguments for ALE's vector environment."""
    from ale_py.vector_env import AtariVectorEnv

    registered = dict(repeat_action_probability=0.25, max_episode_steps=spec.max_episode_steps) | spec.kwargs
    registered = {name: x for name, x in registered.items() if x is not None and (name, x) not in IMPLIED}
    if not isinstance(registered.get("frameskip", 4), int):
        raise script.UsageError(f"{args.env_id} skips frames at random: use an ALE/...-v5 or NoFrameskip-v4 id")
    if args.old_spaces:  # version 0.1.0 read only these two
        return {name: registered[name] for name in ("game", "repeat_action_probability")}
    known = {*inspect.signature(AtariVectorEnv).parameters, "max_episode_steps"} - OURS
    unknown = sorted(registered.keys() - known) + [wrapper.name for wrapper in spec.additional_wrappers]
    if unknown:
        problem = f"{args.env_id} is registered with {unknown[0]}, which ALE's vector environment lacks"
        raise script.UsageError(f"{problem}: remove it")
    return registered
