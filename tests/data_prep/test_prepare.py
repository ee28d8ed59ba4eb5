import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read import tasks
from data_prep.shards.indexed_dataset import ShardWriter, token_type
from midtrain_common.errors import MidtrainError
from tests.support.corpus import (
    EOD,
    build,
    build_from,
    tagged_documents,
    training_documents,
    write_documents,
    write_jsonl,
    write_word_tokenizer,
)

DOCUMENTS = tagged_documents(0, 300)
ENDED = [[*ids, EOD] for ids in DOCUMENTS]


def held_out(corpus):
    return [ids.tolist() for ids in corpus.held_out()]


def test_megatron_reads_the_shards_that_the_manifest_lists(tmp_path, tokenizer, pools):
    build_from(tmp_path, tokenizer, DOCUMENTS, holdout=500)
    manifest = json.loads((tmp_path / "data/manifest.json").read_text())
    sides = {
        side: pools[1].call("read_with_megatron", str(tmp_path / "data" / manifest[side][0]))
        for side in ("train", "heldout")
    }
    assert sorted(sides["train"][0] + sides["heldout"][0]) == sorted(ENDED)
    assert sides["train"][1] == list(range(len(sides["train"][0]) + 1))
    assert 500 <= sum(map(len, sides["heldout"][0])) == manifest["heldout_tokens"] < 570
    assert manifest["tokens"] == sum(map(len, ENDED))


@pytest.mark.parametrize("largest", [65_535, 65_536, 128_255])
def test_large_ids_survive(tmp_path, pools, largest):
    writer = ShardWriter(tmp_path / "a", token_type(largest + 1))
    writer.add([0, largest])
    writer.close()
    assert pools[1].call("read_with_megatron", str(tmp_path / "a"))[0] == [[0, largest]]


def test_every_document_is_kept_or_has_a_reason(tmp_path, tokenizer):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "w1"}, {"text": " "}, {"id": "gone", "text": None}, {"text": "w2"}]
    )
    manifest = build(tmp_path / "data", tokenizer, files=str(path)).manifest
    assert (manifest.documents_in, manifest.documents_kept, manifest.dropped) == (4, 2, {"empty": 2})
    drops = [
        json.loads(line)
        for file in (tmp_path / "data/dropped").glob("*.jsonl")
        for line in file.read_text().splitlines()
    ]
    assert [(drop["id"], drop["reason"]) for drop in drops] == [(f"{path}:2", "empty"), ("gone", "empty")]


def test_no_split_into_files_or_tasks_changes_the_result(tmp_path, tokenizer, monkeypatch):
    whole = build_from(tmp_path / "whole", tokenizer, DOCUMENTS, holdout=500)
    monkeypatch.setattr(tasks, "TASK_BYTES", 3000)
    for number, (start, end) in enumerate([(0, 1), (1, 3), (3, 250), (250, 300)]):
        write_documents(tmp_path / f"split/{number}.jsonl", DOCUMENTS[start:end], start)
    split = build(tmp_path / "split/data", tokenizer, 500, files=f"{tmp_path}/split/*.jsonl")
    assert len(split.manifest.train) > 10
    assert (training_documents(split), held_out(split)) == (training_documents(whole), held_out(whole))
    assert split.manifest.content_hash == whole.manifest.content_hash
    assert np.array_equal(split.block_tokens, whole.block_tokens)
    assert split.describe(200)["id"] == whole.describe(200)["id"]


def test_held_out_documents_are_chosen_by_content_and_take_their_copies(tmp_path, tokenizer):
    once = build_from(tmp_path / "a", tokenizer, DOCUMENTS, holdout=500)
    twice = build_from(tmp_path / "b", tokenizer, DOCUMENTS[::-1] * 2, holdout=500)
    assert sorted(held_out(twice)) == sorted(held_out(once) * 2)
    assert not any(ids in training_documents(twice) for ids in held_out(once))


def test_at_most_half_of_a_source_is_held_out(tmp_path, tokenizer):
    corpus = build_from(tmp_path, tokenizer, DOCUMENTS, holdout=10**6)
    assert 0.48 < corpus.manifest.heldout_tokens / corpus.manifest.tokens <= 0.5


