"""Terminal output: messages, tables and progress bars. Text from recipes and data is never read as markup."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from midtrain.table_layout import lay_out

SECONDS_BETWEEN_LINES = 20
UNLIMITED_WIDTH = 10_000
MOST_COLUMNS = 5


def console(stderr: bool = False) -> Console:
    """Returns a console for stdout or stderr as they are now. Lines are not wrapped in a file or a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else UNLIMITED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def echo(message: str) -> None:
    console().print(message, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Prints a table that fits the terminal. Its first `text_columns` columns hold text, and the rest numbers."""
    output = console()
    for index, block in enumerate(lay_out(header, list(rows), text_columns, output.width)):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column, width in block:
            table.add_column(
                column.heading, justify="left" if column.is_text else "right", overflow="fold", width=width
            )
        for row in zip(*(column.cells for column, _ in block), strict=True):
            table.add_row(*row)
        output.print(f"\n{title}, continued" if index else f"\n{title}")
        output.print(table)


def show_grid(title: str, cells: Mapping[str, Mapping[str, str]]) -> None:
    """Prints figures that are given by row and by column. With more columns than a line holds, it is transposed."""
    if not (headings := list(dict.fromkeys(heading for row in cells.values() for heading in row))):
        return
    lines = [["", *headings], *([name, *(row.get(heading, "") for heading in headings)] for name, row in cells.items())]
    if len(headings) > max(len(cells), MOST_COLUMNS):
        lines = [list(column) for column in zip(*lines, strict=True)]
    show_table(title, lines[0], lines[1:])


def show_fields(title: str, fields: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Prints lines beside their labels. A label without lines is left out."""
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True, collapse_padding=False)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, lines in fields:
        if lines:
            grid.add_row(label, "\n".join(lines))
    echo(f"\n{title}")
    console().print(grid)


class Activity:
    """The `Reporter` of one piece of work: a progress bar on a terminal, and an occasional line in a log."""

    stop_requested = False

    def __init__(self, label: str, bar: Progress) -> None:
        self.label = label
        self.bar = bar
        self.bar_task = bar.add_task(label, total=None, detail="")
        self.last_line_at = time.monotonic()

    def echo(self, message: str) -> None:
        echo(message)

    def progress(self, done: int, total: int, detail: str) -> None:
        self.bar.update(self.bar_task, completed=done, total=total, detail=detail)
        if self.bar.disable and time.monotonic() - self.last_line_at > SECONDS_BETWEEN_LINES:
            self.last_line_at = time.monotonic()
            print(f"{self.label}: {done}/{total} {detail}", file=sys.stderr, flush=True)


@contextmanager
def activity(label: str) -> Iterator[Activity]:
    """Yields an Activity whose bar is shown on stderr until the block ends."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        yield Activity(label, bar)
