"""Beyond a stated limit comes one quick message, in little memory."""

import resource

import psutil
import pytest
from harness import every_script, ppo_only, refused

TOO_LARGE = {
    "--mlp-layers 1000000 1000000": "8,192",
    "--lstm-size 200000": "8,192",
    "--hidden-size 100000": "8,192",
    "--mlp-layers" + " 8" * 5000: "1,024",
    "--num-envs 1000000": "262,144",
    "--env-id Pendulum-v1 --num-envs 200000": "16,384",
    "--env-id ALE/Pong-v5 --num-envs 200000": "16,384",
    "--eval-episodes 1000000000": "100,000",
    "--eval-episodes " + "9" * 400: "100,000",
    "--num-workers 5000 --num-envs 5000": "1,024",
    "--vectorization async --num-envs 5000": "1,024",
    "--num-threads 100000": "1,024",
    "--num-envs 10000 --num-steps 1000000": "memory",
    "--env-kwargs " + "[" * 50_000 + "]" * 50_000: "100 levels",
    """--eval-env-kwargs '{"a": """ + "[" * 500 + "]" * 500 + "}'": "100 levels",
}


def cap_memory_and_time():
    size = psutil.Process().memory_info().vms + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@ppo_only
@pytest.mark.parametrize("flags", TOO_LARGE, ids=lambda flags: flags[:40])
def test_beyond_a_limit(script, flags):
    assert TOO_LARGE[flags] in refused(script, flags, prepare=cap_memory_and_time)


@every_script
def test_from_python_too(script):
    nested = {}
    for _ in range(50_000):
        nested = {"a": nested}
    for flags in dict(env_kwargs=nested), dict(lstm_size=200_000):
        with pytest.raises(script.module.UsageError, match="100|8,192"):
            script.module.train(script.module.Args(**flags))
