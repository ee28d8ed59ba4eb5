import bz2
import csv
import gzip
import io
import json
import lzma
import re
import subprocess
import sys
import tarfile
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.read.builtin import math
from data_prep.read.documents import Document, Dropped, read_documents, read_texts, to_document
from data_prep.read.formats import json_files
from data_prep.read.inputs import InputFile, find_inputs
from data_prep.read.readers import read_entries, read_records, reader_revision
from data_prep.read.splitting import SplitFileTask
from midtrain_common.errors import MidtrainError

TEXTS = ['He said "hi", then;\nleft.', "中文\u2028text", "third"]
BOM = b"\xef\xbb\xbf"


def as_jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def as_csv(texts, delimiter=",", header=("id", "text")):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([header, *enumerate(texts)])
    return out.getvalue().encode()


def as_table(texts):
    return pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())})


def as_parquet(table):
    pyarrow.parquet.write_table(table, out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def as_arrow(table, new_writer=pyarrow.ipc.new_stream):
    with new_writer(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return out.getvalue()


def as_json(value):
    return json.dumps(value).encode()


def tar_of(*members):
    """Each is a name with its bytes, or with the type and target of a link."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def as_tar(texts, folder="a"):
    samples = [
        [(f"{folder}/{n}.json", as_json({"n": n})), (f"{folder}/{n}.txt", (text or "").encode())]
        for n, text in enumerate(texts)
    ]
    return tar_of(*(member for sample in samples for member in sample))


def long_window_zstd(content):
    """Written as a stream, as `zstd --long=31` does from a pipe, so that the frame asks for the whole window."""
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    frame = compressor.compress(content) + compressor.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    return frame


FORMATS = {
    "a.jsonl": as_jsonl,
    "a.JSONL.GZ": lambda texts: b"".join(gzip.compress(as_jsonl([text])) for text in texts),
    "a.jsonl.zst": lambda texts: b"".join(zstandard.compress(as_jsonl([text])) for text in texts),
    "windows.jsonl": lambda texts: BOM + b"\r\n" + as_jsonl(texts).replace(b"\n", b"\r\n \r\n").rstrip(),
    "a.json": lambda texts: BOM + b" \n" + json.dumps([{"Text": text} for text in texts], indent=1).encode(),
    "lines.json.gz": lambda texts: gzip.compress(as_jsonl(texts)),
    "a.jsonl.xz": lambda texts: b"".join(lzma.compress(as_jsonl([text]), preset=0) for text in texts),
    "padded.jsonl.xz": lambda texts: b"".join(lzma.compress(as_jsonl([text]), preset=0) + bytes(8) for text in texts),
    "padded.jsonl.gz": lambda texts: b"".join(gzip.compress(as_jsonl([text])) + bytes(512) for text in texts),
    "a.jsonl.bz2": lambda texts: b"".join(bz2.compress(as_jsonl([text]), 1) for text in texts),
    "joined.jsonl": lambda texts: b"".join(BOM + as_jsonl([text]) for text in texts),
    "joined.json": lambda texts: b"".join(BOM + as_json([{"text": text}]) for text in texts),
    "lists.json": lambda texts: as_json({"id": list(range(len(texts))), "text": texts}),
    "a.parquet": lambda texts: as_parquet(as_table(texts)),
    "stream.arrow": lambda texts: as_arrow(as_table(texts)),
    "joined.arrow.gz": lambda texts: gzip.compress(b"".join(as_arrow(as_table([text])) for text in texts)),
    "file.arrow": lambda texts: as_arrow(as_table(texts), pyarrow.ipc.new_file),
    "a.csv": as_csv,
    "excel.csv": lambda texts: BOM + b"sep=;\r\n\r\n" + as_csv(texts, ";", ("ID", " Text ")) + b";\r\n",
    "a.tsv": lambda texts: as_csv(texts, "\t"),
    "a.tar": as_tar,
    "a.tar.gz": lambda texts: gzip.compress(as_tar(texts)),
    "joined.tgz": lambda texts: b"".join(gzip.compress(as_tar([text], n)) for n, text in enumerate(texts)),
}


def read(folder, name, content, template="{text}"):
    (folder / name).write_bytes(content)
    return list(read_texts([str(folder / name)], template))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_texts(tmp_path, name):
    assert read(tmp_path, name, FORMATS[name](TEXTS)) == TEXTS


ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\t\ufeff"), min_size=1).filter(str.strip)


def outcomes(entries):
    items = (to_document(entry, "{text}") for entry in entries)
    return [(item.place, item.text if isinstance(item, Document) else item) for item in items]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=10)
@given(st.lists(ANY_TEXT | st.sampled_from([None, "", " \n", '"', '"a"']), min_size=1, max_size=6), st.integers(1, 90))
def test_every_document_is_kept_or_dropped_whole_and_in_pieces(tmp_path_factory, name, texts, piece_size):
    (path := tmp_path_factory.mktemp("in") / name).write_bytes(FORMATS[name](texts))
    (file,) = find_inputs([str(path)])
    whole = outcomes(read_entries(file))
    kept = [outcome for _, outcome in whole if isinstance(outcome, str)]
    dropped = [outcome for _, outcome in whole if isinstance(outcome, Dropped)]
    assert kept == [text for text in texts if text and text.strip()]
    # That file ends in a row of blank cells.
    assert len(kept) + len(dropped) == len(texts) + (name == "excel.csv")
    (cut := SplitFileTask(path.with_name("cut"), file, piece_size)).do()
    assert outcomes(entry for piece in cut.pieces() for entry in piece.records()) == whole


def test_zstd_with_a_long_window(tmp_path):
    assert read(tmp_path, "a.jsonl.zst", long_window_zstd(as_jsonl(TEXTS))) == TEXTS


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
def test_a_damaged_later_frame_is_an_error(tmp_path, compress):
    suffix = {"gzip": "gz", "zstandard": "zst", "lzma": "xz", "bz2": "bz2"}[compress.__module__]
    frame = compress(as_jsonl(TEXTS))
    with pytest.raises(MidtrainError, match="unreadable"):
        read(tmp_path, f"a.jsonl.{suffix}", frame + b"?" + frame[1:])


def test_xz_padding_may_be_longer_than_a_read_and_hides_no_damage(tmp_path):
    stream = lzma.compress(as_jsonl(TEXTS))
    padding = bytes(200_000)
    assert read(tmp_path, "a.jsonl.xz", stream + padding + stream + padding) == TEXTS * 2
    for damaged in (padding, stream + padding + stream[:-1], stream + padding + b"junk" * 9):
        with pytest.raises(MidtrainError, match="unreadable"):
            read(tmp_path, "a.jsonl.xz", damaged)


COMPRESSORS = {"gzip": gzip.compress, "zstd": zstandard.compress, "xz": lzma.compress, "bz2": bz2.compress}


def assert_refused_whole_and_in_pieces(path, content, words):
    path.write_bytes(content)
    (file,) = find_inputs([str(path)])
    with pytest.raises(MidtrainError, match=words):
        list(read_records(file))
    (cut := SplitFileTask(path.with_name("cut"), file, 10)).do()
    (fault,) = (entry for piece in cut.pieces() for entry in piece.records())
    assert fault.reason == "unreadable_file" and re.search(words, fault.evidence)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt", "a.parquet", "stream.arrow"])
def test_a_compressed_file_under_a_plain_name_is_refused_with_the_cause(tmp_path, name, compression):
    content = COMPRESSORS[compression](FORMATS.get(name, as_jsonl)(TEXTS))
    assert_refused_whole_and_in_pieces(
        tmp_path / name, content, f"compressed with {compression}, but its name does not"
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.jsonl.zst",
            gzip.compress(as_jsonl(TEXTS)),
            r"with gzip, but its name says zstd\. Make its name end in \.gz",
        ),
        ("a.jsonl.gz", gzip.compress(gzip.compress(as_jsonl(TEXTS))), "compressed twice"),
        ("a.tar", zstandard.compress(as_tar(TEXTS)), "compressed with zstd"),
        ("a.csv", b"PK\x03\x04" + bytes(26), "compressed with zip"),
    ],
    ids=["another compression", "twice", "tar", "zip"],
)
def test_any_other_wrong_name_for_a_compression_is_refused_with_the_cause(tmp_path, name, content, words):
    assert_refused_whole_and_in_pieces(tmp_path / name, content, words)


JSON_HOLDERS = {
    "a.jsonl": lambda row: row,
    "a.json.gz": lambda row: gzip.compress(row + b"\n" + row),
    "array.json": lambda row: b"[" + row + b"]",
    "a.tar": lambda row: tar_of(("a.json", row)),
}


@pytest.mark.parametrize("name", JSON_HOLDERS)
@pytest.mark.parametrize(
    ("written", "text"),
    [
        (rb'"cut \ud83d\u00e9cole"', "cut \ufffdécole"),
        (rb'"\udc80a \uD83D"', "\ufffda \ufffd"),
        (rb'"\ud83d\ud83d\udc80\udc80"', "\ufffd💀\ufffd"),
        (rb'"\\ud83d\ude00 \\\ud83d"', "\\ud83d\ufffd \\\ufffd"),
        (b'"\xed\xa0\xbdx \xed\xa0\xbd\xed\xb2\x80"', "\ufffdx 💀"),
        (b"NaN", None),
        (b"-Infinity", None),
        (b"null", None),
        (b"true", "true"),
        (b"42.0", "42"),
        (b"100.0", "100"),
        (b"1e-5", "0.00001"),
        (b"-2.50", "-2.5"),
        (b"6.02e23", "6.02e+23"),
        (b"12345678901234567890123", "12345678901234567890123"),
        (b'["a", null, "b"]', "a\nb"),
    ],
)
def test_a_json_value_gives_one_text_wherever_it_stands(tmp_path, name, written, text):
    content = JSON_HOLDERS[name](b'{"score": NaN, "text": ' + written + b"}")
    assert set(read(tmp_path, name, content)) == {text} - {None}


JSON_VALUE = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"a": JSON_VALUE}), max_size=4), st.integers(1, 30))
def test_json_is_the_same_wherever_its_chunks_end(rows, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK_CHARACTERS", chunk)
        stream = json_files.JsonStream(io.StringIO(json.dumps(rows, indent=1)))
        assert list(json_files.json_items(stream)) == rows


def test_a_long_json_document_is_scanned_a_few_times_over_and_no_further_than_the_limit(tmp_path, monkeypatch):
    scanned = []
    decode = json_files.DECODER.raw_decode
    monkeypatch.setattr(json_files, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(
        json_files.DECODER, "raw_decode", lambda text, at: scanned.append(len(text)) or decode(text, at)
    )
    content = as_jsonl(["word " * 100_000])
    assert read(tmp_path, "a.json", content) == ["word " * 100_000] and sum(scanned) < 3 * len(content)
    monkeypatch.setattr(json_files, "MAX_CHARACTERS", 1000)
    with pytest.raises(MidtrainError, match="may have up to"):
        read(tmp_path, "a.json", content)
    assert scanned[-1] <= 1100


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_pandas_layouts_of_json(tmp_path, orient):
    import pandas

    frame = pandas.DataFrame({"text": [*TEXTS, "no answer"], "answer": [1, 2, 30, None]}, index=[7, 2, 10, 11])
    texts = read(tmp_path, "a.json", frame.to_json(orient=orient).encode(), "{text} {answer}")
    assert texts == [f"{text} {answer}" for text, answer in zip(TEXTS, (1, 2, 30), strict=True)]


@pytest.mark.parametrize(
    "document", [{"title": "a", "text": ["b", "c"]}, {"messages": [{"content": "a"}, {"content": "b"}], "tools": []}]
)
def test_a_json_file_may_be_one_document(tmp_path, document):
    (tmp_path / "a.json").write_bytes(as_json(document))
    assert [record.fields() for record in read_records(find_inputs([f"{tmp_path}/a.json"])[0])] == [document]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\n"An open quote\nsecond\nthird"\nfourth\n', ['"An open quote', "second", 'third"', "fourth"]),
        ('id\ttext\n1\t"Hello\n\n2\tthe end"\n3\t"a\n4\tb"\n', ['"Hello', 'the end"', '"a', 'b"']),
        ('id\ttext\n1\t"Hi," he said.\n2\t"never closed\n', ['"Hi," he said.', '"never closed']),
        ('id\ttext\n1\t"Hello."\n2\tx = ""\n', ['"Hello."', 'x = ""']),
        ('text\tid\n"one\t1\ntwo"\t2\n', ['"one', 'two"']),
        ('id\ttext\n1\t"He said ""hi"""\n', ['He said "hi"']),
        ('id\ttext\n1\t"one"\n2\t"if a:\n\t\tb\nc"\n', ["one", "if a:\n\t\tb\nc"]),
        ('"id"\t"text"\n"1"\t"one"\n', ["one"]),
    ],
)
def test_a_quote_in_a_tsv_is_text_unless_the_file_quotes_its_cells(tmp_path, content, texts):
    assert read(tmp_path, "a.tsv", content.encode()) == texts


