"""Compiled decoding of UTF-8 texts: finding their `signs`, and the steps of `escapes` that match most often.

Each kernel takes a batch's `data` and `offsets`. It must agree with the patterns in `escapes` and `latex`.
"""

import string
from typing import Any

import numpy as np
from numba.cpython.unsafe import numbers

from data_prep.text import latex, mojibake, signs
from data_prep.text.characters import PAGE_SIZE, TABLE_SIZE
from data_prep.text.compiled import helper, kernel
from data_prep.text.utf8_kernels import HIGH_BITS, Array, character_at, copy_bytes, put_character, word_at

trailing_zeros: Any = numbers.trailing_zeros


def byte_set(characters: str, and_not_ascii: bool = False) -> Array:
    """[256] bool"""
    is_member = np.isin(np.arange(256), list(characters.encode()))
    is_member[0x80:] = and_not_ascii
    return is_member


def packed(text: str) -> int:
    """Up to seven bytes as one number, for `reads`."""
    return int.from_bytes(text.encode(), "little")


IS_LETTER = byte_set(string.ascii_letters)
MAY_BE_LETTER = byte_set(string.ascii_letters, and_not_ascii=True)
IS_DIGIT = byte_set(string.digits)
IS_BLANK = byte_set(" \t\r\n")
IS_COLUMN_TYPE = byte_set("lcr|@ ")
IS_ROW_ALIGNMENT = byte_set("tbc")
ENDS_VARIABLE = byte_set(".:)_=")
IS_INDENT = byte_set(" \t")
IS_QUOTE = byte_set("\"'")
IS_STRING_PREFIX = byte_set("bfru")
PRECEDES_CITATION = byte_set(".,;:", and_not_ascii=True)
HEX_VALUES = np.array([int(chr(byte), 16) if chr(byte) in string.hexdigits else -1 for byte in range(256)])
IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])
"""By code point. The last entry stands for all higher ones."""
IS_CONTINUATION = np.isin(
    np.arange(0x2200), [ord(character) for character, byte in mojibake.BYTE_OF_CHARACTER.items() if byte < 0xC0]
)
ESCAPED_BYTES = np.zeros(256, np.uint8)
ESCAPED_BYTES[list(b"nrt\"'/")] = list(b"\n\r\t\"'/")
EACH_BYTE = 0x0101010101010101
"""Times a byte, it gives the `word_at` of eight such bytes."""
HAS_BACKSLASH = 2
LOCAL_SIGNS = signs.BACKSLASH | signs.ENTITY | signs.LINK | signs.CITATION | signs.STRING_PREFIX | signs.PERCENT_ENCODED
"""The signs of what is decoded the same whatever the other lines hold."""
FIM, BAR_FIM, COMMENT, ARROW = map(packed, ("fim", "|fim", "!--", "--> "))
IMES, EXT, LATEX, HTTP, ARRAY, TABULAR = map(packed, ("imes", "ext{", "latex", "http", "{array}", "tabular"))


@helper
def byte_at(data: Array, at: int, end: int) -> int:
    """A byte of a text that ends at `end`, or 0 beyond it."""
    return np.int64(data[np.uint64(at)]) if at < end else 0  # type: ignore[return-value]


@helper
def reads(data: Array, at: int, end: int, expected: int) -> bool:
    """Whether the `packed` bytes stand at `at`."""
    while expected and byte_at(data, at, end) == expected & 0xFF:
        expected >>= 8
        at += 1
    return expected == 0


@helper
def skip(data: Array, at: int, end: int, is_skipped: Array) -> int:
    """The first byte from `at` on that is not in the set."""
    while at < end and is_skipped[data[np.uint64(at)]]:
        at += 1
    return at


@helper
def skip_byte(data: Array, at: int, end: int, byte: int) -> int:
    while at < end and data[np.uint64(at)] == byte:
        at += 1
    return at


@helper
def signs_after_bracket(data: Array, at: int, end: int) -> int:
    """The signs of a `<` that stands before `at`."""
    first = byte_at(data, at, end)
    found = signs.FIM if reads(data, at, end, FIM) or reads(data, at, end, BAR_FIM) or first == 0xEF else 0
    name_end = skip(data, at, end, MAY_BE_LETTER)
    after = byte_at(data, name_end, end)
    is_tag = first == ord("/") or reads(data, at, end, COMMENT)
    if name_end > at:
        is_tag = after == ord("/") or (after == ord(" ") and byte_at(data, name_end + 1, end) == ord("/"))
        if after == ord(">") or after == ord(" "):
            # Ignoring case, a pattern's `i` also matches two letters that are not ASCII.
            is_ascii = skip(data, at, end, IS_LETTER) == name_end
            is_wbr_or_img = name_end - at == 3 and (first | 0x20 == ord("w") or first | 0x20 == ord("i"))
            is_tag = is_tag or name_end - at <= 2 or is_wbr_or_img or not is_ascii
    return found | signs.TAG if is_tag else found


