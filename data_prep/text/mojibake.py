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
CUT_SEQUENCE = (
    rf"[à-ï](?:{CONTINUATION}|[ ?]{CONTINUATION})|[ã-í](?=\?\?|[ã-íï]{CONTINUATION})"
    r"|[ÎÏÐÑØÙ](?<![A-Za-z].)(?![A-Za-z])"
)
"""What is left of a character whose lost bytes were dropped, or became a space or a question mark."""
GARBLED_CHARACTER = re.compile(f"{SEQUENCE}|[ÂÃ] |{CUT_SEQUENCE}")
"""The bytes of one character, of which a last 0xA0 may have become a space; or what is left of them."""
SURE_SIGN = re.compile(rf"[Â-ô](?:(?<=[Â-Åâ]){CONTINUATION}|{CONTINUATION}{{1,3}}{SEQUENCE}|(?<=Â) )")
"""A garbled Latin letter or punctuation mark, or two garbled characters in a row. Sound text has `ß“` and `é…”`."""
UNDEFINED_BYTES = b"\x81\x8d\x8f\x90\x9d"
LOSSES = (UNDEFINED_BYTES, UNDEFINED_BYTES + b"\xa0")
"""The sets of bytes that garbling loses: those that Windows-1252 lacks, and with them the no-break space."""
LOST_BYTES = {"cp1252": UNDEFINED_BYTES, "latin-1": bytes(range(0x80, 0xA0))}
"""By encoding: the bytes that it lacks, or reads as control characters, which cleaning removes."""
FIRST_NOT_LATIN = "\u0370"


def misread(content: bytes, encoding: str) -> str:
    """UTF-8 as it is read in one of the encodings of LOST_BYTES, without those bytes."""
    return content.translate(None, LOST_BYTES[encoding]).decode(encoding)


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
    # Only after Â and Ã is a space sure to have been the byte 0xA0.
    characters = match[0].replace(" ", "\xa0") if match[0][0] in "ÂÃ" else match[0]
    return bytes(BYTE_OF_CHARACTER.get(character, 0xFF) for character in characters).decode(errors="replace")[0]


def lossy_spellings(text: str) -> list[str]:
    """What repairing makes of this sound text once it was garbled and lost bytes. Most Latin text has no such spelling.

    The lost characters cannot be had back, so a search must know the text without them too.
    """
    if text.isascii():
        return []
    letters = [character for character in set(text) if character >= FIRST_NOT_LATIN and character.isalpha()]
    spellings = []
    for lost_bytes in map(set, LOSSES):
        if any(lost_bytes.intersection(letter.encode()) for letter in letters):
            lost = [char for char in set(text) if lost_bytes.intersection(char.encode(errors="surrogatepass"))]
            spellings.append(text.translate(dict.fromkeys(map(ord, lost), "\ufffd")))
    return list(dict.fromkeys(spellings))
