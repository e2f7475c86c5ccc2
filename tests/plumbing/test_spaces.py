"""Spaces, encoders, batch sizes and back ends."""

import gymnasium as gym
import numpy as np
import probes
import pytest
import torch
from gymnasium.wrappers import TransformReward
from harness import Setup, every_script, open_vector, plumbing, same_weights

pytestmark = plumbing
PAIRS = list(zip(probes.OBSERVATIONS, [*probes.ACTIONS] * 2, strict=False))


@pytest.mark.parametrize(("obs", "action"), PAIRS)
@pytest.mark.parametrize("lstm_size", [0, 4])
@every_script
def test_every_space_trains_and_evaluates_with_legal_actions(script, obs, action, lstm_size):
    flags = f"--env-id probes:Random-v0 --lstm-size {lstm_size} --hidden-size 8 --init-log-std 1 --run-dir run"
    args = script.args(flags, "--eval-episodes 2", {"obs": obs, "action": action})
    initial = script.module.make_agent(args).state_dict()
    assert script.module.train(args)["global_step"] >= 96
    trained = torch.load("run/checkpoint.pt")["agent"]
    for key in trained:
        assert trained[key].isfinite().all()
        assert "weight" not in key or not torch.equal(trained[key], initial[key]), f"{key} did not train"


@pytest.mark.parametrize(
    ("obs", "dtype", "shape", "scale"),
    [
        ("grid", torch.uint8, (7, 7, 3), 1),
        ("bool-grid", torch.uint8, (10, 10, 4), 1),
        ("picture", torch.uint8, (64, 64, 3), 1 / 255),
        ("float-picture", torch.float32, (40, 40, 1), 1),
    ],
)
def test_only_pictures_are_divided_by_255(script, obs, dtype, shape, scale):
    setup = Setup(script, "--env-id probes:Random-v0 --no-norm-obs", {"obs": obs})
    images, encoder, seen = setup.collect()["obs"]["obs"][0], setup.agent.encoder.parts["obs"], []
    assert (images.dtype, images.shape[1:]) == (dtype, shape)
    encoder.convs.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    encoder(images)
    torch.testing.assert_close(seen[0].permute(0, 2, 3, 1), scale * images.float())


@pytest.mark.parametrize("encoder", ["mlp", "small", "nature", "impala"])
@every_script
def test_each_encoder_trains(script, encoder):
    flags = script.small(), "--env-id probes:Random-v0 --hidden-size 8 --encoder", encoder, {"obs": "picture"}
    assert f"network       {encoder}," in script.train(*flags).output


def test_box_actions_are_rescaled_and_clipped_for_the_environment_only(script):
    setup = Setup(script, "--env-id probes:Random-v0 --init-log-std 2", {"action": "box"})
    actions = torch.tensor([[0.4, -7, 3, 1], [-5, 1e6, -2, 0]])
    assert setup.envs.actions.to_env(actions).tolist() == [[[17, -7], [4, -0.5]], [[10, 1e6], [0, -0.75]]]
    assert setup.collect()["action"].abs().max() > 5


@every_script
def test_infinite_bounds(script):
    flags = "--env-id probes:Target-v0 --num-envs 32 --total-timesteps 15000 --learning-rate 5e-3 --eval-greedy"
    run = script.train(script.small(), flags, "--eval-episodes 1", {"low": "-inf", "high": "inf", "best": [3]})
    assert run.json("eval")["returns"][0] > -0.2


@pytest.mark.scripts("ppo", "ppo_multigpu")
def test_odd_batch_sizes(script):
    run = script.train(script.small(), "--num-envs 1 --num-steps 5 --num-minibatches 2")
    assert all(x.isfinite().all() for x in run.checkpoint()["agent"].values())
    assert script.train(script.small(), "--num-envs 1 --num-steps 2 --num-minibatches 2").step() >= 96


def test_sync_and_async_give_the_same_weights(script):
    flags = script.small(), "--env-id probes:Random-v0", {"obs": "nested"}
    sync, other = (script.train(*flags, "--vectorization", kind) for kind in ("sync", "async"))
    assert same_weights(sync, other) and "WorkerEnvs" in other.output
    assert "text is dropped: obs/mission" in sync.output


def test_a_native_vector_env_is_used_and_takes_a_time_limit(script):
    run = script.train(script.small(), {"max_episode_steps": 4})
    assert "CartPoleVectorEnv" in run.output and set(run.episodes()[:, 2]) == {4}


