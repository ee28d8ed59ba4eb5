"""Reading single documents of a finished build, kept or dropped, with where they came from. It writes nothing.

A document's *dedup id* is its hash, in hex. A copy that dedup dropped has that of the document that was kept for it.
"""

import json
import random
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.parts.drop_list import parsed_lines
from data_prep.parts.part import Part, columns_of, document_hash, each_name, name_bytes, step_drops, texts_of
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.indexed_dataset import Shard
from data_prep.shards.manifest import DROPPED, DROPPED_COUNTS
from data_prep.shards.turns import hash_seed
from midtrain_common.errors import Damaged
from midtrain_common.files import Json, read_json

DEDUP_ID = re.compile(r"[0-9a-f]{16}")


class KeptDocument(NamedTuple):
    id: str
    place: str
    notes: Json
    """What source steps found out about it, such as its `quality`."""
    tokens: np.ndarray
    prompt_length: int
    dedup_id: str
    is_held_out: bool


class DroppedDocument(NamedTuple):
    id: str
    place: str
    reason: str
    evidence: str | list[Json]
    dedup_id: str | None
    text: str | None
    """None if its part is gone, or a step dropped it and its text was not stored."""


def dedup_id_of(hash_value: int) -> str:
    return f"{hash_value:016x}"


def kept_documents(
    dataset: TokenizedDataset, shard: Shard, rows: Sequence[int], is_held_out: bool
) -> Iterator[KeptDocument]:
    lines = shard.name_lines() if rows and shard.has_names else None
    for row in rows:
        notes = json.loads(lines[row]) if lines else shard.default_name(row)
        start, end = shard.document_offsets(dataset.files, row, row + 1).tolist()
        tokens = shard.read(dataset.files, start, end - start)
        seed = hash_seed(notes)
        prompt_length = notes.pop("prompt_tokens", 0)
        hashed = tokens.astype(dataset.manifest.token_type or tokens.dtype).tobytes()
        dedup_id = notes.pop("dedup_id", None) or dedup_id_of(document_hash(hashed, seed))
        yield KeptDocument(notes.pop("id"), notes.pop("place"), notes, tokens, prompt_length, dedup_id, is_held_out)


def by_container(numbers: Iterable[int], sizes: Sequence[int]) -> dict[int, list[int]]:
    """Divides numbers among consecutive files of these sizes. Returns each file's rows, by its index."""
    starts = [0, *accumulate(sizes)]
    rows = defaultdict(list)
    for number in sorted(numbers):
        index = bisect_right(starts, number) - 1
        rows[index].append(number - starts[index])
    return rows


def sample_kept(build: Path, count: int, seed: int, held_out: bool = False) -> list[KeptDocument]:
    """Returns up to `count` training or held-out documents, in the build's order. Each is as likely as any other."""
    dataset = TokenizedDataset(build)
    if held_out:
        prefixes = dataset.manifest.heldout
        sizes = [dataset.open_shard(prefix).documents for prefix in prefixes]
        skipped = np.empty(0, np.int64)
    else:
        prefixes = dataset.manifest.train[: len(dataset.shards_by_part())]
        sizes = dataset.manifest.train_documents[: len(prefixes)]
        skipped = dataset.skipped[dataset.skipped < sum(sizes)].astype(np.int64)
    total = sum(sizes) - len(skipped)
    ranks = np.array(random.Random(seed).sample(range(total), min(count, total)), np.int64)
    numbers = ranks + np.searchsorted(skipped - np.arange(len(skipped)), ranks, side="right")
    return [
        document
        for index, rows in by_container(numbers.tolist(), sizes).items()
        for document in kept_documents(dataset, dataset.open_shard(prefixes[index]), rows, held_out)
    ]


def listed_rows(path: Path) -> list[Json]:
    try:
        return list(parsed_lines(path.read_bytes().splitlines()))
    except (ValueError, FileNotFoundError):
        raise Damaged.rebuildable(path) from None


def part_of(path: Path, parts: Sequence[Part]) -> Part | None:
    """Returns the part whose dropped documents a build lists in this file, if it is still there."""
    index = int(path.stem)
    return parts[index] if index < len(parts) and parts[index].output.is_dir() else None


def identity(row: Json) -> tuple[str, str]:
    return row["id"], row["place"]


def with_texts(rows: Sequence[Json], part: Part | None) -> list[DroppedDocument]:
    """Returns some rows of one list of dropped documents, with what their part knows of them."""
    texts = {}
    dedup_ids = {}
    if part and rows:
        wanted = set(map(identity, rows))
        texts = {identity(row): row["text"] for row in step_drops(part) if identity(row) in wanted}
        names = enumerate(map(identity, parsed_lines(name_bytes(part).splitlines())))
        by_number = {number: name for number, name in names if name in wanted and name not in texts}
        hashes = columns_of(part).hashes
        for number, text in texts_of(part, by_number):
            texts[by_number[number]] = text
            dedup_ids[by_number[number]] = dedup_id_of(int(hashes[number]))
    return [
        DroppedDocument(
            *identity(row),
            row["reason"],
            row["evidence"],
            row.get("dedup_id") or dedup_ids.get(identity(row)),
            texts.get(identity(row)),
        )
        for row in rows
    ]


