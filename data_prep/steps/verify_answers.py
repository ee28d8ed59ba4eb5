"""Checking final answers: of mathematics, of questions on a text, and of reasoning traces."""

import logging
import re
from collections.abc import Iterable, Iterator

from data_prep.documents import Document, Item, each_document
from data_prep.steps.filters import repeated_share
from data_prep.tokenizer import Tokenizer
from data_prep.units import find_units
from recipes.source_steps import VerifyMath, VerifyQa, VerifyTrace

MARKER = re.compile(
    r"\\(?:boxed|fbox)\b|^#### *(?=\S)|^A: |\banswer(?: is\b:?|\**:)\**|答案(?:是|为)?[:：]?",
    re.IGNORECASE | re.MULTILINE,
)
# Words that change what a number beside them says. math-verify reads only the number.
QUALIFIERS = re.compile(r"\b(?:not|minus|negative|hundred|thousand|[mb]illion|trillion)\b|[万亿]|不是")
LONGEST_BARE_ANSWER = 80


def final_answer(text: str) -> str | None:
    """What the text gives as its result. A solution that breaks off has none, whatever number it last mentions."""
    text = text.strip()
    if markers := list(MARKER.finditer(text)):
        if markers[-1][0].startswith("\\"):
            return balanced(text[markers[-1].end() :].lstrip())
        return text[markers[-1].end() :].strip().partition("\n")[0] or None
    last = text.rpartition("\n")[2]
    return (
        last if last.endswith((".", "。", "!", "$", "\\]")) or len(last) == len(text) <= LONGEST_BARE_ANSWER else None
    )


def balanced(text: str) -> str | None:
    """The argument that `text` starts with."""
    if not text.startswith("{"):
        return f"${text.partition('$')[0]}$"
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return f"${text[1 : brace.start()]}$"
    return None


def same_answer(given: str, reference: str) -> bool:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def parsed(answer: str) -> list:
        answer = answer.strip(" *").removesuffix(".").replace("**", "^")
        answer = re.sub(r"(?<![\\a-zA-Z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", answer)
        answer = re.sub(r"(?<![\\a-zA-Z])(pi\b|(?:sqrt|sin|cos|tan|log|ln|exp)(?=\())", r"\\\1", answer)
        # A bare formula has no dollar signs, and read as plain text it would give only its last number.
        is_formula = "$" not in answer and not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}|[^\x00-\x7f]", answer)
        is_number = re.fullmatch(r"[-\d,. ]+", answer)
        return math_verify.parse(f"${answer}$" if is_formula and not is_number else answer)

    plain = [re.sub(r"[\s$*]|\.$", "", one).casefold() for one in (given, reference)]
    if set(QUALIFIERS.findall(given.lower())) != set(QUALIFIERS.findall(reference.lower())):
        return False
    # Its default of six decimal places would take any two small numbers for equal.
    return plain[0] == plain[1] or math_verify.verify(parsed(reference), parsed(given), float_rounding=12)


def math_fault(solution: str | None, reference: str | None) -> tuple[str, str] | None:
    if not reference or not (expected := final_answer(reference)):
        return "no_reference", "the reference has no final answer"
    if not solution or not (given := final_answer(solution)):
        return "no_answer", "it ends without a final answer"
    return None if same_answer(given, expected) else ("wrong_answer", f"{given[:80]!r}, not {expected[:80]!r}")


def verify_math(items: Iterable[Item], rule: VerifyMath, _tokenizer: Tokenizer) -> Iterator[Item]:
    def judge(document: Document) -> Item:
        fault = math_fault(document.fill(rule.solution), document.fill(rule.reference))
        return document.dropped(*fault) if fault else document

    return each_document(judge, items)


def verify_qa(items: Iterable[Item], rule: VerifyQa, _tokenizer: Tokenizer) -> Iterator[Item]:
    def judge(document: Document) -> Item:
        answer, evidence = document.fill(rule.answer) or "", document.fill(rule.evidence) or ""
        if span := find_units(answer, evidence):
            return document.noting(answer_span=list(span))
        return document.dropped("unsupported_answer", f"{answer[:80]!r} is not in the evidence")

    return each_document(judge, items)


def verify_trace(items: Iterable[Item], rule: VerifyTrace, tokenizer: Tokenizer) -> Iterator[Item]:
    def judge(document: Document) -> Item:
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
