"""`python -m jaxlm.train`, the same as `jaxlm train`."""

import sys

from jaxlm.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
