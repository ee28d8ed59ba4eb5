"""Pairs of documents whose signatures are alike. Keys are compared a partition at a time, from disk."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dedup import minhash
from data_prep.parts.part import Part, text_batches
from data_prep.shards.indexed_dataset import Ints
from midtrain_common.files import new_folder

PAIRS_AT_ONCE = 200_000
# Of a signature's places. At a Jaccard of 0.9, that is over five standard deviations away.
LEAST_AGREEMENT = 0.75
# Among more documents with one key, some pairs are never compared.
CROWD = 3


def save_arrays(folder: Path, **arrays: np.ndarray) -> None:
    with new_folder(folder) as draft:
        for name, array in arrays.items():
            np.save(draft / f"pass-{name}.npy", array)


def load_array(folder: Path, name: str) -> np.ndarray:
    return np.load(folder / f"pass-{name}.npy", mmap_mode="r")


def sorted_keys(keys: np.ndarray, rows: Ints) -> dict[str, np.ndarray]:
    """What `Compare` reads of a part, from [documents, keys] and those documents' numbers in the part."""
    order = np.argsort(keys, axis=None, kind="stable")
    return {"keys": keys.ravel()[order], "rows": rows[order // keys.shape[1]]}


def distinct_pairs(pairs: Ints) -> Ints:
    """In order. Several times as fast as `np.unique` along an axis."""
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.diff(pairs, axis=0, prepend=-1).any(1)]


def pairs_within(compared: Iterable[Path], name: str, start: int, end: int) -> Ints:
    """From the outputs of `Compare`, the pairs whose first document is among `start` to `end`."""
    tables = (load_array(folder, name) for folder in compared)
    return distinct_pairs(
        np.concatenate([np.array(one[:, slice(*one[0].searchsorted([start, end]))]).T for one in tables])
    )


@dataclass(frozen=True)
class SignatureTask:
    """One part's signatures, and its band keys in order."""

    part: Part
    method: str
    source: str

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"{self.method}-{self.part.output.name}")

    def do(self) -> None:
        sign = minhash.near_signatures if self.method == "near" else minhash.exact_signatures
        signatures = np.concatenate([sign([]), *map(sign, text_batches(self.part))])
        keys = sorted_keys(minhash.band_keys(signatures), np.arange(len(signatures)))
        save_arrays(self.output, signatures=signatures, **keys)


@dataclass(frozen=True)
class SignaturePool:
    """Parts in order of precedence. Documents are numbered through all of them."""

    signs: tuple[SignatureTask, ...]
    starts: tuple[int, ...]
    rivals: int
    """How many of the parts are of earlier sources. If any are, only they can make a document redundant."""

    def part_of(self, documents: Ints) -> Ints:
        return np.searchsorted(self.starts, documents, side="right") - 1

    def signatures(self, documents: Ints) -> np.ndarray:
        order = np.argsort(documents)
        parts, counts = np.unique(self.part_of(documents), return_counts=True)
        rows = zip(parts.tolist(), np.split(documents[order], np.cumsum(counts)[:-1]), strict=True)
        found = [load_array(self.signs[n].output, "signatures")[own - self.starts[n]] for n, own in rows]
        return np.concatenate(found)[np.argsort(order)]

    def alike(self, candidates: Ints) -> Ints:
        """Those pairs whose signatures agree, each once and in order."""
        candidates, found = distinct_pairs(candidates[candidates[:, 0] != candidates[:, 1]]), [candidates[:0]]
        for start in range(0, len(candidates), PAIRS_AT_ONCE):
            pairs = candidates[start : start + PAIRS_AT_ONCE]
            agreement = (self.signatures(pairs[:, 0]) == self.signatures(pairs[:, 1])).mean(1)
            found.append(pairs[agreement >= LEAST_AGREEMENT])
        return np.concatenate(found)


@dataclass(frozen=True)
class Compare:
    """Within one range of keys, the documents that are alike. It saves, each in order:

    - `pairs`: a document, and an earlier one that may make it redundant;
    - `crowded`: a document that shares a key with many, also a rival's, and the first of those;
    - `documents`: all that either names.
    """

    output: Path
    pool: SignaturePool
    key_folders: tuple[Path, ...]
    """For each part, a folder with its `sorted_keys`."""
    partition: int
    partitions: int

    def _keys_and_documents(self) -> tuple[np.ndarray, Ints]:
        low, high = (
            np.uint64(min(2**64 * n // self.partitions, 2**64 - 1)) for n in (self.partition, self.partition + 1)
        )
        keys, documents = [], []
        for folder, start in zip(self.key_folders, self.pool.starts, strict=False):
            own = slice(*np.searchsorted(all_keys := load_array(folder, "keys"), [low, high]))
            keys.append(np.array(all_keys[own]))
            documents.append(load_array(folder, "rows")[own] + start)
        key, document = np.concatenate(keys), np.concatenate(documents)
        order = np.lexsort((document, key))
        key, document = key[order], document[order]
        is_repeat = key[1:] == key[:-1]
        is_shared = np.zeros(len(key), bool)
        is_shared[1:] |= is_repeat
        is_shared[:-1] |= is_repeat
        return key[is_shared], document[is_shared]

    def _candidates(self) -> tuple[Ints, Ints]:
        key, document = self._keys_and_documents()
        own_start, at = self.pool.starts[self.pool.rivals], np.arange(len(key))
        is_own, can_displace = document >= own_start, (document < own_start) | (self.pool.rivals == 0)
        # With the first of its key and the last rival before it: a million copies are then not a million squared.
        first, end = np.searchsorted(key, key), np.searchsorted(key, key, side="right")
        last = np.append(0, np.maximum.accumulate(np.where(can_displace, at, 0)))[:-1]
        follows = (first < at) & can_displace[first]
        judged, crowded = follows & is_own, follows & (end - first > CROWD) & is_own[end - 1]
        pairs = [np.column_stack([document[judged], document[other[judged]]]) for other in (first, last)]
        return np.concatenate(pairs), np.column_stack([document[crowded], document[first[crowded]]])

    def do(self) -> None:
        pairs, crowded = map(self.pool.alike, self._candidates())
        save_arrays(self.output, pairs=pairs.T.copy(), crowded=crowded.T.copy(), documents=np.union1d(pairs, crowded))
