"""One measurement of the data loader or of Megatron's datasets, in a process of its own, for `feed_rows`.

python -m benchmarks.speed.feed {first,last,blend,midtrain,megatron} FOLDER [SEQ_LEN]
"""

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

SOURCES = 24
SHARDS = 3000
TOKENS = 10**12
WEIGHTS = {f"source{n}": 1 + n % 5 for n in range(SOURCES)}
BATCH_TOKENS = 4 << 20
TIMED_TOKENS = 32 << 20


def make_loader(shards: dict[str, Path], seq_len: int, tokens: int) -> DataLoader:
    settings = {"seq_len": seq_len, "batch_tokens": BATCH_TOKENS, "tokens": tokens, "lr": {"peak": 0}}
    stage = parse_stage("", settings | {"mix": {name: WEIGHTS.get(name, 1) for name in shards}}, {})
    return DataLoader(DataLoaderConfig(stage, seed=0, mixes={0: list(stage.mix)}, shards=shards, before={}))


def peak_rss_mb() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def timed(function: Callable[[], object]) -> dict:
    """Returns the seconds that a call takes, and how far it raises the peak memory."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    rss_before_mb = psutil.Process().memory_info().rss / 1e6
    start = time.perf_counter()
    function()
    return {"seconds": time.perf_counter() - start, "mb_beyond_imports": peak_rss_mb() - rss_before_mb}


def time_to_batch(folder: Path, step: int | None) -> dict:
    """Times one rank that opens a trillion-token mixture and reads the whole batch of a step, or of the last one."""

    def read() -> None:
        loader = make_loader({name: folder / name for name in WEIGHTS}, 8192, TOKENS)
        micro_batches = loader.micro_batches(step or loader.settings.steps)
        assert sum(len(batch.tokens) for batch in micro_batches) == BATCH_TOKENS

    return timed(read)


def blend_index(_folder: Path) -> dict:
    """Times Megatron's blend index for the same mixture, which it must build before its first batch."""
    from megatron.core.datasets import helpers

    size = TOKENS // 8192
    weights = np.array(list(WEIGHTS.values())) / sum(WEIGHTS.values())
    return timed(
        lambda: helpers.build_blending_indices(
            np.zeros(size, np.int16), np.zeros(size, np.int64), weights, SOURCES, size, False
        )
    )


def throughput(read_batch: Callable[[int], object], steps: range) -> dict:
    start = time.perf_counter()
    for step in steps:
        read_batch(step)
    return {"tokens_per_second": len(steps) * BATCH_TOKENS / (time.perf_counter() - start)}


def midtrain_throughput(folder: Path, seq_len: int) -> dict:
    loader = make_loader({"text": folder}, seq_len, TIMED_TOKENS)
    return throughput(loader.micro_batches, range(1, TIMED_TOKENS // BATCH_TOKENS + 1))


def megatron_throughput(folder: Path, seq_len: int) -> dict:
    """Times `GPTDataset` with position resets and a loss mask, but no attention mask. Its indices are built untimed."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokenizer = SimpleNamespace(eod=0, pad=-1, vocab_size=49_152, unique_identifiers={}, special_tokens_dict={})
    boundaries = {"reset_position_ids": True, "eod_mask_loss": True, "reset_attention_mask": False}
    config = GPTDatasetConfig(0, seq_len, tokenizer=tokenizer, create_attention_mask=False, **boundaries)
    indexed = IndexedDataset(str(folder / "joined"))
    batch_size = BATCH_TOKENS // seq_len
    dataset = GPTDataset(
        indexed, None, np.arange(len(indexed), dtype=np.int32), TIMED_TOKENS // seq_len, Split.train, config
    )
    return throughput(
        lambda step: [dataset[step * batch_size + n] for n in range(batch_size)], range(TIMED_TOKENS // BATCH_TOKENS)
    )


if __name__ == "__main__":
    measurements: dict[str, Callable[..., dict]] = {
        "first": partial(time_to_batch, step=1),
        "last": partial(time_to_batch, step=None),
        "blend": blend_index,
        "midtrain": midtrain_throughput,
        "megatron": megatron_throughput,
    }
    name, folder_name, *numbers = sys.argv[1:]
    print(json.dumps(measurements[name](Path(folder_name), *map(int, numbers))))
