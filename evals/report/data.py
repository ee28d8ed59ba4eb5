"""`ReportData`, all that the report shows. The page reads no file and decides nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

from data_prep.shards.manifest import BenchmarkCoverage, Manifest
from evals.measures.display import Points
from evals.score_files import ModelScores
from evals.stats.records import SavedDecisions
from recipes.schema.sources import Source


@dataclass(frozen=True)
class TrainingCurves:
    """One training run's curves. The x of every point is a number of tokens."""

    planned: Mapping[str, Points]
    """By source, its share in the recipe's mix."""
    actual: Mapping[str, Points]
    """By source, its share of the sequences that were read."""
    lr: Points
    loss: Mapping[str, Points]
    """By source, the training loss."""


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
    """By experiment, why it has no decision yet. A saved decision of such an experiment is not shown."""
    decisions: SavedDecisions
    models: Mapping[str, ModelScores]
    curves: Mapping[str, TrainingCurves]
    sources: Mapping[str, SourceSummary]
    exposure: list[str]
    """Sentences on scored text that a stage read before it was protected."""
    lineage: list[LineageRow]

    @property
    def benchmarks(self) -> dict[str, BenchmarkCoverage]:
        """The benchmarks that sources were scanned for. They are the same for every source that was scanned."""
        by_source = (summary.manifest.benchmarks for summary in self.sources.values())
        return next(filter(None, by_source), {})
