"""`ReportData`, all that the report shows. The page reads no file and decides nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from data_prep.shards.manifest import BenchmarkCoverage, Manifest
from evals.measures.display import Points
from evals.score_files import ModelScores
from evals.stats.records import SavedDecisions
from evals.stats.signal_to_noise import ExperimentSignals
from recipes.schema.sources import Source

ScoreLines = Mapping[str, Mapping[str, Points]]
"""By score, its line under a legend's name. A score has several if its evaluation was changed along the way."""
EventKind = Literal["spike", "amendment", "rewind", "branch"]


@dataclass(frozen=True)
class LoggedCurves:
    """What a stretch of training has logged. The x of every point is an optimizer step."""

    loss: Points
    """A sample of a long run's steps, and the peak of every spike."""
    lr: Points
    loss_by_source: Mapping[str, Points]
    spike_peaks: Points
    held_out: ScoreLines
    """By source."""
    capabilities: ScoreLines


@dataclass(frozen=True)
class Event:
    """Something that happened to a run, which its charts mark."""

    kind: EventKind
    step: int
    text: str


@dataclass(frozen=True)
class TrainingCurves:
    """One training run's curves. The x of every point is an optimizer step."""

    last_step: int
    batch_tokens: int
    tokens_before: int
    """What its ancestors had trained on since the base."""
    planned: Mapping[str, Points]
    """By source, its share in the recipe's mix."""
    actual: Mapping[str, Points]
    """By source, its share of the sequences that were read."""
    logged: LoggedCurves
    abandoned: list[LoggedCurves]
    """For each rewind, the steps that it moved aside."""
    events: list[Event]
    spikes_searched_from: int = 1


@dataclass(frozen=True)
class GateRow:
    """One threshold of a run's gate. `state` is "holds", "failed" or "waiting"."""

    run: str
    label: str
    state: str
    value: str
    limit: str


@dataclass(frozen=True)
class SourceSummary:
    """A prepared source: what its build holds, and its entry in the recipe."""

    manifest: Manifest
    source: Source


@dataclass(frozen=True)
class LineageRow:
    """One row of the table of models: a base, a run, or all the runs of an experiment or an SFT probe."""

    name: str
    kind: str
    parents: str
    tokens: int
    state: str


@dataclass(frozen=True)
class ReportData:
    title: str
    remarks: list[str]
    """Sentences for the top of the page."""
    waiting: Mapping[str, str]
    """By experiment, why it cannot be decided under the recipe as it stands."""
    decisions: SavedDecisions
    outdated: Mapping[str, str]
    """By experiment, SFT stage or guarded run, why its saved decision may no longer hold."""
    gates: list[GateRow]
    alerts: list[str]
    """Sentences on what has stopped or is held back, which the page leads with."""
    models: Mapping[str, ModelScores]
    curves: Mapping[str, TrainingCurves]
    sources: Mapping[str, SourceSummary]
    exposure: list[str]
    """Sentences on scored text that a stage read before it was protected."""
    lineage: list[LineageRow]
    signals: Sequence[ExperimentSignals] = ()

    @property
    def benchmarks(self) -> dict[str, BenchmarkCoverage]:
        """The benchmarks that sources were scanned for. They are the same for every source that was scanned."""
        by_source = (summary.manifest.benchmarks for summary in self.sources.values())
        return next(filter(None, by_source), {})
