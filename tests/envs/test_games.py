"""PettingZoo games: the bookkeeping, on games with known answers, and the rest of the product on them."""

import itertools
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT, Folder, Setup, every_script, frames, ppo_only, trained
from hypothesis import given
from hypothesis import strategies as st
from in_process import call
from launchers import SMALL, succeed, torchrun
from probes import ACTIONS, OBSERVATIONS, as_arrays
from small_games import Farewell, Ledger, Nim

from benchmarks import judges
from onefile_rl.errors import EnvError, UsageError
from onefile_rl.policy import export
from onefile_rl.training import self_play

pytestmark = ppo_only
RELAY, LEDGER, NIM, CROWD = (f"--env-id small_games:{name}" for name in ("Relay", "Ledger", "Nim", "Crowd"))
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"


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
    assert run.json("eval")["returns"] == [11111, -22222] * 4


def test_a_move_is_paid_all_that_comes_before_the_next(script):
    rollout = Setup(script, LEDGER, "--num-envs 2 --num-steps 3 --magnet 0").collect()
    assert sorted(rollout["reward"].T.tolist()) == [[-22, -22200, 0], [111, 1000, 10000]]


def test_self_play_finds_the_winning_moves_and_rates_them(script, monkeypatch):
    monkeypatch.setattr(self_play, "LEAST_STEPS", 0)
    flags = "--num-envs 32 --total-timesteps 15000 --hidden-size 32 --learning-rate 5e-3 --eval-episodes 50"
    run, game = Folder(trained(script, NIM, flags, "--eval-interval 3000")), Nim()
    policy, moves = script.module.load_policy(run.path), []
    for stones in 10, 7, 6, 5, 3, 2, 1:
        game.t = 10 - stones
        moves.append(stones - 1 - policy(game.observe("first")))
    assert moves == [8, 4, 4, 4, 0, 0, 0]
    result = run.json("eval")
    assert len(result["returns"]) == 100 and sum(result["returns"]) == 0 and "success_rate" not in result
    steps = [each["step"] for each in run.checkpoint()["progress"]["opponents"]]
    assert len(steps) == 6 and steps[0] == 0 and steps[-1] > 14_000 and np.diff(steps).max() < 6000
    ratings = run.chart("charts/rating")[:, 1]
    assert ratings[-5:].mean() > ratings[0] + 100 and result["rating"] > 200
    assert Folder(run.path / "best").json("eval")["rating"] == run.chart("eval/rating")[:, 1].max()


@given(rating=st.integers(-300, 300), stake=st.sampled_from([1, 50]))
def test_a_rating_follows_elo_s_expected_score(rating, stake):
    rivals = np.repeat([-100, 100], 200)
    expected = 1 / (1 + 10 ** ((rivals - rating) / 400))
    leads = stake * np.where(np.tile(np.arange(200), 2) + 0.5 < 200 * expected, 1, -1)
    assert self_play.performance_rating(leads, rivals) == pytest.approx(rating, abs=10)


def signal_in_a_move():
    def play(game, *arguments):
        if next(moves) == 6000:
            signal.raise_signal(signal.SIGTERM)
        return real(game, *arguments)

    real, Nim.play, moves = Nim.play, play, itertools.count()
    self_play.LEAST_STEPS, self_play.RATINGS = 100, 10**9


def test_a_signal_in_self_play_saves_the_run_with_its_copies(script):
    script.run(script.small(), NIM, "--total-timesteps 1e9 --run-dir run", code=143, prepare=signal_in_a_move)
    run = Folder("run")
    pool = run.checkpoint()["progress"]["opponents"]
    assert run.step() > 200 and len(pool) > 2
    script.module.train(script.module.Args(run_dir="run", total_timesteps=run.step() + 1))
    torch.testing.assert_close(run.checkpoint()["progress"]["opponents"], pool, rtol=0, atol=0)
    assert run.checkpoint()["progress"]["magnet"]["weights"].keys() == run.checkpoint()["agent"].keys()


@pytest.mark.parametrize("kind", ["mixed", "scalar-box"])
def test_the_other_seats_move_in_any_space(script, monkeypatch, kind):
    def step(game, action):
        assert action is None or space.contains(as_arrays(action))
        real(game, None if action is None else int(np.argmax(game.shown(game.agent_selection)[1])))

    space, real = ACTIONS[kind], Ledger.step
    monkeypatch.setattr(Ledger, "step", step)
    monkeypatch.setattr(Ledger, "action_space", lambda game, agent: space)
    monkeypatch.setattr(Ledger, "observation_space", lambda game, agent: OBSERVATIONS["scalar"])
    monkeypatch.setattr(Ledger, "observe", lambda game, agent: np.float32(0))
    assert sorted(Folder(trained(script, LEDGER, "--eval-episodes 1")).json("eval")["returns"]) == [-22222, 11111]


@pytest.mark.parametrize("ending", ["usual", "stay", "vanish"])
def test_every_seat_gets_what_is_paid_while_it_waits_and_after_it_has_left(script, ending):
    run = Folder(trained(script, "--env-id small_games:Farewell --eval-episodes 2", {"ending": ending}))
    assert set(records(run)) == {(111, 1)} and run.json("eval")["returns"] == [111] * 6


def test_a_player_that_holds_up_the_game_gets_a_message(script, monkeypatch):
    monkeypatch.setattr(Farewell, "_was_dead_step", lambda game, action: None)
    with pytest.raises(EnvError, match="step.None"):
        trained(script, "--env-id small_games:Farewell")


