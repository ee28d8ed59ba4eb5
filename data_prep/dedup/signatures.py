"""The signatures of a part's documents, which are all that dedup reads of most of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from data_prep.dedup import minhash
from data_prep.exchange.outbox import Channel, new_outbox, received
from data_prep.parts.part import Part, utf8_batches
from data_prep.parts.texts import TextBatch

SIGNATURE_REVISION = 2
"""Raise it with any change to normalizing, hashing or the records below, since old signatures will not match."""

# In the file, `document` is a document's number in its part. Each document is in one of the two channels.
HASHES = Channel(0, np.dtype([("document", "<u8"), ("high", "<u8"), ("low", "<u8")]))
"""A 128-bit hash of each document that only an equal text is a copy of."""
MINHASHES = Channel(1, np.dtype([("document", "<u8"), ("text_hash", "<u8"), ("signature", "u1", minhash.NUM_HASHES)]))


def hash_records(texts: list[str], numbers: np.ndarray) -> np.ndarray:
    records = np.empty(len(texts), HASHES.dtype)
    records["document"] = numbers
    digests = b"".join(map(xxhash.xxh3_128_digest, map(str.encode, texts)))
    records["high"], records["low"] = np.frombuffer(digests, "<u8").reshape(-1, 2).T
    return records


def exact_records(batch: TextBatch) -> np.ndarray:
    """`HASHES` for exact dedup. CRLF, and space around the text, make no difference."""
    texts = [text.strip().replace("\r\n", "\n") for text in batch.texts()]
    return hash_records(texts, batch.first + np.arange(batch.size))


def utf8_of(batch: TextBatch, is_wanted: np.ndarray) -> Iterator[memoryview]:
    spans = map(slice, batch.offsets[:-1][is_wanted].tolist(), batch.offsets[1:][is_wanted].tolist())
    return map(batch.data.data.__getitem__, spans)


def near_records(batch: TextBatch) -> tuple[np.ndarray, np.ndarray]:
    """`HASHES` of the short texts, in which spacing makes no difference, and `MINHASHES` of the others."""
    signatures, is_long = minhash.signatures_of(batch)
    short_texts = [" ".join(str(text, "utf-8").split()) for text in utf8_of(batch, ~is_long)]
    records = np.empty(int(is_long.sum()), MINHASHES.dtype)
    records["document"] = batch.first + np.flatnonzero(is_long)
    records["text_hash"] = np.fromiter(map(xxhash.xxh3_64_intdigest, utf8_of(batch, is_long)), np.uint64)
    records["signature"] = signatures
    return hash_records(short_texts, batch.first + np.flatnonzero(~is_long)), records


@dataclass(frozen=True)
class SignatureTask:
    """The task that saves one part's signatures, in one file beside it."""

    part: Part
    method: str
    """`exact` or `near`."""
    source: str
    """The name of the part's source, for the evidence of a drop."""

    @property
    def output(self) -> Path:
        return self.beside_part(f"{self.method}{SIGNATURE_REVISION}")

    def beside_part(self, what: str) -> Path:
        return self.part.output.with_name(f"{what}-{self.part.output.name}")

    def do(self) -> None:
        with new_outbox(self.output) as outbox:
            for batch in utf8_batches(self.part):
                if self.method == "exact":
                    outbox.send(HASHES, exact_records(batch), 0)
                else:
                    hashes, minhashes = near_records(batch)
                    outbox.send(HASHES, hashes, 0)
                    outbox.send(MINHASHES, minhashes, 0)

    def records(self, channel: Channel) -> Iterator[np.ndarray]:
        """Yields the saved `HASHES` or `MINHASHES` in chunks, in the part's order."""
        return received([self.output], channel)
