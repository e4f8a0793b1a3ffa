"""Preparation beside the bare tokenizer, and the loader on a trillion tokens.

    ./run python benchmarks/data.py [--tokenizer NAME] [--megabytes 100 1000] [--only preparation|loader]

The text is Python's standard library, repeated, as one text file and as JSONL documents of FineWeb-Edu's mean
length. The default tokenizer is downloaded from the Hub.

Every trial is a process of its own. The bare tokenizer is its library's batch call on all cores, on
text that is already in memory; it is timed with the ids as lists, and for `tokenizers` also with no ids taken.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import resource
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm import Config, DataConfig, TrainConfig
from jaxlm.data.dataset import Dataset, open_dataset
from jaxlm.data.prepare import find_sources
from jaxlm.data.sources import find_source
from jaxlm.data.tokenizer import open_tokenizer

DOCUMENT_CHARACTERS = 4700
SHARD_DOCUMENTS, MEAN_TOKENS = 1_000_000, 1000
Result = dict[str, float]


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def dataset_of(**data: Any) -> Dataset:
    config = Config(data=DataConfig(**data), train=TrainConfig(steps=1, batch_size=64))
    return open_dataset(config, find_sources(config))


def documents(megabytes: int) -> list[str]:
    text = "".join(find_source("builtin").documents())
    once = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return list(itertools.islice(itertools.cycle(once), megabytes * 10**6 // DOCUMENT_CHARACTERS))


def time_bare(name: str, megabytes: int) -> Result:
    """Megabytes a second."""
    files, texts = open_tokenizer(name).files, documents(megabytes)
    if "tokenizer.json" in files:
        import tokenizers

        library = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
        encode = library.compile().encode_batch if hasattr(library, "compile") else library.encode_batch_fast
        calls = {"lists": lambda batch: [each.ids for each in encode(batch)], "no ids": encode}
    else:
        import sentencepiece

        calls = {"lists": sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"]).encode}
    rates, size = {}, 250 * (os.cpu_count() or 1)
    for label, call in calls.items():
        started = time.perf_counter()
        for first in range(0, len(texts), size):
            call(texts[first : first + size])
        rates[label] = megabytes / (time.perf_counter() - started)
    return rates


def time_preparation(name: str, path: Path) -> Result:
    """From the name of the file to an open dataset, with the tokenizer already loaded, as the bare one is."""
    tokenizer = open_tokenizer(name)
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        config, started = Config(data=DataConfig(train=str(path), cache_dir=cache)), time.perf_counter()
        open_dataset(config, find_sources(config), tokenizer)
        return {"seconds": time.perf_counter() - started, "peak": peak_megabytes()}


def compare_preparation(folder: Path, name: str, sizes: list[int], repeats: int) -> None:
    print(f"{'input':>16}{'seconds':>9}{'MB/s':>7}{'peak MB':>9}   share of the bare tokenizer's rate")
    for megabytes, extension in itertools.product(sizes, ("jsonl", "txt")):
        with (path := folder / f"input.{extension}").open("w") as file:
            for text in documents(megabytes):
                file.write(json.dumps({"text": text}) + "\n" if extension == "jsonl" else text)
            file.flush()
            os.fsync(file.fileno())
        pairs = [
            (apart(time_preparation, name, path), apart(time_bare, name, sizes[0]))
            for _ in range(repeats if megabytes == sizes[0] else 1)
        ]
        seconds, peak = statistics.median(ours["seconds"] for ours, _ in pairs), max(ours["peak"] for ours, _ in pairs)
        shares = (
            f"{statistics.median(megabytes / ours['seconds'] / bare[label] for ours, bare in pairs):.0%} of "
            f"{statistics.median(bare[label] for _, bare in pairs):.1f} MB/s with {label}"
            for label in pairs[0][1]
        )
        print(
            f"{f'{megabytes:,} MB {extension}':>16}{seconds:>9.1f}{megabytes / seconds:>7.1f}{peak:>9,.0f}  ",
            ", ".join(shares),
        )
        path.unlink()


def write_shards(folder: Path, count: int) -> list[str]:
    """Three sources of links to one Megatron pair: a real index of a million documents, and a sparse `.bin`."""
    lengths = np.random.default_rng(0).lognormal(0, 1, SHARD_DOCUMENTS)
    sizes = np.ceil(lengths * MEAN_TOKENS / lengths.mean()).astype("<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * 2
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(sizes) + 1)
    folder.mkdir()
    (folder / "shard.idx").write_bytes(b"".join([header, sizes.data, offsets.data, np.arange(len(sizes) + 1).data]))
    with (folder / "shard.bin").open("wb") as file:
        file.seek(2 * int(sizes.sum()) - 2)
        file.write(struct.pack("<H", 256))
    for number, extension in itertools.product(range(count), ("bin", "idx")):
        (folder / str(number % 3)).mkdir(exist_ok=True)
        (folder / f"{number % 3}/{number}.{extension}").symlink_to(folder / f"shard.{extension}")
    return [str(folder / str(source)) for source in range(3)]


def time_loader(sources: list[str], tokenizer: str, cache: Path, seq_len: int) -> Result:
    data = {"train": tuple(sources), "tokenizer": tokenizer, "cache_dir": str(cache), "seq_len": seq_len}
    started = time.perf_counter()
    dataset = dataset_of(**data, weights=(0.7, 0.2999, 0.0001)[: len(sources)])
    result = {"open": time.perf_counter() - started, "seek": 0.0}
    for step in random.Random(0).sample(range(1, 10**9), 20):
        started = time.perf_counter()
        dataset.batch(step)
        result["seek"] = max(result["seek"], time.perf_counter() - started)
    batches = dataset.batches(range(1, 151), range(dataset.batch_size(1)))
    started = time.perf_counter()
    tokens = sum(batch.tokens.size for batch in batches)
    stores = [each.store for each in dataset.tokenized.values()]
    return result | {
        "rate": tokens / (time.perf_counter() - started),
        "peak": peak_megabytes(),
        "tokens": sum(map(len, stores)),
    }


def measure_loader(folder: Path) -> None:
    (text := folder / "cached.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents(50)))
    apart(time_loader, [str(text)], "bytes", folder / "cache", 8)  # fills the cache
    trials = [
        ("cached", [str(text)], 2048),
        ("cached", [str(text)], 256),
        ("Megatron", write_shards(folder / "few", 3), 2048),
        ("Megatron", write_shards(folder / "many", 1000), 2048),
    ]
    print(f"{'store':9}{'tokens':>18}{'row':>6}{'open s':>8}{'slowest seek s':>16}", end="")
    print(f"{'tokens/s':>12}{'peak MB':>9}")
    for label, sources, seq_len in trials:
        x = apart(time_loader, sources, "bytes", folder / "cache", seq_len)
        print(f"{label:9}{x['tokens']:>18,}{seq_len:>6}{x['open']:>8.2f}", end="")
        print(f"{x['seek']:>16.3f}{x['rate']:>12,.0f}{x['peak']:>9,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--pairs", type=int, default=3, help="at the first size; the others get one")
    parser.add_argument("--only", choices=["preparation", "loader"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "loader":
            compare_preparation(Path(folder), options.tokenizer, options.megabytes, options.pairs)
        if options.only != "preparation":
            measure_loader(Path(folder))


if __name__ == "__main__":
    main()
