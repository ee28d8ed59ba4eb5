"""An index: a folder of flat arrays with all that the matchers know of some benchmarks' items.

Here one is built in memory, and checked. `index_passes` builds a large one by the same steps, as tasks.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.decontamination.index_rows import BatchRows, batch_rows, write_table
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.statements import ItemBatch, count_sharing, list_candidates
from data_prep.decontamination.storage import append_records
from data_prep.decontamination.templates import Templates, hash_items
from data_prep.shards.checksums import sums_of
from data_prep.shards.manifest import BenchmarkCoverage
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import Json, read_json, write_json

# The files of an index, besides those of the matchers.
SUMMARY = "index.json"
"""Each benchmark's `BenchmarkCoverage`, the statements that the self-test plants, and the size of every other file."""
CHECKSUMS = "index.sums"
"""Of the SUMMARY and the files that it lists."""
ITEM_NAMES = "items.jsonl"

BATCH_CHARACTERS = 1 << 17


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


def benchmark_of(batch: ItemBatch) -> str:
    return next(iter(batch.values())).benchmark


def append_names(folder: Path, batch: ItemBatch) -> None:
    append_records(folder / ITEM_NAMES, ((item.benchmark, item.name) for item in batch.values()))


def write_index(items: Iterable[BenchmarkItem], embedding_model: str | None, folder: Path) -> None:
    """Writes the index of the items into an empty folder. What is shared is counted within each benchmark by itself."""
    benchmarks: dict[str, list[ItemBatch]] = {}
    num_characters = 0
    for batch in in_batches(items):
        benchmarks.setdefault(benchmark_of(batch), []).append(batch)
        append_names(folder, batch)
        num_characters += sum(map(characters_of, batch.values()))
    rows = []
    for number, batches in enumerate(benchmarks.values()):
        templates = Templates([hash_items(batch.values()) for batch in batches])
        listed = [list_candidates(batch, templates) for batch in batches]
        for each, sharing in zip(listed, count_sharing([each.holders for each in listed]), strict=True):
            rows.append(batch_rows(each, sharing, templates, number, embedding_model))
    summary: Json = {}
    for table in BatchRows._fields:
        summary |= write_table(table, (getattr(each, table) for each in rows), num_characters, folder)
    write_summary(folder, summary, embedding_model)


def write_summary(folder: Path, summary: Json, embedding_model: str | None) -> None:
    """Completes an index whose tables are written. `summary` is what their writers returned."""
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    write_json(folder / SUMMARY, summary | {"embedding_model": embedding_model, "sizes": sizes})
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
