"""A stage's `mix`: weights at points along it."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from recipes.schema.units import parse_percent


@dataclass(frozen=True)
class MixPoint:
    at: float
    weights: dict[str, float]
    """Shares that sum to one."""
    hold: bool = False


def parse_point(at: float, given: Any) -> MixPoint:
    if not isinstance(given, dict):
        raise ValueError("write weights by source or bucket, such as {web: 0.7, math: 0.3}")
    hold = given.get("hold", False)
    if not isinstance(hold, bool):
        raise ValueError("'hold' is true or false")
    weights = {str(name): weight for name, weight in given.items() if name != "hold"}
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"the weight of '{name}' must be a number, zero or more, not {weight!r}")
    total = math.fsum(weights.values())
    if not total:
        raise ValueError("at least one weight must be above zero")
    # Rounded, so that 1:3 and 0.25:0.75 are the same definition of a stage.
    return MixPoint(at, {name: float(f"{weight / total:.14g}") for name, weight in sorted(weights.items())}, hold)


def parse_mix(given: Any) -> tuple[MixPoint, ...]:
    if not isinstance(given, dict) or not any(isinstance(value, dict) for value in given.values()):
        return (parse_point(0.0, given),)
    points = [parse_point(float(parse_percent(at)), weights) for at, weights in given.items()]
    if len({point.at for point in points}) < len(points):
        raise ValueError("two points have the same percentage")
    return tuple(sorted(points, key=lambda point: point.at))


Mix = Annotated[tuple[MixPoint, ...], PlainValidator(parse_mix)]
