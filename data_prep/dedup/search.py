"""Finding documents that an earlier one makes redundant.

Signatures give candidates: pairs that are much alike. For exact dedup those are the copies. Near-dedup then reads each
pair, to tell a copy from another question on the same passage.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.dedup import minhash
from data_prep.dedup.candidate_texts import CandidateTexts, SetAside
from data_prep.dedup.candidates import (
    LEAST_AGREEMENT,
    Compare,
    SignaturePool,
    SignatureTask,
    load_array,
    pairs_within,
    save_arrays,
    sorted_keys,
)
from data_prep.dedup.differences import is_copy, own_keys
from data_prep.parts.drop_list import write_findings
from data_prep.parts.part import names_of, summary_of
from data_prep.read.tasks import RunPass
from data_prep.shards.indexed_dataset import Ints

__all__ = ["LEAST_AGREEMENT", "NEAR_REVISION", "SignatureTask", "find_duplicates"]

NEAR_REVISION = 1
"""Raised when near-dedup comes to other verdicts on the same documents, so that builds do not reuse the old ones."""
KEYS_IN_A_PARTITION = 4_000_000
OWN_KEYS = 2


def earliest_of_each(pairs: Ints) -> Ints:
    return pairs[np.unique(pairs[:, 0], return_index=True)[1]]


@dataclass(frozen=True)
class SignOwnText:
    """More keys for those of one part's documents that stand in a crowd, from what sets each apart from the first.

    Short exchanges under one long prompt all have the prompt's band keys, which so cannot lead one to its copy.
    """

    output: Path
    texts: CandidateTexts
    part: int
    compared: tuple[Path, ...]

    def do(self) -> None:
        start, end = self.texts.starts[self.part : self.part + 2]
        pairs = earliest_of_each(pairs_within(self.compared, "crowded", start, end))
        keys = [own_keys(text, other, first) for _, first, text, other in self.texts.of_pairs(pairs.tolist())]
        save_arrays(self.output, **sorted_keys(np.array(keys, np.uint64).reshape(-1, OWN_KEYS), pairs[:, 0] - start))


@dataclass(frozen=True)
class Collect:
    """One part's redundant documents, each with the earliest of its candidates that it is a copy of."""

    output: Path
    pool: SignaturePool
    part: int
    compared: tuple[Path, ...]
    texts: CandidateTexts | None
    """None if every candidate is a copy."""

    def _copies(self) -> Ints:
        pairs = pairs_within(self.compared, "pairs", *self.pool.starts[self.part : self.part + 2])
        if not self.texts:
            return earliest_of_each(pairs)
        originals: dict[int, int] = {}
        for later, earlier, text, other in self.texts.of_pairs(pairs.tolist()):
            if later not in originals and (text is other or is_copy(text, other)):
                originals[later] = earlier
        return np.array(list(originals.items()), np.int64).reshape(-1, 2)

    def do(self) -> None:
        pool, pairs, findings = self.pool, self._copies(), []
        for other in np.unique(parts := pool.part_of(pairs[:, 1])).tolist():
            sign = pool.signs[other]
            names = names_of(sign.part, set((pairs[parts == other, 1] - pool.starts[other]).tolist()))
            for document, earlier in pairs[parts == other].tolist():
                evidence = f"{names[earlier - pool.starts[other]]['id']} of {sign.source}"
                reason = "duplicate" if sign.method == "exact" else "near_duplicate"
                findings.append({"number": document - pool.starts[self.part], "reason": reason, "evidence": evidence})
        write_findings(self.output, findings)


@dataclass(frozen=True)
class Search:
    """The passes that lead up to `Collect`. What they write is in `scratch`."""

    pool: SignaturePool
    scratch: Path
    run_pass: RunPass

    def compare(self, name: str, key_folders: Sequence[Path], keys: int) -> tuple[Path, ...]:
        count = keys // KEYS_IN_A_PARTITION + 1
        outputs = tuple(self.scratch / f"{name}-{count}-{n:05d}" for n in range(count))
        compares = [Compare(output, self.pool, tuple(key_folders), n, count) for n, output in enumerate(outputs)]
        self.run_pass(compares, "comparing")
        return outputs

    def set_aside(self, compared: tuple[Path, ...]) -> CandidateTexts:
        starts = self.pool.starts
        works = [
            SetAside(self.scratch / f"texts-{n:05d}", sign.part, starts[n], starts[n + 1], compared)
            for n, sign in enumerate(self.pool.signs)
        ]
        self.run_pass(works, "reading candidates")
        return CandidateTexts(tuple(work.output for work in works), starts)

    def candidates(self) -> tuple[tuple[Path, ...], CandidateTexts | None]:
        """The outputs of `Compare`, and the candidates' texts if they have to be read."""
        signs = self.pool.signs
        is_near = signs[-1].method == "near"
        keys = self.pool.starts[-1] * (minhash.BANDS if is_near else 1)
        compared = self.compare("bands", [sign.output for sign in signs], keys)
        if not (is_near and any(load_array(folder, "documents").size for folder in compared)):
            return compared, None
        texts = self.set_aside(compared)
        if any(load_array(folder, "crowded").size for folder in compared):
            works = [SignOwnText(self.scratch / f"own-keys-{n:05d}", texts, n, compared) for n in range(len(signs))]
            self.run_pass(works, "reading candidates")
            outputs = [work.output for work in works]
            compared += self.compare("own", outputs, sum(load_array(folder, "keys").size for folder in outputs))
        return compared, texts


def find_duplicates(
    rivals: Sequence[SignatureTask], own: Sequence[SignatureTask], folder: Path, run_pass: RunPass
) -> list[Path]:
    """A file of findings for each of `own`."""
    outputs, scratch = [folder / f"pass-{n:05d}" for n in range(len(own))], folder / "candidates"
    if not all(output.exists() for output in outputs):
        signs = (*rivals, *own)
        starts = tuple(np.cumsum([0, *(summary_of(sign.part)["documents"] for sign in signs)]).tolist())
        pool = SignaturePool(signs, starts, len(rivals))
        compared, texts = Search(pool, scratch, run_pass).candidates()
        collects = [Collect(output, pool, len(rivals) + n, compared, texts) for n, output in enumerate(outputs)]
        run_pass(collects, "listing copies")
    shutil.rmtree(scratch, ignore_errors=True)
    return outputs
