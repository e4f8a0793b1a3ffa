"""jaxlm's real training loop beside a PyTorch peer at the same shape and precision, in one run.

    ./run python benchmarks/mfu.py --config llama_1b --sweep [--section.field VALUE ...]
    ./run python benchmarks/mfu.py --config tiny --peer litgpt          # after `.ci/env litgpt`

The peer `pytorch` is the model of `transformers` with torch.compile, SDPA and fused AdamW, at several micro-batches.
`litgpt` is LitGPT's model, eager and compiled. The ratio is of each side's fastest setting. A TPU has neither.
`unquantized` is jaxlm as configured, and jaxlm's side then multiplies in FP8, or in int8 on a device without that.

Each setting is a process, which compiles once. On a CPU they take turns, so that all meet the same noise.
On an accelerator they run one after another, since each needs the memory; of several GPUs, the first is used.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import contenders
from contenders import HERE, Contender
from workers import Failed, Worker

from jaxlm.config import Config
from jaxlm.config.fields import override
from jaxlm.config.loading import load_config
from jaxlm.errors import InputError
from jaxlm.model.flops import FlopsPerToken, flops_per_token
from jaxlm.model.transformer import Transformer
from jaxlm.parallel.devices import wanted_accelerator

Result = dict[str, Any]


def race(group: list[Contender], options: argparse.Namespace, deadline: float) -> list[Result]:
    """Each contender's seconds for every turn, and its peak memory. One that fails drops out, with the reason."""
    results: list[Result] = [{"side": side, "setting": setting, "seconds": []} for side, setting, _ in group]
    workers: list[Worker] = []
    with contextlib.ExitStack() as stack:
        for turn, (number, result) in itertools.product(range(1 + options.pairs), enumerate(results)):
            if "failure" in result:
                continue
            try:
                if not turn:
                    workers.append(Worker(group[number].command))
                    if time.monotonic() > deadline:
                        raise Failed("no time was left")
                    stack.enter_context(workers[number])
                workers[number].tell(options.steps if turn else options.warmup)
                answer = workers[number].answer(min(deadline, time.monotonic() + options.patience))
            except Failed as failure:
                result["failure"] = str(failure)
                continue
            result["seconds"] += [answer["seconds"]] if turn else []
            result["peak_bytes"] = answer["peak_bytes"]
            print(
                f"{group[number]}: {f'turn {turn}' if turn else 'warm-up'}, {answer['seconds']:.2f} s", file=sys.stderr
            )
    return results


def races(
    groups: list[list[Contender]], options: argparse.Namespace, deadline: float, sweep_deadline: float
) -> Iterator[list[Result]]:
    """The results so far, after each group. Only a side that has no time yet may pass the `sweep_deadline`."""
    results: list[Result] = []
    for group in groups:
        timed = {result["side"] for result in results if "failure" not in result}
        is_needed = any(contender.side not in timed for contender in group)
        results = results + race(group, options, deadline if is_needed else min(deadline, sweep_deadline))
        yield results


def summarise(results: list[Result], machine: Result, tokens: int, flops: FlopsPerToken) -> Result:
    """`tokens` are those of one turn."""
    finished = [result for result in results if "failure" not in result]
    for result in finished:
        result["tokens_per_s"] = rate = statistics.median(tokens / seconds for seconds in result["seconds"])
        result["of_ceiling"] = rate * flops.masked / machine["ceiling_flops"]
        for name, work in (("mfu", flops.masked), ("mfu_palm", flops.palm)):
            result[name] = machine["peak_flops"] and rate * work / machine["peak_flops"]

    fastest_first = sorted(finished, key=lambda result: -result["tokens_per_s"])
    ours = next((result for result in fastest_first if result["side"] == "jaxlm"), None)
    peer = next((result for result in fastest_first if result["side"] != "jaxlm"), None)
    report = machine | {"results": results, "jaxlm": ours, "peer": peer, "ratio": None}
    if ours and peer:
        ratios = [theirs / own for own, theirs in zip(ours["seconds"], peer["seconds"], strict=True)]
        report |= {"ratio": statistics.median(ratios), "ratios": ratios}
    return report


