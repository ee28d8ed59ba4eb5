"""Building an index in passes of restartable tasks, which many machines may share.

The items are divided into *chunks*, each of one benchmark. Three passes work on each chunk. Between them, a task for
each benchmark counts what its items share. Then each table is written by a task of its own. Items that would make only
one chunk are indexed at once, by the first task.
"""

import pickle
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from backports import zstd

from data_prep.decontamination.index_rows import BatchRows, batch_rows, write_table
from data_prep.decontamination.indexing import (
    append_names,
    benchmark_of,
    characters_of,
    in_batches,
    write_index,
    write_summary,
)
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.statements import ItemBatch, count_sharing, list_candidates
from data_prep.decontamination.templates import Templates, hash_items
from data_prep.read.tasks import RunPass
from midtrain_common.errors import Damaged
from midtrain_common.files import Json, file_digest, new_folder, partial_name

CHUNK_CHARACTERS = 1 << 22


class Chunks(NamedTuple):
    """How the items were divided."""

    by_benchmark: list[list[int]]
    """The numbers of each benchmark's chunks."""
    num_characters: int


class Files(NamedTuple):
    """Finished files of the index, which lie in the folder of the task that wrote them."""

    digests: dict[str, str]
    summary: Json

    @staticmethod
    def of(paths: Iterable[Path], summary: Json) -> "Files":
        return Files({path.name: file_digest(path) for path in paths}, summary)


def save(path: Path, value: Any) -> None:
    path.write_bytes(zstd.compress(pickle.dumps(value), options={zstd.CompressionParameter.checksum_flag: 1}))


@dataclass(frozen=True)
class IndexTask:
    """A task whose output is a folder that `write` fills."""

    output: Path
    write: Callable[[Path], None]
    index: Path

    def do(self) -> None:
        # Another machine may have finished the index, and deleted all outputs.
        if not self.index.exists():
            with new_folder(self.output) as folder:
                self.write(folder)


