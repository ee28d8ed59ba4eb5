"""The charts of training runs. Those of one run share an axis of steps, on which its events are marked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from evals.measures.display import Points
from evals.report.charts import HEIGHT, Frame, LineChart, finite, series_in
from evals.report.data import Event, LoggedCurves, TrainingCurves

MOST_COLOURS = 8
"""More lines than this cannot be told apart. The others are drawn faint, and have charts of their own."""
SMALL_HEIGHT = 110
MOST_DOTS = 40
"""A score that was taken more often is drawn as a plain line."""


@dataclass(frozen=True)
class RunChart(LineChart):
    title: str
    events: Sequence[Event] = ()
    abandoned: Sequence[str] = ()
    """The polylines of the steps that were rewound."""
    peaks: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class SourceRow:
    """One source's small charts. A source that is not in the mix, or has no held-out text, lacks some."""

    name: str
    share: RunChart | None
    loss: RunChart | None
    held_out: RunChart | None


def all_points(lines: Iterable[Points]) -> Points:
    return [point for points in lines for point in finite(points)]


def score_dots(lines: Mapping[str, Points]) -> dict[str, Points]:
    return {name: points for name, points in lines.items() if len(points) <= MOST_DOTS}


def largest(lines: Mapping[str, Points], size: Callable[[Points], float]) -> list[str]:
    """The names of the MOST_COLOURS lines of the largest size, in their own order."""
    chosen = sorted(lines, key=lambda name: -size(lines[name]))[:MOST_COLOURS]
    return [name for name in lines if name in chosen]


def chart_along(
    run: TrainingCurves,
    title: str,
    lines: Mapping[str, Points],
    *,
    dots: Mapping[str, Points] | None = None,
    abandoned: Sequence[Points] = (),
    peaks: Points = (),
    coloured: Sequence[str] | None = None,
    is_small: bool = False,
    from_zero: bool = False,
) -> RunChart | None:
    """Returns a chart over the run's steps, or None if there is nothing to draw."""
    dots = dots or {}
    if not (points := all_points([*lines.values(), *dots.values(), *abandoned, peaks])):
        return None
    if from_zero:
        points = [*points, (0, 0)]
    frame = Frame.around(points, "" if is_small else "step", "", height=SMALL_HEIGHT if is_small else HEIGHT)
    frame = frame.counting_to(last_drawn_step(run))
    series = series_in(frame, lines, dots, list(lines) if coloured is None else coloured)
    return RunChart(frame, series, title, run.events, list(map(frame.polyline, abandoned)), frame.to_pixels(peaks))


def last_drawn_step(run: TrainingCurves) -> float:
    """A run that was rewound and then shortened has abandoned steps beyond its end."""
    return max(run.last_step, *(each.lr[-1][0] for each in (run.logged, *run.abandoned) if each.lr), 1)


def score_chart(
    run: TrainingCurves, title: str, lines_of: Callable[[LoggedCurves], Mapping[str, Points]], is_small: bool = False
) -> RunChart | None:
    lines = lines_of(run.logged)
    abandoned = [points for each in run.abandoned for points in lines_of(each).values()]
    return chart_along(run, title, lines, dots=score_dots(lines), abandoned=abandoned, is_small=is_small)


