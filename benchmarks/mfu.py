"""jaxlm's real training loop beside LitGPT's model at the same shape, alternating in one run.

    .ci/env litgpt
    ./run python benchmarks/mfu.py --config tiny [--section.field VALUE ...]

Every trial is a process of its own, on one device. jaxlm's rate is read from the `metrics.jsonl` of a real
run, so it pays for data loading and logging. The ratio is to LitGPT's faster mode, eager or compiled.
"""

import argparse
import dataclasses
import json
import statistics
import sys

from trials import HERE, Result, result_of, time_jaxlm

from jaxlm.config import Config
from jaxlm.model.flops import flops_per_token
from jaxlm.model.transformer import Transformer
from jaxlm.model.weights import count_parameters

WARMUP = 2


def time_litgpt(python: str, config: Config, steps: int, compiled: bool) -> Result:
    job = {
        "model": dataclasses.asdict(config.model),
        "batch_size": config.train.batch_size,
        "micro_batch_size": config.train.micro_batch_size or config.train.batch_size,
        "seq_len": config.data.seq_len,
        "precision": config.train.precision,
        "warmup": WARMUP,
        "steps": steps,
        "compile": compiled,
    }
    result = result_of(python, HERE / "litgpt_worker.py", json.dumps(job))
    assert result["parameters"] == count_parameters(Transformer(config.model)), "the two models differ"
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=12, help="timed steps in each trial")
    parser.add_argument("--litgpt-python", default=str(HERE.parent / ".venvs/litgpt/bin/python"))
    options, flags = parser.parse_known_args()

    time_jaxlm(flags, WARMUP, 1)  # fills the data and compile caches
    cold, config = time_jaxlm(flags, WARMUP, 1, JAX_ENABLE_COMPILATION_CACHE="false")
    trials: dict[str, list[Result]] = {"jaxlm": [], "LitGPT eager": [], "LitGPT compiled": []}
    for pair in range(1, options.pairs + 1):
        trials["jaxlm"].append(time_jaxlm(flags, WARMUP, options.steps)[0])
        trials["LitGPT eager"].append(time_litgpt(options.litgpt_python, config, options.steps, compiled=False))
        trials["LitGPT compiled"].append(time_litgpt(options.litgpt_python, config, options.steps, compiled=True))
        print(
            f"pair {pair}:", {name: round(runs[-1]["tokens_per_s"]) for name, runs in trials.items()}, file=sys.stderr
        )

    def median(name: str, measure: str) -> float:
        return statistics.median(trial[measure] for trial in trials[name])

    dtype = "float32" if config.train.precision == "float32" else "bfloat16"
    ceiling = result_of(sys.executable, HERE / "matmul_ceiling.py", dtype)
    flops = flops_per_token(Transformer(config.model), config.data.seq_len).masked
    print(
        f"ceiling: {ceiling / 1e9:,.0f} GFLOP/s in the best {dtype} matrix product, or {ceiling / flops:,.0f} tokens/s"
    )
    print(f"{'':16}{'tokens/s':>10}{'of ceiling':>12}{'peak GiB':>10}")
    for name in trials:
        rate = median(name, "tokens_per_s")
        print(f"{name:16}{rate:>10,.0f}{rate * flops / ceiling:>12.0%}{median(name, 'peak_bytes') / 2**30:>10.2f}")
    peer = max(("LitGPT eager", "LitGPT compiled"), key=lambda name: median(name, "tokens_per_s"))
    ratios = [a["tokens_per_s"] / b["tokens_per_s"] for a, b in zip(trials["jaxlm"], trials[peer], strict=True)]
    print(f"ratio to {peer}: {statistics.median(ratios):.2f}, the median of", *(f"{ratio:.2f}" for ratio in ratios))
    warm = median("jaxlm", "first_step_s")
    print(f"step 1 logged after {warm:.1f} s, or {cold['first_step_s']:.1f} s with no compile cache")


if __name__ == "__main__":
    main()
