"""Where jaxlm keeps things when the config does not say."""

import os
from pathlib import Path


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxlm").expanduser()
