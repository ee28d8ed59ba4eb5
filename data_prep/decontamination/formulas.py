"""Short questions that are mostly a formula. They have too few words to go by, so their operators must match too."""

import re
import unicodedata

from data_prep.text.characters import fold_case

OPERATORS = "-+±∓×=≠≈≡<>≤≥√^!%|∞∑∏∫∠⌊⌋⌈⌉∈∪∩…"
"""Without the slash and brackets, which one spelling of a fraction or a root has and another lacks."""
SYNONYMS = {
    "−": "-", "–": "-", "·": "×", "⋅": "×", "∙": "×", "*": "×", "∗": "×", "<=": "≤", "⩽": "≤", ">=": "≥", "⩾": "≥",
    "...": "…", "⋯": "…", "∣": "|",
}  # fmt: skip
SYNONYM = re.compile("|".join(map(re.escape, SYNONYMS)))
SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁾ⁱⁿˣʸᵃᵇᵏᵐ]+")
UNPRINTED = re.compile(r"(?<=\d)(?:,\\!|\{,\}|,)(?=\d{3}(?!\d))|\\[!,;:]|\^(?=[\s{]*[°'])|\*\*")
"""A separator of thousands, a space of LaTeX, the `^` that raises a degree sign, and Markdown's bold."""
TOKEN = re.compile(rf"\d+(?:\.\d+)?|[^\W\d_]|[{re.escape(OPERATORS)}]")
NOT_AN_OPERATOR = re.compile(r"(?<=[^\W\d]{2})[-–!]|\.\.\.|…")
"""A hyphen or an exclamation mark after a word, and an ellipsis."""
GOES_ON = re.compile(r"\d|[ })]*[-+−×·*/^] *[\w({√]")
"""What follows a formula that is only the start of a longer one."""
COMPACT_FRACTION = re.compile(r"(\\[dtc]?(?:frac|binom)) ?(\d) ?(\d)")
DECODED_COMPACT_FRACTION = re.compile(r"(?<=  \d)(?=\d)")
"""The place between two digits that stand right after a command which printed nothing, as in `\\frac12`."""


def with_braces(text: str) -> str:
    """The text with `\\frac{1}{2}` for `\\frac12`, which would be decoded as one number."""
    return COMPACT_FRACTION.sub(r"\1{\2}{\3}", text)


def tokens(text: str) -> list[str]:
    """The numbers, letters and operators of a text whose LaTeX was decoded, each in one spelling."""
    text = unicodedata.normalize("NFKC", SUPERSCRIPT.sub(r"^\g<0> ", UNPRINTED.sub("", text)))
    return TOKEN.findall(SYNONYM.sub(lambda match: SYNONYMS[match[0]], fold_case(text)))


def count_operators(question: str) -> int:
    """The number of operators in a question that has a word. A bare calculation could stand anywhere, and has 0."""
    if not re.search(r"[^\W\d_]{2}", question):
        return 0
    return question.count("/") + sum(token in OPERATORS for token in tokens(NOT_AN_OPERATOR.sub(" ", question)))


def goes_on(question: str, following: str) -> bool:
    """Whether the text `following` the question's last letter or digit makes it the start of a longer formula."""
    return "".join(tokens(question)[-1:]) not in OPERATORS and bool(GOES_ON.match(UNPRINTED.sub(" ", following)))


def has_its_formula(question: str, text: str, span: tuple[int, int]) -> bool:
    """Whether the text has the question's numbers and operators around `span`, where it has the question's letters."""
    start, end = span
    asked = " ".join(tokens(question)).rstrip("= ")
    around = text[max(start - len(question), 0) : end + len(question)]
    readings = (around, DECODED_COMPACT_FRACTION.sub(" ", around))
    return any(f" {asked} " in f" {' '.join(tokens(reading))} " for reading in readings)
