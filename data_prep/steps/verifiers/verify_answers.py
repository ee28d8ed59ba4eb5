"""Checking final answers: of mathematics, of questions on a text, and of reasoning traces."""

import re
from collections.abc import Iterable, Iterator

from data_prep.answers.comparing import same_answer
from data_prep.answers.finding import final_answer
from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.filters.heuristics import repeated_share
from data_prep.text.normalize import find_units
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import VerifyMath, VerifyQa, VerifyTrace

# A hyphen after a letter or digit joins, as in "1914-18", and is no sign.
NUMBER = re.compile(r"(?:(?<![\w)%])[-−][$€£]?)?(?:(?<![\w.])\.)?\d+(?:,\d{3}(?!\d))*(?:[./:]\d+)*")
SCALE = re.compile(r" (?:hundred|thousand|[mb]illion|trillion)\b| ?[万亿]")


def math_fault(solution: str | None, reference: str | None) -> tuple[str, str] | None:
    """The reason and the evidence for dropping a solution, or None if its final answer is the reference's."""
    if not reference or not (expected := final_answer(reference, every_box=True)):
        return "no_reference", "the reference has no final answer"
    if not solution or not (given := final_answer(solution)):
        return "no_answer", "it ends without a final answer"
    readings = dict.fromkeys([given, final_answer(solution, every_box=True) or given])
    if any(same_answer(reading, expected) for reading in readings):
        return None
    return "wrong_answer", f"{given[:80]!r}, not {expected[:80]!r}"


def numbers_in(text: str, start: int, end: int) -> list[str]:
    """The numbers that reach into text[start:end], each whole, with its sign and its scale."""
    numbers = []
    for found in NUMBER.finditer(text, max(start - 40, 0), end + 40):
        if found.end() > start and found.start() < end:
            scale = SCALE.match(text, found.end())
            numbers.append(re.sub("[,$€£ ]", "", found[0] + (scale[0] if scale else "")).replace("−", "-"))
    return numbers


def find_answer(answer: str, evidence: str) -> tuple[int, int] | None:
    """Where the answer stands as whole words and whole numbers: 5 is not in "-5", "3.5" or "5 million"."""
    wanted = numbers_in(answer, 0, len(answer))
    if not wanted:
        return find_units(answer, evidence)
    # Only the surroundings of its first number are searched, so that many near misses cost little.
    reach = 2 * len(answer) + 40
    for number in NUMBER.finditer(evidence):
        if numbers_in(evidence, *number.span()) != wanted[:1]:
            continue
        position = max(number.start() - reach, 0)
        while span := find_units(answer, evidence[position : number.end() + reach]):
            start, end = position + span[0], position + span[1]
            if start < number.end() and end > number.start() and numbers_in(evidence, start, end) == wanted:
                return start, end
            position = start + len(re.split(r"\W|[^\x00-\u024f]", evidence[start:end])[0] or " ")
    return None


def verify_math(items: Iterable[DocumentOrDrop], rule: VerifyMath, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        fault = math_fault(document.fill(rule.solution), document.fill(rule.reference))
        return document.dropped(*fault) if fault else document

    return each_document(judge, items)


def verify_qa(items: Iterable[DocumentOrDrop], rule: VerifyQa, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        answer, evidence = document.fill(rule.answer) or "", document.fill(rule.evidence) or ""
        if span := find_answer(answer, evidence):
            return document.noting(answer_span=list(span))
        return document.dropped("unsupported_answer", f"{answer[:80]!r} is not in the evidence")

    return each_document(judge, items)


def verify_trace(items: Iterable[DocumentOrDrop], rule: VerifyTrace, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        trace = document.fill(rule.trace) or ""
        length = len(tokenizer.codec.encode([trace])[0])
        if not rule.min_tokens <= length <= rule.max_tokens:
            return document.dropped("trace_length", f"{length} tokens")
        # A trace that gets stuck does so at its end, however well it began.
        if (share := max(repeated_share(trace), repeated_share(trace[-2000:]))) > rule.max_loop:
            return document.dropped("looping", f"{share:.0%} repeats")
        if trace.count("<think>") > trace.count("</think>") or not final_answer(trace):
            return document.dropped("no_answer", "it ends without a final answer")
        if rule.reference and (fault := math_fault(trace, document.fill(rule.reference))):
            return document.dropped(*fault)
        tier = "easy" if length <= rule.tiers[0] else "medium" if length <= rule.tiers[1] else "hard"
        return document.noting(tier=tier) if tier in rule.keep else document.dropped("tier", tier)

    return each_document(judge, items)