def test_a_time_limit_ends_a_game_in_turns_and_bootstraps_from_the_learner_s_own_view(script):
    rollout = Setup(script, LEDGER, "--num-envs 2 --num-steps 2 --magnet 0", {"max_episode_steps": 1}).collect()
    assert rollout["truncated"][0].all() and not rollout["terminated"].any()
    assert sorted(rollout["obs"]["obs/observation"][1].tolist()) == [3, 8]


def test_the_other_seats_remember_their_own_games_as_a_loaded_policy_does(script, monkeypatch):
    def play(game, player, action):
        game.moves = [*(game.moves if game.t else []), (player, game.observe(player), action)]
        games.extend([game.moves] * (game.t == 4))
        return real(game, player, action)

    run, real, games = trained(script, LEDGER, "--lstm-size 8 --learning-rate 0.3"), Ledger.play, []
    monkeypatch.setattr(Ledger, "play", play)
    script.module.train(script.module.Args(run_dir=run, eval_only=True, eval_greedy=True, eval_episodes=9))
    for moves in games[:9]:
        policies = {player: script.module.load_policy(run) for player in Ledger.possible_agents}
        assert [policies[player](obs) for player, obs, _ in moves] == [action for *_, action in moves]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "best"),
    [("Gambit", [0]), ("Signal", [1]), ("Bargain", [0, 2, 3]), ("Circle", [3]), ("converted_circle", [3])],
)
def test_the_defaults_find_the_best_play(script, game, best):
    run = script.train(f"--env-id small_games:{game} --total-timesteps 1e5 --eval-episodes 30 --eval-greedy --no-cuda")
    result = run.json("eval")
    assert sorted(set(result["returns"])) == best and ("rating" in result) == (game == "Gambit")


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_kuhn_poker_is_hard_to_exploit(script, seed):
    run = script.train(f"--env-id examples.kuhn_poker:KuhnPoker --total-timesteps 1.5e5 --seed {seed} --no-cuda")
    assert judges.exploitability(judges.chances_of_betting(script.module.load_policy(run.path))) < 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_tic_tac_toe_cannot_be_beaten(script, seed):
    run = script.train(f"--env-id {TIC_TAC_TOE} --total-timesteps 2.5e5 --seed {seed} --no-cuda")
    assert [judges.lines_that_beat(script.module.load_policy(run.path), seat) for seat in (0, 1)] == [0, 0]


def test_the_judges_know_good_play_from_bad():
    nash = {(0, ""): 0, (1, ""): 0, (2, ""): 0, (0, "0"): 1 / 3, (1, "0"): 0, (2, "0"): 1}
    nash |= {(card, history): [0, 1 / 3, 1][card] for card in range(3) for history in ("1", "01")}
    assert judges.exploitability(nash) == pytest.approx(0, abs=1e-9)
    assert judges.exploitability(dict.fromkeys(nash, 0.5)) == pytest.approx(11 / 24)
    assert judges.lines_that_beat(lambda obs: obs["action_mask"].argmax(), 0) > 0
    assert judges.connect_four_results(judges.alpha_beta(2), lambda obs: obs["action_mask"].argmax(), 10)[0] >= 0.7


@pytest.mark.slow
def test_a_person_plays_against_the_agent(script):
    command = [
        sys.executable,
        ROOT / "examples/play.py",
        trained(script, "--env-id", TIC_TAC_TOE),
        "--env-id",
        TIC_TAC_TOE,
    ]
    output = subprocess.check_output(command, input="\n".join("x012345678"), text=True)
    assert "0 1 2\n3 4 5\n6 7 8" in output and "not a legal move" in output and "The game is over" in output


@pytest.mark.parametrize(("flags", "returns"), [({}, [5, -5] * 30), (dict(size=4, playing=2, odd_pay=5), [5] * 6)])
def test_evaluation_counts_whole_games_and_only_those_who_play(script, flags, returns):
    result = Folder(trained(script, CROWD, "--eval-episodes 3", flags)).json("eval")
    assert result["returns"] == returns and not result["capped"]


@pytest.mark.parametrize("length", [3, 20])
def test_an_agent_that_has_left_is_still_paid_and_learns_from_it(script, length):
    flags = "--env-id small_games:Scout --total-timesteps 2e4 --num-envs 16 --eval-episodes 2 --eval-greedy"
    run = Folder(trained(script, flags, {"length": length}))  # the longer game outlasts a rollout
    assert set(records(run)) == {(1, 1), (1, length), (0.2, length)} and run.json("eval")["returns"] == [1] * 4


def test_late_pay_is_discounted(script):
    setup = Setup(script, "--env-id small_games:Scout --num-steps 3 --num-envs 16 --gamma 0.5 --no-norm-reward")
    rollout = setup.collect()
    has_left = rollout["terminated"][0]
    assert has_left.any() and set(setup.batch(rollout)["return"][0, has_left].round(decimals=5).tolist()) == {0.25}


def test_a_state_is_not_asked_of_a_game_that_has_ended(script):
    assert Folder(trained(script, "--env-id small_games:Fragile --critic-obs state")).step() == 96


def test_weights_move_to_a_game_of_more_agents_unless_they_are_told_their_index(script):
    with pytest.raises(UsageError, match="--no-agent-index"):
        trained(script, CROWD, {"size": 4}, "--init-from", trained(script, CROWD, {"size": 2}))
    run = trained(script, CROWD, {"size": 4}, "--init-from", trained(script, CROWD, "--no-agent-index", {"size": 2}))
    assert script.module.load_policy(run)(np.zeros(1)) in (0, 1)


def test_an_agent_that_plays_on_without_an_observation_gets_a_message(script):
    with pytest.raises(EnvError, match="no observation"):
        trained(script, CROWD, {"blind": True, "length": 3})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([RELAY, {"odd": True}], "pad_observations_v0"),
        ([RELAY, "--vectorization async"], "--vectorization"),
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
