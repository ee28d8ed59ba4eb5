"""Parquet and Arrow files. Their values become the Python values that the same rows would give as JSON."""

import functools
import io
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow
from pyarrow import types

from data_prep.read.formats.json_files import parse_json
from data_prep.read.formats.rows import MapValue, Rows, Unreadable, WrittenFloat, already_parsed
from data_prep.read.inputs import InputFile

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

BATCH_ROWS = 256
"""How many rows are converted to Python at once."""
ARROW_FILE_MAGIC = b"ARROW1"
CONVERSION_ERRORS = (ValueError, OverflowError, LookupError, pyarrow.ArrowException)
LIST_ARRAYS = (
    pyarrow.ListArray,
    pyarrow.LargeListArray,
    pyarrow.FixedSizeListArray,
    pyarrow.ListViewArray,
    pyarrow.LargeListViewArray,
)
Leaf = tuple[str, ...]
"""The names of the fields that lead to a nested column. Lists have none."""
HasFraction = Callable[[Leaf], bool]
"""Says whether a column of floats holds a fraction anywhere in its file."""


def refuse_compressed(file: InputFile) -> None:
    """Raises ValueError for a compressed file, in a format whose reader must seek."""
    if file.compression:
        raise ValueError(f"its index is at its end, so it cannot be read through {file.compression}. Decompress it")


@contextmanager
def open_parquet(file: InputFile) -> Iterator["ParquetFile"]:
    """Opens a Parquet file to be streamed, with its pages' checksums verified."""
    from pyarrow.parquet import ParquetFile

    refuse_compressed(file)
    with file.open() as stream:
        try:
            parquet = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        except pyarrow.ArrowInvalid:
            # If the file is compressed and not named so, this raises the clearer error.
            file.check_compression()
            raise
        yield parquet


def read_parquet(file: InputFile, row_groups: list[int] | None = None) -> Rows:
    """The rows of the given row groups, or of all. They are numbered from 1, and `FileSplit` shifts the numbers."""
    with open_parquet(file) as parquet:
        has_fraction = fraction_finder(functools.partial(parquet_floats, file))
        yield from rows_of(parquet.iter_batches(BATCH_ROWS, row_groups, use_threads=False), has_fraction)


def parquet_floats(file: InputFile, name: str) -> Iterator[pyarrow.RecordBatch]:
    """All rows of one column of a Parquet file, with only those of its nested columns that may hold floats."""
    with open_parquet(file) as parquet:
        leaves = map(parquet.schema.column, range(len(parquet.schema)))
        # Half floats are stored as two bytes, and a map cannot be read without its keys.
        paths = [
            leaf.path
            for leaf in leaves
            if leaf.path.startswith(f"{name}.")
            and (leaf.physical_type in ("FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY") or leaf.name == "key")
        ]
        yield from parquet.iter_batches(columns=paths, use_threads=False)


def read_arrow(file: InputFile) -> Rows:
    """The rows of Arrow's stream format, in which `datasets` saves, or of its file format, also called Feather."""
    return rows_of(arrow_batches(file), fraction_finder(lambda _: arrow_batches(file)))


def arrow_batches(file: InputFile) -> Iterator[pyarrow.RecordBatch]:
    with file.open_checked() as stream:
        is_file_format = stream.peek(1).startswith(ARROW_FILE_MAGIC)
        if is_file_format:
            refuse_compressed(file)
        yield from file_batches(stream) if is_file_format else stream_batches(stream)


def fraction_finder(batches_with: Callable[[str], Iterator[pyarrow.RecordBatch]]) -> HasFraction:
    """The `HasFraction` of a file, given a function that reads all of it for a top-level column. It reads on demand."""

    @functools.cache
    def has_fraction(leaf: Leaf) -> bool:
        for batch in batches_with(leaf[0]):
            batch.validate()
            for array in arrays_at(batch.to_struct_array(), leaf):
                magnitudes = np.abs(array.to_numpy(zero_copy_only=False))
                if np.any(np.floor(magnitudes) < magnitudes):
                    return True
        return False

    return has_fraction


def arrays_at(array: pyarrow.Array, leaf: Leaf) -> Iterator[pyarrow.Array]:
    """The floats that these names lead to."""
    array = without_encoding(array)
    if types.is_map(array.type):
        yield from arrays_at(array.view(pyarrow.list_(array.type.field(0))), leaf)
    elif isinstance(array, LIST_ARRAYS):
        yield from arrays_at(array.flatten(), leaf)
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            if (field.name,) == leaf[:1]:
                yield from arrays_at(child, leaf[1:])
    elif types.is_floating(array.type):
        yield array


def file_batches(file: IO[bytes]) -> Iterator[pyarrow.RecordBatch]:
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def stream_batches(file: "io.BufferedReader[Any]") -> Iterator[pyarrow.RecordBatch]:
    """The batches of one or more Arrow streams, joined end to end. Raises EOFError if one has no end mark.

    Arrow's own reader takes the end of the file for an end mark, and ignores whatever follows a mark.
    """
    while True:
        batches = iter(pyarrow.ipc.open_stream(file))
        while True:
            if not file.peek(1):
                raise EOFError("the stream has no end mark, so it is cut short")
            batch = next(batches, None)
            if batch is None:
                break
            yield batch
        if not file.peek(1):
            return


