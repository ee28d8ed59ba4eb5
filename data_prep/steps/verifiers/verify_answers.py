"""The `verify_math`, `verify_qa` and `verify_trace` steps, which check a document's final answer."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace

from data_prep.answers.afterthoughts import LONE_CHOICE, concludes, doubt_about, words_that_change
from data_prep.answers.boundaries import stands_alone
from data_prep.answers.comparing import part_not_understood, same_answer
from data_prep.answers.finding import chosen_option, final_answer, is_bare, stated_answer
from data_prep.answers.letter_case import symbols_conflict
from data_prep.answers.near_misses import may_exclaim, near_miss
from data_prep.answers.number_words import ENGLISH, cuts_a_number, with_digits
from data_prep.answers.opposites import opposite_word
from data_prep.answers.running_on import before_new_question
from data_prep.read.documents import Document, DocumentOrDrop, get_field, only_field
from data_prep.steps.base import DocumentTransform, Transform
from data_prep.steps.batches import each_batch, readable
from data_prep.steps.filters.repetition import repeated_shares
from data_prep.text.normalize import find_units, unit_list
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.steps.verifiers import VerifyMath, VerifyQa, VerifyTrace

# WikiText writes 1,000.5 as "1 @,@ 000 @.@ 5".
THOUSANDS_SEPARATOR = re.compile(r"(?:[, \xa0\u2009\u202f]| @,@ )(?=\d{3}(?!\d))")
NUMBER = re.compile(
    # A hyphen after a letter or digit joins, as in "1914-18", and is no sign.
    r"(?:(?<![\w)%])[-−][$€£]?)?(?:(?<![\w.])\.)?"
    rf"(?:\d{{1,3}}(?:{THOUSANDS_SEPARATOR.pattern}\d{{3}})+|\d+)"
    # Decimals, after a point or a comma. A year after a comma ends a date.
    r"(?:(?:[./:]| @\.@ )\d+|,\d{1,3}(?!\d))*"
    # A fraction, a factor of ten to some power, and an exponent.
    r"(?: ?[¼-¾⅐-⅞]| \d/\d(?!\d))?(?: ?[×x*·] ?10(?=[\^⁻⁰¹²³⁴-⁹]))?(?:(?:\^[{(]?|[eE])[-−+]?\d+|⁻?[⁰¹²³⁴-⁹]+)?"
)
SCALE = re.compile(r" (?:hundred|thousand|[mb]illion|trillion)\b| ?[万亿]")
SIGNS = {
    "%": "[%％]|per ?cent|百分之",
    r"^[^$]*\$[^$]*$": r"\$|dollar|usd",
    "€": "€|eur",
    "£": "£|pound|gbp",
}
"""For each sign that belongs to an answer, as in "5%", how the evidence may spell it."""
JOINER = re.compile(r"(?<=\w)[.'’‐-](?=\w)")
"""A mark that may be left out of a word, as in "U.S." and "e-mail"."""
KOREAN_PARTICLE = (
    r"(?:은|는|이|가|을|를|의|와|과|도|에서?|에게|으?로|부터|까지|이다|였다|이었다|입니다|이며|이고)[은는의도]?\b"
)
"""Korean joins these to the noun before them."""
CLITIC = re.compile(r"(?<=\w)(?=n['’]t\b)")
"""Tokenized text has a space there: "did n't"."""
ARTICLE = re.compile(r"\W*(?:a|[Aa]n|[Tt]he)\W*")
"""An answer that broke off at its first word. Nearly any evidence has it."""
UNJUDGED = "unjudged_answer"
"""The reason for dropping an answer that is not shown to be right, and not shown to be wrong."""
TRACE_END_CHARACTERS = 2000
WORD_GAP = re.compile("[ \\n。]")
FIRST_WINDOW = 1000


def math_fault(solution: str | None, reference: str | None) -> tuple[str, str] | None:
    """The reason and the evidence for dropping a solution, or None if its final answer is the reference's."""
    if not reference or not (expected := final_answer(reference, every_box=True)):
        return "no_reference", "the reference has no final answer"
    option = chosen_option(solution) if solution and LONE_CHOICE.fullmatch(expected) else None
    if not solution or not (answer := option or stated_answer(solution)):
        return "no_answer", "it ends without a final answer"
    if before_new_question(solution):
        return "ambiguous_answer", "it answers, and runs on into a new question"
    # Boxes that stand far apart may be parts of the answer, or steps on the way.
    all_boxes = option.value if option else final_answer(solution, every_box=True) or answer.value
    unjudged = f"{answer.value[:80]!r} could not be judged against {expected[:80]!r}"
    if may_exclaim(solution, answer.value, expected):
        return UNJUDGED, f"{unjudged}: an exclamation mark or a factorial"
    if same_answer(all_boxes, expected):
        doubt = doubt_about(replace(answer, value=all_boxes))
    elif same_answer(answer.value, expected):
        doubt = doubt_about(answer) if concludes(answer) else all_boxes
    elif part := part_not_understood(answer.value, expected):
        return UNJUDGED, f"{unjudged}: see {part[:80]!r}"
    elif cause := near_miss(answer.value, expected) or words_that_change(answer):
        return UNJUDGED, f"{unjudged}: {cause[:80]}"
    else:
        return "wrong_answer", f"{answer.value[:80]!r}, not {expected[:80]!r}"
    doubt = doubt or opposite_word(answer, expected)
    return ("ambiguous_answer", f"{answer.value[:80]!r}, beside {doubt.strip()[:80]!r}") if doubt else None


