"""The fast ways of reading a file against plain ones, and whole floats in columns."""

import gzip
import io
import json

import pyarrow
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.read import splitting
from data_prep.read.documents import read_documents
from data_prep.read.formats import json_files
from data_prep.read.formats.rows import as_text
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from recipes.schema.steps.transforms import FlattenChat
from tests.data_prep.applying import apply_step
from tests.data_prep.test_readers import as_arrow, as_parquet

NUMBERS = st.from_regex(r"-?[0-9]{1,25}(\.[0-9]{0,25})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)
STRING_PIECES = [*'aé😀"\t\x7f\x00\udcff/', r"\ud83d", r"\ude00", r"\u0000", r"\n", r"\/", r"\x", "\\\\", r"\u12"]
STRINGS = st.lists(st.sampled_from(STRING_PIECES), max_size=4).map(lambda pieces: '"' + "".join(pieces) + '"')
JSON_TEXTS = st.recursive(
    NUMBERS | STRINGS | st.sampled_from(["NaN", "-Infinity", "true", "null", "nul", "", "1" * 5000, " 1\x0c"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.lists(st.tuples(STRINGS, inner).map(":".join), max_size=3).map(lambda items: f"{{{','.join(items)}}}")
    ),
    max_leaves=3,
)


def outcome(parse, text):
    try:
        return repr(parse(text))
    except (ValueError, RecursionError):
        return None


@settings(max_examples=300)
@given(JSON_TEXTS)
def test_the_fast_parser_gives_what_pythons_gives(text):
    expected = outcome(json_files.parse_odd_json, text)
    assert outcome(json_files.parse_json, text) == expected
    assert outcome(json_files.parse_line, text.encode(errors="surrogateescape")) == expected


def test_deep_nesting_is_an_error_and_no_crash():
    assert outcome(json_files.parse_line, b"[" * 10**6 + b"]" * 10**6) is None


@given(st.text("a\r\n\x0b\u2028", max_size=30), st.integers(1, 8))
def test_lines_end_where_a_text_files_do(text, block_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "BLOCK_BYTES", block_bytes)
        lines = [line.decode() for line in json_files.lines_of(io.BytesIO(text.encode()))]
    assert lines == list(as_text(io.BytesIO(text.encode())))


def test_json_that_starts_with_an_object_a_line_may_go_on_otherwise(tmp_path):
    text = '{"a": 1}\n{"a": 2}\n\n{"a":\n3} {"a": 4}\n{"a": NaN}\n [{"a": 6},\n {"a": 7}]\n{"a": [8]}{"a": 9}'
    (tmp_path / "a.json").write_text(text)
    (file,) = find_inputs([f"{tmp_path}/a.json"])
    assert json_files.has_an_object_a_line(file)
    expected = list(enumerate(json_files.json_items(json_files.JsonStream(io.StringIO(text))), 1))
    assert [(record.number, record.fields()) for record in read_records(file)] == expected and len(expected) == 9


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
@pytest.mark.parametrize(("splits", "has_spools"), [(3, False), (20, True)])
def test_a_compressed_file_of_few_splits_is_not_copied(tmp_path, monkeypatch, suffix, compress, splits, has_spools):
    monkeypatch.setattr(splitting, "BLOCK_BYTES", 7)
    content = "\r\n".join(json.dumps({"text": str(number**9)}) for number in range(200))
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(compress(content.encode()))
    (file,) = find_inputs([f"{tmp_path}/a.*"])
    (cut := splitting.SplitFileTask(tmp_path / "cut", file, file.size // splits + 1)).do()
    assert len(cut.pieces()) > 1 and (len(list(cut.output.iterdir())) > 1) == has_spools
    found = [(record.place, record.fields()) for piece in cut.pieces() for record in piece.records()]
    assert found == [(record.place, record.fields()) for record in read_records(file)] and len(found) == 200


@pytest.mark.parametrize(("name", "save"), [("a.parquet", as_parquet), ("a.arrow", as_arrow)])
@pytest.mark.parametrize("as_map", [False, True])
def test_a_whole_float_stays_one_unless_another_rows_fraction_made_it(tmp_path, name, save, as_map):
    arguments = [{"scale": 2.0, "days": 3, "at": [1.0, -4.0]}] * 299 + [{"scale": 1.0, "days": 0.5, "at": [0.0]}]
    kind = None
    if as_map:
        arguments = [{"scale": 2.0}] * 300
        message = pyarrow.struct({"name": "string", "args": pyarrow.map_("string", "float32")})
        kind = pyarrow.list_(message)
    messages = pyarrow.array([[{"name": "f", "args": values}] for values in arguments], kind)
    (tmp_path / name).write_bytes(save(pyarrow.table({"id": ["a"] * 300, "messages": messages})))
    documents = apply_step(read_documents([str(tmp_path / name)], "{id}"), FlattenChat())
    assert [document.text for document in documents] == [f"f({json.dumps(values)})" for values in arguments]
