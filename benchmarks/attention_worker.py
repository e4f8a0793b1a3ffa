"""One kernel's part of `attention.py`: a line of JSON for each case. A process imports JAX or PyTorch, never both."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Case = dict[str, Any]
Passes = tuple[Callable[[], Any], Callable[[], Any], Callable[[Any], Any], list[np.ndarray]]
"""The forward pass, both passes, a wait for either's result, and the output with its three gradients."""


def inputs(case: Case) -> tuple[list[np.ndarray], np.ndarray | None]:
    """q, k, v and the output's gradient, with values that bfloat16 holds exactly; and the segments."""
    random, rows, length = np.random.default_rng(0), case["rows"], case["length"]
    arrays = [
        random.standard_normal((rows, length, case[heads], case["head_dim"]), np.float32)
        for heads in ("heads", "kv_heads", "kv_heads", "heads")
    ]
    segments = (np.arange(length) >= random.integers(1, length, (3, rows, 1))).sum(0, np.int32)
    return [(x.view(np.uint32) & 0xFFFF0000).view(np.float32) for x in arrays], segments if case["packed"] else None


def save_references(cases: list[Case], folder: str) -> dict[str, Any]:
    """Also says what this device can run, the baseline first."""
    import jax

    for number, case in enumerate(cases):
        arrays, segments = inputs(case)
        by_key_head = zip(*(np.split(x, case["kv_heads"], 2) for x in arrays), strict=True)  # for less memory
        _, both = jax_functions("reference", case["window"])
        parts = [jax.device_get(both(*share, segments)) for share in by_key_head]
        np.savez(Path(folder, f"{number}.npz"), *(np.concatenate(x, 2) for x in zip(*parts, strict=True)))

    device = jax.devices()[0]
    kernels = {"gpu": ["cudnn", "sdpa"], "tpu": ["pallas", "xla"], "cpu": ["sdpa", "xla"]}[device.platform]
    if getattr(device, "compute_capability", None) == "9.0":
        kernels.insert(1, "pallas-hopper")  # before SDPA, since its times decide what `auto` takes
    dtype = "float32" if device.platform == "cpu" else "bfloat16"
    return {"device": device.device_kind, "platform": device.platform, "dtype": dtype, "kernels": kernels}


@functools.cache
def jax_functions(name: str, window: int) -> tuple[Any, Any]:
    """The forward pass, and both passes."""
    import jax

    from jaxlm.kernels.attention import AttentionSpec, reference
    from jaxlm.kernels.selection import KERNELS

    def forward(q: Any, k: Any, v: Any, segments: Any) -> Any:
        return (KERNELS | {"reference": reference})[name](q, k, v, segments, AttentionSpec(window))

    def both(q: Any, k: Any, v: Any, d_out: Any, segments: Any) -> Any:
        out, backward = jax.vjp(lambda *qkv: forward(*qkv, segments), q, k, v)
        return out, *backward(d_out)

    return jax.jit(forward), jax.jit(both)


def jax_passes(name: str, case: Case, dtype: str) -> Passes:
    import jax

    arrays, segments = inputs(case)
    if name == "pallas-hopper" and segments is None:  # the kernels are the same, and slow to compile twice
        segments = np.ones(arrays[0].shape[:2], np.int32)
    arrays, segments = jax.device_put((arrays, segments))
    q, k, v, d_out = (x.astype(dtype) for x in arrays)
    forward, both = jax_functions(name, case["window"])
    results = [np.asarray(x, np.float32) for x in both(q, k, v, d_out, segments)]
    return lambda: forward(q, k, v, segments), lambda: both(q, k, v, d_out, segments), jax.block_until_ready, results


def torch_passes(case: Case, dtype: str, platform: str) -> Passes:
    import torch

    device = "cuda" if platform == "gpu" else "cpu"
    arrays, segments = inputs(case)
    *qkv, d_out = (torch.tensor(x, dtype=getattr(torch, dtype), device=device).transpose(1, 2) for x in arrays)
    q, k, v = (x.requires_grad_() for x in qkv)
    mask = None
    if segments is not None or case["window"]:
        mask = np.tri(case["length"], dtype=bool) & ~np.tri(case["length"], k=-(case["window"] or 2**30), dtype=bool)
        if segments is not None:
            mask = mask & (segments[:, None, :, None] == segments[:, None, None, :])
        mask = torch.tensor(mask, device=device)

    def forward() -> Any:
        if mask is None:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        # With a mask, grouped heads can fall to the unfused kernel; `transformers` repeats them too.
        repeated = (x.repeat_interleave(case["heads"] // case["kv_heads"], 1) for x in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, *repeated, attn_mask=mask)

    def both() -> Any:
        out = forward()
        return out, *torch.autograd.grad(out, (q, k, v), d_out)

    results = [x.detach().transpose(1, 2).float().cpu().numpy() for x in both()]
    return forward, both, lambda _: getattr(torch, device).synchronize(), results


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median of five bursts. Calls within a burst are queued back to back, as in a training step."""

    def burst(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - started) / calls

    burst(1)
    calls = min(max(round(0.05 / burst(1)), 1), 100)
    return 1000 * statistics.median(burst(calls) for _ in range(5))


def main(kernel: str, job: dict[str, Any]) -> None:
    if kernel == "reference":
        print(json.dumps(save_references(job["cases"], job["folder"])))
        return
    for number, case in enumerate(job["cases"]):
        forward, both, wait, results = (
            torch_passes(case, job["dtype"], job["platform"])
            if kernel == "sdpa"
            else jax_passes(kernel, case, job["dtype"])
        )
        expected = np.load(Path(job["folder"], f"{number}.npz")).values()
        errors = [np.linalg.norm(x - y) / max(np.linalg.norm(y), 1) for x, y in zip(results, expected, strict=True)]
        forward_ms = milliseconds(forward, wait)
        times = {"forward_ms": forward_ms, "backward_ms": milliseconds(both, wait) - forward_ms}
        print(json.dumps({"case": case, **times, "error": float(np.max(errors))}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
