"""Tries before training what would otherwise fail hours into it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from gymnasium import Space

from onefile_rl.feature import Feature
from onefile_rl.script import Agent, Args, Script

SECOND_ENV = (
    "If a process can hold only one environment, use --vectorization async, or --eval-only --capture-video later"
)


def try_playing(script: Script, agent: Agent, args: Args, opener: Callable) -> None:
    """Play one step of an evaluation. In training, do so beside another environment, which must survive that."""
    args = replace(args, eval_episodes=1, eval_max_steps=1)
    with script.caller_undisturbed(), ExitStack() as cleanup:
        other = None
        if not args.eval_only and script.env_family(args) != "simulator":
            other = script.start_envs(script.open_vector(args, [0], cleanup), args, script.device_of(agent))
        script.play(agent, args, opener)
        if other:
            script.play_one_each(agent, other, args)


class OtherSettings(Feature):
    """--eval-env-kwargs, which must leave the spaces as the agent knows them."""

    def check(self, agent: Agent) -> None:
        script = self.script
        if not isinstance(self.args.eval_env_kwargs, dict):
            raise script.UsageError("""--eval-env-kwargs must be a JSON object, such as '{"size": 5}'""")
        try:
            with script.caller_undisturbed():
                spaces = script.env_spaces(script.for_evaluation(self.args))
        except script.UsageError as error:
            raise script.UsageError(f"with --eval-env-kwargs, {error}") from error
        if self.layout(*spaces) != self.layout(*agent.env_spaces):
            problem = f"--eval-env-kwargs must keep the spaces that the agent knows, {agent.env_spaces!s:.300}"
            raise script.UsageError(f"{problem}, and gives {spaces!s:.300}")

    def layout(self, observation_space: Space, action_space: Space) -> tuple:
        """All of the spaces that the agent depends on, which leaves out the bounds of observations."""
        parts = self.script.observed_parts(observation_space, self.args)
        return action_space, [(part.key, part.space.shape, part.shape, part.dtype, part.is_picture) for part in parts]
