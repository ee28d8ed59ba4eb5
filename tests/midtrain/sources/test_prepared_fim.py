"""Shards of fill-in-the-middle documents are compared by the text that they were made of."""

import random

import pytest
import tokenizers

from data_prep.tokenization.fim_order import USUAL_SENTINELS
from tests.midtrain.sources.test_prepared import dataset, prepare
from tests.support.corpus import write_jsonl

OWN_SENTINELS = ("<PRE>", "<MID>", "<SUF>")


def write_byte_tokenizer(path, sentinels):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *sentinels])
    tokenizer.save(str(path))
    return {"path": str(path), "eod": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("kind", "sentinels"),
    [("prepared", OWN_SENTINELS), ("prepared twice", OWN_SENTINELS), *(("indexed", each) for each in USUAL_SENTINELS)],
)
def test_copies_of_rearranged_documents_are_found(new_project, tmp_path, kind, sentinels):
    tokenizer = write_byte_tokenizer(tmp_path / "bytes.json", sentinels)

    def prepared(sources, **data):
        project = new_project()
        project.recipe = {
            "workdir": str(project.work),
            "tokenizer": tokenizer,
            "sources": sources,
            "data": {"holdout_tokens": 0, **data},
        }
        prepare(project.change())
        return project

    rng = random.Random(0)
    rows = [{"id": f"doc{n}", "text": "".join(rng.choices("abcdé数 \n", k=80)).strip()} for n in range(40)]
    files = str(write_jsonl(tmp_path / "code.jsonl", rows))
    other = prepared({"web": {"files": files, "steps": [{"fim": {"share": 0.8, "tokens": list(sentinels)}}]}})
    if kind == "prepared twice":
        other = prepared({"web": {"prepared": str(other.work / "data/web")}})
    source = {"prepared": str(other.work / "data/web")}
    if kind == "indexed":
        build = dataset(other)
        source = {"indexed": [str(build.open_shard(prefix).prefix) for prefix in build.manifest.train]}
    copies = {"files": str(write_jsonl(tmp_path / "copies.jsonl", rows[:30]))}
    project = prepared({"copies": copies, "web": source | {"dedup": "exact"}}, dedup_across=["copies", "web"])
    assert dataset(project).manifest.documents_kept == 10
    shown = project.json("show", "web", "--dropped", "--count", 40)
    assert sorted(document["text"] for document in shown) == sorted(row["text"] for row in rows[:30])
