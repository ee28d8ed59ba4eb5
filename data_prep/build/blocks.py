"""Cutting a source's training documents into blocks of about equal size, wherever its shards happen to end."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from midtrain_common.files import Json

BLOCKS = 1 << 16


class Run(NamedTuple):
    """The documents of one shard. Those of an adopted shard that must not be read have no length."""

    hashes: np.ndarray
    lengths: np.ndarray
    originals: np.ndarray
    """Their numbers before any was taken out, by which two builds of one source can be compared."""


def content_hash(runs: Iterable[Run]) -> str:
    """Names the training documents and their order, however shards divide them."""
    state = xxhash.xxh3_64()
    for run in runs:
        state.update(run.hashes[run.lengths > 0].tobytes())
    return state.hexdigest()


def save_blocks(runs: Callable[[], Iterable[Run]], path: Path) -> Json:
    total = sum(int(run.lengths.sum()) for run in runs())
    block_tokens = total // BLOCKS + 1
    firsts, offsets, originals, skipped = ([np.empty(0, np.int64)] for _ in range(4))
    documents, tokens, last_block, end = 0, 0, -1, 0
    for run in runs():
        real = np.flatnonzero(run.lengths)
        starts = tokens + np.cumsum(run.lengths) - run.lengths
        blocks = starts[real] // block_tokens
        opens = real[np.diff(blocks, prepend=last_block) > 0]
        firsts.append(documents + opens)
        offsets.append(starts[opens])
        originals.append(run.originals[opens])
        skipped.append(documents + np.flatnonzero(run.lengths == 0))
        if len(real):
            last_block, end = int(blocks[-1]), int(run.originals[real[-1]]) + 1
        documents, tokens = documents + len(run.lengths), tokens + int(run.lengths.sum())
    np.savez(
        path,
        first_document=np.concatenate([*firsts, [documents]]),
        first_original=np.concatenate([*originals, [end]]),
        tokens=np.diff(np.concatenate([*offsets, [tokens]])),
        skipped=np.concatenate(skipped),
    )
    return {"train_tokens": total, "content_hash": content_hash(runs())}
