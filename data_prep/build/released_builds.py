"""Builds of the first release: recognizing them, and adding what they lack. Their shards are never rewritten."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from data_prep.build.integrity import mark_damaged, write_stamps
from data_prep.build.splits import Split, joined, source_positions
from data_prep.parts.part import content_hash
from data_prep.shards.dataset import TokenizedDataset, load_arrays, sums_prefix
from data_prep.shards.indexed_dataset import Shard, token_type
from data_prep.shards.manifest import BLOCKS, KEPT, MANIFEST
from data_prep.shards.spans import Spans
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, write_arrays, write_json


def is_released(manifest: Json) -> bool:
    return "has_checksums" not in manifest


def released_names(
    parts_name: str, holdout: int | None, dedup: str, rivals: list[tuple[str, str]], indexes: Path
) -> set[str]:
    """What that release called the builds of one definition, under each set of benchmarks that it indexed."""
    benchmarks = [None, *(path.stem for path in indexes.glob("*.pickle"))]
    return {digest([parts_name, holdout, dedup, digest(own), key]) for key in benchmarks for own in (rivals, [])}


def training_hashes(corpus: TokenizedDataset, vocabulary: int) -> Iterator[int]:
    """Of each training document, from the shards as they are now."""
    dtype, number, skipped = token_type(vocabulary), 0, set(corpus.skipped.tolist())
    for shard in map(corpus.open_shard, corpus.manifest["train"]):
        for tokens in shard.each_document():
            if number not in skipped:
                yield content_hash(tokens.astype(dtype).tobytes(), corpus.prompt_length(number))
            number += 1


def held_out_is_whole(corpus: TokenizedDataset, vocabulary: int, split: Split) -> bool:
    documents = zip(corpus.held_out(), corpus.held_out_prompts(), strict=True)
    hashes = [content_hash(tokens.astype(token_type(vocabulary)).tobytes(), prompt) for tokens, prompt in documents]
    return bool(split.is_chosen(np.array(hashes, np.uint64)).all())


def positions_of(hashes: np.ndarray, splits: Sequence[Split]) -> Spans:
    """Where documents with those hashes lie in the source. A scan takes all of a text's copies, or none."""
    hashes, kept = np.unique(hashes), []
    for number, split, starts, ends in source_positions(splits):
        own, _, copies = split.own_columns()
        is_kept = (copies > number) & (hashes[np.searchsorted(hashes, own).clip(max=len(hashes) - 1)] == own)
        kept.append(Spans.of(starts[is_kept], ends[is_kept]))
    return joined(kept)


def upgrade(folder: Path, vocabulary: int, splits: Sequence[Split] | None, known: Json) -> None:
    """Checks the shards against their content hash, and gives them checksums.

    `splits` are those of the same documents, if they are at hand, and `known` is what the manifest lacks.
    """
    corpus = TokenizedDataset(folder)
    try:
        hashes = np.fromiter(training_hashes(corpus, vocabulary), np.uint64)
        if xxhash.xxh3_64_hexdigest(hashes.tobytes()) != corpus.manifest["content_hash"]:
            raise MidtrainError(f"A shard in {folder} has changed since it was written.")
        if splits and not held_out_is_whole(corpus, vocabulary, splits[0]):
            raise MidtrainError(f"A held-out shard in {folder} has changed since it was written.")
        load_arrays(folder / BLOCKS)
        for listed in (*corpus.manifest["train"], *corpus.manifest["heldout"]):
            Shard.open(folder / listed, sums_prefix(folder, listed)).write_checksums()
    except MidtrainError as error:
        mark_damaged(folder, str(error))
        return
    if splits and (kept := positions_of(hashes, splits)).tokens == corpus.tokens:
        write_arrays(folder / KEPT, **vars(kept))
    manifest = corpus.manifest.to_json() | known | {"has_checksums": True}
    write_stamps(folder, manifest)
    write_json(folder / MANIFEST, manifest)
