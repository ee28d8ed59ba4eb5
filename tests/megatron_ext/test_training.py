import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.shards.indexed_dataset import ShardWriter
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.ops.skip_step import SpikeGuard
from midtrain_common.errors import MidtrainError, Stopped
from recipes.schema.training import SkipStep
from tests.support.corpus import write_documents
from tests.support.models import FAMILIES, load, mean_loss, read_whole, save_awkward
from tests.support.shared import ORACLE

LAYOUTS_ON_TWO = [{}, {"tensor": 2}, {"tensor": 2, "sequence": False}, {"pipeline": 2}, {"context": 2}]
LAYOUTS_ON_FOUR = [
    *({key: 2} for key in ("tensor", "pipeline", "context")),
    {},
    {"pipeline": 4},
    {"context": 4},
    {"tensor": 2, "pipeline": 2},
    {"tensor": 2, "pipeline": 2, "sequence": False},
    {"tensor": 2, "context": 2},
    {"pipeline": 2, "context": 2},
]
# Llama has the tied head, and OLMo 3 the window and the norms, so the quick suite takes those two.
QUICK_AND_SLOW_FAMILIES = [
    pytest.param(family, marks=() if family in ("llama", "olmo3") else pytest.mark.slow) for family in FAMILIES
]
ORACLE_LAYOUTS = [
    *[(1, {}), (2, {"tensor": 2}), (2, {"pipeline": 2})],
    pytest.param(4, {"tensor": 2, "pipeline": 2}, marks=pytest.mark.slow),
]
# Best fit at this length leaves uneven padding, and YaRN, the window and the masks are all on.
UNEVEN = {"seq_len": 64, "batch_tokens": 512, "packing": "best_fit", "z_loss": 1e-3}
EXTENDED = {"anneal": {"tokens": 1536, "rope": {"type": "yarn", "factor": 2}}}


def plain_loop(project, steps, z_loss_coeff, spared=("embed_tokens",)):
    """Trains transformers with torch's AdamW on the documents that `explain` names. Returns the model and curve."""
    model = load(project.recipe["base"])
    curve = []
    groups = [
        {"params": [p], "weight_decay": 0.1 * all(s not in name for s in spared)}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        entropy, objective = mean_loss(model, project.pieces(step), z_loss_coeff)
        objective.backward()
        curve += [entropy.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (1 - step / steps)
        optimizer.step()
    return model, curve


def assert_same_weights(folder, model, tolerance):
    exported = load_file(folder / "model.safetensors")
    assert exported.keys() == dict(model.named_parameters()).keys()
    assert max((exported[name] - p).abs().mean().item() for name, p in model.named_parameters()) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_training_matches_a_plain_loop_on_what_explain_names(new_project, family):
    project = new_project(family).change(train={"z_loss": 1e-2, "micro_batch": 2})
    project.run()
    model, curve = plain_loop(project, 4, 1e-2)
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    assert_same_weights(project.stage() / "hf", model, 1e-6)


def test_other_decay_groups_and_recomputation(project):
    project.change(train={"optimizer": {"no_decay": ["norms", "head"]}, "recompute": True}).run()
    assert_same_weights(project.stage() / "hf", plain_loop(project, 4, 1e-5, ("norm", "lm_head"))[0], 1e-6)


def test_without_masks_a_sequence_is_one_text(project):
    project.change(train={"mask_documents": False}).run()
    tokens = np.concatenate(project.pieces(1)).reshape(4, 32)
    assert project.metrics()[0]["loss"] == pytest.approx(
        mean_loss(load(project.recipe["base"]), tokens)[0].item(), abs=1e-4
    )


@pytest.fixture(scope="module")
def one_rank_curves():
    return {}


def check_layout(new_project, curves, family, ranks, parallel):
    if family not in curves:
        (single := new_project(family).change(train=UNEVEN, stages=EXTENDED)).run()
        curves[family] = single.curve(), load(single.stage() / "hf")
    project = new_project(family).change(train=UNEVEN | {"parallel": parallel, "micro_batch": 2}, stages=EXTENDED)
    project.run(ranks=ranks)
    assert project.curve() == pytest.approx(curves[family][0], abs=1e-4)
    assert_same_weights(project.stage() / "hf", curves[family][1], 1e-6)


@pytest.mark.parametrize("parallel", LAYOUTS_ON_TWO, ids=str)
@pytest.mark.parametrize("family", QUICK_AND_SLOW_FAMILIES)
def test_two_ranks_match_one(new_project, one_rank_curves, family, parallel):
    check_layout(new_project, one_rank_curves, family, 2, parallel)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", LAYOUTS_ON_FOUR, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_four_ranks_match_one(new_project, one_rank_curves, family, parallel):
    check_layout(new_project, one_rank_curves, family, 4, parallel)


@pytest.mark.parametrize(("ranks", "parallel"), ORACLE_LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("run", "folder", "state"),
    [
        ("adam_kept", "checkpoint/step8", None),
        ("adam_fresh", "checkpoint/step8", "fresh"),
        ("adam_fresh_unpadded", "hf", None),
    ],
)
def test_olmo_cores_own_curves(project, ranks, parallel, run, folder, state):
    writer = ShardWriter(project.folder / "batch", np.dtype("uint16"))
    for ids in json.loads((ORACLE / "batch.json").read_text())["input_ids"]:
        writer.add(ids)
    writer.close()
    project.change(
        base=str(ORACLE / folder),
        tokenizer=str(ORACLE / "hf"),
        sources={"batch": {"indexed": str(project.folder / "batch"), "max_epochs": 10}},
        train={"parallel": parallel, "optimizer": {"state": state, "skip_step": True}},
        stages={"anneal": {"tokens": 1280, "mix": {"batch": 1}}},
    ).run(ranks=ranks)
    expected = json.loads((ORACLE / "expected.json").read_text())[run]["steps"]
    assert project.curve() == pytest.approx(
        [row[key] for row in expected for key in ("cross_entropy", "grad_norm")], abs=1e-4
    )
    for key in ("z_loss", "lr"):
        assert [row[key] for row in project.metrics()] == pytest.approx([row[key] for row in expected], rel=1e-4)
    assert open_reader(open_checkpoint(project.stage() / "checkpoints/step-10")).adam_step == expected[-1]["adam_step"]


def test_bf16_at_no_learning_rate_leaves_the_weights_bit_equal(project, tmp_path):
    base = save_awkward(tmp_path / "base", "olmo3", dtype=torch.bfloat16)
    project.change(base=str(base), train={"precision": "bf16", "lr": {"peak": 0}}).run(ranks=2)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, project.stage() / "hf"))
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert project.metrics()[3]["loss"] == pytest.approx(mean_loss(load(base), project.pieces(4))[0].item(), abs=0.02)


