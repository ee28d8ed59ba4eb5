"""A stage's `mix`: the weights of sources and buckets, at points along the stage."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from recipes.schema.base import TYPE_NAME
from recipes.schema.units import parse_percent, quantity_pattern


@dataclass(frozen=True)
class MixPoint:
    """The weights at one point of a stage. Between two points, weights are interpolated linearly.

    Before the first point and after the last, they are constant.
    """

    at: float
    """The fraction of the stage's tokens that comes before this point."""
    weights: dict[str, float]
    """Shares of tokens by source or bucket. They sum to one."""
    hold: bool = False
    """Whether the weights stay constant until the next point, in place of being interpolated."""


def parse_point(at: float, given: Any) -> MixPoint:
    """Returns the point whose weights a recipe gives as `{web: 7, math: 3}`, normalized."""
    if not isinstance(given, dict):
        raise ValueError("write weights by source or bucket, such as {web: 0.7, math: 0.3}")
    hold = given.get("hold", False)
    if not isinstance(hold, bool):
        raise ValueError("'hold' is true or false. It is a keyword of 'mix', so rename a source or bucket of that name")
    weights = {str(name): weight for name, weight in given.items() if name != "hold"}
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"the weight of '{name}' must be a number, zero or more, not {reprlib.repr(weight)}")
    total = math.fsum(weights.values())
    if not total:
        raise ValueError("at least one weight must be above zero")
    # Rounded, so that 1:3 and 0.25:0.75 are the same definition of a stage.
    return MixPoint(at, {name: float(f"{weight / total:.14g}") for name, weight in sorted(weights.items())}, hold)


def parse_mix(given: Any) -> tuple[MixPoint, ...]:
    """Returns a mix's points in order. Bare weights make a single point at 0%."""
    has_points = isinstance(given, dict) and any(isinstance(value, dict) for value in given.values())
    if not has_points:
        return (parse_point(0.0, given),)
    points = [parse_point(float(parse_percent(at)), weights) for at, weights in given.items()]
    if len({point.at for point in points}) < len(points):
        raise ValueError("two points have the same percentage")
    return tuple(sorted(points, key=lambda point: point.at))


def point_at(mix: Sequence[MixPoint], at: float) -> MixPoint:
    """Returns the point that a mix passes at that fraction of its stage. Where the mix jumps, it is the later one."""
    passed = [point for point in mix if point.at <= at]
    if not passed:
        return MixPoint(at, mix[0].weights)
    left = passed[-1]
    if left.hold or left.at == at or len(passed) == len(mix):
        return replace(left, at=at)
    right = mix[len(passed)]
    x = (at - left.at) / (right.at - left.at)
    names = sorted({*left.weights, *right.weights})
    return MixPoint(at, {name: (1 - x) * left.weights.get(name, 0) + x * right.weights.get(name, 0) for name in names})


def rest_of(mix: Sequence[MixPoint], start: float) -> tuple[MixPoint, ...]:
    """Returns what is left of a mix from that fraction of its stage on, as the mix of a stage of its own."""
    if len(mix) == 1:
        return tuple(mix)
    first = replace(point_at(mix, start), at=0.0)
    later = [replace(point, at=(point.at - start) / (1 - start)) for point in mix if point.at > start]
    return (first, *later) if any(point.weights != first.weights for point in later) else (first,)


WEIGHTS_SCHEMA = {
    "type": "object",
    "properties": {"hold": {"type": "boolean"}},
    "additionalProperties": {"type": "number", "minimum": 0},
}
POINTS_SCHEMA = {
    "type": "object",
    "propertyNames": {"type": "string", "pattern": quantity_pattern("%")},
    "additionalProperties": WEIGHTS_SCHEMA,
}
Mix = Annotated[
    tuple[MixPoint, ...],
    PlainValidator(parse_mix),
    WithJsonSchema({TYPE_NAME: "mix", "anyOf": [WEIGHTS_SCHEMA, POINTS_SCHEMA]}),
]
