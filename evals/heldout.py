"""Held-out loss: which text is scored, and `evals.json`."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from data_prep.batches import NO_LABEL, Row, scoring_rows
from data_prep.corpus import Corpus
from data_prep.documents import read_texts
from data_prep.tokenizer import Tokenizer
from recipes.errors import MidtrainError
from recipes.sources import Capability, LossSet
from recipes.storage import Json, digest, read_json, write_json

Score = Callable[[list[Row]], list[np.ndarray]]
"""For each row, its cross-entropy, z-loss and greedy hits by token."""


@dataclass(frozen=True)
class TextSet:
    documents: list[np.ndarray]

    def key(self, settings: Json) -> str:
        content = xxhash.xxh3_64()
        for document in self.documents:
            content.update(document.astype(np.int32).tobytes())
        return digest([content.hexdigest(), settings])


def load_set(item: LossSet, limit: int | None, held_out: Mapping[str, TextSet], tokenizer: Tokenizer) -> TextSet:
    if item.source:
        if item.source not in held_out:
            raise MidtrainError(f"source '{item.source}' has no held-out documents. Check data.holdout_tokens.")
        return TextSet(held_out[item.source].documents[:limit])
    texts = list(islice(read_texts(item.files, item.text), limit))
    if not texts:
        raise MidtrainError(f"{', '.join(item.files)} holds no text.")
    return TextSet([np.array(ids) for ids in tokenizer.encode_documents(texts)])


def mean_losses(sets: Mapping[str, TextSet], length: int, score: Score) -> dict[str, Json]:
    rows = [row for number, one in enumerate(sets.values()) for row in scoring_rows(one.documents, length, number)]
    sums, counts = np.zeros(len(sets)), np.zeros(len(sets), np.int64)
    for row, scores in zip(rows, score(rows), strict=True):
        sums[row.group[0]] += scores[0].sum(dtype=np.float64)
        counts[row.group[0]] += (row.labels != NO_LABEL).sum()
    return {
        name: {"loss": total / count, "tokens": int(count)}
        for name, total, count in zip(sets, sums, counts, strict=True)
    }


class Suite:
    """Every model of a recipe is scored on the same text, in pieces of the same length."""

    def __init__(self, shards: Mapping[str, Path], evals: Mapping[str, Capability], tokenizer: Tokenizer, length: int):
        self.length = length
        found = {name: list(Corpus(folder).held_out()) for name, folder in shards.items()}
        self.held_out = {name: TextSet(documents) for name, documents in found.items() if documents}
        self.capabilities: dict[str, dict[str, TextSet]] = {}
        for name, capability in evals.items():
            sets = self.capabilities[name] = {}
            for number, item in enumerate(capability.loss, 1):
                label = item.source or Path(item.files[0]).name.split(".")[0]
                try:
                    loaded = load_set(item, capability.limit, self.held_out, tokenizer)
                except MidtrainError as error:
                    raise MidtrainError(f"evals.{name}: {error}") from None
                sets[f"{label}-{number}" if label in sets else label] = loaded

    def evaluate(self, path: Path, model: Json, score: Score) -> bool:
        """Bring `evals.json` up to date, scoring only what it lacks. `model` names the weights and how they run."""
        settings, before = {**model, "length": self.length}, read_json(path) if path.is_file() else {}
        groups = [self.held_out, *self.capabilities.values()]
        wanted = {one.key(settings): one for group in groups for one in group.values()}
        measured = {key: found for key, found in before.get("measured", {}).items() if key in wanted}
        if missing := {key: one for key, one in wanted.items() if key not in measured}:
            measured |= mean_losses(missing, self.length, score)
        held_out, *capabilities = (
            {name: measured[one.key(settings)]["loss"] for name, one in g.items()} for g in groups
        )
        results = {
            "heldout_loss": held_out,
            "capabilities": {
                name: {"loss": statistics.fmean(losses.values()), "loss_by_set": losses}
                for name, losses in zip(self.capabilities, capabilities, strict=True)
            },
            "settings": settings,
            "measured": measured,
        }
        if results != before:
            write_json(path, results)
        return bool(missing)
