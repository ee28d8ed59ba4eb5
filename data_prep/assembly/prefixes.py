"""Finding the prefix that takes up most of a source by being repeated, such as a system prompt.

A sample of the documents says which prefix that is, and then every part counts its documents that have it. A document's
hash and length decide whether it is sampled, so the result does not depend on how the source is divided into parts.
"""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from data_prep.parts.token_store import PartTokens
from data_prep.shards.dataset import load_arrays
from data_prep.shards.indexed_dataset import INT32, Ints
from data_prep.shards.shuffle import noise
from midtrain_common.errors import Damaged
from midtrain_common.files import write_arrays

SAMPLE_DOCUMENTS = 1000
MIN_TOKENS = 8
MAX_TOKENS = 1 << 15
MIN_SHARE = 0.01
TEXT_CHARACTERS = 200


def save_sample(tokens: PartTokens, numbers: Ints, source_tokens: int, path: Path) -> None:
    """Writes the openings of a part's share of the sample, if it has any. `numbers` are its training documents.

    A document is drawn in proportion to its length, so that a few long ones are not missed among many short ones.
    """
    hashes, lengths = tokens.columns.hashes[numbers], tokens.columns.lengths[numbers]
    chances = np.minimum(lengths * (SAMPLE_DOCUMENTS / source_tokens), 1) * (lengths >= MIN_TOKENS)
    drawn = np.flatnonzero(noise(hashes, "prefix") / 2.0**64 < chances)
    _, first, counts = np.unique(hashes[drawn], return_index=True, return_counts=True)
    order = np.argsort(first)
    rows = drawn[first[order]]
    if not len(rows):
        return
    openings = []
    for batch in tokens.in_batches(numbers[rows]):
        documents = np.split(tokens.read(batch), np.cumsum(tokens.columns.lengths[batch])[:-1])
        openings += [document[:MAX_TOKENS].astype(INT32) for document in documents]
    sizes = np.minimum(lengths[rows], MAX_TOKENS)
    write_arrays(path, tokens=np.concatenate(openings), sizes=sizes, counts=counts[order], chances=chances[rows])


def load_sample(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_arrays(path)
    except Damaged:
        # A part may have no sample, so one is written again only with the record of the task that wrote it.
        raise Damaged.rebuildable(path, path.parents[1]) from None


def shared_length(first: bytes, second: bytes) -> int:
    """Returns the number of tokens that two openings share."""
    count = min(len(first), len(second)) // INT32.itemsize
    differs = np.frombuffer(first, INT32, count) != np.frombuffer(second, INT32, count)
    return int(differs.argmax()) if differs.any() else count


def likeliest_prefix(samples: Path, source_tokens: int) -> Ints | None:
    """Returns the token ids of the prefix whose length times its number of documents is highest in the sample."""
    counts = Counter[bytes]()
    estimates: dict[bytes, float] = {}
    for sample in map(load_sample, sorted(samples.glob("*.npz"))):
        openings = (ids.tobytes() for ids in np.split(sample["tokens"], np.cumsum(sample["sizes"])[:-1]))
        for opening, count, chance in zip(openings, sample["counts"].tolist(), sample["chances"].tolist(), strict=True):
            counts[opening] += count
            estimates[opening] = estimates.get(opening, 0) + count / chance
    # Openings with one prefix are neighbours in this order. One that several documents have is its own neighbour.
    ordered = [opening for opening in sorted(counts) for _ in range(min(counts[opening], 2))]
    documents_before = np.cumsum([0, *(estimates[opening] / min(counts[opening], 2) for opening in ordered)]).tolist()
    best_tokens, best = MIN_SHARE / 2 * source_tokens, None
    open_runs: list[tuple[int, int]] = []
    for index, (opening, following) in enumerate(pairwise([*ordered, b""])):
        shared = shared_length(opening, following)
        first = index
        while open_runs and open_runs[-1][1] > shared:
            first, length = open_runs.pop()
            covered = length * (documents_before[index + 1] - documents_before[first])
            if length >= MIN_TOKENS and covered > best_tokens:
                best_tokens, best = covered, np.frombuffer(opening, INT32, length)
        open_runs.append((first, shared))
    return best