def test_finished_parts_are_not_redone(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 5000)
    real = TokenizeTask.do
    built = []

    def build_three(part):
        built.append(part.output.name)
        if len(built) == 3:
            raise KeyboardInterrupt
        real(part)

    monkeypatch.setattr(TokenizeTask, "do", build_three)
    path = str(write_documents(tmp_path / "in.jsonl", DOCUMENTS))
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "data", tokenizer, files=path)
    assert training_documents(build(tmp_path / "data", tokenizer, files=path)) == ENDED
    assert built[2] == built[3] and len(set(built)) == len(built) - 1 > 4


@pytest.mark.slow
def test_a_killed_parallel_prepare_ends_like_a_clean_one(tmp_path, tokenizer):
    for number in range(12):
        write_documents(tmp_path / f"in/{number}.jsonl", tagged_documents(number, 1500))
    recipe = {"tokenizer": str(tokenizer.file.path), "sources": {"a": {"files": "in/*.jsonl"}}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    small_tasks = "from data_prep.read import tasks; tasks.TASK_BYTES = 400_000; from midtrain.cli import main; main()"

    def prepare(work, procs):
        command = [sys.executable, "-c", small_tasks, "prepare", "r.yaml", "--set", f"workdir={work}", "--procs", procs]
        return subprocess.Popen(command, cwd=tmp_path, start_new_session=True)

    killed = prepare("killed", "3")
    while killed.poll() is None and len(list(tmp_path.glob("killed/data/a/parts/receipts/*"))) < 4:
        time.sleep(0.005)
    os.killpg(killed.pid, signal.SIGKILL)
    assert killed.wait() == -signal.SIGKILL
    assert prepare("killed", "2").wait(120) == prepare("clean", "1").wait(120) == 0
    contents = [
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{work}/data/a/*/*.bin")}
        for work in ("killed", "clean")
    ]
    assert contents[0] == contents[1] and len(contents[0]) >= 12


def test_megatrons_own_files_are_adopted_in_place(tmp_path, tokenizer, pools):
    pools[1].call("write_with_megatron", str(tmp_path / "web"), [[ids[:2], ids[2:]] for ids in ENDED])
    before = (tmp_path / "web.bin").read_bytes()
    adopted = build(tmp_path / "data", tokenizer, 500, indexed=str(tmp_path / "web"))
    ours = build_from(tmp_path / "ours", tokenizer, DOCUMENTS, holdout=500)
    assert adopted.manifest.train == [str(tmp_path / "web")] and (tmp_path / "web.bin").read_bytes() == before
    assert (training_documents(adopted), held_out(adopted)) == (training_documents(ours), held_out(ours))


@pytest.mark.parametrize(
    ("documents", "cut", "words"),
    [
        ([[5, 2000, EOD]], 0, "another tokenizer"),
        ([[n, 2] for n in range(9)], 0, "ends in id 2"),
        (ENDED, 2, "its index describes"),
    ],
)
def test_unfit_files_are_not_adopted(tmp_path, tokenizer, pools, documents, cut, words):
    pools[1].call("write_with_megatron", str(tmp_path / "web"), [[ids] for ids in documents])
    os.truncate(tmp_path / "web.bin", (tmp_path / "web.bin").stat().st_size - cut)
    with pytest.raises(MidtrainError, match=words):
        build(tmp_path / "data", tokenizer, indexed=str(tmp_path / "web"))


def test_shards_of_another_tokenizer_are_refused(tmp_path, tokenizer):
    corpus = build_from(tmp_path, tokenizer, DOCUMENTS)
    with pytest.raises(MidtrainError, match="fingerprint"):
        build(tmp_path / "other", write_word_tokenizer(tmp_path / "t", 2000), indexed=str(corpus.folder / "train-*"))


@pytest.mark.parametrize("text", ["{a}", "w9 {a} w8"])
def test_a_prompt_with_a_blank_response_is_dropped(tmp_path, tokenizer, text):
    answers = ["w2", "", " \n", None, "w3 w4"]
    rows = [{"id": str(number), "q": "w1", "a": answer} for number, answer in enumerate(answers)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    dataset = build(tmp_path / "data", tokenizer, files=str(path), prompt="{q} ", text=text)
    assert dataset.manifest.dropped == {"empty": 3}
    assert [dataset.describe(number)["id"] for number in range(2)] == ["0", "4"]


def test_a_training_rank_loads_nothing_of_the_builder():
    script = "import sys, data_prep.loader.data_loader, data_prep.loader.context_use; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in modules if name.startswith("data_prep.")} == {"loader", "shards"}
    assert not {"pyarrow", "pyflakes", "fastokens", "tokenizers", "numba", "fsspec", "torch"} & set(modules)
