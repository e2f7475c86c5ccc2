"""Each classic bug, planted alone in ppo.py, must fail the test of the default suite that is named with it."""

import importlib

import pytest
from copies import edited
from harness import ROOT

BUGS = {  # a test and its case; then for each bug, the right text and the wrong one
    ("test_advantages", "test_gae_equals_its_definition"): {
        "a time limit terminates": ("next_values * ~terminated", "next_values * ~(terminated | truncated)"),
        "the trace crosses a time limit": ("gae_lambda * ~(terminated | truncated)", "gae_lambda * ~terminated"),
        "the end is off by one": ("next_values * ~terminated", "next_values * ~terminated.roll(1, 0)"),
    },
    ("test_loss", "test_loss_equals_a_plain_one", "mixed", "--clip-vloss --lstm-size 8"): {
        "the entropy's sign": ("- args.ent_coef * entropy", "+ args.ent_coef * entropy"),
        "the optimistic clip": ("-torch.min(ratio", "-torch.max(ratio"),
        "reset steps are trained on": ("(weights * loss).sum()", "loss.mean()"),
    },
    ("test_rollouts", "test_memory_reaches_the_final_observation_and_no_further"): {
        "the state is never reset": ('step["start"], state)', 'step["start"] & False, state)'),
        "the last action outlives its episode": ('["last_action"]) * ~step["start"].unsqueeze(-1)', '["last_action"])'),
    },
    ("test_rollouts", "test_replay_equals_acting", 0.4, "multi-discrete"): {
        "the replay resets a step late": ("self.replay(x, start,", "self.replay(x, start.roll(1, 0),"),
        "the replay starts from zeros": ("recorded[0]", "0 * recorded[0]"),
    },
    ("test_normalizers", "test_statistics_equal_those_of_all_the_data", False): {
        "the variance ignores a moving mean": ("share * shift.square()", "0"),
    },
    ("test_normalizers", "test_rewards_are_scaled_by_the_spread_of_discounted_returns_or_clipped_to_signs"): {
        "the discounted sum crosses episodes": ('~rollout["start"][:-1]', 'torch.ones_like(rollout["valid"])'),
    },
    ("test_normalizers", "test_the_update_sees_the_statistics_that_acting_saw"): {
        "statistics move before the update": (
            "batch, losses = update(",
            "update_normalizers(agent, make_batch(rollout, rewards, args)); batch, losses = update(",
        ),
    },
    ("test_resume", "test_everything_continues"): {
        "the weights are not loaded": ("load_weights(agent, self.source)", "pass"),
        "the optimiser is not restored": ("part.load_state_dict(self.stored[name])", "pass"),
        "the statistics start anew": ("reward_scaler.is_inherited =", "reward_scaler.statistics.moments[:] ="),
    },
    ("test_resume", "test_logs_are_cut_back_after_a_kill_even_where_there_is_no_flock", None): {
        "episodes are not cut back": ("file.truncate(end)", "pass"),
        "charts are not cut back": ("purge_step=", "purge_step=None and "),
    },
}
TESTS = {bug: test for test, bugs in BUGS.items() for bug in bugs}


@pytest.mark.exhaustive
@pytest.mark.parametrize("bug", TESTS)
def test_the_suite_catches(bug, monkeypatch):
    file, name, *case = TESTS[bug]
    for folder in ROOT / "tests/method", ROOT / "tests/runs", ".":
        monkeypatch.syspath_prepend(folder)
    script = edited(BUGS[TESTS[bug]][bug], path=f"planted_{list(TESTS).index(bug)}.py")
    tests = importlib.import_module(file)
    monkeypatch.setattr(tests, "ppo", script.module, raising=False)
    with pytest.raises(AssertionError) as failure:
        getattr(tests, name)(*[script] * (file != "test_advantages"), *case)
    print(f"{bug}: {failure.value!s:.200}")
    assert "exited with" not in str(failure.value), "a crash is not the catch that is meant"


def test_every_bug_still_has_its_place():
    for bug, test in TESTS.items():
        compile(edited(BUGS[test][bug]).path.read_text(), "my_ppo.py", "exec")
