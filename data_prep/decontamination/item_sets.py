"""Sets of items that are named by a key and read only when their index is built, and the sets of a recipe's files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from data_prep.decontamination.items import (
    BenchmarkItem,
    fields_in,
    passage_question_items,
    question_and_answer,
    read_items,
    tool_call_items,
)
from data_prep.read.inputs import find_inputs
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import digest, read_json, write_json
from recipes.schema.recipe import Recipe
from recipes.schema.ruler import INPUT_KEYS

READING_VERSION = 1
"""Raise it when the same files come to give other items, so that remembered keys are not used."""
ReadItems = Callable[[], Iterable[BenchmarkItem]]


@dataclass(frozen=True)
class ItemSet:
    """Items that can be streamed. It is small enough to be part of a task, however many they are."""

    key: str
    """A digest of all that decides the items."""
    read: ReadItems

    @staticmethod
    def of(items: Iterable[BenchmarkItem]) -> "ItemSet":
        """The set of a few items that are in memory."""
        listed = tuple(items)
        return ItemSet(content_key(listed), partial(iter, listed))


def as_bytes(item: BenchmarkItem) -> bytes:
    return repr(tuple(vars(item).values())).encode()


def content_key(items: Iterable[BenchmarkItem]) -> str:
    hasher = xxhash.xxh3_64()
    for item in items:
        hasher.update(as_bytes(item))
    return hasher.hexdigest()


def read_unchanged(read: ReadItems, key: str, origin: str) -> Iterator[BenchmarkItem]:
    """Yields the items, and then raises if they are no longer those that have this `content_key`."""
    hasher = xxhash.xxh3_64()
    with error_context(origin):
        for item in read():
            hasher.update(as_bytes(item))
            yield item
        if hasher.hexdigest() != key:
            raise MidtrainError("its items changed while the data was being prepared. Run the command again.")


def keyed_by_content(read: ReadItems, stamp: Any, origin: str, folder: Path, may_write: bool) -> ItemSet:
    """A set whose key is a digest of its items, so that a file which was only moved or touched causes no new scan.

    The key is remembered in `folder` under `stamp`, a JSON value that changes whenever the items may have. So only the
    first process reads them. `origin` is the recipe's key for them, for messages.
    """
    path = folder / "items" / f"{digest([READING_VERSION, stamp])}.json"
    if path.is_file():
        key = read_json(path)["key"]
    else:
        with error_context(origin):
            key = content_key(read())
        if may_write:
            write_json(path, {"key": key})
    return ItemSet(key, partial(read_unchanged, read, key, origin))


def file_item_sets(recipe: Recipe, folder: Path, may_write: bool) -> Iterator[ItemSet]:
    """A set for all files that the recipe scores or lists under `data.decontaminate`. lm-eval's are not here."""

    def item_set(origin: str, benchmark: str, patterns: list[str], question: list[str], answer: str | None) -> ItemSet:
        with error_context(origin):
            stamp = [benchmark, list(map(astuple, find_inputs(patterns))), question, answer]
        read = partial(read_items, benchmark, patterns, question, answer)
        return keyed_by_content(read, stamp, origin, folder, may_write)

    def read_by(reader: Callable[..., Iterable[BenchmarkItem]], name: str, key: str, *patterns: list[str]) -> ItemSet:
        """The set of a measurement whose files have a format of their own."""
        origin, benchmark = f"evals.{name}.{key}", f"{name}/{key}"
        with error_context(origin):
            stamp = [benchmark, *(list(map(astuple, find_inputs(files))) for files in patterns if files)]
        return keyed_by_content(partial(reader, benchmark, *patterns), stamp, origin, folder, may_write)

    for index, listed in enumerate(recipe.data.decontaminate):
        question = fields_in(listed.question)
        yield item_set(f"data.decontaminate.{index}", listed.name, listed.files, question, listed.answer)
    for name, capability in recipe.evals.items():
        for texts in (texts for texts in capability.texts if texts.files):
            with error_context(f"evals.{name}"):
                file_stem = PurePosixPath(find_inputs(texts.files)[0].url).name.split(".")[0]
            yield item_set(f"evals.{name}", f"{name}/{file_stem}", texts.files, *question_and_answer(texts.template))
        if sampled := capability.pass_at_k:
            # Tests hold the expected outputs, and so are a code problem's answer.
            answer = sampled.reference or sampled.tests
            question = fields_in(sampled.prompt)
            yield item_set(f"evals.{name}.pass_at_k", f"{name}/pass_at_k", sampled.files, question, answer)
        for task, files in capability.ruler.question_files.items() if capability.ruler else ():
            yield read_by(passage_question_items, name, f"ruler.{INPUT_KEYS[task]}", files)
        calls, loss = capability.tool_calls, capability.tool_call_loss
        if calls:
            yield read_by(tool_call_items, name, "tool_calls", calls.files, calls.answers)
        if loss and not (calls and calls.item_files == loss.item_files):
            yield read_by(tool_call_items, name, "tool_call_loss", loss.files, loss.answers)
