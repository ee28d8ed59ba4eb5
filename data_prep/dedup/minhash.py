"""Signatures: equal for copies, and for near-copies equal in about the share of places that their Jaccard is."""

from collections.abc import Sequence

import numpy as np
import xxhash

from data_prep.shards.shuffle import noise
from data_prep.text.normalize import NormalizedText, mixed

BAND, BANDS = 8, 16
SHINGLE = 5
# Among fewer units, one changed sign or number is the whole difference, so such texts must be equal to match.
FEWEST_UNITS = 24


def exact_signatures(texts: Sequence[str]) -> np.ndarray:
    """One band. Line ends, and spaces around the text, make no difference."""
    digests = (xxhash.xxh3_128_digest(text.strip().replace("\r\n", "\n").encode()) for text in texts)
    return np.frombuffer(b"".join(digests), np.uint16).reshape(-1, BAND)


def near_signatures(texts: Sequence[str]) -> np.ndarray:
    from data_prep.text import kernels

    units = NormalizedText(texts)
    long = np.diff(units.text_units) >= FEWEST_UNITS
    signatures = np.empty((len(texts), BAND * BANDS), np.uint16)
    short = [" ".join(text.split()) for text, is_long in zip(texts, long, strict=True) if not is_long]
    signatures[~long] = np.tile(exact_signatures(short), BANDS)
    first, grams = units.grams(SHINGLE)
    multipliers = noise(np.arange(BAND * BANDS), "minhash").astype(np.uint32) | 1
    lowest = kernels.lowest_products(grams.astype(np.uint32), np.searchsorted(first, units.text_units), multipliers)
    # The low bits of a minimum are as good as random, and take half the room.
    signatures[long] = lowest[long].astype(np.uint16)
    return signatures


def band_keys(signatures: np.ndarray) -> np.ndarray:
    """[documents, bands]. Documents that share a key are worth comparing."""
    halves = np.ascontiguousarray(signatures).view(np.uint64).reshape(len(signatures), signatures.shape[1] // BAND, 2)
    return mixed(mixed(halves[..., 0] + noise(np.arange(halves.shape[1]), "bands")) + halves[..., 1])
