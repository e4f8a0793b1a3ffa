"""Mosaic GPU's interpreter, with race detection that covers the tensor cores. It patches JAX's private modules.

On its own, the interpreter runs a product at once and does not record what it reads. Here a product reads its
operands twice, as it is issued and as it is awaited, so a missing wait or an early release is reported as a race.
"""

import collections
import contextlib
import itertools
from unittest import mock

import numpy as np


def _call_with_numpy(*arguments, callback, result_avals, **_):
    """JAX puts a callback's arguments on a device first, which takes most of the interpreter's time."""
    results = callback(*(np.array(x) if x.ndim else x.item() for x in arguments))
    return [np.asarray(x, aval.dtype) for x, aval in zip(results, result_avals, strict=True)]


@contextlib.contextmanager
def interpreted():
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    issue, finish = callbacks.wgmma, callbacks.wgmma_accumulator_deref
    running = collections.defaultdict(list)  # by warpgroup, the oldest first

    def read(product):
        where = {name: product[name] for name in ("token", "mesh_location", "thread", "source_info")}
        for operand in "b" if product["a_is_value"] else "ab":
            key, transforms = product[f"{operand}_allocation_key_as_array"], product[f"{operand}_transforms"]
            callbacks._get(allocation_key_as_array=key, transforms=transforms, **where)
        callbacks.commit_smem(**where)  # tensor cores, like copies, need no fence after their reads

    def checked_issue(**product):
        read(product)
        running[int(product["mesh_location"].thread_id)].append(product)
        return issue(**product)

    def checked_finish(**wait):
        products = running[int(wait["mesh_location"].thread_id)]
        while len(products) > int(wait["wait_n"]):
            read(products.pop(0))
        if any(np.array_equal(x["acc_allocation_key_as_array"], wait["acc_allocation_key_as_array"]) for x in products):
            raise RuntimeError("RACE DETECTED: an accumulator is read before its product is awaited")
        return finish(**wait)

    # The interpreter numbers registers afresh in each program, and then sees races between programs in them.
    register_ids = itertools.count(-100, -1)
    try:
        with (
            mock.patch.object(callbacks, "wgmma", checked_issue),
            mock.patch.object(callbacks, "wgmma_accumulator_deref", callbacks.fail_on_exception(checked_finish)),
            mock.patch.object(GPUSharedMemory, "get_next_wgmma_accumulator_id", side_effect=register_ids),
            mock.patch("jax._src.callback.io_callback_impl", _call_with_numpy),
            plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        ):
            yield
    finally:
        callbacks.reset_gpu_interpret_mode_state()