def numbers_in(text: str, start: int, end: int) -> list[str]:
    """The numbers that reach into text[start:end], each whole, with its sign and its scale."""
    numbers = []
    for match in NUMBER.finditer(text, max(start - 40, 0), end + 40):
        if match.end() > start and match.start() < end:
            scale = SCALE.match(text, match.end())
            number = THOUSANDS_SEPARATOR.sub("", match[0]) + (scale[0] if scale else "")
            numbers.append(re.sub("[$€£@ ]", "", number).replace("−", "-"))
    return numbers


def has_signs(answer: str, evidence: str, start: int, end: int) -> bool:
    """Whether each of the answer's SIGNS stands in evidence[start:end], or touches it as a sign or as a word."""
    lead = re.search(r"(?:(?:[$€£]|USD|EUR|GBP|百分之) ?)?\Z", evidence[max(start - 4, 0) : start])
    tail = re.match(r" ?(?:[%％$€£]+|per cent|[a-zA-Z]*)", evidence[end : end + 20])
    assert lead and tail
    # A percent sign inside the answer must stand inside the span too.
    is_inside = re.search(r"%[^%]*\w[^%]*\Z", answer)
    stated = f"{lead[0]}{evidence[start:end]}{'' if is_inside else tail[0]}".lower()
    return all(re.search(spelling, stated) for sign, spelling in SIGNS.items() if re.search(sign, answer))


def is_spelled_alike(answer: str, evidence: str, start: int, end: int) -> bool:
    """Whether evidence[start:end], which has the answer's letters, also has its words, signs and acronym.

    So "O(n)" is not in "on", "a < b" not in "a > b", "C" not in "C++", and "WHO" not in "who".
    """
    stated = evidence[start:end]
    if (answer.isupper() and stated.islower()) or symbols_conflict(answer, stated):
        return False
    if not stands_alone(answer, evidence, start, end) or cuts_a_number(evidence, start, end):
        return False
    is_same_when_joined = unit_list(JOINER.sub("", answer)) == unit_list(JOINER.sub("", stated))
    return is_same_when_joined or unit_list(answer) == unit_list(stated)


def first_span(answer: str, evidence: str, position: int, limit: int) -> tuple[int, int] | None:
    """`find_units` in evidence[position:limit], at a cost that follows the distance to the match, and not the limit."""
    length = FIRST_WINDOW
    while True:
        # The window ends between two words, so that none is cut.
        gap = WORD_GAP.search(evidence, position + length, limit)
        span = find_units(answer, evidence[position : gap.end() if gap else limit])
        if span or not gap:
            return span
        length = 4 * (gap.end() - position)


def spans_of(answer: str, evidence: str, position: int, limit: int) -> Iterator[tuple[int, int]]:
    """The spans within evidence[position:limit] that hold the answer's words and signs."""
    while span := first_span(answer, evidence, position, limit):
        start = position + span[0]
        end = position + span[1]
        if has_signs(answer, evidence, start, end) and is_spelled_alike(answer, evidence, start, end):
            yield start, end
        position = start + len(re.split(r"\W|[^\x00-\u024f]", evidence[start:end])[0] or " ")


def find_answer(answer: str, evidence: str) -> tuple[int, int] | None:
    """The span of the evidence that holds the answer as whole words and whole numbers, or None.

    So 5 is not in "-5", "3.5", "5½" or "5 million".
    """
    if ARTICLE.fullmatch(answer):
        return None
    if re.search("[가-힣]$", answer) and (noun := re.search(rf"\b{re.escape(answer)}({KOREAN_PARTICLE})", evidence)):
        span = whole_span(noun[0], evidence)
        return (span[0], span[1] - len(noun[1])) if span else whole_span(answer, evidence)
    if not (span := whole_span(answer, evidence)) and CLITIC.search(answer):
        return whole_span(CLITIC.sub(" ", answer), evidence)
    return span


def respelled(text: str) -> str:
    """The text without HTML's escapes and ligatures, and with digits for English number words."""
    plain = unicodedata.normalize("NFKC", html.unescape(text))
    return re.sub(ENGLISH, lambda number: with_digits(number[0]), plain, flags=re.IGNORECASE)


