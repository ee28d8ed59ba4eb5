"""The detector, which maps an index and runs all matchers over texts."""

import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from data_prep.decontamination.candidates import Statement
from data_prep.decontamination.index_rows import PROTECTED, STATEMENTS
from data_prep.decontamination.indexing import ITEM_NAMES, SUMMARY, coverage_in, write_index
from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.matchers.code import CodeMatcher
from data_prep.decontamination.matchers.coverage import CoverageMatcher
from data_prep.decontamination.matchers.exact import ExactMatcher
from data_prep.decontamination.matchers.paraphrase import ParaphraseMatcher
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.matchers.typos import TypoMatcher
from data_prep.decontamination.storage import Records, map_array
from data_prep.shards.manifest import BenchmarkCoverage
from data_prep.text.batch_decoding import decoded_pieces
from data_prep.text.escapes import decodings, escaped_spans
from data_prep.text.utf8 import Utf8Texts
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import read_json_of_folder

ESCAPE_MARGIN = 600
"""Characters that are decoded around a line with escapes, since a question's answer may stand on another line."""
FILLER = "The harbour lay quiet, and the lamps were lit one after another along the quay. " * 4


class ItemName(NamedTuple):
    """What an index keeps of a `BenchmarkItem`."""

    benchmark: str
    name: str


class HitEvidence(TypedDict):
    """A `Hit` as it is written under `dropped/`."""

    benchmark: str
    item: str
    method: str
    score: float
    span: tuple[int, int]
    text: str
    """The first 200 characters of the span."""


class Detector:
    """Finds the items of an index in texts. Making one reads next to nothing, however large the index is."""

    def __init__(self, index: Path) -> None:
        self._summary = read_json_of_folder(index / SUMMARY)
        for name, size in self._summary["sizes"].items():
            if not (index / name).is_file() or (index / name).stat().st_size != size:
                raise Damaged.rebuildable(index)
        self.items = Records(index / ITEM_NAMES, ItemName)
        self.protected = map_array(index / PROTECTED, np.uint32)
        """The indices of the items whose question, or that one's last field, counts alone."""
        self._statements = Records(index / STATEMENTS, Statement)
        self._matchers = (
            ExactMatcher(index, self._statements),
            CoverageMatcher(index),
            CodeMatcher(index),
            TypoMatcher(index),
        )
        model = self._summary["embedding_model"]
        self.paraphrases = ParaphraseMatcher(index, model) if model else None

    @staticmethod
    def of(items: Iterable[BenchmarkItem], embedding_model: str | None = None) -> "Detector":
        """The detector of an index that is not kept. With an `embedding_model` it also finds paraphrases."""
        # Mapped files outlive their names.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            write_index(items, embedding_model, Path(folder))
            return Detector(Path(folder))

    def _hits(self, batch: Utf8Texts) -> Iterator[Hit]:
        """The hits in the texts as they are written."""
        texts = ScannedTexts(batch)
        return (hit for matcher in self._matchers for hit in matcher.find(texts))

    def _hits_in_escapes(self, texts: dict[int, str]) -> Iterator[Hit]:
        """The hits in texts, given by index, once their escapes are decoded. Spans are in the texts as written."""
        pieces = [
            (text_index, start, decoded)
            for text_index, text in texts.items()
            for start, end in escaped_spans(text, ESCAPE_MARGIN)
            for decoded in decodings(text[start:end])
        ]
        if not pieces:
            return
        for hit in self._hits(Utf8Texts.encoded([decoded.text for _, _, decoded in pieces])):
            text_index, offset, decoded = pieces[hit.text]
            start, end = decoded.original_span(*hit.span)
            yield replace(hit, text=text_index, span=(offset + start, offset + end))

    def scan_batch(self, batch: Utf8Texts) -> dict[int, list[Hit]]:
        """By the index of each text that holds any item: the first hit of each item in it."""
        hits_by_text: dict[int, dict[int, Hit]] = {}

        def add(hits: Iterable[Hit]) -> None:
            for hit in hits:
                hits_by_text.setdefault(hit.text, {}).setdefault(hit.item, hit)

        add(self._hits(batch))
        # The batch is decoded in compiled code, which keeps no map back. Only texts with a new hit there need one.
        data, offsets, owners = decoded_pieces(*batch, ESCAPE_MARGIN)
        if len(owners):
            found = {(int(owners[hit.text]), hit.item) for hit in self._hits(Utf8Texts.of(data, offsets))}
            with_new_hit = {index for index, item in found if item not in hits_by_text.get(index, ())}
            add(self._hits_in_escapes({index: batch.text(index) for index in sorted(with_new_hit)}))
        if self.paraphrases and len(hits_by_text) < batch.size:
            # Embedding is slow, and a text with a hit is dropped anyway.
            unmatched = ["" if index in hits_by_text else text for index, text in enumerate(batch.texts())]
            add(self.paraphrases.find(unmatched))
        return {text_index: list(hits.values()) for text_index, hits in hits_by_text.items()}

    def scan(self, texts: Sequence[str]) -> dict[int, list[Hit]]:
        return self.scan_batch(Utf8Texts.encoded(texts))

    def evidence_of(self, hit: Hit, text: str) -> HitEvidence:
        item = self.items[hit.item]
        return HitEvidence(
            benchmark=item.benchmark,
            item=item.name,
            method=hit.method,
            score=hit.score,
            span=hit.span,
            text=text[slice(*hit.span)][:200],
        )

    def benchmark_coverage(self) -> dict[str, BenchmarkCoverage]:
        """How many of each benchmark's items can be found, and how, by the benchmark's name."""
        return coverage_in(self._summary)

    def self_test(self) -> None:
        """Plants some of each benchmark's questions in filler, recased and rewrapped, and raises if one is missed."""
        planted = [self._statements[number] for number in self._summary["planted"]]
        texts = [f"{FILLER}\n{textwrap.fill(question.text.lower(), 30)}\n{FILLER}" for question in planted]
        hits_by_text = self.scan(texts) if texts else {}
        for text_index, question in enumerate(planted):
            if question.item not in [hit.item for hit in hits_by_text.get(text_index, ())]:
                item = self.items[question.item]
                raise MidtrainError(
                    f"decontamination missed {item.name} of '{item.benchmark}', which it had planted itself, so its "
                    "results cannot be trusted. Please report this."
                )
