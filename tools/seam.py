"""For mypy, which here checks that each script offers all that the package may use of it."""

import a2c_gae
import ppg
import ppo
import ppo_multigpu
from onefile_rl.script import Script

scripts: list[Script] = [ppo, ppo_multigpu, ppg, a2c_gae]
