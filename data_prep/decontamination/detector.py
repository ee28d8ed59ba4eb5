"""The detector, which runs all matchers; its saved form in a workdir; and the task that scans one part with it."""

import functools
import pickle
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypedDict

from data_prep.decontamination.code import CodeMatcher
from data_prep.decontamination.coverage import CoverageMatcher
from data_prep.decontamination.exact import ExactMatcher
from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.paraphrase import ParaphraseMatcher
from data_prep.decontamination.statements import analyse
from data_prep.decontamination.stems import is_stem
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import Part, text_batches
from data_prep.shards.manifest import BenchmarkCoverage
from data_prep.text.escapes import decodings, escaped_spans
from data_prep.text.normalize import NormalizedText
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_digest, file_stamps, write_bytes

VERSION = 5
"""Part of every scan's key. Raise it when a matcher comes to find other hits, so that sources are scanned again."""
ESCAPE_MARGIN = 600
"""Characters that are decoded around a line with escapes, since a question's answer may stand on another line."""
PLANTED_ITEMS = 5
"""How many of each benchmark's items the self-test looks for, at most."""
FILLER = "The harbour lay quiet, and the lamps were lit one after another along the quay. " * 4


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
    """Finds benchmark items in texts. With an `embedding_model` it also finds paraphrases."""

    def __init__(self, items: Sequence[BenchmarkItem], embedding_model: str | None = None) -> None:
        self.items = items
        analysis = analyse(items)
        statements = analysis.statements
        questions = [statement for statement in statements if statement.role in ("question", "symbols")]
        asked = [item.parts[-1] if item.parts else item.question for item in items]
        self.protected = {question.item: question for question in questions if question.text == asked[question.item]}
        """By item index: the statement of its question, or of that one's last field, if it counts alone."""
        self._items_found_by_answer = {statement.item for statement in statements if statement.role == "answer"}
        self._findable_items = {statement.item for statement in statements if statement.role != "support"}
        self._matchers = (ExactMatcher(statements), CoverageMatcher(items, analysis), CodeMatcher(items))
        self.paraphrases = None
        if embedding_model:
            own_questions = {question.item: analysis.own_questions[question.item] for question in questions}
            specific = {item_index: text for item_index, text in own_questions.items() if not is_stem(text)}
            self.paraphrases = ParaphraseMatcher(specific, embedding_model)

    def _hits(self, texts: Sequence[str]) -> Iterator[Hit]:
        """The hits in the texts as they are written."""
        normalized = NormalizedText(texts)
        return (hit for matcher in self._matchers for hit in matcher.find(texts, normalized))

    def _hits_in_escapes(self, texts: Sequence[str]) -> Iterator[Hit]:
        """The hits in the texts once their escapes are decoded, with spans in the texts as they are written."""
        pieces = [
            (text_index, start, decoded)
            for text_index, text in enumerate(texts)
            for start, end in escaped_spans(text, ESCAPE_MARGIN)
            for decoded in decodings(text[start:end])
        ]
        if not pieces:
            return
        for hit in self._hits([decoded.text for _, _, decoded in pieces]):
            text_index, offset, decoded = pieces[hit.text]
            start, end = decoded.original_span(*hit.span)
            yield replace(hit, text=text_index, span=(offset + start, offset + end))

    def scan(self, texts: Sequence[str]) -> dict[int, list[Hit]]:
        """By the index of each text that holds any item: the first hit of each item in it."""
        hits_by_text: dict[int, dict[int, Hit]] = {}
        for hit in chain(self._hits(texts), self._hits_in_escapes(texts)):
            hits_by_text.setdefault(hit.text, {}).setdefault(hit.item, hit)
        if self.paraphrases:
            # Embedding is slow, and a text with a hit is dropped anyway.
            unmatched = ["" if index in hits_by_text else text for index, text in enumerate(texts)]
            for hit in self.paraphrases.find(unmatched):
                hits_by_text.setdefault(hit.text, {}).setdefault(hit.item, hit)
        return {text_index: list(hits.values()) for text_index, hits in hits_by_text.items()}

    def benchmark_coverage(self) -> dict[str, BenchmarkCoverage]:
        """How many of each benchmark's items can be found, and how, by the benchmark's name."""
        indices_by_benchmark: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            indices_by_benchmark.setdefault(item.benchmark, []).append(index)
        return {benchmark: self._coverage_of(indices) for benchmark, indices in indices_by_benchmark.items()}

    def _coverage_of(self, indices: list[int]) -> BenchmarkCoverage:
        with_answer = [index for index in indices if self.items[index].answer]
        return BenchmarkCoverage(
            items=len(indices),
            too_short=sum(index not in self.protected for index in indices),
            unprotected=sum(index not in self._findable_items for index in indices),
            short_answers=sum(index not in self._items_found_by_answer for index in with_answer),
        )

    def self_test(self) -> None:
        """Plants some of each benchmark's questions in filler, recased and rewrapped, and raises if one is missed."""
        for benchmark in dict.fromkeys(item.benchmark for item in self.items):
            questions = [
                question for question in self.protected.values() if self.items[question.item].benchmark == benchmark
            ]
            planted = questions[:: len(questions) // PLANTED_ITEMS + 1]
            texts = [f"{FILLER}\n{textwrap.fill(question.text.lower(), 30)}\n{FILLER}" for question in planted]
            hits_by_text = self.scan(texts)
            for text_index, question in enumerate(planted):
                if question.item not in [hit.item for hit in hits_by_text.get(text_index, ())]:
                    raise MidtrainError(
                        f"decontamination missed {self.items[question.item].name} of '{benchmark}', which it had "
                        "planted itself, so its results cannot be trusted. Please report this."
                    )


@functools.cache
def saved_header() -> bytes:
    """The first line of a saved detector: a digest of the source of the two packages that make all that is in it.

    A pickle names modules, classes and attributes, so only the code that wrote it is sure to read it. The digest is
    kept out of the file's name, since that is part of builds' keys, which a mere refactoring must not change.
    """
    package = Path(__file__).parent
    sources = sorted([*package.glob("*.py"), *package.with_name("text").glob("*.py")])
    return f"midtrain detector {digest([__name__, *map(file_digest, sources)])}\n".encode()


def is_loadable(path: Path) -> bool:
    """Whether the file exists, and holds a detector that this code saved."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(saved_header())) == saved_header()


@dataclass(frozen=True)
class Benchmarks:
    """The items that a source is scanned for. Their detector is built once, and saved in `folder` for all tasks."""

    items: tuple[BenchmarkItem, ...]
    embedding_model: str | None
    folder: Path

    @functools.cached_property
    def key(self) -> str:
        """A digest of all that decides the hits of a scan."""
        model_files = {}
        if self.embedding_model and Path(self.embedding_model).is_dir():
            model_files = file_stamps(map(str, sorted(Path(self.embedding_model).iterdir())))
        return digest([VERSION, [astuple(item) for item in self.items], self.embedding_model, model_files])

    def saved(self) -> Path:
        """The path of the saved detector. It is built first if it is missing, or if other code saved it."""
        path = self.folder / f"{self.key}.pickle"
        if not is_loadable(path):
            write_bytes(path, saved_header() + pickle.dumps(Detector(self.items, self.embedding_model)))
        return path


@functools.lru_cache(maxsize=1)
def load_detector(path: Path) -> Detector:
    """The detector that `Benchmarks.saved` wrote, after its self-test. A worker keeps it for all of its tasks."""
    with path.open("rb") as file:
        if file.read(len(saved_header())) != saved_header():
            raise MidtrainError(f"{path} was saved by another version of midtrain. Delete it and run again.")
        detector: Detector = pickle.load(file)
    detector.self_test()
    return detector


@dataclass(frozen=True)
class Scan:
    """The task that scans one part. Its output lists the documents to drop, each with the evidence of its hits."""

    part: Part
    detector: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"pass-scan-{self.detector.stem}-{self.part.output.name}")

    def do(self) -> None:
        detector = load_detector(self.detector)
        findings = []
        batch_start = 0
        for texts in text_batches(self.part):
            for index, hits in sorted(detector.scan(texts).items()):
                evidence = [evidence_of(hit, detector.items[hit.item], texts[index]) for hit in hits]
                findings.append({"number": batch_start + index, "reason": "contaminated", "evidence": evidence})
            batch_start += len(texts)
        write_drop_list(self.output, findings)


def evidence_of(hit: Hit, item: BenchmarkItem, text: str) -> HitEvidence:
    return HitEvidence(
        benchmark=item.benchmark,
        item=item.name,
        method=hit.method,
        score=hit.score,
        span=hit.span,
        text=text[slice(*hit.span)][:200],
    )
