"""Grouping a source's training documents into blocks, which are the unit of shuffling.

A block is a run of whole documents. Blocks have about equal numbers of tokens, and ignore where shards end, so the
order of training does not depend on how the input was divided among files.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

MAX_BLOCKS = 1 << 16


class ShardDocuments(NamedTuple):
    """The documents of one training shard, as columns of shape [documents]."""

    hashes: np.ndarray
    lengths: np.ndarray
    """In tokens. A document that an `indexed` source's shard holds but training skips has length 0."""
    originals: np.ndarray
    """The documents' numbers before any was dropped, by which two builds of one source can be compared."""


def training_hash(shards: Iterable[ShardDocuments]) -> str:
    """Returns a manifest's `content_hash`: a hash of the training documents in order, however shards divide them."""
    state = xxhash.xxh3_64()
    for shard in shards:
        state.update(shard.hashes[shard.lengths > 0].tobytes())
    return state.hexdigest()


def save_blocks(list_shards: Callable[[], Iterable[ShardDocuments]], path: Path) -> int:
    """Writes the table of blocks, and returns the number of training tokens.

    `list_shards` is called twice, so that only one shard's columns are in memory at a time. The table holds
    `first_document` and `first_original` [blocks + 1], `tokens` [blocks], and the numbers of the `skipped` documents.
    """
    total_tokens = sum(int(shard.lengths.sum()) for shard in list_shards())
    block_tokens = total_tokens // MAX_BLOCKS + 1
    first_documents, first_tokens, first_originals, skipped = ([np.empty(0, np.int64)] for _ in range(4))
    documents_before = 0
    tokens_before = 0
    last_block = -1
    originals_end = 0
    for shard in list_shards():
        trained = np.flatnonzero(shard.lengths)
        starts = tokens_before + np.cumsum(shard.lengths) - shard.lengths
        blocks = starts[trained] // block_tokens
        block_openers = trained[np.diff(blocks, prepend=last_block) > 0]
        first_documents.append(documents_before + block_openers)
        first_tokens.append(starts[block_openers])
        first_originals.append(shard.originals[block_openers])
        skipped.append(documents_before + np.flatnonzero(shard.lengths == 0))
        if len(trained):
            last_block = int(blocks[-1])
            originals_end = int(shard.originals[trained[-1]]) + 1
        documents_before += len(shard.lengths)
        tokens_before += int(shard.lengths.sum())
    np.savez(
        path,
        first_document=np.concatenate([*first_documents, [documents_before]]),
        first_original=np.concatenate([*first_originals, [originals_end]]),
        tokens=np.diff(np.concatenate([*first_tokens, [total_tokens]])),
        skipped=np.concatenate(skipped),
    )
    return total_tokens
