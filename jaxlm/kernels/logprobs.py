"""The output head and its softmax, computed for a chunk of tokens at a time, so that the full logits never exist.

`hidden` is [batch, seq, width], `head` is [vocab, width], and `targets` and `weights` are [batch, seq].
With a `soft_cap`, the logits are `soft_cap * tanh(hidden @ head.T / soft_cap)`.
Under tensor parallelism each device holds a slice of the vocabulary, and the devices exchange only per-token sums.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlm.kernels.ops import soft_capped
from jaxlm.parallel.cpu import tracing_for_cpu
from jaxlm.parallel.sharding import mesh_axes, parts, spec

MAX_CHUNK_LOGITS = 2**27  # enough rows to hide the memory traffic of the head's gradient
MIN_CHUNKS = 4
_NO_TOKEN = -1e30  # the logit of a row that only pads the head. It is finite, since two of them are subtracted
_UNKNOWN_TOKEN = -30.0  # the teacher's log-probability of a row that only the student has. The reverse KL stays finite


def token_logprobs(hidden: jax.Array, head: jax.Array, targets: jax.Array, soft_cap: float | None = None) -> jax.Array:
    """[batch, seq]: the log-probability of each target, in float32. Differentiable in `hidden` and `head`."""
    return -token_losses(hidden, head, targets, soft_cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def token_losses(hidden: jax.Array, head: jax.Array, targets: jax.Array, soft_cap: float | None = None) -> jax.Array:
    """[batch, seq]: the cross-entropy of each target. The backward pass computes each chunk's logits again."""
    tokens = spec("batch", "seq")

    @functools.partial(jax.shard_map, in_specs=(tokens, spec("vocab"), tokens), out_specs=tokens, check_vma=False)
    def on_each_device(hidden: jax.Array, shard: jax.Array, targets: jax.Array) -> jax.Array:
        def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
            return _softmax(chunk[0], shard, chunk[1], len(head), soft_cap)[0]

        losses = jax.lax.map(score, (_chunks(hidden, shard), _chunks(targets, shard)))
        return _unchunk(losses, targets)

    return on_each_device(hidden, _padded(head, hidden.dtype), targets)


def _token_losses_backward(soft_cap: float | None, inputs: Any, d_losses: jax.Array) -> Any:
    hidden, head, targets = inputs
    softmax = functools.partial(_softmax, vocab=len(head), soft_cap=soft_cap)
    _, d_hidden, d_head = _losses_and_gradients(softmax, hidden, head, targets, d_losses)
    return d_hidden, d_head, None


