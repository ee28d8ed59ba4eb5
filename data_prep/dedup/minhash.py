"""Signatures of documents, and the keys of their bands, for locality-sensitive hashing.

Two near signatures agree in about the share of their values that is the Jaccard similarity of the texts' shingles. A
signature is divided into bands, and only documents that agree in a whole band are ever compared.
"""

from collections.abc import Sequence

import numpy as np
import xxhash

from data_prep.shards.shuffle import noise
from data_prep.text.hashing import mix_bits
from data_prep.text.normalize import NormalizedText

BAND_SIZE = 8
NUM_BANDS = 16
SHINGLE_UNITS = 5
MIN_UNITS = 24
"""A shorter text matches only one that differs in spacing alone: a changed sign or number would be its whole point."""


def exact_signatures(texts: Sequence[str]) -> np.ndarray:
    """[texts, BAND_SIZE] uint16: a 128-bit hash of each text. CRLF, and space around the text, make no difference."""
    digests = (xxhash.xxh3_128_digest(text.strip().replace("\r\n", "\n").encode()) for text in texts)
    return np.frombuffer(b"".join(digests), np.uint16).reshape(-1, BAND_SIZE)


def near_signatures(texts: Sequence[str]) -> np.ndarray:
    """[texts, NUM_BANDS * BAND_SIZE] uint16: each text's MinHash, or for a short text its exact hash in every band."""
    from data_prep.text import hash_kernels

    normalized = NormalizedText(texts)
    is_long = np.diff(normalized.text_unit_offsets) >= MIN_UNITS
    signatures = np.empty((len(texts), NUM_BANDS * BAND_SIZE), np.uint16)
    short_texts = [" ".join(texts[index].split()) for index in np.flatnonzero(~is_long).tolist()]
    signatures[~is_long] = np.tile(exact_signatures(short_texts), NUM_BANDS)

    first_units, shingles = normalized.grams(SHINGLE_UNITS)
    text_offsets = np.searchsorted(first_units, normalized.text_unit_offsets)
    multipliers = noise(np.arange(NUM_BANDS * BAND_SIZE), "minhash").astype(np.uint32) | 1
    minima = hash_kernels.min_hashes(shingles.astype(np.uint32), text_offsets, multipliers)
    # The low bits of a minimum are as good as random, and take half the room.
    signatures[is_long] = minima[is_long].astype(np.uint16)
    return signatures


def band_keys(signatures: np.ndarray) -> np.ndarray:
    """[documents, bands] uint64: a hash of each band of `signatures` [documents, bands * BAND_SIZE] and its index."""
    num_bands = signatures.shape[1] // BAND_SIZE
    halves = np.ascontiguousarray(signatures).view(np.uint64).reshape(len(signatures), num_bands, 2)
    return mix_bits(mix_bits(halves[..., 0] + noise(np.arange(num_bands), "bands")) + halves[..., 1])
