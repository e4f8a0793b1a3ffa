"""A process's two numbers, which differ on a TPU pod.

Its rank is what it was started as. That is the number that users see, in logs, messages and file names, and rank 0
leads. `jax.process_index` follows the wiring, and serves only to tell which process a device belongs to.
"""

import jax
from jax._src.distributed import global_state  # private: JAX has no public name for the rank

from jaxlm.parallel.processes import all_gather_object


def own_rank() -> int:
    return global_state.process_id


def ranks_by_process_index() -> dict[int, int]:
    """Every process must call it at the same point."""
    return {index: rank for rank, index in enumerate(all_gather_object(jax.process_index()))}
