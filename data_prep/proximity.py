"""The Bridges paper's proximity of two corpora: 0.4 cosine + 0.3 Jaccard + 0.3 / (1 + JSD), over token unigrams."""

from collections.abc import Mapping, Sequence

import numpy as np

from data_prep.loader.sampler import SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from midtrain_common.files import Json

PIECE = 128
"""The length of a piece of text, in tokens. Samples are made of pieces."""
SAMPLE_PIECES = 128
"""The number of pieces in a sample. Jaccard grows with a sample's size, so all samples have the same."""
POOL_PIECES = 4096
"""The most pieces in a source's pool."""
DRAWS = 200
"""The number of pairs of samples that a mean and its interval come from."""
COMPONENTS = ("proximity", "cosine", "jaccard", "jsd")
Pool = np.ndarray
"""The pieces that a corpus's samples are drawn from: token ids of shape [pieces, PIECE]."""


def as_pool(documents: Sequence[np.ndarray]) -> Pool:
    """Returns the documents end to end, cut into pieces. Text shorter than one piece is repeated to fill it."""
    tokens = np.concatenate(documents)
    return np.resize(tokens, (max(len(tokens) // PIECE, 1), PIECE))


def source_pool(dataset: TokenizedDataset) -> Pool:
    """Returns a source's first pieces in the shuffled order in which training would read it."""
    sampler = SourceSampler(dataset, PIECE, "concat", seed=0, before=None)
    num_pieces = min(POOL_PIECES, -(-dataset.tokens // PIECE))
    spans = (span for index in range(num_pieces) for span in sampler.sequence(index))
    return as_pool([dataset.read(span.document, span.start, span.length) for span in spans])


def is_small(pool: Pool) -> bool:
    """Returns whether the pool cannot fill a sample."""
    return len(pool) < SAMPLE_PIECES


def sample(pools: Sequence[Pool], weights: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Returns the token ids of one sample of a mix. No piece is drawn twice, which would lower the Jaccard index."""
    counts = rng.multinomial(SAMPLE_PIECES, np.array(weights) / sum(weights))
    pieces = [pool[rng.permutation(len(pool))[:count]] for pool, count in zip(pools, counts, strict=True)]
    return np.concatenate(pieces).ravel()


def compare(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float, float]:
    """Returns the `COMPONENTS` for two samples of token ids. The Jensen-Shannon divergence is in nats."""
    vocab, indices = np.unique(np.concatenate([a, b]), return_inverse=True)
    p, q = (np.bincount(side, minlength=len(vocab)) / len(side) for side in np.split(indices, [len(a)]))
    cosine = float(p @ q / np.linalg.norm(p) / np.linalg.norm(q))
    jaccard = float(np.mean((p > 0) & (q > 0)))
    jsd = sum(float(side[side > 0] @ np.log(2 * side[side > 0] / (p + q)[side > 0])) for side in (p, q)) / 2
    return 0.4 * cosine + 0.3 * jaccard + 0.3 / (1 + jsd), cosine, jaccard, jsd


def draws(pools: Mapping[str, Pool], weights: Mapping[str, float], target: Pool) -> np.ndarray:
    """Returns the comparisons [DRAWS, COMPONENTS] of samples of a mix with samples of `target`.

    Every call draws the same samples of the target, so that the differences between two mixes are paired.
    """
    mix_pools = [pools[source] for source in weights]
    mix_weights = list(weights.values())
    mix_rng = np.random.default_rng(0)
    target_rng = np.random.default_rng(1)
    return np.array(
        [compare(sample(mix_pools, mix_weights, mix_rng), sample([target], [1], target_rng)) for _ in range(DRAWS)]
    )


def with_interval(values: np.ndarray) -> dict[str, float]:
    """Returns the `mean` of the values, and the `low` and `high` ends of their central 95%."""
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return {"mean": float(values.mean()), "low": low, "high": high}


def summarize(mix_draws: np.ndarray, anchor_draws: np.ndarray | None) -> Json:
    """Returns what `proximity --json` prints: intervals of the components, and of the `advantage` over the anchor."""
    summary: Json = {name: with_interval(column) for name, column in zip(COMPONENTS, mix_draws.T, strict=True)}
    summary["advantage"] = None if anchor_draws is None else with_interval(mix_draws[:, 0] - anchor_draws[:, 0])
    return summary
