"""The passes of dedup, which list the documents that are copies of an earlier one.

1. `CompareKeysTask` finds candidates: pairs with similar signatures. For exact dedup those are the copies.
2. For near-dedup, `CopyTextsTask` makes the candidates' texts readable in any order.
3. If many documents share a key, `CrowdKeysTask` gives them further keys, and those are compared too.
4. `ListCopiesTask` reads each pair, to tell a copy from another question on the same passage, and lists the copies.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dedup import minhash
from data_prep.dedup.candidate_texts import CandidateTexts, CopyTextsTask
from data_prep.dedup.candidates import (
    CompareKeysTask,
    SignaturePool,
    SignatureTask,
    load_array,
    load_pairs,
    save_arrays,
    sorted_keys,
)
from data_prep.dedup.differences import distinguishing_keys, is_copy
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import names_of, summary_of
from data_prep.read.tasks import RunPass
from data_prep.shards.indexed_dataset import Ints

NEAR_REVISION = 1
"""Raise it when near-dedup comes to other verdicts on the same documents, so that builds do not reuse the old ones."""
KEYS_IN_A_PARTITION = 4_000_000
"""About how many keys one `CompareKeysTask` holds in memory."""


def earliest_of_each(pairs: Ints) -> Ints:
    """Of sorted `pairs` [pairs, 2], the one with the earliest partner for each later document."""
    return pairs[np.unique(pairs[:, 0], return_index=True)[1]]


@dataclass(frozen=True)
class CrowdKeysTask:
    """The task that gives each of one part's crowded documents keys for what sets it apart from its crowd's first.

    Short exchanges under one long prompt all have the prompt's band keys, so those cannot lead one to its copy.
    """

    output: Path
    texts: CandidateTexts
    part: int
    comparisons: tuple[Path, ...]
    """The outputs of `CompareKeysTask`."""

    def do(self) -> None:
        start, end = self.texts.starts[self.part : self.part + 2]
        pairs = earliest_of_each(load_pairs(self.comparisons, "crowded", start, end))
        keys = [
            distinguishing_keys(words, first_words, seed=first)
            for _, first, words, first_words in self.texts.words_of_pairs(pairs.tolist())
        ]
        save_arrays(self.output, **sorted_keys(np.array(keys, np.uint64).reshape(-1, 2), pairs[:, 0] - start))


@dataclass(frozen=True)
class ListCopiesTask:
    """The task that writes one part's drop list: its copies, each with the earliest candidate that it is a copy of."""

    output: Path
    pool: SignaturePool
    part: int
    comparisons: tuple[Path, ...]
    """The outputs of `CompareKeysTask`."""
    texts: CandidateTexts | None
    """None if every candidate is a copy, as in exact dedup."""

    def _copies(self) -> Ints:
        """[copies, 2]: each copy, and its original."""
        pairs = load_pairs(self.comparisons, "pairs", *self.pool.starts[self.part : self.part + 2])
        if not self.texts:
            return earliest_of_each(pairs)
        originals: dict[int, int] = {}
        for later, earlier, later_words, earlier_words in self.texts.words_of_pairs(pairs.tolist()):
            if later not in originals and (later_words is earlier_words or is_copy(later_words, earlier_words)):
                originals[later] = earlier
        return np.array(list(originals.items()), np.int64).reshape(-1, 2)

    def do(self) -> None:
        copies = self._copies()
        original_parts = self.pool.part_of(copies[:, 1])
        findings = []
        # Part by part, since the originals' ids can only be read in order.
        for original_part in np.unique(original_parts).tolist():
            task = self.pool.tasks[original_part]
            reason = "duplicate" if task.method == "exact" else "near_duplicate"
            part_starts = [self.pool.starts[self.part], self.pool.starts[original_part]]
            rows = (copies[original_parts == original_part] - part_starts).tolist()
            names = names_of(task.part, {original_row for _, original_row in rows})
            for row, original_row in rows:
                evidence = f"{names[original_row]['id']} of {task.source}"
                findings.append({"number": row, "reason": reason, "evidence": evidence})
        write_drop_list(self.output, findings)


@dataclass(frozen=True)
class CandidateSearch:
    """The passes before `ListCopiesTask`. All that they write is in `scratch`."""

    pool: SignaturePool
    scratch: Path
    run_pass: RunPass

    def run(self) -> tuple[tuple[Path, ...], CandidateTexts | None]:
        """Returns the outputs of `CompareKeysTask`, and the candidates' texts if they have to be read."""
        is_near = self.pool.tasks[-1].method == "near"
        num_keys = self.pool.starts[-1] * (minhash.NUM_BANDS if is_near else 1)
        comparisons = self._compare_keys("bands", [task.output for task in self.pool.tasks], num_keys)
        if not (is_near and any(load_array(folder, "documents").size for folder in comparisons)):
            return comparisons, None
        texts = self._copy_texts(comparisons)
        if any(load_array(folder, "crowded").size for folder in comparisons):
            comparisons += self._compare_crowds(comparisons, texts)
        return comparisons, texts

    def _compare_keys(self, name: str, key_folders: Sequence[Path], num_keys: int) -> tuple[Path, ...]:
        count = num_keys // KEYS_IN_A_PARTITION + 1
        tasks = [
            CompareKeysTask(self.scratch / f"{name}-{count}-{index:05d}", self.pool, tuple(key_folders), index, count)
            for index in range(count)
        ]
        self.run_pass(tasks, "comparing")
        return tuple(task.output for task in tasks)

    def _copy_texts(self, comparisons: tuple[Path, ...]) -> CandidateTexts:
        starts = self.pool.starts
        tasks = [
            CopyTextsTask(
                self.scratch / f"texts-{index:05d}", signed.part, starts[index], starts[index + 1], comparisons
            )
            for index, signed in enumerate(self.pool.tasks)
        ]
        self.run_pass(tasks, "reading candidates")
        return CandidateTexts(tuple(task.output for task in tasks), starts)

    def _compare_crowds(self, comparisons: tuple[Path, ...], texts: CandidateTexts) -> tuple[Path, ...]:
        tasks = [
            CrowdKeysTask(self.scratch / f"own-keys-{index:05d}", texts, index, comparisons)
            for index in range(len(self.pool.tasks))
        ]
        self.run_pass(tasks, "reading candidates")
        key_folders = [task.output for task in tasks]
        return self._compare_keys("own", key_folders, sum(load_array(folder, "keys").size for folder in key_folders))


def find_duplicates(
    earlier_sources: Sequence[SignatureTask], source: Sequence[SignatureTask], folder: Path, run_pass: RunPass
) -> list[Path]:
    """Writes a drop list in `folder` for each part of a source, and returns their paths. The tasks must be done.

    With no `earlier_sources`, the lists hold the copies within the source. Otherwise they hold only its copies of the
    documents of those sources.
    """
    outputs = [folder / f"pass-{index:05d}" for index in range(len(source))]
    scratch = folder / "candidates"
    if not all(output.exists() for output in outputs):
        signed = (*earlier_sources, *source)
        starts = tuple(np.cumsum([0, *(summary_of(task.part)["documents"] for task in signed)]).tolist())
        pool = SignaturePool(signed, starts, len(earlier_sources))
        comparisons, texts = CandidateSearch(pool, scratch, run_pass).run()
        tasks = [
            ListCopiesTask(output, pool, part, comparisons, texts)
            for part, output in enumerate(outputs, len(earlier_sources))
        ]
        run_pass(tasks, "listing copies")
    shutil.rmtree(scratch, ignore_errors=True)
    return outputs
