"""Terminal output: messages, tables and progress bars. Text from recipes and data is never read as markup."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

SECONDS_BETWEEN_LINES = 20
UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Returns a console for stdout or stderr as they are now. Lines are not wrapped in a file or a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else UNLIMITED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def echo(message: str) -> None:
    console().print(message, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Prints a table. Its first `text_columns` columns are aligned left, and the rest, for numbers, right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    echo(f"\n{title}")
    console().print(table)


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
