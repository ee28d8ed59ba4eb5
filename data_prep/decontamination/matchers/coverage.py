"""The matcher for statements that were edited a little, or that a text has only a part of.

A statement's n-grams are weighted by their inverse document frequency in its benchmark, and the weights sum to 1. Its
*coverage* in a text is the weight of those that stand there close together.

An n-gram is of *units*: words, single digits, or single characters of an unspaced script. A benchmark's *template* is
the wording that many of its items share, and a *stem* is a stock question such as "Which of these is true?". Neither
is evidence of a leak. A *chain* is the passages of one long text, or else one statement.
`Statement.role` says what a match of each statement counts for.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import MIN_ANSWER_UNITS, PASSAGE_CHARACTERS
from data_prep.decontamination.counting import first_indices
from data_prep.decontamination.items import Hit
from data_prep.decontamination.matchers.boilerplate import own_words
from data_prep.decontamination.matchers.hash_table import HashTable
from data_prep.decontamination.matchers.ngram_index import NGRAM, NGRAM_UNITS, STATEMENT
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.stems import is_stem
from data_prep.decontamination.storage import map_array
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText

MIN_COVERAGE_ALONE = 0.75
"""The coverage from which one question, or one answer, is a hit."""
MIN_COVERAGE_OF_BOTH = 0.55
"""The coverage from which an item is a hit if its question and its answer both reach it."""
MAX_GAP_UNITS = 60
"""Matching n-grams that lie further apart in a text are not counted together."""
MIN_ALIGNED = 5
"""Matches are aligned if so many near each other have the same distances in the text as in their statement."""
MAX_STRETCH_GAP_UNITS = 20
"""A stretch is a run of aligned matches, with at most this many units from one to the next."""
MIN_STRETCH_NGRAMS = MIN_ANSWER_UNITS
"""A stretch of fewer different n-grams never counts."""
MIN_PASSAGE_CHARACTERS = MIN_COVERAGE_ALONE * PASSAGE_CHARACTERS
"""A stretch of this length is a hit in any text, even if it is a licence that a scored file starts with."""
MIN_EXCERPT_SHARE = 0.75
"""A shorter stretch is a hit if it is this share of the text's units."""
MIN_QUOTATION_NGRAMS = 45
"""It is also a hit, as a quotation, if it has so many n-grams that no other text of the benchmark has..."""
MIN_QUOTATION_WORDS = 30
"""...and so many `own_words`."""


class Cluster(NamedTuple):
    """N-grams of one statement or chain that stand close together in one text."""

    statement: np.void
    """The STATEMENT of the first of them."""
    text_index: int
    first_unit: int
    end_unit: int
    num_ngrams: int
    """The number of different n-grams."""
    num_unshared: int
    """How many of those no other text of the benchmark has."""
    coverage: float

    def span(self, texts: ScannedTexts) -> tuple[int, int]:
        """The slice of the text from the first n-gram to the last."""
        starts = texts.normalized.starts
        return texts.span(self.text_index, starts[self.first_unit], starts[self.end_unit])

    def hit(self, method: str, span: tuple[int, int]) -> Hit:
        return Hit(self.text_index, int(self.statement["item"]), method, span, round(min(self.coverage, 1.0), 3))


def whole_hits(clusters: Iterable[Cluster], texts: ScannedTexts) -> Iterator[Hit]:
    """The hits of clusters that cover most of a question or an answer, or much of both."""
    by_text_and_item: dict[tuple[int, int], list[Cluster]] = {}
    for cluster in clusters:
        by_text_and_item.setdefault((cluster.text_index, int(cluster.statement["item"])), []).append(cluster)
    for own_clusters in by_text_and_item.values():
        # Spans are slow to find, so stems are looked for only where there would be a hit.
        if first_hit(own_clusters):
            text = texts.text(own_clusters[0].text_index)
            if found := first_hit(each for each in own_clusters if not is_stem(text[slice(*each.span(texts))])):
                cluster, method = found
                yield cluster.hit(method, cluster.span(texts))


def first_hit(clusters: Iterable[Cluster]) -> tuple[Cluster, str] | None:
    """The cluster with which those of one item in one text become a hit, and the method."""
    sides = set()
    for cluster in clusters:
        sides.add(bool(cluster.statement["is_answer"]))
        if len(sides) == 2:
            return cluster, "ngrams"
        if cluster.coverage >= MIN_COVERAGE_ALONE and cluster.statement["counts_alone"]:
            return cluster, "answer" if cluster.statement["is_answer"] else "ngrams"
    return None


def partial_hits(stretches: Iterable[Cluster], texts: ScannedTexts) -> Iterator[Hit]:
    """The hits of stretches that are long, are most of their text, or quote an item's own words."""
    text_unit_offsets = texts.normalized.text_unit_offsets
    for stretch in stretches:
        start, end = span = stretch.span(texts)
        text_units = text_unit_offsets[stretch.text_index + 1] - text_unit_offsets[stretch.text_index]
        if end - start >= MIN_PASSAGE_CHARACTERS:
            yield stretch.hit("passage", span)
        elif stretch.end_unit - stretch.first_unit >= MIN_EXCERPT_SHARE * text_units:
            yield stretch.hit("excerpt", span)
        elif (
            stretch.num_unshared >= MIN_QUOTATION_NGRAMS
            and own_words(texts.text(stretch.text_index)[start:end]) >= MIN_QUOTATION_WORDS
        ):
            yield stretch.hit("quotation", span)


