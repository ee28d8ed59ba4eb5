"""Searching a source for the text that the recipe's sources protect: their held-out documents, and probes' data."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.assembly.selection import PartSelection, in_groups
from data_prep.build.matches import Matches
from data_prep.decontamination.benchmarks import Benchmarks, Scan, verify_indexes_of
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.templates import Templates, hash_items
from data_prep.heldout.documents import HeldOutDocument
from data_prep.heldout.search import find_copies, survey_tasks
from data_prep.parts.drop_list import labelled_documents
from data_prep.parts.part import Part, PretokenizedPart, PromptedText, prompted_texts
from data_prep.parts.part_list import PartList
from data_prep.parts.prompts import without_labels
from data_prep.read.documents import EXCHANGES
from data_prep.read.tasks import RunPass
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import OpenFiles
from data_prep.tokenization.fim_order import BETWEEN_READINGS
from data_prep.tokenization.tokenizer import TokenizerFile
from midtrain_common.files import digest, read_json, write_json
from recipes.schema.sources import Shape

SEARCH_LABEL = "looking for scored text"
COLLECTED = "collected"
"""The scratch folder of `CollectTask`."""
PROBE_OF_SHAPE: dict[Shape, str] = {"text": "sft", "chats": "sft", "pairs": "dpo", "problems": "rlvr"}
"""How the name starts under which matches of a probe's source are counted."""
TEMPLATE_SAMPLE = 500
"""How many of a source's first documents are used, with the held-out ones, to find what all its prompts share."""


@dataclass(frozen=True)
class ProtectedText:
    """The text of one source that the others must not train on. It is the result of a build's first half."""

    held_out: list[HeldOutDocument]
    sft_index: str | None = None
    """For a probe's data, the folder name of the index of all of its documents."""
    made_from: str | None = None
    """A digest of the parts that it was taken from. A step that draws at random makes deleted parts again otherwise."""

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @staticmethod
    def load(path: Path) -> "ProtectedText":
        content = read_json(path)
        held_out = [HeldOutDocument(**document) for document in content["held_out"]]
        return ProtectedText(held_out, content.get("sft_index"), content.get("made_from"))


def without_template(prompt: str, templates: Templates) -> str:
    """Returns a prompt without the sentences at its start and end that many prompts share."""
    unshared = templates.divide(prompt).own
    if not unshared:
        return prompt
    return prompt[prompt.index(unshared[0]) : prompt.rindex(unshared[-1]) + len(unshared[-1])]


@dataclass(frozen=True)
class CollectTask:
    """Saves the held-out documents of some parts."""

    output: Path
    source: str
    selections: Sequence[PartSelection]

    def do(self) -> None:
        documents = [
            HeldOutDocument(self.source, document.id, text, document.prompt if document.prompt in text else "")
            for selection in self.selections
            for document in prompted_texts(selection.part, selection.columns().is_held_out)
            # A copy is measured against one reading, and not against all of them together.
            for text in document.text.split(BETWEEN_READINGS)
        ]
        ProtectedText(documents).save(self.output)


@dataclass(frozen=True)
class ProtectTask:
    """Writes a source's `ProtectedText`, with one held-out document for each distinct text."""

    output: Path
    source: str
    collected: Sequence[Path]
    parts: PartList
    sft_index: str | None
    made_from: str

    def _first_prompts(self) -> Iterator[str]:
        firsts = accumulate(self.parts.documents, initial=0)
        for part, count, first in zip(self.parts.parts, self.parts.documents, firsts, strict=False):
            if first >= TEMPLATE_SAMPLE:
                return
            is_sampled = first + np.arange(count) < TEMPLATE_SAMPLE
            yield from (document.prompt for document in prompted_texts(part, is_sampled))

    def do(self) -> None:
        by_text: dict[str, HeldOutDocument] = {}
        for path in self.collected:
            for document in ProtectedText.load(path).held_out:
                by_text.setdefault(document.text, document)
        documents = list(by_text.values())
        if prompts := {document.prompt for document in documents if document.prompt}:
            prompts.update(self._first_prompts())
            templates = Templates([hash_items([BenchmarkItem(self.source, "", prompt) for prompt in sorted(prompts)])])
            documents = [replace(each, question=without_template(each.prompt, templates)) for each in documents]
        ProtectedText(documents, self.sft_index, self.made_from).save(self.output)


