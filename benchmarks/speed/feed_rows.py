"""Benchmarks of the data loader against Megatron's datasets, and of the command line's start-up time."""

import json
import shutil
import statistics
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.models import OLMO2_1B
from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts, rounds
from benchmarks.speed.feed import SHARDS, SOURCES, TOKENS, WEIGHTS
from benchmarks.speed.prepare import data_rows
from data_prep.shards.blocks import ShardDocuments, block_openers, save_blocks
from data_prep.shards.indexed_dataset import Shard, ShardWriter
from data_prep.shards.manifest import BLOCKS, Manifest


def write_trillion_tokens(folder: Path) -> None:
    """Writes the sources' builds. All shards are hard links to one real index and one sparse file of token ids.

    Documents have about 1,000 tokens.
    """
    lengths = np.random.default_rng(0).lognormal(6.4, 1.0, 2 * TOKENS // SHARDS // 1000).astype(np.int64) + 2
    lengths = lengths[np.cumsum(lengths) < 1.7 * TOKENS / SHARDS]
    num_shards = SHARDS // SOURCES
    with closing(ShardWriter(folder / "shard", np.dtype(np.int32))) as writer:
        writer.lengths.extend(lengths.tolist())
        writer.data_file.truncate(4 * lengths.sum())
    numbers = np.arange(len(lengths))
    shards = [ShardDocuments(numbers.astype(np.uint64), lengths, numbers + n * len(lengths)) for n in range(num_shards)]
    tokens = int(lengths.sum()) * num_shards
    save_blocks(block_openers(shards, tokens), tokens, len(lengths) * num_shards, folder / BLOCKS)
    prefixes = list(map(str, range(num_shards)))
    unmeasured = {key: {} for key in ("dropped", "languages", "tiers", "edits", "benchmark_overlap", "benchmarks")}
    for name in WEIGHTS:
        Manifest(
            documents_in=len(lengths) * num_shards,
            documents_kept=len(lengths) * num_shards,
            documents_without_eod=0,
            tokens=tokens,
            train_tokens=tokens,
            heldout_tokens=0,
            unknown_tokens=0,
            has_prompts=False,
            content_hash=name,
            own_hash=name,
            tokenizer="",
            length=None,
            quality=None,
            train_documents=[len(lengths)] * num_shards,
            train=prefixes,
            heldout=[],
            **unmeasured,
        ).write(folder / name)
        shutil.copy(folder / BLOCKS, folder / name)
        for link in (folder / name / f"{prefix}{suffix}" for prefix in prefixes for suffix in (".bin", ".idx")):
            link.hardlink_to(folder / f"shard{link.suffix}")


def start(scratch: Path, _data: Path) -> dict:
    """Returns the time and memory to the first and last batch of a trillion tokens, and to Megatron's blend index."""
    write_trillion_tokens(scratch)
    return {name: process.printed("feed", name, scratch, one_thread=True) for name in ("first", "last", "blend")}


def batches(scratch: Path, data: Path) -> dict:
    """Returns the tokens per second at which both loaders read real text, by sequence length."""
    data_rows.with_input(scratch, rounds(real_texts(data)), data_rows.MEGABYTES)
    data_rows.prepare(scratch, data, "tokenize", procs=2)
    folder = next(scratch.glob(f"run/data/text/*/{BLOCKS}")).parent
    rows = {}
    with closing(ShardWriter(folder / "joined", np.dtype(np.uint16))) as joined:
        for shard in (Shard.open(path.with_suffix("")) for path in sorted(folder.parent.glob("shards/train-*.idx"))):
            joined.copy(shard, np.ones(shard.documents, bool))
    for seq_len in (8192, 65_536):
        sides = {
            side: process.printed("feed", side, folder, seq_len, one_thread=True) for side in ("midtrain", "megatron")
        }
        rows[seq_len] = sides | {
            "ratio": sides["midtrain"]["tokens_per_second"] / sides["megatron"]["tokens_per_second"]
        }
    return rows


def startup(scratch: Path, data: Path) -> dict:
    """Returns each command's median seconds over five runs. The recipe anneals OLMo 2 1B's shape on 24 sources."""
    data_rows.with_input(scratch, rounds(real_texts(data)), 2)
    stage = {
        "tokens": "100B",
        "seq_len": 8192,
        "batch_tokens": "2Mi",
        "lr": {"peak": 2e-4, "warmup": 0},
        "mix": WEIGHTS,
    }
    recipe = {
        "workdir": str(scratch / "run"),
        "base": {"init": OLMO2_1B | {"max_position_embeddings": 8192}},
        "tokenizer": str(data_rows.tokenizer()),
        "sources": {name: {"files": f"{scratch}/in/*", "max_epochs": 10**5} for name in WEIGHTS},
        "stages": {"anneal": stage},
    }
    path = scratch / "plan.yaml"
    path.write_text(json.dumps(recipe))

    def seconds(*arguments: object) -> float:
        return statistics.median(process.midtrain(*arguments)["seconds"] for _ in range(5))

    unprepared = {"help": seconds("--help"), "plan, before the data": seconds("plan", path)}
    process.midtrain("prepare", path)
    return unprepared | {"plan, prepared": seconds("plan", path)}
