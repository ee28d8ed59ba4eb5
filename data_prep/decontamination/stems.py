"""Stock question stems, such as "Which one of the following statements is true?", which stand in any exam.

A benchmark may use a stem only once, so counting cannot find it. It is known by its words, which name no subject.
`stem_words.yaml` lists such stock words for each language, in three kinds: `asking` ("which"), `pointing` to a passage
or to choices ("following"), and `other`.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from data_prep.text.normalize import unit_list

MAX_STEM_CHARACTERS = 400
MAX_WORD_UNITS = 4
"""The longest stock word. A word of an unspaced script has a unit for each character."""
MIN_PASSAGE_UNITS = 15
MAX_UNLISTED_UNITS = 3
"""How many units that are no stock words the stem of a question on a passage may have, if the passage lacks them."""
NUMBERED_PLACE = re.compile(r"\b(paragraph|passage|line|statement)(s?) \d+(?:[-–]\d+)?", re.IGNORECASE)
"""Such as "Paragraph 2", whose number names no subject."""
StockWords = dict[tuple[str, ...], str]
"""One language's stock words, each as its units, with its kind."""


@dataclass(frozen=True)
class Segmentation:
    """A text divided into one language's stock words and the rest."""

    kinds: set[str]
    """The kinds of stock word that the text has."""
    unlisted: list[str]
    """The units that belong to no stock word."""


@functools.cache
def stock_words_by_language() -> list[StockWords]:
    """Each language's stock words, also with each of its `endings`."""
    languages = []
    for word_lists in YAML(typ="safe").load(Path(__file__).with_name("stem_words.yaml")).values():
        endings = ["", *word_lists.get("endings", "").split()]
        stock_words: StockWords = {}
        for kind in ("other", "asking", "pointing"):
            words = word_lists[kind].split()
            stock_words |= {tuple(unit_list(word + ending)): kind for word in words for ending in endings}
        languages.append(stock_words)
    return languages


@functools.cache
def stock_units() -> frozenset[str]:
    """Every unit of any stock word, in any language."""
    return frozenset(unit for stock_words in stock_words_by_language() for word in stock_words for unit in word)


def segment(units: list[str], stock_words: StockWords) -> Segmentation:
    """Divides a text's units from left to right, taking the longest stock word at each point."""
    segmentation = Segmentation(set(), [])
    start = 0
    while start < len(units):
        for size in range(MAX_WORD_UNITS, 0, -1):
            if kind := stock_words.get(tuple(units[start : start + size])):
                segmentation.kinds.add(kind)
                start += size
                break
        else:
            segmentation.unlisted.append(units[start])
            start += 1
    return segmentation


def segmentations(text: str, max_unlisted: int) -> list[Segmentation]:
    """The text's segmentation in each language that leaves at most `max_unlisted` units. A long text has none."""
    if len(text) > MAX_STEM_CHARACTERS:
        return []
    units = unit_list(NUMBERED_PLACE.sub(r"\1\2", text))
    known_units = stock_units()
    # This turns most texts away before any language is tried.
    if sum(unit not in known_units for unit in units) > max_unlisted:
        return []
    in_each_language = (segment(units, stock_words) for stock_words in stock_words_by_language())
    return [segmentation for segmentation in in_each_language if len(segmentation.unlisted) <= max_unlisted]


def names_nothing(text: str) -> bool:
    """Whether a text is all stock words, as "None of the above" is."""
    return bool(segmentations(text, 0))


def points_elsewhere(text: str) -> bool:
    """Whether a short text refers to a passage or to choices, whatever else it says."""
    return any("pointing" in segmentation.kinds for segmentation in segmentations(text, MAX_STEM_CHARACTERS))


def is_stem(question: str, passage: str = "") -> bool:
    """Whether a question is a stock stem. `passage` is what stands before it in its item.

    It is one if it asks or points, in stock words alone. After a passage that it points to, it may have a few other
    words, as long as they are not the passage's: a real question on a passage takes words from it.
    """
    for segmentation in segmentations(question, MAX_UNLISTED_UNITS if passage else 0):
        if not segmentation.unlisted and segmentation.kinds & {"asking", "pointing"}:
            return True
        if "pointing" not in segmentation.kinds:
            continue
        passage_units = unit_list(passage)
        # One word may be the speaker's, as in "the economist's argument".
        are_others_stray = len(segmentation.unlisted) == 1 or set(segmentation.unlisted).isdisjoint(passage_units)
        if len(passage_units) >= MIN_PASSAGE_UNITS and are_others_stray:
            return True
    return False
