"""Whether the words beside the values of two final answers conflict."""

import re
from collections.abc import Iterable

from data_prep.answers.units import POWER_WORDS, unit_of

FILLER = re.compile(
    "an?|the|and|or|of|in|on|at|by|to|for|from|with|as|per|each|every|so|thus|hence|therefore|then|finally|now"
    "|is|are|was|were|be|been|has|have|had|will|would|can|must|should|does|did|equals?|gets?|there|this|that"
    "|i|we|you|he|she|it|they|his|her|its|their|final|correct|answers?|results?|values?|number|amount"
    "|total|all|altogether|only|exactly|about|approximately|respectively|units?"
)
"""Words that do not say who or what an answer is about."""
SYNONYMS = [
    re.compile(spellings)
    for spellings in (
        r"increase[sd]?|rises?|rose|gain(?:s|ed)?|profits?|surplus|.*(?:增加|上升|盈利).*",
        r"decrease[sd]?|falls?|fell|reduction|los(?:s|es|t)|deficit|.*(?:减少|下降|亏损).*",
        "larger|greater|bigger|higher",
        "smaller|lower",
        "max(?:imum)?|largest|greatest",
        "minimum|smallest|least",
        "up(?:wards?)?",
        "down(?:wards?)?",
        "left(?:wards?)?",
        "right(?:wards?)?",
        "(?:counter|anti)clockwise",
        "yes|true",
        "no|false",
    )
]
"""Each pattern matches words that count as one."""


def stem(word: str) -> str:
    """A rough stem, which a word shares with its plural and its possessive."""
    return re.sub("(?:ies|es|s|e|y)$", "", word.removesuffix("'s"))


def content_words(words: Iterable[str]) -> list[str]:
    """The distinct words that are no filler and no unit, in order, with one spelling for each stem or meaning."""
    spellings = (
        next((synonyms.pattern for synonyms in SYNONYMS if synonyms.fullmatch(word)), stem(word))
        for word in words
        if not (FILLER.fullmatch(word) or unit_of(word) or word in POWER_WORDS)
    )
    return list(dict.fromkeys(spellings))


def words_conflict(given: Iterable[str], reference: Iterable[str]) -> bool:
    """Whether each answer has a content word that the other lacks. Like a unit, a word may be left out, not changed."""
    given_words = set(content_words(given))
    reference_words = set(content_words(reference))
    return bool(given_words - reference_words and reference_words - given_words)


def same_word_order(given: Iterable[str], reference: Iterable[str]) -> bool:
    """Whether the content words that both have come in the same order. "Ann owes Bob" is not "Bob owes Ann"."""
    given_words = content_words(given)
    reference_words = content_words(reference)
    shared = [word for word in given_words if word in reference_words]
    return shared == [word for word in reference_words if word in given_words]
