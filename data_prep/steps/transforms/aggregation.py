"""The `aggregation_tasks` step: questions inserted into a long document, whose answers need all of a passage."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.tokens import tokenized
from data_prep.steps.transforms.word_index import WordIndex, is_content_word
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.transforms import AggregationTasks

QUOTED_WORDS_AROUND = 5
BREAKS = ("\n\n", "\n", " ", "。")
"""Where a passage may end, the best first."""


def sections_of(text: str, count: int) -> list[str]:
    """The text in `count` sections of about equal length, each cut at the best break in the next quarter section."""
    cuts = [0]
    slack = len(text) // count // 4
    for number in range(1, count):
        start = len(text) * number // count
        ends = (index + len(gap) for gap in BREAKS if (index := text.find(gap, start, start + slack)) >= 0)
        cuts.append(next(ends, start))
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def tasks_for(index: WordIndex, label: str, rarity: dict[str, float], config: AggregationTasks) -> Iterator[str]:
    """Questions on a section's most telling words, by tf-idf, each with the answer computed from the text."""
    counts = index.counts
    # A word that occurs once is asked about only if `places` is 1.
    askable = (word for word, count in counts.items() if count >= min(config.places, 2) and is_content_word(word))
    terms = sorted(askable, key=lambda word: (-counts[word] * rarity[word], word))
    for term in islice((word for word in terms if counts[word] > 1), config.counts):
        question = f'How many times does "{term}" occur in {label}, in any letter case?'
        yield f"Question: {question}\nAnswer: {counts[term]}"

    def is_scattered(word: str) -> bool:
        min_gap = index.size / (2 * config.places)
        if counts[word] != config.places:
            return False
        return all(later - earlier >= min_gap for earlier, later in pairwise(index.positions(word)))

    for term in islice(filter(is_scattered, terms), config.evidence):
        excerpts = (index.excerpt(position, QUOTED_WORDS_AROUND) for position in index.positions(term))
        quotes = "".join(f"\n{number}. {excerpt}" for number, excerpt in enumerate(excerpts, 1))
        yield f'Question: Quote every place where "{term}" occurs in {label}, in order.\nAnswer:{quotes}'


def with_tasks(text: str, count: int, config: AggregationTasks) -> str:
    """The text as `count` numbered passages, each followed by its questions and answers."""
    sections = [WordIndex(section) for section in sections_of(text, count)]
    section_counts = Counter(chain.from_iterable(section.counts for section in sections))
    # Inverse document frequency among the sections. With few of them, longer words stand in for rarer ones.
    rarity = {word: math.log((count + 1) / frequency) * min(len(word), 8) for word, frequency in section_counts.items()}
    parts = []
    for number, section in enumerate(sections, 1):
        passage = section.text.lstrip("\n").rstrip()
        parts += [f"[Passage {number}]\n{passage}", *tasks_for(section, f"passage {number}", rarity, config)]
    return "\n\n".join(parts)


class AggregationTaskInserter(Transform[AggregationTasks]):
    """Adds questions to every passage of a document. One that is shorter than a passage passes unchanged."""

    config_type = AggregationTasks

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self._insert, tokenized(items, tokenizer))

    def _insert(self, document: Document) -> DocumentOrDrop:
        count = len(document.tokens) // self.config.section
        return document.with_text(with_tasks(document.text, count, self.config)) if count else document
