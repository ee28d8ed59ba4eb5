"""What many items of a benchmark share around their own text: a system prompt, an instruction, labels."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from data_prep.decontamination.items import BenchmarkItem
from data_prep.text.normalize import unit_list

FEWEST_SHARING, ALWAYS_MANY, LEAST_SHARE = 3, 20, 0.05
SHORTEST_INNER = 5
"""In units. Inside a text, a shorter shared sentence is chance, unless it is a label."""
CONTROL_TOKEN = r"<\|[^|\s]{1,40}\|>|</?\w{1,40}>|\[/?[A-Z_]{2,40}\]"
# A sentence ends at a new line, at its mark, at a quotation mark and on both sides of a control token.
BREAK = re.compile(rf'({CONTROL_TOKEN})|\n|[.?!:](?=\s)|[。？！："“”]')
LABEL = re.compile(rf"(?m){CONTROL_TOKEN}|^(?:#+ .*|[^\Wa-z\d][^\n:：]{{0,30}}[:：])\W*\Z")


def many(questions: np.ndarray | int) -> np.ndarray:
    """In a benchmark of so many different questions, how many must share a text for it to belong to none of them."""
    return np.clip(np.multiply(questions, LEAST_SHARE), FEWEST_SHARING, ALWAYS_MANY)


def sentences(text: str) -> Iterator[str]:
    """They add up to the text."""
    edges = [edge for found in BREAK.finditer(text) for edge in (found.span() if found[1] else [found.end()])]
    return (text[start:end] for start, end in pairwise([0, *edges, len(text)]) if start < end)


@dataclass(frozen=True)
class Divided:
    """A text as stretches of its own and of the template."""

    own: list[str]
    shared: list[str]
    opening: str = ""
    """The shared stretch that it starts with, if any."""


def fixed_prompts(items: Sequence[BenchmarkItem]) -> set[str]:
    """A blank question, and one that most of a benchmark's items ask with many different answers."""
    counts = Counter(question for question, _ in {(item.question, item.answer) for item in items})
    return {"", *(question for question, count in counts.items() if count >= max(counts.total() / 2, ALWAYS_MANY))}


class Templates:
    """Of one benchmark."""

    def __init__(self, items: Sequence[BenchmarkItem]) -> None:
        self.fixed_prompts = fixed_prompts(items)
        texts: dict[str, set[str]] = {}
        for item in items:
            texts.setdefault(self.identity(item), set()).update((item.question, item.answer))
        self.many = float(many(len(texts)))
        counts: Counter[int] = Counter()
        for own in texts.values():
            counts.update({hash(one.strip()) for text in own for one in sentences(text)})
        self.sentences = {key for key, count in counts.items() if count >= self.many}

    def identity(self, item: BenchmarkItem) -> str:
        """What tells it from other items. Copies of a question count once, whatever their answers."""
        return item.answer if item.question in self.fixed_prompts else item.question

    def divide(self, text: str) -> Divided:
        if text in self.fixed_prompts:
            return Divided([], [text], text)
        stretches = self._stretches(text)
        for number, (is_shared, stretch) in enumerate(stretches[1:-1], 1):
            if is_shared and len(unit_list(stretch)) < SHORTEST_INNER:
                starts_line = stretches[number - 1][1].rstrip(" ").endswith("\n")
                stretches[number] = bool(LABEL.search(stretch if starts_line else f" {stretch}")), stretch
        joined = [(key, "".join(one for _, one in group)) for key, group in groupby(stretches, lambda pair: pair[0])]
        own, shared = ([one.strip() for key, one in joined if key == wanted] for wanted in (False, True))
        return Divided(own, shared, shared[0] if joined and joined[0][0] else "")

    def _stretches(self, text: str) -> list[tuple[bool, str]]:
        """Runs of sentences that are shared, or not. White space goes with the sentence before it."""
        runs: list[tuple[bool, list[str]]] = []
        for sentence in sentences(text.strip()):
            is_shared = hash(sentence.strip()) in self.sentences
            if not runs or (runs[-1][0] != is_shared and not sentence.isspace()):
                runs.append((is_shared, []))
            runs[-1][1].append(sentence)
        return [(is_shared, "".join(run)) for is_shared, run in runs]
