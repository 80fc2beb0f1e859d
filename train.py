"""The same as `gpusim train`."""

import sys

from gpusim.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
