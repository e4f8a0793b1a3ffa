"""Activation checkpointing (remat): what a layer saves for the backward pass, and whether on the host."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute, checkpoint_name

from jaxlm._compat import is_cudnn_forward, jax_is_at_least
from jaxlm.kernels.attention import RESULTS
from jaxlm.parallel.devices import PINNED_HOST

PROJECTIONS = "qkv"  # the `checkpoint_name` of the outputs of attention's four projections
MATMULS = "matmuls"  # and of the outputs of all projections, since a policy cannot see a dot inside a custom gradient
ROUTING = "routing"  # and of the router's choices, which a recomputation must not change
_INPUT = "input"  # and of a layer's input
_policies = jax.checkpoint_policies
_ATTENTION = _policies.save_from_both_policies(_policies.save_only_these_names(RESULTS, ROUTING), is_cudnn_forward)
_DOTS = _policies.save_from_both_policies(
    _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(MATMULS)
)
REMAT_POLICIES = {
    "matmuls": _policies.save_from_both_policies(_DOTS, _ATTENTION),
    "qkv": _policies.save_from_both_policies(_policies.save_only_these_names(PROJECTIONS), _ATTENTION),
    "attention": _ATTENTION,
    "full": _policies.save_only_these_names(ROUTING),
}
"""What a block saves for the backward pass under each `train.remat`. It recomputes the rest."""


def rematerialized(layer: Callable[..., Any], remat: str, is_scanned: bool, offloads: bool) -> Callable[..., Any]:
    """`layer(x, block, cache, kind)` under a `train.remat` policy. If it `offloads`, what it saves goes to the host."""
    saves = _policies.save_from_both_policies(REMAT_POLICIES[remat], _policies.save_only_these_names(_INPUT))

    def offloading(*operation: Any, **parameters: Any) -> Any:
        return Offloadable(src="device", dst=PINNED_HOST) if saves(*operation, **parameters) else Recompute

    def with_named_input(x: jax.Array, *others: Any) -> Any:  # a policy has no say over the arguments themselves
        return layer(checkpoint_name(x, _INPUT), *others)

    function, policy = (with_named_input, offloading) if offloads else (layer, REMAT_POLICIES[remat])
    # Outside a scan, the compiler would merge the recomputation with the forward pass, unless x has a barrier.
    # Older releases of jax cannot differentiate a barrier on only one argument.
    barriers = not is_scanned and ((True, False, False) if jax_is_at_least(0, 11, 2) else True)
    return jax.checkpoint(function, policy=policy, prevent_cse=barriers, static_argnums=3)
