"""Finding documents that an earlier one makes redundant. Keys are compared a partition at a time, from disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep import minhash
from data_prep.findings import write_findings
from data_prep.indexed import Ints
from data_prep.parts import Part, names_of, summary_of, text_batches
from data_prep.tasks import RunPass
from recipes.storage import new_folder

KEYS_IN_A_PARTITION = 4_000_000
PAIRS_AT_ONCE = 200_000
# Of a signature's places. At a Jaccard of 0.9, that is over five standard deviations away.
LEAST_AGREEMENT = 0.75


@dataclass(frozen=True)
class Sign:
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
        keys = minhash.band_keys(signatures)
        order = np.argsort(keys, axis=None, kind="stable")
        with new_folder(self.output) as draft:
            for name, array in {
                "signatures": signatures,
                "keys": keys.ravel()[order],
                "rows": order // keys.shape[1],
            }.items():
                np.save(draft / f"pass-{name}.npy", array)

    def load(self, name: str) -> np.ndarray:
        return np.load(self.output / f"pass-{name}.npy", mmap_mode="r")


@dataclass(frozen=True)
class Pool:
    """Parts in order of precedence. Documents are numbered through all of them."""

    signs: tuple[Sign, ...]
    starts: tuple[int, ...]
    rivals: int
    """How many of the parts are of earlier sources. If any are, only they can make a document redundant."""

    def part_of(self, documents: Ints) -> Ints:
        return np.searchsorted(self.starts, documents, side="right") - 1

    def signatures(self, documents: Ints) -> np.ndarray:
        order = np.argsort(documents)
        parts, counts = np.unique(self.part_of(documents), return_counts=True)
        rows = zip(parts.tolist(), np.split(documents[order], np.cumsum(counts)[:-1]), strict=True)
        return np.concatenate([self.signs[n].load("signatures")[own - self.starts[n]] for n, own in rows])[
            np.argsort(order)
        ]


@dataclass(frozen=True)
class Compare:
    """Within one range of keys: pairs of a document and an earlier one that is like it."""

    output: Path
    pool: Pool
    partition: int
    partitions: int

    def _candidates(self) -> Ints:
        low, high = (
            np.uint64(min(2**64 * n // self.partitions, 2**64 - 1)) for n in (self.partition, self.partition + 1)
        )
        keys, documents = [], []
        for sign, start in zip(self.pool.signs, self.pool.starts, strict=False):
            own = slice(*np.searchsorted(sorted_keys := sign.load("keys"), [low, high]))
            keys.append(np.array(sorted_keys[own]))
            documents.append(sign.load("rows")[own] + start)
        key, document = np.concatenate(keys), np.concatenate(documents)
        order = np.lexsort((document, key))
        key, document, at = key[order], document[order], np.arange(len(key))
        own_start = self.pool.starts[self.pool.rivals]
        # With the first of its key and the last rival before it: a million copies are then not a million squared.
        first = np.searchsorted(key, key)
        last = np.append(0, np.maximum.accumulate(np.where((document < own_start) | (own_start == 0), at, 0)))[:-1]
        judged = (first < at) & (document >= own_start) & ((document[first] < own_start) | (own_start == 0))
        pairs = [np.column_stack([document[judged], document[other[judged]]]) for other in (first, last)]
        return np.unique(np.concatenate(pairs), axis=0)

    def do(self) -> None:
        candidates, found = self._candidates(), [np.empty((0, 2), np.int64)]
        for start in range(0, len(candidates), PAIRS_AT_ONCE):
            pairs = candidates[start : start + PAIRS_AT_ONCE]
            agreement = (self.pool.signatures(pairs[:, 0]) == self.pool.signatures(pairs[:, 1])).mean(1)
            found.append(pairs[(agreement >= LEAST_AGREEMENT) & (pairs[:, 0] != pairs[:, 1])])
        with new_folder(self.output) as draft:
            np.save(draft / "pass-pairs.npy", np.concatenate(found).T.copy())


@dataclass(frozen=True)
class Collect:
    """One part's redundant documents, each with the earliest that it is like."""

    output: Path
    pool: Pool
    part: int
    partitions: tuple[Path, ...]

    def do(self) -> None:
        pool, tables = self.pool, (np.load(folder / "pass-pairs.npy", mmap_mode="r") for folder in self.partitions)
        own = pool.starts[self.part : self.part + 2]
        pairs = np.unique(
            np.concatenate([np.array(one[:, slice(*np.searchsorted(one[0], own))]).T for one in tables]), axis=0
        )
        pairs, findings = pairs[np.unique(pairs[:, 0], return_index=True)[1]], []
        for other in np.unique(parts := pool.part_of(pairs[:, 1])).tolist():
            sign = pool.signs[other]
            names = names_of(sign.part, set((pairs[parts == other, 1] - pool.starts[other]).tolist()))
            for document, earlier in pairs[parts == other].tolist():
                evidence = f"{names[earlier - pool.starts[other]]['id']} of {sign.source}"
                reason = "duplicate" if sign.method == "exact" else "near_duplicate"
                findings.append({"number": document - own[0], "reason": reason, "evidence": evidence})
        write_findings(self.output, findings)


def find_duplicates(rivals: Sequence[Sign], own: Sequence[Sign], folder: Path, run_pass: RunPass) -> list[Path]:
    """A file of findings for each of `own`."""
    signs = (*rivals, *own)
    starts = tuple(np.cumsum([0, *(summary_of(sign.part)["documents"] for sign in signs)]).tolist())
    pool, bands = Pool(signs, starts, len(rivals)), minhash.BANDS if own[0].method == "near" else 1
    count = starts[-1] * bands // KEYS_IN_A_PARTITION + 1
    compares = [Compare(folder / f"{count}-{n:05d}", pool, n, count) for n in range(count)]
    run_pass(compares, "comparing")
    partitions = tuple(one.output for one in compares)
    collects = [Collect(folder / f"pass-{n:05d}", pool, len(rivals) + n, partitions) for n in range(len(own))]
    run_pass(collects, "listing copies")
    return [one.output for one in collects]
