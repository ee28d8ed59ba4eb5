from pathlib import Path

import pytest

from data_prep.read.documents import read_texts
from midtrain.commands.init import init
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import load_recipe
from tests.support.corpus import write_jsonl


@pytest.fixture
def written(tmp_path, monkeypatch, capsys):
    """Runs `init` on files with these rows, and gives the math sources and the notes."""
    monkeypatch.chdir(tmp_path)
    # The editor's schema is slow to make, and has its own test.
    monkeypatch.setattr("midtrain.commands.init.json_schema_text", lambda: "{}")

    def run(*files):
        write_jsonl(tmp_path / "web.jsonl", [{"text": "Some text. " * 9000}])
        for number, rows in enumerate(files):
            write_jsonl(tmp_path / f"math{number}.jsonl", rows)
        init(["anchor=web.jsonl", "math=math*.jsonl"], "some/model", Path("recipe.yaml"))
        notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note")]
        assert all(f"# {note}\n" in Path("recipe.yaml").read_text() for note in notes)
        return list(load_recipe("recipe.yaml", ()).sources.values())[1:], "\n".join(notes)

    return run


@pytest.mark.parametrize(
    ("row", "text", "left_out"),
    [
        ({"answer": 42, "question": "Is it 42?"}, "Is it 42?\n42", None),
        ({"text": "Q", "Answer": "A"}, "Q\nA", None),
        ({"text": "Why? So.", "question": "Why?", "answer": "So."}, "Why? So.", "answer, question"),
        ({"text": "A. x B. y", "gold": "A", "note": ""}, "A. x B. y", "gold"),
        ({"question": "Q", "answer": "A", "solution": "S"}, "Q\nS\nA", None),
        ({"output": "O", "input": "I", "instruction": "D", "id": 3}, "D\nI\nO", None),
        ({"prompt": "P", "code": "C"}, "P\nC", None),
        ({"text": "T", "code": "C"}, "T", "code"),
        ({"question": "Q", "answer": "A", "deepseek_trace": "T"}, "Q\nA", "deepseek_trace"),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"]}}, "C\nQ", "answers"),
        ({"premise": "P", "hypothesis": "H", "label": 1}, "P\nH", "label"),
    ],
)
def test_a_field_is_in_the_text_or_remarked_on(written, row, text, left_out):
    (source,), notes = written([row])
    assert list(read_texts(source.files, source.template)) == [text]
    assert f"math1: its text leaves out the fields {left_out}." in notes if left_out else not notes


def test_fields_of_later_rows_and_files_are_remarked_on(written):
    plain = {"question": "Q", "answer": "A"}
    _, notes = written([], [plain], [plain] * 300 + [plain | {"solution": "S"}, plain | {"answer": None}])
    assert "leaves out the fields solution" in notes and "'answer' is missing in 1 of 303" in notes


def test_files_with_other_fields_make_another_source(written):
    sources, notes = written([{"text": "one"}], [{"problem": "P", "solution": "S"}], [{"text": "two"}])
    assert [list(read_texts(source.files, source.template)) for source in sources] == [["one", "two"], ["P\nS"]]
    assert "make 2 sources" in notes


def test_a_chat_keeps_its_step_and_a_reply_beside_it_is_remarked_on(written):
    (source,), notes = written([{"messages": [{"role": "user", "content": "Q"}], "response": "A"}])
    assert source.steps[0].messages == "messages" and "the fields response beside its messages" in notes
    # flatten_chat puts that reply into the text.
    assert "its text leaves out" not in notes


@pytest.mark.parametrize(("answers", "way"), [([0, 1], "index"), ([1, 2], "number"), ("BA", "letter"), ([1], None)])
def test_multiple_choice_is_rendered_if_the_answers_leave_no_doubt(written, answers, way):
    (source,), notes = written([{"question": "Q", "choices": ["x", "y"], "answer": answer} for answer in answers])
    assert [step.answer_is for step in source.steps] == ([way] if way else [])
    assert ("render_qa" in notes) == (way is None)


def test_rows_with_no_text_in_common_are_refused(written):
    with pytest.raises(MidtrainError, match=r"math1\.jsonl: no field holds text in every row"):
        written([{"text": "a"}], [{"text": "a"}, {"body": "b"}])
