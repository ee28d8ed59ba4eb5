"""The `boilerplate` step: removing lines that many documents of a source share, such as footers."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping

import xxhash

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.source_steps import Boilerplate

DOCUMENT_COUNT = 0
"""The survey's key for the number of documents. All other keys are hashes of lines."""
MIN_LINE_BYTES = 20
STRUCTURE = re.compile(
    r"[;{}\[\]=<>\\_$`]|\w\(|\"\"\"|\'\'\'|^\s|:$|^[#@*/.-]|^\|"
    r"|^(import|from|package|using|use|return|export|public|module)\b|(?i:\banswer\b|答案)"
)
"""Matches lines that code, mathematics and Markdown rightly repeat."""


def line_hash(line: str) -> int | None:
    """The hash of a line of prose, or None for a line that is never removed."""
    if len(line.encode()) < MIN_LINE_BYTES or STRUCTURE.search(line.rstrip()):
        return None
    return xxhash.xxh3_64_intdigest(line.strip().encode())


class BoilerplateFilter(DocumentTransform[Boilerplate]):
    """Counts the documents that have each line, and then removes the common lines from every document."""

    config_type = Boilerplate
    surveys = True
    # Most lines are unique, and only the common ones matter.
    max_survey_keys = 1_000_000

    @property
    def min_survey_count(self) -> int:
        return self.config.min_documents

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        return dict.fromkeys([DOCUMENT_COUNT, *filter(None, map(line_hash, document.text.splitlines()))], 1)

    def finish_survey(self, counts: Counter[int]) -> None:
        threshold = max(self.config.min_documents, self.config.min_share * counts[DOCUMENT_COUNT])
        self.common_lines = frozenset(line for line, count in counts.items() if count >= threshold)

    def process(self, document: Document) -> DocumentOrDrop:
        lines = document.text.splitlines(keepends=True)
        kept = [line for line in lines if line_hash(line.splitlines()[0]) not in self.common_lines]
        if len(kept) == len(lines):
            return document
        text = "".join(kept)
        if not text.strip():
            return document.dropped("boilerplate", "every line is common in the source")
        return document.with_text(text.strip("\r\n")).with_notes(boilerplate_lines=len(lines) - len(kept))
