"""Games in which all move at once (PettingZoo's ParallelEnv). Each agent of each game is a row of the batch.

An agent that is out of its game says `terminated` at every step, so that none of those steps is valid. It may still be
paid, so its episode lasts until the game is over, which info["episode_is_over"] says.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from onefile_rl.envs.games import Game, Games, write_observations
from onefile_rl.envs.info import as_number
from onefile_rl.envs.shared_memory import Buffers
from onefile_rl.envs.workers import WorkerPool
from onefile_rl.errors import EnvError, UsageError
from onefile_rl.protocols import Args, Data
from onefile_rl.trees import leaves, option_counts


class SimultaneousGames(Games):
    """An agent observes its own index as "agent" too and, for --critic-obs state, the game's `state()`."""

    def __init__(self, args: Args, example: Any) -> None:
        super().__init__(args, example)
        own = self.single_observation_space
        parts = dict(own.spaces) if isinstance(own, spaces.Dict) else {"observation": own}
        self.added: dict[str, Any] = {}
        if args.agent_index:
            if "agent" in parts:
                raise UsageError(f'{args.env_id} has a key "agent" of its own: rename it, or use --no-agent-index')
            self.added["agent"] = spaces.Discrete(len(self.agents))
        if "state" in args.critic_obs and "state" not in parts:
            self.added["state"] = self.state_space(example)
        if self.added:
            self.single_observation_space = spaces.Dict([*parts.items(), *self.added.items()])
        self.metadata["num_agents"] = len(self.agents)
        self.usual_late_pay = np.zeros(len(self.agents))

    def state_space(self, game: Any) -> spaces.Space:
        game.reset(seed=0)
        try:
            shape = np.shape(game.state())
        except (NotImplementedError, AttributeError) as error:
            problem = f"--critic-obs state needs the state() of {self.args.env_id}"
            raise UsageError(f"{problem}: give it one, or leave the flag out") from error
        space = getattr(game, "state_space", None)
        return space if space and space.shape == shape else spaces.Box(-np.inf, np.inf, shape)

    def start(self, make_game: Callable[[], Any], seeds: list[int]) -> None:
        self.num_games = len(seeds)
        buffers = self.make_buffers(self.num_games * len(self.agents))
        if "agent" in self.added:
            self.obs["agent"][:] = np.arange(self.num_envs) % len(self.agents)
        holder = partial(
            SimultaneousGame, buffers, self.args.log_info, len(self.agents), [*self.added], self.time_limit
        )
        self.pool = WorkerPool(self.args, seeds, make_game, holder)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = seed or [None] * self.num_games
        info = self.join_infos(self.pool.call("begin", {index: (each,) for index, each in enumerate(seeds)}))
        is_absent = self.outcome[1].copy()
        self.has_played = ~is_absent
        return self.obs, info | {"is_absent": is_absent}

    def step(self, actions: Any) -> Any:
        self.write_actions(slice(None), actions)
        info = self.join_infos(self.pool.step())
        reward, terminated, truncated = self.outcome
        is_out = terminated | truncated
        game_is_over = is_out.reshape(self.num_games, -1).all(1).repeat(len(self.agents))
        info["episode_is_over"] = game_is_over & self.has_played
        self.has_played = (self.has_played | ~is_out) & ~game_is_over
        return self.obs, reward, terminated, truncated, info

    def join_infos(self, by_game: Mapping[int, Mapping[int, Data]]) -> Data:
        size = len(self.agents)
        return self.batch_info({game * size + row: x for game, infos in by_game.items() for row, x in infos.items()})

    def extra_rewards(self, rollout: Data) -> Any:
        """For the step [T, N] with which an agent leaves, all that it is paid afterwards, discounted.

        If the rollout ends before the game does, that agent's usual pay stands in for the rest.
        """
        reward, valid, ended = (rollout[key].cpu().numpy() for key in ("reward", "valid", "ended"))
        if not (reward[~valid].any() or self.usual_late_pay.any()):
            return 0 * rollout["reward"]
        late = np.zeros_like(reward)  # what is paid after each step, while the agent is out
        pay_from = np.zeros_like(reward)  # the same, with that step's own pay
        to_come = np.tile(self.usual_late_pay, self.num_games)
        is_waiting = np.ones((len(reward) + 1, self.num_envs), bool)  # for the end of its game
        for t in reversed(range(len(reward))):
            late[t] = self.args.gamma * to_come * ~ended[t]
            pay_from[t] = to_come = (reward[t] + late[t]) * ~valid[t]
            is_waiting[t] = ~valid[t] & (ended[t] | is_waiting[t + 1])
        totals, counts = (x.reshape(-1, len(self.agents)).sum(0) for x in (pay_from * is_waiting[:-1], is_waiting[:-1]))
        np.divide(totals, counts, out=self.usual_late_pay, where=counts > 0)
        return rollout["reward"].new_tensor(late * valid) * rollout["terminated"]


