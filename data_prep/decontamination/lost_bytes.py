"""Statements as they look in mojibake that lost bytes, which no decoder can repair.

Windows-1252 has no character for five bytes, and Latin-1 has control characters for 32, which cleaning removes. Each is
part of common Chinese and Cyrillic characters. So the index also holds each such statement as that damage leaves it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from data_prep.decontamination.candidates import PASSAGE_CHARACTERS, Statement, leading_units
from data_prep.text.mojibake import UNDEFINED_BYTES, lossy_spellings

MAX_SHORT_CHARACTERS = 400
"""A longer statement is still found by its n-grams if few of its characters are garbled."""
MIN_REPAIRED_UNITS = 6
FIRST_TO_LAST_LETTER = re.compile(r"\w(?:.*\w)?", re.DOTALL)
LOST_BYTES = {"cp1252": UNDEFINED_BYTES, "latin-1": bytes(range(0x80, 0xA0))}
NO_SURVIVOR = re.compile("[^¡-¬®-ÿ]+")
"""All but the characters that both encodings have for the same byte, and that no cleaning removes."""


def as_utf8(text: str) -> bytes:
    """The text's bytes, without the punctuation at its ends, which a leak need not have."""
    core = FIRST_TO_LAST_LETTER.search(text)
    return core[0].encode(errors="ignore") if core else b""


def garbled(text: str, encoding: str) -> str:
    """The text, misread in `encoding`. With `?` or U+FFFD for each lost byte it would have the same letters."""
    return "\n".join(as_utf8(line).translate(None, LOST_BYTES[encoding]).decode(encoding) for line in text.split("\n"))


def loses_bytes(text: str, encoding: str) -> bool:
    content = as_utf8(text)
    return len(content.translate(None, LOST_BYTES[encoding])) < len(content)


def garbled_statements(statement: Statement) -> Iterator[Statement]:
    """The statement in each encoding that loses any of its bytes."""
    text = statement.text
    answers = statement.answers if statement.role == "with_answer" else ()
    if statement.role not in ("question", "answer", "with_answer") or all(map(str.isascii, (text, *answers))):
        return
    is_short = len(text) <= MAX_SHORT_CHARACTERS
    if not is_short and (len(text) > 2 * PASSAGE_CHARACTERS or len(as_utf8(text)) < 1.02 * len(text)):
        return
    statement = Statement(statement.item, text, statement.role, is_garbled=True)
    for encoding, lost in LOST_BYTES.items():
        if any(loses_bytes(each, encoding) for each in (text, *answers)):
            garbled_text = as_utf8(text).translate(None, lost).decode(encoding)
            yield replace(statement, text=garbled_text, answers=tuple(garbled(answer, encoding) for answer in answers))
    if statement.role != "with_answer":
        # Inside JSON or HTML, garbled text is only seen after decoding, which repairs the characters that are whole.
        for repaired in lossy_spellings(text):
            if leading_units(repaired) >= MIN_REPAIRED_UNITS:
                yield replace(statement, text=repaired)


def has_its_bytes(garbled_text: str, text: str) -> bool:
    """Whether the text has all that is left of a garbled statement. Its few kinds of letter alone say too little."""
    # Without the characters that were lost, sound text is another text.
    is_damaged_alike = "\ufffd" in text or "\ufffd" not in garbled_text
    return is_damaged_alike and NO_SURVIVOR.sub("", garbled_text) in NO_SURVIVOR.sub("", text)
