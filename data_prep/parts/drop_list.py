"""Drop lists: the documents of one part that a scan or dedup has found a reason to drop.

A drop list is a JSON Lines file. Its first line is a checksum of the rest, which has a line for each document.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from data_prep.parts.part import has_released_parts
from data_prep.shards.checksums import Damaged
from midtrain_common.files import Json, write_bytes

RELEASED_DEDUP_FOLDER = re.compile(r"(within|across)-(near|exact)(-\w+)?")
"""The folders in which the first release kept its lists of duplicates, which have no checksum."""


class Drop(TypedDict):
    """Why a document is dropped."""

    reason: str
    evidence: str | list[Json]
    """For a duplicate, its original. Otherwise the benchmark items or held-out documents that it matches."""


def hits_of(drop: Drop) -> list[Json]:
    """Returns the benchmark items or held-out documents that a dropped document matches. A duplicate has none."""
    return [] if isinstance(drop["evidence"], str) else drop["evidence"]


def checksum_line(body: bytes) -> bytes:
    return json.dumps({"checksum": xxhash.xxh3_64_hexdigest(body)}).encode()


def write_drop_list(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes a drop list. Each row has the keys of a `Drop`, and the document's `number` in its part."""
    body = "".join(json.dumps(row) + "\n" for row in rows).encode()
    write_bytes(path, checksum_line(body) + b"\n" + body)


def read_drop_lists(paths: Iterable[Path]) -> dict[int, Drop]:
    """Returns the drops by document number. Where several lists name a document, the first gives its reason."""
    drops: dict[int, Drop] = {}
    for path in paths:
        try:
            for row in map(json.loads, verified_body(path).splitlines()):
                drops.setdefault(row["number"], Drop(reason=row["reason"], evidence=row["evidence"]))
        except (ValueError, KeyError):
            raise Damaged.rebuildable(path) from None
    return drops


def verified_body(path: Path) -> bytes:
    """Returns a drop list without its first line, which must be the checksum of the rest."""
    content = path.read_bytes()
    first_line, _, body = content.partition(b"\n")
    if first_line == checksum_line(body):
        return body
    if RELEASED_DEDUP_FOLDER.fullmatch(path.parent.name) and has_released_parts(path.parents[1]):
        return content
    raise Damaged.rebuildable(path)
