import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import webdataset
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from data_prep.builtin import math
from data_prep.documents import read_texts
from data_prep.inputs import find_inputs
from recipes.errors import MidtrainError

TEXTS = ['He said "hi", then;\nleft.', "中文\u2028text", "third"]
BOM = b"\xef\xbb\xbf"


def as_jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def as_csv(texts, delimiter=",", header=("id", "text")):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([header, *enumerate(texts)])
    return out.getvalue().encode()


def as_parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def as_tar(texts):
    with webdataset.TarWriter(out := io.BytesIO()) as writer:
        for number, text in enumerate(texts):
            writer.write({"__key__": f"a/{number}", "txt": text, "json": {"n": number}})
    return out.getvalue()


FORMATS = {
    "a.jsonl": as_jsonl,
    "a.JSONL.GZ": lambda texts: b"".join(gzip.compress(as_jsonl([text])) for text in texts),
    "a.jsonl.zst": lambda texts: b"".join(zstandard.compress(as_jsonl([text])) for text in texts),
    "windows.jsonl": lambda texts: BOM + b"\r\n" + as_jsonl(texts).replace(b"\n", b"\r\n \r\n").rstrip(),
    "a.json": lambda texts: BOM + b" \n" + json.dumps([{"Text": text} for text in texts], indent=1).encode(),
    "lines.json.gz": lambda texts: gzip.compress(as_jsonl(texts)),
    "a.parquet": as_parquet,
    "a.csv": as_csv,
    "excel.csv": lambda texts: BOM + b"sep=;\r\n\r\n" + as_csv(texts, ";", ("ID", " Text ")) + b";\r\n",
    "a.tsv": lambda texts: as_csv(texts, "\t"),
    "a.tar": as_tar,
    "a.tar.gz": lambda texts: gzip.compress(as_tar(texts)),
}


def read(folder, name, content, template="{text}"):
    (folder / name).write_bytes(content)
    return list(read_texts([str(folder / name)], template))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_texts(tmp_path, name):
    assert read(tmp_path, name, FORMATS[name](TEXTS)) == TEXTS


ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\t\ufeff"), min_size=1).filter(str.strip)


@given(st.sampled_from(list(FORMATS)), st.lists(ANY_TEXT, min_size=1, max_size=5))
def test_any_text_survives(tmp_path, name, texts):
    assert read(tmp_path, name, FORMATS[name](texts)) == texts


def test_a_text_file_is_one_document(tmp_path):
    assert read(tmp_path, "a.txt", BOM + b"one\r\n\r\ntwo") == ["one\n\ntwo"]


def test_templates_reach_inside_fields(tmp_path):
    row = b'{"q": "a", "meta": {"n": 7}, "turns": [{"say": "b"}]}'
    assert read(tmp_path, "a.jsonl", row, "{q} {meta.n} {turns[0].say} {{x}}") == ["a 7 b {x}"]
    assert read(tmp_path, "a.tar", as_tar(["a"]), "{txt}{json.n}{n}") == ["a00"]


@pytest.mark.parametrize("name", ["a.JSONL.GZ", "a.jsonl.zst", "a.json", "a.parquet", "a.tar.gz"])
@pytest.mark.parametrize("lost", [1, 9, 40])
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
        ("a.jsonl", b'"a"\n', "line 1: expected an object"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,b,c\n', "line 4: malformed: 3 cells"),
        ("a.csv", b'id,text\n1,a\n2,"never closed\n3,c\n', "after line 2"),
        ("a.csv", b"text,text\na,b\n", "twice"),
        ("a.tsv", b'id\ttext\n1\t"Hello\n2\tthe end"\n', "may be several rows"),
        ("a.jsonl.gz", b"", "has no bytes"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.xlsx", b"", "unknown format"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, name, content, words):
    with pytest.raises(MidtrainError, match=words):
        read(tmp_path, name, content)


def test_patterns(tmp_path):
    for name in ("p10.jsonl", "p2.jsonl", "._p2.jsonl"):
        (tmp_path / name).touch()
    found = find_inputs([f"{tmp_path}/*.jsonl", f"{tmp_path}/p2.jsonl"])
    assert [file.url for file in found] == [f"{tmp_path}/p2.jsonl", f"{tmp_path}/p10.jsonl"]
    with pytest.raises(MidtrainError, match=r"No file matches .*parquet"):
        find_inputs([f"{tmp_path}/*.jsonl", f"{tmp_path}/*.parquet"])


def test_s3(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        access = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "a", "secret": "b"}
        monkeypatch.setitem(fsspec.config.conf, "s3", access)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (store := fsspec.filesystem("s3")).mkdir("corpus")
        for name in ("a.jsonl.zst", "a.parquet"):
            store.pipe(f"corpus/{name}", FORMATS[name](TEXTS))
        assert list(read_texts(["s3://corpus/a.*"], "{text}")) == TEXTS * 2
    finally:
        server.stop()


def test_generated_math_is_right():
    operations = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "/": int.__truediv__}
    for problem in math():
        left, sign, right, _, result = problem["text"].splitlines()[1].split()[1:]
        assert operations[sign](int(left), int(right)) == int(result) == int(problem["answer"])
        assert {left, right} <= set(problem["question"].replace(".", " ").split())