@helper
def may_be_margin(data: Array, at: int, start: int, end: int) -> bool:
    """Whether the digit at `at` may end a line number, or the year in the prefix of a log's line."""
    line = at
    while line > start and at - line < 16 and (IS_DIGIT[data[line]] or data[line] == ord(" ")):
        line -= 1
    if line > start and data[line] == ord("["):
        line -= 1
    if data[line] != ord("\n"):
        # Each of them takes two lines, so the sign is left to the second.
        return False
    following = byte_at(data, at + 1, end)
    third = byte_at(data, at + 2, end)
    if following == ord("-"):
        return byte_at(data, at + 10, end) == ord(":")
    if following != ord(" ") or third == ord("|") or third == 0xE2:
        return True
    # Many a line starts with a number and a space, but few do after another such line.
    line -= 1
    while line >= start and data[line] != ord("\n"):
        line -= 1
    number = skip(data, line + 1, end, IS_INDENT)
    after = skip(data, number, end, IS_DIGIT)
    return after > number and byte_at(data, after, end) == ord(" ")


@helper
def signs_of_ascii(data: Array, at: int, start: int, end: int) -> int:
    """The signs that the byte at `at` gives, in the text from `start` to `end`."""
    byte = data[at]
    following = byte_at(data, at + 1, end)
    if IS_DIGIT[byte]:
        return signs.LINE_NUMBER * may_be_margin(data, at, start, end)
    if byte == ord("\\"):
        is_continued = following == ord("\n") and at > start and data[at - 1] >= 0x80
        return signs.BACKSLASH | signs.CONTINUED_WORD * is_continued
    if byte == ord("="):
        is_byte = ord("C") <= following <= ord("F") and byte_at(data, at + 3, end) == ord("=")
        is_equals_sign = following == ord("3") and byte_at(data, at + 2, end) == ord("D")
        return signs.QUOTED_PRINTABLE * (is_byte or is_equals_sign)
    if IS_QUOTE[byte] and following == ord("\n"):
        prefix = skip(data, at + 2, end, IS_INDENT)
        quote = skip(data, prefix, end, IS_STRING_PREFIX)
        return signs.STRING_PREFIX * (quote > prefix and IS_QUOTE[byte_at(data, quote, end)])
    if byte == ord("-"):
        is_broken = IS_BLANK[following] and at > start + 1 and MAY_BE_LETTER[data[at - 1]]
        return signs.SUBTITLE_CUE * reads(data, at, end, ARROW) | signs.BROKEN_WORD * is_broken
    if byte == ord("%"):
        return signs.PERCENT_ENCODED * (HEX_VALUES[following] >= 2 and HEX_VALUES[byte_at(data, at + 2, end)] >= 0)
    if byte == ord("$"):
        return signs.FORUM_TAG * reads(data, at + 1, end, LATEX)
    if byte == ord("["):
        is_citation = IS_DIGIT[following] and at > start and PRECEDES_CITATION[data[at - 1]]
        return signs.FORUM_TAG * (following == ord("/")) | signs.CITATION * is_citation
    if byte == ord("<"):
        return signs_after_bracket(data, at + 1, end)
    if byte == ord("]"):
        target = skip_byte(data, at + 2, end, ord("."))
        return signs.LINK * (
            following == ord("(") and (byte_at(data, target, end) == ord("/") or reads(data, target, end, HTTP))
        )
    if byte == ord("&"):
        after = at + 1
        while IS_LETTER[byte_at(data, after, end)] or IS_DIGIT[byte_at(data, after, end)]:
            after += 1
        return signs.ENTITY * (following == ord("#") or (after > at + 2 and byte_at(data, after, end) == ord(";")))
    if byte == ord("\t"):
        return signs.SWALLOWED_ESCAPE * (reads(data, at + 1, end, IMES) or reads(data, at + 1, end, EXT))
    if byte in (0x08, 0x0C):
        return signs.SWALLOWED_ESCAPE * IS_LETTER[following]
    return signs.TERMINAL_CODE * (byte == 0x1B)


