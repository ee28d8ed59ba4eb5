"""The geometry of the report's charts, in SVG pixels. The templates draw them, and so escape every label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from evals.measures.display import Points
from evals.stats.records import Interval, Verdict
from recipes.schema.sweep import start_order
from recipes.schema.units import short_count

WIDTH = 460
HEIGHT = 230
MARGIN_LEFT = 58
MARGIN_RIGHT = 22
MARGIN_TOP = 12
MARGIN_BOTTOM = 40
COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #6a3d9a #8c564b #7f7f7f #a6a600 #17a2a8 #b2182b".split()  # noqa: SIM905
DASHES = ("none", "7 3", "2 3")
"""Values of `stroke-dasharray`. Each time that the colours run out, the next is taken."""
FAINT = "#c3c9d0"
BETTER_RGB = "0,114,178"
WORSE_RGB = "213,94,0"


@dataclass(frozen=True)
class Axis:
    """A linear map from the values `low` to `high` onto the pixels `start` to `end`. Call it with a value."""

    low: float
    high: float
    start: float
    end: float
    is_count: bool = False
    """Whether only whole numbers are labelled."""

    @staticmethod
    def around(values: Iterable[float], start: float, end: float, padding: float = 0.05) -> "Axis":
        """Returns an axis that covers the values, with `padding` times their range to spare at each end."""
        values = list(values)
        low = min(values, default=0)
        high = max(values, default=1)
        spare = (high - low) * padding if not math.isclose(low, high) else (abs(high) / 10 or 1)
        return Axis(low - spare, high + spare, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, most: int = 5) -> list[tuple[float, str]]:
        """Returns the pixel and the label of about `most` round values, or of as few as half as many."""
        least_spacing = (self.high - self.low) / most
        magnitude = 10 ** math.floor(math.log10(least_spacing))
        spacing = min(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= least_spacing)
        if self.is_count:
            spacing = max(spacing, 1)
        multiples = range(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)
        values = [multiple * spacing for multiple in multiples]
        return [(self(value), short_count(value) if abs(value) >= 1e3 else f"{value:.6g}") for value in values]


@dataclass(frozen=True)
class Frame:
    """A chart's two labelled axes."""

    x: Axis
    y: Axis
    x_label: str
    y_label: str
    width: int = WIDTH
    height: int = HEIGHT

    @staticmethod
    def around(points: Points, x_label: str, y_label: str, padding: float = 0.0, height: int = HEIGHT) -> "Frame":
        bottom = height - (MARGIN_BOTTOM if x_label else MARGIN_BOTTOM // 2)
        x = Axis.around((point[0] for point in points), MARGIN_LEFT, WIDTH - MARGIN_RIGHT, padding)
        y = Axis.around((point[1] for point in points), bottom, MARGIN_TOP, max(padding, 0.05))
        return Frame(x, y, x_label, y_label, height=height)

    def counting_to(self, end: float) -> "Frame":
        """Returns the frame with an x axis that counts from 0 to `end`."""
        return replace(self, x=replace(self.x, low=0, high=end, is_count=True))

    def to_pixels(self, points: Points) -> list[tuple[float, float]]:
        return [(self.x(x), self.y(y)) for x, y in finite(points)]

    def polyline(self, points: Points) -> str:
        """Returns the `points` attribute of an SVG polyline."""
        return " ".join(f"{x:g},{y:g}" for x, y in self.to_pixels(points))


def finite(points: Points) -> Points:
    """Leaves out what cannot be drawn, such as the loss of a model that has diverged."""
    return [point for point in points if math.isfinite(point[1])]


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    dashes: str
    polyline: str
    dots: list[tuple[float, float]]

    @property
    def is_faint(self) -> bool:
        return self.colour == FAINT


@dataclass(frozen=True)
class LineChart:
    frame: Frame
    series: list[Series]
    """The faint ones come first, and so lie behind."""


def series_in(
    frame: Frame, lines: Mapping[str, Points], dots: Mapping[str, Points], coloured: Sequence[str]
) -> list[Series]:
    """Returns the named lines, which are faint unless they are among `coloured`. Dots take their line's colour."""
    styles = {
        name: (COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)])
        for index, name in enumerate(coloured)
    }
    series = [
        Series(
            name,
            *styles.get(name, (FAINT, DASHES[0])),
            polyline=frame.polyline(points),
            # A line of one point would be invisible.
            dots=frame.to_pixels(points if len(points) == 1 else dots.get(name, ()) if name in styles else ()),
        )
        for name, points in lines.items()
    ]
    return sorted(series, key=lambda each: not each.is_faint)