@dataclass(frozen=True)
class IndexBuild:
    """The passes that make one index. Each `_write_…` method is the work of one kind of task."""

    item_sets: tuple[ItemSet, ...]
    embedding_model: str | None
    index: Path

    @property
    def scratch(self) -> Path:
        """The folder of the tasks' outputs. It lies among the index's drafts, and is deleted with them."""
        return partial_name(self.index) / "passes"

    def begin(self, run_pass: RunPass) -> None:
        """Reads the items. If they are few, that makes the whole index."""
        if not self.index.exists():
            run_pass([ReadTask(self)], "indexing benchmarks")

    def run(self, run_pass: RunPass) -> None:
        """Runs all that is missing. `run_pass` must not return before a pass is whole."""
        self.begin(run_pass)
        try:
            chunks = self._load("items", "chunks")
        except Damaged:
            # A finished index has no scratch, and another machine may finish it at any moment.
            if self.index.exists():
                return
            raise
        self._run_on_chunks(chunks, run_pass)

    def _run_on_chunks(self, chunks: Chunks, run_pass: RunPass) -> None:
        def run(name: str, write: Callable[..., None], arguments: dict[int, tuple] | dict[str, tuple]) -> None:
            tasks = [
                IndexTask(self.scratch / f"{name}-{key}", partial(write, *given), self.index)
                for key, given in arguments.items()
            ]
            run_pass(tasks, f"indexing benchmarks: {name}")

        each_benchmark = {number: (own,) for number, own in enumerate(chunks.by_benchmark)}
        each_chunk = {chunk: (number, chunk) for number, own in enumerate(chunks.by_benchmark) for chunk in own}
        run("hashes", self._write_hashes, {chunk: (chunk,) for chunk in each_chunk})
        run("templates", self._write_templates, each_benchmark)
        run("candidates", self._write_candidates, each_chunk)
        run("sharing", self._write_sharing, each_benchmark)
        run("rows", self._write_rows, each_chunk)
        run("table", self._write_table, {table: (table, chunks) for table in BatchRows._fields})
        run_pass([IndexTask(self.index, self._gather, self.index)], "indexing benchmarks")

    def _load(self, task: str, name: str) -> Any:
        """A value that a task has saved."""
        try:
            return pickle.loads(zstd.decompress((self.scratch / task / name).read_bytes()))
        except (FileNotFoundError, EOFError, zstd.ZstdError):
            raise Damaged.rebuildable(self.scratch) from None

    def write_chunks(self, items: Iterable[BenchmarkItem], folder: Path) -> None:
        by_benchmark: dict[str, list[int]] = {}
        unsaved: dict[str, list[ItemBatch]] = {}
        unsaved_characters: dict[str, int] = {}
        num_characters = 0

        def save_chunk(benchmark: str) -> None:
            number = sum(map(len, by_benchmark.values()))
            save(folder / f"chunk-{number}", unsaved.pop(benchmark))
            del unsaved_characters[benchmark]
            by_benchmark[benchmark].append(number)

        for batch in in_batches(items):
            benchmark = benchmark_of(batch)
            characters = sum(map(characters_of, batch.values()))
            append_names(folder, batch)
            by_benchmark.setdefault(benchmark, [])
            unsaved.setdefault(benchmark, []).append(batch)
            unsaved_characters[benchmark] = unsaved_characters.get(benchmark, 0) + characters
            num_characters += characters
            if unsaved_characters[benchmark] >= CHUNK_CHARACTERS:
                save_chunk(benchmark)
        for benchmark in list(unsaved):
            save_chunk(benchmark)
        save(folder / "files", Files.of(folder.glob("items.*"), {}))
        save(folder / "chunks", Chunks(list(by_benchmark.values()), num_characters))

    def _write_hashes(self, chunk: int, folder: Path) -> None:
        save(folder / "hashes", [hash_items(batch.values()) for batch in self._load("items", f"chunk-{chunk}")])

    def _write_templates(self, chunks: list[int], folder: Path) -> None:
        hashes = [batch for chunk in chunks for batch in self._load(f"hashes-{chunk}", "hashes")]
        save(folder / "templates", Templates(hashes))

    def _write_candidates(self, benchmark: int, chunk: int, folder: Path) -> None:
        templates = self._load(f"templates-{benchmark}", "templates")
        listed = [list_candidates(batch, templates) for batch in self._load("items", f"chunk-{chunk}")]
        save(folder / "listed", listed)
        save(folder / "holders", [batch.holders for batch in listed])

    def _write_sharing(self, chunks: list[int], folder: Path) -> None:
        holders = {chunk: self._load(f"candidates-{chunk}", "holders") for chunk in chunks}
        sharing = iter(count_sharing([batch for batches in holders.values() for batch in batches]))
        for chunk, batches in holders.items():
            save(folder / f"chunk-{chunk}", [next(sharing) for _ in batches])

    def _write_rows(self, benchmark: int, chunk: int, folder: Path) -> None:
        templates = self._load(f"templates-{benchmark}", "templates")
        listed = self._load(f"candidates-{chunk}", "listed")
        sharing = self._load(f"sharing-{benchmark}", f"chunk-{chunk}")
        rows = [
            batch_rows(batch, counts, templates, benchmark, self.embedding_model)
            for batch, counts in zip(listed, sharing, strict=True)
        ]
        for table in BatchRows._fields:
            save(folder / table, [getattr(batch, table) for batch in rows])

    def _write_table(self, table: str, chunks: Chunks, folder: Path) -> None:
        batches = (
            batch for own in chunks.by_benchmark for chunk in own for batch in self._load(f"rows-{chunk}", table)
        )
        summary = write_table(table, batches, chunks.num_characters, folder)
        save(folder / "files", Files.of(folder.iterdir(), summary))

    def _gather(self, folder: Path) -> None:
        summary: Json = {}
        for task in ("items", *(f"table-{table}" for table in BatchRows._fields)):
            files: Files = self._load(task, "files")
            for name, digest in files.digests.items():
                path = self.scratch / task / name
                if not path.is_file() or file_digest(shutil.copyfile(path, folder / name)) != digest:
                    raise Damaged.rebuildable(self.scratch)
            summary |= files.summary
        write_summary(folder, summary, self.embedding_model)


@dataclass(frozen=True)
class ReadTask:
    """The first task. It divides the items into chunks, or writes the whole index if they are few."""

    build: IndexBuild

    @property
    def output(self) -> Path:
        return self.build.scratch / "items"

    def do(self) -> None:
        build = self.build
        if build.index.exists():
            return
        items = chain.from_iterable(item_set.read() for item_set in build.item_sets)
        first_items, are_all = read_up_to(items, CHUNK_CHARACTERS)
        if are_all:
            with new_folder(build.index) as folder:
                write_index(first_items, build.embedding_model, folder)
        else:
            with new_folder(self.output) as folder:
                build.write_chunks(chain(first_items, items), folder)


def read_up_to(items: Iterator[BenchmarkItem], max_characters: int) -> tuple[list[BenchmarkItem], bool]:
    """The items up to the one that exceeds that length, and whether they are all."""
    first_items = []
    for item in items:
        first_items.append(item)
        max_characters -= characters_of(item)
        if max_characters < 0:
            return first_items, False
    return first_items, True