@helper
def may_be_garbled(data: Array, lead: int, at: int, end: int) -> bool:
    """Whether `mojibake.SURE_SIGN` may match at the character `lead`, which stands before `at`."""
    following = byte_at(data, at, end)
    if following < 0x80:
        return lead == 0xC2 and following == ord(" ")
    code, size = character_at(data, at)
    is_continued = code == 0xFFFD or (code < len(IS_CONTINUATION) and IS_CONTINUATION[code])
    return is_continued and (lead <= 0xC5 or lead == 0xE2 or byte_at(data, at + size, end) >= 0x80)


@helper
def may_be_sign(byte: int, second: int, third: int) -> bool:
    """Whether a byte may start a sign other than BACKSLASH. With no branch in it, a loop over it is vectorized."""
    is_margin = (second == ord("\t")) | (second == ord("|")) | (second == ord(":")) | (second == 0xE2)
    is_margin |= (second == ord(" ")) | (second == ord("-"))
    is_ascii_sign = (
        (byte >= ord("0")) & (byte <= ord("9")) & is_margin
        | (byte == ord("-")) & ((second <= ord(" ")) | (third == ord(">")))
        | (byte == ord("$")) & (second == ord("l"))
        | (byte == ord("%")) & (second >= ord("2"))
        | (byte == ord("[")) & (second >= ord("/")) & (second <= ord("9"))
        | (byte == ord("=")) & (second >= ord("3")) & (second <= ord("F"))
        | ((byte == ord('"')) | (byte == ord("'")) | (byte == ord("\\"))) & (second == ord("\n"))
        | (byte == ord("]")) & (second == ord("("))
        | (byte == ord("\t")) & ((second == ord("i")) | (second == ord("e")))
        | (byte == ord("<")) | (byte == ord("&")) | (byte == 0x08) | (byte == 0x0C) | (byte == 0x1B)
    )  # fmt: skip
    # Most Latin, Cyrillic, Han and Hangul letters, and most punctuation, are no sign.
    is_plain = (
        (byte == 0xC3) & (second != 0x82) & (third < 0x80)
        | (byte >= 0xC4) & (byte <= 0xCB) | (byte == 0xD0) | (byte == 0xD1)
        | (byte >= 0xE4) & (byte <= 0xE9) | (byte == 0xEB) | (byte == 0xEC)
        | (byte == 0xE2) & (second == 0x80) & (third > 0x90)
        | (byte == 0xE3) & (second == 0x80) & (third < 0xA0)
        | (byte == 0xEF) & (second == 0xBC)
    )  # fmt: skip
    return is_ascii_sign | (byte >= 0xC0) & (is_plain ^ True)


@helper
def mark_bytes(data: Array, marks: Array) -> None:
    """Sets `marks` [bytes] to 1 where a byte `may_be_sign`, and to HAS_BACKSLASH at a backslash."""
    for index in range(len(data) - 2):
        at = np.uint64(index)
        is_marked = may_be_sign(data[at], data[at + np.uint64(1)], data[at + np.uint64(2)])
        marks[at] = np.uint8(is_marked) | np.uint8(HAS_BACKSLASH * (data[at] == ord("\\")))
    for index in range(max(len(data) - 2, 0), len(data)):
        is_marked = may_be_sign(data[index], byte_at(data, index + 1, len(data)), 0)
        marks[index] = np.uint8(is_marked) | np.uint8(HAS_BACKSLASH * (data[index] == ord("\\")))


@helper
def next_mark(marks: Array, at: int, end: int, bits: int) -> int:
    """The first byte from `at` on whose mark has one of these bits, or else `end`."""
    while at + 8 <= end:
        found = word_at(marks, at) & bits * EACH_BYTE
        if found:
            return at + (trailing_zeros(found) >> 3)
        at += 8
    while at < end and not marks[np.uint64(at)] & bits:
        at += 1
    return at


