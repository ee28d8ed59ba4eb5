"""Building the table of n-grams that `coverage` searches. It has a row for each distinct n-gram of each statement.

A *position* counts the n-grams of all statements, in order. The rows are counted and sorted a partition at a time, so
memory holds two bytes for each position, and one partition.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.counting import count_holders, first_indices, paired, text_hash
from data_prep.decontamination.matchers.hash_table import write_table
from data_prep.decontamination.statements import AnalysedItem
from data_prep.decontamination.storage import HashPartitions, append, rows_of, shifted
from data_prep.decontamination.templates import MAX_SHARING, template_threshold
from data_prep.parts.texts import offsets_of
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText
from midtrain_common.errors import MidtrainError

NGRAM_UNITS = 5
MIN_NGRAMS = 12
"""A statement with fewer n-grams outside the template is left to the exact matcher."""
TEMPLATE_RUN = 3
"""So many common n-grams in a row are part of a template, and no chance."""
STATEMENTS_AT_ONCE = 1000
MAX_POSITIONS = 2**32 - 1
NGRAM = np.dtype([("check", "<u2"), ("position", "<u2"), ("statement", "<u4"), ("questions", "u1"), ("is_shared", "?")])
"""A row of the table.

- `position`: the low bits of the position at which it first stands in its statement;
- `questions`: how many of its benchmark's different questions have it;
- `is_shared`: whether items of its benchmark with different longest texts have it, as boilerplate would be.
"""
STATEMENT = np.dtype(
    [
        ("max_idf", "<f8"),
        ("weight_per_idf", "<f8"),
        ("chain", "<u4"),
        ("item", "<u4"),
        ("is_answer", "?"),
        ("counts_alone", "?"),
    ]
)
"""What the matcher knows of a statement. An n-gram's weight is `(max_idf - log(questions)) * weight_per_idf`."""
HOLDER = np.dtype(
    [("benchmark", "<u4"), ("questions", "<u4"), ("identity", "<u8"), ("longest_text", "<u8"), ("has_rows", "?")]
)
"""What only the indexer needs of a statement: its benchmark with that one's number of questions, and its item."""
OCCURRENCE = np.dtype([("hash", "<u8"), ("position", "<u4")])


def touches_template(is_common: np.ndarray, statements: Ints) -> np.ndarray:
    """[ngrams] bool: the common n-grams, and those that share a unit with a run of TEMPLATE_RUN common ones.

    The latter span the seam between a template and an item's own text, so a leak under another template lacks them.
    `is_common` and `statements` [ngrams] say of each n-gram whether many questions have it, and whose it is.
    """
    num_runs = max(len(is_common) - TEMPLATE_RUN + 1, 0)
    starts_run = np.logical_and.reduce([is_common[shift : num_runs + shift] for shift in range(TEMPLATE_RUN)])
    run_starts = np.flatnonzero(starts_run)
    run_starts = run_starts[statements[run_starts] == statements[run_starts + TEMPLATE_RUN - 1]]
    touches = is_common.copy()
    for shift in range(1 - NGRAM_UNITS, TEMPLATE_RUN + NGRAM_UNITS - 1):
        neighbours = (run_starts + shift).clip(0, len(is_common) - 1)
        touches[neighbours[statements[neighbours] == statements[run_starts]]] = True
    return touches


class NgramRows(NamedTuple):
    """The n-grams of a batch of statements, which are numbered from 0."""

    statements: np.ndarray
    """[statements] STATEMENT, without their weights."""
    holders: np.ndarray
    """[statements] HOLDER"""
    sizes: Ints
    """[statements]: the number of n-grams of each."""
    hashes: np.ndarray
    """[ngrams]"""


def ngram_rows(items: Sequence[AnalysedItem], normalized: NormalizedText, benchmark: int, size: int) -> NgramRows:
    """The n-grams of some items of the benchmark number `benchmark`, which has `size` different questions.

    `normalized` holds the texts of their statements.
    """
    statements: list[tuple[float, float, int, int, bool, bool]] = []
    holders = []
    is_garbled = []
    for analysed in items:
        # The questions on one passage share that, and are no sign that it is boilerplate.
        longest_text = text_hash(max(*analysed.item.parts or [analysed.own_question], analysed.item.answer, key=len))
        chains: dict[bool, int] = {}
        for statement in analysed.statements:
            number = len(statements)
            is_answer = statement.role in ("answer", "support")
            chain = chains.setdefault(is_answer, number) if statement.is_passage else number
            counts_alone = statement.role in ("question", "answer")
            statements.append((np.log(size + 1), 0.0, chain, analysed.number, is_answer, counts_alone))
            holders.append((benchmark, size, analysed.identity, longest_text, not statement.has_passages))
            is_garbled.append(statement.is_garbled)
    first_units, hashes = normalized.grams(NGRAM_UNITS)
    owners = normalized.owner[first_units]
    is_counted = ~np.array(is_garbled, bool)[owners]
    sizes = np.bincount(owners[is_counted], minlength=len(statements))
    return NgramRows(np.array(statements, STATEMENT), np.array(holders, HOLDER), sizes, hashes[is_counted])


