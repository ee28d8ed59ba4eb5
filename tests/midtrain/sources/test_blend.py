from collections import Counter

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list

from midtrain_common.errors import MidtrainError
from tests.support.corpus import FIRST_TAG, tagged_documents, words, write_documents, write_jsonl


def read_by_megatron(arguments):
    """Each shard's weight and documents, as stock Megatron parses and reads them."""
    prefixes, weights = get_blend_from_list(arguments)
    return [
        (weight, [row.tolist() for row in IndexedDataset(prefix)])
        for prefix, weight in zip(prefixes, weights, strict=True)
    ]


def shares_by_tag(shards):
    shares = Counter()
    for weight, documents in shards:
        shares[documents[0][0] - FIRST_TAG] += weight
    return shares


def test_megatron_reads_the_stages_shares_and_no_scored_text(project, monkeypatch):
    monkeypatch.setattr("data_prep.read.tasks.TASK_BYTES", 8_000)
    leaked = next(document for document in project.documents["web"] if len(document) > 50)
    benchmark = write_jsonl(project.folder / "test.jsonl", [{"question": words(leaked)}])
    project.change(
        data={"holdout_tokens": 300, "decontaminate": [{"name": "test", "files": str(benchmark)}]},
        sources={"math": {"bucket": "skills"}, "code": {"bucket": "skills"}},
    )
    project.recipe["stages"]["anneal"]["mix"] = {"web": 7, "skills": 3}
    project.command("prepare", "--procs", 1)
    shards = read_by_megatron(project.command("sources", "--blend", "anneal").split())
    registry = project.json("sources")
    math_part = registry["math"]["train_tokens"] / (registry["math"]["train_tokens"] + registry["code"]["train_tokens"])
    assert shares_by_tag(shards) == pytest.approx({0: 0.7, 1: 0.3 * math_part, 2: 0.3 * (1 - math_part)})
    web = [(weight, documents) for weight, documents in shards if documents[0][0] == FIRST_TAG]
    tokens = np.array([sum(map(len, documents)) for _, documents in web])
    assert len(web) > 1 and tokens.sum() == registry["web"]["train_tokens"] < registry["web"]["tokens"]
    assert [weight for weight, _ in web] == pytest.approx(0.7 * tokens / tokens.sum())
    assert leaked not in [document[:-1] for _, documents in web for document in documents]


def test_moving_weights_give_their_mean_and_what_is_lost_is_said(project):
    rows = [{"question": words(ids[:3]), "text": words(ids)} for ids in project.documents["math"]]
    math = {"files": str(write_jsonl(project.folder / "qa.jsonl", rows)), "prompt": "{question} "}
    project.change(sources={"math": math}, train={"mask_prompts": True})
    project.recipe["stages"]["anneal"]["mix"] = {"0%": {"web": 1}, "50%": {"web": 1, "math": 1}}
    project.command("prepare", "--procs", 1)
    blend = project.json("sources", "--blend", "anneal")
    assert shares_by_tag(read_by_megatron(blend["data_path"])) == pytest.approx({0: 0.625, 1: 0.375})
    remarks = " ".join(blend["remarks"])
    assert "weights move" in remarks and "train on the prompts of math" in remarks


def test_there_is_no_blend_of_shards_that_hold_skipped_documents(new_project):
    first = new_project()
    first.command("prepare", "--procs", 1)
    prefixes = first.json("sources", "--blend", "anneal")["data_path"][1::2]
    second = new_project()
    second.recipe["sources"]["web"] = {"indexed": [prefix for prefix in prefixes if "/data/web/" in prefix]}
    second.command("prepare", "--procs", 1)
    assert shares_by_tag(read_by_megatron(second.command("sources", "--blend", "anneal").split()))[0] == 0.5
    second.change(data={"holdout_tokens": 100}).command("prepare", "--procs", 1)
    with pytest.raises(MidtrainError, match=r"sources\.web: .* Megatron would train on them"):
        second.command("sources", "--blend", "anneal")


def test_there_is_no_blend_until_a_new_benchmark_has_been_searched_for(project):
    project.command("prepare", "--procs", 1)
    benchmark = write_documents(project.folder / "test.jsonl", tagged_documents(0, 5))
    project.change(data={"decontaminate": [{"name": "test", "files": str(benchmark), "question": "{text}"}]})
    with pytest.raises(MidtrainError, match="midtrain prepare"):
        project.command("sources", "--blend", "anneal")
