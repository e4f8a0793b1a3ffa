"""Keeping compiled programs on disk, so that a restart does not pay for them again."""

import os

import jax

from jaxlm.config.paths import default_cache_dir


def use_compile_cache() -> None:
    """Call after the processes have joined. JAX's own settings, such as JAX_COMPILATION_CACHE_DIR, win."""
    # Only process 0 writes the cache, and processes can deadlock when one finds an entry that another does not.
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        return
    jax.config.update("jax_compilation_cache_dir", str(default_cache_dir() / "compiled"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
