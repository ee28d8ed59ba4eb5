"""From items to statements: which of their texts count alone, which only with an answer, and which for nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data_prep.decontamination.candidates import (
    FEWEST_UNITS,
    FEWEST_WITH_ANSWER,
    TELLING_UNITS,
    Candidate,
    Role,
    Statement,
    candidates,
)
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.stems import names_nothing, points_elsewhere
from data_prep.decontamination.templates import FEWEST_SHARING, Templates
from data_prep.text.normalize import NormalizedText, unit_list

FEWEST_DISTINCT = 4
STOCK_UNITS = 20
"""A shorter text is a stock phrase as soon as three different items have it."""


@dataclass(frozen=True)
class Analysis:
    """What the matchers need to know of the items."""

    statements: list[Statement] = field(default_factory=list)
    own_texts: dict[int, str] = field(default_factory=dict)
    """By item, its question without its benchmark's template."""
    identities: dict[int, str] = field(default_factory=dict)
    """By item, a text that only its copies have too."""


class Sharing:
    """How many of a benchmark's items have each text, by its hash. Copies of one item do not make it boilerplate."""

    def __init__(self, holders: Sequence[tuple[int, BenchmarkItem]], templates: Templates) -> None:
        self.templates = templates
        distinct = {(text, templates.identity(item), item.answer) for text, item in holders}
        self.items = Counter(text for text, _, _ in distinct)
        self.questions = Counter(text for text, _ in {(text, identity) for text, identity, _ in distinct})
        self.with_same_answer = Counter((text, answer) for text, _, answer in distinct)

    def is_template(self, text: int) -> bool:
        return self.questions[text] >= self.templates.many

    def is_stock_phrase(self, text: int, statement: Statement, item: BenchmarkItem) -> bool:
        if self.questions[text] >= FEWEST_SHARING:
            return True
        # One question with several answers is a stem if they are choices or labels, and not if they are responses.
        return self.items[text] >= FEWEST_SHARING and (
            item.has_choices or len(unit_list(item.answer[:200])) < FEWEST_UNITS or points_elsewhere(statement.text)
        )


def telling_answers(statement: Statement, is_stock: bool, item: BenchmarkItem) -> tuple[str, ...]:
    """A label is no evidence. After a stock phrase, nor is a choice such as "None of the above"."""
    answers = statement.answers
    if is_stock:
        answers = tuple("\n".join(line for line in one.splitlines() if not names_nothing(line)) for one in answers)
    if is_stock and statement.text != item.question and not item.has_choices:
        # The item's own text stands before it, and many other passages lead to the same word or two.
        answers = tuple(one for one in answers if len(unit_list(one[:200])) >= TELLING_UNITS)
    return tuple(one for one in answers if len(re.sub(r"\W", "", one[:200])) > 1)


def as_statement(
    candidate: Candidate, words: np.ndarray, whole: int, item: BenchmarkItem, sharing: Sharing
) -> Statement | None:
    """`words` are the hashes of its units, and `whole` is that of them all."""
    statement, size = candidate.statement, len(words)
    is_template = sharing.is_template(whole)
    is_stock = candidate.is_stem or is_template
    is_stock |= size < STOCK_UNITS and sharing.is_stock_phrase(whole, statement, item)
    if size >= candidate.needs and len(set(words.tolist())) >= FEWEST_DISTINCT and not is_stock:
        return statement
    if statement.role == "answer":
        return replace(statement, role="support") if size >= FEWEST_UNITS and not is_template else None
    if size < FEWEST_WITH_ANSWER:
        return None
    if candidate.has_own_symbols:
        return replace(statement, role="symbols")
    is_instruction = is_template and (size >= STOCK_UNITS or statement.text in (*item.parts[:-1], *item.variants))
    # A stem that follows other passages with the same answer says nothing of this one.
    is_repeated = statement.text != item.question and sharing.with_same_answer[whole, item.answer] >= FEWEST_SHARING
    if is_instruction or (is_repeated and statement.answers[:1] == (item.answer,)):
        return None
    answers = telling_answers(statement, is_stock, item)
    return replace(statement, role="with_answer", answers=answers) if answers else None


def add_benchmark(analysis: Analysis, items: dict[int, BenchmarkItem]) -> None:
    templates = Templates(list(items.values()))
    found: list[Candidate] = []
    openings: dict[str, list[BenchmarkItem]] = {}
    for number, item in items.items():
        divided = templates.divide(item.question)
        found += candidates(number, item, templates, divided)
        openings.setdefault(divided.opening, []).append(item)
        analysis.own_texts[number] = "\n".join(divided.own) if divided.shared else item.question
        analysis.identities[number] = templates.identity(item)

    # A template's opening is counted too, since it is the whole question of an item whose own text is blank.
    units = NormalizedText([*(one.statement.text for one in found), *openings])
    wholes = units.hashes(units.text_letters[:-1], units.text_letters[1:]).tolist()
    holders = [*([items[one.statement.item]] for one in found), *openings.values()]
    sharing = Sharing([(whole, item) for whole, own in zip(wholes, holders, strict=True) for item in own], templates)

    statements: dict[tuple[int, int, Role], Statement] = {}
    for candidate, words, whole in zip(found, np.split(units.grams(1)[1], units.text_units[1:]), wholes, strict=False):
        if statement := as_statement(candidate, words, whole, items[candidate.statement.item], sharing):
            statements.setdefault((statement.item, whole, statement.role), statement)
    analysis.statements.extend(statements.values())


def analyse(items: Sequence[BenchmarkItem]) -> Analysis:
    benchmarks: dict[str, dict[int, BenchmarkItem]] = {}
    for number, item in enumerate(items):
        benchmarks.setdefault(item.benchmark, {})[number] = item
    analysis = Analysis()
    for benchmark in benchmarks.values():
        add_benchmark(analysis, benchmark)
    return analysis
