"""Compares two models measure by measure, from their score files. They may lie in different workdirs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from evals.measures.base import ScoreFiles
from evals.measures.kinds import measure_kinds
from evals.measures.loss import MeanLoss
from evals.score_files import ModelScores
from evals.stats.differences import difference
from evals.stats.metric import Metric
from evals.suite import Suite
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, read_json

HELD_OUT = "heldout_loss"
MEAN = "mean"


class MeasureName(NamedTuple):
    """Where a measure stands in `evals.json`. A held-out loss has no capability, and its source as its label."""

    capability: str
    section: str
    label: str

    def __str__(self) -> str:
        return "/".join(filter(None, self)) if self.capability else f"{HELD_OUT}/{self.label}"


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a model, or the seeds of a stage."""

    name: str
    seeds: list[int]
    results: list[dict[MeasureName, Json]]
    """For each seed, the content of its score files."""
    tokenizer: str | None
    """Its tokenizer's fingerprint, if that is known."""


class ComparedMeasure(TypedDict):
    """One row of a comparison."""

    name: str
    a: float
    b: float
    difference: float
    """`b` less `a`."""
    interval: list[float] | None
    """The ends of the difference's 95% interval, if any noise can be estimated."""
    better: Literal["a", "b"] | None
    """The better side, if the interval leaves out zero and both sides were measured alike."""
    paired: bool
    items: list[int]
    """The number of items on each side."""
    note: str | None
    """How the two sides' measurements differ, if they do."""


class Comparison(TypedDict):
    """What `midtrain compare --json` prints."""

    a: str
    b: str
    measures: list[ComparedMeasure]
    notes: list[str]


def read_results(scores: ModelScores, stage_folder: Path) -> dict[MeasureName, Json]:
    """Returns the content of the score files that a model's `evals.json` sums up."""

    def read(brief: Json) -> Json:
        return read_json(stage_folder / brief["file"]) | brief

    results = {}
    if scores["heldout_loss"]:
        # The summary names no files for these, so they are found by their model and their value.
        stored = (read_json(path) for path in sorted(stage_folder.glob("scores/*.json")))
        by_loss = {each["loss"]: each for each in stored if each["model"] == scores["model"] and "tokens" in each}
        for source, loss in scores["heldout_loss"].items():
            if loss not in by_loss:
                raise MidtrainError(f"{stage_folder / 'scores'} lacks the held-out loss of '{source}'. Score it again.")
            bits_per_byte = scores.get("heldout_bits_per_byte", {}).get(source, by_loss[loss].get("bits_per_byte"))
            results[MeasureName("", MeanLoss.section, source)] = by_loss[loss] | {"bits_per_byte": bits_per_byte}
    for capability, summary in scores["capabilities"].items():
        for kind in measure_kinds():
            entry = summary.get("sets" if kind is MeanLoss else kind.section, {})
            for label, brief in ({"": entry} if isinstance(entry.get("file"), str) else entry).items():
                results[MeasureName(capability, kind.section, label)] = read(brief)
    return results


def suite_results(suite: Suite, scores: ModelScores, stage_folder: Path) -> dict[MeasureName, Json]:
    """Like `read_results`, for a model of the suite's own recipe, whose files need no search."""
    files = ScoreFiles(stage_folder / "scores", scores["model"])
    held_out = {
        MeasureName("", MeanLoss.section, source): files[measure] | measure.brief(files)
        for source, measure in suite.held_out.items()
    }
    return held_out | read_results({**scores, "heldout_loss": {}}, stage_folder)


def in_bits_per_byte(result: Json) -> Json:
    scale = result["bits_per_byte"] / result["loss"]
    return result | {"items": (np.array(result["items"]) * scale).tolist()}


