"""A benchmark's template: the sentences that many of its items share, such as a system prompt or an instruction.

The rest of an item's text is its own. Only that is evidence of a leak.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.items import BenchmarkItem
from data_prep.text.normalize import unit_list

# A text is template if SHARING_FRACTION of a benchmark's different questions have it, within these two bounds.
SHARING_FRACTION = 0.05
MIN_SHARING = 3
MAX_SHARING = 20
MIN_INNER_UNITS = 5
"""In the middle of a text, a shorter shared stretch is taken for chance, unless it is a label."""
CONTROL_TOKEN = r"<\|[^|\s]{1,40}\|>|</?\w{1,40}>|\[/?[A-Z_]{2,40}\]"
SENTENCE_BREAK = re.compile(rf'(?P<control>{CONTROL_TOKEN})|\n|[.?!:](?=\s)|[。？！："“”]')
"""A sentence ends at a line break, at its mark, at a quotation mark, and on both sides of a control token."""
LABEL = re.compile(rf"(?m){CONTROL_TOKEN}|^(?:#+ .*|[^\Wa-z\d][^\n:：]{{0,30}}[:：])\W*\Z")
"""A control token, or a last line such as "### Input" or "Answer:"."""


def template_threshold(num_questions: np.ndarray | int) -> np.ndarray:
    """How many of a benchmark's `num_questions` different questions must share a text for it to be template."""
    return np.clip(np.multiply(num_questions, SHARING_FRACTION), MIN_SHARING, MAX_SHARING)


def sentences(text: str) -> Iterator[str]:
    """The text in sentences, which join up to exactly the text."""
    cuts = [0]
    for match in SENTENCE_BREAK.finditer(text):
        if match["control"]:
            cuts.append(match.start())
        cuts.append(match.end())
    cuts.append(len(text))
    return (text[start:end] for start, end in pairwise(cuts) if start < end)


class Stretch(NamedTuple):
    """Consecutive sentences that are all template, or all not."""

    is_shared: bool
    text: str


@dataclass(frozen=True)
class DividedText:
    """A text divided into stretches of its own and stretches of the template, each stripped and in order."""

    own: list[str]
    shared: list[str]
    shared_prefix: str = ""
    """The stretch of the template that the text starts with, if it starts with one."""


def fixed_prompts(items: Sequence[BenchmarkItem]) -> set[str]:
    """The questions that tell no items apart: the blank one, and any that most items ask with different answers."""
    counts = Counter(question for question, _ in {(item.question, item.answer) for item in items})
    threshold = max(counts.total() / 2, MAX_SHARING)
    return {"", *(question for question, count in counts.items() if count >= threshold)}


class Templates:
    """The template of one benchmark, learned from its items. It holds `hash` values, so it must not be pickled."""

    def __init__(self, items: Sequence[BenchmarkItem]) -> None:
        self.fixed_prompts = fixed_prompts(items)
        texts_by_identity: dict[str, set[str]] = {}
        for item in items:
            texts_by_identity.setdefault(self.identity(item), set()).update((item.question, item.answer))
        self.threshold = float(template_threshold(len(texts_by_identity)))
        counts: Counter[int] = Counter()
        for texts in texts_by_identity.values():
            counts.update({hash(sentence.strip()) for text in texts for sentence in sentences(text)})
        self.shared_sentences = {sentence_hash for sentence_hash, count in counts.items() if count >= self.threshold}

    def identity(self, item: BenchmarkItem) -> str:
        """The text that tells an item from others: its question, or under a fixed prompt its answer.

        Items with one identity, such as several responses to one question, count as one towards a template.
        """
        return item.answer if item.question in self.fixed_prompts else item.question

    def divide(self, text: str) -> DividedText:
        if text in self.fixed_prompts:
            return DividedText([], [text], text)
        stretches = self._stretches(text)
        for index, stretch in enumerate(stretches[1:-1], 1):
            if stretch.is_shared and len(unit_list(stretch.text)) < MIN_INNER_UNITS:
                starts_line = stretches[index - 1].text.rstrip(" ").endswith("\n")
                # The space keeps LABEL from taking the middle of a line for the start of one.
                is_label = bool(LABEL.search(stretch.text if starts_line else f" {stretch.text}"))
                stretches[index] = Stretch(is_label, stretch.text)
        own: list[str] = []
        shared: list[str] = []
        for is_shared, neighbours in groupby(stretches, lambda stretch: stretch.is_shared):
            side = shared if is_shared else own
            side.append("".join(stretch.text for stretch in neighbours).strip())
        starts_shared = bool(stretches) and stretches[0].is_shared
        return DividedText(own, shared, shared[0] if starts_shared else "")

    def _stretches(self, text: str) -> list[Stretch]:
        """The text in stretches, shared and not by turns. White space goes with the sentence before it."""
        runs: list[tuple[bool, list[str]]] = []
        for sentence in sentences(text.strip()):
            is_shared = hash(sentence.strip()) in self.shared_sentences
            if not runs or (runs[-1][0] != is_shared and not sentence.isspace()):
                runs.append((is_shared, []))
            runs[-1][1].append(sentence)
        return [Stretch(is_shared, "".join(run)) for is_shared, run in runs]
