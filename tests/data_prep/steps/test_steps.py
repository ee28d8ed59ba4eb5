import gzip
import json
import random
import re

import pytest

from data_prep.read import tasks
from data_prep.read.builtin import python_docs
from data_prep.read.documents import Document
from data_prep.steps.transforms.aggregation import with_tasks
from data_prep.steps.transforms.repository import import_order
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import AggregationTasks, RenderQa
from tests.data_prep.applying import apply_step
from tests.support.corpus import build, training_documents, words, write_documents, write_jsonl

PROSE = "\n\n".join(sorted({document["text"] for document in python_docs()}))[:60_000]


@pytest.fixture(scope="module")
def any_text(tmp_path_factory):
    train_tokenizer([PROSE], 300, "<|endoftext|>", folder := tmp_path_factory.mktemp("bpe"))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


def test_length_buckets_that_share_an_edge_share_no_document(tmp_path, tokenizer):
    path = str(write_documents(tmp_path / "a.jsonl", [[1] * n for n in range(1, 40)]))
    low, high = (
        build(tmp_path / "d", tokenizer, files=path, steps=[{"length": bounds}])
        for bounds in ({"min": 8, "max": 16}, {"min": 16})
    )
    assert [len(ids) for ids in training_documents(low)] == list(range(9, 17))
    assert [len(ids) for ids in training_documents(high)] == list(range(17, 41))
    assert low.manifest.dropped == {"length": 31}


def test_the_gzip_filter_drops_both_ends_of_what_reaches_it(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 9000)
    rng = random.Random(0)
    documents = [[rng.randrange(100, 100 + kinds) for _ in range(300)] for kinds in rng.sample(range(1, 900, 9), 50)]
    path = str(write_documents(tmp_path / "a.jsonl", [*documents, *[[5]] * 30]))
    corpus = build(tmp_path / "d", tokenizer, files=path, steps=[{"length": {"min": 9}}, "gzip_ratio"])
    by_ratio = sorted(documents, key=lambda ids: len(gzip.compress(words(ids).encode(), 6)))
    assert sorted(ids[:-1] for ids in training_documents(corpus)) == sorted(by_ratio[10:40])
    assert corpus.manifest.dropped == {"length": 30, "gzip_ratio": 20}


@pytest.mark.parametrize(
    "files",
    [
        {
            "src/p/z.py": "",
            "src/p/m/y.py": "from ..z import a",
            "src/p/m/__init__.py": "from . import (\n y, # c\n)",
            "a.py": "import os, p.m as m",
        },
        {"z/index.js": "", "m.ts": "const z = require('./z')", "a.ts": 'import {m} from "./m"'},
        {"include/z.h": "", "m.h": '#include "z.h"', "a.c": '#include <stdio.h>\n# include "m.h"'},
        {"src/org/Z.java": "", "src/org/A.java": "import org.Z;"},
        {"z/mod.rs": "", "a.rs": "pub mod z;"},
        {"b.py": "import a", "a.py": "import b"},
    ],
)
def test_imports_come_first(files):
    assert import_order(dict(reversed(files.items()))) == list(files)


def test_a_repository_is_joined_across_files_and_tasks(tmp_path, any_text, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 200)
    for name, text in [("a", "import b"), ("b", "x = 1"), ("b", "x = 2")]:
        rows = [{"repo": f"r{n}", "path": f"{name}.py", "text": text} for n in range(5)]
        write_jsonl(tmp_path / f"in/{name}{text[-1]}.jsonl", rows)
    corpus = build(tmp_path / "d", any_text, files=f"{tmp_path}/in/*", steps=["join_repository"])
    assert [any_text.codec.decode(ids[:-1]) for ids in training_documents(corpus)] == [
        "File: b.py\nx = 1\n\nFile: a.py\nimport b"
    ] * 5
    assert (corpus.manifest.documents_in, corpus.manifest.dropped) == (15, {"joined": 5, "repeated_path": 5})
    with pytest.raises(MidtrainError, match="no field 'name'"):
        build(tmp_path / "d", any_text, files=f"{tmp_path}/in/*", steps=[{"join_repository": {"repo": "{name}"}}])


def chinese_text():
    rng = random.Random(0)
    return "".join(chr(0x4E00 + int(rng.paretovariate(0.4)) % 3000) + "。" * (rng.random() < 0.1) for _ in range(9000))


@pytest.mark.parametrize(("text", "edge"), [(PROSE, r"\b"), (chinese_text(), "")], ids=["english", "chinese"])
def test_inserted_answers_are_true_of_their_passage(text, edge):
    passages = re.split(r"\[Passage \d+\]\n", with_tasks(text, 3, AggregationTasks()))[1:]
    bodies = [passage.split("\n\nQuestion: ")[0] for passage in passages]
    assert "".join("".join(bodies).split()) == "".join(text.split())
    for passage, body in zip(passages, bodies, strict=True):
        counts = re.findall(r'times does "(.+)" occur.*\nAnswer: (\d+)', passage)
        assert len(counts) == 5
        assert all(len(re.findall(edge + word + edge, body.lower())) == int(count) for word, count in counts)
        ((word, listed),) = re.findall(r'place where "(.+)" occurs.*\nAnswer:((?:\n\d\. .*)+)', passage)
        flat = " ".join(body.split())
        quotes = [line[3:] for line in listed.strip().split("\n")]
        assert len(quotes) == len(re.findall(edge + word + edge, flat.lower())) == 3
        assert all(word in quote.lower() for quote in quotes)
        assert flat.rindex(quotes[2]) - flat.index(quotes[0]) > len(flat) / 4


def test_only_long_documents_get_tasks(tmp_path, any_text):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "short"}, {"text": PROSE[:6000]}])
    corpus = build(tmp_path / "d", any_text, files=str(path), steps=[{"aggregation_tasks": {"section": "2K"}}])
    short, long = (any_text.codec.decode(ids[:-1]) for ids in training_documents(corpus))
    assert short == "short" and "occur in passage 2" in long and "[Passage 3]" not in long
    assert json.loads((tmp_path / "d/manifest.json").read_text())["documents_kept"] == 2


def test_a_passage_keeps_the_indent_of_its_first_line():
    text = "".join(f"    total += {n}\n" for n in range(100))
    assert re.findall(r"\[Passage \d\]\n( *)", with_tasks(text, 3, AggregationTasks())) == ["    "] * 3


def rendered(fields, **settings):
    [result] = apply_step([Document("a", "here", "", {"question": "Which?", **fields})], RenderQa(**settings))
    return result


def test_an_answer_keeps_its_indent():
    assert rendered({"answer": "\n    a = 1\n    return a\n"}).text.endswith("    a = 1\n    return a")
    assert "  4" not in rendered({"answer": " 4"}).text


def test_choices_are_told_apart_by_case_and_never_printed_as_python_does():
    settings = {"choices": "options", "answer_is": "text"}
    assert rendered({"options": ["Co", "CO"], "answer": "CO"}, **settings).text.endswith(("B. CO", "B) CO"))
    assert rendered({"options": ["Co", None], "answer": "Co"}, **settings).reason == "empty"
    with pytest.raises(MidtrainError, match="each of 'options' should be a text"):
        rendered({"options": [{"text": "Co"}], "answer": "Co"}, **settings)