@helper
def signs_of_character(data: Array, at: int, end: int, may_compose: Array, is_page_used: Array) -> int:
    """The signs that the character at `at`, which is not ASCII, gives."""
    code, size = character_at(data, at)
    entry = min(code, TABLE_SIZE - 1)
    is_page_used[entry // PAGE_SIZE] = True
    if 0xC2 <= code <= 0xF4:
        return signs.GARBLED * may_be_garbled(data, code, at + size, end)
    if 0xBC <= code <= 0xBE or 0x2150 <= code <= 0x215E:
        return signs.FRACTION
    if 0xFB00 <= code <= 0xFB04:
        return signs.LIGATURE
    return signs.BROKEN_WORD if code in (0xAD, 0x2010) else signs.DECOMPOSED * may_compose[entry]


@kernel
def find_signs(data: Array, offsets: Array, may_compose: Array, is_page_used: Array) -> Array:
    """[texts]: the `signs` of each text. The last two arguments are those of `FoldTable`."""
    found = np.empty(len(offsets) - 1, np.int64)
    marks = np.empty(len(data), np.uint8)
    mark_bytes(data, marks)
    for text in range(len(found)):
        start = offsets[text]
        end = offsets[text + 1]
        bits = 0
        at = next_mark(marks, start, end, 1 | HAS_BACKSLASH)
        while at < end:
            if data[at] < 0x80:
                bits |= signs_of_ascii(data, at, start, end)
            else:
                bits |= signs_of_character(data, at, end, may_compose, is_page_used)
            at = next_mark(marks, at + 1, end, 1 if bits & signs.BACKSLASH else 1 | HAS_BACKSLASH)
        found[text] = bits
    return found


# LaTeX's commands are found in a hash table of their names, with linear probing.
NUM_SLOTS = 2048
NAME_MULTIPLIER = 1_000_003
NAME_MASK = (1 << 62) - 1


def name_hash(name: str) -> int:
    total = 0
    for byte in name.encode():
        total = (total * NAME_MULTIPLIER + byte) & NAME_MASK
    return total


def command_table() -> tuple[Array, Array, Array]:
    """By slot: a name's hash or 0, the `packed` text that it prints or -1, and whether its argument is unprinted."""
    hashes = np.zeros(NUM_SLOTS, np.int64)
    printed = np.full(NUM_SLOTS, -1)
    takes_argument = np.zeros(NUM_SLOTS, bool)
    for name in [*latex.PRINTED, *latex.UNPRINTED_NAMES.split()]:
        slot = name_hash(name) % NUM_SLOTS
        while hashes[slot]:
            slot = (slot + 1) % NUM_SLOTS
        hashes[slot] = name_hash(name)
        printed[slot] = packed(f" {latex.PRINTED[name]} ") if name in latex.PRINTED else -1
        takes_argument[slot] = name not in latex.PRINTED
    return hashes, printed, takes_argument


NAME_HASHES, PRINTED, TAKES_ARGUMENT = command_table()
NE, TO, TAN, BEGIN, HSPACE, VSPACE = map(name_hash, ("ne", "to", "tan", "begin", "hspace", "vspace"))


@helper
def command_at(data: Array, at: int, end: int) -> tuple[int, int]:
    """The slot of the name that the letters from `at` on spell, or an empty slot; and where they end."""
    total = 0
    while at < end and IS_LETTER[data[np.uint64(at)]]:
        total = (total * NAME_MULTIPLIER + data[np.uint64(at)]) & NAME_MASK
        at += 1
    slot = total % NUM_SLOTS
    while NAME_HASHES[slot] and NAME_HASHES[slot] != total:
        slot = (slot + 1) % NUM_SLOTS
    return slot, at


@helper
def is_printed_name(data: Array, slot: int, after: int, end: int) -> bool:
    """Whether `latex.NAME` matches the result of `command_at`."""
    name = NAME_HASHES[slot]
    if name in (NE, TO, TAN):
        has_space = byte_at(data, after, end) == ord(" ")
        if ENDS_VARIABLE[byte_at(data, after, end)] or (has_space and byte_at(data, after + 1, end) == ord("=")):
            return False
        small_letters = 0
        for index in range(1, 4):
            small_letters += ord("a") <= byte_at(data, after + index, end) <= ord("z")
        return not (name == TAN and has_space and small_letters == 3)
    return PRINTED[slot] >= 0


@helper
def unprinted_argument_end(data: Array, slot: int, at: int, end: int) -> int:
    """Where `latex.UNPRINTED_ARGUMENT` ends for the result of `command_at`, or 0 if it does not match."""
    name = NAME_HASHES[slot]
    if name in (HSPACE, VSPACE) and byte_at(data, at, end) == ord("*"):
        at += 1
    if not TAKES_ARGUMENT[slot] or byte_at(data, at, end) != ord("{"):
        return 0
    close = at + 1
    for _ in range(40):
        byte = byte_at(data, close, end)
        code, size = (byte, 1) if byte < 0x80 else character_at(data, close)
        if close == end or code == ord("{") or code == ord("}") or IS_SPACE[min(code, len(IS_SPACE) - 1)]:
            break
        close += size
    if byte_at(data, close, end) != ord("}"):
        return 0
    if name == BEGIN and (reads(data, at, end, ARRAY) or (close == at + 8 and reads(data, at + 1, end, TABULAR))):
        columns = close + 1
        is_aligned = byte_at(data, columns, end) == ord("[") and byte_at(data, columns + 2, end) == ord("]")
        if is_aligned and IS_ROW_ALIGNMENT[data[columns + 1]]:
            columns += 3
        columns_end = skip(data, columns + 1, min(end, columns + 81), IS_COLUMN_TYPE)
        if byte_at(data, columns, end) == ord("{") and byte_at(data, columns_end, end) == ord("}"):
            return columns_end + 1
    return close + 1


@helper
def put_command(data: Array, at: int, end: int, out: Array, size: int) -> tuple[int, int]:
    """Writes what the command after the backslashes before `at` prints. Returns its end, or 0, and the new size."""
    slot, after = command_at(data, at, end)
    text = ord(" ")
    if is_printed_name(data, slot, after, end):
        text = PRINTED[slot]
    else:
        after = unprinted_argument_end(data, slot, after, end)
    while after and text:
        out[size] = text & 0xFF
        text >>= 8
        size += 1
    return after, size


@helper
def hex_at(data: Array, at: int, end: int, digits: int) -> int:
    """The value of so many hexadecimal digits, or a negative number."""
    value = 0
    for index in range(digits):
        value = value << 4 | HEX_VALUES[byte_at(data, at + index, end)]
    return value


@helper
def escaped_byte_at(data: Array, at: int, end: int) -> int:
    """The value of `x` and two digits, of which the first is no capital; or a negative number."""
    is_byte = byte_at(data, at, end) == ord("x") and not ord("A") <= byte_at(data, at + 1, end) <= ord("F")
    return hex_at(data, at + 1, end, 2) if is_byte else -1


@helper
def put_escaped_bytes(data: Array, at: int, end: int, out: Array, size: int) -> tuple[int, int]:
    """As `put_command`, for `escapes.UTF_8`."""
    lead = escaped_byte_at(data, at, end)
    if not 0xC0 <= lead <= 0xF4:
        return 0, size
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    code = lead & 0x7F >> length
    after = at + 3
    for _ in range(length - 1):
        next_byte = skip_byte(data, after, end, ord("\\"))
        byte = escaped_byte_at(data, next_byte, end)
        if next_byte == after or not 0x80 <= byte <= 0xBF:
            return 0, size
        code = code << 6 | byte & 0x3F
        after = next_byte + 3
    lowest = 0x80 if length == 2 else 0x800 if length == 3 else 0x10000
    is_valid = lowest <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    for _ in range(1 if is_valid else length):
        size = put_character(out, size, code if is_valid else 0xFFFD)
    return after, size


@helper
def put_escape(data: Array, at: int, end: int, out: Array, size: int) -> tuple[int, int]:
    """As `put_command`, for `escapes.BACKSLASH_ESCAPE`."""
    letter = byte_at(data, at, end)
    if ESCAPED_BYTES[letter]:
        slot, after = command_at(data, at, end)
        if is_printed_name(data, slot, after, end):
            return 0, size
        out[size] = ESCAPED_BYTES[letter]
        return at + 1, size + 1
    after, size = put_escaped_bytes(data, at, end, out, size)
    digits = 4 if letter == ord("u") else 8 if letter == ord("U") else 2 if letter == ord("x") else 0
    code = hex_at(data, at + 1, end, digits)
    if after or not digits or not 0 <= code <= 0xFFFFF:
        return after, size
    after = at + 1 + digits
    if digits == 4 and 0xD800 <= code <= 0xDBFF:
        second = skip_byte(data, after, end, ord("\\"))
        low = hex_at(data, second + 1, end, 4)
        if second > after and byte_at(data, second, end) == ord("u") and 0xDC00 <= low <= 0xDFFF:
            code = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF)
            after = second + 5
    return after, put_character(out, size, 0xFFFD if 0xD800 <= code <= 0xDFFF else code)


