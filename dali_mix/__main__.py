"""`python -m dali_mix` is the `dali-mix` command."""

import sys

from dali_mix.cli import main

if __name__ == "__main__":
    sys.exit(main())
