"""Run a script for every combination of settings and seeds. See --help.

The link tools/onefile_rl lets this find the package in a clone that is not installed.
"""

import sys

from onefile_rl.launch.sweep import main

if __name__ == "__main__":
    sys.exit(main())