token_losses.defvjp(lambda *inputs: (token_losses(*inputs), inputs[:3]), _token_losses_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def weighted_loss(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
) -> jax.Array:
    """The sum of `token_losses` times `weights`. Differentiable in `hidden`, `head` and `weights`.

    It saves one matmul in four, because the forward pass takes the gradients while it has each chunk's logits. They
    are rounded to the dtype of `hidden` there, so a loss scale belongs in `weights` and not on the result.
    `z_loss * logsumexp(logits) ** 2` counts as part of each token's loss in the gradients of `hidden` and `head` only.
    """
    return (token_losses(hidden, head, targets, soft_cap) * weights).sum()


def _weighted_loss_forward(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: float, soft_cap: float | None
) -> Any:
    softmax = functools.partial(_softmax, vocab=len(head), soft_cap=soft_cap, z_loss=z_loss)
    losses, d_hidden, d_head = _losses_and_gradients(softmax, hidden, head, targets, weights)
    return (losses * weights).sum(), (d_hidden, d_head, losses.astype(weights.dtype))


def _weighted_loss_backward(z_loss: float, soft_cap: float | None, gradients: Any, d_sum: jax.Array) -> Any:
    d_hidden, d_head, d_weights = ((gradient * d_sum).astype(gradient.dtype) for gradient in gradients)
    return d_hidden, d_head, None, d_weights


weighted_loss.defvjp(_weighted_loss_forward, _weighted_loss_backward)


class Divergence(NamedTuple):
    """A token's distillation loss: the KL divergence at a temperature, plus a multiple of the plain cross-entropy."""

    is_reverse: bool = False  # KL(student, teacher), and not KL(teacher, student)
    temperature: float = 1.0
    ce_weight: float = 0.0
    soft_cap: float | None = None
    teacher_soft_cap: float | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def weighted_divergence(
    hidden: jax.Array, head: jax.Array, teacher: Any, targets: jax.Array, weights: jax.Array, how: Divergence
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The sum of each token's loss times `weights`; and its KL and its cross-entropy, [batch, seq] each.

    `teacher` is that model's `(hidden, head)`. Only the sum has gradients, in `hidden` and `head`. As in
    `weighted_loss`, the forward pass takes them.
    """
    return _divergence_forward(hidden, head, teacher, targets, weights, how)[0]


def _divergence_forward(
    hidden: jax.Array, head: jax.Array, teacher: Any, targets: jax.Array, weights: jax.Array, how: Divergence
) -> Any:
    # Models with one tokenizer may pad their heads to different sizes. The teacher's is given the student's.
    shared = teacher[1][: len(head)]
    teacher = teacher[0], jnp.pad(shared, [(0, len(head) - len(shared)), (0, 0)])
    divergence = functools.partial(_divergence, vocab=len(head), teacher_vocab=len(shared), how=how)
    (kl, cross_entropy), *gradients = _losses_and_gradients(divergence, hidden, head, targets, weights, teacher)
    return (((kl + how.ce_weight * cross_entropy) * weights).sum(), (kl, cross_entropy)), gradients


def _divergence_backward(how: Divergence, gradients: Any, d_results: Any) -> Any:
    return *((gradient * d_results[0]).astype(gradient.dtype) for gradient in gradients), None, None, None


weighted_divergence.defvjp(_divergence_forward, _divergence_backward)


def _losses_and_gradients(
    per_chunk: Callable[..., Any],
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    teacher: Any = (),
) -> tuple[Any, jax.Array, jax.Array]:
    """Each token's loss, and the gradients of their weighted sum with respect to `hidden` and `head`.

    `per_chunk` is `_softmax` or, with a `teacher`, `_divergence`.
    """
    tokens = spec("batch", "seq")
    # The head's gradient is summed over every mesh axis that splits the tokens: nothing else would, without check_vma.
    # FSDP's axes get a reduce-scatter below, and an enclosing `shard_map` sums over its own.
    summed_elsewhere = (*mesh_axes("width"), *jax.sharding.get_abstract_mesh().manual_axes)
    replicas = tuple(axis for axis in (*mesh_axes("batch"), *mesh_axes("seq")) if axis not in summed_elsewhere)
    # A CPU's matmuls are fastest with the vocabulary along the rows of both large operands.
    order, to_hidden = ("vt", "vt,vw->wt") if tracing_for_cpu() else ("tv", "tv,vw->tw")

    @functools.partial(
        jax.shard_map,
        in_specs=(tokens, spec("vocab"), tokens, tokens, (tokens, spec("vocab")) if teacher else ()),
        out_specs=(tokens, tokens, spec("vocab", "width")),
        check_vma=False,
    )
    def on_each_device(
        hidden: jax.Array, shard: jax.Array, targets: jax.Array, weights: jax.Array, teacher: Any
    ) -> Any:
        def visit(d_shard: jax.Array, chunk: Any) -> Any:
            x, target, weight, *teacher_x = chunk
            losses, d_logits = per_chunk(x, shard, target, *teacher_x, *teacher[1:], order=order)
            d_logits = (d_logits * jnp.expand_dims(weight, order.index("v"))).astype(x.dtype)
            d_shard += jnp.einsum(f"{order},tw->vw", d_logits, x, preferred_element_type=jnp.float32)
            return d_shard, (losses, jnp.einsum(to_hidden, d_logits, shard))

        chunks = tuple(_chunks(x, shard) for x in (hidden, targets, weights, *teacher[:1]))
        d_shard, (losses, d_hidden) = jax.lax.scan(visit, jnp.zeros(shard.shape, jnp.float32), chunks)
        d_hidden = d_hidden.mT if order == "vt" else d_hidden
        if parts("width") > 1:  # a CPU would copy it twice for nothing
            d_shard = jax.lax.psum_scatter(d_shard, mesh_axes("width"), scatter_dimension=1, tiled=True)
        return (
            jax.tree.map(lambda each: _unchunk(each, targets), losses),
            jax.lax.psum(_unchunk(d_hidden, hidden), mesh_axes("vocab")),
            jax.lax.psum(d_shard, replicas),
        )

    teacher = teacher and (teacher[0], _padded(teacher[1], hidden.dtype))
    losses, d_hidden, d_head = on_each_device(hidden, _padded(head, hidden.dtype), targets, weights, teacher)
    return losses, d_hidden, d_head[: len(head)].astype(head.dtype)


def _softmax(
    x: jax.Array,
    shard: jax.Array,
    targets: jax.Array,
    vocab: int,
    soft_cap: float | None,
    z_loss: float = 0.0,
    order: str = "tv",
) -> tuple[jax.Array, jax.Array]:
    """A chunk's losses [tokens], and their gradient in this device's logits, with tokens and vocab in `order`."""
    logits = capped = _logits(x, shard, soft_cap, order)
    axis, devices = order.index("v"), mesh_axes("vocab")
    first = jax.lax.axis_index(devices) * len(shard)
    ids, targets = first + jnp.expand_dims(jnp.arange(len(shard)), 1 - axis), jnp.expand_dims(targets, axis)
    if vocab % parts("vocab"):
        logits = jnp.where(ids < vocab, logits, -jnp.inf)
    top = jax.lax.pmax(logits.max(axis, keepdims=True), devices)
    exps = jnp.exp(logits - top)
    total = jax.lax.psum(exps.sum(axis, keepdims=True), devices)
    column = targets - first
    target_logit = jnp.take_along_axis(logits, column, axis, mode="clip")
    target_logit = jax.lax.psum(jnp.where((column >= 0) & (column < len(shard)), target_logit, 0), devices)
    logsumexp = top + jnp.log(total)
    factor = (1 + 2 * z_loss * logsumexp if z_loss else 1) / total
    losses, d_logits = (logsumexp - target_logit).squeeze(axis), exps * factor - (ids == targets)
    return losses, d_logits * (1 - (capped / soft_cap) ** 2) if soft_cap else d_logits


def _divergence(
    x: jax.Array,
    shard: jax.Array,
    targets: jax.Array,
    teacher_x: jax.Array,
    teacher_shard: jax.Array,
    vocab: int,
    teacher_vocab: int,
    how: Divergence,
    order: str,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """As `_softmax`, but a chunk's losses are its KL and its cross-entropy. The compiler shares the two's matmul."""
    axis, devices = order.index("v"), mesh_axes("vocab")
    ids = jax.lax.axis_index(devices) * len(shard) + jnp.expand_dims(jnp.arange(len(shard)), 1 - axis)

    def total(x: jax.Array) -> jax.Array:
        return jax.lax.psum(x.sum(axis, keepdims=True), devices)

    def log_softmax(logits: jax.Array, size: int) -> jax.Array:
        logits /= how.temperature
        if size < len(shard) * parts("vocab"):
            logits = jnp.where(ids < size, logits, _NO_TOKEN)
        logits -= jax.lax.pmax(logits.max(axis, keepdims=True), devices)
        return logits - jnp.log(total(jnp.exp(logits)))

    logits = _logits(x, shard, how.soft_cap, order)
    student = log_softmax(logits, vocab)
    teacher = log_softmax(_logits(teacher_x, teacher_shard, how.teacher_soft_cap, order), teacher_vocab)
    if how.is_reverse:
        teacher = jnp.where(ids < teacher_vocab, teacher, _UNKNOWN_TOKEN)
        kl = total(jnp.exp(student) * (student - teacher))
        d_logits = jnp.exp(student) * (student - teacher - kl) / how.temperature
    else:
        kl = total(jnp.exp(teacher) * (teacher - student))
        d_logits = (jnp.exp(student) - jnp.exp(teacher)) / how.temperature
    if how.soft_cap:
        d_logits *= 1 - (logits / how.soft_cap) ** 2
    cross_entropy, d_cross_entropy = _softmax(x, shard, targets, vocab, how.soft_cap, order=order)
    return (kl.squeeze(axis), cross_entropy), d_logits + how.ce_weight * d_cross_entropy if how.ce_weight else d_logits


def _logits(x: jax.Array, shard: jax.Array, soft_cap: float | None, order: str) -> jax.Array:
    return soft_capped(jnp.einsum(f"tw,vw->{order}", x, shard, preferred_element_type=jnp.float32), soft_cap)


def _padded(head: jax.Array, dtype: Any) -> jax.Array:
    """With zero rows added until the tensor-parallel devices divide the vocabulary."""
    return jnp.pad(head.astype(dtype), [(0, -len(head) % parts("vocab")), (0, 0)])


def _chunks(x: jax.Array, shard: jax.Array) -> jax.Array:
    """[batch, seq, ...] as [chunks, tokens, ...], padded with zeros."""
    x = x.reshape(-1, *x.shape[2:])
    count = max(MIN_CHUNKS, 2 ** math.ceil(math.log2(len(x) * len(shard) / MAX_CHUNK_LOGITS)))
    return jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1)).reshape(count, -1, *x.shape[1:])


def _unchunk(x: jax.Array, like: jax.Array) -> jax.Array:
    return x.reshape(-1)[: like.size].reshape(like.shape)
