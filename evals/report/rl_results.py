"""An RLVR probe's results as a table, which the terminal shows too, and as charts of all its models' curves."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from evals.measures.display import Points
from evals.report.charts import COLOURS, DASHES, Frame, LineChart, Series
from evals.stats.records import ProbeResult

MOST_POINTS = 100
"""A longer curve is drawn as the means of equal stretches of steps."""
SPARK_POINTS = 10
SPARKS = "▁▂▃▄▅▆▇█"
TITLES = {
    "reward": "Mean reward of all sampled responses",
    "length": "Mean length of a response, in tokens",
    "entropy": "Entropy of a token, in nats",
}
FORMATS = {"pass@1": ".1%", "pass@k": ".1%", "length": ".1f", "entropy": ".2f", "anchor loss": ".3f"}
"""The figures that are measured before and after."""


def averaged(curve: Sequence[float] | np.ndarray, most: int) -> Points:
    """Returns up to `most` points, each the mean step and the mean value of a stretch of the curve."""
    rows = np.column_stack([np.arange(1, len(curve) + 1), curve])
    return [tuple(stretch.mean(0).tolist()) for stretch in np.array_split(rows, min(most, len(rows)))]


def table_rows(results: Mapping[str, ProbeResult]) -> dict[str, dict[str, str]]:
    """Returns each model's cells by their headings. The small reward curves share one scale."""
    curves = {
        model: [value for _, value in averaged(result.curves["reward"], SPARK_POINTS)]
        for model, result in results.items()
    }
    values = [value for curve in curves.values() for value in curve]
    edges = np.linspace(min(0, *values), max(values) or 1, len(SPARKS) + 1)[1:-1]
    rows = {}
    for model, result in results.items():
        figures = result.figures | {"anchor loss": result.anchor_loss, "anchor loss_before": result.anchor_loss_before}
        rows[model] = {
            "reward": "".join(SPARKS[level] for level in np.digitize(curves[model], edges)),
            "area": f"{figures['reward_area']:.3f}",
            **{name: f"{figures[f'{name}_before']:{form}} → {figures[name]:{form}}" for name, form in FORMATS.items()},
        }
    return rows


def curve_charts(results: Mapping[str, ProbeResult]) -> dict[str, LineChart]:
    """Returns a chart of each curve, by title. A model's seeds are averaged, and its control is dotted."""
    seeds_by_line: dict[tuple[str, str | None], list[ProbeResult]] = {}
    for model, result in results.items():
        group = re.sub(r"-seed\d+(?=@|$)", "", model.removesuffix(f" ({result.control})"))
        seeds_by_line.setdefault((group, result.control), []).append(result)
    groups = list(dict.fromkeys(group for group, _ in seeds_by_line))
    charts = {}
    for curve, title in TITLES.items():
        lines = {
            line: averaged(np.mean([result.curves[curve] for result in seeds], axis=0), MOST_POINTS)
            for line, seeds in seeds_by_line.items()
        }
        points = [point for line_points in lines.values() for point in line_points]
        frame = Frame.around([(0, 0), *points], "step", "").counting_to(max(step for step, _ in points))
        series = []
        for (group, control), line_points in lines.items():
            num_seeds = len(seeds_by_line[group, control])
            name = group + (f", {control} rewards" if control else "")
            name += f" (mean of {num_seeds} seeds)" if num_seeds > 1 else ""
            colour = COLOURS[groups.index(group) % len(COLOURS)]
            dots = frame.to_pixels(line_points) if len(line_points) == 1 else []
            series.append(Series(name, colour, DASHES[2 if control else 0], frame.polyline(line_points), dots))
        charts[title] = LineChart(frame, series)
    return charts
