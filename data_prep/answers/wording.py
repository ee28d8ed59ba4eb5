"""Whether the words beside the values of two final answers conflict, and which of them may be left out."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from data_prep.answers.number_words import DIGIT, TEEN
from data_prep.answers.units import POWER_WORDS, unit_of

FILLER = re.compile(
    "an?|the|and|or|of|in|on|at|by|to|for|from|with|as|per|each|every|so|thus|hence|therefore|then|finally|now"
    "|is|are|was|were|be|been|has|have|had|will|would|can|must|should|does|did|equals?|gets?|there|this|that"
    "|i|we|you|he|she|it|they|his|her|its|their|final|correct|answers?|results?|values?|number|amount"
    "|total|all|altogether|only|exactly|about|approximately|respectively|units?"
)
"""Words that do not say who or what an answer is about."""
RISE = r"increase[sd]?|rises?|rose|gain(?:s|ed)?|profits?|surplus|.*(?:增加|上升|盈利).*"
FALL = r"decrease[sd]?|falls?|fell|reduction|los(?:s|es|t)|deficit|.*(?:减少|下降|亏损).*"
SYNONYMS = [
    re.compile(spellings)
    for spellings in (
        RISE,
        FALL,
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
COPULA = re.compile("is|are|was|were|be|equals?|ist|est|es|é|è")
LEADS_TO_A_VALUE = re.compile(
    rf"{COPULA.pattern}|ha(?:s|ve|d)|gets?|so|thus|hence|therefore|then|finally|answers?|results?|total|yes|no"
    "|(?:min|max)(?:imum)?|and|or|equal to|(?:total|sum|profit|gain|loss|cost|price|value|average|increase|decrease) of"
    "|by|at|in|on|for|.*[是为了得有共]"
)
"""What may stand just before a value, and leaves it as it is."""
VERB = re.compile(r"[a-z]+(?:s|ed)|will|can|must|paid|made|spent|sold|bought|ate|got|won|lost|took|ran|read|need")
HEDGE = re.compile("the|an?|only|exactly|about|approximately|now")
COUNTED = re.compile(
    rf"(?!(?:{DIGIT}|{TEEN}|sixe|(?:twen|thir|for|fif|six|seven|eigh|nine)tie|dozen|hundred|thousand|time|radical|root|log|perhap|wa|i|ha)s$)"
    r"(?!\w*(?:ths|ss|us|ions)$)[a-z]+s|(?:solut|opt|quest|sect|combinat|permutat|posit|operat|l)ions"
    r"|people|children|men|women|sheep|fish|teeth|mice|left|remain(?:ing)?|old|long|tall|wide|high|away|apart|st|nd|rd|th"
    r"|[个只本人名种次条张件岁倍度辆棵块支位页道份台朵年月日].?"
)
"""What a value may count: a plural that is no number itself, or a Chinese measure word."""


def changes_value_before(words: Sequence[str]) -> bool:
    """Whether the words before a value may make it another, as in "the sine of 5". Those of "Ann earns 5" do not."""
    words = [word for word in words if not HEDGE.fullmatch(word)]
    if not words or any(LEADS_TO_A_VALUE.fullmatch(" ".join(words[-count:])) for count in (1, 2)):
        return words[-1:] == ["by"] and words[-2:-1] in (["divided"], ["multiplied"], ["divisible"])
    is_clause = len(words) > 1 and not any(map(COPULA.fullmatch, words))
    return not (is_clause and words[-1] not in ("of", "to", "from") and any(map(VERB.fullmatch, words[1:])))


def changes_value_after(words: Sequence[str]) -> bool:
    """Whether the words after a value may make it another, as in "5 doubled". Those of "5 green apples" do not."""

    def is_known(word: str) -> bool:
        is_direction = any(synonyms.fullmatch(word) for synonyms in SYNONYMS[:-2])
        return bool(is_direction or COUNTED.fullmatch(word) or not content_words([word]))

    words = [word if unit_of(word) else word.lower() for word in words]
    verb = next((index for index, word in enumerate(words) if COPULA.fullmatch(word)), len(words))
    nouns = list(takewhile(lambda word: not FILLER.fullmatch(word), words))
    is_rate = words[:1] in (["each"], ["every"], ["per"])
    has_participle = any(re.fullmatch("[a-z]{3,}ed", word) for word in nouns)
    says_what_is_counted = not nouns or (is_known(nouns[-1]) and not has_participle)
    # Without a noun, or after "or", any further word may be another answer.
    rest = words[words.index("or") :] if "or" in words else words[verb:] if nouns or is_rate else words
    return not (says_what_is_counted and all(map(is_known, rest)))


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
