"""Finding candidates: pairs of documents whose signatures are alike. Keys are compared from disk, a range at a time.

A *row* is a document's index in its part. A *document* is its index in the `SignaturePool`, through all parts.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dedup import minhash
from data_prep.parts.part import Part, text_batches
from data_prep.shards.indexed_dataset import Ints
from midtrain_common.files import new_folder

PAIRS_AT_ONCE = 200_000
MIN_AGREEMENT = 0.75
"""The share of two signatures' values that must be equal. A Jaccard of 0.9 lies over five standard deviations above."""
MAX_UNCROWDED = 3
"""More documents with one key are a crowd, in which some pairs are never compared."""
NEAR_SIGNATURES = "near1"
"""The prefix of near signatures' folders. Change it with normalizing or hashing, since old ones will not match."""


def save_arrays(folder: Path, **arrays: np.ndarray) -> None:
    """Writes a task's output: a folder that appears whole, with one file for each array."""
    with new_folder(folder) as tmp_dir:
        for name, array in arrays.items():
            np.save(tmp_dir / f"pass-{name}.npy", array)


def load_array(folder: Path, name: str) -> np.ndarray:
    """One array of `save_arrays`, mapped into memory."""
    return np.load(folder / f"pass-{name}.npy", mmap_mode="r")


