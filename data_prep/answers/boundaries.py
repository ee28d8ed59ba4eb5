"""Whether a match in a text stands alone. Only what is listed here may touch it, so `CO` does not in "CO2"."""

import re
import unicodedata
from itertools import accumulate

from data_prep.answers.units import ONE_LETTER_UNITS, common_unit

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts that set no space between words."""
BREAK = rf"[\s—―…\u3001-\u3003\u3008-\u3011，；：！？（）、·{UNSPACED}]|--"
QUOTES = "\"'“”‘’«»„`"
OPENS = re.compile(rf"(?:\A|{BREAK}|<[a-z]+>)(?:[(\[{QUOTES}¿¡]|\*\*)*\Z")
CLOSES = re.compile(
    # A possessive, punctuation, and the marks of footnotes.
    rf"(?:['’]s)?(?:[.,;:!?)\]{QUOTES}]|\*\*|\[[\w ]+\])*(?:\Z|{BREAK}|</[a-z]+>)"
)
BEFORE_A_NUMBER = re.compile(r"(?:(?:\b[A-Z]{1,2})?[$€£¥]|\b(?:USD|EUR|GBP|RMB|AD|mid-)|\b\d\d?,)\Z")
"""A currency, an era, or the day of a date."""
AFTER_A_NUMBER = re.compile(r"[%％€]|°[CF]?|(?P<unit>[a-zA-Z]+)")
RANGE_BEFORE = re.compile(r"\d[\d.,]*%?[-–][$€£]?\Z")
RANGE_AFTER = re.compile(r"[-–][$€£]?\d+(?:[.,]\d+)*%?")
WORD_GOES_ON = re.compile(r" n['’]t\b| @-@ ")
"""How tokenized text, such as WikiText, writes "didn't" and "well-known"."""
PUNCTUATION = re.compile(
    rf"[.,;:?()\[\]{QUOTES}—―…，；：？（）、。·•・‧《》「」『』]"
    r"|(?<![\d)])[!！]|(?<=\w)(?: @-@ |[-‐‑–])(?=\w)|@[.,]@"
)
NAMED_SIGNS = re.compile(r"[$€£]|(?<=\d) ?%")
"""These may be spelled out, and are checked with their spellings."""
REACH = 40


def signs_in(text: str) -> list[tuple[int, str]]:
    """The text's characters that are no letter, digit, space or punctuation, each after how many letters."""
    text = unicodedata.normalize("NFKC", re.sub("[²³¹⁰-⁹]+", r"^\g<0>", text)).replace("−", "-").replace("♯", "#")
    text = NAMED_SIGNS.sub("", PUNCTUATION.sub("", re.sub(r"(?<=\w) [-–] (?=\w)", " ", text)))
    counts = accumulate(character.isalnum() for character in text)
    return [(count, sign) for count, sign in zip(counts, text, strict=True) if unicodedata.category(sign)[0] in "SP"]


def outer_marks(answer: str) -> tuple[str, str]:
    """What stands before the answer's first letter or digit, and after its last, without spaces."""
    places = [index for index, character in enumerate(answer) if unicodedata.category(character)[0] in "LNM"]
    return ("".join(answer[: places[0]].split()), "".join(answer[places[-1] + 1 :].split())) if places else ("", "")


def length_of_marks(marks: str, text: str) -> int:
    """How much of the text's start spells the first of these marks."""
    length = 0
    for mark in marks.replace("−", "-"):
        if not (match := re.compile(f" ?{'[-−]' if mark == '-' else re.escape(mark)}").match(text, length)):
            break
        length = match.end()
    return length


def with_outer_marks(answer: str, text: str, start: int, end: int) -> tuple[int, int]:
    """A span of letters and digits, widened by the marks that the answer has around them too, as the ++ of C++."""
    leading, trailing = outer_marks(answer)
    before = text[max(start - REACH, 0) : start]
    return start - length_of_marks(leading[::-1], before[::-1]), end + length_of_marks(
        trailing, text[end : end + REACH]
    )


def starts_alone(text: str, start: int) -> bool:
    """Whether a word starts there: after a break, and for a number also after its currency or a range's dash."""
    before = text[max(start - REACH, 0) : start]
    if text[start].isdigit() or text[start] in "$€£":
        before = BEFORE_A_NUMBER.sub("", RANGE_BEFORE.sub("", before))
    return bool(re.match(f"[{UNSPACED}]", text[start]) or (OPENS.search(before) and not before.endswith("@-@ ")))


def ends_alone(text: str, end: int) -> bool:
    """Whether a word ends there: before a break, and for a number also before its unit or the rest of a range."""
    if re.match(f"[{UNSPACED}]", text[end - 1]):
        return True
    if text[end - 1].isdigit() or text[end - 1] == "%":
        if rest := RANGE_AFTER.match(text, end):
            end = rest.end()
        sign = AFTER_A_NUMBER.match(text, end) if text[end - 1].isdigit() else None
        unit = sign["unit"] if sign else None
        # The s of "1990s" is no unit.
        if sign and (not unit or unit in ONE_LETTER_UNITS - {"s"} or (len(unit) > 1 and common_unit(unit))):
            end = sign.end()
    return bool(CLOSES.match(text, end) and not WORD_GOES_ON.match(text, end))


def stands_alone(answer: str, text: str, start: int, end: int) -> bool:
    """Whether text[start:end], which has the answer's letters and digits, has its signs too, and nothing touches it."""
    start, end = with_outer_marks(answer, text, start, end)
    return signs_in(answer) == signs_in(text[start:end]) and starts_alone(text, start) and ends_alone(text, end)
