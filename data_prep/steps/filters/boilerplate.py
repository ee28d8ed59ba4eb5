"""What many documents of a source share: whole lines, and templates."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import xxhash

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.tokenization.tokenizer import Tokenizer
from recipes.schema.source_steps import Boilerplate, SourceStep, Templates

DOCUMENTS = 0
SHORTEST_LINE = 20
# Lines that code, mathematics and Markdown rightly repeat.
STRUCTURE = re.compile(
    r"[;{}\[\]=<>\\_$`]|\w\(|\"\"\"|\'\'\'|^\s|:$|^[#@*/.-]|^\|"
    r"|^(import|from|package|using|use|return|export|public|module)\b|(?i:\banswer\b|答案)"
)


class CommonLines(SourceStep):
    lines: frozenset[int]


class CommonTemplates(SourceStep):
    kept_share: dict[int, float]


def line_hash(line: str) -> int | None:
    if len(line.encode()) < SHORTEST_LINE or STRUCTURE.search(line.rstrip()):
        return None
    return xxhash.xxh3_64_intdigest(line.strip().encode())


def survey_lines(document: Document, _rule: Boilerplate) -> dict[int, int]:
    return dict.fromkeys([DOCUMENTS, *filter(None, map(line_hash, document.text.splitlines()))], 1)


def common_lines(counts: Counter[int], rule: Boilerplate) -> CommonLines:
    least = max(rule.min_documents, rule.min_share * counts[DOCUMENTS])
    return CommonLines(lines=frozenset(line for line, count in counts.items() if count >= least))


def remove_lines(
    items: Iterable[DocumentOrDrop], common: CommonLines, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    def clean(document: Document) -> DocumentOrDrop:
        lines = document.text.splitlines(keepends=True)
        kept = [line for line in lines if line_hash(line.splitlines()[0]) not in common.lines]
        if len(kept) == len(lines):
            return document
        if not "".join(kept).strip():
            return document.dropped("boilerplate", "every line is common in the source")
        return document.with_text("".join(kept).strip("\r\n")).noting(boilerplate_lines=len(lines) - len(kept))

    return each_document(clean, items)


def skeleton(text: str) -> int:
    """The text without its numbers and capitalized words."""
    return xxhash.xxh3_64_intdigest(" ".join(re.sub(r"\d[\d.,]*|\b[A-Z]\w*", "#", text).split()).encode())


def survey_templates(document: Document, _rule: Templates) -> dict[int, int]:
    return {skeleton(document.text): 1}


def common_templates(counts: Counter[int], rule: Templates) -> CommonTemplates:
    limit = rule.max_documents
    return CommonTemplates(kept_share={shape: limit / count for shape, count in counts.items() if count > limit})


def thin_templates(
    items: Iterable[DocumentOrDrop], common: CommonTemplates, _tokenizer: Tokenizer
) -> Iterator[DocumentOrDrop]:
    def judge(document: Document) -> DocumentOrDrop:
        share = common.kept_share.get(skeleton(document.text), 1.0)
        if document.chance("template").random() < share:
            return document
        return document.dropped("template", f"{share:.1%} of the documents of its template are kept")

    return each_document(judge, items)