def table(report: Result) -> str:
    names = [f"{result['side']}, {result['setting']}" for result in report["results"]]
    width = max(map(len, names))
    lines = [
        "{devices} x {device}, {precision}".format(**report),
        f"ceiling: {report['ceiling_flops'] / 1e9:,.0f} GFLOP/s in the best matrix product",
        f"{'':{width}}{'tokens/s':>10}{'of ceiling':>12}{'mfu_palm':>10}{'peak GiB':>10}",
    ]
    for name, result in zip(names, report["results"], strict=True):
        if "failure" in result:
            lines.append(f"{name:{width}}  failed: {result['failure'].splitlines()[-1]}")
            continue
        mfu = f"{result['mfu_palm']:.1%}" if result["mfu_palm"] else "-"
        rates = f"{result['tokens_per_s']:>10,.0f}{result['of_ceiling']:>12.0%}{mfu:>10}"
        lines.append(f"{name:{width}}{rates}{result['peak_bytes'] / 2**30:>10.2f}")
    if report["ratio"]:
        pair = " to ".join("{side}, {setting}".format(**report[side]) for side in ("jaxlm", "peer"))
        ratios = " ".join(f"{ratio:.2f}" for ratio in report["ratios"])
        lines.append(f"ratio of {pair}: {report['ratio']:.2f}, the median of {ratios}")
    return "\n".join(lines)


def parse_arguments() -> tuple[argparse.Namespace, list[str], Config]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", required=True)
    parser.add_argument("--peer", choices=("pytorch", "litgpt", "unquantized", "none"), default="pytorch")
    parser.add_argument("--peer-python", help="by default this one if it has the peer, or else that of .ci/env")
    parser.add_argument("--sweep", action="store_true", help="also try other micro-batches, remat, kernels and matmuls")
    parser.add_argument("--pairs", type=int, default=5, help="timed turns for each setting")
    parser.add_argument("--steps", type=int, default=10, help="steps in a turn")
    parser.add_argument("--warmup", type=int, default=2, help="steps before the first turn")
    parser.add_argument("--patience", type=float, default=1800, help="seconds for a turn, or to start and warm up")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for it all; later settings are dropped")
    parser.add_argument(
        "--sweep-limit", type=float, default=math.inf, help="a limit that spares each side's first time"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--stream", action="store_true", help="print such a line after each setting too")
    options, flags = parser.parse_known_args()
    if min(options.pairs, options.steps, options.warmup) < 1:
        parser.error("--pairs, --steps and --warmup must be at least 1")

    flags = ["--optim.name", "adamw", *flags]  # the peers' optimizer
    try:
        config = load_config(options.config, flags)
    except InputError as error:
        parser.error(str(error))
    model = None if config.init_from else config.model.resolved()
    if not (model and model.vocab_size):
        parser.error("the config must give the whole shape: model.vocab_size, and no init_from")

    package, environment = ("litgpt", "litgpt") if options.peer == "litgpt" else ("transformers", "reference")
    built = HERE.parent / ".venvs" / environment / "bin/python"
    options.peer_python = options.peer_python or (sys.executable if importlib.util.find_spec(package) else built)
    return options, ["--config", options.config, *flags], override(config, {"model": model})


def main() -> int:
    options, flags, config = parse_arguments()
    deadline, sweep_deadline = (time.monotonic() + limit for limit in (options.limit, options.sweep_limit))
    if wanted_accelerator(os.environ.get("JAX_PLATFORMS")):  # elsewhere, naming a GPU would ask for one
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        with Worker([sys.executable, HERE / "matmul_ceiling.py", config.train.precision]) as probe:
            machine = probe.answer(min(deadline, time.monotonic() + options.patience))
    except Failed as failure:
        sys.exit(f"the device did not multiply two matrices: {failure}")
    config, platform = override(config, {"train.precision": machine["precision"]}), machine["platform"]
    shape = {"batch_size": config.train.batch_size, "seq_len": config.data.seq_len}
    flops = flops_per_token(Transformer(config.model), config.data.seq_len)

    if options.peer == "unquantized" and not machine["quantize"]:
        print(json.dumps(machine | {"ratio": None, "skipped": "this device has no faster FP8 or int8 matmul"}))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        peers = []
        if options.peer == "unquantized":
            plain = contenders.ours(flags, ["--train.quantize none"], f"{folder}/peer")[0]
            peers, flags = [plain._replace(side="unquantized")], [*flags, "--train.quantize", machine["quantize"]]
        elif options.peer != "none" and platform != "tpu":
            peers = getattr(contenders, options.peer)(options.peer_python, config, platform)
        ours = contenders.ours(flags, ["", *(contenders.sweep(config, platform) if options.sweep else ())], folder)
        everyone = [ours[0], *peers, *ours[1:]]  # a time limit cuts our sweep before the peer's
        groups = [everyone] if platform == "cpu" else [[each] for each in everyone]
        for results in races(groups, options, deadline, sweep_deadline):
            report = summarise(results, machine | shape, options.steps * math.prod(shape.values()), flops)
            if options.stream:
                print(json.dumps(report), flush=True)

    if not options.stream:
        print(json.dumps(report) if options.json else table(report))
    return 0 if report["jaxlm"] and (report["peer"] or not peers) else 1


if __name__ == "__main__":
    sys.exit(main())