def preferring_texts(rows: Sequence[Json], part: Part, rng: random.Random) -> list[Json]:
    """Returns the rows, but in place of each step's drop with no text, one with the same reason that has its text."""
    chosen = set(map(identity, rows))
    spares = defaultdict(list)
    textless = set()
    for row in step_drops(part):
        if row["text"] is None and identity(row) in chosen:
            textless.add(identity(row))
        elif row["text"] is not None and identity(row) not in chosen:
            spares[row["reason"]].append(row)
    for same_reason in spares.values():
        rng.shuffle(same_reason)
    return [spares[row["reason"]].pop() if identity(row) in textless and spares[row["reason"]] else row for row in rows]


def dropped_counts(build: Path) -> dict[Path, dict[str, int]]:
    """Returns how many documents each of a build's lists holds, by reason."""
    if (build / DROPPED_COUNTS).is_file():
        return {build / name: counts for name, counts in read_json(build / DROPPED_COUNTS).items()}
    paths = sorted(build.glob(f"{DROPPED}/*.jsonl"))
    return {path: Counter(row["reason"] for row in listed_rows(path)) for path in paths}


def sample_dropped(
    build: Path, parts: Sequence[Part], count: int, seed: int, reason: str | None = None
) -> list[DroppedDocument]:
    """Returns up to `count` dropped documents, of one reason or of all. `parts` are the build's, or none."""
    counts = dropped_counts(build)
    paths = list(counts)
    sizes = [by_reason.get(reason, 0) if reason else sum(by_reason.values()) for by_reason in counts.values()]
    rng = random.Random(seed)
    documents = []
    for index, drawn in by_container(rng.sample(range(sum(sizes)), min(count, sum(sizes))), sizes).items():
        listed = [row for row in listed_rows(paths[index]) if reason in (None, row["reason"])]
        if len(listed) != sizes[index]:
            raise Damaged.rebuildable(paths[index])
        rows = [listed[row] for row in drawn]
        part = part_of(paths[index], parts)
        documents += with_texts(preferring_texts(rows, part, rng) if part else rows, part)
    return documents


def names_with_hash(parts: Sequence[Part], dedup_id: str) -> set[tuple[str, str]]:
    """Returns the id and place of each document of the parts whose own hash is this dedup id."""
    names = set()
    for part in parts:
        if part.output.is_dir():
            numbers = np.flatnonzero(columns_of(part).hashes == np.uint64(int(dedup_id, 16)))
            names |= {identity(name) for _, name in each_name(part, numbers)}
    return names


def find(build: Path, parts: Sequence[Part], document_id: str) -> list[KeptDocument | DroppedDocument]:
    """Returns the documents with this id or dedup id, the kept ones first. It reads every document's name."""
    by_hash = names_with_hash(parts, document_id) if DEDUP_ID.fullmatch(document_id) else set()
    ids = {document_id, *(name_id for name_id, _ in by_hash)}
    spellings = re.compile("|".join(re.escape(json.dumps(each)) for each in ids).encode())

    def is_wanted(name: Json) -> bool:
        return document_id in (name["id"], name.get("dedup_id")) or identity(name) in by_hash

    def rows_of(lines: Iterable[bytes]) -> list[tuple[int, Json]]:
        candidates = ((row, json.loads(line)) for row, line in enumerate(lines) if spellings.search(line))
        return [(row, name) for row, name in candidates if is_wanted(name)]

    def rows_in(shard: Shard) -> list[int]:
        if shard.has_names:
            return [row for row, _ in rows_of(shard.name_lines())]
        return sorted(row for row in map(shard.row_named, ids) if row is not None)

    dataset = TokenizedDataset(build)
    found: list[KeptDocument | DroppedDocument] = []
    for prefix, first in zip(
        dataset.manifest.train[: len(dataset.shards_by_part())], dataset.shard_starts, strict=False
    ):
        shard = dataset.open_shard(prefix)
        found += kept_documents(
            dataset,
            shard,
            [row for row in rows_in(shard) if not len(dataset.skipped_among(first + row, first + row + 1))],
            False,
        )
    for shard in map(dataset.open_shard, dataset.manifest.heldout):
        found += kept_documents(dataset, shard, rows_in(shard), True)
    for path in sorted(build.glob(f"{DROPPED}/*.jsonl")):
        found += with_texts([row for _, row in rows_of(path.read_bytes().splitlines())], part_of(path, parts))
    return found