class NgramIndexer:
    """Takes the statements in batches, and then writes their table."""

    def __init__(self, folder: Path, scratch: Path, expected_units: int) -> None:
        self._folder = folder
        self._occurrences = HashPartitions(scratch / "ngrams", OCCURRENCE, expected_units)
        self._num_statements = 0
        self._num_positions = 0
        self._statements = [np.empty(0, STATEMENT)]
        self._holders = [np.empty(0, HOLDER)]
        self._sizes: list[Ints] = [np.empty(0, np.int64)]

    def add(self, batch: NgramRows) -> None:
        """Adds the next statements, and numbers them on from those before."""
        positions = self._num_positions + np.arange(len(batch.hashes))
        self._num_positions += len(positions)
        if self._num_positions > MAX_POSITIONS:
            raise MidtrainError(
                f"the items to protect have over {MAX_POSITIONS:,} words, the most that an index holds."
            )
        self._occurrences.add(rows_of(OCCURRENCE, hash=batch.hashes, position=positions))
        self._statements.append(shifted(batch.statements, chain=self._num_statements))
        self._holders.append(batch.holders)
        self._sizes.append(batch.sizes)
        self._num_statements += len(batch.statements)

    def finish(self) -> None:
        statements = np.concatenate(self._statements)
        holders = np.concatenate(self._holders)
        offsets = offsets_of(np.concatenate(self._sizes))  # [statements + 1]: the first position of each.
        questions, is_shared = self._count(holders, offsets)
        leave_out_templates(questions, holders, offsets)
        total_idf = np.zeros(len(statements))
        num_rows = np.zeros(len(statements), np.int64)

        def partitions() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for occurrences in self._occurrences:
                kept = occurrences[questions[occurrences["position"]] > 0]
                owners = np.searchsorted(offsets, kept["position"], side="right") - 1
                once = np.sort(first_indices(paired(kept["hash"], owners)))
                positions = kept["position"][once]
                rows = rows_of(
                    NGRAM,
                    position=positions.astype(np.uint16),
                    statement=owners[once],
                    questions=questions[positions],
                    is_shared=is_shared[positions],
                )
                idf = statements["max_idf"][owners[once]] - np.log(rows["questions"], dtype=np.float64)
                np.add.at(total_idf, owners[once], idf)
                np.add.at(num_rows, owners[once], 1)
                yield kept["hash"][once], rows

        write_table(self._folder / "ngrams", partitions(), self._occurrences.bits, int(np.count_nonzero(questions)))
        has_enough = num_rows >= MIN_NGRAMS
        statements["weight_per_idf"][has_enough] = 1 / total_idf[has_enough]
        append(self._folder / "ngrams.statements", statements)

    def _count(self, holders: np.ndarray, offsets: Ints) -> tuple[np.ndarray, np.ndarray]:
        """The fields `questions` and `is_shared` of every position [positions]."""
        questions = np.zeros(self._num_positions, np.uint8)
        is_shared = np.zeros(self._num_positions, bool)
        for occurrences in self._occurrences:
            positions = occurrences["position"]
            own_holders = holders.take(np.searchsorted(offsets, positions, side="right") - 1)
            # Each benchmark counts for itself.
            keys = paired(occurrences["hash"], own_holders["benchmark"])
            counts = count_holders(keys, own_holders["identity"])
            questions[positions] = np.minimum(counts, MAX_SHARING)
            in_several = counts > 1
            is_shared[positions[in_several]] = (
                count_holders(keys[in_several], own_holders["longest_text"][in_several]) > 1
            )
        return questions, is_shared


def leave_out_templates(questions: np.ndarray, holders: np.ndarray, offsets: Ints) -> None:
    """Sets `questions` [positions] to 0 where no row is wanted: in the template, and in statements that have none."""
    for first, end in pairwise([*range(0, len(holders), STATEMENTS_AT_ONCE), len(holders)]):
        sizes = np.diff(offsets[first : end + 1])
        owners = np.repeat(np.arange(end - first, dtype=np.int32), sizes)
        counts = questions[offsets[first] : offsets[end]]
        thresholds = np.ceil(template_threshold(holders["questions"][first:end])).astype(np.uint8)
        is_template = touches_template(counts >= thresholds[owners], owners)
        counts[is_template | ~holders["has_rows"][first:end][owners]] = 0
