"""All matchers together, and the task that scans one part."""

import functools
import pickle
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from data_prep.decontamination.code import CodeMatcher
from data_prep.decontamination.coverage import CoverageMatcher
from data_prep.decontamination.exact import ExactMatcher
from data_prep.decontamination.items import Hit, Item
from data_prep.decontamination.paraphrase import ParaphraseMatcher
from data_prep.decontamination.statements import make_statements
from data_prep.findings import write_findings
from data_prep.parts import Part, text_batches
from data_prep.units import Units
from recipes.errors import MidtrainError
from recipes.storage import Json, digest, write_bytes

VERSION = 2
"""Part of every scan's key. Raise it when a matcher changes."""
PLANTED = 5
FILLER = "The harbour lay quiet, and the lamps were lit one after another along the quay. " * 4


class Detector:
    def __init__(self, items: Sequence[Item], embedding_model: str | None = None) -> None:
        self.items, statements = items, make_statements(items)
        asked = {(number, item.parts[-1] if item.parts else item.question) for number, item in enumerate(items)}
        self.protected = {
            one.item: one for one in statements if one.role == "question" and (one.item, one.text) in asked
        }
        self.answers = {one.item for one in statements if one.role == "answer"}
        self.with_answer = {one.item for one in statements if one.role in ("answer", "with_answer")}
        self.matchers = (ExactMatcher(items, statements), CoverageMatcher(items, statements), CodeMatcher(items))
        self.paraphrases = (
            ParaphraseMatcher(items, sorted(self.protected), embedding_model) if embedding_model else None
        )

    def scan(self, texts: Sequence[str]) -> dict[int, list[Hit]]:
        """By text, one hit for each item in it."""
        units, found = Units(texts), dict[int, dict[int, Hit]]()
        for hit in (hit for matcher in self.matchers for hit in matcher.find(texts, units)):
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
            own = {"items": 1, "too_short": short, "unprotected": short and number not in self.with_answer}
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

    items: tuple[Item, ...]
    embedding_model: str | None
    folder: Path

    @functools.cached_property
    def key(self) -> str:
        return digest([VERSION, [astuple(item) for item in self.items], self.embedding_model])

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


def describe(hit: Hit, item: Item, text: str) -> Json:
    found = {"method": hit.method, "score": hit.score, "span": hit.span, "text": text[slice(*hit.span)][:200]}
    return {"benchmark": item.benchmark, "item": item.name, **found}
