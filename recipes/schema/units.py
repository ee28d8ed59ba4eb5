"""Quantities as recipes spell them: 2Ki, 100B, 25%, 200 steps, 30min."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

NUMBER = r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?|\.\d+)"
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20}
SECONDS = {"s": 1, "min": 60, "h": 3600}


def split_unit(value: Any) -> tuple[Fraction | None, str]:
    found = re.fullmatch(NUMBER + r"\s*([a-z%]*)", str(value).strip().lower())
    return (Fraction(found[1].replace("_", "")), found[2]) if found else (None, "")


def parse_count(value: Any) -> int:
    number, unit = split_unit(value)
    if number is None or unit not in MULTIPLES or (number * MULTIPLES[unit]).denominator != 1:
        raise ValueError(f"'{value}' is not a whole count. Write 4096, 4Ki, 20K, 1.5M, 2Mi, 100B or 1T")
    return int(number * MULTIPLES[unit])


def parse_percent(value: Any) -> Fraction:
    number, unit = split_unit(value)
    if number is None or unit != "%" or number > 100:
        raise ValueError(f"'{value}' is not a percentage from 0% to 100%, with its % sign")
    return number / 100


def parse_share(value: Any) -> float:
    """20% or 0.2."""
    return float(value if type(value) in (int, float) and 0 <= value <= 1 else parse_percent(value))


@dataclass(frozen=True)
class Span:
    """A stretch of a stage."""

    amount: Fraction
    unit: Literal["tokens", "steps", "share", "seconds"]

    def steps(self, batch_tokens: int, total_steps: int) -> int:
        scale = {"tokens": Fraction(1, batch_tokens), "steps": Fraction(1), "share": Fraction(total_steps)}[self.unit]
        return math.ceil(self.amount * scale)


def parse_span(value: Any) -> Span:
    number, unit = split_unit(value)
    if number is not None and unit in ("step", "steps"):
        return Span(number, "steps")
    if unit == "%":
        return Span(parse_percent(value), "share")
    if number is not None and unit in MULTIPLES and number * MULTIPLES[unit] % 1 == 0:
        return Span(Fraction(parse_count(value)), "tokens")
    raise ValueError(f"'{value}' is neither tokens (16Ki), steps (200 steps) nor a share of the stage (5%)")


def parse_interval(value: Any) -> Span:
    number, unit = split_unit(value)
    span = Span(number * SECONDS[unit], "seconds") if number is not None and unit in SECONDS else parse_span(value)
    if not span.amount:
        raise ValueError("must be above zero")
    return span


def parse_seconds(value: Any) -> int:
    number, unit = split_unit(value)
    if number is None or unit not in SECONDS or number * SECONDS[unit] < 1:
        raise ValueError(f"'{value}' is not a time such as 90s, 10min or 2h")
    return int(number * SECONDS[unit])


def short_count(count: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.4g}{suffix}"
    return f"{round(count):,}"


Count = Annotated[int, BeforeValidator(parse_count)]
PositiveCount = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Share = Annotated[float, BeforeValidator(parse_share)]
Seconds = Annotated[int, BeforeValidator(parse_seconds)]
Stretch = Annotated[Span, PlainValidator(parse_span)]
Interval = Annotated[Span, PlainValidator(parse_interval)]
PercentText = Annotated[str, Field(pattern=r"%\s*$")]