def test_csv_files_joined_end_to_end(tmp_path):
    assert read(tmp_path, "a.csv", (BOM + as_csv(TEXTS)) * 2) == TEXTS * 2


def test_a_space_after_each_comma_is_no_text_if_the_header_has_it(tmp_path):
    assert read(tmp_path, "a.csv", b'id, text\n1, one\n2, " two, three"\n') == ["one", " two, three"]
    assert read(tmp_path, "a.csv", b"id,text\n1, one\n") == [" one"]


NO_DATE = pyarrow.array([-(10**17)], pyarrow.timestamp("us"))
COLUMNS = {
    "single": (pyarrow.array([0.1], pyarrow.float32()), "{single}", "0.1"),
    "whole": ([42.0], "{whole}", "42"),
    "nan": ([float("nan")], "{nan}", None),
    "flag": ([False], "{flag}", "false"),
    "price": (pyarrow.array([Decimal("20.5")], pyarrow.decimal128(38, 18)), "{price}", "20.5"),
    "blob": (["é".encode()], "{blob}", "é"),
    "blobs": ([[b"a", None, b"b"]], "{blobs}", "a\nb"),
    "half": (pyarrow.array([b"a\xed\xa0\xbdb"]).view(pyarrow.string()), "{half}", "a\ufffdb"),
    "kind": (pyarrow.array(["a"]).dictionary_encode(), "{kind}", "a"),
    "tags": (pyarrow.array([[("k", b"v")]], pyarrow.map_(pyarrow.string(), pyarrow.binary())), "{tags.k}", "v"),
    "meta": (pyarrow.StructArray.from_arrays([NO_DATE, ["t"]], ["date", "title"]), "{meta.title}", "t"),
    "gaps": (pyarrow.array([[None, None]], pyarrow.list_(pyarrow.string())), "{blob} {gaps}", None),
    "pair": (pyarrow.array([None], pyarrow.list_(pyarrow.string(), 2)), "{pair}", None),
    "zone": (pyarrow.array([0], pyarrow.timestamp("us", "No/Where")), "{blob}", "é"),
    "id": (NO_DATE, "{blob}", "é"),
}


