"""The parts of `accelerator_check.py` that no other benchmark covers. Each prints JSON as it goes."""

import functools
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlm
from jaxlm.config.loading import load_config
from jaxlm.errors import InputError
from jaxlm.kernels import grouped_matmul as grouped
from jaxlm.kernels.logprobs import weighted_loss
from jaxlm.kernels.selection import Workload, candidates, choose_kernel
from jaxlm.parallel.sharding import build_mesh, jit_on

Result = dict[str, Any]

_SMALL = "--model.layers 1 --model.width 64 --model.mlp_width 128 --data.seq_len 64"


def resume(small: bool, more_flags: str = "") -> Iterator[Result]:
    """Steps 3 and 4, in the unbroken run and from its checkpoint of step 2."""
    flags = "--train.steps 4 --train.deterministic true --checkpoint.every 2 --log.every 1 --optim.name adamw "
    flags += "--data.tokenizer bytes --model.vocab_size 512 --eval.prompt none --eval.at_start false "
    flags += f"--train.batch_size {2 * jax.device_count()} {_SMALL if small else '--data.seq_len 1024'}"
    ends = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, start in (("unbroken", "never"), ("resumed", f"{folder}/unbroken/checkpoints/2")):
            row = jaxlm.fit(
                load_config(
                    "tiny", [*flags.split(), *more_flags.split(), "--out_dir", f"{folder}/{name}", "--resume", start]
                )
            )
            ends[name] = {key: row[key] for key in ("step", "loss", "grad_norm", "val_loss")}
            yield ends | {"passed": ends["unbroken"] == ends.get("resumed")}


def offload(small: bool) -> Iterator[Result]:
    """`resume`, with arrays in pinned host memory to save, snapshot and load."""
    return resume(small, "--train.offload optimizer activations --recovery.snapshot_every 1")


def parity(small: bool) -> Iterator[Result]:
    device, checks = jax.devices()[0], []
    for check in parity_checks(device, small):
        checks.append(check)
        yield {"device": device.device_kind, "checks": checks, "passed": all(check["passed"] for check in checks)}


def parity_checks(device: Any, small: bool) -> Iterator[Result]:
    """With the check that starts a run. `attention.py` compares at full size, but with no window or determinism."""
    dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16
    error = loss_error(dtype, vocab=500 if small else 32_000)
    yield {"kernel": "cross-entropy", "error": error, "passed": error < (1e-4 if dtype == jnp.float32 else 2e-2)}

    names = candidates("auto", device.platform)
    if getattr(device, "compute_capability", None) == "9.0":
        names += candidates("pallas", device.platform)
    cases = [{"head_dim": 128, "packed": True, "deterministic": True}]
    cases += [] if small else [{"head_dim": 64, "packed": False, "deterministic": False}]
    cases += [{"head_dim": 128, "packed": True, "context": 2, "windows": [0, 300]}]
    for name, case in itertools.product(names, cases):
        workload = Workload(length=512 if small else 1024, group=4, dtype=dtype, **{"windows": [300]} | case)
        try:
            yield case | {"kernel": choose_kernel([name], workload, device), "passed": True}
        except InputError as failure:
            yield case | {"kernel": name, "passed": False, "failure": str(failure)}


def loss_error(dtype: Any, vocab: int) -> float:
    """The largest relative error in the fused loss and its two gradients."""
    random = np.random.default_rng(0)
    hidden, head = ((random.standard_normal(shape) / 3).astype(dtype) for shape in ((2, 256, 128), (vocab, 128)))
    targets, weights = random.integers(vocab, size=(2, 256)), random.random((2, 256), np.float32)

    def plain(hidden: jax.Array, head: jax.Array) -> jax.Array:
        logits = jnp.matmul(hidden, head.T, precision="highest")
        return -(jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0] * weights).sum()

    fused = jax.value_and_grad(lambda *inputs: weighted_loss(*inputs, targets, weights), (0, 1))
    actual = jit_on(build_mesh(jaxlm.MeshConfig(), jax.devices()[:1]), fused)(hidden, head)
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden.astype(np.float32), head.astype(np.float32))
    pairs = zip(*(jax.tree.leaves(jax.device_get(tree)) for tree in (actual, expected)), strict=True)
    return float(np.max([np.linalg.norm(np.float32(got) - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]))


def experts(small: bool) -> Iterator[Result]:
    """Each grouped matmul, forward and backward, on one projection of Qwen3-30B-A3B for 8,192 tokens."""
    device, random = jax.devices()[0], np.random.default_rng(0)
    dtype = jnp.float32 if device.platform == "cpu" else jnp.bfloat16
    rows, groups, width, hidden = (512, 8, 64, 32) if small else (65_536, 128, 2048, 768)
    sizes = random.multinomial(rows, random.dirichlet(np.full(groups, 5))).astype(np.int32)
    shapes = ((rows, width), (groups, width, hidden), (rows, hidden))
    x, kernels, d_out = (jax.random.normal(jax.random.key(at), shape, dtype) for at, shape in enumerate(shapes))

    def timed(product: Callable[..., jax.Array], kernels: jax.Array) -> tuple[Result, Any]:
        @jax.jit
        def step(x: jax.Array, kernels: jax.Array, d_out: jax.Array, sizes: jax.Array) -> Any:
            out, backward = jax.vjp(lambda x, kernels: product(x, kernels, sizes), x, kernels)
            return out, *backward(d_out)

        inputs = (x, kernels, d_out, jnp.asarray(sizes))
        results, started = jax.block_until_ready(step(*inputs)), time.perf_counter()
        for _ in range(20):
            results = step(*inputs)
        jax.block_until_ready(results)
        seconds = (time.perf_counter() - started) / 20
        return {"seconds": seconds, "tflops": 6 * rows * width * hidden / seconds / 1e12}, results

    @jax.jit
    def error(results: Any, x: jax.Array, kernels: jax.Array, d_out: jax.Array) -> jax.Array:
        """At full size, on the last group, whose rows depend on all the others' sizes."""
        own = slice(rows - sizes[-1], rows)
        exact = (x[own] @ kernels[-1], d_out[own] @ kernels[-1].T, x[own].T @ d_out[own])
        pairs = zip((results[0][own], results[1][own], results[2][-1]), exact, strict=True)
        return jnp.stack(
            [jnp.linalg.norm(jnp.float32(a) - b) / jnp.linalg.norm(jnp.float32(b)) for a, b in pairs]
        ).max()

    dense, checks = timed(lambda x, kernel, _: x @ kernel, kernels[0])[0], []
    workload = grouped.Workload(width, hidden, dtype)
    for name in grouped.candidates(workload, device):
        try:
            grouped.choose_backend([name], workload, device)
            speed, results = timed(functools.partial(grouped.grouped_matmul, backend=grouped.BACKENDS[name]), kernels)
            off = float(error(results, x, kernels, d_out))
            check = speed | {"times_dense": speed["seconds"] / dense["seconds"], "error": off, "passed": off < 2e-2}
        except (InputError, jax.errors.JaxRuntimeError) as failure:
            check = {"passed": False, "failure": str(failure)}
        checks.append({"kernel": name} | check)
        passed = all(check["passed"] for check in checks)
        yield {"device": device.device_kind, "dense": dense, "checks": checks, "passed": passed}


if __name__ == "__main__":
    part = {"resume": resume, "offload": offload, "parity": parity, "experts": experts}[sys.argv[1]]
    for result in part(small="--small" in sys.argv):
        print(json.dumps(result), flush=True)
    sys.exit(0 if result["passed"] else 1)
