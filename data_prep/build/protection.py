"""What the sources of a recipe are kept from because of each other: held-out documents, and SFT data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_prep.build.matches import Matches, labelled_documents
from data_prep.build.splits import Split
from data_prep.decontamination.detector import Scan
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.templates import Templates
from data_prep.heldout.copies import find_copies
from data_prep.heldout.index import HeldOutDocument
from data_prep.heldout.survey import Survey
from data_prep.parts.part import Part, PretokenizedPart, prompted_texts, summary_of
from data_prep.parts.prompts import without_labels
from data_prep.read.tasks import RunPass, Task
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import OpenFiles
from data_prep.tokenization.tokenizer import TokenizerFile

SEARCH_LABEL = "looking for scored text"
TEMPLATE_SAMPLE = 500
"""Documents of a source that show, beside the held-out ones, what its prompts share."""


def without_template(prompt: str, templates: Templates) -> str:
    """Without the shared sentences at its ends."""
    own = templates.divide(prompt).own
    return prompt[prompt.index(own[0]) : prompt.rindex(own[-1]) + len(own[-1])] if own else prompt


def held_out_documents(source: str, splits: Sequence[Split]) -> list[HeldOutDocument]:
    """One of each text."""
    found: dict[str, HeldOutDocument] = {}
    for split in splits:
        for name, text, (start, end) in prompted_texts(split.part, split.sides()[3]):
            found.setdefault(text, HeldOutDocument(source, name, text, text[start:end]))
    if not (prompts := {document.prompt for document in found.values()} - {""}):
        return list(found.values())
    sample = np.arange(summary_of(splits[0].part)["documents"]) < TEMPLATE_SAMPLE
    prompts |= {text[start:end] for _, text, (start, end) in prompted_texts(splits[0].part, sample)}
    templates = Templates([BenchmarkItem(source, "", prompt) for prompt in prompts])
    return [replace(document, question=without_template(document.prompt, templates)) for document in found.values()]


def sft_items(source: str, parts: Sequence[Part]) -> tuple[BenchmarkItem, ...]:
    items = []
    for name, text, (start, end) in (document for part in parts for document in prompted_texts(part)):
        question, answer = (without_labels(text[start:end]), text[end:]) if start < end else (text, "")
        items.append(BenchmarkItem(f"sft/{source}", name, question, answer, has_telling_signatures=False))
    return tuple(items)


@dataclass(frozen=True)
class Scanners:
    """The saved indexes that a source is searched with."""

    detectors: tuple[Path, ...] = ()
    held_out: Path | None = None

    def search_tasks(self, parts: Sequence[Part]) -> list[Task]:
        """Returns the tasks of the pass that reads all of the text."""
        scans = [Scan(part, detector) for detector in self.detectors for part in parts]
        surveys = [Survey(part, self.held_out) for part in parts] if self.held_out else []
        return [*scans, *surveys]

    def scan(self, parts: Sequence[Part], documents: int, run_pass: RunPass) -> list[tuple[list[Path], list[Path]]]:
        """For each part, its files of findings: items, and copies of held-out documents."""
        run_pass(self.search_tasks(parts), SEARCH_LABEL)
        scans = [[Scan(part, detector) for part in parts] for detector in self.detectors]
        copies = find_copies(parts, self.held_out, documents, run_pass) if self.held_out else []
        return [([own[n].output for own in scans], copies[n : n + 1]) for n in range(len(parts))]

    def matches_in(self, corpus: TokenizedDataset, tokenizer: TokenizerFile, run_pass: RunPass) -> Matches:
        """In a finished build, from its decoded shards, by position among its training tokens."""
        shards = list(map(corpus.open_shard, corpus.manifest["train"]))
        parts = [
            PretokenizedPart(corpus.folder / "scans" / f"{n:05d}", tokenizer, one.prefix)
            for n, one in enumerate(shards)
        ]
        findings, rows, tokens = self.scan(parts, corpus.shard_starts[-1], run_pass), [], 0
        for shard, first, (items, copies) in zip(shards, corpus.shard_starts, findings, strict=False):
            lengths = np.diff(shard.edges(OpenFiles(), 0, shard.documents))
            lengths[np.isin(first + np.arange(shard.documents), corpus.skipped)] = 0
            ends = tokens + np.cumsum(lengths)
            found = labelled_documents([*items, *copies])
            rows += [(ends[n] - lengths[n], ends[n], first + n, label) for n, label in found if lengths[n]]
            tokens += int(lengths.sum())
        return Matches.of(rows)
