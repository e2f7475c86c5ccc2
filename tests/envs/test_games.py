"""PettingZoo games: the bookkeeping, on games with known answers, and the rest of the product on them."""

import itertools
import signal
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from harness import Folder, Setup, every_script, frames, ppo_only, trained
from in_process import call
from launchers import SMALL, succeed, torchrun
from probes import ACTIONS, OBSERVATIONS, as_arrays
from small_games import Ledger, Nim

from onefile_rl.errors import EnvError, UsageError
from onefile_rl.policy import export
from onefile_rl.training import self_play

pytestmark = ppo_only
RELAY, LEDGER, NIM = (f"--env-id small_games:{name}" for name in ("Relay", "Ledger", "Nim"))


def records(run):
    return Counter(map(tuple, run.episodes()[:, 1:3].tolist()))


@every_script
@pytest.mark.parametrize("flags", ["--lstm-size 4 --critic-obs state", ""], ids=["mappo", "ippo"])
def test_each_agent_s_steps_count_once_and_pay_that_agent(script, flags):
    run = Folder(trained(script, RELAY, flags, "--eval-episodes 2", {"masked": bool(flags)}))
    assert records(run) == {(1, 1): 16, (20, 2): 16, (300, 3): 16} and run.step() == 96
    assert run.json("eval")["returns"] == [1, 20, 300] * 2
    script.module.train(script.module.Args(run_dir=run.path, total_timesteps=192))
    assert set(records(run).values()) == {32}


def test_an_agent_that_has_left_gets_no_weight_and_a_time_limit_bootstraps(script):
    setup = Setup(script, RELAY, "--num-envs 1 --num-steps 5 --no-norm-reward --gamma 0.5 --gae-lambda 0")
    rollout = setup.collect()
    assert rollout["valid"].T.int().tolist() == [[1, 0, 0, 0, 1], [1, 1, 0, 0, 1], [1, 1, 1, 0, 1]]
    assert rollout["start"][4].all() and not rollout["start"][1:4, 2].any()
    returns = setup.batch(rollout)["return"]
    assert [returns[0, 0].item(), returns[1, 1].item()] == pytest.approx([1, 10])
    assert rollout["obs"]["obs/observation"][3, 2] == 3
    assert returns[2, 2].item() == pytest.approx(100 + 0.5 * rollout["value"][3, 2].item())


def test_an_agent_may_join_late_and_a_game_may_be_cut_short(script):
    assert records(Folder(trained(script, RELAY, {"late": True}))) == {(1, 1): 16, (20, 2): 16, (300, 3): 16}
    assert set(records(Folder(trained(script, RELAY, {"max_episode_steps": 2})))) == {(1, 1), (20, 2), (200, 2)}


def test_the_policy_knows_which_agent_it_is(script):
    policy = script.module.load_policy(trained(script, RELAY, "--total-timesteps 3000", {"coded": True}))
    assert [policy({"observation": np.zeros(1), "agent": agent}) for agent in range(3)] == [0, 1, 2]


def test_only_the_critic_sees_the_state(script):
    setup = Setup(script, RELAY, "--critic-obs state")
    batch = setup.batch()
    other = batch | {"obs": batch["obs"] | {"obs/state": batch["obs"]["obs/state"] + 1}}
    (policy, value), (same_policy, other_value) = setup.outputs(batch), setup.outputs(other)
    assert batch["obs"]["obs/state"][:3, 0].tolist() == [[0, 3], [1, 2], [2, 1]]
    assert torch.equal(policy.log_probs, same_policy.log_probs) and (value != other_value).all()


@pytest.mark.parametrize("lstm_size", [0, 4])
def test_in_turns_each_reward_goes_to_its_player_in_either_seat(script, lstm_size):
    run = Folder(trained(script, LEDGER, f"--eval-episodes 4 --lstm-size {lstm_size}"))
    counts = records(run)
    assert set(counts) == {(11111, 3), (-22222, 2)} and max(counts.values()) < 1.3 * min(counts.values())
    assert sorted(run.json("eval")["returns"]) == [-22222] * 2 + [11111] * 2 and run.json("eval")["success_rate"] == 0.5


def test_a_move_is_paid_all_that_comes_before_the_next(script):
    rollout = Setup(script, LEDGER, "--num-envs 2 --num-steps 3").collect()
    assert sorted(rollout["reward"].T.tolist()) == [[-22, -22200, 0], [111, 1000, 10000]]


