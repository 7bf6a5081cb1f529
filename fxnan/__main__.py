"""`python -m fxnan`."""

import sys

from fxnan.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
