"""`python -m xaccel`: the command line."""

import sys

from xaccel.cli import main

if __name__ == "__main__":
    sys.exit(main())