def test_a_module_in_the_working_directory(script, tmp_path):
    (tmp_path / "my_env.py").write_text("import gymnasium, probes\ngymnasium.register('Tiny-v0', probes.Bandit)")
    assert script.train(script.small(), "--env-id my_env:Tiny-v0 --vectorization async").step() == 96


@pytest.mark.parametrize(("env_id", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_atari_ids(script, env_id, sticky, monkeypatch):
    import ale_py

    calls, real = [], ale_py.ALEVectorInterface
    monkeypatch.setattr(ale_py, "ALEVectorInterface", lambda **kwargs: calls.append(kwargs) or real(**kwargs))
    envs = open_vector(script.module, script.module.Args(env_id), [1])
    frames = [envs.step(np.zeros(1, int))[-1]["episode_frame_number"][0] for _ in range(3)]
    assert calls[0]["repeat_action_probability"] == sticky and np.diff(frames).tolist() == [4, 4]


@pytest.mark.slow
def test_atari_repeats_and_takes_a_time_limit(script):
    flags = script.small(), "--env-id ALE/Breakout-v5 --num-envs 2 --hidden-size 8", {"max_episode_steps": 10}
    first, second = script.train(*flags), script.train(*flags)
    assert "AtariVectorEnv, preset atari" in first.output and same_weights(first, second)
    assert set(first.episodes()[:, 2]) == {10}


@every_script
@pytest.mark.slow
def test_envpool(script):
    run = script.train(script.small(), "--vectorization envpool --eval-episodes 2", {"max_episode_steps": 5})
    assert "EnvPool" in run.output and run.json("eval")["lengths"] == [5, 5]
    assert {tuple(row) for row in run.episodes()[:, 1:3]} == {(5, 5)}


@pytest.mark.scripts("ppo", "ppg")
@pytest.mark.slow
@pytest.mark.sampled
def test_procgen_through_a_short_cycle(script):
    run = script.train(script.small(), "--env-id StarpilotEasy-v0 --eval-episodes 1 --eval-max-steps 5")
    assert "preset procgen" in run.output and "impala" in run.output
    assert np.isfinite(run.chart("losses/aux/kl_loss" if script.name == "ppg" else "losses/approx_kl")).all()


@every_script
def test_presets_follow_the_environment_and_yield_to_flags(script):
    parse, default = script.module.parse_args, script.module.Args()
    assert parse([]).preset == "discrete" and parse(["--env-id", "Pendulum-v1"]).preset == "continuous"
    atari = parse(["--preset", "atari", "--total-timesteps", "1e6", "--learning-rate", str(default.learning_rate)])
    assert atari.clip_reward and atari.learning_rate == default.learning_rate
    assert atari.total_timesteps == 1_000_000 and type(atari.total_timesteps) is int
    assert not parse(["--preset", "atari", "--no-clip-reward"]).clip_reward


def test_wrappers_apply_or_are_refused(script, monkeypatch):
    monkeypatch.setattr(script.module, "WRAPPERS", [lambda env: TransformReward(env, lambda reward: -reward)])
    assert (Setup(script, "--no-norm-reward").collect()["reward"][0] == -1).all()
    with pytest.raises(script.module.UsageError, match="WRAPPERS"):
        script.args("--env-id ALE/Pong-v5")


@pytest.mark.parametrize(
    ("shape", "stored"),
    [((4, 84, 84, 3), (84, 84, 12)), ((4, 3, 40, 36), (40, 36, 12)), ((200, 200), (200, 200, 1)), ((20, 200), (4000,))],
)
def test_stacked_and_grey_pictures_get_a_cnn(script, shape, stored):
    space, args = gym.spaces.Box(0, 255, shape, np.uint8, seed=0), script.module.Args()
    (part,), picture = script.module.observed_parts(space, args), space.sample()
    image, encoder = part.encode(picture[None]), script.module.Encoder(space, args)
    assert image.shape[1:] == stored and encoder.kinds == {"nature" if len(stored) == 3 else "mlp"}
    assert encoder({"obs": torch.tensor(image)}).shape == (1, encoder.size)
    if len(shape) == 4:
        assert (image[0, :, :, 5] == (picture[1, :, :, 2] if shape[-1] == 3 else picture[1, 2])).all()


def test_a_huge_discrete_observation_is_narrow_and_learned(script):
    space = gym.spaces.MultiDiscrete([50_000, 3], start=[-7, 1])
    (part,) = script.module.observed_parts(space, script.module.Args())
    codes = part.encode(np.c_[np.arange(50_000) - 7, np.ones(50_000, int)])
    assert codes.shape[1] == 64 + 64 + 13 + 3 and len(np.unique(np.packbits(codes == 1, 1), axis=0)) == 50_000
    run = script.train("--env-id probes:Table-v0 --total-timesteps 10000 --gamma 0.5 --eval-greedy")
    assert run.json("eval")["returns"] == [8] * 10


def test_a_wide_image_keeps_its_offset(script):
    flags = "--env-id probes:Cue-v0 --total-timesteps 8000 --gamma 0.5 --hidden-size 8 --eval-greedy"
    assert (
        script.train(flags, {"dtype": "int32", "offset": 2e7, "shape": [3, 3, 1]}).json("eval")["returns"] == [8] * 10
    )


def register_pong(monkeypatch, **changes):
    import ale_py  # noqa: F401

    kwargs = {key: x for key, x in (gym.spec("ALE/Pong-v5").kwargs | changes).items() if x is not ...}
    spec = gym.envs.registration.EnvSpec("MyPong-v0", "ale_py.env:AtariEnv", kwargs=kwargs, max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)


@pytest.mark.parametrize(
    ("changes", "actions", "frames"),
    [(dict(full_action_space=True), 18, 4), (dict(frameskip=...), 6, 4), (dict(frameskip=2, mode=None), 6, 2)],
)
def test_atari_registered_again_keeps_its_settings(script, monkeypatch, changes, actions, frames):
    register_pong(monkeypatch, **changes)
    envs = open_vector(script.module, script.module.Args("MyPong-v0"), [1])
    results = [envs.step(np.zeros(1, int)) for _ in range(3)]
    assert envs.single_action_space.n == actions and [result[3][0] for result in results] == [False, False, True]
    assert set(np.diff([result[4]["episode_frame_number"][0] for result in results])) == {frames}


@pytest.mark.parametrize("changes", [dict(mode=1), dict(difficulty=1), dict(obs_type="ram"), dict(episodic_life=True)])
def test_atari_settings_that_cannot_be_kept_are_refused_by_name(script, monkeypatch, changes):
    register_pong(monkeypatch, **changes)
    with pytest.raises(script.module.UsageError, match=f"registered with {min(changes)}"):
        script.args("--env-id MyPong-v0")


def test_atari_in_colour_gets_a_cnn(script):
    assert Setup(script, "--env-id ALE/Pong-v5 --hidden-size 4", {"grayscale": False}).agent.encoder.kinds == {"nature"}


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(
    ("env_id", "preset"),
    [
        ("CartPole", "discrete"),
        ("probes:Target", "continuous"),
        ("ALE/Pong", "atari"),
        ("CoinrunExploration-v0", "procgen"),
    ],
)
def test_ids_resolve_as_their_libraries_do(script, env_id, preset):
    args = script.args("--total-timesteps 1 --num-steps 1 --hidden-size 4 --env-id", env_id)
    assert args.preset == preset and script.module.train(args)["global_step"] == 4


@pytest.mark.parametrize(
    ("bound", "encoder", "kind"),
    [(1, "auto", "nature"), (1, "mlp", "mlp"), (np.inf, "auto", "mlp"), (1e4, "small", "small")],
)
def test_a_table_keeps_statistics_for_each_entry(script, bound, encoder, kind):
    encoder = script.module.Encoder(gym.spaces.Box(-bound, bound, (40, 40)), script.module.Args(encoder=encoder))
    assert encoder.kinds == {kind} and (kind != "mlp" or encoder.parts["obs"].mean.shape == (1600,))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (5, np.inf, np.float64, [5, 5, 6, 7]),
        (5, np.inf, np.int16, [5, 5, 6, 7]),
        (5, np.finfo(np.float32).max, np.float32, [5, 5, 6, 7]),
        (-np.inf, np.inf, np.float16, [-9, -1, 0, 1]),
        (-np.inf, -5, np.int64, [-15, -7, -6, -5]),
        (-1000, np.inf, np.float32, [-9, -1, 0, 1]),
        (0, 10**10, np.int64, [0, 0, 5 * 10**9, 10**10]),
        (2**62 + 1, 2**62 + 1, np.int64, [2**62 + 1] * 4),
    ],
)
def test_where_actions_land_in_a_box(script, low, high, dtype, expected):
    actions = script.module.Actions(gym.spaces.Box(low, high, (), dtype), script.module.Args())
    assert actions.to_env(torch.tensor([[-9.0], [-1], [0], [1]])).tolist() == expected
