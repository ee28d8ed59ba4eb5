"""MinHash signatures of documents, and the keys of their bands, for locality-sensitive hashing.

Two signatures agree in about the share of their values that is the Jaccard similarity of the texts' shingles. A
signature is divided into bands, and only documents that agree in a whole band are ever compared.
"""

from functools import cache

import numpy as np

from data_prep.parts.texts import TextBatch
from data_prep.shards.shuffle import noise
from data_prep.text.hashing import mix_bits
from data_prep.text.normalize import NormalizedText

BAND_SIZE = 8
"""So many values of a byte each, which makes a band one 64-bit number."""
NUM_BANDS = 16
NUM_HASHES = NUM_BANDS * BAND_SIZE
SHINGLE_UNITS = 5
MIN_UNITS = 24
"""A shorter text matches only one that differs in spacing alone: a changed sign or number would be its whole point."""
MIN_AGREEMENT = 0.75
"""The share of two signatures' values that must be equal. A Jaccard of 0.9 lies over five standard deviations above."""


@cache
def multipliers() -> np.ndarray:
    """[NUM_HASHES] uint32. Each is odd, so that multiplying by it permutes the shingles' hashes."""
    return noise(np.arange(NUM_HASHES), "minhash").astype(np.uint32) | 1


def signatures_of(batch: TextBatch) -> tuple[np.ndarray, np.ndarray]:
    """The signatures [long texts, NUM_HASHES] uint8 of the texts that have `MIN_UNITS`, and which those are [texts]."""
    from data_prep.dedup import kernels

    normalized = NormalizedText.of_utf8(batch.data, batch.offsets)
    is_long = np.diff(normalized.text_unit_offsets) >= MIN_UNITS
    shingles, offsets = normalized.gram_hashes(SHINGLE_UNITS)
    minima = kernels.min_hashes(shingles, offsets[:-1][is_long], offsets[1:][is_long], multipliers())
    return one_byte_each(minima), is_long


def one_byte_each(minima: np.ndarray) -> np.ndarray:
    """A hash of each uint32 in one byte. Chance then adds at most 1/256 to an agreement, for a quarter of the room."""
    return (minima * np.uint32(0x9E3779B1) >> np.uint32(24)).astype(np.uint8)


def band_keys(signatures: np.ndarray) -> np.ndarray:
    """[documents, NUM_BANDS] uint64: a hash of each band of `signatures` [documents, NUM_HASHES] and its index."""
    return mix_bits(mix_bits(np.ascontiguousarray(signatures).view("<u8") + noise(np.arange(NUM_BANDS), "bands")))