class SimultaneousGame(Game):
    """`begin` and `step` return the agents' infos by row, or None if all are empty."""

    def __init__(
        self,
        buffers: Buffers,
        logged: tuple[str, ...],
        size: int,
        added: list[str],
        time_limit: int | None,
        make_game: Callable[[], Any],
        index: int,
    ) -> None:
        super().__init__(buffers, logged, make_game, slice(index * size, (index + 1) * size))
        self.time_limit = time_limit
        self.row_of = {agent: row for row, agent in enumerate(self.agents)}
        own_space = copy.deepcopy(self.env.observation_space(self.agents[0]))
        parts = self.obs
        self.state = {path[1:]: x for path, x in parts.items() if path[:1] == ("state",) and "state" in added}
        if added:
            is_dict = isinstance(own_space, spaces.Dict)
            self.obs = {path if is_dict else path[1:]: x for path, x in parts.items() if path[0] not in added}
        own_space.seed(0)
        write_observations(self.obs, slice(None), [own_space.sample()])  # for an agent that has yet to join
        counts = [count for part in leaves(self.action_space).values() for count in option_counts(part)]
        self.first_options = np.array([option == 0 for count in counts for option in range(count)])

    def begin(self, seed: int | None = None) -> dict[int, Data] | None:
        obs, infos = self.env.reset(seed=seed)
        self.length = 0
        self.playing = 0  # how many
        self.is_playing = np.zeros(len(self.agents), bool)
        self.successes: dict[int, Data] = {}  # of the agents that have left
        return self.write(obs, {}, {}, {}, infos)

    def step(self) -> dict[int, Data] | None:
        if not self.playing:
            return self.begin()
        actions = self.actions()
        self.length += 1
        return self.write(*self.env.step({agent: actions[self.row_of[agent]] for agent in self.env.agents}))

    def write(
        self, obs: Mapping, rewards: Mapping, terminations: Mapping, truncations: Mapping, infos: Mapping
    ) -> dict[int, Data] | None:
        self.reward[:] = self.column(rewards, float)
        kept = {self.row_of[agent]: self.kept(info) for agent, info in infos.items() if info and agent in self.row_of}
        has_ending = any(terminations.values()) or any(truncations.values()) or self.length == self.time_limit
        if (
            has_ending
            or not self.playing == len(self.agents) == len(self.env.agents)
            or obs.keys() != self.row_of.keys()
        ):
            self.write_changes(obs, terminations, truncations, kept)
        else:  # the usual step, in which all play on
            write_observations(self.obs, slice(None), [obs[agent] for agent in self.agents])
            if self.state:
                self.write_state(is_complete=True)
        self.let_waiting_agents_pass(kept)
        return kept or None

    def write_changes(self, obs: Mapping, terminations: Mapping, truncations: Mapping, infos: dict[int, Data]) -> None:
        """For a step in which some agents may join, leave or be out."""
        staying = set(self.env.agents)
        stays = np.array([agent in staying for agent in self.agents])
        observes = np.array([agent in obs for agent in self.agents])
        truncated = self.column(truncations, bool)
        terminated = self.column(terminations, bool) | (~stays & ~truncated)
        if (is_blind := ~(observes | terminated | truncated) & self.is_playing).any():
            agent = self.agents[is_blind.argmax()]
            raise EnvError(f"{agent} is in `agents` but got no observation: give it one at each step, or use an AECEnv")
        truncated |= self.length == self.time_limit
        terminated |= ~observes | (truncated & ~self.is_playing)  # there is nothing to bootstrap from
        self.terminated[:] = terminated
        self.truncated[:] = truncated & ~terminated
        was_playing, self.is_playing = self.is_playing, ~(terminated | truncated)
        self.playing = int(self.is_playing.sum())
        if not (self.length or self.playing):
            raise EnvError("no agent is in `agents` and has an observation after reset()")

        rows = np.flatnonzero(~terminated)  # a game need not have a usable view of what has ended
        if len(rows):
            write_observations(self.obs, rows, [obs[self.agents[row]] for row in rows.tolist()])
            if self.state:
                self.write_state(is_complete=not (self.length and terminated.any()))
        self.keep_successes(infos, was_playing)

    def write_state(self, is_complete: bool) -> None:
        try:
            state = self.env.state()
        except Exception:
            if is_complete:
                raise
            return  # Multiwalker has none once a walker has fallen, so the critic keeps the last
        write_observations(self.state, slice(None), [state])

    def column(self, by_agent: Mapping, dtype: type) -> np.ndarray:
        values = [by_agent.get(agent, 0) for agent in self.agents]
        try:
            return np.array(values, dtype).reshape(len(values))
        except (TypeError, ValueError):  # the script names what is not a number
            return np.array(list(map(as_number, values)), dtype)

    def let_waiting_agents_pass(self, infos: dict[int, Data]) -> None:
        """An agent with no legal action is waiting for its turn. It gets one option, and so has nothing to learn."""
        masks = self.obs.get(("action_mask",))
        if masks is not None and masks.shape[1:] == self.first_options.shape:
            masks[~masks.any(1)] = self.first_options
        for info in infos.values():
            if isinstance(mask := info.get("action_mask"), np.ndarray) and not mask.any():
                info["action_mask"] = self.first_options

    def keep_successes(self, infos: dict[int, Data], was_playing: np.ndarray) -> None:
        """What an agent says of its success as it leaves is read when the game is over."""
        for row, info in infos.items():
            if was_playing[row] and not self.is_playing[row]:
                self.successes[row] = {key: info[key] for key in info.keys() & {"is_success", "success"}}
        if not self.playing:
            infos |= {row: success | infos.get(row, {}) for row, success in self.successes.items() if success}
