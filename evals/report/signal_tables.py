"""The tables of each metric's signal and noise, for the terminal and the report."""

from collections.abc import Sequence

from evals.measures.display import Table
from evals.stats.signal_to_noise import ExperimentSignals, MetricSignal

HEADER = ["metric", "tells arms apart", "signal / noise", "signal", "noise", "arms"]


def in_words(metric: MetricSignal) -> str:
    """Returns whether the metric tells the arms apart, or why that is unknown."""
    if metric.separates is not None:
        return "yes" if metric.separates else "not shown"
    if not metric.signal and not metric.noise:
        return "no: all arms score alike"
    return "unknown: one seed" if metric.noise is None else "unknown: the seeds score alike"


def signal_row(metric: MetricSignal) -> list[str]:
    return [
        f"{metric.label}: {metric.measure}" if metric.measure else metric.label,
        in_words(metric),
        "" if metric.ratio is None else f"{metric.ratio:.1f}",
        f"{metric.signal:.4f}",
        "" if metric.noise is None else f"{metric.noise:.4f}",
        str(metric.arms),
    ]


def signal_tables(all_signals: Sequence[ExperimentSignals]) -> list[tuple[Table, Table]]:
    """Returns two tables for each group of arms: of its metrics, and of the tasks and sets that those average.

    A measure stands in the first if its metric has no mean that is fair to all arms.
    """
    tables = []
    for signals in all_signals:
        parents = {other.parent for other in all_signals if other.experiment == signals.experiment}
        name = f"{signals.experiment}, from {signals.parent}" if len(parents) > 1 else signals.experiment
        if signals.start:
            name += f", at {signals.start}"
        with_mean = {metric.label for metric in signals.metrics if not metric.measure}
        parts = [metric for metric in signals.metrics if metric.measure and metric.label in with_mean]
        main = [metric for metric in signals.metrics if metric not in parts]
        seeds = "one seed" if signals.seeds == 1 else f"{signals.seeds} seeds"
        tables.append(
            (
                Table(f"{name}: signal and noise, over {seeds}", HEADER, list(map(signal_row, main))),
                Table("By task and loss set", HEADER, list(map(signal_row, parts))),
            )
        )
    return tables
