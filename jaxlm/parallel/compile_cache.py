"""Keeping compiled programs on disk, so that a restart does not pay for them again."""

import os

import jax

from jaxlm.config.sections import default_cache_dir
from jaxlm.parallel.cluster_cache import use_cluster_cache


def use_compile_cache() -> None:
    """Every process calls this, once they have joined. JAX's own settings, such as JAX_COMPILATION_CACHE_DIR, win."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(default_cache_dir() / "compiled"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.process_count() > 1:
        # A program names its source files, and on a CPU two that name other paths never meet in a collective.
        jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
        use_cluster_cache(jax.config.values["jax_compilation_cache_dir"])
