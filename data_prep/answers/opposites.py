"""Words beside a box that give its value the opposite sense to the reference's, as "a loss of" does to a profit."""

import re

from data_prep.answers.afterthoughts import SENTENCE
from data_prep.answers.finding import StatedAnswer
from data_prep.answers.wording import FALL, RISE

OPPOSITES = (
    (RISE, FALL),
    ("more|larger|greater|bigger|higher", "less|fewer|smaller|lower"),
    ("faster", "slower"),
    ("older", "younger"),
    ("longer|taller", "shorter"),
    ("later|after", "earlier|before|ago"),
    ("above", "below"),
    ("up(?:wards?)?", "down(?:wards?)?"),
    ("right(?:wards?)?", "left(?:wards?)?"),
    ("clockwise", "(?:counter|anti)clockwise"),
    ("north", "south"),
    ("east", "west"),
)
NO_DIRECTION = re.compile(r"\b(?:left|right)[- ](?:hand|side|angle|triangle|answer)")
REACH = 150
"""How many characters on each side of a box may belong to its sentence."""


def words_in(text: str) -> list[str]:
    """The text's words in lower case, without LaTeX's commands, such as `\\left`."""
    joined = re.sub(r"\b(counter|anti)[- ]", r"\1", text.lower())
    return re.findall(r"(?<![\\a-z])[a-z]+|[一-鿿]+", NO_DIRECTION.sub("", joined))


def sentence_of_box(answer: StatedAnswer) -> str:
    """The boxed value with the rest of its sentence."""
    before = re.split(r"[.!?]\s|[。！？]", answer.text_before[-REACH:])[-1]
    after = SENTENCE.match(answer.text_after[:REACH])
    return f"{before} {answer.value} {after[0] if after else ''}"


def opposite_word(answer: StatedAnswer, reference: str) -> str | None:
    """A word of a box's sentence that is the opposite of one of the reference's, which the sentence lacks, or None."""
    if answer.ends_sentence:
        # Its words are a part of its value, and have been compared.
        return None
    given_words = words_in(sentence_of_box(answer))
    reference_words = words_in(reference)
    for pair in OPPOSITES:
        for sense, opposite in (pair, pair[::-1]):
            is_missing = first_match(sense, reference_words) and not first_match(sense, given_words)
            if is_missing and (word := first_match(opposite, given_words)):
                return word
    return None


def first_match(pattern: str, words: list[str]) -> str | None:
    return next((word for word in words if re.fullmatch(pattern, word)), None)
