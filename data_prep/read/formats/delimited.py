"""CSV and TSV files."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from data_prep.read.formats.rows import MOST_CHARACTERS, NOT_UTF8, Rows, Skipped, as_text
from data_prep.read.inputs import InputFile


@contextmanager
def from_header(file: InputFile) -> Iterator[tuple[int, str, Iterator[str]]]:
    """The header's line number, that line, and the lines from it on."""
    with file.open() as stream:
        lines = as_text(stream)
        # Excel may start a file with a line such as sep=;
        headers = ((n, line) for n, line in enumerate(lines, 1) if line.strip(',;\t| "\n') not in ("", "sep="))
        number, header = next(headers, (0, ""))
        if "\0" in header:
            raise ValueError(NOT_UTF8)
        yield number, header, itertools.chain([header], lines)


def read_delimited(file: InputFile) -> Rows:
    csv.field_size_limit(MOST_CHARACTERS + 1)
    with from_header(file) as (_, first, lines):
        delimiter = max("\t,;|" if file.suffix == ".tsv" else ",;\t|", key=first.count)
        is_quoted = delimiter != "\t" or first.startswith('"') or uses_quoting(lines, first.count("\t"))
    with from_header(file) as (header_line, _, lines):
        # Under a header typed as `id, text`, the space belongs to the separator.
        names = [name.strip() for name in first.split(delimiter)]
        is_spaced = delimiter != "\t" and len(names) > 1 and first == f"{delimiter} ".join(names) + "\n"
        rows = csv.reader(
            lines, delimiter=delimiter, quotechar='"' if is_quoted else None, skipinitialspace=is_spaced, strict=True
        )
        header = [name.strip() for name in next(rows, [])]
        if len(set(filter(None, header))) < len(list(filter(None, header))):
            raise ValueError(f"the header names a column twice: {first.strip()}")
        start = header_line + rows.line_num
        for row in rows:
            cells = [cell.strip().removeprefix("\ufeff") for cell in row]
            if cells == header:
                yield Skipped(f"{file.url}, line {start}", "header", "the line repeats the header")
            elif any(cells):
                yield start, partial(name_cells, header, row)
            elif len(row) == len(header):
                yield Skipped(f"{file.url}, line {start}", "empty", "all cells are blank")
            start = header_line + rows.line_num


def name_cells(header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(header):
        raise ValueError(f"{len(row)} cells under the header {str(header)[:80]}. Quote cells that hold the separator")
    return dict(zip(header, row, strict=True))


def uses_quoting(lines: Iterable[str], tabs: int) -> bool:
    """Whether a TSV file quotes cells as CSV does. In a plain one, each line is a row and a quote is text.

    The reading that first fails to fit the header is the wrong one. If both fit to the end, the file is quoted if
    it doubles the quotes in its cells, and never does what a writer that quotes would not.
    """
    row_lines: list[str] = []
    has_doubled_quote, has_plain_quote, has_indent, joined_rows = False, False, False, 0

    def noted() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    try:
        for row in csv.reader(noted(), delimiter="\t", strict=True):
            written = "".join(row_lines)
            if not written.isspace():
                if len(row) != tabs + 1:
                    return False
                if any(line.count("\t") != tabs for line in row_lines if not line.isspace()):
                    return True
                for cell in (cell for cell in row if '"' in cell):
                    is_doubled = '"' + cell.replace('"', '""') + '"' in written
                    has_doubled_quote |= is_doubled
                    has_plain_quote |= not is_doubled
                joined_rows += len(row_lines) > 1
                has_indent |= "\n\t" in written
            row_lines.clear()
    except csv.Error:
        return False
    if has_plain_quote or has_doubled_quote:
        return not has_plain_quote
    # The lines of a quoted cell have as many tabs as the header only if that has none, or if tabs indent them.
    if has_indent or (not tabs and joined_rows > 1):
        raise ValueError(
            "a quote closes on a later line than it opens, and nothing shows whether those lines are one row or "
            "several. If they are one, put the header's names in quotes. Otherwise, save the file as JSON Lines"
        )
    return False
