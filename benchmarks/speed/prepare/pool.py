"""A large pool of text for benchmarks: documents of about a kilobyte, with copies and benchmark items planted in them.

Each file holds real words, drawn anew, so the pool has as many distinct n-grams as its size suggests.
"""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute as pc

from benchmarks.speed.corpus import real_texts
from data_prep.read.documents import read_texts

LOG_MEAN_WORDS = 4.7
MIN_WORDS = 5
MAX_WORDS = 20_000
COPY_SHARE = 0.05
"""The share of documents that are copies of one in a random earlier file. Half of them have one more word."""
ITEM_SHARE = 0.0002
COPIES_KEPT_FOR_EACH_FILE = 50


def escaped(text: str) -> str:
    """Returns text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Pool:
    """Makes the texts of one file after another. All texts are JSON-escaped."""

    def __init__(self, data: Path) -> None:
        self.rng = np.random.default_rng(0)
        words = pc.list_flatten(pc.split_pattern(pyarrow.array(map(escaped, real_texts(data))), " "))
        self.words = words.filter(pc.greater(pc.binary_length(words), 0))
        self.word_bytes = pc.binary_length(self.words).to_numpy() + 1
        self.items = list(map(escaped, read_texts([f"{data}/benchmarks/gsm8k_test.jsonl.gz"], "{question}\n{answer}")))
        self.originals: list[str] = []

    def new_texts(self, size: int) -> list[str]:
        """Returns about `size` bytes of documents. Each draws its words from one stretch of the real text."""
        lengths = self.rng.lognormal(LOG_MEAN_WORDS, 1, size // 500).astype(int).clip(MIN_WORDS, MAX_WORDS)
        # A word and its space have over four bytes, so these are more than enough.
        lengths = lengths[np.cumsum(lengths) < size / 4]
        stretches = np.repeat(self.rng.integers(len(self.words) - MAX_WORDS, size=len(lengths)), lengths)
        drawn = stretches + self.rng.integers(MAX_WORDS, size=len(stretches))
        ends = np.cumsum(lengths)
        ends = ends[np.cumsum(self.word_bytes[drawn])[ends - 1] <= size]
        documents = pyarrow.ListArray.from_arrays(np.append(0, ends), self.words.take(drawn[: ends[-1]]))
        return pc.binary_join(documents, " ").to_pylist()

    def next_file(self, size: int) -> list[str]:
        texts = self.new_texts(int(size * (1 - COPY_SHARE)))
        for index in np.flatnonzero(self.rng.random(len(texts)) < ITEM_SHARE):
            texts[index] += f"\\n\\n{self.items[self.rng.integers(len(self.items))]}"
        self.originals += texts[:COPIES_KEPT_FOR_EACH_FILE]
        for number, index in enumerate(self.rng.integers(len(self.originals), size=int(len(texts) * COPY_SHARE))):
            texts.append(self.originals[index] + (" Reprinted." if number % 2 else ""))
        return texts


def write_files(data: Path, paths: Iterator[Path], file_bytes: int) -> Iterator[float]:
    """Writes a JSON Lines file with about `file_bytes` of text at each path, and yields its size in megabytes."""
    pool = Pool(data)
    ids = count()
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (f'{{"id": "{next(ids)}", "text": "{text}"}}\n' for text in pool.next_file(file_bytes))
        yield path.write_bytes("".join(lines).encode()) / 1e6