def test_self_play_finds_the_winning_moves_and_keeps_a_bounded_pool(script, monkeypatch):
    monkeypatch.setattr(self_play, "SNAPSHOT_STEPS", 500)
    flags = "--num-envs 32 --total-timesteps 15000 --hidden-size 32 --learning-rate 5e-3 --eval-episodes 100"
    run, game = Folder(trained(script, NIM, flags)), Nim()
    policy, moves = script.module.load_policy(run.path), []
    for stones in 10, 7, 6, 5, 3, 2, 1:
        game.t = 10 - stones
        moves.append(stones - 1 - policy(game.observe("first")))
    assert moves == [8, 4, 4, 4, 0, 0, 0] and run.json("eval")["success_rate"] > 0.85
    steps = [each["step"] for each in run.checkpoint()["progress"]["opponents"]]
    assert len(steps) == 10 and steps[0] == 0 and steps[-1] > 14_000 and np.diff(steps).max() < 4000
    assert run.chart("charts/win_rate_against_random")[-3:, 1].mean() > 0.85
    assert 0.4 < run.chart("charts/win_rate_against_pool")[-10:, 1].mean() < 0.85


def signal_in_a_move():
    def play(game, *arguments):
        if next(moves) == 2000:
            signal.raise_signal(signal.SIGTERM)
        return real(game, *arguments)

    real, Nim.play, moves = Nim.play, play, itertools.count()
    self_play.SNAPSHOT_STEPS = 100


def test_a_signal_in_self_play_saves_the_run_with_its_pool(script):
    script.run(script.small(), NIM, "--total-timesteps 1e9 --run-dir run", code=143, prepare=signal_in_a_move)
    run = Folder("run")
    pool = run.checkpoint()["progress"]["opponents"]
    assert run.step() > 200 and len(pool) > 2
    script.module.train(script.module.Args(run_dir="run", total_timesteps=run.step() + 1))
    torch.testing.assert_close(run.checkpoint()["progress"]["opponents"], pool, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["mixed", "scalar-box"])
def test_random_and_learned_opponents_move_in_any_space(script, monkeypatch, kind):
    def step(game, action):
        assert action is None or space.contains(as_arrays(action))
        real(game, None if action is None else int(np.argmax(game.shown(game.agent_selection)[1])))

    space, real = ACTIONS[kind], Ledger.step
    monkeypatch.setattr(Ledger, "step", step)
    monkeypatch.setattr(Ledger, "action_space", lambda game, agent: space)
    monkeypatch.setattr(Ledger, "observation_space", lambda game, agent: OBSERVATIONS["scalar"])
    monkeypatch.setattr(Ledger, "observe", lambda game, agent: np.float32(0))
    assert sorted(Folder(trained(script, LEDGER, "--eval-episodes 2")).json("eval")["returns"]) == [-22222, 11111]


def test_a_game_that_never_removes_its_players_gets_a_message(script, monkeypatch):
    monkeypatch.setattr(Nim, "_was_dead_step", lambda game, action: None)
    with pytest.raises(EnvError, match="last turn"):
        trained(script, NIM)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([RELAY, {"odd": True}], "pad_observations_v0"),
        ([RELAY, "--vectorization async"], "--vectorization"),
        (["--env-id mpe2.simple_spread_v4:env"], "parallel_env"),
        (["--env-id collections:OrderedDict"], "PettingZoo game"),
    ],
)
def test_refusals(script, flags, message):
    with pytest.raises(UsageError, match=message):
        trained(script, *flags)


@pytest.mark.parametrize("game", [RELAY, NIM])
def test_curves_and_video(script, game):
    run = Folder(trained(script, game, "--eval-episodes 2 --eval-interval 40 --capture-video"))
    assert len(run.chart("eval/episodic_return")) >= 2 and Folder(run.path / "best").step() > 0
    assert len(frames(max(run.path.glob("videos/*.mp4")))) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("game", [RELAY, pytest.param(LEDGER, marks=pytest.mark.exhaustive)])
def test_two_ranks(game):
    run = succeed(torchrun(2, SMALL, game, "--eval-episodes 2"))
    assert set(records(run)) in ({(1, 1), (20, 2), (300, 3)}, {(11111, 3), (-22222, 2)})


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("game", "obs"),
    [
        (RELAY, {"observation": np.float32([1]), "agent": 2}),
        (NIM, {"observation": 2, "action_mask": np.int8([0, 1, 0])}),
    ],
    ids=["at once", "in turns"],
)
def test_the_export(script, game, obs):
    run = trained(script, game)
    call(export.main, run, "--out policy.onnx")
    feed = {f"obs/{key}": np.array([x]) for key, x in obs.items()}
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], feed)
    assert action.tolist() == [script.module.load_policy(run)(obs)]
