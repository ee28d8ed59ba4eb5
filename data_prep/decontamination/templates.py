"""A benchmark's template: the sentences that many of its items share, such as a system prompt or an instruction.

The rest of an item's text is its own. Only that is evidence of a leak.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.counting import count_holders, first_indices, paired, text_hash, text_hashes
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


class ItemHashes(NamedTuple):
    """All that `Templates` needs of some items."""

    questions: np.ndarray
    """[items]"""
    answers: np.ndarray
    """[items]"""
    sentences: np.ndarray
    """The different sentences of each item in turn."""
    sentences_per_item: np.ndarray


def hash_items(items: Collection[BenchmarkItem]) -> ItemHashes:
    own_sentences = [
        {sentence.strip() for text in (item.question, item.answer) for sentence in sentences(text)} for item in items
    ]
    return ItemHashes(
        text_hashes(item.question for item in items),
        text_hashes(item.answer for item in items),
        text_hashes(sentence for own in own_sentences for sentence in own),
        np.array([len(own) for own in own_sentences], np.uint32),
    )


def fixed_prompts(hashes: ItemHashes) -> set[int]:
    """The hashes of the questions that tell no items apart: the blank one, and any that most items ask."""
    distinct_items = first_indices(paired(hashes.questions, hashes.answers))
    questions, counts = np.unique(hashes.questions[distinct_items], return_counts=True)
    threshold = max(len(distinct_items) / 2, MAX_SHARING)
    return {text_hash(""), *questions[counts >= threshold].tolist()}


class Templates:
    """The template of one benchmark, learned from the hashes of all batches of its items."""

    def __init__(self, batches: Sequence[ItemHashes]) -> None:
        hashes = ItemHashes(*map(np.concatenate, zip(*batches, strict=True)))
        self._fixed_prompts = fixed_prompts(hashes)
        is_fixed = np.isin(hashes.questions, np.fromiter(self._fixed_prompts, np.uint64))
        identities = np.where(is_fixed, hashes.answers, hashes.questions)
        self.num_questions = len(np.unique(identities))
        """The number of different identities."""
        self.threshold = float(template_threshold(self.num_questions))
        counts = count_holders(hashes.sentences, np.repeat(identities, hashes.sentences_per_item))
        self.shared_sentences = set(np.unique(hashes.sentences[counts >= self.threshold]).tolist())

    def identity(self, item: BenchmarkItem) -> int:
        """The hash of the text that tells an item from others: its question, or under a fixed prompt its answer.

        Items with one identity, such as several responses to one question, count as one towards a template.
        """
        question_hash = text_hash(item.question)
        return text_hash(item.answer) if question_hash in self._fixed_prompts else question_hash

    def divide(self, text: str) -> DividedText:
        if text_hash(text) in self._fixed_prompts:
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
            is_shared = text_hash(sentence.strip()) in self.shared_sentences
            if not runs or (runs[-1][0] != is_shared and not sentence.isspace()):
                runs.append((is_shared, []))
            runs[-1][1].append(sentence)
        return [Stretch(is_shared, "".join(run)) for is_shared, run in runs]