@pytest.mark.parametrize(("name", "save"), [("a.parquet", as_parquet), ("a.arrow", as_arrow)])
def test_columns_give_their_text_and_an_unreadable_one_matters_only_if_used(tmp_path, name, save):
    content = save(pyarrow.table({column: values for column, (values, _, _) in COLUMNS.items()}))
    for _, template, text in COLUMNS.values():
        assert read(tmp_path, name, content, template) == ([text] if text else [])
    with pytest.raises(MidtrainError, match=r"row 1: cannot read 'meta\.date'"):
        read(tmp_path, name, content, "{meta.date}")


@pytest.mark.parametrize(
    ("value", "dtype", "template", "text"),
    [
        (2.0, pyarrow.float64(), "{x}", "2"),
        (2, pyarrow.float32(), "{x}", "2"),
        (0.1, pyarrow.float16(), "{x}", "0.1"),
        (-0.0, pyarrow.float64(), "{x}", "0"),
        (10**23 + 1, pyarrow.decimal128(30, 2), "{x}", "100000000000000000000001"),
        ({"a": 2.0}, pyarrow.struct({"a": "float32"}), "{x.a}", "2"),
        ([2.0, 0.1], pyarrow.list_view(pyarrow.float32()), "{x[0]} {x[1]}", "2 0.1"),
        (0.1, pyarrow.run_end_encoded("int32", "float32"), "{x}", "0.1"),
    ],
    ids=str,
)
def test_a_number_gives_the_same_text_and_id_in_every_format(tmp_path, value, dtype, template, text):
    table = pyarrow.table({"id": [7.0, None], "x": pyarrow.array([value, None], dtype)})
    (tmp_path / "a.jsonl").write_bytes(as_json({"id": 7, "x": value}))
    (tmp_path / "a.arrow").write_bytes(as_arrow(table))
    if not pyarrow.types.is_run_end_encoded(dtype):
        (tmp_path / "a.parquet").write_bytes(as_parquet(table))
    for path in tmp_path.iterdir():
        documents = read_documents([str(path)], template)
        assert [(document.id, document.text) for document in documents] == [("7", text)], path.name


