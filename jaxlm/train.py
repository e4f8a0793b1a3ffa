"""`python -m jaxlm.train`, the same as `jaxlm train`."""

import sys

from jaxlm.cli import main
from jaxlm.config.user_code import receive_user_code

if __name__ == "__main__":
    receive_user_code()  # from `jaxlm launch`, whose workers run this module
    raise SystemExit(main(["train", *sys.argv[1:]]))
