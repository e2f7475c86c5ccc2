"""onefile-check and `pytest --script`, on a copy whose idea is behind a flag."""

import subprocess
import sys

import pytest
from copies import edited
from harness import ROOT

pytestmark = pytest.mark.slow
FLAG = "    # -- Network\n", '    policy_loss: Literal["ppo", "spo"] = "ppo"  # the objective\n    # -- Network\n'
LOSS = "    value_loss = 0.5 * (value - batch"
FLIPPED = LOSS, f"""    if args.policy_loss == "spo":\n        policy_loss = ratio * batch["advantage"]\n{LOSS}"""


def check(*words):
    command = [sys.executable, ROOT / "tools/check.py", *words]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def through_pytest(path, *words):
    command = [sys.executable, "-m", "pytest", "tests/method/test_probes.py", "-p", "no:cacheprovider"]
    words = ["-k" if word == "--only" else word for word in words]
    return subprocess.run([*command, f"--script={path}", *words], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("run", [check, through_pytest])
def test_it_names_the_flags_that_it_did_not_try_and_fails_with_them(run):
    words = edited(FLAG, FLIPPED).path, "--only", "discrete_action"
    without, given = run(*words), run(*words, "--script-flags=--policy-loss spo")
    assert without.returncode == 0 and "1 passed" in without.stdout and "--policy-loss (ppo)" in without.stdout
    assert given.returncode == 1 and "sign of the advantage flipped" in given.stdout
    assert "left at their defaults" not in given.stdout


def test_a_bad_flag_is_reported_once():
    result = check(ROOT / "ppo.py", "--script-flags=--vf-coef -1")
    assert result.returncode == 2 and result.stdout.count("--vf-coef") == 1 and "Traceback" not in result.stdout