def test_a_filtered_sequence_stays_in_the_divisor(project):
    write_documents(project.folder / "math.jsonl", [[7] * 31] * 20)
    project.change(train={"instance_filter": {"repeats": 16}}).run()
    project.documents["math"] = [[7] * 31] * 20
    unmasked = [piece for piece in project.pieces(1) if piece[0] != 7]
    counted = sum(len(piece) - 1 for piece in unmasked)
    expected = mean_loss(load(project.recipe["base"]), unmasked)[0].item() * counted / (counted + 64)
    assert (project.metrics()[0]["loss"], project.metrics()[0]["filtered_tokens"]) == (
        pytest.approx(expected, abs=1e-4),
        64,
    )


def test_the_spike_rule():
    def skips(guard, loss, grad_norm):
        thresholds = guard.thresholds()
        guard.record(loss, grad_norm)
        return loss > thresholds.loss or grad_norm > thresholds.grad_norm

    guard = SpikeGuard(SkipStep())
    steady = [(1 + n % 2 / 10, 1 + n % 2 / 10) for n in range(200)]
    assert not any(skips(guard, *pair) for pair in [*steady[:61], (9, 9), *steady])
    assert not skips(guard, 1.34, 1) and skips(guard, 1, 1.37) and skips(guard, 1.45, 1)
    assert not skips(guard, 0.1, 0.1)
    early = SpikeGuard(SkipStep(), steady[:63])
    assert skips(early, 9, 1) and list(early.history)[-1] == [9, 1]


def test_a_skipped_step_changes_nothing(project):
    settings = {
        "optimizer": {"skip_step": {"window": 8}},
        "precision": "bf16",
        "save_every": "1 step",
        "lr": {"decay": "constant"},
    }
    project.change(train=settings, stages={"anneal": {"tokens": 128 * 6}}).run(fault=("spike", 5))
    assert [row["skipped"] for row in project.metrics()] == [False] * 5 + [True]
    before, after = (open_reader(open_checkpoint(project.stage() / f"checkpoints/step-{n}")) for n in (5, 6))
    assert before.adam_step == after.adam_step == 5
    for kind in ("param", "exp_avg", "exp_avg_sq"):
        assert all(torch.equal(read_whole(before, name, kind), read_whole(after, name, kind)) for name in before.shapes)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(project):
    project.change(train={"save_every": "2 steps"})
    with pytest.raises(MidtrainError, match=r"at step 4 the loss is nan.*checkpoint of step 2 is kept"):
        project.run(fault=("nan", 3))
    assert (os.listdir(project.stage() / "checkpoints"), len(project.metrics())) == (["step-2"], 3)


def test_a_callback_sees_each_step_and_save_and_is_closed_after_a_stop(project):
    with pytest.raises(Stopped):
        project.change(train={"save_every": "2 steps"}).run(stop_after=3, fault="log calls")
    calls = (project.stage() / "calls.txt").read_text().splitlines()
    assert calls == ["step 1", "step 2", "save 2", "step 3", "save 3", "close"]


def test_logs_hold_the_loss_of_each_source(project):
    project.run()
    first = project.metrics()[0]
    model = load(project.recipe["base"])
    assert first["sequences"] == {"math": 2, "web": 2}
    math_sequences = project.json("explain", "anneal", "--step", 1)["sequences"][:2]
    math = project.pieces(1)[: sum(len(sequence["documents"]) for sequence in math_sequences)]
    assert first["loss_by_source"]["math"] == pytest.approx(mean_loss(model, math)[0].item(), abs=1e-4)
    board = EventAccumulator(str(project.stage() / "tensorboard")).Reload()
    logged = [event.value for event in board.Scalars("loss_by_source/web")]
    assert logged == pytest.approx([row["loss_by_source"]["web"] for row in project.metrics()])