def held_out_changes(run: TrainingCurves) -> RunChart | None:
    """Returns all held-out losses in one chart. Their levels differ by more than they move, so each starts at zero."""
    lines = {
        f"{source} {label}".strip(): [(step, loss - points[0][1]) for step, loss in points]
        for source, by_label in run.logged.held_out.items()
        for label, all_scores in by_label.items()
        if len(points := finite(all_scores)) > 1
    }
    by_change = sorted(lines, key=lambda name: lines[name][-1][1])
    ends = {*by_change[: MOST_COLOURS // 2], *by_change[-MOST_COLOURS // 2 :]}
    title = "Held-out loss by source, as the change from its first score"
    if len(lines) > MOST_COLOURS:
        title += ". The best and the worst are in colour"
    # In the order of the mix's chart, so that a source has the same colour in both.
    coloured = [name for name in dict.fromkeys([*run.planned, *lines]) if name in ends]
    return chart_along(run, title, lines, dots=score_dots(lines), coloured=coloured)


def mix_chart(run: TrainingCurves) -> RunChart | None:
    title = "The mix as planned (lines) and as read (dots)"
    if len(run.planned) > MOST_COLOURS:
        title += ". The largest sources are in colour"
    coloured = largest(run.planned, lambda points: max((share for _, share in points), default=0))
    return chart_along(run, title, run.planned, dots=run.actual, coloured=coloured, from_zero=True)


def capability_lines(name: str, logged: LoggedCurves) -> Mapping[str, Points]:
    return logged.capabilities.get(name, {})


def held_out_lines(source: str, logged: LoggedCurves) -> Mapping[str, Points]:
    return logged.held_out.get(source, {})


def main_charts(run: TrainingCurves) -> list[RunChart]:
    """Returns a run's loss, learning rate and capabilities, and last the charts of sources, whose legends are long."""
    logged = run.logged
    peaks = all_points(each.spike_peaks for each in (logged, *run.abandoned))
    charts = [
        chart_along(
            run, "Training loss", {"": logged.loss}, abandoned=[each.loss for each in run.abandoned], peaks=peaks
        ),
        chart_along(
            run, "Learning rate", {"": logged.lr}, abandoned=[each.lr for each in run.abandoned], from_zero=True
        ),
        *(score_chart(run, name, partial(capability_lines, name)) for name in logged.capabilities),
        mix_chart(run),
        held_out_changes(run),
    ]
    return [chart for chart in charts if chart]


def source_row(run: TrainingCurves, name: str) -> SourceRow:
    planned = {"": run.planned.get(name, ())}
    losses = {"": run.logged.loss_by_source.get(name, ())}
    abandoned = [each.loss_by_source.get(name, ()) for each in run.abandoned]
    return SourceRow(
        name,
        share=chart_along(
            run, f"{name}: share", planned, dots={"": run.actual.get(name, ())}, is_small=True, from_zero=True
        ),
        loss=chart_along(run, f"{name}: training loss", losses, abandoned=abandoned, is_small=True),
        held_out=score_chart(run, f"{name}: held-out loss", partial(held_out_lines, name), is_small=True),
    )


def source_rows(run: TrainingCurves) -> list[SourceRow]:
    return [source_row(run, name) for name in sorted({*run.planned, *run.logged.held_out})]


def lineage_chart(runs: Mapping[str, TrainingCurves], title: str, lines: Mapping[str, Points]) -> RunChart:
    """Returns one line for each run, over the tokens since the base. A run has the same colour in each such chart."""
    by_tokens = {
        name: [(runs[name].tokens_before + step * runs[name].batch_tokens, value) for step, value in points]
        for name, points in lines.items()
    }
    frame = Frame.around(all_points(by_tokens.values()), "tokens since the base", "")
    frame = frame.counting_to(max(run.tokens_before + last_drawn_step(run) * run.batch_tokens for run in runs.values()))
    return RunChart(frame, series_in(frame, by_tokens, score_dots(by_tokens), list(runs)), title)


def lineage_charts(runs: Mapping[str, TrainingCurves]) -> list[RunChart]:
    """Returns charts of all runs together, in which a branch leaves its parent's line. One run alone has none."""
    if len(runs) < 2:
        return []
    lines_by_title: dict[str, dict[str, Points]] = {
        "Training loss": {name: run.logged.loss for name, run in runs.items()},
        "Learning rate": {name: run.logged.lr for name, run in runs.items()},
    }
    for name, run in runs.items():
        for title, lines in run.logged.capabilities.items():
            lines_by_title.setdefault(title, {})[name] = list(lines.values())[-1]
    return [lineage_chart(runs, title, lines) for title, lines in lines_by_title.items() if len(lines) > 1]
