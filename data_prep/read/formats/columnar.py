"""Parquet and Arrow files, whose values become what JSON would have given."""

import io
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow
from pyarrow import types

from data_prep.read.formats.rows import MapValue, Rows, Unreadable, parsed
from data_prep.read.inputs import InputFile

BATCH_ROWS = 256
ARROW_FILE_MAGIC = b"ARROW1"
CONVERSION_ERRORS = (ValueError, OverflowError, LookupError, pyarrow.ArrowException)


def refuse_compressed(file: InputFile) -> None:
    if file.compression:
        raise ValueError(f"its index is at its end, so it cannot be read through {file.compression}. Decompress it")


def read_parquet(file: InputFile, row_groups: list[int] | None = None) -> Rows:
    from pyarrow.parquet import ParquetFile

    refuse_compressed(file)
    with file.open() as stream:
        table = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        yield from rows_of(table.iter_batches(BATCH_ROWS, row_groups, use_threads=False))


def read_arrow(file: InputFile) -> Rows:
    """Arrow's stream format, in which `datasets` saves, or its file format, also called Feather."""
    with file.open() as stream:
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        if buffered.peek().startswith(ARROW_FILE_MAGIC):
            refuse_compressed(file)
            yield from rows_of(file_batches(buffered))
        else:
            yield from rows_of(stream_batches(buffered))


def file_batches(file: IO[bytes]) -> Iterator[pyarrow.RecordBatch]:
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def stream_batches(file: "io.BufferedReader[Any]") -> Iterator[pyarrow.RecordBatch]:
    """Arrow itself takes the file's end for the end mark, and looks at nothing after the mark."""
    while True:
        batches = iter(pyarrow.ipc.open_stream(file))
        while (has_more := bool(file.peek())) and (batch := next(batches, None)) is not None:
            yield batch
        if not has_more:
            raise EOFError("the stream has no end mark, so it is cut short")
        if not file.peek():
            return


def rows_of(batches: Iterable[pyarrow.RecordBatch]) -> Rows:
    numbers = itertools.count(1)
    for batch in batches:
        # Arrow trusts a file's offsets, and damaged ones would crash the process.
        batch.validate()
        for start in range(0, batch.num_rows, BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            for fields in zip_columns(rows.schema.names, rows.columns):
                yield next(numbers), parsed(fields)


def zip_columns(names: list[str], columns: list[pyarrow.Array]) -> list[dict[str, Any]]:
    counts = Counter(names)
    values = [
        values_of(column) if counts[name] == 1 else [Unreadable("two columns have that name")] * len(column)
        for name, column in zip(names, columns, strict=True)
    ]
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]


def values_of(array: pyarrow.Array) -> list[Any]:
    """As Python's values. One that cannot be converted, at any depth, spoils none of the others."""
    kind = array.type
    if types.is_dictionary(kind):
        return values_of(array.dictionary_decode())
    if isinstance(kind, pyarrow.BaseExtensionType) and types.is_nested(kind.storage_type):
        return values_of(array.storage)
    if types.is_struct(kind) and kind.num_fields:
        rows = zip_columns([field.name for field in kind], array.flatten())
        return [None if null else row for row, null in zip(rows, array.is_null().to_pylist(), strict=True)]
    if types.is_map(kind):
        pairs = array.view(pyarrow.list_(kind.field(0)))
        return [one if one is None else map_as_dict(one) for one in values_of(pairs)]
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        items, lengths = iter(values_of(array.flatten())), array.value_lengths().to_pylist()
        return [None if length is None else list(itertools.islice(items, length)) for length in lengths]
    if types.is_floating(kind):
        # Widened as it is, a 32-bit 0.1 would be 0.10000000149011612.
        numbers = array.cast(pyarrow.string()).cast(pyarrow.float64()) if types.is_float32(kind) else array
        return [None if number is None or math.isnan(number) else number for number in numbers.to_pylist()]
    try:
        values = array.to_pylist()
    except CONVERSION_ERRORS:
        values = list(map(value_or_unreadable, array))
    return [text_if_utf8(value) if type(value) is bytes else value for value in values]


def map_as_dict(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return MapValue((str(key), value) for key, value in (entry.values() for entry in entries))


def value_or_unreadable(scalar: pyarrow.Scalar) -> Any:
    try:
        return scalar.as_py()
    except UnicodeDecodeError as error:
        return error.object
    except CONVERSION_ERRORS as error:
        return Unreadable(str(error))


def text_if_utf8(content: bytes) -> str | bytes:
    """Hive and Impala write text into binary columns."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content