def test_nested_columns_keep_their_rows_across_batches(tmp_path):
    rows = [
        {"turns": [{"say": f"{n}-{k}"} if k != 1 else None for k in range(n % 4)] if n % 5 else None, "tags": {"n": n}}
        for n in range(600)
    ]
    kinds = {"turns": pyarrow.list_(pyarrow.struct({"say": "string"})), "tags": pyarrow.map_("string", "int64")}
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema(kinds))
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert [record.fields() for record in read_records(find_inputs([f"{tmp_path}/a.arrow"])[0])] == rows


def test_every_member_of_a_tar_is_read_or_counted(tmp_path):
    kept = [("./v1.2/a.txt", b"one"), ("v1.2/a.png", b"\x89PNG"), ("b.en.txt", b"two"), ("c.md", b"three")]
    skipped = [
        ("LICENSE", b"x"),
        ("._d.txt", b"x"),
        (".ipynb_checkpoints/d.txt", b"x"),
        ("__meta__/d.txt", b"x"),
        ("hard.txt", (tarfile.LNKTYPE, "c.md")),
        ("soft.txt", (tarfile.SYMTYPE, "c.md")),
    ]
    (path := tmp_path / "a.tar").write_bytes(tar_of(*skipped[:3], *kept, *skipped[3:]))
    whole = outcomes(read_entries(file := find_inputs([str(path)])[0]))
    assert [text for _, text in whole[:3]] == ["one", "two", "three"]
    assert [(drop.place, drop.reason) for _, drop in whole[3:]] == [
        (f"{path}, member {name}", "tar_member") for name, _ in skipped
    ]
    (cut := SplitFileTask(tmp_path / "cut", file, 1)).do()
    assert outcomes(entry for piece in cut.pieces() for entry in piece.records()) == whole


