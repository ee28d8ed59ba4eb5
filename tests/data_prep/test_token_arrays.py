"""Sources of bare token arrays. The fixture was written by dolma, and read by OLMo-core."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from data_prep.build import integrity
from data_prep.build.source import SourceBuild
from data_prep.parts.array_parts import IndexArrayTask
from data_prep.parts.source_parts import decoded_texts, inputs_of
from data_prep.read import token_arrays
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.skip_table import SKIPPED
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from midtrain_common.errors import Damaged, MidtrainError
from recipes.schema.sources import DataConfig, Source
from tests.support.corpus import (
    EOD,
    build_from,
    tagged_documents,
    training_documents,
    words,
    write_jsonl,
    write_word_tokenizer,
)
from tests.support.shared import DATA, needs_data

FIXTURE = Path(__file__).parents[1] / "fixtures" / "dolma-arrays"
DOCUMENTS = tagged_documents(0, 60)
ENDED = [[*ids, EOD] for ids in DOCUMENTS]
TOKENS = [token for ids in ENDED for token in ids]


def write(path, tokens=TOKENS, dtype="uint32"):
    path.parent.mkdir(exist_ok=True)
    np.array(tokens, dtype).tofile(path)
    return path


def builder(folder, tokenizer, indexed, dtype="uint32", holdout=0, task_bytes=None, **source):
    data = DataConfig(holdout_tokens=holdout, task_bytes=task_bytes)
    return SourceBuild(folder / "data", Source(indexed=str(indexed), dtype=dtype, **source), tokenizer, data)


def build(*arguments, **options):
    return TokenizedDataset(builder(*arguments, **options).run())


def test_dolmas_arrays_give_the_tokens_and_documents_that_olmo_core_reads(tmp_path):
    tokenizer = write_word_tokenizer(tmp_path / "tokenizer", 70_000)
    reference = json.loads(FIXTURE.with_suffix(".json").read_text())
    dataset = build(tmp_path, tokenizer, FIXTURE / "*", task_bytes=1500)
    documents = training_documents(dataset)
    assert len(dataset.manifest.train) > len(list(FIXTURE.glob("*.npy"))) > 1
    assert [token for ids in documents for token in ids] == reference["tokens"]
    assert [(dataset.describe(number)["id"], len(ids)) for number, ids in enumerate(documents)] == [
        (f"{FIXTURE / name}:{start}", stop - start) for name, start, stop in reference["documents"]
    ]
    with pytest.raises(MidtrainError, match="uint16 cannot hold the ids"):
        build(tmp_path, tokenizer, FIXTURE / "*.npy", "uint16")


@pytest.mark.parametrize(("dtype", "task_bytes"), [("uint16", 300), ("uint32", None), ("int64", 5000)])
def test_arrays_give_the_build_that_their_text_gives(tmp_path, tokenizer, monkeypatch, dtype, task_bytes):
    monkeypatch.setattr(token_arrays, "SEARCH_TOKENS", 7)
    documents = [DOCUMENTS[0] * 9, *DOCUMENTS[1:20]]
    of_text = build_from(tmp_path / "text", tokenizer, documents, holdout=100)
    write(tmp_path / "in/2.npy", [token for ids in documents[:5] for token in [*ids, EOD]], dtype)
    np.save(tmp_path / "in/10.npy", np.array([token for ids in documents[5:] for token in [*ids, EOD]], dtype))
    dataset = build(tmp_path, tokenizer, tmp_path / "in/*.npy", dtype, 100, task_bytes)
    assert training_documents(dataset) == training_documents(of_text)
    assert [ids.tolist() for ids in dataset.held_out()] == [ids.tolist() for ids in of_text.held_out()] != []
    assert dataset.manifest.content_hash == of_text.manifest.content_hash
    source = Source(indexed=f"{tmp_path}/in/*.npy", dtype=dtype)
    assert list(decoded_texts(source, inputs_of(source), tokenizer.file)) == list(map(words, documents))


def test_a_killed_build_repeats_only_its_unfinished_ranges(tmp_path, tokenizer, monkeypatch):
    path = write(tmp_path / "a.npy")
    starts = []
    do = IndexArrayTask.do

    def dies_once(task):
        starts.append(task.start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        do(task)

    monkeypatch.setattr(IndexArrayTask, "do", dies_once)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, tokenizer, path, task_bytes=2000)
    assert training_documents(build(tmp_path, tokenizer, path, task_bytes=2000)) == ENDED
    assert len(starts) == len(set(starts)) + 1 > 4


def test_a_document_that_runs_over_two_files_loses_its_start_with_a_reason(tmp_path, tokenizer):
    start = sum(map(len, ENDED[:10]))
    write(tmp_path / "in/0.npy", TOKENS[: start + 3])
    write(tmp_path / "in/1.npy", TOKENS[start + 3 :])
    dataset = build(tmp_path, tokenizer, tmp_path / "in/*.npy", task_bytes=3000)
    assert training_documents(dataset) == [*ENDED[:10], ENDED[10][3:], *ENDED[11:]]
    assert (dataset.manifest.documents_in, dataset.manifest.dropped) == (61, {"unfinished": 1})
    (listed,) = (tmp_path / "data/dropped").glob("*.jsonl")
    assert json.loads(listed.read_text())["place"] == f"{tmp_path}/in/0.npy, token {start}"


@pytest.mark.parametrize("task_bytes", [None, 170])
def test_padding_is_skipped_and_counted(tmp_path, tokenizer, task_bytes):
    pad = tokenizer.codec.token_id("<|pad|>")
    quoting = [5, pad, pad, 6, EOD]
    tokens = [
        EOD,
        *ENDED[0],
        *[pad] * 90,
        *ENDED[1],
        *[EOD] * 90,
        *quoting,
        pad,
        *DOCUMENTS[2],
        *[pad] * 4,
        *ENDED[3],
        pad,
    ]
    dataset = build(tmp_path, tokenizer, write(tmp_path / "a.npy", tokens), task_bytes=task_bytes)
    assert training_documents(dataset) == [*ENDED[:2], quoting, DOCUMENTS[2], ENDED[3]]
    manifest = dataset.manifest
    assert (manifest.dropped, manifest.documents_in) == ({"empty": 2, "padding": 4}, 11)
    assert manifest.documents_without_eod == 1


def test_zeros_that_a_text_can_give_cost_only_their_document(tmp_path, tokenizer):
    repetitive = [*[7] * 2000, *[0] * 255, EOD]
    path = write(tmp_path / "a.npy", [*ENDED[0], 5, *[0] * 1024, *ENDED[1], *repetitive])
    dataset = build(tmp_path, tokenizer, path)
    assert (training_documents(dataset), dataset.manifest.dropped) == ([ENDED[0], repetitive], {"zeros": 1})


@pytest.fixture(scope="module")
def dolma2():
    return Tokenizer(TokenizerFile(DATA / "tokenizers/dolma2.json", "<|endoftext|>", fast=False))


@needs_data
def test_arrays_drop_what_their_text_drops(tmp_path, dolma2):
    runs = ["!" * 20_000, "! " * 2000, "!\n" * 2000, "0" * 9000, "The word [REMOVED] is quoted."]
    texts = ["[REMOVED]", "", *runs, " [REMOVED]\n", " \n", *(f"Document {n}." for n in range(20))]
    reference = tokenizers.Tokenizer.from_file(str(dolma2.file.path))
    path = write(tmp_path / "a.npy", [token for text in texts for token in (*reference.encode(text).ids, 100257)])
    files = str(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    of_text = TokenizedDataset(
        SourceBuild(tmp_path / "text", Source(files=files, dedup="exact"), dolma2, DataConfig(holdout_tokens=20)).run()
    )
    dataset = build(tmp_path, dolma2, path, holdout=20, dedup="exact")
    assert dataset.manifest.dropped == of_text.manifest.dropped
    assert (dataset.manifest.dropped["redacted"], dataset.manifest.dropped["empty"]) == (2, 2)
    assert training_documents(dataset) == training_documents(of_text)
    assert [ids.tolist() for ids in dataset.held_out()] == [ids.tolist() for ids in of_text.held_out()] != []
    source = Source(indexed=str(path), dtype="uint32")
    assert list(decoded_texts(source, inputs_of(source), dolma2.file)) == [*runs, *texts[-20:]]


@needs_data
@pytest.mark.parametrize(("task_bytes", "ending"), [(None, [100257]), (1000, [100257]), (None, [])])
def test_an_array_with_a_hole_is_refused(tmp_path, dolma2, task_bytes, ending):
    path = write(tmp_path / "a.npy", [5, 6, 100257, 7, *[0] * 1024, 8, 9, *ending])
    with pytest.raises(MidtrainError, match="has a hole: 1,024 ids of 0 from token 4 on"):
        build(tmp_path, dolma2, path, task_bytes=task_bytes)


def with_metadata(path, tokens):
    ends = np.cumsum(list(map(len, ENDED))).tolist()
    rows = "".join(f"{start},{end},doc,text.jsonl,1\r\n" for start, end in zip([0, *ends], ends, strict=False))
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(rows.encode()))
    write(path, tokens)


def saved_and_cut(path):
    np.save(path, np.array(TOKENS, np.uint32))
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("make", "dtype", "message"),
    [
        (write, "uint16", "every second id is 0"),
        (lambda path: write(path, dtype="int64"), "uint32", "every second id is 0"),
        (lambda path: write(path, TOKENS * 2, "uint16"), "uint32", "token 1: .* or 'dtype' is wrong"),
        (lambda path: write(path, [*TOKENS, 5, 1003, EOD]), "uint32", f"token {len(TOKENS) + 1}: .* id is 1003"),
        (lambda path: write(path, [5, -100, EOD], "int32"), "int32", "id is -100"),
        (lambda path: write(path, [min(token, 999) for token in TOKENS]), "uint32", "id 1001, is not among its"),
        (lambda path: write(path, TOKENS + [0] * 300), "uint32", "never written to its end"),
        (lambda path: write(path, [0] * 3000), "uint32", "never written to its end"),
        (lambda path: path.write_bytes(write(path).read_bytes()[:-1]), "uint32", "no whole number"),
        (lambda path: path.touch(), "uint32", "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "uint32", "LFS pointer"),
        (lambda path: np.save(path, np.array(TOKENS)), "uint32", "gives its type as int64"),
        (lambda path: np.save(path, np.ones((4, 4), np.uint32)), "uint32", r"shape \(4, 4\)"),
        (saved_and_cut, "uint32", "wrong size"),
        (lambda path: with_metadata(path, TOKENS[:-2]), "uint32", "is cut short"),
        (lambda path: with_metadata(path, [*(min(t, 999) for t in TOKENS), EOD]), "uint32", "a.csv.gz lists"),
        (lambda path: path.with_suffix(".idx").touch(), "uint32", "a.idx is no token array"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(tmp_path, tokenizer, make, dtype, message):
    make(tmp_path / "a.npy")
    with pytest.raises(MidtrainError, match=message):
        build(tmp_path, tokenizer, tmp_path / "a.*", dtype, task_bytes=5000)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_a_changed_array_is_noticed_as_it_is_read(tmp_path, tokenizer):
    path = write(tmp_path / "a.npy")
    folder = build(tmp_path, tokenizer, path, task_bytes=3000).folder
    shutil.rmtree(tmp_path / "data/parts")
    assert training_documents(TokenizedDataset(folder)) == ENDED
    flip(path, -40)
    with pytest.raises(Damaged, match=r"a\.npy is damaged.*Restore it"):
        training_documents(TokenizedDataset(folder))


@pytest.mark.parametrize(
    "pattern", ["shards/array-*.idx", "shards/array-*.json", "shards/array-*.sums", f"*/{SKIPPED}"]
)
def test_a_damaged_index_is_noticed_and_made_again(tmp_path, tokenizer, pattern):
    path = write(tmp_path / "a.npy")
    dataset = build(tmp_path, tokenizer, path, holdout=100)
    documents = training_documents(dataset)
    flip(next((tmp_path / "data").glob(pattern)), -3)
    with pytest.raises(MidtrainError):
        training_documents(TokenizedDataset(dataset.folder))
    integrity.verify(dataset.folder)
    assert integrity.known_damage(dataset.folder)
    assert training_documents(build(tmp_path, tokenizer, path, holdout=100)) == documents


def test_a_block_costs_only_its_own_rows_of_the_skipped_documents(tmp_path, tokenizer):
    path = write(tmp_path / "a.npy", [token for ids in ENDED[:3] for token in ids * 2000])
    dataset = build(tmp_path, tokenizer, path, dedup="exact")
    assert dataset.skipped.tolist() == [number for number in range(6000) if number % 2000]
    assert dataset.skipped_among(1998, 2002).tolist() == [1998, 1999, 2001]
    flip(dataset.folder / SKIPPED, -1)
    dataset = TokenizedDataset(dataset.folder)
    assert dataset.documents_in(np.array([1, 0])).number.tolist() == [2000, 0]
    with pytest.raises(Damaged):
        dataset.documents_in(np.array([2]))
