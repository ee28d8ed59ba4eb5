"""CSV and TSV files. The header line gives the separator and the names of the fields."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from data_prep.read.formats.rows import CUT_SHORT, MAX_CHARACTERS, NOT_UTF8, LostRows, Rows, Skipped, as_text, failing
from data_prep.read.inputs import InputFile


@contextmanager
def open_at_header(file: InputFile) -> Iterator[tuple[int, str, Iterator[str]]]:
    """Opens a table, and gives its header's line number, that line, and all lines from that one on."""
    with file.open_checked() as stream:
        lines = as_text(stream)
        # Excel may start a file with a line such as sep=;
        with_content = (
            (number, line) for number, line in enumerate(lines, 1) if line.strip(',;\t| "\n') not in ("", "sep=")
        )
        header_number, header_line = next(with_content, (0, ""))
        if "\0" in header_line:
            raise ValueError(NOT_UTF8)
        yield header_number, header_line, itertools.chain([header_line], lines)


def read_delimited(file: InputFile) -> Rows:
    """The rows under the header, each numbered by the line that it starts on."""
    csv.field_size_limit(MAX_CHARACTERS + 1)
    with open_at_header(file) as (_, header_line, lines):
        # In a tie the first wins, which is the one that the file's name suggests.
        delimiter = max("\t,;|" if file.suffix == ".tsv" else ",;\t|", key=header_line.count)
        is_quoted = delimiter != "\t" or header_line.startswith('"') or uses_quoting(lines, header_line.count("\t"))
    with open_at_header(file) as (header_number, _, lines):
        last_line = ""
        rows = csv.reader(
            (last_line := line for line in lines),
            delimiter=delimiter,
            quotechar='"' if is_quoted else None,
            skipinitialspace=has_space_after_delimiter(header_line, delimiter),
            strict=True,
        )
        header = [name.strip() for name in next(rows, [])]
        names = [name for name in header if name]
        if len(set(names)) < len(names):
            raise ValueError(f"the header names a column twice: {header_line.strip()}")
        line_number = header_number + rows.line_num
        for row in rows:
            # Files that were joined end to end repeat the header, perhaps after a byte-order mark.
            cells = [cell.strip().removeprefix("\ufeff") for cell in row]
            if cells == header:
                yield Skipped(f"{file.url}, line {line_number}", "header", "the line repeats the header")
            elif any(cells) and len(row) < len(header) and not last_line.endswith("\n"):
                yield line_number, failing(LostRows(f"{len(row)} cells under {len(header)} names, and {CUT_SHORT}"))
            elif any(cells):
                yield line_number, partial(name_cells, header, row)
            elif len(row) == len(header):
                yield Skipped(f"{file.url}, line {line_number}", "empty", "all cells are blank")
            line_number = header_number + rows.line_num


def has_space_after_delimiter(header_line: str, delimiter: str) -> bool:
    """Whether the header is typed as `id, text`. In the rows too, that space then belongs to the separator."""
    names = [name.strip() for name in header_line.split(delimiter)]
    return delimiter != "\t" and len(names) > 1 and header_line == f"{delimiter} ".join(names) + "\n"


def name_cells(header: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(header):
        raise ValueError(f"{len(row)} cells under the header {str(header)[:80]}. Quote cells that hold the separator")
    return dict(zip(header, row, strict=True))


def uses_quoting(lines: Iterable[str], header_tabs: int) -> bool:
    """Whether a TSV file quotes cells as CSV does. In a plain one, each line is a row and a quote is text.

    The file is read both ways, and the way that first fails to fit the header is the wrong one. If both fit to the
    end, the file is quoted if all quotes inside its cells are doubled. Raises ValueError if nothing decides it.
    """
    lines_of_row: list[str] = []
    has_doubled_quote = False
    has_plain_quote = False
    has_indented_line = False
    multiline_rows = 0

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            lines_of_row.append(line)
            yield line

    try:
        for row in csv.reader(recorded_lines(), delimiter="\t", strict=True):
            raw_row = "".join(lines_of_row)
            if not raw_row.isspace():
                fits_as_quoted = len(row) == header_tabs + 1
                if not fits_as_quoted:
                    return False
                fits_as_plain = all(line.count("\t") == header_tabs for line in lines_of_row if not line.isspace())
                if not fits_as_plain:
                    return True
                for cell in (cell for cell in row if '"' in cell):
                    is_doubled = '"' + cell.replace('"', '""') + '"' in raw_row
                    has_doubled_quote |= is_doubled
                    has_plain_quote |= not is_doubled
                if len(lines_of_row) > 1:
                    multiline_rows += 1
                has_indented_line |= "\n\t" in raw_row
            lines_of_row.clear()
    except csv.Error:
        return False
    if has_plain_quote or has_doubled_quote:
        return not has_plain_quote
    # The lines of a quoted cell have as many tabs as the header only if that has none, or if tabs indent them.
    if has_indented_line or (not header_tabs and multiline_rows > 1):
        raise ValueError(
            "a quote closes on a later line than it opens, and nothing shows whether those lines are one row or "
            "several. If they are one, put the header's names in quotes. Otherwise, save the file as JSON Lines"
        )
    return False
