"""Building an index: a folder of flat arrays with all that the matchers know of some benchmarks' items.

The items are read once, as a stream, and are then worked on in batches from scratch files.
"""

import shutil
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from data_prep.decontamination.candidates import Statement, is_long
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.matchers.anchors import AnchorIndexer
from data_prep.decontamination.matchers.code import CodeIndexer
from data_prep.decontamination.matchers.exact import STATEMENT_ANCHORS, as_stored
from data_prep.decontamination.matchers.ngram_index import NgramIndexer
from data_prep.decontamination.matchers.paraphrase import index_paraphrases
from data_prep.decontamination.matchers.typos import TypoIndexer
from data_prep.decontamination.statements import AnalysedItem, BenchmarkAnalysis, ItemBatch
from data_prep.decontamination.stems import is_stem
from data_prep.decontamination.storage import Spool, append, append_records
from data_prep.shards.checksums import Damaged, sums_of
from data_prep.shards.manifest import BenchmarkCoverage
from data_prep.text.normalize import NormalizedText
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, read_json, write_json

# The files of an index, besides those of the matchers.
SUMMARY = "index.json"
"""Each benchmark's `BenchmarkCoverage`, the statements that the self-test plants, and the size of every other file."""
CHECKSUMS = "index.sums"
"""Of the SUMMARY and the files that it lists."""
ITEM_NAMES = "items.jsonl"
STATEMENTS = "statements.jsonl"
PROTECTED = "protected"

BATCH_CHARACTERS = 1 << 17
CHARACTERS_PER_UNIT = 4
"""A guess, which only decides into how many scratch files the n-grams are divided."""
PLANTED_ITEMS = 5
"""How many of each benchmark's items the self-test looks for, at most."""


def coverage_in(summary: Json) -> dict[str, BenchmarkCoverage]:
    return {name: BenchmarkCoverage(**counts) for name, counts in summary["benchmarks"].items()}


def characters_of(item: BenchmarkItem) -> int:
    return len(item.question) + len(item.answer)


def in_batches(items: Iterable[BenchmarkItem]) -> Iterator[ItemBatch]:
    """Numbers the items, and yields them in batches of about BATCH_CHARACTERS."""
    batch: ItemBatch = {}
    size = 0
    for index, item in enumerate(items):
        if batch and (size >= BATCH_CHARACTERS or item.benchmark != batch[index - 1].benchmark):
            yield batch
            batch = {}
            size = 0
        batch[index] = item
        # A tiny item is still several objects.
        size += characters_of(item) + 100
    if batch:
        yield batch


def is_asked(statement: Statement) -> bool:
    """Whether it is a question, or a part of one, that counts without an answer."""
    return statement.role in ("question", "symbols", "formula") and not statement.is_garbled


def is_protected(analysed: AnalysedItem) -> bool:
    """Whether an item's question, or that one's last field, counts alone."""
    item = analysed.item
    asked = item.parts[-1] if item.parts else item.question
    return any(is_asked(statement) and statement.text == asked for statement in analysed.statements)


def count_coverage(batch: Sequence[AnalysedItem]) -> dict[str, int]:
    """The fields of a `BenchmarkCoverage`, for these items."""
    roles = [{statement.role for statement in analysed.statements} for analysed in batch]
    has_answer = [bool(analysed.item.answer) for analysed in batch]
    return {
        "items": len(batch),
        "too_short": sum(not is_protected(analysed) for analysed in batch),
        "unprotected": sum(own_roles <= {"support"} for own_roles in roles),
        "short_answers": sum(has and "answer" not in own for has, own in zip(has_answer, roles, strict=True)),
    }


