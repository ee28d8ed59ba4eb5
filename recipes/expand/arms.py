"""The arms of each kind of experiment."""

import math
from dataclasses import dataclass, field
from itertools import product

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest
from recipes.schema.experiments import CONTROL, FitMix, Integration, Microanneal, Sweep
from recipes.schema.mix import MixPoint, parse_point
from recipes.schema.units import parse_percent

UNIFORM = "uniform"


@dataclass(frozen=True)
class Arm:
    label: str
    mix: tuple[MixPoint, ...]
    facts: Json = field(default_factory=dict)
    """What sets it apart: its `data` and `share`, its `start`, or its `weights`."""


def beside_anchor(anchor: dict[str, float], shares: dict[str, float]) -> tuple[MixPoint, ...]:
    """The anchor takes what the others leave."""
    rest = max(1 - math.fsum(shares.values()), 0)
    weights = {name: rest * weight for name, weight in anchor.items()} | shares
    return (parse_point(0, {name: weight for name, weight in weights.items() if weight > 1e-12}),)


def trial_weights(design: FitMix, number: int) -> dict[str, float]:
    """Evenly spread over all allowed mixes. A run's weights depend on its number alone, so more can be added."""
    draws = [-math.log((int(digest([number, name]), 16) + 1) / 2**64) for name in ("", *design.candidates)]
    scale = (1 - design.min_anchor) / math.fsum(draws)
    return {name: math.floor(draw * scale * 1e4) / 1e4 for name, draw in zip(design.candidates, draws[1:], strict=True)}


def fit_arms(design: FitMix) -> list[Arm]:
    count = len(design.candidates)
    tried = {CONTROL: dict.fromkeys(design.candidates, 0.0)}
    tried[UNIFORM] = dict.fromkeys(design.candidates, min(1 / (count + 1), (1 - design.min_anchor) / count))
    tried |= {f"mix{number}": trial_weights(design, number) for number in range(1, design.run_count)}
    return [Arm(label, beside_anchor(design.anchor, own), {"weights": own}) for label, own in tried.items()]


def arms_of(design: Microanneal | Integration | FitMix) -> list[Arm]:
    """The control comes first."""
    if isinstance(design, Integration):
        return [Arm(label, mix) for label, mix in design.mixes.items()]
    if isinstance(design, FitMix):
        return fit_arms(design)
    candidates = [
        Arm(name, beside_anchor(design.anchor, {name: design.share}), {"data": name, "share": design.share})
        for name in design.candidates
    ]
    return [Arm(CONTROL, beside_anchor(design.anchor, {})), *candidates]


def sweep_arms(design: Sweep, parent_mix: tuple[MixPoint, ...]) -> list[Arm]:
    """The anchor is the parent's mix. Any other would differ between early and late branches."""
    if len(parent_mix) > 1:
        raise MidtrainError("a sweep takes its parent's mix for the anchor, so that mix must be constant.")
    anchor, starts = parent_mix[0].weights, sorted(design.starts, key=parse_percent)

    def arm(data: str, start: str, share: float) -> Arm:
        label = f"{data}-at{start[:-1]}-" + (f"share{100 * share:g}" if share < 1 else "pure")
        return Arm(label, beside_anchor(anchor, {data: share}), {"data": data, "start": start, "share": share})

    grid = [arm(*cell) for cell in product(design.data, starts, sorted(design.shares))]
    pure = [arm(data, design.pure_from or starts[-1], 1.0) for data in design.data]
    return [Arm(CONTROL, parent_mix, {"start": starts[0]}), *grid, *pure]
