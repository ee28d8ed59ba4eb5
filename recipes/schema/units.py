"""Quantities as recipes spell them: counts (2Ki, 100B), shares (25%), spans (200 steps) and durations (30min)."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler, PlainValidator, WithJsonSchema
from pydantic_core import CoreSchema

from recipes.schema.base import TYPE_NAME

NUMBER = r"(\d[\d_]*\.?\d*(?:[eE]\+?\d{1,2})?|\.\d+)"
COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20}
STEP_UNITS = ("step", "steps")
STEP_RANGE = r"^\s*(\d+)\s*(?:-\s*(\d+)\s*)?$"
TIME_UNITS = {"s": 1, "min": 60, "h": 3600}


def split_unit(value: Any) -> tuple[Fraction | None, str]:
    """Returns a quantity's exact number and its unit in lower case. The number is None if `value` is no quantity."""
    match = re.fullmatch(NUMBER + r"\s*([a-z%]*)", str(value).strip().lower())
    if not match:
        return None, ""
    return Fraction(match[1].replace("_", "")), match[2]


def parse_count(value: Any) -> int:
    number, unit = split_unit(value)
    if number is None or unit not in COUNT_UNITS or (number * COUNT_UNITS[unit]).denominator != 1:
        raise ValueError(f"'{value}' is not a whole count. Write 4096, 4Ki, 20K, 1.5M, 2Mi, 100B or 1T")
    return int(number * COUNT_UNITS[unit])


def parse_percent(value: Any) -> Fraction:
    """Returns a percentage such as `12.5%` as a fraction of one."""
    number, unit = split_unit(value)
    if number is None or unit != "%" or number > 100:
        raise ValueError(f"'{value}' is not a percentage from 0% to 100%, with its % sign")
    return number / 100


def parse_share(value: Any) -> float:
    """Returns a share, written as `20%` or as `0.2`, as a fraction of one."""
    if type(value) in (int, float) and 0 <= value <= 1:
        return float(value)
    return float(parse_percent(value))


@dataclass(frozen=True)
class Span:
    """A length of training: in tokens, in steps, as a share of the stage, or in wall-clock seconds."""

    amount: Fraction
    unit: Literal["tokens", "steps", "share", "seconds"]

    def steps(self, batch_tokens: int, total_steps: int) -> int:
        """Returns the span in optimizer steps, rounded up. A span in seconds has no such length."""
        steps_per_unit = {"tokens": Fraction(1, batch_tokens), "steps": Fraction(1), "share": Fraction(total_steps)}
        return math.ceil(self.amount * steps_per_unit[self.unit])

    def as_written(self) -> str:
        """Returns the span as a recipe would spell it."""
        if self.unit == "share":
            return f"{float(self.amount * 100):g}%"
        if self.unit == "seconds":
            return format_seconds(int(self.amount))
        return f"{self.amount} steps" if self.unit == "steps" else str(self.amount)


def parse_span(value: Any) -> Span:
    """Returns a span that is written in tokens, in steps or as a percentage."""
    number, unit = split_unit(value)
    if number is not None and unit in STEP_UNITS:
        return Span(number, "steps")
    if unit == "%":
        return Span(parse_percent(value), "share")
    if number is not None and unit in COUNT_UNITS and number * COUNT_UNITS[unit] % 1 == 0:
        return Span(Fraction(parse_count(value)), "tokens")
    raise ValueError(f"'{value}' is neither tokens (16Ki), steps (200 steps) nor a share of the stage (5%)")


def parse_interval(value: Any) -> Span:
    """Returns a span above zero, which may also be written as a duration."""
    number, unit = split_unit(value)
    if number is not None and unit in TIME_UNITS:
        span = Span(number * TIME_UNITS[unit], "seconds")
    else:
        try:
            span = parse_span(value)
        except ValueError as error:
            raise ValueError(f"{error}, nor a time (90s, 30min, 2h)") from None
    if not span.amount:
        raise ValueError("must be above zero")
    return span


