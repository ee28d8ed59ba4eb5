"""What the user sees: messages, progress and tables. Text from recipes and data is never read as markup."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

SECONDS_BETWEEN_LINES = 20


def console(stderr: bool = False) -> Console:
    # In a file or pipe there is no edge to fold at.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def echo(message: str) -> None:
    console().print(message, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(name, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    echo(f"\n{title}")
    console().print(table)


class Activity:
    """A bar on a terminal, and a line now and then in a log."""

    stop_requested = False

    def __init__(self, label: str, bar: Progress) -> None:
        self.label, self.bar, self.last_line_at = label, bar, time.monotonic()
        self.task = bar.add_task(label, total=None, detail="")

    def echo(self, message: str) -> None:
        echo(message)

    def progress(self, done: int, total: int, detail: str) -> None:
        self.bar.update(self.task, completed=done, total=total, detail=detail)
        if self.bar.disable and time.monotonic() - self.last_line_at > SECONDS_BETWEEN_LINES:
            self.last_line_at = time.monotonic()
            print(f"{self.label}: {done}/{total} {detail}", file=sys.stderr, flush=True)


@contextmanager
def activity(label: str) -> Iterator[Activity]:
    label_column, detail = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}"))
    columns = (label_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), detail)
    with Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        yield Activity(label, bar)