def sorted_keys(keys: np.ndarray, rows: Ints) -> dict[str, np.ndarray]:
    """The arrays that `CompareKeysTask` reads of a part: all `keys` in order, and the `rows` that they belong to.

    The arguments are [documents, keys of each] and [documents].
    """
    order = np.argsort(keys, axis=None, kind="stable")
    return {"keys": keys.ravel()[order], "rows": rows[order // keys.shape[1]]}


def distinct_pairs(pairs: Ints) -> Ints:
    """The distinct rows of `pairs` [pairs, 2], sorted. It is several times as fast as `np.unique` along an axis."""
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.diff(pairs, axis=0, prepend=-1).any(1)]


def load_pairs(comparisons: Iterable[Path], name: str, start: int, end: int) -> Ints:
    """[pairs, 2], distinct and sorted: those pairs of `CompareKeysTask` whose later document is in `start` to `end`."""
    selected = []
    for folder in comparisons:
        saved = load_array(folder, name)
        first, last = saved[0].searchsorted([start, end])
        selected.append(np.array(saved[:, first:last]).T)
    return distinct_pairs(np.concatenate(selected))


@dataclass(frozen=True)
class SignatureTask:
    """The task that saves one part's `signatures`, and the `sorted_keys` of their bands."""

    part: Part
    method: str
    """`exact` or `near`."""
    source: str
    """The name of the part's source, for the evidence of a drop."""

    @property
    def output(self) -> Path:
        prefix = NEAR_SIGNATURES if self.method == "near" else self.method
        return self.part.output.with_name(f"{prefix}-{self.part.output.name}")

    def do(self) -> None:
        signatures_of = minhash.near_signatures if self.method == "near" else minhash.exact_signatures
        # The empty batch gives the array its width in a part with no documents.
        signatures = np.concatenate([signatures_of([]), *map(signatures_of, text_batches(self.part))])
        keys = sorted_keys(minhash.band_keys(signatures), np.arange(len(signatures)))
        save_arrays(self.output, signatures=signatures, **keys)


@dataclass(frozen=True)
class SignaturePool:
    """The signatures of all parts of one search, in order of precedence: of two copies, the earlier is kept."""

    tasks: tuple[SignatureTask, ...]
    """One for each part, all done."""
    starts: tuple[int, ...]
    """[parts + 1]: the first document of each part, and then the number of documents."""
    num_earlier_parts: int
    """How many of the first parts are of earlier sources. If any are, only their documents can be originals."""

    def part_of(self, documents: Ints) -> Ints:
        return np.searchsorted(self.starts, documents, side="right") - 1

    def signatures(self, documents: Ints) -> np.ndarray:
        """[documents, values]: the signatures of these documents, read from disk in the order in which they lie."""
        order = np.argsort(documents)
        parts, counts = np.unique(self.part_of(documents), return_counts=True)
        documents_by_part = np.split(documents[order], np.cumsum(counts)[:-1])
        in_disk_order = [
            load_array(self.tasks[part].output, "signatures")[part_documents - self.starts[part]]
            for part, part_documents in zip(parts.tolist(), documents_by_part, strict=True)
        ]
        return np.concatenate(in_disk_order)[np.argsort(order)]

    def similar_pairs(self, pairs: Ints) -> Ints:
        """Those of `pairs` [pairs, 2] of two different documents whose signatures agree, distinct and sorted."""
        pairs = distinct_pairs(pairs[pairs[:, 0] != pairs[:, 1]])
        similar = [pairs[:0]]
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            batch = pairs[start : start + PAIRS_AT_ONCE]
            agreement = (self.signatures(batch[:, 0]) == self.signatures(batch[:, 1])).mean(1)
            similar.append(batch[agreement >= MIN_AGREEMENT])
        return np.concatenate(similar)


@dataclass(frozen=True)
class CompareKeysTask:
    """The task that finds the similar documents among those that share a key in one range. It saves, each sorted:

    - `pairs` [2, pairs]: a document, and an earlier one that it may be a copy of;
    - `crowded` [2, pairs]: a document in a crowd, which may be of an earlier source, and the first of that crowd;
    - `documents` [documents]: all that either of those names.
    """

    output: Path
    pool: SignaturePool
    key_folders: tuple[Path, ...]
    """For each part, a folder with its `sorted_keys`."""
    partition: int
    """Which of `num_partitions` equal ranges of the 64-bit keys."""
    num_partitions: int

    def _shared_keys(self) -> tuple[np.ndarray, Ints]:
        """The keys [entries] in the range that occur more than once, and their documents [entries], sorted by both."""
        bounds = [
            np.uint64(min(2**64 * partition // self.num_partitions, 2**64 - 1))
            for partition in (self.partition, self.partition + 1)
        ]
        keys_by_part = []
        documents_by_part = []
        for folder, part_start in zip(self.key_folders, self.pool.starts, strict=False):
            part_keys = load_array(folder, "keys")
            in_range = slice(*np.searchsorted(part_keys, bounds))
            keys_by_part.append(np.array(part_keys[in_range]))
            documents_by_part.append(load_array(folder, "rows")[in_range] + part_start)
        keys = np.concatenate(keys_by_part)
        documents = np.concatenate(documents_by_part)
        order = np.lexsort((documents, keys))
        keys = keys[order]
        documents = documents[order]
        equals_next = keys[1:] == keys[:-1]
        is_shared = np.zeros(len(keys), bool)
        is_shared[1:] |= equals_next
        is_shared[:-1] |= equals_next
        return keys[is_shared], documents[is_shared]

    def _pairs_with_a_shared_key(self) -> tuple[Ints, Ints]:
        """`pairs` and `crowded`, each [pairs, 2], before their signatures are compared.

        A group is the entries of one key. A document is paired with only two of its group, the first and the nearest
        possible original before it, so that a million copies do not make a million squared pairs.
        """
        # All arrays are [entries].
        keys, documents = self._shared_keys()
        entries = np.arange(len(keys))
        may_be_dropped = documents >= self.pool.starts[self.pool.num_earlier_parts]
        may_be_original = ~may_be_dropped | (self.pool.num_earlier_parts == 0)
        group_start = np.searchsorted(keys, keys)
        group_end = np.searchsorted(keys, keys, side="right")
        nearest_original = np.append(0, np.maximum.accumulate(np.where(may_be_original, entries, 0)))[:-1]
        follows_original = (group_start < entries) & may_be_original[group_start]

        is_paired = follows_original & may_be_dropped
        pairs = [
            np.column_stack([documents[is_paired], documents[original[is_paired]]])
            for original in (group_start, nearest_original)
        ]
        is_crowded = follows_original & (group_end - group_start > MAX_UNCROWDED) & may_be_dropped[group_end - 1]
        crowded = np.column_stack([documents[is_crowded], documents[group_start[is_crowded]]])
        return np.concatenate(pairs), crowded

    def do(self) -> None:
        pairs, crowded = map(self.pool.similar_pairs, self._pairs_with_a_shared_key())
        save_arrays(self.output, pairs=pairs.T.copy(), crowded=crowded.T.copy(), documents=np.union1d(pairs, crowded))
