"""Whether it is clear that a solution's final answer is the one that it marks.

A correction can be worded in any way, so values decide: a second result of the answer's sort, beside it or after it,
leaves the answer unclear until the text states it again. Words decide only where a text gives no value.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from data_prep.answers.comparing import same_answer
from data_prep.answers.finding import SUPPOSITION, StatedAnswer
from data_prep.answers.number_words import SMALL, with_digits
from data_prep.answers.reading import QUALIFIERS, REASON, SENTENCE_END, TEXT, main_statement
from data_prep.answers.units import unit_of


def any_of(english: str, other: str) -> re.Pattern[str]:
    """A pattern for whole English words, or for signs and Chinese words, which no space sets apart."""
    return re.compile(rf"\b(?:{english})\b|{other}", re.IGNORECASE)


SKIPPED = re.compile(
    r"```output|```\w+.*?(?:```|\Z)|\[asy\].*?(?:\[/asy\]|\Z)|https?://\S+|^ *(?:\d+|[A-H])[.)] |</?[a-z_]+>"
    r"|\\pmod ?\{?\w+\}?|(?:Let me know|Feel free|Would you like)[^.!?\n]*",
    re.DOTALL | re.MULTILINE,
)
"""Code, drawings, labels and offers of more help. What a program printed is read."""
FORMULA = (
    r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]|\\\(.{1,400}?\\\)|\\begin\{.{1,800}?\\end\{[a-z*]+\}"
    # A dollar sign before a price opens no formula.
    r"|(?<!\\)\$(?![\d,.]+ [a-z]{2})(?:\\.|[^$\n\\]){1,400}\$(?!\d)"
)
NUMBER = r"(?<![A-Za-z\d_^.])(?:(?<![\w)])[-−])?\d+(?:[.,/:]\d+)*%?"
SENTENCE = re.compile(rf"(?:{FORMULA}|[^.!?。！？\n]|\.(?=\S)(?!\*)|!=)+", re.DOTALL)
STOP_IN_FORMULA = re.compile(r"([.,])\s*(\$\$?|\\[])]|\\end\{[a-z*]+\})")
END_OF_BOXS_FORMULA = re.compile(r"\A([^$\n]{0,60}?)(?<![ (])\$\$?(?!\d)|\A\s*(?:\$\$|\\[])]|\\end\{[a-z*]+\})")
VALUE = re.compile(rf"{FORMULA}|{NUMBER}|\b(?!one\b){SMALL}|\bno solutions?", re.DOTALL)
LETTERED_NOUNS = ("vitamin", "hepatitis", "influenza", "protein", "type", "group", "class", "point")
"""A letter after one of these is a part of a name, and no choice."""
CHOICE = re.compile(
    "".join(f"(?<!(?i:{noun}) )" for noun in LETTERED_NOUNS)
    + r"(?<![A-Za-z\\°])(?:[B-H]|A(?! [a-z]{3}))(?![A-Za-z'’]|[ -]cells?\b)"
)
LONE_CHOICE = re.compile(r"\W*(?:text\w*\W+)?[A-H]\W*")
WORD_SORTS = [
    re.compile(rf"\b(?:{words})\b(?! [a-z])", re.IGNORECASE)
    for words in ("yes|no", "true|false", "even|odd", "(?:mon|tues|wednes|thurs|fri|satur|sun)day")
]
DELIMITERS = re.compile(r"\\(?:begin|end)\{[a-z*]+\}|\\[][()]|(?<!\\)\$|\\q?quad|\\[ ,;]|\*\*")
VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")

NAME = r"(?<![a-zA-Z\d_\\^+*/-])(?P<{}>[a-zA-Z]|\\[a-z]+)(?:_\w|_\{{\w+\}}|[₁₂₃])? *= *"
TERM = r"[-−]?(?:[\d./]*\d|\\[dt]?frac(?:\{[^{}]*\}){2}|\d*\\sqrt\{\w+\}|\d*\\pi)"
JOINT = (
    r"(?:[\s,;(]*(?P<conjunction>\b(?:and|or|as well as|remainder)\b|[和或])(?: also| maybe| possibly| perhaps)?"
    r"|[,;\n])\s*(?:[-*•] )?"
)
LISTED_BEFORE = re.compile(
    rf"(?:{NAME.format('name')}|(?:\A|\b(?:are|is|be|either|between)\b:?|:|\d,) *)"
    rf"(?P<value>(?:{TERM} ?[-+] ?)?{TERM}|[A-H])(?P<unit> (?!and|or)[a-z]+)?{JOINT}(?:{NAME.format('own_name')})?\Z"
)
"""A value that stands in one list with the box that follows, as in "x = 2 and x = "."""
LISTED_AFTER = re.compile(
    rf"(?: (?!and|or)[a-z]+)? *{JOINT}(?:{NAME.format('name')})?(?P<value>(?:{TERM} ?[-+] ?)?{TERM}|[A-H])"
    r"(?P<unit> (?!and|or|if)[a-z]+)? *(?:[.,)。]|if\b|and\b|or\b|$)",
    re.MULTILINE,
)
OWN_NAME = re.compile(rf"{NAME.format('name')}\Z")
OPENS_A_LIST = re.compile(rf"\bare:? *(?:{TERM}, *)*\Z")
DENIED_BEFORE = re.compile(r"(?:\bnot|n['’]t|\bnever|\bcannot|不是|~~|\blike|e\.g\.,?)(?: be| equal(?: to)?)?\s*\Z")
DENIED_AFTER = re.compile(r" *(?:[?？]|is (?:not|n['’]t) (?:the answer|correct|right|a solution))")
ANSWER_IS = re.compile(r"answer (?:is|was|were) *\Z")
CHANGED_BEFORE = re.compile(
    r"(?:\b(?:(?<!\bno )(?<!\bnot )\b[a-z]+ than|except(?: for)?|(?:anything|everything|all) but|twice"
    r"|(?:half|third|quarter|(?:square|cube) root|reciprocal) of)|(?<!不)[大小多少]于)\s*\Z",
    re.IGNORECASE,
)
"""After these words, a box is not the result itself. "At most" and "no more than" are how a maximum is given."""
CHANGED_AFTER = re.compile(
    r" *(?:and (?:a|one)[ -](?:half|third|quarter)|(?:degrees )?below zero"
    r"|,? ?(?:with|and) (?:a )?remainder (?:of )?[1-9]\d*)\b"
)
EXTENDED_AFTER = re.compile(
    r"[ ,(]*(?:(?:and|or|(?:along|together) with) (?:(?:all|any|of|its|their|the|cyclic) )*"
    r"(?:permutations?|rotations?|multiples?|negatives?|conjugates?|reverse|so on|vice versa)|etc)"
    r"(?: thereof)? *(?:[.,)]|$)",
    re.MULTILINE,
)
"""After these words, the box is only one of the solution's answers."""
FLAWED_PROBLEM = re.compile(
    r"\b(?:cannot be (?:solved|determined)|(?:not enough|insufficient) information|typo|misprint)\b"
    r"(?s:.*)\b(?:if|assuming)\b[^.\n]*\Z",
    re.IGNORECASE,
)
"""A box after this answers the problem as the solution has mended it."""
WORDS_AFTER_ANSWER_IS = re.compile(r"\banswer is ((?:[a-z]+ ){0,3})\s*\Z", re.IGNORECASE)
OPEN_ENDED = re.compile(r" *or (?:more|less|fewer|greater|higher|lower|above|below)\b")