def rows_of(batches: Iterable[pyarrow.RecordBatch], has_fraction: HasFraction) -> Rows:
    numbers = itertools.count(1)
    for batch in batches:
        # Arrow trusts a file's offsets, and damaged ones would crash the process.
        batch.validate()
        for start in range(0, batch.num_rows, BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            for fields in zip_columns(rows.schema.names, rows.columns, (), has_fraction):
                yield next(numbers), already_parsed(fields)


def zip_columns(
    names: list[str], columns: list[pyarrow.Array], parent: Leaf, has_fraction: HasFraction
) -> list[dict[str, Any]]:
    """Columns of equal length as one dict for each row."""
    name_counts = Counter(names)
    values = [
        to_python(column, (*parent, name), has_fraction)
        if name_counts[name] == 1
        else [Unreadable("two columns have that name")] * len(column)
        for name, column in zip(names, columns, strict=True)
    ]
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]


def without_encoding(array: pyarrow.Array) -> pyarrow.Array:
    """The array as a plain one, if it is a dictionary, is run-end encoded, or is an extension of a nested type."""
    dtype = array.type
    if types.is_dictionary(dtype):
        return without_encoding(array.dictionary_decode())
    if types.is_run_end_encoded(dtype):
        from pyarrow.compute import run_end_decode

        return without_encoding(run_end_decode(array))
    if isinstance(dtype, pyarrow.BaseExtensionType) and types.is_nested(dtype.storage_type):
        return without_encoding(array.storage)
    return array


def to_python(array: pyarrow.Array, leaf: Leaf, has_fraction: HasFraction) -> list[Any]:
    """An array's values as Python's. One that cannot be converted, at any depth, becomes `Unreadable` by itself."""
    array = without_encoding(array)
    dtype = array.type
    if types.is_struct(dtype) and dtype.num_fields:
        rows = zip_columns([field.name for field in dtype], array.flatten(), leaf, has_fraction)
        return [None if is_null else row for row, is_null in zip(rows, array.is_null().to_pylist(), strict=True)]
    if types.is_map(dtype):
        entry_lists = to_python(array.view(pyarrow.list_(dtype.field(0))), leaf, has_fraction)
        return [None if entries is None else map_as_dict(entries) for entries in entry_lists]
    if isinstance(array, LIST_ARRAYS):
        items = iter(to_python(array.flatten(), leaf, has_fraction))
        lengths = array.value_lengths().to_pylist()
        return [None if length is None else list(itertools.islice(items, length)) for length in lengths]
    if types.is_floating(dtype):
        numbers = [None if number is None or math.isnan(number) else number for number in floats_as_written(array)]
        are_whole = (number is None or math.isinf(number) or number.is_integer() for number in numbers)
        if len(leaf) > 1 and array.null_count < len(array) and all(are_whole) and not has_fraction(leaf):
            return [None if number is None else WrittenFloat(number) for number in numbers]
        return numbers
    try:
        values = array.to_pylist()
    except CONVERSION_ERRORS:
        values = list(map(value_or_unreadable, array))
    if isinstance(dtype, pyarrow.JsonType):
        return [json_cell_value(value) if isinstance(value, str) else value for value in values]
    return [text_if_utf8(value) if type(value) is bytes else value for value in values]


def json_cell_value(text: str) -> Any:
    """The value that a cell of the JSON type spells, or `Unreadable` if it is no JSON."""
    try:
        return marked_as_written(parse_json(text))
    except (ValueError, RecursionError) as error:
        return Unreadable(f"its column has the type JSON, but it is malformed: {error}")


def marked_as_written(value: Any) -> Any:
    """Parsed JSON, in the types which say that its null keys and its `2.0` are no effect of a column's schema."""
    if isinstance(value, dict):
        return MapValue((key, marked_as_written(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return list(map(marked_as_written, value))
    return WrittenFloat(value) if type(value) is float and value.is_integer() else value


def floats_as_written(array: pyarrow.Array) -> list[float | None]:
    """Each float as the shortest decimal that its own width rounds to it.

    Simply widened, a 32-bit 0.1 would be 0.10000000149011612.
    """
    if types.is_float32(array.type):
        return array.cast(pyarrow.string()).cast(pyarrow.float64()).to_pylist()
    if types.is_float16(array.type):
        # Arrow widens these before it prints them, and NumPy does not. A null becomes NaN.
        return [float(str(number)) for number in array.to_numpy(zero_copy_only=False)]
    return array.to_pylist()


def map_as_dict(entries: list[dict[str, Any]]) -> MapValue:
    """One value of a map column, from its entries, which are structs of a key and a value."""
    return MapValue((str(key), value) for key, value in (entry.values() for entry in entries))


def value_or_unreadable(scalar: pyarrow.Scalar) -> Any:
    """A scalar's Python value, the bytes of a string that is not UTF-8, or else `Unreadable`."""
    try:
        return scalar.as_py()
    except UnicodeDecodeError as error:
        return error.object
    except CONVERSION_ERRORS as error:
        return Unreadable(str(error))


def text_if_utf8(content: bytes) -> str | bytes:
    """The bytes decoded, if they are UTF-8. Hive and Impala write text into binary columns."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content
