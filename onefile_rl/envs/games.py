"""What both kinds of PettingZoo game share, as a vector environment that resets on the next step."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from onefile_rl.envs.crew import Crew
from onefile_rl.envs.info import batched_info, kept_info
from onefile_rl.script import Args, Data, Script

Result = tuple[Any, float, bool, bool, Data]  # one row's observation, reward, terminated, truncated and info


class Host:
    """Holds one game, in whichever process steps it. What a subclass's methods return must be fit to pickle."""

    def __init__(self, script: Script, args: Args, index: int) -> None:
        kwargs = {name: x for name, x in args.env_kwargs.items() if name != "max_episode_steps"}
        self.game = script.find_maker(args.env_id)(**kwargs)
        self.info_keys = ["is_success", "success", "lives", *script.INFO_KEYS, *args.log_info]

    def kept(self, info: Data) -> Data:
        return kept_info(info, self.info_keys)

    def close(self) -> None:
        self.game.close()


class Games(VectorEnv):
    """A subclass calls `set_rows`, and gives `begin` and `play` for lists of rows."""

    def __init__(self, script: Script, args: Args, host: type[Host], seeds: list[int], cleanup: ExitStack) -> None:
        self.script = script
        self.args = args
        self.time_limit = args.env_kwargs.get("max_episode_steps")
        self.num_games = len(seeds)
        self.crew = Crew(script, args, host, seeds, cleanup)
        self.first_game = self.crew.own.members[0].game
        self.agents = list(self.first_game.possible_agents)
        fps = getattr(self.first_game, "metadata", {}).get("render_fps", 15)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_fps": fps}

    def common_space(self, kind: str) -> Space:
        """The "observation" or "action" space, which all agents must share."""
        first, *others = (getattr(self.first_game, f"{kind}_space")(agent) for agent in self.agents)
        for other in others:
            if other != first:
                problem = f"the agents of {self.args.env_id} share a policy, but have the {kind} spaces"
                padding = {"observation": "pad_observations_v0", "action": "pad_action_space_v0"}[kind]
                remedy = f"give a function that wraps the game in SuperSuit's {padding}"
                raise self.script.UsageError(f"{problem} {first!s:.200} and {other!s:.200}: {remedy}")
        return first

    def set_rows(self, count: int, observation_space: Space) -> None:
        self.num_envs = count
        self.single_observation_space = observation_space
        self.single_action_space = self.common_space("action")
        self.observation_space = batch_space(observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.parts = self.script.observed_parts(observation_space, self.args)

    def begin(self, seeds: Sequence[int | None]) -> list[Result]:
        raise NotImplementedError

    def play(self, actions: list[Any]) -> list[Result]:
        raise NotImplementedError

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, *_, info = self.batched(self.begin(seed or [None] * self.num_games))
        return obs, info

    def step(self, actions: Any) -> Any:
        return self.batched(self.play(list(iterate(self.action_space, actions))))

    def render(self) -> Any:
        return [self.first_game.render()]

    def batched(self, results: list[Result]) -> tuple:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        outcome = self.script.as_outcome(self.args, len(results), rewards, terminated, truncated)
        return self.stacked(observations), *outcome, batched_info(dict(enumerate(infos)), len(infos))

    def stacked(self, observations: Sequence[Any]) -> Any:
        for part in self.parts:
            for obs in observations:
                part.find(obs)  # Gymnasium would fail obscurely on a misfit, or broadcast it
        space = self.single_observation_space
        empty: Any = create_empty_array(space, len(observations))
        return concatenate(space, observations, empty)
