"""The checker's probes, on our scripts or on a copy: `pytest --script=my_ppo.py`."""

import pytest

from onefile_rl.check.probes import PROBES, Excused
from onefile_rl.check.runs import Failed

pytestmark = pytest.mark.probe
LONG = ["a_rare_reward_keeps_its_size", "memory_recalls_a_cue"]


def run(script, name):
    try:
        PROBES[name](script)
    except Excused as reason:
        pytest.xfail(str(reason))
    except Failed as reason:
        raise pytest.fail.Exception(str(reason), pytrace=False) from None


@pytest.mark.parametrize("name", [name for name in PROBES if name not in LONG])
def test_probe(script, name):
    run(script, name)


@pytest.mark.slow
@pytest.mark.sampled
def test_a_rare_reward_keeps_its_size(script):
    run(script, LONG[0])


@pytest.mark.slow
@pytest.mark.sampled
def test_memory_recalls_a_cue(script):
    run(script, LONG[1])