def qa_fault(answer: str, evidence: str) -> tuple[str, str]:
    """The reason and the evidence for dropping an answer that `find_answer` does not find."""
    if span := find_units(answer, evidence):
        nearest = evidence[max(span[0] - 20, 0) : span[1] + 20][:120]
        return UNJUDGED, f"{answer[:80]!r} could not be judged: it does not clearly stand whole in {nearest!r}"
    if find_units(respelled(answer), respelled(evidence)):
        return UNJUDGED, f"{answer[:80]!r} could not be judged: it stands there only in another spelling"
    return "unsupported_answer", f"{answer[:80]!r} is not in the evidence"


def whole_span(answer: str, evidence: str) -> tuple[int, int] | None:
    """`find_answer`, where the answer's last word must end with it."""
    wanted = numbers_in(answer, 0, len(answer))
    if not wanted:
        return next(spans_of(answer, evidence, 0, len(evidence)), None)
    # Only the surroundings of its first number are searched, so that many near misses cost little.
    margin = 2 * len(answer) + 40
    for number in NUMBER.finditer(evidence):
        if numbers_in(evidence, *number.span()) != wanted[:1]:
            continue
        for start, end in spans_of(answer, evidence, max(number.start() - margin, 0), number.end() + margin):
            if start < number.end() and end > number.start() and numbers_in(evidence, start, end) == wanted:
                return start, end
    return None


def listed_answers(document: Document, template: str) -> list[str]:
    """The different texts of a template that is one field with a list. Any other template gives one text, or none."""
    text = document.fill(template)
    if not text:
        return []
    name = only_field(template)
    value = get_field(document.fields | document.notes, name, document.place) if name else None
    return list(dict.fromkeys(item for item in value if item and item.strip())) if isinstance(value, list) else [text]


def whole_answer(document: Document, template: str) -> str:
    """The filled template. A list of bare answers is one answer, of which each is a part."""
    answers = listed_answers(document, template)
    return (", " if all(map(is_bare, answers)) else "\n").join(answers)


class MathVerifier(DocumentTransform[VerifyMath]):
    """Drops a solution whose final answer is missing or is not the reference's."""

    config_type = VerifyMath

    def process(self, document: Document) -> DocumentOrDrop:
        fault = math_fault(whole_answer(document, self.config.solution), whole_answer(document, self.config.reference))
        return document.dropped(*fault) if fault else document


class QaVerifier(DocumentTransform[VerifyQa]):
    """Drops a question whose answer is not in its evidence, and notes where it is as `answer_span`."""

    config_type = VerifyQa

    def process(self, document: Document) -> DocumentOrDrop:
        evidence = document.fill(self.config.evidence) or ""
        spans = []
        for answer in listed_answers(document, self.config.answer) or [""]:
            if not (span := find_answer(answer, evidence)):
                return document.dropped(*qa_fault(answer, evidence))
            spans.append(span)
        return document.with_notes(answer_span=list(spans[0]))


class TraceVerifier(Transform[VerifyTrace]):
    """Drops a reasoning trace that is too short or long, loops, or lacks the right answer. It notes its `tier`."""

    config_type = VerifyTrace

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        templates = (self.config.trace, self.config.reference)
        items = readable(lambda document: list(map(document.fill, templates)), items)
        return each_batch(lambda documents: self._verify_all(documents, tokenizer), items)

    def _verify_all(self, documents: list[Document], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        traces = [document.fill(self.config.trace) or "" for document in documents]
        lengths = [len(ids) - len(tokenizer.opening) - 1 for ids in tokenizer.encode_corpus(traces)]
        # A trace that gets stuck does so at its end, however well it began.
        endings = [trace[-TRACE_END_CHARACTERS:] for trace in traces]
        shares = map(max, repeated_shares(traces), repeated_shares(endings))
        return map(self._verify, documents, traces, lengths, shares)

    def _verify(self, document: Document, trace: str, length: int, share: float) -> DocumentOrDrop:
        """`length` is in tokens, and `share` is that of the repeats."""
        config = self.config
        if not config.min_tokens <= length <= config.max_tokens:
            return document.dropped("trace_length", f"{length} tokens")
        if share > config.max_loop:
            return document.dropped("looping", f"{share:.0%} repeats")
        if trace.count("<think>") > trace.count("</think>") or not final_answer(trace):
            return document.dropped("no_answer", "it ends without a final answer")
        if config.reference and (fault := math_fault(trace, whole_answer(document, config.reference))):
            return document.dropped(*fault)
        tier = self._tier(length)
        return document.with_notes(tier=tier) if tier in config.keep else document.dropped("tier", tier)

    def _tier(self, length: int) -> str:
        longest_easy, longest_medium = self.config.tiers
        if length <= longest_easy:
            return "easy"
        return "medium" if length <= longest_medium else "hard"
