"""Fitting a table of strings into a terminal. Text is wrapped, and a number is never cut or left out.

Columns that do not fit even then go on in further blocks, each of which repeats the columns that name the rows.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from rich.cells import cell_len

COLUMN_GAP = 3
NARROWEST_TEXT = 22
"""Text is not wrapped more tightly than this to save a block."""
WIDEST_FIGURE = 34
"""A cell of a number column stays on one line up to this width, which holds a difference with its interval."""
BREAK_BETWEEN_WORDS = re.compile(r"(?<= )(?! )")
BREAK_IN_NAME = re.compile(r"(?<=[ /_@])(?! )|(?<=\w-)(?=[^\W\d])")
"""Never before a digit after a hyphen, which would part `step-60` or `1e-3`."""


def widest(texts: Iterable[str]) -> int:
    return max((cell_len(line.rstrip()) for text in texts for line in text.splitlines()), default=0)


def wrapped(text: str, width: int) -> str:
    """Breaks lines between words, and inside a word only if it is wider than `width`."""
    lines = []
    for paragraph in text.split("\n"):
        lines.append("")
        for word in BREAK_BETWEEN_WORDS.split(paragraph.rstrip()):
            for piece in BREAK_IN_NAME.split(word) if cell_len(word.rstrip()) > width else [word]:
                if lines[-1].strip() and cell_len(lines[-1] + piece.rstrip()) > width:
                    lines.append("")
                lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    is_text: bool

    @cached_property
    def full_width(self) -> int:
        """The width at which nothing is wrapped."""
        return max(map(cell_len, "\n".join([self.heading, *self.cells]).split("\n")))

    @cached_property
    def word_width(self) -> int:
        """The width at which no word is broken."""
        return widest(word for text in (self.heading, *self.cells) for word in text.split())

    @cached_property
    def least_width(self) -> int:
        """The width at which no number is broken, and text is still easy to read."""
        pieces = (piece for text in (self.heading, *self.cells) for piece in BREAK_IN_NAME.split(text))
        kept_whole = NARROWEST_TEXT if self.is_text else WIDEST_FIGURE
        return max(widest(pieces), min(widest(self.cells), kept_whole), min(self.word_width, NARROWEST_TEXT), 1)

    def wrapped_to(self, width: int) -> "Column":
        if width >= self.full_width:
            return self
        return Column(wrapped(self.heading, width), [wrapped(cell, width) for cell in self.cells], self.is_text)


Block = list[tuple[Column, int]]
"""Columns that are printed side by side, each with its width."""


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + COLUMN_GAP * (len(widths) - 1)


def naming_columns(columns: Sequence[Column], room: int) -> list[Column]:
    """The fewest leading columns that tell the rows apart, as far as they fit in `room`. The first always counts."""
    chosen = [columns[0]]
    for column in columns[1:-1]:
        names = list(zip(*(each.cells for each in chosen), strict=True))
        if len(set(names)) == len(names) or total_width([each.least_width for each in (*chosen, column)]) > room:
            break
        chosen.append(column)
    return chosen


def shared_out(columns: Sequence[Column], least_widths: Sequence[int], width: int) -> Block:
    """Gives each column its least width, and the rest first for whole words, then for whole cells and headings."""
    widths = list(least_widths)
    for wanted in (
        [column.word_width for column in columns],
        [widest(column.cells) for column in columns],
        [column.full_width for column in columns],
    ):
        while total_width(widths) < width and (short := [i for i, each in enumerate(widths) if each < wanted[i]]):
            widths[min(short, key=widths.__getitem__)] += 1
    return [(column.wrapped_to(each), each) for column, each in zip(columns, widths, strict=True)]


def lay_out(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, width: int) -> list[Block]:
    """Returns the blocks in which to print a table that is at most `width` wide. A row may lack its last cells."""
    by_column = zip_longest(header, *rows, fillvalue="")
    columns = [Column(heading, cells, index < text_columns) for index, (heading, *cells) in enumerate(by_column)]
    if total_width([column.full_width for column in columns]) <= width:
        return [[(column, column.full_width) for column in columns]]

    half = max((width - COLUMN_GAP) // 2, 1)

    def least(column: Column) -> int:
        # Only a hash or the like is wider, and is folded.
        return min(column.least_width, half)

    if total_width(least_widths := [least(column) for column in columns]) <= width:
        return [shared_out(columns, least_widths, width)]
    names = naming_columns(columns, half)
    name_widths = [least(column) for column in names]
    groups: list[list[Column]] = []
    for column in columns[len(names) :]:
        if not groups or total_width([*name_widths, *map(least, groups[-1]), least(column)]) > width:
            groups.append([])
        groups[-1].append(column)
    return [shared_out([*names, *group], [*name_widths, *map(least, group)], width) for group in groups]
