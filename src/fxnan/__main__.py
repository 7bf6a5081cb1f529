"""`python -m fxnan`."""

import sys

from fxnan.audit.cli import main

if __name__ == "__main__":
    sys.exit(main())
