"""Check a script of your own on small tasks whose right answers are known. See --help.

The link tools/onefile_rl lets this find the package in a clone that is not installed.
"""

import sys

from onefile_rl.check.command import main

if __name__ == "__main__":
    sys.exit(main())
