"""Reading batches, beside Megatron's datasets; and how soon the command line answers."""

import json
import shutil
import statistics
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import data_rows, process
from benchmarks.corpus import real_texts, rounds
from benchmarks.feed import SHARDS, SOURCES, TOKENS, WEIGHTS
from benchmarks.models import OLMO2_1B
from data_prep.build.blocks import Run, save_blocks
from data_prep.shards.indexed_dataset import Shard, ShardWriter
from midtrain_common.files import write_json


def trillion_tokens(folder: Path) -> None:
    """Every shard is a link to one real index, of documents of about 1,000 tokens, and to one sparse file of ids."""
    lengths = np.random.default_rng(0).lognormal(6.4, 1.0, 2 * TOKENS // SHARDS // 1000).astype(np.int64) + 2
    lengths, own = lengths[np.cumsum(lengths) < 1.7 * TOKENS / SHARDS], SHARDS // SOURCES
    with closing(ShardWriter(folder / "shard", np.dtype(np.int32))) as writer:
        writer.lengths.extend(lengths.tolist())
        writer.tokens.truncate(4 * lengths.sum())
    numbers = np.arange(len(lengths))
    runs = [Run(numbers.astype(np.uint64), lengths, numbers + n * len(lengths)) for n in range(own)]
    manifest = save_blocks(lambda: runs, folder / "blocks.npz") | {
        "has_prompts": False,
        "train_documents": [len(lengths)] * own,
    }
    for name in WEIGHTS:
        write_json(
            folder / name / "manifest.json", manifest | {"train": list(map(str, range(own))), "content_hash": name}
        )
        shutil.copy(folder / "blocks.npz", folder / name)
        for link in (folder / name / f"{n}{suffix}" for n in range(own) for suffix in (".bin", ".idx")):
            link.hardlink_to(folder / f"shard{link.suffix}")


def start(scratch: Path, _data: Path) -> dict:
    trillion_tokens(scratch)
    return {what: process.printed("feed", what, scratch, one_thread=True) for what in ("first", "last", "blend")}


def batches(scratch: Path, data: Path) -> dict:
    data_rows.with_input(scratch, rounds(real_texts(data)), data_rows.MEGABYTES)
    data_rows.prepare(scratch, data, "tokenize", procs=2)
    folder, rows = next(scratch.glob("run/data/text/*/blocks.npz")).parent, {}
    with closing(ShardWriter(folder / "joined", np.dtype(np.uint16))) as joined:
        for shard in (Shard.open(path.with_suffix("")) for path in sorted(folder.glob("train-*.idx"))):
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
    """Medians of five. The recipe anneals OLMo 2 1B's shape on 24 sources."""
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
    (path := scratch / "plan.yaml").write_text(json.dumps(recipe))

    def seconds(*arguments: object) -> float:
        return statistics.median(process.midtrain(*arguments)["seconds"] for _ in range(5))

    found = {"help": seconds("--help"), "plan, before the data": seconds("plan", path)}
    process.midtrain("prepare", path)
    return found | {"plan, prepared": seconds("plan", path)}