class Matches(NamedTuple):
    """N-grams of texts that statements have. Each field is [matches]."""

    units: Ints
    """The first unit in the batch."""
    rows: Ints
    """The row in the table of n-grams."""
    statements: Ints
    chains: Ints
    weights: np.ndarray
    """The n-gram's share of its statement."""

    def take(self, indices: np.ndarray) -> "Matches":
        return Matches(*(column[indices] for column in self))


class CoverageMatcher:
    """Finds statements by their coverage, in the tables that `NgramIndexer` wrote."""

    def __init__(self, folder: Path) -> None:
        self._table = HashTable(folder / "ngrams", NGRAM)
        self._statements = map_array(folder / "ngrams.statements", STATEMENT)

    def _matches(self, normalized: NormalizedText) -> Matches:
        """The matches in the texts, by rising unit, without most of those that are too few to count."""
        from data_prep.decontamination.matchers import kernels

        hashes, offsets = normalized.gram_hashes(NGRAM_UNITS)
        queries, rows = self._table.find(hashes)
        chains, weights = kernels.weigh(rows, self._table.rows, self._statements)
        # Most statements are met by a stray n-gram or two, and could not count even if those stood together.
        kept = kernels.may_count(queries, offsets, chains, weights, MIN_COVERAGE_OF_BOTH, MIN_STRETCH_NGRAMS)
        texts = offsets.searchsorted(queries[kept], side="right") - 1
        units = queries[kept] - offsets[texts] + normalized.text_unit_offsets[texts]
        return Matches(units, rows[kept], self._table.rows["statement"][rows[kept]], chains[kept], weights[kept])

    def _clusters(self, normalized: NormalizedText, matches: Matches, are_stretches: bool) -> Iterator[Cluster]:
        """The runs of matches with no long gap that may count: those of a statement, or the stretches of a chain."""
        if not len(matches.units):
            return
        groups = (matches.chains if are_stretches else matches.statements).astype(np.int64)
        order = np.argsort(groups << 32 | matches.units)
        matches = matches.take(order)
        text_indices = normalized.text_of_unit(matches.units)
        starts_cluster = (
            (np.diff(groups[order], prepend=-1) != 0)
            | (np.diff(text_indices, prepend=-1) != 0)
            | (np.diff(matches.units, prepend=0) > (MAX_STRETCH_GAP_UNITS if are_stretches else MAX_GAP_UNITS))
        )
        clusters = np.cumsum(starts_cluster) - 1  # [matches]
        cluster_offsets = np.append(np.flatnonzero(starts_cluster), len(order))  # [clusters + 1]
        ngrams = self._table.rows.take(matches.rows)
        # An n-gram has a row in each passage of a chain that has it, and all of them have the same check bits.
        ngram_ids = ngrams["check"] if are_stretches else matches.rows
        once = first_indices(clusters << 32 | ngram_ids)
        coverages = np.bincount(clusters[once], matches.weights[once])  # [clusters]
        num_ngrams = np.bincount(clusters[once])
        num_unshared = np.bincount(clusters[once], ~ngrams["is_shared"][once])
        may_count = num_ngrams >= MIN_STRETCH_NGRAMS if are_stretches else coverages >= MIN_COVERAGE_OF_BOTH
        for cluster in np.flatnonzero(may_count):
            first_match = cluster_offsets[cluster]
            yield Cluster(
                self._statements[matches.statements[first_match]],
                int(text_indices[first_match]),
                first_unit=int(matches.units[first_match]),
                end_unit=int(matches.units[cluster_offsets[cluster + 1] - 1]) + NGRAM_UNITS,
                num_ngrams=int(num_ngrams[cluster]),
                num_unshared=int(num_unshared[cluster]),
                coverage=float(coverages[cluster]),
            )

    def _aligned(self, matches: Matches) -> Matches:
        """The aligned matches of statements that count alone. In a table of digits, many others match by chance."""
        matches = matches.take(np.flatnonzero(self._statements["counts_alone"][matches.statements]))
        shifts = (matches.units - self._table.rows["position"][matches.rows]).astype(np.uint16)
        diagonals = matches.statements.astype(np.int64) << 16 | shifts
        order = np.argsort(diagonals, kind="stable")
        diagonals = diagonals[order]
        units = matches.units[order]
        lag = MIN_ALIGNED - 1
        is_near = units[lag:] - units[:-lag] <= lag * MAX_STRETCH_GAP_UNITS
        run_starts = np.flatnonzero((diagonals[lag:] == diagonals[:-lag]) & is_near)
        is_aligned = np.zeros(len(order), bool)
        for step in range(MIN_ALIGNED):
            is_aligned[run_starts + step] = True
        return matches.take(order[is_aligned])

    def find(self, texts: ScannedTexts) -> Iterator[Hit]:
        matches = self._matches(texts.normalized)
        if not len(matches.units):
            return
        yield from whole_hits(self._clusters(texts.normalized, matches, are_stretches=False), texts)
        yield from partial_hits(self._clusters(texts.normalized, self._aligned(matches), are_stretches=True), texts)
