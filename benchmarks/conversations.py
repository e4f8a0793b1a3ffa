"""How fast conversations are prepared and packed, and how full their rows are.

python benchmarks/conversations.py
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxlm import Config, DataConfig
from jaxlm.data.dataset import open_dataset
from jaxlm.data.prepare import choose_tokenizer, find_sources
from jaxlm.data.rows import pack
from jaxlm.data.sources import find_source

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def preparing(exchanges: int, count: int) -> None:
    """Each message is 300 characters of Python's standard library."""
    text = "".join(find_source("builtin").documents())
    contents = (f"{text[start : start + 300]}." for start in range(0, len(text), 300))
    with tempfile.TemporaryDirectory() as folder:
        rows = (
            {"messages": [{"role": role, "content": next(contents)} for role in ("user", "assistant") * exchanges]}
            for _ in range(count)
        )
        (file := Path(folder, "a.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        config = Config(data=DataConfig(train=str(file), tokenizer=TOKENIZER, chat_template="chatml", cache_dir=folder))
        sources = find_sources(config)
        tokenizer = choose_tokenizer(config, sources)
        started = time.process_time()
        open_dataset(Config(data=DataConfig(seq_len=4096, cache_dir=folder)), sources, tokenizer)
        print(f"{exchanges} exchanges: {count / (time.process_time() - started):,.0f} conversations a CPU second")


def packing(count: int, seq_len: int) -> None:
    """Lengths are log-normal, around 500 tokens."""
    sizes = np.random.default_rng(0).lognormal(np.log(500), 0.8, count).round().clip(1, seq_len).astype(int)
    started = time.process_time()
    rows = len(pack(sizes, seq_len).bounds) - 1
    seconds = time.process_time() - started
    print(f"{count:,} conversations in rows of {seq_len:,}: {seconds:.1f} s, {sizes.sum() / rows / seq_len:.2%} full")


if __name__ == "__main__":
    preparing(1, 3000)
    preparing(8, 400)
    packing(5_000_000, 4096)
    packing(5_000_000, 32_768)
