"""Tasks inserted into long documents, whose answers need all of a section. Answers are computed from the text."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.tokens import tokenized
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import AggregationTasks, Snippets

# Han characters stand without spaces, so there a word is one character.
HAN = "\u3400-\u9fff"
WORD = re.compile(rf"[{HAN}]|[^\W{HAN}]+")
SHORTEST_WORD = 4
WORDS_AROUND = 5


def sections_of(text: str, count: int) -> list[str]:
    """About equal, and cut after a paragraph, a line or a word, whichever comes soon."""
    cuts = [0]
    for number in range(1, count):
        start, reach = len(text) * number // count, len(text) // count // 4
        found = (
            at + len(gap) for gap in ("\n\n", "\n", " ", "。") if (at := text.find(gap, start, start + reach)) >= 0
        )
        cuts.append(next(found, start))
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def is_content(word: str) -> bool:
    return word.isalpha() and (len(word) >= SHORTEST_WORD or bool(re.fullmatch(f"[{HAN}]", word)))


def tasks_for(section: str, label: str, rarity: dict[str, float], rule: AggregationTasks) -> Iterator[str]:
    words = list(WORD.finditer(section))
    places: dict[str, list[int]] = {}
    for number, word in enumerate(words):
        places.setdefault(word[0].lower(), []).append(number)
    telling = sorted(filter(is_content, places), key=lambda word: (-len(places[word]) * rarity[word], word))
    for term in [word for word in telling if len(places[word]) > 1][: rule.counts]:
        question = f'How many times does "{term}" occur in {label}, in any letter case?'
        yield f"Question: {question}\nAnswer: {len(places[term])}"

    def is_scattered(at: list[int]) -> bool:
        return len(at) == rule.places and all(b - a >= len(words) / (2 * rule.places) for a, b in pairwise(at))

    def quote(at: int) -> str:
        first, last = words[max(at - WORDS_AROUND, 0)], words[min(at + WORDS_AROUND, len(words) - 1)]
        return " ".join(section[first.start() : last.end()].split())

    for term in [word for word in telling if is_scattered(places[word])][: rule.evidence]:
        quotes = "".join(f"\n{number}. {quote(at)}" for number, at in enumerate(places[term], 1))
        yield f'Question: Quote every place where "{term}" occurs in {label}, in order.\nAnswer:{quotes}'


def with_tasks(text: str, count: int, rule: AggregationTasks) -> str:
    sections = sections_of(text, count)
    spread = Counter(word for section in sections for word in {found.lower() for found in WORD.findall(section)})
    # Inverse document frequency among the sections. With few of them, longer words stand in for rarer ones.
    rarity = {word: math.log((count + 1) / held) * min(len(word), 8) for word, held in spread.items()}
    parts = []
    for number, section in enumerate(sections, 1):
        passage = section.lstrip("\n").rstrip()
        parts += [f"[Passage {number}]\n{passage}", *tasks_for(section, f"passage {number}", rarity, rule)]
    return "\n\n".join(parts)


def insert_tasks(
    items: Iterable[DocumentOrDrop], rule: AggregationTasks, tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    """A document shorter than one section passes unchanged."""
    for item in tokenized(items, tokenizer):
        if isinstance(item, Document) and (count := len(item.tokens) // rule.section):
            yield item.with_text(with_tasks(item.text, count, rule))
        else:
            yield item


def with_snippets(document: Document, rule: Snippets) -> DocumentOrDrop:
    words = list(WORD.finditer(document.text))
    places: dict[str, list[int]] = {}
    for number, word in enumerate(words):
        places.setdefault(word[0].lower(), []).append(number)

    def spread(at: list[int]) -> list[int]:
        return [at[n * (len(at) - 1) // (rule.count - 1)] for n in range(rule.count)]

    def is_scattered(at: list[int]) -> bool:
        return len(at) >= rule.count and all(b - a > 2 * rule.around for a, b in pairwise(spread(at)))

    # A topic's word recurs, but far less often than a language's commonest do. Longer ones tell more.
    terms = [word for word, at in places.items() if is_content(word) and is_scattered(at)]
    if not terms:
        return document.dropped("no_snippets", f"no word stands in {rule.count} places that lie apart")
    term = max(
        terms, key=lambda word: (len(places[word]) < len(words) / 200, min(len(word), 9), len(places[word]), word)
    )
    spans = [
        (words[max(at - rule.around, 0)], words[min(at + rule.around, len(words) - 1)]) for at in spread(places[term])
    ]
    quoted = (" ".join(document.text[first.start() : last.end()].split()) for first, last in spans)
    return replace(
        document, fields=document.fields | {"term": term, "snippets": "\n".join(f"- {one}" for one in quoted)}
    )


def find_snippets(items: Iterable[DocumentOrDrop], rule: Snippets, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    return each_document(lambda document: with_snippets(document, rule), items)
