"""How much of a stage's text is really long, from a sample of the sequences that it will read."""

import numpy as np

from data_prep.loader.data_loader import DataLoader

SAMPLE_SEQUENCES = 256


def context_use(feed: DataLoader, window: int) -> dict[str, float]:
    """Shares of the text: with over `window` tokens of its own document before it, and in documents that long."""
    totals = np.zeros(3)
    short = feed.settings.short_context
    for name, count in feed.counts(feed.settings.steps).items():
        sample = range(min(count, SAMPLE_SEQUENCES))
        for index in sample:
            lengths = np.array([piece.length for piece in feed.pieces(name, index)])
            seen = np.minimum(lengths, short.seq_len) if short and feed.is_short(index) else lengths
            far = (lengths // seen) * (seen - window - 1).clip(min=0) + (lengths % seen - window - 1).clip(min=0)
            totals += np.array([far.sum(), lengths[seen > window].sum(), lengths.sum()]) * count / len(sample)
    return {"window": window, "beyond_window": totals[0] / totals[2], "in_long_documents": totals[1] / totals[2]}
