"""Olmo Hybrid through the commands and stages that follow training."""

import json

import pytest
import torch

from data_prep.shards.dataset import TokenizedDataset
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.curves.eval_rows import read_eval_rows
from tests.midtrain import test_experiments
from tests.support.hybrid import save_awkward_hybrid
from tests.support.models import load, mean_loss, read_whole
from tests.support.project import Project

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def project(tmp_path, pools):
    return Project(tmp_path / "project", save_awkward_hybrid(tmp_path / "base"), pools)


def test_a_soup_with_moments_is_extended_without_rope_and_scored_along_the_way(project):
    long = {"from": "merged", "tokens": 384, "seq_len": 64, "rope": {"type": "none"}, "mix": {"web": 1}}
    long |= {"optimizer": {"state": "keep"}, "eval_every": "2 steps", "save_every": "2 steps"}
    stages = {"anneal": {"seeds": [1, 2], "tokens": 256}, "merged": {"soup": ["anneal"]}, "long": long}
    project.change(stages=stages, data={"holdout_tokens": 100}).run()

    def reader(stage, step):
        return open_reader(open_checkpoint(project.stage(stage) / f"checkpoints/step-{step}"))

    soup, ingredients = reader("merged", 0), [reader(f"anneal-seed{seed}", 2) for seed in (1, 2)]
    for name in soup.shapes:
        mean = torch.stack([read_whole(ingredient, name).double() for ingredient in ingredients]).mean(0)
        assert torch.equal(read_whole(soup, name), mean.float())
        for kind in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(read_whole(soup, name, kind), read_whole(ingredients[0], name, kind))
    assert reader("long", 3).adam_step == 5
    model = load(project.stage("long") / "hf")
    assert (model.model.rotary_emb, model.config.max_position_embeddings) == (None, 64)
    held_out = [ids.astype(int) for ids in TokenizedDataset(project.work / "data" / "web").held_out()]
    # Scoring cuts documents to the shortest stage's length.
    pieces = [ids[start : start + 32] for ids in held_out for start in range(0, len(ids), 32)]
    expected = pytest.approx(mean_loss(model, pieces)[0].item(), abs=1e-4)
    assert json.loads((project.stage("long") / "evals.json").read_text())["heldout_loss"]["web"] == expected
    # The rate of the third and last step is zero.
    assert (
        next(row for row in read_eval_rows(project.stage("long")) if row["step"] == 2)["heldout_loss"]["web"]
        == expected
    )


def test_an_sft_probe_and_its_gradient_cosine(project):
    lab = test_experiments.with_candidates(project)
    test_experiments.test_an_sft_probe_masks_prompts_and_is_the_same_for_every_model(lab, ranks=1)


def test_the_doctor_finds_the_loss_that_transformers_does(project):
    printed = project.command("doctor")
    assert "Gated DeltaNet runs" in printed and "in transformers" in printed
