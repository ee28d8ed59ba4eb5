"""Mixtures of experts train as transformers and OLMo-core do, in every layout."""

import copy
import json
import shutil
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.shards.indexed_dataset import ShardWriter
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from tests.midtrain.test_interruptions import stop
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
from tests.support.models import read_whole, save_awkward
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
# With seed 0, two of a Qwen token's router logits are 7e-6 apart at step 2, and rounding picks its last expert.
SEEDS_WITHOUT_TIES = {"olmoe": 0, "qwen3_moe": 1}
VIRTUAL = {"pipeline": 2, "virtual": 2}
SETTINGS = [
    *((ranks, {"parallel": parallel}) for ranks, parallel in LAYOUTS),
    (1, {"recompute": True}),
    (2, {"parallel": {"pipeline": 2, "layers": [3, 1]}}),
    (2, {"parallel": VIRTUAL | {"layers": [0, 2, 1, 1]}}),
    (2, {"parallel": {"tensor": 2, "expert": 2}, "recompute": ["moe", "layernorm"]}),
    (4, {"parallel": VIRTUAL | {"expert": 2}, "megatron": {"align_param_gather": True}}),
    (4, {"parallel": VIRTUAL | {"tensor": 2, "expert": 2}, "recompute": True}),
]
IN_CI = [("olmoe", 2, {"parallel": {"tensor": 2, "expert": 2}})]
LAYOUT_CASES = [
    pytest.param(*case, marks=pytest.mark.slow if case in IN_CI else pytest.mark.exhaustive, id=str(case))
    for case in ((family, *settings) for settings in SETTINGS for family in MOE_FAMILIES)
]


def assert_close(actual, expected):
    print(f"largest difference: {np.abs(np.subtract(actual, expected)).max():.1e}")
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def new_moe(tmp_path_factory, pools):
    base = cache(lambda family, seed: save_awkward(tmp_path_factory.mktemp(family), family, seed))
    return lambda family, seed=0: Project(tmp_path_factory.mktemp("project"), base(family, seed), pools)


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
def stopped(new_moe):
    """A function that gives a family's run after some steps: on one rank, or with its experts on two."""

    @cache
    def run(family, steps, expert):
        train = PADDED | {"router": STRONG, "parallel": {"expert": expert}}
        return stop(
            new_moe(family, SEEDS_WITHOUT_TIES[family]).change(train=train, stages=EXTENDED), steps, ranks=expert
        )

    return run


@pytest.mark.parametrize(("family", "ranks", "train"), LAYOUT_CASES)
def test_a_layout_resumes_another_and_matches_one_rank(stopped, tmp_path, family, ranks, train):
    project = copy.copy(stopped(family, 1, 2))
    project.work = shutil.copytree(project.work, tmp_path / "work", symlinks=True)
    project.change(train={"parallel": None}).change(workdir=str(project.work), train={"micro_batch": 2} | train)
    first_step = project.metrics()
    stop(project, 3, ranks=ranks)
    expected = stopped(family, 3, 1)
    assert project.metrics()[:1] == first_step
    assert_close(curve(project), curve(expected))
    for row, expected_row in zip(project.metrics(), expected.metrics(), strict=True):
        assert row["router"]["load_entropy"] == expected_row["router"]["load_entropy"]
    ours, theirs = (open_reader(open_checkpoint(each.stage() / "checkpoints/step-3")) for each in (project, expected))
    for name, kind in product(ours.shapes, ("param", "exp_avg")):
        assert (read_whole(ours, name, kind) - read_whole(theirs, name, kind)).abs().mean() < 1e-6, (name, kind)
