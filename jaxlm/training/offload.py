"""`train.offload=optimizer`: the optimizer's state lives in host memory, and visits the device a weight at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxlm._compat import is_compile_only
from jaxlm.parallel.devices import PINNED_HOST


def on_host(abstract: Any) -> Any:
    """An abstract optimizer state, in host memory. Scalars, such as its count of steps, stay on the device."""

    def moved(like: Any) -> Any:
        mesh = like.sharding.mesh
        if isinstance(mesh, jax.sharding.Mesh) and is_compile_only(mesh.devices.flat[0]):
            mesh = mesh.abstract_mesh  # an absent device has no memories, and JAX would silently drop the kind
        return like.update(sharding=NamedSharding(mesh, like.sharding.spec, memory_kind=PINNED_HOST))

    return jax.tree.map(lambda like: moved(like) if like.ndim else like, abstract)


def weight_by_weight(update: Callable[[str, Any], Any], moments: Any, names: Sequence[str], after: Any) -> Any:
    """The new `moments`. Each weight's are fetched only once the weight before it is done, the first `after` that.

    `update(name, moments)` returns all the new moments, and whatever else should be done before the next weight.
    The compiler drops all that this weight does not depend on. So this is right for any optimizer, and saves memory
    with those that treat each weight on its own.
    """
    with_paths, structure = jax.tree.flatten_with_path(moments)
    old, new = [leaf for _, leaf in with_paths], {}
    owners = [next((key.key for key in path if getattr(key, "key", None) in names), None) for path, _ in with_paths]
    for name in names:
        own, _ = jax.lax.optimization_barrier(({at: x for at, x in enumerate(old) if owners[at] == name}, after))
        fetched = jax.device_put([own.get(at, x) for at, x in enumerate(old)], jax.memory.Space.Device)
        updated, others = update(name, jax.tree.unflatten(structure, fetched))
        for at, x in enumerate(jax.tree.leaves(updated)):
            if owners[at] in (name, None):
                new[at] = jax.device_put(x, jax.memory.Space.Host) if x.ndim else x
        after = [new[at] for at in own], others
    return jax.tree.unflatten(structure, [new[at] for at in range(len(old))])
