"""For mypy, which here checks that each script offers all that the package may use of it."""

import a2c_gae
import ppg
import ppo
import ppo_multigpu
from onefile_rl.script import Script

as_ppo: Script = ppo
as_ppo_multigpu: Script = ppo_multigpu
as_ppg: Script = ppg
as_a2c_gae: Script = a2c_gae
