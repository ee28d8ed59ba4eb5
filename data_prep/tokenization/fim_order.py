"""Putting the tokens of a fill-in-the-middle document back in the order of its text.

Dedup and the searches for scored text compare texts, and a source of shards has only tokens to get them from.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_prep.tokenization.tokenizer import Tokenizer

USUAL_SENTINELS = (
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
)
"""The sentinels of OLMo and Qwen, and those of StarCoder."""
PREFIX, MIDDLE, SUFFIX = 1, 2, 3
"""A sentinel's role. Any other token has 0."""


def in_text_order(
    documents: Iterable[np.ndarray], tokenizer: Tokenizer, sentinels: Sequence[str] | None = None
) -> Iterator[np.ndarray]:
    """Yields each document's ids. One that was rearranged comes as prefix, middle and suffix, without sentinels.

    `sentinels` are those of the prefix, the middle and the suffix. By default they are the tokenizer's usual ones.
    """
    roles = np.zeros(tokenizer.size, np.int8)
    for spelling in [sentinels] if sentinels else USUAL_SENTINELS:
        for role, token in zip((PREFIX, MIDDLE, SUFFIX), spelling, strict=True):
            if (token_id := tokenizer.codec.token_id(token)) is not None:
                roles[token_id] = role
    if not roles.any():
        return iter(documents)
    return (_reordered(ids, roles.take(ids)) for ids in documents)


def _reordered(ids: np.ndarray, roles: np.ndarray) -> np.ndarray:
    (cuts,) = roles.nonzero()
    if len(cuts) != 3 or (order := roles[cuts].tolist()) not in ([PREFIX, SUFFIX, MIDDLE], [SUFFIX, PREFIX, MIDDLE]):
        return ids
    opening, *pieces = np.split(ids, cuts)
    by_role = {role: piece[1:] for role, piece in zip(order, pieces, strict=True)}
    return np.concatenate([opening, by_role[PREFIX], by_role[MIDDLE], by_role[SUFFIX]])