RESULT_BEFORE = re.compile(
    r"(?:\b(?:is|are|be|it|gets?|got|gives?|giving|makes?|making|leaves?|leaving|yields?|becomes?|equals?|so|total"
    r"|(?:comes?|up|down) to)|['’]s|[=→:是为得选]|\*\*|\A)"
    r"(?: (?:us|that|really|actually|just|only|now|then|in fact))*[ :：$(*]*\Z",
    re.IGNORECASE,
)
RESULT_AFTER = re.compile(r"[ )*]*is (?:the )?(?:correct|right|answer)\b")
ENDS_CLAUSE = re.compile(r"[ *]*(?:[^\W\d]++ ?)*(?:[,;.!?)。，\n]|\Z)| (?:[a-z]+ )?(?:because|since|after|if)\b")
NO_RESULT_BEFORE = re.compile(
    r"(?:\b(?:not|than|instead of|step|part|case|method|equation|figures?|problem|grade|confidence|by|and|when|at|for)"
    r"|\bunlike(?: option)?|不是)[ :$(*]*\Z",
    re.IGNORECASE,
)
NO_RESULT_AFTER = re.compile(r"[ )*]*(?:is not|isn['’]t|times)\b|, \d+,? (?:and )?\d|\),? [a-z]")
LEFT_SIDE = re.compile(r"(?:(?![a-zA-Z]{2})[^,:;=]|=)*=[ $]*\Z")
DENIAL = re.compile(r"wrong|incorrect|\bnot\b|n['’]t|≠|!=|\\neq?\b|错|不")

