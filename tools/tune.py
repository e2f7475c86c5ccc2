"""Search for the flags with which a script scores best. See --help.

The link tools/onefile_rl lets this find the package in a clone that is not installed.
"""

import sys

from onefile_rl.launch.tune import main

if __name__ == "__main__":
    sys.exit(main())
