"""Draw learning curves and print a table of final scores. See --help.

The link tools/onefile_rl lets this find the package in a clone that is not installed.
"""

import sys

from onefile_rl.report.plot import main

if __name__ == "__main__":
    sys.exit(main())
