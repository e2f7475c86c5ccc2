"""onefile-check: its probes on our scripts, and what it tells the owner of a copy."""

import pytest
from copies import PLAIN, edited, patched
from in_process import call
from stored import released_script

from onefile_rl.check.command import main, verdict
from onefile_rl.check.probes import PROBES
from onefile_rl.check.runs import Copy

FLAG = "    # -- Network\n", '    policy_loss: Literal["ppo", "spo"] = "ppo"  # the objective\n    # -- Network\n'
LOSS = "    value_loss = 0.5 * (value - batch"
FLIPPED = LOSS, f"""    if args.policy_loss == "spo":\n        policy_loss = ratio * batch["advantage"]\n{LOSS}"""


@pytest.mark.slow
@pytest.mark.sampled
def test_every_probe_passes(script):
    verdicts = {name: verdict(script, name) for name in PROBES}
    skipped = {"replay_matches_acting"} if script.name == "a2c_gae" else set()  # it has no KL to chart
    assert {name: reason for name, (word, reason) in verdicts.items() if word != "passed" and name not in skipped} == {}


def test_it_names_the_flags_that_it_did_not_try_and_fails_with_them():
    flags = edited(FLAG, FLIPPED).path, "--only discrete_action"
    without, _ = call(main, *flags)
    assert "1 passed" in without and "--policy-loss (ppo)." in without
    given, _ = call(main, *flags, "--script-flags='--policy-loss spo'", code=1)
    assert "sign of the advantage flipped" in given and "--policy-loss" not in given


def test_a_bad_flag_and_a_fenced_copy_each_get_one_message():
    output = "".join(call(main, PLAIN.path, "--script-flags='--vf-coef -1'", code=2))
    assert output.count("--vf-coef") == 1 and "Traceback" not in output
    (message,) = "".join(call(main, released_script("ppo"), code=2)).splitlines()
    assert "Upgrading a copy" in message


@pytest.mark.slow
def test_a_copy_that_is_no_longer_ppo_gets_the_probes_that_apply():
    output, _ = call(main, patched("pqn").path, "--skip recalls offset")
    for name in "a time limit bootstraps", "the best discrete action", "a run resumes", "a seed repeats":
        assert f"passed  {name}" in output
    assert "needs a Discrete action" in output and "has no --ent-coef" in output and "as --skip asks" in output
    truncation_ends = "next_values * ~terminated", "next_values * ~(terminated | truncated)"
    assert "truncation treated" in call(main, patched("pqn", truncation_ends).path, "--only a_time_limit", code=1)[0]


def test_a_memory_that_is_refused_for_a_bug_is_no_skip():
    script = edited(("keep = ~start.unsqueeze(-1)", "keep = 1"))
    assert verdict(Copy(script.path), "memory_is_cleared_between_episodes")[0] == "FAILED"
