"""Drop lists: the documents of one part that a scan or dedup has found a reason to drop.

A drop list is a JSON Lines file. Its first line is a checksum of the rest, which has a line for each document.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import xxhash

from data_prep.parts.part import has_released_parts
from midtrain_common.errors import Damaged
from midtrain_common.files import Json, write_bytes

RELEASED_DEDUP_FOLDER = re.compile(r"(within|across)-(near|exact)(-\w+)?")
"""The folders in which the first release kept its lists of duplicates, which have no checksum."""
LEADING_NUMBER = re.compile(rb'^\{"number": ?(\d+)', re.MULTILINE)
ROWS_AT_ONCE = 10_000


class Drop(TypedDict):
    """Why a document is dropped."""

    reason: str
    evidence: str | list[Json]
    """For a duplicate, its original. Otherwise the benchmark items or held-out documents that it matches."""
    dedup_id: NotRequired[str]
    """For a duplicate, the hash of the document that it was dropped for. The first release recorded none."""


def hits_of(drop: Drop) -> list[Json]:
    """Returns the benchmark items or held-out documents that a dropped document matches. A duplicate has none."""
    return [] if isinstance(drop["evidence"], str) else drop["evidence"]


def held_out_label(source: str) -> str:
    return f"held-out text of {source}"


def labels_of(drop: Drop) -> set[str]:
    """Returns the names of the benchmarks and held-out sets that a dropped document matches. A duplicate has none."""
    return {hit.get("benchmark") or held_out_label(hit["source"]) for hit in hits_of(drop)}


def labelled_documents(drop_lists: Iterable[Path]) -> Iterator[tuple[int, str]]:
    """Yields pairs of a document's number and a label that it matches, from every list that names it."""
    for path in drop_lists:
        for number, drop in read_drop_lists([path]).items():
            if hits_of(drop):
                yield from ((number, label) for label in sorted(labels_of(drop)))


def parsed_lines(lines: Iterable[bytes]) -> Iterator[Json]:
    """Yields the object on each line of JSON. Parsing many lines as one array is several times faster."""
    for batch in batched(lines, ROWS_AT_ONCE):
        yield from json.loads(b"[" + b",".join(batch) + b"]")


def checksum_line(body: bytes) -> bytes:
    return json.dumps({"checksum": xxhash.xxh3_64_hexdigest(body)}).encode()


def write_drop_list(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes a drop list. Each row has the keys of a `Drop`, and the document's `number` in its part."""
    batches = batched((json.dumps(row) + "\n" for row in rows), ROWS_AT_ONCE)
    body = b"".join("".join(lines).encode() for lines in batches)
    write_bytes(path, checksum_line(body) + b"\n" + body)


def read_drop_lists(paths: Iterable[Path]) -> dict[int, Drop]:
    """Returns the drops by document number. Where several lists name a document, the first gives its reason."""
    drops: dict[int, Drop] = {}
    for path in paths:
        try:
            for row in parsed_lines(verified_body(path).splitlines()):
                drop = drops.setdefault(row["number"], drop_in(row))
                if "dedup_id" in row and "dedup_id" in drop:
                    # Its original within the source is itself a copy of an earlier source's document.
                    drop["dedup_id"] = row["dedup_id"]
        except (ValueError, KeyError):
            raise Damaged.rebuildable(path) from None
    return drops


def drop_in(row: Json) -> Drop:
    """Returns the drop that a row describes, without the row's other keys."""
    drop = Drop(reason=row["reason"], evidence=row["evidence"])
    if "dedup_id" in row:
        drop["dedup_id"] = row["dedup_id"]
    return drop


def dropped_numbers(paths: Iterable[Path]) -> np.ndarray:
    """Returns the numbers of the documents that the lists name, in any order, without parsing their reasons."""
    numbers: list[int] = []
    for path in paths:
        body = verified_body(path)
        leading = LEADING_NUMBER.findall(body)
        numbers += map(int, leading) if len(leading) == body.count(b"\n") else read_drop_lists([path])
    return np.array(numbers, np.int64)


def verified_body(path: Path) -> bytes:
    """Returns a drop list without its first line, which must be the checksum of the rest."""
    content = path.read_bytes()
    first_line, _, body = content.partition(b"\n")
    if first_line == checksum_line(body):
        return body
    if RELEASED_DEDUP_FOLDER.fullmatch(path.parent.name) and has_released_parts(path.parents[1]):
        return content
    raise Damaged.rebuildable(path)
