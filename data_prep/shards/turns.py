"""The loss mask of a conversation. It is a note in the shard's file of names, so no other file differs."""

from collections.abc import Sequence

import numpy as np
import xxhash

from midtrain_common.files import Json

TRAINED_SPANS = "trained_spans"
"""The note with a pair for each turn that is trained on: its first token, and the position after its last."""
TURNS_CUT = "turns_cut"
"""The note that counts the assistant's turns which a conversation lost at its end, to fit into `max_length`."""
TokenSpans = Sequence[Sequence[int]]


def hash_seed(notes: Json) -> int:
    """Returns the seed of a document's hash. It stands for the loss mask, so another mask makes another document."""
    if spans := notes.get(TRAINED_SPANS):
        return xxhash.xxh3_64_intdigest(np.array(spans, "<i8").tobytes())
    return int(notes.get("prompt_tokens", 0))


def trained_mask(length: int, prompt_length: int, spans: TokenSpans | None = None) -> np.ndarray:
    """Returns whether each token of a document has a loss, [length]: those in `spans`, or else all after its prompt."""
    mask = np.zeros(length, bool)
    for start, end in [(prompt_length, length)] if spans is None else spans:
        mask[start:end] = True
    return mask