def save_protected(
    path: Path,
    source: str,
    selections: Sequence[PartSelection],
    parts: PartList,
    sft_index: str | None,
    made_from: str,
    run_pass: RunPass,
) -> None:
    """Writes a source's `ProtectedText` unless it exists, after one pass over the parts that hold anything out."""
    if path.is_file():
        return
    groups = in_groups([selection for selection in selections if selection.may_hold_out])
    folder = parts.folder / COLLECTED
    name = digest([path.stem, made_from])
    tasks = [CollectTask(folder / f"{name}-{index}.json", source, group) for index, group in enumerate(groups)]
    run_pass(tasks, "collecting held-out documents")
    run_pass([ProtectTask(path, source, [task.output for task in tasks], parts, sft_index, made_from)], "saving them")


def exchanges_of(document: PromptedText, noted: list[list[int]] | None) -> list[tuple[str, str]]:
    """Returns a document's questions, each with an answer to it. `noted` is its note `EXCHANGES`, if it has one."""
    text = document.text
    if noted:
        return [(text[start:end], text[answer_start:answer_end]) for start, end, answer_start, answer_end in noted]
    return [(without_labels(document.prompt), text[document.prompt_end :]) if document.prompt else (text, "")]


def probe_items(label: str, parts: Sequence[Part]) -> Iterator[BenchmarkItem]:
    """Yields each document of a probe's data as benchmark items: its `exchanges`, or its prompt and its response."""
    for part in parts:
        for document, name in zip(prompted_texts(part), part.names(), strict=True):
            for question, answer in exchanges_of(document, json.loads(name).get(EXCHANGES)):
                yield BenchmarkItem(label, document.id, question, answer, has_telling_signatures=False)


def probe_benchmarks(source: str, shape: Shape, parts: PartList, indexes: Path) -> Benchmarks:
    """Returns a probe's data as items to protect."""
    items = ItemSet(
        digest([source, parts.digest]), partial(probe_items, f"{PROBE_OF_SHAPE[shape]}/{source}", parts.parts)
    )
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
        verify_indexes_of(scans)
        surveys = survey_tasks(parts, self.held_out_index) if self.held_out_index else []
        run_pass([*scans, *surveys], SEARCH_LABEL)
        copies = find_copies(parts, self.held_out_index, num_documents, folder, run_pass) if self.held_out_index else []
        return [
            SearchDropLists(
                items=tuple(Scan(part, index).output for index in self.indexes),
                heldout_copies=(copies[number],) if copies else (),
            )
            for number, part in enumerate(parts)
        ]

    def matches_in(self, build: TokenizedDataset, tokenizer: TokenizerFile, run_pass: RunPass) -> Matches:
        """Searches a finished build's decoded shards. Returns the matches by position among its training tokens."""
        shards = list(map(build.open_shard, build.manifest.train))
        parts = [
            PretokenizedPart(
                build.folder / "scans" / f"{index:05d}", tokenizer, shard.prefix, fim_tokens=build.manifest.fim_tokens
            )
            for index, shard in enumerate(shards)
        ]
        *first_documents, num_documents = build.shard_starts
        rows = []
        tokens_before = 0
        drop_lists_by_shard = self.search(parts, num_documents, build.folder / "scans", run_pass)
        searched = zip(shards, first_documents, drop_lists_by_shard, strict=True)
        for shard, first_document, drop_lists in searched:
            lengths = np.diff(shard.document_offsets(OpenFiles(), 0, shard.documents))
            lengths[build.skipped_among(first_document, first_document + shard.documents) - first_document] = 0
            ends = tokens_before + np.cumsum(lengths)
            for number, label in labelled_documents([*drop_lists.items, *drop_lists.heldout_copies]):
                if lengths[number]:
                    rows.append((ends[number] - lengths[number], ends[number], first_document + number, label))
            tokens_before += int(lengths.sum())
        return Matches.of(rows)