class Comparer:
    """Compares two sides. The recipe's suite tells the direction of a command's score, and the texts' lengths."""

    def __init__(self, suite: Suite, first: Side, second: Side) -> None:
        self.suite = suite
        self.sides = (first, second)
        self.tokenizers_differ = None not in (first.tokenizer, second.tokenizer) and first.tokenizer != second.tokenizer
        losses = (measure for measure in suite.measures if isinstance(measure, MeanLoss))
        self.longest_documents = {loss.key["text"]: max(map(len, loss.texts.documents)) for loss in losses}

    def compare(self) -> Comparison:
        first, second = self.sides
        shared = [name for name in first.results[0] if name in second.results[0]]
        if not shared:
            raise MidtrainError(f"'{first.name}' and '{second.name}' have no measure in common.")
        groups: dict[MeasureName, list[MeasureName]] = {}
        for name in shared:
            groups.setdefault(name._replace(label=MEAN), []).append(name)
        rows = []
        for mean_name, names in groups.items():
            rows += [self._row(name, [name]) for name in names]
            # Commands have scales of their own.
            if len(names) > 1 and mean_name.section in ("loss", "tasks", "ruler"):
                rows.append(self._row(mean_name._replace(label=f"({MEAN} of {len(names)})"), names))
        return Comparison(a=first.name, b=second.name, measures=rows, notes=list(self._notes()))

    def _higher_is_better(self, name: MeasureName) -> bool | None:
        """None for a measure whose direction is a setting of another recipe."""
        (kind,) = (kind for kind in measure_kinds() if kind.section == name.section)
        capability = self.suite.capabilities.get(name.capability)
        if capability and (measure := capability.by_kind.get(kind, {}).get(name.label)):
            return measure.higher_is_better
        return None if name.section == "commands" else not kind.config_type.IS_LOSS

    def _why_unpaired(self, name: MeasureName) -> str | None:
        """A phrase on how the two sides' items or settings differ, or None if they are the same."""
        first, second = (side.results[0][name] for side in self.sides)
        settings = first["settings"] | second["settings"]
        differing = [key for key in settings if first["settings"].get(key) != second["settings"].get(key)]
        if name.section == MeanLoss.section and differing == ["length"]:
            shorter = min(first["settings"]["length"], second["settings"]["length"])
            # A length that cuts no document changes no score.
            if self.longest_documents.get(settings["text"], np.inf) <= shorter:
                differing = []
        if differing:
            return f"other {', '.join(differing)}"
        same_items = len(first.get("items", ())) == len(second.get("items", ()))
        same_items &= all(first.get(key) == second.get(key) for key in ("ids", "weights"))
        return None if same_items else "other items"

    def _metrics(self, side: Side, names: Sequence[MeasureName], per_byte: bool) -> list[Metric]:
        by_seed = ([results[name] for name in names] for results in side.results)
        return [Metric.mean_of(list(map(in_bits_per_byte, sets)) if per_byte else sets, "score") for sets in by_seed]

    def _row(self, title: MeasureName, names: Sequence[MeasureName]) -> ComparedMeasure:
        note = next(filter(None, map(self._why_unpaired, names)), None)
        per_byte = self.tokenizers_differ and title.section == MeanLoss.section
        if per_byte:
            note = "other tokenizer, so in bits per byte"
        first, second = (self._metrics(side, names, per_byte) for side in self.sides)
        result = difference(first, second, paired=not note, shares_seeds=self.sides[0].seeds == self.sides[1].seeds)
        interval = None if result.margin is None else [result.value - result.margin, result.value + result.margin]
        higher_is_better = self._higher_is_better(names[0])
        better: Literal["a", "b"] | None = None
        if not note and higher_is_better is not None and interval and (interval[0] > 0 or interval[1] < 0):
            better = "b" if (result.value > 0) == higher_is_better else "a"
        return ComparedMeasure(
            name=str(title),
            a=float(np.mean([metric.value for metric in first])),
            b=float(np.mean([metric.value for metric in second])),
            difference=result.value,
            interval=interval,
            better=better,
            paired=not note,
            items=[len(first[0].items), len(second[0].items)],
            note=note,
        )

    def _notes(self) -> Iterator[str]:
        first, second = self.sides
        if single := [f"'{side.name}'" for side in self.sides if len(side.seeds) == 1]:
            yield f"The intervals do not cover what another seed would change in {' or '.join(single)}."
        for side, other in (self.sides, self.sides[::-1]):
            if only := [str(name) for name in side.results[0] if name not in other.results[0]]:
                yield f"Only '{side.name}' is scored on {', '.join(only)}."
        precisions = [next(iter(side.results[0].values()))["model"]["precision"] for side in self.sides]
        if precisions[0] != precisions[1]:
            yield f"'{first.name}' was scored in {precisions[0]}, and '{second.name}' in {precisions[1]}."