RETRACTS = any_of(
    r"(?:my|made an?) (?:mistake|error)|(?:is|was|seems|looks|be|['’]s) (?:wrong|incorrect)|oops|sorry|apolog\w+"
    r"|forg[eo]t\w*|mis(?:read|count\w+|calculat\w+)|overlooked|correction|scratch that|disregard|never ?mind|fails"
    r"|take (?:that|it) back|ignore (?:that|the above)"
    r"|(?:does not|doesn['’]t) (?:match|work|hold|satisfy|check|make sense|seem)"
    r"|(?:which|that|this \w+) is (?:impossible|extraneous|invalid|rejected|not (?:possible|valid|right|correct))",
    r"不对|错了|有误|更正|舍去|[✗❌]",
)
REOPENS = any_of(
    r"wait|hmm+|hold on|hang on|let me|(?:correct|true|actual) \w+ would|not sure|unsure|second thought|looking again"
    r"|re(?:check|count|read|consider|do)\w*|I (?:could not|couldn['’]t|cannot|can['’]t) (?:determine|find|tell)",
    r"(?:\A\W*|[(,] ?|but )actually\b"
    r"|\A\W*(?:no[,.!]|(?:edit|update)\W*:|(?:but|however),? the (?:question|problem) asks)"
    r"|等等|等一下",
)
CONFIRMS = any_of(
    r"(?:is|are|was|['’]s|looks|seems) (?:indeed )?(?:correct|right|true|fine|good)|checks out|match(?:es|ing)"
    r"|as (?:required|expected|desired)|confirm\w*|yes|satisf\w+|holds|works(?! out)|consistent|agrees?",
    r"\A\W*(?:correct|right|good)\W*\Z|[✓✔✅]|\\checkmark|符合|正确|成立",
)
CONTRARY_CONCLUSION = re.compile(
    r"\W*(?:however|but|yet)\b.*\b(?:so|thus|hence|therefore|which means)\b(?P<conclusion>.*)", re.IGNORECASE
)
NEGATION = re.compile(r"\b(?:no|not|cannot|never)\b|n['’]t", re.IGNORECASE)
CHECKS = any_of(r"check\w*|verif\w+|substitut\w+|plug\w*", "验[证算]|检验")
EXPLAINS = re.compile(r"\W*(?:explanation|reasoning|solution|(?:this is )?because|here['’]s|解析)", re.IGNORECASE)
ASIDE = any_of(r"would|approximately|roughly|equivalent\w*", r"\A\s*\(|≈|\\approx|i\.e\.|约|即")
"""A sentence with one of these words gives the result of another problem, or this one's in another form."""
PROVES = re.compile(r"\W*(?:Proof|To (?:see|show|prove))\b")
"""From here on, values are steps of a proof of the answer."""
CONCLUDES = re.compile(r"\b(?:so|thus|hence|therefore|answer|total|finally)\b|所以|因此|答案", re.IGNORECASE)
ADDS = re.compile(r"\b(?:other|another|also|too|second|case)\b|另", re.IGNORECASE)
LAST_CHARACTERS = 2000
"""How much of a long text after the answer is read."""


