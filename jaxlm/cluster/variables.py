"""The environment variables that follow a run to other hosts. Their values never go on a command line."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jaxlm.errors import refuse

# What means the same on any machine.
PORTABLE = (
    *("HF_TOKEN", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_MODE", "MLFLOW_TRACKING_*"),
    *("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAXLM_JOIN_SECONDS"),
)
# And what suits hosts that are like this one, and share its folders.
FOR_SIMILAR_HOSTS = (
    *PORTABLE,
    *("HF_*", "WANDB_*", "MLFLOW_*", "JAX_*", "XLA_*", "NCCL_*", "TFDS_DATA_DIR", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("LD_LIBRARY_PATH", "XDG_CACHE_HOME"),
)


def forwarded(patterns: Sequence[str], named: Sequence[str]) -> dict[str, str]:
    """Those that match, and those that the user named."""
    refuse(
        f"--env takes the names of variables that are set; export {name.partition('=')[0]} first"
        for name in named
        if name not in os.environ
    )
    wanted = (name for name in os.environ if name in named or any(fnmatchcase(name, like) for like in patterns))
    return {name: os.environ[name] for name in wanted}
