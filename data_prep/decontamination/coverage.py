"""The matcher for statements that were edited a little, or that a text has only a part of.

A statement's n-grams are weighted by their inverse document frequency in its benchmark, and the weights sum to 1. Its
*coverage* in a text is the weight of those that stand there close together.

An n-gram is of *units*: words, single digits, or single characters of an unspaced script. A benchmark's *template* is
the wording that many of its items share, and a *stem* is a stock question such as "Which of these is true?". Neither
is evidence of a leak. `Statement.role` says what a match of each statement counts for.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import MIN_ANSWER_UNITS, PASSAGE_CHARACTERS, Statement
from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.statements import Analysis
from data_prep.decontamination.stems import is_stem
from data_prep.decontamination.templates import template_threshold
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.text.hashing import mix_bits
from data_prep.text.normalize import NormalizedText

NGRAM_UNITS = 5
MIN_NGRAMS = 12
"""A statement with fewer n-grams outside the template is left to the exact matcher."""
MIN_COVERAGE_ALONE = 0.75
"""The coverage from which one question, or one answer, is a hit."""
MIN_COVERAGE_OF_BOTH = 0.55
"""The coverage from which an item is a hit if its question and its answer both reach it."""
MAX_GAP_UNITS = 60
"""Matching n-grams that lie further apart in a text are not counted together."""
TEMPLATE_RUN = 3
"""So many common n-grams in a row are part of a template, and no chance."""
ALIGNMENT_LAG = 4
"""Two matches, this many apart, are aligned if they have the same distance in the text as in their statement."""
MAX_STRETCH_GAP_UNITS = 20
"""A stretch is a run of aligned matches, with at most this many units from one to the next."""
MIN_STRETCH_NGRAMS = MIN_ANSWER_UNITS
"""A stretch of fewer different n-grams never counts."""
MIN_PASSAGE_CHARACTERS = MIN_COVERAGE_ALONE * PASSAGE_CHARACTERS
"""A stretch of this length is a hit in any text. A shorter one may be a licence that a scored file starts with."""
MIN_EXCERPT_SHARE = 0.75
"""A shorter stretch is a hit if it is this share of the text's units."""


def ngrams_of(texts: Sequence[str]) -> tuple[Ints, np.ndarray]:
    """The text's index [ngrams] and the hash [ngrams] of every n-gram, in order.

    It is a function of its own so that the normalized text, which takes far more memory, is freed at once.
    """
    normalized = NormalizedText(texts)
    first_units, hashes = normalized.grams(NGRAM_UNITS)
    return normalized.owner[first_units], hashes


def first_indices(keys: np.ndarray) -> Ints:
    """The index of the first occurrence of each distinct key, in the order of the keys' values."""
    return np.unique(keys, return_index=True)[1]


def number_questions(items: Sequence[BenchmarkItem], analysis: Analysis) -> tuple[Ints, Ints]:
    """Numbers the different questions: copies of a question within one benchmark share a number.

    Returns each item's question [items], and each question's benchmark [questions], also as a number.
    """
    numbers: dict[tuple[str, str], int] = {}
    keys = ((item.benchmark, analysis.identities[index]) for index, item in enumerate(items))
    item_questions = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    _, question_benchmarks = np.unique([benchmark for benchmark, _ in numbers], return_inverse=True)
    return item_questions, question_benchmarks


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


class Cluster(NamedTuple):
    """N-grams of one statement that stand close together in one text."""

    statement: Statement
    text_index: int
    span: tuple[int, int]
    """The slice of the text from the first of them to the last."""
    num_units: int
    """The number of units in the span."""
    num_ngrams: int
    """The number of different n-grams."""
    coverage: float


def whole_hits(clusters: Iterable[Cluster], texts: Sequence[str]) -> Iterator[Hit]:
    """The hits of clusters that cover most of a question or an answer, or much of both."""
    sides_by_text_and_item: dict[tuple[int, int], set[str]] = {}
    for cluster in clusters:
        if cluster.coverage < MIN_COVERAGE_OF_BOTH or is_stem(texts[cluster.text_index][slice(*cluster.span)]):
            continue
        statement = cluster.statement
        sides = sides_by_text_and_item.setdefault((cluster.text_index, statement.item), set())
        sides.add("answer" if statement.role in ("answer", "support") else "question")
        has_both_sides = len(sides) == 2
        counts_alone = cluster.coverage >= MIN_COVERAGE_ALONE and statement.role in ("question", "answer")
        if has_both_sides or counts_alone:
            method = "answer" if statement.role == "answer" and not has_both_sides else "ngrams"
            yield Hit(cluster.text_index, statement.item, method, cluster.span, round(cluster.coverage, 3))


def partial_hits(stretches: Iterable[Cluster], normalized: NormalizedText) -> Iterator[Hit]:
    """The hits of stretches that are long, or are most of their text, however little of their statement they cover."""
    text_lengths = np.diff(normalized.text_unit_offsets)
    for stretch in stretches:
        if stretch.num_ngrams < MIN_STRETCH_NGRAMS or stretch.statement.role not in ("question", "answer"):
            continue
        start, end = stretch.span
        is_passage = end - start >= MIN_PASSAGE_CHARACTERS
        if is_passage or stretch.num_units >= MIN_EXCERPT_SHARE * text_lengths[stretch.text_index]:
            method = "passage" if is_passage else "excerpt"
            yield Hit(stretch.text_index, stretch.statement.item, method, stretch.span, round(stretch.coverage, 3))


