"""Searching a source for the text that the recipe's sources protect: their held-out documents, and SFT data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.assembly.selection import PartSelection
from data_prep.build.matches import Matches
from data_prep.decontamination.benchmarks import Benchmarks, Scan
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.templates import Templates
from data_prep.heldout.copies import ListCopiesTask
from data_prep.heldout.index import HeldOutDocument
from data_prep.heldout.survey import SurveyTask
from data_prep.heldout.weights import WeighTask
from data_prep.parts.drop_list import labelled_documents
from data_prep.parts.part import Part, PretokenizedPart, prompted_texts, summary_of
from data_prep.parts.part_list import PartList
from data_prep.parts.prompts import without_labels
from data_prep.read.tasks import RunPass
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import OpenFiles
from data_prep.tokenization.tokenizer import TokenizerFile
from midtrain_common.files import digest, read_json, write_json

SEARCH_LABEL = "looking for scored text"
TEMPLATE_SAMPLE = 500
"""How many of a source's first documents are used, with the held-out ones, to find what all its prompts share."""


@dataclass(frozen=True)
class ProtectedText:
    """The text of one source that the others must not train on. It is the result of a build's first half."""

    held_out: list[HeldOutDocument]
    sft_index: str | None = None
    """For an SFT probe's data, the folder name of the index of all of its documents."""

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @staticmethod
    def load(path: Path) -> "ProtectedText":
        content = read_json(path)
        held_out = [HeldOutDocument(**document) for document in content["held_out"]]
        return ProtectedText(held_out, content.get("sft_index"))


def without_template(prompt: str, templates: Templates) -> str:
    """Returns a prompt without the sentences at its start and end that many prompts share."""
    unshared = templates.divide(prompt).own
    if not unshared:
        return prompt
    return prompt[prompt.index(unshared[0]) : prompt.rindex(unshared[-1]) + len(unshared[-1])]


def held_out_documents(source: str, selections: Sequence[PartSelection]) -> list[HeldOutDocument]:
    """Returns a source's held-out documents, one for each distinct text."""
    by_text: dict[str, HeldOutDocument] = {}
    for selection in (selection for selection in selections if selection.may_hold_out):
        for document in prompted_texts(selection.part, selection.columns().is_held_out):
            by_text.setdefault(document.text, HeldOutDocument(source, document.id, document.text, document.prompt))
    documents = list(by_text.values())
    prompts = {document.prompt for document in documents if document.prompt}
    if not prompts:
        return documents
    first_part = selections[0].part
    is_sampled = np.arange(summary_of(first_part)["documents"]) < TEMPLATE_SAMPLE
    prompts |= {document.prompt for document in prompted_texts(first_part, is_sampled)}
    templates = Templates([BenchmarkItem(source, "", prompt) for prompt in prompts])
    return [replace(document, question=without_template(document.prompt, templates)) for document in documents]


@dataclass(frozen=True)
class ProtectTask:
    """Writes a source's `ProtectedText`."""

    output: Path
    source: str
    selections: Sequence[PartSelection]
    sft_index: str | None

    def do(self) -> None:
        ProtectedText(held_out_documents(self.source, self.selections), self.sft_index).save(self.output)


def sft_items(source: str, parts: Sequence[Part]) -> Iterator[BenchmarkItem]:
    """Yields each document of an SFT probe's data as a benchmark item: its prompt and its response."""
    for part in parts:
        for document in prompted_texts(part):
            question = without_labels(document.prompt) if document.prompt else document.text
            answer = document.text[document.prompt_end :] if document.prompt else ""
            yield BenchmarkItem(f"sft/{source}", document.id, question, answer, has_telling_signatures=False)


def sft_benchmarks(source: str, parts: PartList, indexes: Path) -> Benchmarks:
    """Returns the task that indexes an SFT probe's data."""
    items = ItemSet(digest([source, parts.digest]), partial(sft_items, source, parts.parts))
    return Benchmarks((items,), None, indexes)


class SearchDropLists(NamedTuple):
    """The drop lists that a search gives for one part."""

    items: tuple[Path, ...]
    """One for each detector."""
    heldout_copies: tuple[Path, ...]
    """One, or none if nothing is held out."""


@dataclass(frozen=True)
class Scanners:
    """The indexes of items and the saved `HeldOutIndex` that a source is searched with."""

    indexes: tuple[Path, ...] = ()
    held_out_index: Path | None = None

    def search(
        self, parts: Sequence[Part], num_documents: int, folder: Path, run_pass: RunPass
    ) -> list[SearchDropLists]:
        """Runs all passes of the search over a source of `num_documents`, and returns each part's drop lists.

        What depends on all of the parts is written into `folder`.
        """
        scans = [Scan(part, index) for index in self.indexes for part in parts]
        surveys = [SurveyTask(part, self.held_out_index) for part in parts] if self.held_out_index else []
        run_pass([*scans, *surveys], SEARCH_LABEL)
        copies = []
        if self.held_out_index:
            weights = folder / f"pass-{self.held_out_index.stem}-{digest(folder.name)}.pickle"
            outputs = tuple(survey.output for survey in surveys)
            run_pass([WeighTask(weights, self.held_out_index, outputs, num_documents)], "counting shared text")
            copies = [ListCopiesTask(part, survey, weights) for part, survey in zip(parts, outputs, strict=True)]
            run_pass(copies, "listing copies of held-out text")
        return [
            SearchDropLists(
                items=tuple(Scan(part, index).output for index in self.indexes),
                heldout_copies=(copies[number].output,) if copies else (),
            )
            for number, part in enumerate(parts)
        ]

    def matches_in(self, build: TokenizedDataset, tokenizer: TokenizerFile, run_pass: RunPass) -> Matches:
        """Searches a finished build's decoded shards. Returns the matches by position among its training tokens."""
        shards = list(map(build.open_shard, build.manifest.train))
        parts = [
            PretokenizedPart(build.folder / "scans" / f"{index:05d}", tokenizer, shard.prefix)
            for index, shard in enumerate(shards)
        ]
        *first_documents, num_documents = build.shard_starts
        rows = []
        tokens_before = 0
        drop_lists_by_shard = self.search(parts, num_documents, build.folder / "scans", run_pass)
        searched = zip(shards, first_documents, drop_lists_by_shard, strict=True)
        for shard, first_document, drop_lists in searched:
            lengths = np.diff(shard.document_offsets(OpenFiles(), 0, shard.documents))
            lengths[np.isin(first_document + np.arange(shard.documents), build.skipped)] = 0
            ends = tokens_before + np.cumsum(lengths)
            for number, label in labelled_documents([*drop_lists.items, *drop_lists.heldout_copies]):
                if lengths[number]:
                    rows.append((ends[number] - lengths[number], ends[number], first_document + number, label))
            tokens_before += int(lengths.sum())
        return Matches.of(rows)
