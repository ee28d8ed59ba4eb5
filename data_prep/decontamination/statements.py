"""From items to statements: which of their texts count alone, which only with an answer, and which for nothing.

A text counts for less the shorter it is, and the more of its benchmark's items have it too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.candidates import (
    MIN_ANSWER_LINE_UNITS,
    MIN_QUESTION_UNITS,
    MIN_UNITS_WITH_ANSWER,
    Candidate,
    Statement,
    item_candidates,
    leading_units,
)
from data_prep.decontamination.counting import count_holders, paired, text_hash
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.lost_bytes import garbled_statements
from data_prep.decontamination.stems import names_nothing, points_elsewhere
from data_prep.decontamination.templates import MIN_SHARING, Templates
from data_prep.text.normalize import NormalizedText

MIN_DISTINCT_UNITS = 4
"""A text with fewer different units, such as a row of ones and zeros, never counts alone."""
STOCK_PHRASE_UNITS = 20
"""A shorter text is a stock phrase as soon as MIN_SHARING different items have it."""
ItemBatch = dict[int, BenchmarkItem]
"""Some items of one benchmark, by their indices."""


class AnalysedItem(NamedTuple):
    """What the matchers need to know of an item."""

    number: int
    """Its index among the items of all benchmarks."""
    item: BenchmarkItem
    own_question: str
    """Its question without its benchmark's template."""
    identity: int
    """Its `Templates.identity`."""
    statements: list[Statement]


class Sharing(NamedTuple):
    """How many of one benchmark's items have a text. Exact copies of an item count once."""

    items: int
    questions: int
    """Unlike in `items`, one question with several answers counts once."""
    items_with_this_answer: int


def count_sharing(holders: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each batch of a benchmark, the `Sharing` [rows, 3] of each of its `ListedBatch.holders` [rows, 3]."""
    texts, identities, answers = np.concatenate(holders).T
    items = count_holders(texts, paired(identities, answers))
    counts = np.stack([items, count_holders(texts, identities), count_holders(paired(texts, answers), identities)], 1)
    return np.split(counts, np.cumsum([len(batch) for batch in holders[:-1]], dtype=np.int64))


def is_stock_phrase(statement: Statement, item: BenchmarkItem, sharing: Sharing) -> bool:
    """Whether so many items have a short text that it identifies none of them."""
    if sharing.questions >= MIN_SHARING:
        return True
    # One question with several answers is a stem if they are choices or labels, and not if they are responses.
    return sharing.items >= MIN_SHARING and (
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
    candidate: Candidate, unit_hashes: np.ndarray, item: BenchmarkItem, sharing: Sharing, template_threshold: float
) -> Statement | None:
    """The candidate's statement with its final role, or None if it counts for nothing.

    `unit_hashes` [units] are the hashes of its units.
    """
    statement = candidate.statement
    num_units = len(unit_hashes)
    is_template = sharing.questions >= template_threshold
    is_stock = (
        candidate.is_stem
        or is_template
        or (num_units < STOCK_PHRASE_UNITS and is_stock_phrase(statement, item, sharing))
    )
    if num_units >= candidate.min_units and not is_stock and len(set(unit_hashes.tolist())) >= MIN_DISTINCT_UNITS:
        return statement

    # It cannot count alone.
    if statement.role == "answer":
        return replace(statement, role="support") if num_units >= MIN_QUESTION_UNITS and not is_template else None
    if num_units < MIN_UNITS_WITH_ANSWER:
        return None
    if candidate.has_own_symbols:
        return replace(statement, role="symbols")
    if candidate.is_formula and not is_stock:
        return replace(statement, role="formula")
    if is_template and (num_units >= STOCK_PHRASE_UNITS or statement.text in (*item.parts[:-1], *item.variants)):
        # It is an instruction, and no question that the answer belongs to.
        return None
    is_repeated = statement.text != item.question and sharing.items_with_this_answer >= MIN_SHARING
    if is_repeated and statement.answers[:1] == (item.answer,):
        # A stem that follows other passages with the same answer says nothing of this one.
        return None
    answers = confirming_answers(statement, is_stock, item)
    return replace(statement, role="with_answer", answers=answers) if answers else None


class ListedBatch(NamedTuple):
    """A batch of items with their candidates, which have yet to be counted over the whole benchmark."""

    items: list[tuple[AnalysedItem, list[Candidate]]]
    holders: np.ndarray
    """[rows, 3]: the hashes of a text, an identity and an answer, for each item's candidates and one more text."""


def list_candidates(batch: ItemBatch, templates: Templates) -> ListedBatch:
    listed = []
    texts = []
    holders = []
    for number, item in batch.items():
        question = templates.divide(item.question)
        own_question = "\n".join(question.own) if question.shared else item.question
        identity = templates.identity(item)
        candidates = list(item_candidates(number, item, templates, question))
        listed.append((AnalysedItem(number, item, own_question, identity, []), candidates))
        # A template's prefix is counted too, since it is the whole question of an item whose own text is blank.
        texts += [*(candidate.statement.text for candidate in candidates), question.shared_prefix]
        holders += [(identity, text_hash(item.answer))] * (len(candidates) + 1)
    return ListedBatch(listed, np.column_stack([NormalizedText(texts).text_hashes(), np.array(holders, np.uint64)]))


def analyse(batch: ListedBatch, sharing: np.ndarray, template_threshold: float) -> list[AnalysedItem]:
    """The batch's items with their statements. `sharing` [rows, 3] is its part of what `count_sharing` gives."""
    normalized = NormalizedText([each.statement.text for _, candidates in batch.items for each in candidates])
    unit_hashes = np.split(normalized.grams(1)[1], normalized.text_unit_offsets[1:])
    texts = zip(unit_hashes, normalized.text_hashes().tolist(), strict=False)
    row = 0
    for analysed, candidates in batch.items:
        # Of an item's statements with the same letters and role, the first is enough.
        statements: dict[tuple[int, str, bool], Statement] = {}
        counts = map(Sharing._make, sharing[row : row + len(candidates)].tolist())
        for candidate, count, (hashes, letters_hash) in zip(candidates, counts, texts, strict=False):
            if statement := to_statement(candidate, hashes, analysed.item, count, template_threshold):
                statements.setdefault((letters_hash, statement.role, statement.is_passage), statement)
        analysed.statements.extend(statements.values())
        analysed.statements.extend(each for plain in statements.values() for each in garbled_statements(plain))
        row += len(candidates) + 1
    return [analysed for analysed, _ in batch.items]
