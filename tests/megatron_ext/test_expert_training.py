"""Mixtures of experts train as transformers and OLMo-core do, in every layout."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.shards.indexed_dataset import ShardWriter
from midtrain_common.errors import Stopped
from tests.support.experts import (
    LOGGED,
    MOE_FAMILIES,
    NUM_EXPERTS,
    TOP_K,
    curve,
    farthest_weights,
    plain_loop,
    sequences_of,
)
from tests.support.models import load, save_awkward
from tests.support.project import Project
from tests.support.shared import ORACLE, TESTS

OLMOE_ORACLE = TESTS / "fixtures" / "olmoe-tiny"
# Best fit leaves uneven padding. At these coefficients, a wrong share of either loss shows in the gradient's norm.
PADDED = {"seq_len": 64, "batch_tokens": 512, "packing": "best_fit"}
STRONG = {"balance_loss": 1.0, "z_loss": 0.05}
EXTENDED = {"anneal": {"tokens": 4 * 512, "rope": {"type": "yarn", "factor": 2}}}
LAYOUTS = [
    *((2, {key: 2}) for key in ("tensor", "pipeline", "context", "expert")),
    (2, {}),
    (2, {"tensor": 2, "expert": 2}),
    (2, {"context": 2, "expert": 2}),
    *((4, {key: 2}) for key in ("tensor", "pipeline", "context", "expert")),
    *((4, {key: 4}) for key in ("pipeline", "context", "expert")),
    (4, {}),
    *((4, {key: 2, "expert": 2}) for key in ("tensor", "pipeline", "context")),
    (4, {"tensor": 2, "expert": 4}),
    (4, {"tensor": 2, "pipeline": 2}),
    (4, {"tensor": 2, "pipeline": 2, "expert": 2}),
    (4, {"tensor": 2, "context": 2}),
    (4, {"tensor": 2, "context": 2, "expert": 4}),
    (4, {"pipeline": 2, "context": 2, "expert": 2}),
]
SAMPLED_LAYOUTS = [("olmoe", 2, {"tensor": 2, "expert": 2}), ("qwen3_moe", 2, {"expert": 2})]


def sampled(case, samples):
    return pytest.param(*case, marks=pytest.mark.slow if case in samples else pytest.mark.exhaustive, id=str(case))


def assert_close(actual, expected):
    print(f"largest difference: {np.abs(np.subtract(actual, expected)).max():.1e}")
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def new_moe(tmp_path_factory, pools):
    base = cache(lambda family: save_awkward(tmp_path_factory.mktemp(family), family))
    return lambda family: Project(tmp_path_factory.mktemp("project"), base(family), pools)


@pytest.mark.parametrize(
    ("family", "router", "losses"),
    [
        pytest.param("olmoe", {}, (0.01, 0.001, "sequence"), marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", {}, (0.001 * TOP_K, 0, "batch"), marks=pytest.mark.exhaustive),
        pytest.param("olmoe", STRONG, (1.0, 0.05, "sequence"), marks=pytest.mark.slow),
        pytest.param("qwen3_moe", STRONG, (1.0, 0.05, "batch"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ten_padded_steps_match_a_plain_loop(new_moe, family, router, losses):
    train = {"packing": "best_fit", "micro_batch": 2, "router": router}
    project = new_moe(family).change(train=train, stages={"anneal": {"tokens": 1280}})
    project.run()
    assert sum(len(document) for documents in sequences_of(project, 10) for document in documents) < 128
    model, expected, logits = plain_loop(project, 10, *losses)
    assert_close(curve(project), expected)
    assert farthest_weights(project.stage() / "hf", model) < 1e-6

    logged = project.metrics()[-1]["router"]
    counts = torch.nn.functional.one_hot(logits.topk(TOP_K).indices, NUM_EXPERTS).sum((1, 2)).double()
    loads = counts / counts.mean(1, keepdim=True)
    assert logged["max_load"] == pytest.approx(loads.amax(1).tolist(), abs=1e-4)
    assert logged["min_load"] == pytest.approx(loads.amin(1).tolist(), abs=1e-4)
    experts_in_use = torch.distributions.Categorical(counts).perplexity()
    assert TOP_K * (NUM_EXPERTS / TOP_K) ** np.array(logged["load_entropy"]) == pytest.approx(experts_in_use, rel=1e-3)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean(1)
    assert logged["token_entropy"] == pytest.approx(entropy.tolist(), abs=2e-4)
    board = EventAccumulator(str(project.stage() / "tensorboard")).Reload()
    assert board.Scalars("router/max_load/3")[-1].value == pytest.approx(logged["max_load"][3])
    assert board.Scalars("balance_loss")[-1].value == pytest.approx(expected[-2], abs=1e-4)


@pytest.mark.parametrize(
    ("balance_over", "ranks", "train"),
    [
        ("sequence", 1, {"micro_batch": 2}),
        ("batch", 2, {"parallel": {"expert": 2}}),
        pytest.param("batch", 1, {"micro_batch": 4}, marks=pytest.mark.slow),
        pytest.param("sequence", 4, {"parallel": {"tensor": 2, "expert": 2}}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_olmo_cores_own_curves(tmp_path, pools, balance_over, ranks, train):
    writer = ShardWriter(tmp_path / "batch", np.dtype("uint16"))
    for ids in json.loads((ORACLE / "batch.json").read_text())["input_ids"]:
        writer.add(ids)
    writer.close()
    project = Project(tmp_path, OLMOE_ORACLE / "hf", pools).change(
        tokenizer=str(ORACLE / "hf"),
        sources={"batch": {"indexed": str(tmp_path / "batch"), "max_epochs": 10}},
        train=train | {"router": {"balance_over": balance_over}},
        stages={"anneal": {"tokens": 1280, "mix": {"batch": 1}}},
    )
    project.run(ranks=ranks)
    expected = json.loads((OLMOE_ORACLE / "expected.json").read_text())[balance_over]
    assert_close(curve(project), [row[key] for row in expected for key in LOGGED])
    for row, expected_row in zip(project.metrics(), expected, strict=True):
        for key in ("balance_loss", "router_z_loss", "z_loss", "lr"):
            assert row[key] == pytest.approx(expected_row[key], rel=1e-5)
        assert row["router"]["max_load"] == pytest.approx(expected_row["max_load"], abs=1e-4)


@pytest.fixture(scope="module")
def one_rank(new_moe):
    """A function that gives a family's unbroken run on one rank, with one sequence in a micro-batch."""

    @cache
    def run(family):
        (project := new_moe(family).change(train=PADDED | {"router": STRONG}, stages=EXTENDED)).run()
        return project

    return run