class CoverageMatcher:
    """Finds statements by their coverage. Its table has a row for each distinct n-gram of each statement."""

    def __init__(self, items: Sequence[BenchmarkItem], analysis: Analysis) -> None:
        self.statements = analysis.statements
        num_statements = len(self.statements)
        item_questions, question_benchmarks = number_questions(items, analysis)
        statement_items = np.array([statement.item for statement in self.statements], np.int64)

        # All of these are [ngrams].
        statements, hashes = ngrams_of([statement.text for statement in self.statements])
        questions = item_questions[statement_items][statements]
        # Equal n-grams of one benchmark share an id, so that each benchmark counts for itself.
        _, ngram_ids = np.unique(
            hashes + mix_bits(question_benchmarks[questions].astype(np.uint64)), return_inverse=True
        )
        once_per_question = first_indices(ngram_ids * len(question_benchmarks) + questions)
        questions_with_ngram = np.bincount(ngram_ids[once_per_question])[ngram_ids]
        questions_in_benchmark = np.bincount(question_benchmarks)[question_benchmarks[questions]]
        is_common = questions_with_ngram >= template_threshold(questions_in_benchmark)

        # Keep the n-grams outside the template, each once in a statement, of the statements that have enough.
        kept = np.flatnonzero(~touches_template(is_common, statements))
        kept = kept[first_indices(ngram_ids[kept] * num_statements + statements[kept])]
        kept_per_statement = np.bincount(statements[kept], minlength=num_statements)
        kept = kept[kept_per_statement[statements[kept]] >= MIN_NGRAMS]

        self.table = Lookup(hashes[kept])
        self.row_statements = statements[kept]
        """[rows]: the statement that each row's n-gram is of."""
        self.row_positions = narrowed(kept)
        """[rows]: where each row's n-gram first stands in its statement, counted through all statements."""
        idf = np.log((questions_in_benchmark[kept] + 1) / questions_with_ngram[kept])
        self.row_weights = idf / np.bincount(self.row_statements, idf)[self.row_statements] if len(kept) else idf
        """[rows]: the share of its statement that each row's n-gram is."""

    def _matching_ngrams(self, normalized: NormalizedText) -> tuple[Ints, Ints]:
        """The first unit [matches] and the row [matches] of the texts' matching n-grams, by statement and then unit."""
        first_units, hashes = normalized.grams(NGRAM_UNITS)
        ngrams, rows = self.table.find(hashes)
        # Most statements are met by a stray n-gram or two, and could not count even if those stood together.
        total_weights = np.bincount(self.row_statements[rows], self.row_weights[rows], len(self.statements))
        may_count = (total_weights >= MIN_COVERAGE_OF_BOTH - 1e-9)[self.row_statements[rows]]
        total_rows = np.bincount(self.row_statements[np.unique(rows)], minlength=len(self.statements))
        may_count |= (total_rows >= MIN_STRETCH_NGRAMS)[self.row_statements[rows]]
        ngrams = ngrams[may_count]
        rows = rows[may_count]
        order = np.argsort(self.row_statements[rows] * len(hashes) + ngrams)
        return first_units[ngrams[order]], rows[order]

    def _clusters(self, normalized: NormalizedText, units: Ints, rows: Ints, max_gap: int) -> Iterator[Cluster]:
        """The runs of matches of one statement in one text with no gap over `max_gap` units, if they may count."""
        statements = self.row_statements[rows]
        text_indices = normalized.text_of_unit(units)
        starts_cluster = (
            (np.diff(statements, prepend=-1) != 0)
            | (np.diff(text_indices, prepend=-1) != 0)
            | (np.diff(units, prepend=0) > max_gap)
        )
        clusters = np.cumsum(starts_cluster) - 1  # [matches]
        cluster_offsets = np.append(np.flatnonzero(starts_cluster), len(units))  # [clusters + 1]
        once_per_cluster = first_indices(clusters * len(self.row_statements) + rows)
        coverages = np.bincount(clusters[once_per_cluster], self.row_weights[rows[once_per_cluster]])  # [clusters]
        num_ngrams = np.bincount(clusters[once_per_cluster])  # [clusters]
        for cluster in np.flatnonzero((coverages >= MIN_COVERAGE_OF_BOTH) | (num_ngrams >= MIN_STRETCH_NGRAMS)):
            first_match = cluster_offsets[cluster]
            first_unit = units[first_match]
            end_unit = units[cluster_offsets[cluster + 1] - 1] + NGRAM_UNITS
            text_index = int(text_indices[first_match])
            yield Cluster(
                self.statements[statements[first_match]],
                text_index,
                span=normalized.span(text_index, normalized.starts[first_unit], normalized.starts[end_unit]),
                num_units=int(end_unit - first_unit),
                num_ngrams=int(num_ngrams[cluster]),
                coverage=float(coverages[cluster]),
            )

    def _is_aligned(self, units: Ints, rows: Ints) -> np.ndarray:
        """[matches] bool: which are aligned with another. In a table of digits, many others match by chance."""
        shifts = units - self.row_positions[rows]
        agrees = shifts[ALIGNMENT_LAG:] == shifts[:-ALIGNMENT_LAG]
        is_aligned = np.zeros(len(units), bool)
        is_aligned[ALIGNMENT_LAG:] |= agrees
        is_aligned[:-ALIGNMENT_LAG] |= agrees
        return is_aligned

    def find(self, texts: Sequence[str], normalized: NormalizedText) -> Iterator[Hit]:
        units, rows = self._matching_ngrams(normalized)
        yield from whole_hits(self._clusters(normalized, units, rows, MAX_GAP_UNITS), texts)
        is_aligned = self._is_aligned(units, rows)
        stretches = self._clusters(normalized, units[is_aligned], rows[is_aligned], MAX_STRETCH_GAP_UNITS)
        yield from partial_hits(stretches, normalized)