def line_chart(lines: Mapping[str, Points], x_label: str, y_label: str) -> LineChart:
    frame = Frame.around([point for points in lines.values() for point in finite(points)], x_label, y_label)
    return LineChart(frame, series_in(frame, lines, dots={}, coloured=list(lines)))


def span(value: float, interval: Interval | None) -> Interval:
    """Returns the ends of an error bar. With no interval, it has no length."""
    return interval or (value, value)


def gain_axes(verdicts: Mapping[str, Verdict]) -> dict[str, Axis]:
    """Returns an axis for the error bars of each target metric, by label. All arms share it, so that they compare."""
    values: dict[str, list[float]] = {}
    for arm in verdicts.values():
        for target in arm.targets:
            values.setdefault(target.label, [0.0]).extend(span(target.gain, target.interval))
    return {label: Axis.around(bar_ends, start=4, end=156) for label, bar_ends in values.items()}


@dataclass(frozen=True)
class TradeOffMark:
    """One arm's point in a `TradeOffChart`, with its error bars. These are values, and not pixels."""

    name: str
    verdict: str
    forgetting: float
    gain: float
    forgetting_span: Interval
    gain_span: Interval


@dataclass(frozen=True)
class TradeOffChart:
    """Each arm's gain in one target metric, against its forgetting in one guarded metric."""

    frame: Frame
    tolerance: float
    marks: list[TradeOffMark]


def trade_off_charts(verdicts: Mapping[str, Verdict]) -> list[TradeOffChart]:
    """Returns a chart for each pair of a target and a guard in an experiment."""
    marks_by_pair: dict[tuple[str, str], list[TradeOffMark]] = {}
    tolerances = {}
    for name, arm in verdicts.items():
        for target in arm.targets:
            for guard in arm.guards:
                spans = span(guard.forgetting, guard.interval), span(target.gain, target.interval)
                mark = TradeOffMark(name, arm.verdict, guard.forgetting, target.gain, *spans)
                marks_by_pair.setdefault((target.label, guard.label), []).append(mark)
                tolerances[guard.label] = guard.tolerance
    charts = []
    for (target_label, guard_label), marks in marks_by_pair.items():
        tolerance = tolerances[guard_label]
        corners = [corner for mark in marks for corner in zip(mark.forgetting_span, mark.gain_span, strict=True)]
        labels = f"forgetting in {guard_label}", f"gain in {target_label}"
        frame = Frame.around([(0, 0), (tolerance, 0), *corners], *labels, padding=0.08)
        charts.append(TradeOffChart(frame, tolerance, marks))
    return charts


@dataclass(frozen=True)
class HeatCell:
    value: float
    interval: Interval | None
    is_better: bool
    """Whether the arm did better than the control."""


@dataclass(frozen=True)
class HeatMap:
    """A sweep's gain or forgetting in one metric, for one source under test."""

    title: str
    cells: dict[tuple[str, float], HeatCell]
    """By the arm's start, such as "20%" or "step-600", and its share of that source."""

    @property
    def starts(self) -> list[str]:
        return sorted({start for start, _ in self.cells}, key=start_order)

    @property
    def shares(self) -> list[float]:
        return sorted({share for _, share in self.cells})

    def colour(self, cell: HeatCell) -> str:
        """Returns a cell's CSS colour."""
        # The arm with a share of 1 has the largest effect by far, and would leave the others pale.
        scale = max((abs(other.value) for (_, share), other in self.cells.items() if share < 1), default=0) or 1
        opacity = 0.65 * min(abs(cell.value) / scale, 1)
        return f"rgba({BETTER_RGB if cell.is_better else WORSE_RGB},{opacity:.2f})"


def heat_maps(verdicts: Mapping[str, Verdict]) -> list[HeatMap]:
    """Returns a sweep's heat maps, and none for another kind of experiment."""
    cells_by_title: dict[str, dict[tuple[str, float], HeatCell]] = {}
    for arm in verdicts.values():
        if arm.start is None or arm.share is None:
            continue
        cells = {}
        for target in arm.targets:
            cells[f"gain in {target.label}"] = HeatCell(target.gain, target.interval, target.gain > 0)
        for guard in arm.guards:
            cells[f"forgetting in {guard.label}"] = HeatCell(guard.forgetting, guard.interval, guard.forgetting < 0)
        for subject, cell in cells.items():
            cells_by_title.setdefault(f"{arm.data}: {subject}", {})[arm.start, arm.share] = cell
    return [HeatMap(title, cells) for title, cells in cells_by_title.items()]