@helper
def copy_until(stop: int, data: Array, at: int, end: int, out: Array, size: int) -> tuple[int, int]:
    """Copies bytes up to the first `stop`, eight at a time where it can. Returns where that is, and the new size."""
    while at + 8 <= end:
        word = word_at(data, at)
        for index in range(8):
            out[np.uint64(size) + np.uint64(index)] = word >> 8 * index
        # The lowest bit of `stops` is the high bit of the first byte that equals `stop`.
        differences = word ^ stop * EACH_BYTE
        stops = (differences - EACH_BYTE) & ~differences & HIGH_BITS
        if stops:
            before = trailing_zeros(stops) >> 3
            return at + before, size + before
        at += 8
        size += 8
    while at < end and data[np.uint64(at)] != stop:
        out[np.uint64(size)] = data[np.uint64(at)]
        at += 1
        size += 1
    return at, size


@kernel
def replace_backslashes(data: Array, offsets: Array, of_latex: bool) -> tuple[Array, Array, Array]:
    """The texts without one layer of backslash escapes, or without LaTeX's commands; and which changed [texts]."""
    out = np.empty(2 * (offsets[-1] - offsets[0]), np.uint8)
    out_offsets = np.empty(len(offsets), np.int64)
    is_changed = np.empty(len(offsets) - 1, np.bool_)
    size = 0
    for text in range(len(offsets) - 1):
        out_offsets[text] = size
        is_changed[text] = False
        at = offsets[text]
        end = offsets[text + 1]
        while at < end:
            at, size = copy_until(ord("\\"), data, at, end, out, size)
            if at == end:
                break
            name = skip_byte(data, at, end, ord("\\"))
            after, size = (
                put_command(data, name, end, out, size) if of_latex else put_escape(data, name, end, out, size)
            )
            if after:
                is_changed[text] = True
            else:
                size = copy_bytes(data, at, name, out, size)
            at = max(after, name)
    out_offsets[-1] = size
    return out[:size], out_offsets, is_changed


