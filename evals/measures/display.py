"""What a kind of measurement hands to the terminal and the report, free of any markup."""

from collections.abc import Sequence
from dataclasses import dataclass

Points = Sequence[Sequence[float]]
"""(x, y) pairs."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class LinePlot:
    title: str
    x_label: str
    y_label: str
    lines: dict[str, Points]
    """By the name in the legend."""
