"""All matchers together, and the task that scans one part."""

import functools
import pickle
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain
from pathlib import Path

from data_prep.decontamination.code import CodeMatcher
from data_prep.decontamination.coverage import CoverageMatcher
from data_prep.decontamination.exact import ExactMatcher
from data_prep.decontamination.items import BenchmarkItem, Hit
from data_prep.decontamination.paraphrase import ParaphraseMatcher
from data_prep.decontamination.statements import analyse
from data_prep.decontamination.stems import is_stem
from data_prep.parts.drop_list import write_findings
from data_prep.parts.part import Part, text_batches
from data_prep.text.escapes import decodings, escaped_stretches
from data_prep.text.normalize import NormalizedText
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, file_stamps, write_bytes

VERSION = 4
"""Part of every scan's key. Raise it when a matcher changes."""
ESCAPE_MARGIN = 600
"""Characters around a line with escapes, for a question and an answer that stand on lines of their own."""
PLANTED = 5
FILLER = "The harbour lay quiet, and the lamps were lit one after another along the quay. " * 4


class Detector:
    def __init__(self, items: Sequence[BenchmarkItem], embedding_model: str | None = None) -> None:
        self.items, analysis = items, analyse(items)
        statements, own_texts = analysis.statements, analysis.own_texts
        asked = {(number, item.parts[-1] if item.parts else item.question) for number, item in enumerate(items)}
        questions = [one for one in statements if one.role in ("question", "symbols")]
        self.protected = {one.item: one for one in questions if (one.item, one.text) in asked}
        self.answers = {one.item for one in statements if one.role == "answer"}
        self.findable = {one.item for one in statements if one.role != "support"}
        self.matchers = (ExactMatcher(statements), CoverageMatcher(items, analysis), CodeMatcher(items))
        self.paraphrases = None
        if embedding_model:
            own = {one.item: own_texts[one.item] for one in questions if not is_stem(own_texts[one.item])}
            self.paraphrases = ParaphraseMatcher(own, embedding_model)

    def _hits(self, texts: Sequence[str]) -> Iterator[Hit]:
        units = NormalizedText(texts)
        return (hit for matcher in self.matchers for hit in matcher.find(texts, units))

    def _hits_in_escapes(self, texts: Sequence[str]) -> Iterator[Hit]:
        decoded = [
            (number, start, one)
            for number, text in enumerate(texts)
            for start, end in escaped_stretches(text, ESCAPE_MARGIN)
            for one in decodings(text[start:end])
        ]
        for hit in self._hits([one.text for _, _, one in decoded]) if decoded else ():
            number, offset, one = decoded[hit.text]
            start, end = one.original_span(*hit.span)
            yield replace(hit, text=number, span=(offset + start, offset + end))

    def scan(self, texts: Sequence[str]) -> dict[int, list[Hit]]:
        """By text, one hit for each item in it."""
        found = dict[int, dict[int, Hit]]()
        for hit in chain(self._hits(texts), self._hits_in_escapes(texts)):
            found.setdefault(hit.text, {}).setdefault(hit.item, hit)
        if self.paraphrases:
            for hit in self.paraphrases.find(["" if number in found else text for number, text in enumerate(texts)]):
                found.setdefault(hit.text, {}).setdefault(hit.item, hit)
        return {text: list(hits.values()) for text, hits in found.items()}

    def coverage(self) -> dict[str, Json]:
        """By benchmark: its items, those that cannot be found, and questions and answers too short to find alone."""
        counts: dict[str, Counter[str]] = {}
        for number, item in enumerate(self.items):
            short = number not in self.protected
            own = {"items": 1, "too_short": short, "unprotected": number not in self.findable}
            own["short_answers"] = bool(item.answer) and number not in self.answers
            counts.setdefault(item.benchmark, Counter()).update({key: int(value) for key, value in own.items()})
        return {name: dict(own) for name, own in counts.items()}

    def prove(self) -> None:
        """Plant some of each benchmark's items, rewrapped, and fail unless they are found."""
        for benchmark in dict.fromkeys(item.benchmark for item in self.items):
            own = [one for one in self.protected.values() if self.items[one.item].benchmark == benchmark]
            planted = own[:: len(own) // PLANTED + 1]
            texts = [f"{FILLER}\n{textwrap.fill(one.text.lower(), 30)}\n{FILLER}" for one in planted]
            found = self.scan(texts)
            for number, statement in enumerate(planted):
                if statement.item not in [hit.item for hit in found.get(number, ())]:
                    raise MidtrainError(
                        f"decontamination missed {self.items[statement.item].name} of '{benchmark}', which it had "
                        "planted itself, so its results cannot be trusted. Please report this."
                    )


@dataclass(frozen=True)
class Benchmarks:
    """The items of a recipe. Their detector is built once, and kept in `folder` for every task."""

    items: tuple[BenchmarkItem, ...]
    embedding_model: str | None
    folder: Path

    @functools.cached_property
    def key(self) -> str:
        model = Path(self.embedding_model or "")
        is_local = self.embedding_model and model.is_dir()
        model_files = file_stamps(map(str, sorted(model.iterdir()))) if is_local else {}
        return digest([VERSION, [astuple(item) for item in self.items], self.embedding_model, model_files])

    def saved(self) -> Path:
        if not (path := self.folder / f"{self.key}.pickle").is_file():
            write_bytes(path, pickle.dumps(Detector(self.items, self.embedding_model)))
        return path


@functools.lru_cache(maxsize=1)
def load_detector(path: Path) -> Detector:
    detector: Detector = pickle.loads(path.read_bytes())
    detector.prove()
    return detector


@dataclass(frozen=True)
class Scan:
    part: Part
    detector: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"pass-scan-{self.detector.stem}-{self.part.output.name}")

    def do(self) -> None:
        detector, findings, first = load_detector(self.detector), [], 0
        for texts in text_batches(self.part):
            for number, hits in sorted(detector.scan(texts).items()):
                evidence = [describe(hit, detector.items[hit.item], texts[number]) for hit in hits]
                findings.append({"number": first + number, "reason": "contaminated", "evidence": evidence})
            first += len(texts)
        write_findings(self.output, findings)


def describe(hit: Hit, item: BenchmarkItem, text: str) -> Json:
    found = {"method": hit.method, "score": hit.score, "span": hit.span, "text": text[slice(*hit.span)][:200]}
    return {"benchmark": item.benchmark, "item": item.name, **found}