@kernel
def lines_with_local_signs(data: Array, offsets: Array, margin: int) -> Array:
    """[slices, 3]: the text, first byte and end of each stretch of lines with one of the LOCAL_SIGNS, and of `margin`
    characters around it. Stretches that would overlap are one."""
    marks = np.empty(len(data), np.uint8)
    mark_bytes(data, marks)
    slices = np.empty((len(offsets) + (offsets[-1] - offsets[0]) // max(margin, 1), 3), np.int64)
    count = 0
    for text in range(len(offsets) - 1):
        end = offsets[text + 1]
        at = offsets[text]
        covered = at
        while at < end:
            if not signs_of_ascii(data, at, offsets[text], end) & LOCAL_SIGNS:
                at = next_mark(marks, at + 1, end, 1 | HAS_BACKSLASH)
                continue
            first = at
            while first > covered and data[first] != ord("\n"):
                first -= 1
            while at < end and data[at] != ord("\n"):
                at += 1
            before = 0
            while first > covered and before < margin:
                first -= 1
                before += data[first] & 0xC0 != 0x80
            last = at
            after = 0
            while last < end and (after < margin or data[last] & 0xC0 == 0x80):
                after += data[last] & 0xC0 != 0x80
                last += 1
            if first > covered or covered == offsets[text]:
                slices[count, 0] = text
                slices[count, 1] = first
                count += 1
            slices[count - 1, 2] = covered = last
    return slices[:count]


@kernel
def join_broken_words(data: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """The texts without each hyphen and white space that has two letters on each side; and which changed [texts]."""
    out = np.empty(offsets[-1] - offsets[0], np.uint8)
    out_offsets = np.empty(len(offsets), np.int64)
    is_changed = np.empty(len(offsets) - 1, np.bool_)
    size = 0
    for text in range(len(offsets) - 1):
        out_offsets[text] = size
        is_changed[text] = False
        at = offsets[text]
        end = offsets[text + 1]
        while at < end:
            byte = data[np.uint64(at)]
            if byte == ord("-") or byte == 0xC2 or byte == 0xE2:
                code, length = (ord("-"), 1) if byte == ord("-") else character_at(data, at)
                if (code == ord("-") or code == 0xAD or code == 0x2010) and at >= offsets[text] + 2:
                    rest = skip(data, at + length, end, IS_BLANK)
                    follows_letters = MAY_BE_LETTER[data[at - 2]] and MAY_BE_LETTER[data[at - 1]]
                    if follows_letters and rest > at + length and skip(data, rest, end, MAY_BE_LETTER) >= rest + 2:
                        is_changed[text] = True
                        at = rest
                        continue
            out[np.uint64(size)] = byte
            size += 1
            at += 1
    out_offsets[-1] = size
    return out[:size], out_offsets, is_changed
