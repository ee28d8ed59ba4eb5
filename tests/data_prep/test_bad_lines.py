"""Bad lines and damaged files are reported together, and a source may allow a counted number of the former."""

import gzip
import json

import pytest

from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read import documents, readers, tasks
from data_prep.read.inputs import InputFile, find_inputs
from midtrain_common.errors import MidtrainError
from tests.support.corpus import build, training_documents

BAD = [b'{"text": "w1', b'{"body": "w1"}', b'{"text": "caf\xe9"}', b"[1]", b'{"text": {"a": 1}}']


def lines(count, bad=()):
    """`bad` gives the lines that replace good ones, by number."""
    good = {number: json.dumps({"text": f"w{number % 900} w7"}).encode() for number in range(1, count + 1)}
    return b"".join(line + b"\n" for line in (good | dict(bad)).values())


def refusal(tmp_path, tokenizer, **source):
    with pytest.raises(MidtrainError) as error:
        build(tmp_path / "data", tokenizer, files=f"{tmp_path}/in/*", **source)
    return str(error.value)


@pytest.fixture
def write(tmp_path):
    (tmp_path / "in").mkdir()
    return lambda name, content: (tmp_path / "in" / name).write_bytes(content)


@pytest.mark.parametrize("task_bytes", [10**6, 150])
@pytest.mark.parametrize("steps", [[], ["boilerplate"]])
def test_all_bad_lines_are_listed_and_then_allowed_with_nothing_redone(
    tmp_path, tokenizer, write, monkeypatch, task_bytes, steps
):
    monkeypatch.setattr(tasks, "TASK_BYTES", task_bytes)
    write("a.jsonl", lines(12, enumerate(BAD, 1)))
    write("b.json.gz", gzip.compress(lines(12, {1: BAD[0], 7: BAD[0], 8: b"oops"})))
    write("c.csv", b"id,text\n1,w1\n2,w2,w3\n3,w3\n")
    places = [
        *(f"a.jsonl, line {n}" for n in range(1, 6)),
        *(f"b.json.gz, item {n}" for n in (1, 7, 8)),
        "c.csv, line 3",
    ]
    message = refusal(tmp_path, tokenizer, steps=steps, max_bad_lines=8)
    assert "9 bad lines" in message and all(f"{place}: " in message for place in places)
    listed = map(json.loads, (tmp_path / "data/bad-lines.jsonl").read_text().splitlines())
    assert [row["place"] for row in listed] == [f"{tmp_path}/in/{place}" for place in places]
    monkeypatch.delattr(TokenizeTask, "do")
    dataset = build(tmp_path / "data", tokenizer, files=f"{tmp_path}/in/*", steps=steps, max_bad_lines=9)
    assert (dataset.manifest.documents_in, dataset.manifest.dropped) == (27, {"bad_line": 9})
    assert len(training_documents(dataset)) == 18 and not (tmp_path / "data/bad-lines.jsonl").exists()


@pytest.mark.parametrize("task_bytes", [10**6, 60])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.jsonl.gz", gzip.compress(lines(50))[:-20]),
        ("b.jsonl", lines(5)[:-4]),
        ("b.json", lines(5)[:-2]),
        ("b.jsonl", lines(5, {3: b'{"te' + bytes(4096) + b'w1"}'})),
        ("b.csv", b"text,id\nw1,1\nw2"),
        ("b.parquet", b"PAR1" + bytes(99)),
    ],
    ids=["gzip", "last line", "last item", "zeroed block", "last row", "parquet"],
)
def test_a_damaged_file_is_never_allowed_and_is_listed_with_the_bad_lines(
    tmp_path, tokenizer, write, monkeypatch, task_bytes, name, content
):
    monkeypatch.setattr(tasks, "TASK_BYTES", task_bytes)
    write(name, content)
    write("c.jsonl", lines(3, {2: BAD[0]}))
    message = refusal(tmp_path, tokenizer, max_bad_lines=100)
    assert "1 unreadable file and 1 bad line" in message and f"in/{name}" in message and "c.jsonl, line 2" in message


@pytest.mark.parametrize("count", [12, 50_000])
def test_a_file_that_is_wrong_throughout_is_refused_at_once(tmp_path, tokenizer, write, monkeypatch, count):
    write("a.jsonl", lines(3))
    write("b.jsonl", b'{"body": "w1"}\n' * count)
    read = []
    to_document = documents.to_document
    monkeypatch.setattr(documents, "to_document", lambda entry, *rest: read.append(1) or to_document(entry, *rest))
    assert "b.jsonl, line 1: no field 'text'. It has: body" in refusal(tmp_path, tokenizer, max_bad_lines=10**6)
    assert len(read) <= 1003


def test_a_long_run_of_bad_lines_inside_a_file_is_counted(tmp_path, tokenizer, write, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 5000)
    write("a.jsonl", lines(2500, dict.fromkeys(range(3, 2400), b"oops")))
    message = refusal(tmp_path, tokenizer)
    assert "2,397 bad lines" in message and len(message.splitlines()) < 30


def test_a_record_that_a_step_cannot_read_is_a_bad_line(tmp_path, tokenizer, write):
    write("a.jsonl", b'{"q": "w1"}\n{"q": "w1", "a": "w2"}\n{"q": "w3"}\n')
    message = refusal(tmp_path, tokenizer, steps=[{"render_qa": {"question": "{q}", "answer": "{a}"}}])
    assert "2 bad lines" in message and "line 3: no field 'a'" in message


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), PermissionError("Access denied")])
def test_a_fault_of_the_machine_is_not_recorded_as_the_files(tmp_path, write, monkeypatch, error):
    write("a.jsonl", lines(3))
    (file,) = find_inputs([f"{tmp_path}/in/*"])

    def fail(_):
        raise error

    monkeypatch.setattr(InputFile, "open_checked", fail)
    with pytest.raises(MidtrainError, match="unreadable at line 1"):
        list(readers.read_entries(file))