def assert_same_run(project, expected):
    assert_close(curve(project), curve(expected))
    for row, expected_row in zip(project.metrics(), expected.metrics(), strict=True):
        assert row["router"]["load_entropy"] == expected_row["router"]["load_entropy"]
    assert farthest_weights(project.stage() / "hf", load(expected.stage() / "hf")) < 1e-6


@pytest.mark.parametrize(
    ("family", "ranks", "parallel"),
    [sampled((family, *layout), SAMPLED_LAYOUTS) for family in MOE_FAMILIES for layout in LAYOUTS],
)
def test_a_layout_matches_one_rank_and_resumes_from_and_in_another(new_moe, one_rank, family, ranks, parallel):
    """Step 1 is taken with experts on two ranks, steps 2 and 3 in the layout, and step 4 on one rank."""
    project = new_moe(family).change(train=PADDED | {"router": STRONG, "micro_batch": 2}, stages=EXTENDED)
    for stop_after, count, layout in ((1, 2, {"expert": 2}), (3, ranks, parallel)):
        with pytest.raises(Stopped, match=f"step {stop_after} saved"):
            project.change(train={"parallel": None}).change(train={"parallel": layout})
            project.run(ranks=count, stop_after=stop_after)
    assert "resuming from step 3" in project.change(train={"parallel": None, "recompute": True}).run()
    assert_same_run(project, one_rank(family))
