"""The Bridges paper's proximity between bodies of text: 0.4 cosine + 0.3 Jaccard + 0.3 / (1 + JSD), over tokens."""

from collections.abc import Mapping, Sequence

import numpy as np

from data_prep.loader.sampler import SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from midtrain_common.files import Json

PIECE = 128
SAMPLE_PIECES = 128
"""Jaccard grows with the size of a sample, so every sample has this size, whatever it is drawn from."""
POOL_PIECES = 4096
DRAWS = 200
COMPONENTS = ("proximity", "cosine", "jaccard", "jsd")
Pool = np.ndarray
"""[pieces, PIECE] tokens, from all over a body of text."""


def as_pool(pieces: Sequence[np.ndarray]) -> Pool:
    tokens = np.concatenate(pieces)
    return np.resize(tokens, (max(len(tokens) // PIECE, 1), PIECE))


def source_pool(corpus: TokenizedDataset) -> Pool:
    """Text as training would read it."""
    reading = SourceSampler(corpus, PIECE, "concat", 0, None)
    count = min(POOL_PIECES, -(-corpus.tokens // PIECE))
    return as_pool(
        [corpus.read(one.document, one.start, one.length) for n in range(count) for one in reading.sequence(n)]
    )


def is_small(pool: Pool) -> bool:
    return len(pool) < SAMPLE_PIECES


def draw(pools: Mapping[str, Pool], shares: Mapping[str, float], chance: np.random.Generator) -> np.ndarray:
    """Pieces are drawn without replacement: a repeated one would lower the Jaccard."""
    counts = chance.multinomial(SAMPLE_PIECES, np.array(list(shares.values())) / sum(shares.values()))
    parts = [chance.permutation(pools[name].shape[0])[:count] for name, count in zip(shares, counts, strict=True)]
    return np.concatenate([pools[name][rows].ravel() for name, rows in zip(shares, parts, strict=True)])


def compare(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float, float]:
    types, numbers = np.unique(np.concatenate([a, b]), return_inverse=True)
    p, q = (np.bincount(side, minlength=len(types)) / len(side) for side in np.split(numbers, [len(a)]))
    cosine, jaccard = float(p @ q / np.linalg.norm(p) / np.linalg.norm(q)), float(np.mean((p > 0) & (q > 0)))
    jsd = sum(float(one[one > 0] @ np.log(2 * one[one > 0] / (p + q)[one > 0])) for one in (p, q)) / 2
    return 0.4 * cosine + 0.3 * jaccard + 0.3 / (1 + jsd), cosine, jaccard, jsd


def draws(pools: Mapping[str, Pool], shares: Mapping[str, float], target: Pool) -> np.ndarray:
    """[DRAWS, COMPONENTS]. Every call meets the same samples of the target, so that differences are paired."""
    own, theirs = np.random.default_rng(0), np.random.default_rng(1)
    return np.array([compare(draw(pools, shares, own), draw({"": target}, {"": 1}, theirs)) for _ in range(DRAWS)])


def with_interval(values: np.ndarray) -> Json:
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return {"mean": float(values.mean()), "low": low, "high": high}


def summarize(found: np.ndarray, anchor: np.ndarray | None) -> Json:
    summary: Json = {name: with_interval(column) for name, column in zip(COMPONENTS, found.T, strict=True)}
    return summary | {"advantage": None if anchor is None else with_interval(found[:, 0] - anchor[:, 0])}