def parse_eval_interval(value: Any) -> Span | Literal["auto"] | None:
    """Returns an interval, `auto` for that word or `true`, and None for `false`."""
    if value is False:
        return None
    if value is True or value == "auto":
        return "auto"
    try:
        return parse_interval(value)
    except ValueError as error:
        raise ValueError(f"{error}. It may also be auto or false") from None


def parse_step_range(value: Any) -> range:
    """Returns the steps of `A-B`, both included, or of a single number."""
    match = re.fullmatch(STEP_RANGE, str(value))
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ValueError(f"'{value}' is neither a step (100) nor a range of steps (100-102). Steps count from 1")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def parse_seconds(value: Any) -> int:
    number, unit = split_unit(value)
    if number is None or unit not in TIME_UNITS or number * TIME_UNITS[unit] < 1:
        raise ValueError(f"'{value}' is not a time such as 90s, 10min or 2h")
    return int(number * TIME_UNITS[unit])


def format_seconds(seconds: int) -> str:
    """Returns a duration in the largest unit that divides it: `90s`, `30min`, `4h`."""
    unit = next(unit for unit in reversed(TIME_UNITS) if seconds % TIME_UNITS[unit] == 0)
    return f"{seconds // TIME_UNITS[unit]}{unit}"


def short_count(count: float) -> str:
    """Returns a count for a table: four digits and a suffix from a million on, such as `2.097M`."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.4g}{suffix}"
    return f"{round(count):,}"


def quantity_pattern(*units: str) -> str:
    """Returns a JSON Schema pattern for a number with one of these units. Such patterns have no flag to ignore case."""
    spellings = [re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", unit) for unit in units]
    return rf"^\s*{NUMBER}\s*({'|'.join(spellings)})\s*$"


@dataclass(frozen=True)
class Quantity:
    """An annotation that gives a quantity its JSON Schema: text with one of `units`, or a bare number."""

    type_name: str
    units: tuple[str, ...]
    number_type: Literal["integer", "number"] | None = None
    """The JSON type of a bare number. None if a unit is required."""
    maximum: int | None = None
    """The largest bare number."""

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        json_schema: dict[str, Any] = {"type": "string", "pattern": quantity_pattern(*self.units)}
        if self.number_type:
            json_schema |= {"type": [self.number_type, "string"], "minimum": 0}
        if self.maximum:
            json_schema["maximum"] = self.maximum
        # The parsed value's schema has the bounds that a field adds, such as Field(ge=2).
        bounds = {keyword: value for keyword, value in handler(schema).items() if keyword != "type"}
        return json_schema | bounds | {TYPE_NAME: self.type_name}


SPAN_UNITS = (*COUNT_UNITS, *STEP_UNITS, "%")

Count = Annotated[int, BeforeValidator(parse_count), Quantity("count", tuple(COUNT_UNITS), "integer")]
PositiveCount = Annotated[Count, Field(gt=0)]
Share = Annotated[float, BeforeValidator(parse_share), Quantity("share", ("%",), "number", maximum=1)]
Seconds = Annotated[int, BeforeValidator(parse_seconds), Quantity("duration", tuple(TIME_UNITS))]
StageSpan = Annotated[Span, PlainValidator(parse_span), Quantity("span", SPAN_UNITS, "integer")]
Interval = Annotated[
    Span, PlainValidator(parse_interval), Quantity("span or duration", (*SPAN_UNITS, *TIME_UNITS), "integer")
]
EvalInterval = Annotated[
    Span | Literal["auto"] | None,
    PlainValidator(parse_eval_interval, json_schema_input_type=Interval | Literal["auto"] | bool),
]
StepRange = Annotated[
    range,
    PlainValidator(parse_step_range),
    WithJsonSchema({TYPE_NAME: "step or `A-B`", "type": ["integer", "string"], "pattern": STEP_RANGE, "minimum": 1}),
]
PercentText = Annotated[str, Quantity("percentage", ("%",))]
"""For the `json_schema_input_type` of a validator that takes only percentages."""
