"""SBX's side of speed.py: `sbx_peer.py WORKLOAD CORES`."""

import os
import sys

if __name__ == "__main__":
    # JAX sizes its thread pool, on import, by the cores that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])

    from peers import Ticker, make_envs, make_settings
    from sbx import PPO
    from workloads import WORKLOADS

    work = WORKLOADS[sys.argv[1]]
    model = PPO("MlpPolicy", make_envs(work, 1), policy_kwargs=dict(net_arch=[64, 64]), **make_settings(work, 1))
    model.learn(10**9, Ticker())
