"""A part's list of the documents that the reader or a source step dropped, with the text of the first ones."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from backports import zstd

from data_prep.read.documents import Dropped
from midtrain_common.files import Json

STEP_DROPS = "dropped.jsonl"
"""A line for each dropped document, with its id, place, reason and evidence. These documents have no number."""
DROPPED_TEXTS = "dropped_texts.json.zst"
"""The texts that are kept, by the index of their line in `STEP_DROPS`. It is absent if there are none."""
CHARACTERS_PER_REASON = 1 << 19
"""About how much text a part keeps of the documents that were dropped for one reason."""


class DropWriter:
    """Lists a part's drops, and counts them by reason."""

    def __init__(self, lines: IO[str]) -> None:
        self._lines = lines
        self._line_count = 0
        self._characters = Counter[str]()
        self.counts = Counter[str]()
        self.texts: dict[int, str] = {}

    def add(self, drop: Dropped) -> None:
        row = {"id": drop.id, "place": drop.place, "reason": drop.reason, "evidence": drop.evidence}
        self._lines.write(json.dumps(row) + "\n")
        if drop.text and self._characters[drop.reason] < CHARACTERS_PER_REASON:
            self._characters[drop.reason] += len(drop.text)
            self.texts[self._line_count] = drop.text
        self.counts[drop.reason] += 1
        self._line_count += 1


@contextmanager
def drop_writer(folder: Path) -> Iterator[DropWriter]:
    with (folder / STEP_DROPS).open("w") as lines:
        writer = DropWriter(lines)
        yield writer
    if writer.texts:
        (folder / DROPPED_TEXTS).write_bytes(zstd.compress(json.dumps(writer.texts).encode()))


def read_step_drops(folder: Path) -> Iterator[Json]:
    """Yields the rows of a part's `STEP_DROPS`, each with its `text`, or None if that was not kept."""
    if not (folder / STEP_DROPS).is_file():
        return
    path = folder / DROPPED_TEXTS
    texts = json.loads(zstd.decompress(path.read_bytes())) if path.is_file() else {}
    with (folder / STEP_DROPS).open() as lines:
        for index, line in enumerate(lines):
            yield json.loads(line) | {"text": texts.get(str(index))}