@dataclass(frozen=True)
class Mention:
    """A value in a sentence."""

    value: str
    left_side: str
    """What an equation sets it equal to, if anything."""
    is_stated: bool
    """Whether it stands as a result does, as in "that makes 14"."""
    ends_clause: bool


def bare(text: str) -> str:
    """The text without the marks around its formulas, and without those of bold type."""
    return DELIMITERS.sub("", TEXT.sub(r"\1", text))


def has_variables(formula: str) -> bool:
    return bool(VARIABLE.search(TEXT.sub("", formula)))


def sort_of(answer: str) -> re.Pattern[str]:
    """The pattern for values of the answer's sort: choices, words such as yes and no, or numbers and formulas."""
    if LONE_CHOICE.fullmatch(answer):
        return CHOICE
    return next((sort for sort in WORD_SORTS if sort.match(bare(answer).strip())), VALUE)


def mentions_in(sentence: str, sort: re.Pattern[str]) -> Iterator[Mention]:
    """The sentence's values of this sort, without those that it denies, or gives as a condition or a label."""
    for match in sort.finditer(sentence):
        before = sentence[max(match.start() - 60, 0) : match.start()]
        left_side, _, value = DELIMITERS.sub("", match[0]).replace(r"\equiv", "=").rpartition("=")
        if not left_side and (equation := LEFT_SIDE.search(before)):
            left_side = equation[0].rpartition("=")[0]
            before = before[: equation.start()]
        if NO_RESULT_BEFORE.search(before) or NO_RESULT_AFTER.match(sentence, match.end()):
            continue
        is_answer = bool(RESULT_AFTER.match(sentence, match.end()))
        is_stated = bool(is_answer or RESULT_BEFORE.search(before) or (left_side and not has_variables(left_side)))
        ends_clause = bool(is_answer or ENDS_CLAUSE.match(sentence, match.end()))
        yield Mention(value.strip(" \n&"), left_side.strip(" \n&"), is_stated, ends_clause)


def restates(value: str, answer: str) -> bool:
    """Whether the value is the answer, or one of the numbers that it lists."""
    listed = re.findall(NUMBER, answer) if re.search(r", | (?i:and|or) |=", answer) else []
    return value in listed or same_answer(value if value.isalpha() else f"${value}$", answer)


def differs(value: str, answer: str) -> bool:
    """Whether the value is neither the answer, nor a decimal that may round a fraction or a root."""
    may_round = re.fullmatch(r"-?\d*\.\d{2,}", value) and re.search(r"frac|sqrt|pi|[/√π]", answer)
    return not (may_round or restates(value, answer))


def denial_of_box(before: str, after: str) -> str | None:
    """The words next to a box that deny it, or only suppose it. None if there are none."""
    lead = ANSWER_IS.search(before)
    supposition = SUPPOSITION.search(before, 0, lead.start()) if lead else None
    words = supposition or DENIED_BEFORE.search(before) or DENIED_AFTER.match(after) or FLAWED_PROBLEM.search(before)
    return words[0] if words else None


def qualifier_of_box(before: str, after: str) -> str | None:
    """The words next to a box that make the result another value, or only bound it. None if there are none."""
    words = CHANGED_BEFORE.search(before) or CHANGED_AFTER.match(after) or EXTENDED_AFTER.match(after)
    if not words and (lead := WORDS_AFTER_ANSWER_IS.search(before)):
        # A quantity may be "at most 12" where its maximum is asked for, but the answer itself may not.
        words = QUALIFIERS.search(f"{lead[1].lower()}0") or OPEN_ENDED.match(after)
    return words[0] if words else None


