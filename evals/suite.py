"""All that a recipe's models are measured on, and `evals.json`."""

import statistics
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.corpus import Corpus
from data_prep.documents import read_texts
from data_prep.tokenizer import Tokenizer, refuse_unknown
from evals.loss import LossByPosition, MeanLoss
from evals.measure import Measure, Score, take
from evals.probes import ProbeSet
from recipes.errors import MidtrainError, about
from recipes.evals import Capability, LossSet
from recipes.storage import Json, digest, read_json, write_json


class Suite:
    """Every model is scored on the same text, in pieces of the same length."""

    def __init__(self, shards: Mapping[str, Path], evals: Mapping[str, Capability], tokenizer: Tokenizer, length: int):
        self.tokenizer, self.length = tokenizer, length
        found = {name: list(Corpus(folder).held_out()) for name, folder in shards.items()}
        self.held_out = {name: MeanLoss(documents, length) for name, documents in found.items() if documents}
        self.losses: dict[str, dict[str, MeanLoss]] = {name: {} for name in evals}
        self.others: dict[str, dict[str, Measure]] = {name: {} for name in evals}
        for name, capability in evals.items():
            with about(f"evals.{name}"):
                self._add(capability, self.losses[name], self.others[name])

    def _documents(self, item: LossSet, limit: int | None) -> list[np.ndarray]:
        if item.source:
            if item.source not in self.held_out:
                raise MidtrainError(f"source '{item.source}' has no held-out documents. Check data.holdout_tokens.")
            return self.held_out[item.source].documents[:limit]
        return read_documents(item, limit, self.tokenizer)

    def _add(self, capability: Capability, losses: dict[str, MeanLoss], others: dict[str, Measure]) -> None:
        for number, item in enumerate(capability.loss, 1):
            label = item.source or Path(item.files[0]).name.split(".")[0]
            losses[f"{label}-{number}" if label in losses else label] = MeanLoss(
                self._documents(item, capability.limit), self.length
            )
        if settings := capability.by_position:
            documents = [one for item in settings.text for one in self._documents(item, capability.limit)]
            others["by_position"] = LossByPosition(documents, settings)
        if capability.probes:
            others["probes"] = ProbeSet(capability.probes, self.tokenizer)

    def evaluate(self, path: Path, model: Json, score: Score) -> bool:
        """Bring `evals.json` up to date. `model` names the weights and how they run. Returns whether it scored."""
        groups: list[Mapping[str, Measure]] = [self.held_out, *self.losses.values(), *self.others.values()]

        def arrange(result: Callable[[Measure], Json]) -> Json:
            capabilities: Json = {
                name: {key: result(one) for key, one in others.items()} for name, others in self.others.items()
            }
            for name, sets in self.losses.items():
                if losses := {label: result(one)["loss"] for label, one in sets.items()}:
                    capabilities[name] |= {"loss": statistics.fmean(losses.values()), "loss_by_set": losses}
            held_out = {name: result(one)["loss"] for name, one in self.held_out.items()}
            return {"heldout_loss": held_out, "capabilities": capabilities}

        return update(path, model, [one for group in groups for one in group.values()], score, arrange)


def read_documents(item: LossSet, limit: int | None, tokenizer: Tokenizer) -> list[np.ndarray]:
    if not (texts := list(islice(read_texts(item.files, item.text), limit))):
        raise MidtrainError(f"{', '.join(item.files)} holds no text.")
    documents = tokenizer.encode_documents(texts)
    refuse_unknown(sum(map(tokenizer.count_unknown, documents)), sum(map(len, documents)))
    return [np.array(ids) for ids in documents]


def update(path: Path, model: Json, measures: list[Measure], score: Score, arrange: Callable[..., Json]) -> bool:
    """Results are kept by model and measure, so only what the file lacks is scored."""
    before = read_json(path) if path.is_file() else {}
    wanted = {digest([model, one.key]): one for one in measures}
    measured = {key: found for key, found in before.get("measured", {}).items() if key in wanted}
    if missing := {key: one for key, one in wanted.items() if key not in measured}:
        measured |= zip(missing, take(list(missing.values()), score), strict=True)
    results = arrange(lambda one: measured[digest([model, one.key])]) | {"model": model, "measured": measured}
    if results != before:
        write_json(path, results)
    return bool(missing)
