"""Reading a part's texts, names and drops, whole and by number."""

import json

import numpy as np
import pyarrow
import pytest

from data_prep.parts import part as parts
from data_prep.parts import step_drops, texts
from data_prep.parts.pipeline import InputDocuments, Pipeline
from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read.inputs import find_inputs
from data_prep.read.tasks import FileGroup
from data_prep.steps import tokens
from data_prep.steps.discovery import transform_for
from midtrain_common.errors import Damaged
from recipes.schema.sources import Source
from tests.support.corpus import write_jsonl

TEXTS = [f"w{number} é中😀\u2028\n" * (number % 7 + 1) for number in range(200)]
NUMBERS = [199, 0, 57, 58, 57, 130]


def make_part(folder, tokenizer, steps=()):
    path = write_jsonl(folder / "in.jsonl", [{"id": f"é{number}", "text": text} for number, text in enumerate(TEXTS)])
    source = Source(files=str(path), steps=list(steps))
    origin = InputDocuments(FileGroup(tuple(find_inputs(source.files))), source.template)
    pipeline = Pipeline(origin, tuple(map(transform_for, source.steps)))
    TokenizeTask(folder / "part", tokenizer.file, pipeline, source).do()
    return parts.TokenizedPart(folder / "part", tokenizer.file)


@pytest.fixture
def part(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "BATCH_CHARACTERS", 1000)
    return make_part(tmp_path, tokenizer)


@pytest.mark.parametrize("is_released", [False, True])
def test_texts_and_names_whole_and_by_number(part, is_released):
    if is_released:
        (part.output / "tokens.names.jsonl").write_bytes(parts.name_bytes(part))
        (part.output / texts.TEXTS).unlink()
        (part.output / texts.TEXT_INDEX).unlink()
        with pyarrow.output_stream(part.output / texts.RELEASED_TEXTS) as file:
            file.write(b"".join(len(text.encode()).to_bytes(8) + text.encode() for text in TEXTS))
    batches = list(parts.utf8_batches(part))
    assert [text for batch in batches for text in batch.texts()] == list(part.texts()) == TEXTS
    assert [batch.first for batch in batches] == np.cumsum([0, *(batch.size for batch in batches[:-1])]).tolist()
    assert list(parts.texts_of(part, NUMBERS)) == [(number, TEXTS[number]) for number in sorted(set(NUMBERS))]
    ids = {number: name["id"] for number, name in parts.names_of(part, NUMBERS).items()}
    assert [json.loads(line)["id"] for line in part.names()] == [f"é{number}" for number in range(200)]
    assert ids == {number: f"é{number}" for number in NUMBERS}


def test_an_indexed_shards_documents_by_number(part, tmp_path):
    indexed = parts.PretokenizedPart(tmp_path / "indexed", part.tokenizer, part.prefix)
    indexed.do()
    all_texts, all_names = list(indexed.texts()), list(map(json.loads, indexed.names()))
    assert list(parts.texts_of(indexed, NUMBERS)) == [(number, all_texts[number]) for number in sorted(set(NUMBERS))]
    assert parts.names_of(indexed, NUMBERS) == {number: all_names[number] for number in NUMBERS}
    assert all_texts[57].startswith("w57")


def test_one_document_costs_one_block(part):
    assert len(list(parts.utf8_batches(part))) > 10
    assert len(list(parts.utf8_batches(part, [57]))) == 1


@pytest.mark.parametrize("name", [texts.TEXTS, texts.TEXT_INDEX])
@pytest.mark.parametrize("damage", [lambda content: content[:-40], lambda content: content[:25] + b"?" + content[26:]])
def test_damaged_texts_are_refused_as_they_are_read(part, name, damage):
    (part.output / name).write_bytes(damage((part.output / name).read_bytes()))
    with pytest.raises(Damaged):
        list(part.texts())


def test_the_first_dropped_documents_keep_their_text(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(step_drops, "CHARACTERS_PER_REASON", len(TEXTS[0] + TEXTS[1]))
    drops = list(parts.step_drops(make_part(tmp_path, tokenizer, [{"length": {"min": 1000}}])))
    assert [drop["text"] for drop in drops] == [*TEXTS[:2], *[None] * 198]
