"""How much of a stage's text exercises a long context, estimated from a sample of its sequences."""

from typing import TypedDict

import numpy as np

from data_prep.loader.data_loader import DataLoader

SAMPLE_SEQUENCES = 256
"""The most sequences that are looked at for each source."""


class ContextUse(TypedDict):
    """Shares of a stage's tokens, measured against a context length."""

    window: int
    """That length, in tokens."""
    beyond_window: float
    """The share of tokens that can attend to more than `window` earlier tokens of their own document."""
    in_long_documents: float
    """The share of tokens whose document, as it is cut for training, is longer than `window`."""


def context_use(loader: DataLoader, window: int) -> ContextUse:
    """Returns how much of the loader's stage is longer than `window`, which is the base's context length."""

    def tokens_beyond(lengths: np.ndarray) -> np.ndarray:
        return (lengths - window - 1).clip(min=0)

    short_context = loader.settings.short_context
    totals = np.zeros(3)
    for source, count in loader.counts(loader.settings.steps).items():
        sample = range(min(count, SAMPLE_SEQUENCES))
        for index in sample:
            lengths = np.array([piece.length for piece in loader.pieces(source, index)])
            segment_lengths = lengths
            if short_context and loader.is_short(index):
                segment_lengths = np.minimum(lengths, short_context.seq_len)
            whole_segments, rests = np.divmod(lengths, segment_lengths)
            beyond = whole_segments * tokens_beyond(segment_lengths) + tokens_beyond(rests)
            in_long = lengths[segment_lengths > window]
            totals += np.array([beyond.sum(), in_long.sum(), lengths.sum()]) * count / len(sample)
    beyond_tokens, long_tokens, all_tokens = totals
    return ContextUse(
        window=window, beyond_window=beyond_tokens / all_tokens, in_long_documents=long_tokens / all_tokens
    )
