"""The `boilerplate` step: removing lines that many documents of a source share, such as footers."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping

import xxhash

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import DocumentTransform
from recipes.schema.steps.filters import Boilerplate

DOCUMENT_COUNT = 0
"""The survey's key for the number of documents. All other keys are hashes of lines."""
MIN_LINE_BYTES = 20
STRUCTURE = re.compile(
    r"[;{}\[\]=<>\\_$`]|\w\(|\"\"\"|\'\'\'|^\s|:$|^[#@*/.-]|^\|"
    r"|^(import|from|package|using|use|return|export|public|module)\b|(?i:\banswer\b|答案)"
)
"""Matches lines that code, mathematics and Markdown rightly repeat."""


def line_hash(line: str) -> int:
    """The hash of a line, without the white space at its end."""
    return xxhash.xxh3_64_intdigest(line.rstrip().encode())


def is_candidate(line: str) -> bool:
    """Whether a line is long enough to be removed, and is not indented."""
    is_long = len(line) >= MIN_LINE_BYTES or (not line.isascii() and len(line.encode()) >= MIN_LINE_BYTES)
    return is_long and (not line[0].isspace() or line.isspace())


class BoilerplateFilter(DocumentTransform[Boilerplate]):
    """Counts the documents that have each line, and then removes the common lines from every document."""

    config_type = Boilerplate
    surveys = True

    @property
    def min_survey_count(self) -> int:
        return self.config.min_documents

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        return dict.fromkeys([DOCUMENT_COUNT, *map(line_hash, filter(is_candidate, document.text.splitlines()))], 1)

    def finish_survey(self, counts: Counter[int]) -> None:
        threshold = max(self.config.min_documents, self.config.min_share * counts[DOCUMENT_COUNT])
        self.common_lines = frozenset(sorted(line for line, count in counts.items() if count >= threshold))

    def process(self, document: Document) -> DocumentOrDrop:
        # STRUCTURE is slow, so it is asked only about the few lines that are common.
        candidates = filter(is_candidate, document.text.splitlines())
        common = {line for line in candidates if line_hash(line) in self.common_lines}
        removed = {line for line in common if not STRUCTURE.search(line.rstrip())}
        if not removed:
            return document
        lines = document.text.splitlines(keepends=True)
        kept = [line for line in lines if line.splitlines()[0] not in removed]
        text = "".join(kept)
        if not text.strip():
            return document.dropped("boilerplate", "every line is common in the source")
        return document.with_text(text.strip("\r\n")).with_notes(boilerplate_lines=len(lines) - len(kept))
