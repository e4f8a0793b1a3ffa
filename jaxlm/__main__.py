"""`python -m jaxlm`, the same as `jaxlm`."""

from jaxlm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
