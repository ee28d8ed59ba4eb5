"""From each token's loss to the losses of sets of documents, for a checkpoint and for the live model alike."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from megatron_ext.curves.eval_rows import EvalRow
from midtrain_common.files import Json, digest


class SetLoss(TypedDict):
    loss: float
    """In nats per predicted token."""
    tokens: int
    """The number of predicted tokens."""
    items: list[float]
    """Each document's mean loss."""
    weights: list[float]
    """Each document's number of predicted tokens."""


def set_loss(sequences: Sequence[PackedBatch], scores: Sequence[np.ndarray], num_documents: int) -> SetLoss:
    """Returns the loss on a set of documents, given the [3, tokens] scores of each of its `scoring_batches`."""
    # In such sequences, a token's source id is the index of its document.
    document_ids = np.concatenate([sequence.source_ids for sequence in sequences])
    is_predicted = np.concatenate([sequence.labels != IGNORE_INDEX for sequence in sequences])
    token_losses = np.concatenate([cross_entropy for cross_entropy, *_ in scores])
    counts = np.bincount(document_ids, is_predicted, num_documents)
    nats = np.bincount(document_ids, token_losses, num_documents)
    return {
        "loss": nats.sum() / counts.sum(),
        "tokens": int(counts.sum()),
        "items": (nats / counts.clip(min=1)).tolist(),
        "weights": counts.tolist(),
    }


def bits_per_byte(loss: float, tokens: int, num_bytes: int) -> float:
    """Converts a mean loss in nats over `tokens` predicted tokens, which spell `num_bytes` bytes."""
    return loss * tokens / math.log(2) / max(num_bytes, 1)


def capability_losses(sets: Mapping[str, Json]) -> Json:
    """Returns a capability's losses, from the `loss` and `bits_per_byte` of each of its sets, by label."""
    return {
        "loss": statistics.fmean(result["loss"] for result in sets.values()),
        "bits_per_byte": statistics.fmean(result["bits_per_byte"] for result in sets.values()),
        "loss_by_set": {label: result["loss"] for label, result in sets.items()},
    }


@dataclass(frozen=True)
class PackedSet:
    """A set of documents, packed for scoring."""

    sequences: list[PackedBatch]
    num_documents: int
    num_bytes: int
    """Of the text whose tokens are predicted."""


@dataclass(frozen=True)
class LossSuite:
    """The held-out text and the capabilities' loss sets, in a form for which a rank needs no tokenizer."""

    sets: dict[str, PackedSet]
    """By a digest of what the loss on the set depends on. A set that has two uses is here once."""
    held_out: dict[str, str]
    """Each source's key in `sets`."""
    capabilities: dict[str, dict[str, str]]
    """Keys in `sets`, by capability and then by label."""

    @property
    def sequences(self) -> list[PackedBatch]:
        return [sequence for packed in self.sets.values() for sequence in packed.sequences]

    def eval_row(self, step: int, tokens: int, scores: Sequence[np.ndarray]) -> EvalRow:
        """Returns a model's row of `evals.jsonl`, given its scores on `sequences`."""
        results: dict[str, Json] = {}
        start = 0
        for key, packed in self.sets.items():
            result = set_loss(packed.sequences, scores[start : start + len(packed.sequences)], packed.num_documents)
            start += len(packed.sequences)
            in_bits = bits_per_byte(result["loss"], result["tokens"], packed.num_bytes)
            results[key] = {"loss": float(result["loss"]), "bits_per_byte": float(in_bits)}
        keys = {f"heldout_loss/{source}": key for source, key in self.held_out.items()}
        for name, sets in self.capabilities.items():
            keys |= {f"capabilities/{name}/{mean}": digest(sorted(sets.values())) for mean in ("loss", "bits_per_byte")}
            keys |= {f"capabilities/{name}/loss_by_set/{label}": key for label, key in sets.items()}
        return {
            "step": step,
            "tokens": tokens,
            "heldout_loss": {source: results[key]["loss"] for source, key in self.held_out.items()},
            "capabilities": {
                name: capability_losses({label: results[key] for label, key in sets.items()})
                for name, sets in self.capabilities.items()
            },
            "keys": keys,
        }


def has_losses(row: EvalRow) -> bool:
    """Whether the training job has scored the row's step. The row may also hold nothing but task scores."""
    return bool(row["heldout_loss"]) or any("loss_by_set" in scores for scores in row["capabilities"].values())
