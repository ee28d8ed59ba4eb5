"""Whether a solution goes on, after its final answer, to a different one that it does not mark.

A correction can be worded in any way, so the value on which the text ends decides. Another value there makes the answer
ambiguous, unless the words show that it belongs to a check or an aside.
"""

import re
from dataclasses import dataclass

from data_prep.answers.comparing import same_answer
from data_prep.answers.finding import StatedAnswer
from data_prep.answers.number_words import SMALL
from data_prep.answers.reading import main_statement


def any_of(english: str, other: str) -> re.Pattern[str]:
    """A pattern for whole English words, or for signs and Chinese words, which no space sets apart."""
    return re.compile(rf"\b(?:{english})\b|{other}", re.IGNORECASE)


NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|\[asy\].*?(?:\[/asy\]|\Z)|https?://\S+|^ *\d+[.)] ", re.DOTALL | re.MULTILINE)
NEXT_PROBLEM = re.compile(r"^\W*(?:Q|Question|Problem)(?: \d+)?\W*:", re.MULTILINE)
FORMULA = (
    r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]|\\\(.{1,400}?\\\)|\\begin\{.{1,800}?\\end\{[a-z*]+\}"
    # A dollar sign before a price opens no formula.
    r"|(?<!\\)\$(?![\d,.]+ [a-z]{2})(?:\\.|[^$\n\\]){1,400}\$(?!\d)"
)
NUMBER = r"(?<![A-Za-z\d_^.])(?:(?<![\w)])[-−])?\d+(?:[.,/:]\d+)*%?"
SENTENCE = re.compile(rf"(?:{FORMULA}|[^.!?。！？\n]|\.(?=\S)(?!\*))+", re.DOTALL)
VALUE = re.compile(rf"(?P<formula>{FORMULA})|{NUMBER}|(?P<words>\b(?:{SMALL}|no solutions?))", re.DOTALL)
CHOICE = re.compile(r"(?<![A-Za-z\\])(?:[B-H]|A(?! [a-z]{3}))(?![A-Za-z'’])")
LONE_CHOICE = re.compile(r"\W*(?:text\w*\W+)?[A-H]\W*")
REJECTS_AN_OPTION = re.compile(r"wrong|incorrect|\bnot\b|n['’]t|错")
DELIMITERS = re.compile(r"\\(?:begin|end)\{[a-z*]+\}|\\[][()]|(?<!\\)\$")
RESULT_BEFORE = re.compile(
    r"(?:\b(?:is|are|be|it|gets?|got|gives?|giving|makes?|making|leaves?|leaving|yields?|becomes?|equals?|so|total"
    r"|(?:comes?|up|down) to|go with|pick|choose)|['’]s|[=→是为得选]|\*\*)"
    r"(?: (?:us|really|actually|just|only|now|then|in fact|option|choice))*[ :：$(*]*\Z",
    re.IGNORECASE,
)
RESULT_AFTER = re.compile(r"[ )*]*is (?:the )?(?:correct|right|answer)\b")
NO_RESULT_BEFORE = re.compile(
    r"(?:\b(?:not|instead of|rather than|step|part|case|method|solution|equation|figure|problem|grade|confidence)"
    r"|不是)[ :$(*]*\Z",
    re.IGNORECASE,
)
NO_RESULT_AFTER = re.compile(r"[ )*]*(?:is not|isn['’]t)\b")
ALTERNATIVE = re.compile(rf"[\s$,(]*(?:\\\))?[\s,(]*(?:or|and|或) *\$?({NUMBER})\$?(?= *(?:[.)。]|if\b|\Z))")
"""A bare value that is joined to the answer, as in "\\boxed{2} or 5"."""

CORRECTION = any_of(
    r"mistaken?|wrong|incorrect|oops|sorry|apolog\w+|forg[eo]t\w*|missed|mis(?:read|count\w+|calculat\w+)|overlooked"
    r"|instead|or rather|correct(?:ion|ed|ing)|edit|update|revis\w+|scratch that|second thought|on reflection"
    r"|re(?:count|read|consider)\w*"
    r"|should (?:be|have)|the (?:correct|true|actual|right (?:answer|value|one))|fails?"
    r"|(?:does not|doesn['’]t) (?:match|work|hold|satisfy)|is not \d+",
    "不对|错|更正|应该是|应为|漏|忘|[少多]算",
)
DOUBT = any_of(
    r"(?-i:But|Actually)|however|wait|hmm+|hold on|hang on|no(?=[,.!])",
    r"\A[^.]{0,30}\b(?:but|actually)\b|但|等等|等一下|不过|其实",
)
"""Further on, a "but" inside a sentence is only a part of some argument."""
CONFIRMATION = any_of(
    r"(?:is|are|was) (?:indeed )?(?:correct|right|true)|checks out|match(?:es|ing)?|as (?:required|expected|desired)"
    r"|confirm\w*|yes|indeed|satisf\w+|holds|works(?! out)|consistent|agrees?",
    "[✓✔✅]|符合|正确|成立",
)
DIGRESSION = any_of(
    r"check\w*|verif\w+|substitut\w+|plug\w*|explanation|reasoning|proof|here['’]s (?:why|how)|note|notice|remarks?"
    r"|alternat\w+|solution|example|instance|they are|by the way|(?:might|could|can) also",
    r"验[证算]|检验|解析|注|(?-i:\bOR\b)",
)
"""From one of these words on, values are steps of a check or of an explanation, up to a sentence that concludes."""
CONCLUSION = re.compile(r"\W*(?:(?:So|Thus|Hence|Therefore)\b|所以|因此)")
ASIDE = any_of(
    r"if|would|when|whenever|for (?:all|any|every)|approximately|about|roughly|that is|equivalent\w*|in other words"
    r"|written|expressed|because|since|occurs|achieved|attained",
    r"≈|\\approx|i\.e\.|约|即|如果|当",
)
"""A sentence with one of these words gives a condition, a reason, or the answer in another form."""
PLAIN_RESULT = re.compile(
    r"(?:\bthe (?:answer|total|count|result|sum) is|\bwe get|\bmust be|, so) [$*]*-?\d[\d./]*[$*]*(?: [a-z ]+)?\Z"
)
"""A sentence that ends like this gives a result, whatever reason or condition it begins with."""
NEARBY_CHARACTERS = 200
"""How far a word of correction reaches, and how soon after the answer a PLAIN_RESULT must come."""
LAST_CHARACTERS = 2000
"""How much of a long text after the answer is read."""