class StatementIndexer:
    """Numbers and stores the statements of one benchmark after another, and hands them to the matchers' indexers."""

    def __init__(self, folder: Path, scratch: Path, expected_units: int, embedding_model: str | None) -> None:
        self._folder = folder
        self._embedding_model = embedding_model
        self._exact = AnchorIndexer(folder / STATEMENT_ANCHORS, scratch, expected_units)
        self._typos = TypoIndexer(folder, scratch, expected_units)
        self._ngrams = NgramIndexer(folder, scratch, expected_units)
        self._num_statements = 0
        self._coverage: dict[str, Counter[str]] = {}
        self._planted: list[int] = []

    def add_benchmark(self, name: str, analysis: BenchmarkAnalysis) -> None:
        benchmark_number = len(self._coverage)
        coverage = self._coverage[name] = Counter()
        plantable = array("I")
        for batch in analysis.analysed_batches():
            coverage.update(count_coverage(batch))
            statements = [statement for analysed in batch for statement in analysed.statements]
            if not statements:
                continue
            first_number = self._num_statements
            self._num_statements += len(statements)
            normalized = NormalizedText([statement.text for statement in statements])
            self._exact.add(
                np.arange(first_number, self._num_statements),
                normalized,
                is_garbled=np.array([statement.is_garbled for statement in statements]),
                is_sought=np.array([statement.role != "support" for statement in statements]),
            )
            self._typos.add(statements, normalized)
            self._ngrams.add(batch, first_number, normalized, benchmark_number, analysis.templates.num_questions)
            append_records(self._folder / STATEMENTS, map(as_stored, statements))
            append(self._folder / PROTECTED, np.array([each.number for each in batch if is_protected(each)], np.uint32))
            plantable.extend(
                number
                for number, statement in enumerate(statements, first_number)
                if is_asked(statement) and not is_long(statement.text)
            )
            if self._embedding_model:
                questions = {
                    analysed.number: analysed.own_question
                    for analysed in batch
                    if any(map(is_asked, analysed.statements)) and not is_stem(analysed.own_question)
                }
                index_paraphrases(self._folder, questions, self._embedding_model)
        self._planted += plantable[:: len(plantable) // PLANTED_ITEMS + 1]

    def finish(self) -> Json:
        """Writes the matchers' tables, and returns its part of the SUMMARY."""
        self._exact.finish()
        self._typos.finish()
        self._ngrams.finish()
        return {"benchmarks": self._coverage, "planted": self._planted, "embedding_model": self._embedding_model}


def write_index(items: Iterable[BenchmarkItem], embedding_model: str | None, folder: Path) -> None:
    """Writes the index of the items into an empty folder. What is shared is counted within each benchmark by itself."""
    scratch = folder / "scratch"
    scratch.mkdir()
    spools: dict[str, Spool[ItemBatch]] = {}
    code = CodeIndexer(folder)
    characters = 0
    for batch in in_batches(items):
        benchmark = next(iter(batch.values())).benchmark
        spools.setdefault(benchmark, Spool(scratch / f"items-{len(spools)}")).append(batch)
        append_records(folder / ITEM_NAMES, ((item.benchmark, item.name) for item in batch.values()))
        code.add(batch)
        characters += sum(map(characters_of, batch.values()))
    code.finish()

    indexer = StatementIndexer(folder, scratch, characters // CHARACTERS_PER_UNIT, embedding_model)
    for benchmark, spool in spools.items():
        indexer.add_benchmark(benchmark, BenchmarkAnalysis(spool, scratch / "candidates"))
        spool.delete()
    summary = indexer.finish()
    shutil.rmtree(scratch)
    write_json(
        folder / SUMMARY, summary | {"sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())}}
    )
    (folder / CHECKSUMS).write_bytes(checksums_of(folder))


def checksums_of(index: Path) -> bytes:
    return sums_of([index / name for name in (SUMMARY, *read_json(index / SUMMARY)["sizes"])])


def verify_index(index: Path) -> None:
    """Reads all of an index, and raises unless it is as it was written."""
    try:
        is_sound = checksums_of(index) == (index / CHECKSUMS).read_bytes()
    except (FileNotFoundError, KeyError, ValueError, MidtrainError):
        is_sound = False
    if not is_sound:
        raise Damaged.rebuildable(index)
