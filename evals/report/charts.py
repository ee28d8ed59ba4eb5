"""The geometry of the charts. They hold no markup: the template draws them, and so escapes every label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from midtrain_common.files import Json
from recipes.schema.units import short_count

WIDTH, HEIGHT = 460, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 22, 12, 40
COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #6a3d9a #8c564b #7f7f7f #a6a600 #17a2a8 #b2182b".split()  # noqa: SIM905
Points = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float

    @staticmethod
    def around(values: Iterable[float], start: float, end: float, margin: float = 0.05) -> "Axis":
        found = list(values)
        low, high = min(found, default=0), max(found, default=1)
        pad = (high - low) * margin if high > low else abs(high) / 10 or 1
        return Axis(low - pad, high + pad, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        step = min(one for n in (1, 2, 5, 10) if (one := n * 10 ** math.floor(math.log10(rough))) >= rough)
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self(value), short_count(value) if abs(value) >= 1e4 else f"{value:.4g}") for value in values]


def frame(points: Points, x_label: str, y_label: str, margin: float = 0.0) -> Json:
    x = Axis.around((one[0] for one in points), LEFT, WIDTH - RIGHT, margin)
    y = Axis.around((one[1] for one in points), HEIGHT - BOTTOM, TOP, max(margin, 0.05))
    return {"width": WIDTH, "height": HEIGHT, "x": x, "y": y, "x_label": x_label, "y_label": y_label}


def line_chart(
    lines: Mapping[str, Points], x_label: str, y_label: str, dots: Mapping[str, Points] | None = None
) -> Json:
    """Dots take the colour of the line of their name."""
    dots = dots or {}
    chart = frame([point for points in (*lines.values(), *dots.values()) for point in points], x_label, y_label)

    def placed(points: Points) -> list[tuple[float, float]]:
        return [(chart["x"](x), chart["y"](y)) for x, y in points]

    chart["series"] = [
        {
            "name": name,
            "colour": COLOURS[number % len(COLOURS)],
            "dashes": ("none", "7 3", "2 3")[number // len(COLOURS) % 3],
            "line": " ".join(f"{x},{y}" for x, y in placed(points)),
            "dots": placed(points if len(points) == 1 else dots.get(name, ())),
        }
        for number, (name, points) in enumerate(lines.items())
    ]
    return chart


def ends(found: Json, key: str) -> list[float]:
    return found["interval"] or [found[key]] * 2


def name_of(found: Json) -> str:
    return f"{found['capability']} {found['reading']}"


def interval_axes(verdicts: Json) -> dict[str, Axis]:
    """One for each reading, shared by all arms so that their bars compare."""
    values: dict[str, list[float]] = {}
    for target in (target for one in verdicts.values() for target in one["targets"]):
        values.setdefault(name_of(target), [0.0]).extend(ends(target, "gain"))
    return {name: Axis.around(own, 4, 156) for name, own in values.items()}


def trade_offs(verdicts: Json) -> list[Json]:
    """Gain against forgetting: a chart for each pair of a target and a guard."""
    pairs: dict[tuple[str, str], list[Json]] = {}
    for label, one in verdicts.items():
        for target, guard in ((target, guard) for target in one["targets"] for guard in one["guards"]):
            mark = {"name": label, "verdict": one["verdict"], "x": guard["forgetting"], "y": target["gain"]}
            spans = {"xs": ends(guard, "forgetting"), "ys": ends(target, "gain"), "tolerance": guard["tolerance"]}
            pairs.setdefault((name_of(target), name_of(guard)), []).append(mark | spans)
    charts = []
    for (target, guard), marks in pairs.items():
        corners = [
            (0, 0),
            (marks[0]["tolerance"], 0),
            *(pair for one in marks for pair in zip(one["xs"], one["ys"], strict=True)),
        ]
        charts.append(frame(corners, f"forgetting in {guard}", f"gain in {target}", 0.08) | {"marks": marks})
    return charts


def heat_maps(verdicts: Json) -> list[Json]:
    """For a sweep: a grid of start by share for each specialized source and each reading."""
    grids: dict[str, dict[tuple[str, float], Json]] = {}
    for one in (one for one in verdicts.values() if "start" in one):
        for key, readings, sign in (("gain", one["targets"], 1), ("forgetting", one["guards"], -1)):
            for found in readings:
                cell = {"value": found[key], "good": sign * found[key], "found": found, "key": key}
                grids.setdefault(f"{one['data']}: {key} in {name_of(found)}", {})[one["start"], one["share"]] = cell
    maps = []
    for title, cells in grids.items():
        # The pure control would wash the rest out.
        scale = max(abs(cell["value"]) for (_, share), cell in cells.items() if share < 1) or 1
        for cell in cells.values():
            strength = 0.65 * min(abs(cell["value"]) / scale, 1)
            cell["colour"] = f"rgba({'0,114,178' if cell['good'] > 0 else '213,94,0'},{strength:.2f})"
        starts, shares = (set(keys) for keys in zip(*cells, strict=True))
        ordered = sorted(starts, key=lambda start: float(start[:-1]))
        maps.append({"title": title, "cells": cells, "starts": ordered, "shares": sorted(shares)})
    return maps


def position_charts(models: Json) -> dict[str, Json]:
    lines: dict[str, dict[str, Points]] = {}
    for model, results in models.items():
        for capability, found in results["capabilities"].items():
            if curve := found.get("by_position"):
                middles = [(a + b) / 2 for a, b in zip(curve["edges"], curve["edges"][1:], strict=False)]
                lines.setdefault(capability, {})[model] = list(zip(middles, curve["loss"], strict=True))
    return {capability: line_chart(own, "position", "loss") for capability, own in lines.items()}
