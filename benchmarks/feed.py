"""One side of a row on reading batches, in a process of its own: python -m benchmarks.feed WHAT FOLDER [SEQ_LEN]"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from recipes.loading.loader import parse_stage

SOURCES, SHARDS, TOKENS = 24, 3000, 10**12
WEIGHTS = {f"source{n}": 1 + n % 5 for n in range(SOURCES)}
BATCH = 4 << 20
TIMED_TOKENS = 32 << 20


def feed_of(shards: dict[str, Path], seq_len: int, tokens: int) -> DataLoader:
    given = {"seq_len": seq_len, "batch_tokens": BATCH, "tokens": tokens, "lr": {"peak": 0}}
    stage = parse_stage("", given | {"mix": {name: WEIGHTS.get(name, 1) for name in shards}}, {})
    return DataLoader(DataLoaderConfig(stage, 0, {0: list(stage.mix)}, shards, {}))


def peak_mb() -> float:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith("VmHWM")) * 1024 / 1e6
    )


def timed(work: Callable[[], object]) -> dict:
    Path("/proc/self/clear_refs").write_text("5")
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start, "mb_beyond_imports": peak_mb() - before}


def start(folder: Path, step: int) -> dict:
    """One rank reads the whole batch of 4Mi tokens."""

    def read() -> None:
        feed = feed_of({name: folder / name for name in WEIGHTS}, 8192, TOKENS)
        assert sum(len(row.tokens) for row in feed.micro_batches(step or feed.settings.steps)) == BATCH

    return timed(read)


def blend_index(_folder: Path) -> dict:
    from megatron.core.datasets import helpers

    size, weights = TOKENS // 8192, np.array(list(WEIGHTS.values())) / sum(WEIGHTS.values())
    return timed(
        lambda: helpers.build_blending_indices(
            np.zeros(size, np.int16), np.zeros(size, np.int64), weights, SOURCES, size, False
        )
    )


def rate(read: Callable[[int], object], batches: range) -> dict:
    begin = time.perf_counter()
    for batch in batches:
        read(batch)
    return {"tokens_per_second": len(batches) * BATCH / (time.perf_counter() - begin)}


def ours(folder: Path, seq_len: int) -> dict:
    return rate(feed_of({"text": folder}, seq_len, TIMED_TOKENS).micro_batches, range(1, TIMED_TOKENS // BATCH + 1))


def megatron(folder: Path, seq_len: int) -> dict:
    """Boundaries as restarting positions and a loss mask, with no attention mask. Its indices are built untimed."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokenizer = SimpleNamespace(eod=0, pad=-1, vocab_size=49_152, unique_identifiers={}, special_tokens_dict={})
    boundaries = {"reset_position_ids": True, "eod_mask_loss": True, "reset_attention_mask": False}
    config = GPTDatasetConfig(0, seq_len, tokenizer=tokenizer, create_attention_mask=False, **boundaries)
    indexed, size = IndexedDataset(str(folder / "joined")), BATCH // seq_len
    dataset = GPTDataset(
        indexed, None, np.arange(len(indexed), dtype=np.int32), TIMED_TOKENS // seq_len, Split.train, config
    )
    return rate(lambda batch: [dataset[batch * size + n] for n in range(size)], range(TIMED_TOKENS // BATCH))


if __name__ == "__main__":
    sides = {"first": partial(start, step=1), "last": partial(start, step=0), "blend": blend_index}
    what, place, *rest = sys.argv[1:]
    print(json.dumps((sides | {"midtrain": ours, "megatron": megatron})[what](Path(place), *map(int, rest))))