@dataclass(frozen=True)
class Mention:
    """A value in a sentence."""

    value: str
    is_stated: bool
    """Whether it stands as a result does, as in "that makes 14"."""


def mentions_in(sentence: str, is_choice: bool, is_doubted: bool) -> list[Mention]:
    """The sentence's values, in order. A number word or a formula without digits counts only as a result in doubt."""
    mentions = []
    for match in (CHOICE if is_choice else VALUE).finditer(sentence):
        before = sentence[max(match.start() - 40, 0) : match.start()]
        is_stated = bool(RESULT_BEFORE.search(before) or RESULT_AFTER.match(sentence, match.end()))
        value = match[0]
        if match.lastgroup == "formula":
            _, equals, right_side = DELIMITERS.sub("", value).replace(r"\equiv", "=").rpartition("=")
            value = right_side.partition(r"\pmod")[0].strip(" \n.,&")
            is_stated = is_stated or bool(equals)
        counts = is_choice or re.search(r"\d", value) or (is_stated and is_doubted)
        if counts and not (NO_RESULT_BEFORE.search(before) or NO_RESULT_AFTER.match(sentence, match.end())):
            mentions.append(Mention(value, is_stated))
    return mentions


def restates(value: str, answer: str) -> bool:
    """Whether the value is the answer, or one of the numbers that it lists."""
    answer = main_statement(answer)
    listed = re.findall(NUMBER, answer) if re.search(r", | (?i:and|or) |=", answer) else []
    return value in listed or same_answer(f"${value}$", answer)


def is_beside_the_answer(sentence: re.Match[str], last: Mention, answer: StatedAnswer) -> bool:
    """Whether a sentence's last value is no rival to the answer, in a text that has no word of correction so far."""
    text = sentence[0]
    so_far = sentence.string[: sentence.end()]
    if ASIDE.search(text) and not last.is_stated:
        return True
    if DOUBT.search(so_far) or (PLAIN_RESULT.search(text) and sentence.start() < NEARBY_CHARACTERS):
        return False
    is_in_answers_sentence = sentence.start() == 0 and not answer.ends_sentence
    is_digression = DIGRESSION.search(so_far) and not CONCLUSION.match(text)
    if is_in_answers_sentence or is_digression or ASIDE.search(text) or text.lstrip().startswith("("):
        return True
    is_new = not last.value.isalpha() and last.value not in re.findall(NUMBER, answer.text_before)
    return not (last.is_stated or is_new)


def later_answer(answer: StatedAnswer) -> str | None:
    """The different value on which the text ends after giving its answer, or None."""
    after = NOT_PROSE.sub("\n", NEXT_PROBLEM.split(answer.text_after, maxsplit=1)[0])[-LAST_CHARACTERS:]
    if alternative := ALTERNATIVE.match(after):
        is_rounded = "." in alternative[1] and re.search(r"[\\/√π]", answer.value)
        if not (is_rounded or restates(alternative[1], answer.value)):
            return alternative[1]
    is_choice = bool(LONE_CHOICE.fullmatch(main_statement(answer.value)))
    for sentence in reversed(list(SENTENCE.finditer(after))):
        text = sentence[0]
        # A long explanation may hold such a word by chance, so it bears only on the values near it.
        is_corrected = bool(CORRECTION.search(after, sentence.start() - NEARBY_CHARACTERS, sentence.end()))
        is_doubted = is_corrected or bool(DOUBT.search(after, 0, sentence.end()))
        if not (mentions := mentions_in(text, is_choice, is_doubted)):
            continue
        stated = [mention for mention in mentions if mention.is_stated]
        last = (stated or mentions)[-1]
        candidates = [last] if stated or is_doubted else [last, *mentions[:2]]
        if any(restates(mention.value, answer.value) for mention in candidates):
            return None
        if is_choice and not last.is_stated and REJECTS_AN_OPTION.search(text):
            continue
        if is_corrected or RESULT_AFTER.match(text.rpartition(last.value)[2]):
            return last.value
        if CONFIRMATION.search(after, sentence.start()):
            return None
        if not is_beside_the_answer(sentence, last, answer):
            return last.value
    return None
