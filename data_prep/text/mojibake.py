"""Repairing mojibake: UTF-8 that was read as Latin-1 or Windows-1252, so that `é` became `Ã©`."""

import re

import numpy as np

BYTE_OF_CHARACTER = {
    character: byte
    for byte in range(0x80, 0x100)
    for character in chr(byte) + bytes([byte]).decode("cp1252", errors="ignore")
}
# Windows-1252 lacks five bytes, which a decoder may have replaced by U+FFFD.
CONTINUATION = f"[{''.join(character for character, byte in BYTE_OF_CHARACTER.items() if byte < 0xC0)}\ufffd]"
SEQUENCE = rf"(?:[Â-ß]{CONTINUATION}|[à-ï]{CONTINUATION}{{2}}|[ð-ô]{CONTINUATION}{{3}})"
GARBLED_CHARACTER = re.compile(f"{SEQUENCE}|â€|[ÂÃ] ")
"""The bytes of one character. Also a closing quote that lost its last byte, and a byte 0xA0 that became a space."""
SURE_SIGN = re.compile(rf"[Â-ô](?:(?<=[Â-Åâ]){CONTINUATION}|{CONTINUATION}{{1,3}}{SEQUENCE}|(?<=Â) )")
"""A garbled Latin letter or punctuation mark, or two garbled characters in a row. Sound text has `ß“` and `é…”`."""


def is_garbled(text: str) -> bool:
    """Whether the text has a SURE_SIGN. The pattern is slow, so it is tried only where arrays show that it may fit."""
    if text.isascii():
        return False
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    may_start = (codes[:-1] >= ord("Â")) & (codes[:-1] <= ord("ô")) & (codes[1:] >= 0x80)
    may_start |= codes[:-1] == ord("Â")
    return any(SURE_SIGN.match(text, start) for start in may_start.nonzero()[0].tolist())


def repaired(match: re.Match[str]) -> str:
    """The character that a match of GARBLED_CHARACTER stands for, or U+FFFD if one of its bytes was lost."""
    characters = match[0].replace(" ", "\xa0")
    return bytes(BYTE_OF_CHARACTER.get(character, 0xFF) for character in characters).decode(errors="replace")[0]
