"""The tables and plots of models' scores, for the terminal and the report. Each kind of measurement gives its own."""

from collections.abc import Iterator, Mapping

from evals.measures.base import Measure
from evals.measures.display import LinePlot, Table
from evals.measures.kinds import measure_kinds
from evals.score_files import ModelScores
from midtrain_common.files import Json


def score_columns(scores: ModelScores) -> dict[str, float]:
    """Returns one model's row in the table of scores, by column heading."""
    kinds = measure_kinds()
    return {
        f"{capability} {heading}": value
        for capability, summary in scores["capabilities"].items()
        for kind in kinds
        if kind.section in summary
        for heading, value in kind.columns(summary).items()
    }


def entries_by_kind(models: Mapping[str, ModelScores]) -> Iterator[tuple[type[Measure], str, dict[str, Json]]]:
    """Yields each kind of measurement in each capability, with the entry in `evals.json` of each model that has one."""
    kinds = measure_kinds()
    for capability in dict.fromkeys(name for scores in models.values() for name in scores["capabilities"]):
        summaries = {model: scores["capabilities"].get(capability, {}) for model, scores in models.items()}
        for kind in kinds:
            entries = {model: summary[kind.section] for model, summary in summaries.items() if kind.section in summary}
            if entries:
                yield kind, capability, entries


def detail_tables(models: Mapping[str, ModelScores]) -> list[Table]:
    """Returns the tables that go beyond one figure for each model, such as loss by position."""
    return [
        table for kind, capability, entries in entries_by_kind(models) for table in kind.tables(capability, entries)
    ]


def score_plots(models: Mapping[str, ModelScores]) -> list[LinePlot]:
    return [plot for kind, capability, entries in entries_by_kind(models) for plot in kind.plots(capability, entries)]
