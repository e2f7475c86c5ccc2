"""Give a copy of a script the plumbing of ppo.py. See --help.

The link tools/onefile_rl lets this find the package in a clone that is not installed.
"""

import sys

from onefile_rl.sync import main

if __name__ == "__main__":
    sys.exit(main())