def test_webdatasets_own_tars_are_read_without_torch(tmp_path):
    program = f"""
import sys
from data_prep.read.documents import read_texts
from data_prep.read.formats.tars import tar_iterators
tar_iterators()
import webdataset
with webdataset.TarWriter("{tmp_path}/a.tar") as writer:
    writer.write(dict(__key__="a", txt="one", json=dict(n=1)))
print(list(read_texts(["{tmp_path}/a.tar"], "{{text}} {{n}}")), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "['one 1'] False\n", result.stderr


def test_builds_from_formats_that_are_read_as_they_were_stay_valid():
    revisions = {"a.jsonl.zst": 0, "a.parquet": 0, "a.txt": 0, "a.csv": 0, "a.json.gz": 1, "a.tsv": 1, "a.tgz": 1}
    assert {name: reader_revision(InputFile(name, 1, "")) for name in revisions} == revisions


def test_a_text_file_is_one_document(tmp_path):
    assert read(tmp_path, "a.txt", BOM + b"one\r\n\r\ntwo") == ["one\n\ntwo"]


def test_templates_reach_inside_fields(tmp_path):
    row = b'{"q": "a", "meta": {"n": 7}, "turns": [{"say": "b"}]}'
    assert read(tmp_path, "a.jsonl", row, "{q} {meta.n} {turns[0].say} {{x}}") == ["a 7 b {x}"]
    assert read(tmp_path, "a.tar", as_tar(["a"]), "{txt}{json.n}{n}") == ["a00"]


@pytest.mark.parametrize(
    "name",
    [
        "a.JSONL.GZ",
        "a.jsonl.zst",
        "a.jsonl.xz",
        "a.json",
        "a.parquet",
        "stream.arrow",
        "file.arrow",
        "a.tar.gz",
        "joined.tgz",
    ],
)
@pytest.mark.parametrize("lost", [1, 8, 9, 40])
def test_a_truncated_file_is_an_error(tmp_path, name, lost):
    with pytest.raises(MidtrainError, match=name):
        read(tmp_path, name, FORMATS[name](TEXTS)[:-lost])


def test_a_tar_cut_anywhere_before_its_end_mark_is_an_error(tmp_path):
    whole = as_tar(TEXTS)
    for size in range(0, len(whole.rstrip(b"\0")) + 511, 256):
        with pytest.raises(MidtrainError, match=r"a\.tar"):
            read(tmp_path, "a.tar", whole[:size])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: malformed"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: no field 'text'. It has: body"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: not valid UTF-8"),
        ("a.jsonl", b'{"text": [{"a": 1}]}\n', "line 1: 'text' is not text"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "name the file .json"),
        ("a.jsonl", b'"a"\n', "line 1: expected an object"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,b,c\n', "line 4: malformed: 3 cells"),
        ("a.csv", b'id,text\n1,a\n2,"never closed\n3,c\n', "after line 2"),
        ("a.csv", b"text,text\na,b\n", "twice"),
        ("a.tsv", b'id\ttext\n1\t"if a:\n\tb"\n', "one row or several"),
        ("a.tsv", b'text\n"a\nb"\n"c\nd"\n', "one row or several"),
        ("a.tsv", b"id\ttext\n1\ta\tb\n", "line 2: malformed: 3 cells"),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "after item 1: malformed in line 2"),
        ("a.json", b'[{"text": "a"} {"text": "b"}]', "Expecting ','"),
        pytest.param("a.json", b'{"a":' * 100_000, "recursion", id="deep"),
        ("a.json", b'{"text": ["a", "b"], "id": [1]}', "columns differ in length"),
        ("a.json", b'{"text": {"x": "a", "y": "b"}}', "If it is a whole column"),
        ("a.json", b'[["a", 1], ["b", 2]]', "item 1: expected an object"),
        ("a.json", '[{"text": "a"}]'.encode("utf-16"), "UTF-16"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "UTF-16"),
        pytest.param("a.parquet.gz", gzip.compress(as_parquet(as_table(TEXTS))), "Decompress it", id="parquet.gz"),
        pytest.param("a.arrow", as_arrow(pyarrow.table([["a"], ["b"]], ["text"] * 2)), "two columns", id="columns"),
        pytest.param("a.tar", tar_of(("a.txt", b"1"), ("a.TXT", b"2")), "in a row are named a.TXT", id="twins"),
        pytest.param("a.tar", tar_of(("a.txt", b"1"), ("a.v2.txt", b"2")), "It has: id, txt, v2.txt", id="two texts"),
        pytest.param("a.tar", tar_of(("a.txt", b"1"), ("b.txt", b"2"), ("a.json", b"{}")), "lie apart", id="apart"),
        ("a.jsonl.gz", b"", "has no bytes"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.xlsx", b"", "unknown format"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, name, content, words):
    with pytest.raises(MidtrainError, match=words):
        read(tmp_path, name, content)


def test_s3(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        access = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "a", "secret": "b"}
        monkeypatch.setitem(fsspec.config.conf, "s3", access)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (store := fsspec.filesystem("s3")).mkdir("corpus")
        names = ("a.jsonl.zst", "a.jsonl.xz", "a.parquet", "a.tsv", "a.tar", "stream.arrow", "file.arrow")
        for name in names:
            store.pipe(f"corpus/{name}", FORMATS[name](TEXTS))
        store.pipe("corpus/.old/a.jsonl", as_jsonl(TEXTS))
        assert list(read_texts(["s3://corpus/**/{a.*,*.arrow}"], "{text}")) == TEXTS * len(names)
    finally:
        server.stop()


def test_generated_math_is_right():
    operations = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "/": int.__truediv__}
    for problem in math():
        left, sign, right, _, result = problem["text"].splitlines()[1].split()[1:]
        assert operations[sign](int(left), int(right)) == int(result) == int(problem["answer"])
        assert {left, right} <= set(problem["question"].replace(".", " ").split())


def test_a_git_lfs_pointer_is_not_taken_for_its_text(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
    with pytest.raises(MidtrainError, match="git lfs pull"):
        read(tmp_path, "a.txt", pointer.encode())
    assert read(tmp_path, "b.txt", f"{pointer}is a pointer.".encode()) == [f"{pointer}is a pointer."]
