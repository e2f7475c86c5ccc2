"""rl_games' side of the benchmarks: `rl_games_peer.py WORKLOAD THREADS`, or `rl_games_peer.py solve TASK SEED`."""

import sys
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import gymnasium as gym
import numpy as np
import yaml
from rl_games.common.algo_observer import AlgoObserver
from rl_games.common.ivecenv import IVecEnv
from rl_games.torch_runner import Runner
from targets import Watch
from turns import Clock
from workloads import WORKLOADS, Workload

# The files that it ships for these tasks.
CONFIGS = {
    "CartPole-v1": "ppo_cartpole.yaml",
    "LunarLander-v3": "ppo_lunar_discrete.yaml",
    "HalfCheetah-v5": "mujoco/halfcheetah_envpool.yaml",
    "PongNoFrameskip-v4": "atari/ppo_pong_envpool.yaml",
}


class Envs(IVecEnv):
    """A Gymnasium vector environment or an EnvPool, as rl_games takes it."""

    def __init__(self, vector: Any, on_episode: Callable[[float], None]) -> None:
        self.vector = vector
        self.on_episode = on_episode
        self.returns: Any = 0.0

    def get_env_info(self) -> dict[str, Any]:
        return dict(
            observation_space=self.vector.single_observation_space, action_space=self.vector.single_action_space
        )

    def reset(self) -> np.ndarray:
        return self.vector.reset()[0]

    def step(self, actions: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, _ = self.vector.step(actions)
        ended = terminated | truncated
        self.returns = self.returns + reward
        for episode_return in self.returns[ended]:
            self.on_episode(float(episode_return))
        self.returns[ended] = 0
        return obs, reward, ended, {"time_outs": truncated}


class Ticker(AlgoObserver):
    def __init__(self) -> None:
        self.clock = Clock()

    def after_print_stats(self, frame: int, epoch_num: int, total_time: float) -> None:
        self.clock.tick(frame)


def shipped_settings(env_id: str, threads: int, seed: int) -> dict[str, Any]:
    params = yaml.safe_load(files("rl_games").joinpath("configs", CONFIGS[env_id]).read_text())["params"]
    params["config"].pop("score_to_win", None)
    params["config"].update(device="cpu", max_epochs=10**9, print_stats=False, use_diagnostics=False)
    return params | {"torch_threads": threads, "seed": seed}


def run(params: dict[str, Any], envs: Envs, observer: AlgoObserver) -> None:
    runner = Runner(observer)
    runner.load({"params": params})
    runner.params["config"].update(env_info=envs.get_env_info(), vec_env=envs)
    runner.run_train({})


def equal_work(work: Workload, threads: int, compiles: bool) -> None:
    """With our network and batch, in the environments that our scripts use."""
    params = shipped_settings(work.env_id, threads, seed=1)
    network, config = params["network"], params["config"]
    if work.is_atari:
        import ale_py

        vector: Any = ale_py.AtariVectorEnv("pong", work.num_envs)
        network["cnn"]["activation"] = network["mlp"]["activation"] = "relu"
    else:
        vector = gym.make_vec(work.env_id, work.num_envs)
        network["separate"] = True
        network["mlp"].update(units=[work.width] * 2, activation=work.activation)
    config.update(num_actors=work.num_envs, horizon_length=work.num_steps, mini_epochs=work.epochs)
    config.update(minibatch_size=work.num_envs * work.num_steps // work.minibatches, torch_compile=compiles)
    config.update(normalize_input=work.normalize, normalize_value=work.normalize, clip_value=False)
    config.update(learning_rate=2.5e-4, lr_schedule=None)
    run(params, Envs(vector, lambda _: None), Ticker())


def solve(env_id: str, seed: int) -> None:
    """It compiles by default, but on a CPU that makes these runs longer."""
    watch = Watch(env_id)
    params = shipped_settings(env_id, 1, seed)
    config = params["config"]
    config["torch_compile"] = False
    if config["env_name"] == "envpool":
        import envpool

        vector: Any = envpool.make_gymnasium(env_id, num_envs=config["num_actors"], num_threads=1, seed=seed)
    else:
        vector = gym.make_vec(env_id, config["num_actors"], "sync", {"autoreset_mode": "SameStep"})
        vector.reset(seed=1000 * seed)
    run(params, Envs(vector, watch.add), AlgoObserver())


if __name__ == "__main__":
    if sys.argv[1] == "solve":
        solve(sys.argv[2], int(sys.argv[3]))
    else:
        equal_work(WORKLOADS[sys.argv[1]], int(sys.argv[2]), "compiled" in sys.argv)
