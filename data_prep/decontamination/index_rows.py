"""What a batch of items adds to each table of an index, and the writing of each table from the rows of all batches."""

import shutil
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_prep.decontamination.candidates import Statement, is_long
from data_prep.decontamination.matchers.anchors import AnchorIndexer, PhraseRuns, phrase_runs
from data_prep.decontamination.matchers.code import FunctionRows, write_code_tables
from data_prep.decontamination.matchers.exact import STATEMENT_ANCHORS, as_stored
from data_prep.decontamination.matchers.ngram_index import NgramIndexer, NgramRows, ngram_rows
from data_prep.decontamination.matchers.paraphrase import EmbeddedQuestions, append_questions, embed_questions
from data_prep.decontamination.matchers.typos import TypoRows, typo_rows, write_typo_tables
from data_prep.decontamination.statements import AnalysedItem, ListedBatch, analyse
from data_prep.decontamination.stems import is_stem
from data_prep.decontamination.storage import append, append_records
from data_prep.decontamination.templates import Templates
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import Json

STATEMENTS = "statements.jsonl"
PROTECTED = "protected"
CHARACTERS_PER_UNIT = 4
"""A guess, which only decides into how many scratch files the n-grams are divided."""
PLANTED_ITEMS = 5
"""How many of each benchmark's items the self-test looks for, at most."""


class StatementRows(NamedTuple):
    """A batch's statements as they are stored, and what the index says of its items."""

    benchmark: str
    records: list[Sequence[Any]]
    plantable: list[int]
    """The statements that the self-test may look for, numbered from 0."""
    protected_items: list[int]
    coverage: dict[str, int]
    paraphrases: EmbeddedQuestions | None


class BatchRows(NamedTuple):
    """A batch's rows for each of the tables, which are written apart."""

    ngrams: NgramRows
    anchors: PhraseRuns
    typos: TypoRows
    code: FunctionRows
    statements: StatementRows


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


def statement_rows(items: Sequence[AnalysedItem], embedding_model: str | None) -> StatementRows:
    statements = [statement for analysed in items for statement in analysed.statements]
    paraphrases = None
    if embedding_model:
        questions = {
            analysed.number: analysed.own_question
            for analysed in items
            if any(map(is_asked, analysed.statements)) and not is_stem(analysed.own_question)
        }
        paraphrases = embed_questions(questions, embedding_model)
    return StatementRows(
        benchmark=items[0].item.benchmark,
        records=list(map(as_stored, statements)),
        plantable=[number for number, each in enumerate(statements) if is_asked(each) and not is_long(each.text)],
        protected_items=[analysed.number for analysed in items if is_protected(analysed)],
        coverage=count_coverage(items),
        paraphrases=paraphrases,
    )


def batch_rows(
    batch: ListedBatch, sharing: np.ndarray, templates: Templates, benchmark: int, embedding_model: str | None
) -> BatchRows:
    """The rows of a batch of the benchmark number `benchmark`. `sharing` is its part of what `count_sharing` gives."""
    items = analyse(batch, sharing, templates.threshold)
    statements = [statement for analysed in items for statement in analysed.statements]
    normalized = NormalizedText([statement.text for statement in statements])
    is_garbled = np.array([statement.is_garbled for statement in statements], bool)
    is_sought = np.array([statement.role != "support" for statement in statements], bool)
    functions = FunctionRows()
    for analysed in items:
        functions.add(analysed.number, analysed.item)
    return BatchRows(
        ngrams=ngram_rows(items, normalized, benchmark, templates.num_questions),
        anchors=phrase_runs(normalized, is_garbled, is_sought),
        typos=typo_rows(statements, normalized),
        code=functions,
        statements=statement_rows(items, embedding_model),
    )


def write_statements(batches: Iterable[StatementRows], folder: Path) -> Json:
    """Stores the statements. Returns each benchmark's coverage, and the statements that the self-test plants."""
    coverage: dict[str, Counter[str]] = {}
    plantable: dict[str, array[int]] = {}
    num_statements = 0
    for batch in batches:
        append_records(folder / STATEMENTS, batch.records)
        append(folder / PROTECTED, np.array(batch.protected_items, np.uint32))
        if batch.paraphrases:
            append_questions(folder, batch.paraphrases)
        coverage.setdefault(batch.benchmark, Counter()).update(batch.coverage)
        plantable.setdefault(batch.benchmark, array("I")).extend(num_statements + each for each in batch.plantable)
        num_statements += len(batch.records)
    planted = [number for numbers in plantable.values() for number in numbers[:: len(numbers) // PLANTED_ITEMS + 1]]
    return {"benchmarks": coverage, "planted": planted}


def write_table(table: str, batches: Iterable[Any], num_characters: int, folder: Path) -> Json:
    """Writes the files of one field of `BatchRows`, given that field of every batch. Returns its part of the summary.

    `num_characters` is the length of all items.
    """
    if table == "statements":
        return write_statements(batches, folder)
    scratch = folder / "scratch"
    scratch.mkdir()
    expected_units = num_characters // CHARACTERS_PER_UNIT
    if table == "code":
        write_code_tables(batches, folder)
    elif table == "typos":
        write_typo_tables(batches, folder, scratch, expected_units)
    else:
        indexer = (
            NgramIndexer(folder, scratch, expected_units)
            if table == "ngrams"
            else AnchorIndexer(folder / STATEMENT_ANCHORS, scratch, expected_units)
        )
        for batch in batches:
            indexer.add(batch)
        indexer.finish()
    shutil.rmtree(scratch)
    return {}
