import pytest

from data_prep.read.builtin import python_docs
from data_prep.tokenization.tokenizer import train_tokenizer
from midtrain_common.errors import MidtrainError
from tests.support.corpus import write_jsonl

ODD = "[bold red]not markup[/] \x1b[2J\x1b]0;title\x07 \r\x9b31m \u202e ⟦<|endoftext|>⟧ naïve 中文\nsource: forged"
PAGES = [document["text"][:600] for document in python_docs() if len(document["text"]) > 600][:30]


@pytest.fixture
def shown(project):
    """A prepared source with prompts and scores, and with a document that a step, dedup and a benchmark each drop."""
    train_tokenizer(PAGES, 400, "<|endoftext|>", project.folder)
    rows = [{"id": f"page{n}", "title": f"Page {n}", "text": text, "score": n + 1} for n, text in enumerate(PAGES)]
    rows += [rows[3] | {"id": "copy"}, {"id": "poor", "title": "Poor", "text": "too poor", "score": 0}]
    rows += [{"id": "odd\x1b[0m", "title": "Odd", "text": ODD, "score": 2.5}]
    source = {"files": str(write_jsonl(project.folder / "pages.jsonl", rows)), "prompt": "{title}\n", "license": "PSF"}
    source |= {"steps": [{"quality": {"score": "{score}", "min": 1}}], "dedup": "exact"}
    benchmark = write_jsonl(project.folder / "test.jsonl", [{"question": PAGES[7]}])
    data = {"holdout_tokens": 300, "decontaminate": [{"name": "test", "files": str(benchmark)}]}
    project.recipe = {"workdir": str(project.work), "tokenizer": str(project.folder), "sources": {"pages": source}}
    project.change(data=data).command("prepare", "--procs", 1)
    return project


def test_a_kept_document_is_decoded_and_traced(shown):
    manifest = shown.json("sources")["pages"]
    trained, held_out = (shown.json("show", "pages", "--count", 100, *option) for option in ([], ["--held-out"]))
    assert sum(document["tokens"] for document in trained) == manifest["train_tokens"]
    assert len(trained) + len(held_out) == manifest["documents_kept"] and held_out[0]["status"] == "heldout"
    document = next(document for document in trained if document["id"].startswith("page"))
    number = int(document["id"].removeprefix("page"))
    assert [tuple(segment.values()) for segment in document["segments"]] == [
        (f"Page {number}\n", False, True),
        (PAGES[number], False, False),
        ("<|endoftext|>", True, False),
    ]
    assert (document["source"], document["license"], document["quality"]) == ("pages", "PSF", number + 1)
    assert document["place"].endswith(f"pages.jsonl, line {number + 1}")
    assert shown.json("show", "pages", "--id", document["id"]) == [document]
    assert document in shown.json("show", "pages", "--id", document["dedup_id"])
    assert shown.json("show", "pages") == shown.json("show", "pages") != shown.json("show", "pages", "--seed", 1)


@pytest.mark.parametrize("through_prepared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_dropped_document_has_its_text_reason_and_evidence(shown, through_prepared):
    if through_prepared:
        shown.recipe["sources"] = {"pages": {"prepared": str(shown.work / "data/pages")}}
        shown.change(workdir=str(shown.folder / "second")).command("prepare", "--procs", 1)
    dropped = {document["id"]: document for document in shown.json("show", "pages", "--dropped", "--count", 100)}
    assert len(dropped) == sum(shown.json("sources")["pages"]["dropped"].values())
    assert dropped["poor"]["text"] == "Poor\ntoo poor" and dropped["page7"]["text"] == f"Page 7\n{PAGES[7]}"
    assert dropped["page7"]["evidence"][0]["benchmark"] == "test"
    assert dropped["copy"]["dedup_id"] == shown.json("show", "pages", "--id", "page3")[0]["dedup_id"]
    assert shown.json("show", "pages", "--dropped", "duplicate") == shown.json("show", "pages", "--id", "copy")
    assert "too poor" in shown.command("show", "pages", "--dropped", dropped["poor"]["reason"])


def test_a_documents_text_stays_text(shown):
    assert shown.json("show", "pages", "--id", "odd\x1b[0m")[0]["segments"][1]["text"] == ODD
    lines = shown.command("show", "pages", "--id", "odd\x1b[0m").split("\n")
    assert lines[0].startswith(r"odd\x1b[0m  (") and lines[2] == "prompt │ Odd"
    assert lines[-4:-2] == [
        r"       │ [bold red]not markup[/] \x1b[2J\x1b]0;title\x07 \r\x9b31m \u202e "
        r"\u27e6<|endoftext|>\u27e7 naïve 中文",
        "       │ source: forged⟦<|endoftext|>⟧",
    ]


def test_a_mistake_is_named(shown):
    for arguments, message in [
        (["page"], "Did you mean 'pages'"),
        (["pages", "--dropped", "duplicates"], "Did you mean 'duplicate'"),
        (["pages", "duplicate"], "goes with --dropped"),
        (["pages", "--id", "nothing"], "no document has the id"),
        (["pages", "--set", "sources.pages.dedup=none"], "midtrain prepare"),
    ]:
        with pytest.raises(MidtrainError, match=message):
            shown.command("show", *arguments)
