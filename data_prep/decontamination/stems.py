"""Stock question stems, such as "Which one of the following statements is true?", which stand in any exam.

A benchmark may use a stem only once, so counting cannot find it. It is known by its words, which name no subject.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from data_prep.text.normalize import unit_list

LONGEST_STEM = 400
"""In characters."""
LONGEST_WORD = 4
"""In units, of which a word of an unspaced script has several."""
SHORTEST_PASSAGE = 15
STRAY_UNITS = 3
"""How many other words the stem of a question on a passage may have, if the passage has none of them."""
PLACE_NUMBER = re.compile(r"\b(paragraph|passage|line|statement)(s?) \d+(?:[-–]\d+)?", re.IGNORECASE)
Word = tuple[str, ...]


@dataclass(frozen=True)
class Reading:
    """A text's units, as one language's list of words divides them."""

    kinds: set[str]
    """Of the listed words that it has."""
    unlisted: list[str]


@functools.cache
def languages() -> list[dict[Word, str]]:
    """For each language, its stock words and the kind of each."""
    found = []
    for lists in YAML(typ="safe").load(Path(__file__).with_name("stem_words.yaml")).values():
        endings = lists.get("endings", "").split()
        kinds: dict[Word, str] = {}
        for kind in ("other", "asking", "pointing"):
            words = lists[kind].split()
            kinds |= {tuple(unit_list(word + ending)): kind for word in words for ending in ("", *endings)}
        found.append(kinds)
    return found


def read(units: list[str], language: dict[Word, str]) -> Reading:
    reading, start = Reading(set(), []), 0
    while start < len(units):
        for size in range(LONGEST_WORD, 0, -1):
            if kind := language.get(tuple(units[start : start + size])):
                reading.kinds.add(kind)
                break
        else:
            reading.unlisted.append(units[start])
        start += size
    return reading


@functools.cache
def stock_units() -> frozenset[str]:
    return frozenset(unit for language in languages() for word in language for unit in word)


def readings(text: str, most_unlisted: int) -> list[Reading]:
    """In each language that lists all of the text but for so many units."""
    if len(text) > LONGEST_STEM:
        return []
    units, known = unit_list(PLACE_NUMBER.sub(r"\1\2", text)), stock_units()
    if sum(unit not in known for unit in units) > most_unlisted:
        return []
    return [one for language in languages() if len((one := read(units, language)).unlisted) <= most_unlisted]


def names_nothing(text: str) -> bool:
    """Whether it is all stock words, as "None of the above" is."""
    return bool(readings(text, 0))


def points_elsewhere(text: str) -> bool:
    """Whether it refers to a passage or to choices."""
    return any("pointing" in one.kinds for one in readings(text, LONGEST_STEM))


def is_stem(question: str, passage: str = "") -> bool:
    """`passage` is what stands before the question in its item. A real question on a passage takes words from it."""
    for reading in readings(question, STRAY_UNITS if passage else 0):
        if not reading.unlisted and reading.kinds & {"asking", "pointing"}:
            return True
        if "pointing" not in reading.kinds or len(passage_units := unit_list(passage)) < SHORTEST_PASSAGE:
            continue
        # One word may be the speaker's, as in "the economist's argument".
        if len(reading.unlisted) == 1 or set(reading.unlisted).isdisjoint(passage_units):
            return True
    return False
