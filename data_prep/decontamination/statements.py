"""From items to statements: which of their texts count alone, which only with an answer, and which for nothing.

A text counts for less the shorter it is, and the more of its benchmark's items have it too.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data_prep.decontamination.candidates import (
    MIN_ANSWER_LINE_UNITS,
    MIN_QUESTION_UNITS,
    MIN_UNITS_WITH_ANSWER,
    Candidate,
    Role,
    Statement,
    item_candidates,
    leading_units,
)
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.stems import names_nothing, points_elsewhere
from data_prep.decontamination.templates import MIN_SHARING, Templates
from data_prep.text.normalize import NormalizedText

MIN_DISTINCT_UNITS = 4
"""A text with fewer different units, such as a row of ones and zeros, never counts alone."""
STOCK_PHRASE_UNITS = 20
"""A shorter text is a stock phrase as soon as MIN_SHARING different items have it."""


@dataclass(frozen=True)
class Analysis:
    """What the matchers need to know of the items of all benchmarks."""

    statements: list[Statement] = field(default_factory=list)
    own_questions: dict[int, str] = field(default_factory=dict)
    """By item index, its question without its benchmark's template."""
    identities: dict[int, str] = field(default_factory=dict)
    """By item index, its `Templates.identity`."""


class TextCounts:
    """How many of one benchmark's items have each text. Exact copies of an item count once."""

    def __init__(self, holders: Sequence[tuple[int, BenchmarkItem]], templates: Templates) -> None:
        """`holders` has a pair of a text's hash and an item for each text of each item."""
        self.template_threshold = templates.threshold
        distinct = {(text_hash, templates.identity(item), item.answer) for text_hash, item in holders}
        distinct_questions = {(text_hash, identity) for text_hash, identity, _ in distinct}
        self.items = Counter(text_hash for text_hash, _, _ in distinct)
        self.questions = Counter(text_hash for text_hash, _ in distinct_questions)
        """Unlike in `items`, one question with several answers counts once."""
        self.items_by_answer = Counter((text_hash, answer) for text_hash, _, answer in distinct)

    def is_template(self, text_hash: int) -> bool:
        return self.questions[text_hash] >= self.template_threshold

    def is_stock_phrase(self, text_hash: int, statement: Statement, item: BenchmarkItem) -> bool:
        """Whether so many items have a short text that it identifies none of them."""
        if self.questions[text_hash] >= MIN_SHARING:
            return True
        # One question with several answers is a stem if they are choices or labels, and not if they are responses.
        return self.items[text_hash] >= MIN_SHARING and (
            item.has_choices or leading_units(item.answer) < MIN_QUESTION_UNITS or points_elsewhere(statement.text)
        )


def confirming_answers(statement: Statement, is_stock: bool, item: BenchmarkItem) -> tuple[str, ...]:
    """Those of a question's answers that show a leak if they follow it.

    A label of one character never does. After a stock phrase, nor does a choice such as "None of the above".
    """
    answers = statement.answers
    if is_stock:
        answers = tuple(
            "\n".join(line for line in answer.splitlines() if not names_nothing(line)) for answer in answers
        )
    if is_stock and statement.text != item.question and not item.has_choices:
        # The item's own passage stands before this stem, and many other passages lead to the same word or two.
        answers = tuple(answer for answer in answers if leading_units(answer) >= MIN_ANSWER_LINE_UNITS)
    return tuple(answer for answer in answers if len(re.sub(r"\W", "", answer[:200])) > 1)


def to_statement(
    candidate: Candidate, unit_hashes: np.ndarray, text_hash: int, item: BenchmarkItem, counts: TextCounts
) -> Statement | None:
    """The candidate's statement with its final role, or None if it counts for nothing.

    `unit_hashes` [units] are the hashes of its units, and `text_hash` is that of all its letters.
    """
    statement = candidate.statement
    num_units = len(unit_hashes)
    is_template = counts.is_template(text_hash)
    is_stock = (
        candidate.is_stem
        or is_template
        or (num_units < STOCK_PHRASE_UNITS and counts.is_stock_phrase(text_hash, statement, item))
    )
    if num_units >= candidate.min_units and len(set(unit_hashes.tolist())) >= MIN_DISTINCT_UNITS and not is_stock:
        return statement

    # It cannot count alone.
    if statement.role == "answer":
        return replace(statement, role="support") if num_units >= MIN_QUESTION_UNITS and not is_template else None
    if num_units < MIN_UNITS_WITH_ANSWER:
        return None
    if candidate.has_own_symbols or (candidate.is_formula and not is_stock):
        return replace(statement, role="symbols")
    if is_template and (num_units >= STOCK_PHRASE_UNITS or statement.text in (*item.parts[:-1], *item.variants)):
        # It is an instruction, and no question that the answer belongs to.
        return None
    is_repeated = statement.text != item.question and counts.items_by_answer[text_hash, item.answer] >= MIN_SHARING
    if is_repeated and statement.answers[:1] == (item.answer,):
        # A stem that follows other passages with the same answer says nothing of this one.
        return None
    answers = confirming_answers(statement, is_stock, item)
    return replace(statement, role="with_answer", answers=answers) if answers else None


def add_benchmark(analysis: Analysis, items: dict[int, BenchmarkItem]) -> None:
    """Adds the items of one benchmark, given by their indices, to the analysis."""
    templates = Templates(list(items.values()))
    candidates: list[Candidate] = []
    items_by_prefix: dict[str, list[BenchmarkItem]] = {}
    for item_index, item in items.items():
        question = templates.divide(item.question)
        candidates += item_candidates(item_index, item, templates, question)
        items_by_prefix.setdefault(question.shared_prefix, []).append(item)
        analysis.own_questions[item_index] = "\n".join(question.own) if question.shared else item.question
        analysis.identities[item_index] = templates.identity(item)

    # A template's prefix is counted too, since it is the whole question of an item whose own text is blank.
    normalized = NormalizedText([*(candidate.statement.text for candidate in candidates), *items_by_prefix])
    text_hashes = normalized.text_hashes().tolist()
    items_by_text = [*([items[candidate.statement.item]] for candidate in candidates), *items_by_prefix.values()]
    holders = [
        (text_hash, item) for text_hash, holding in zip(text_hashes, items_by_text, strict=True) for item in holding
    ]
    counts = TextCounts(holders, templates)

    _, all_unit_hashes = normalized.grams(1)
    unit_hashes_by_text = np.split(all_unit_hashes, normalized.text_unit_offsets[1:])
    # Of an item's statements with the same letters and role, the first is enough.
    statements: dict[tuple[int, int, Role], Statement] = {}
    for candidate, unit_hashes, text_hash in zip(candidates, unit_hashes_by_text, text_hashes, strict=False):
        if statement := to_statement(candidate, unit_hashes, text_hash, items[candidate.statement.item], counts):
            statements.setdefault((statement.item, text_hash, statement.role), statement)
    analysis.statements.extend(statements.values())


def analyse(items: Sequence[BenchmarkItem]) -> Analysis:
    """The statements of all items. What is shared is counted within each benchmark by itself."""
    items_by_benchmark: dict[str, dict[int, BenchmarkItem]] = {}
    for item_index, item in enumerate(items):
        items_by_benchmark.setdefault(item.benchmark, {})[item_index] = item
    analysis = Analysis()
    for benchmark_items in items_by_benchmark.values():
        add_benchmark(analysis, benchmark_items)
    return analysis
