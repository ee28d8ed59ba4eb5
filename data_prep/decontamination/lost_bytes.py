"""Statements as they look in mojibake that lost bytes, which no decoder can repair.

Windows-1252 has no character for five bytes, and Latin-1 has control characters for 32, which cleaning removes. Each is
part of common Chinese and Cyrillic characters. So the index also holds each such statement as that damage leaves it.
"""

import re
from collections.abc import Iterator

from data_prep.decontamination.candidates import Statement, is_long, leading_units
from data_prep.text.mojibake import LOST_BYTES, UNDEFINED_BYTES, lossy_spellings, misread

MAX_SHORT_CHARACTERS = 400
CHARACTERS_PER_LOST_BYTE = 200
"""A longer statement that loses fewer bytes is still found by its n-grams."""
MIN_REPAIRED_UNITS = 6
FIRST_TO_LAST_LETTER = re.compile(r"\w(?:.*\w)?", re.DOTALL)
NO_SURVIVOR = re.compile("[^¡-¬®-ÿ]+")
"""All but the characters that both encodings have for the same byte, and that no cleaning removes."""


def as_utf8(text: str) -> bytes:
    """The text's bytes, without the punctuation at its ends, which a leak need not have."""
    core = FIRST_TO_LAST_LETTER.search(text)
    return core[0].encode(errors="ignore") if core else b""


def garbled(text: str, encoding: str) -> str:
    """The text, misread in `encoding`. With `?` or U+FFFD for each lost byte it would have the same letters."""
    return misread(as_utf8(text), encoding)


def is_hidden_by(encoding: str, text: str) -> bool:
    """Whether the text loses so many bytes in this encoding that it is no longer found."""
    content = as_utf8(text)
    num_lost = len(content) - len(content.translate(None, LOST_BYTES[encoding]))
    return num_lost > (len(text) / CHARACTERS_PER_LOST_BYTE if len(text) > MAX_SHORT_CHARACTERS else 0)


def garbled_statements(statement: Statement) -> Iterator[Statement]:
    """The statement in each encoding that would hide it."""
    item, text, role = statement.item, statement.text, statement.role
    answers = statement.answers if role == "with_answer" else ()
    if role not in ("question", "answer", "with_answer") or is_long(text) or all(map(str.isascii, (text, *answers))):
        return
    for encoding, lost in LOST_BYTES.items():
        if not any(is_hidden_by(encoding, each) for each in (text, *answers)):
            continue
        # The lines of an answer are matched one by one.
        garbled_answers = tuple("\n".join(garbled(line, encoding) for line in each.split("\n")) for each in answers)
        yield Statement(item, garbled(text, encoding), role, garbled_answers, is_garbled=True)
        if lost == UNDEFINED_BYTES and not answers:
            # Between HTML tags, it is only seen after decoding, which repairs the characters that are whole.
            for repaired in lossy_spellings(text):
                if leading_units(repaired) >= MIN_REPAIRED_UNITS:
                    yield Statement(item, repaired, role, is_garbled=True)


def has_its_bytes(garbled_text: str, text: str) -> bool:
    """Whether the text has all that is left of a garbled statement. Its few kinds of letter alone say too little."""
    # Without the characters that were lost, sound text is another text.
    is_damaged_alike = "\ufffd" in text or "\ufffd" not in garbled_text
    return is_damaged_alike and NO_SURVIVOR.sub("", garbled_text) in NO_SURVIVOR.sub("", text)