def listed_with_box(answer: str, before: str, after: str) -> str | None:
    """The words next to a box that list another value with it. None if there are none."""
    own_name = named["name"] if (named := OWN_NAME.search(before)) else None
    own_words = answer + after[:15].partition(" or")[0]
    for listed in filter(None, (LISTED_BEFORE.search(before), LISTED_AFTER.match(after))):
        if own_name and (listed["name"] or listed.re is LISTED_BEFORE):
            # In "x = 2 and y = 5", the two values answer different questions.
            is_list = listed["name"] == own_name
        else:
            ends_named_list = listed["name"] and listed.re is LISTED_BEFORE and "," in listed[0] and after[:1] in ".\n"
            is_list = bool(listed["conjunction"] or ends_named_list or OPENS_A_LIST.search(before))
        # "2 hours, or 120 minutes" is one value, and "3 girls and 5 boys" counts two things.
        unit = (listed["unit"] or "").strip()
        is_other_quantity = unit not in own_words and not (listed["conjunction"] == "and" and unit_of(unit))
        is_same_sort = listed["value"].isalpha() == (sort_of(answer) is CHOICE)
        if is_list and is_same_sort and not is_other_quantity and differs(listed["value"], answer):
            return listed[0]
    return None


def concludes(answer: StatedAnswer) -> bool:
    """Whether the last box is given as a conclusion, so that earlier ones were steps and not parts of the answer."""
    sentences = SENTENCE_END.split(answer.text_before.rpartition("\\boxed")[2].strip(" \n$\\[("))
    lead = sentences[-1]
    return bool(CONCLUDES.search(lead)) and not ADDS.search(lead + answer.text_after.partition(".")[0])


class Sequel:
    """The text after an answer."""

    def __init__(self, answer: StatedAnswer) -> None:
        self.answer = main_statement(with_digits(answer.value))
        self.sort = sort_of(self.answer)
        self.known_numbers = set(re.findall(r"\d+", answer.text_before + self.answer))
        self.is_explained = bool(EXPLAINS.match(answer.text_after))
        equation = re.search(r"([a-zA-Z]) *=[^a-zA-Z]*\Z", bare(answer.text_before[-60:] + self.answer))
        self.name = equation[1] if equation else None

    def is_new(self, value: str) -> bool:
        """Whether the solution had not come to this value before its answer."""
        return not self.known_numbers.issuperset(re.findall(r"\d+", with_digits(value)))

    def is_used_in(self, sentence: str) -> bool:
        """Whether one of the sentence's numbers is the answer. 12/4 may be one number, or two."""
        numbers = {*re.findall(NUMBER, sentence), *re.findall(NUMBER, sentence.replace("/", " "))}
        return any(restates(number, self.answer) for number in numbers)

    def has_answers_form(self, value: str) -> bool:
        """Whether a value could take the answer's place. A list or a sum could not take that of a number."""
        answer = bare(self.answer).rpartition("=")[2].strip()
        if "$" in self.answer and has_variables(answer):
            return has_variables(value) and "\\text" not in self.answer
        if re.match(rf"(?:{NUMBER}|{TERM})(?![\d\\+^-])", answer):
            return bool(re.fullmatch(rf"(?:\\\$)?(?:{NUMBER}|{TERM})|{SMALL}|no solutions?", value))
        return bool(re.search(r"[\d\\]", answer)) and not has_variables(value)

    def is_rival(self, mention: Mention, is_last: bool) -> bool:
        """Whether a value is given as another result of the same question. `is_last` says that the text ends on it."""
        if self.sort is not VALUE:
            is_result = mention.is_stated or mention.ends_clause
        elif not (mention.ends_clause and self.has_answers_form(mention.value)):
            is_result = False
        elif has_variables(mention.left_side):
            name = mention.left_side.partition("=")[0].strip()
            is_result = name == self.name if self.name else len(name) == 1 and mention.is_stated
        elif mention.left_side:
            is_result = self.is_new(mention.value)
        else:
            is_unexplained = is_last and not self.is_explained and not mention.value.isalpha()
            is_result = mention.is_stated or (is_unexplained and self.is_new(mention.value))
        return is_result and differs(mention.value, self.answer)

    def rejects_an_option(self, sentence: str, mentions: list[Mention]) -> bool:
        """Whether the sentence only says that other choices are wrong."""
        if not (self.sort is CHOICE and mentions and (denial := DENIAL.search(sentence))):
            return False
        rejected = CHOICE.findall(sentence, 0, denial.start())
        return len(rejected) >= len(mentions) and not any(restates(choice, self.answer) for choice in rejected)

    def turns_against_verdict(self, sentence: str) -> bool:
        """Whether a yes is followed by "however, ... so it is not", or a no by "however, ... so it is"."""
        verdict = re.match(r"\W*(?:(yes|true)|no|false)\W*\Z", bare(self.answer), re.IGNORECASE)
        contrast = CONTRARY_CONCLUSION.match(sentence)
        return bool(verdict and contrast and bool(verdict[1]) == bool(NEGATION.search(contrast["conclusion"])))

    def doubt(self, rest_of_sentence: str, sentences: list[str]) -> str | None:
        """The sentence that puts the answer in doubt, unless a later one settles that doubt."""
        # Only the answer itself settles a rival result or a retraction. A confirmation settles an open question too.
        rival = question = None
        is_check = is_proof = uses_answer = False
        # Up to its first pause, the answer's sentence says what is counted.
        pause = re.search(r"[,;(，—→]| - |\bbut\b", rest_of_sentence)
        sentences = [rest_of_sentence[pause.start() :] if pause else "", *sentences]
        found = [list(mentions_in(sentence, self.sort)) for sentence in sentences]
        closing = next(filter(None, reversed(found[1:])), None)
        # "She has 12 chairs in 3 rows" ends on the answer, and not on 3.
        last = closing[-1] if closing and not restates(closing[0].value, self.answer) else None
        for sentence, mentions in zip(sentences, found, strict=True):
            if self.rejects_an_option(sentence, mentions):
                continue
            stated = [mention for mention in mentions if mention.is_stated]
            result = (stated or mentions)[-1] if mentions else None
            is_check = is_check or bool(CHECKS.search(sentence))
            is_proof = is_proof or bool(PROVES.match(sentence))
            is_aside = is_proof or ASIDE.search(sentence)
            uses_answer = uses_answer or self.is_used_in(sentence)
            has_failed = is_check and re.search("[=≠]", sentence) and DENIAL.search(sentence)
            if has_failed or REOPENS.search(sentence) or self.turns_against_verdict(sentence):
                question = sentence
            if RETRACTS.search(sentence):
                rival = sentence
            elif result and result.is_stated and restates(result.value, self.answer):
                rival = question = None
            elif result and (question or not is_aside) and self.is_rival(result, result is last):
                if not (uses_answer and result.left_side and not has_variables(result.left_side)):
                    rival = sentence
                elif not is_check:
                    question = sentence
            if CONFIRMS.search(sentence) and not DENIAL.search(sentence):
                question = None
        return rival or question


def words_that_change(answer: StatedAnswer) -> str | None:
    """The words next to a box that make the solution's result another value than the box's, or None."""
    if answer.ends_sentence:
        return None
    words = CHANGED_BEFORE.search(bare(answer.text_before[-150:])) or CHANGED_AFTER.match(bare(answer.text_after[:150]))
    return words[0] if words else None


def doubt_about(answer: StatedAnswer) -> str | None:
    """The words that leave it unclear whether this is the solution's whole and final answer, or None."""
    after = STOP_IN_FORMULA.sub(r"\2\1 ", SKIPPED.sub("\n", answer.text_after))
    if answer.ends_sentence:
        statement = SENTENCE_END.split(answer.value)[0]
        # The comparison of answers leaves out the reason that is given for one.
        reason = None if main_statement(statement) == statement else REASON.search(statement)
        rest_of_sentence = statement[reason.start() :] if reason else ""
    else:
        around = (bare(answer.text_before[-150:]), bare(answer.text_after[:150]))
        if words := denial_of_box(*around) or qualifier_of_box(*around) or listed_with_box(answer.value, *around):
            return words
        after = END_OF_BOXS_FORMULA.sub(r"\1", after)
        rest_of_sentence = rest[0] if (rest := SENTENCE.match(after)) else ""
        after = after[len(rest_of_sentence) :]
    sentences = SENTENCE.findall(after[-LAST_CHARACTERS:])
    return Sequel(answer).doubt(rest_of_sentence, sentences)
