"""DPO's loss and every parameter's gradient against TRL's DPOTrainer, which gets the same texts and tokenizes them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from data_prep.loader.data_loader import DataLoaderConfig
from data_prep.loader.pairs import PairLoader
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.job_specs import DpoSpec, TrainJob
from recipes.loading.loader import parse_stage
from tests.support.corpus import build
from tests.support.models import load
from tests.support.pairs import pair_rows, pair_source
from tests.support.shared import TESTS

pytestmark = pytest.mark.slow
TRL = Path(os.environ.get("MIDTRAIN_READERS", TESTS.parent / ".readers")) / "trl"
ROWS = {row["id"]: row for row in pair_rows(10)}
STEPS = 2


def loader_config(build_folder, **settings):
    stage = {"dpo": {"data": "pairs", "batch_pairs": 5, "pairs": 5 * STEPS}, **settings}
    train = {"seq_len": 32, "precision": "fp32", "micro_batch": 1, "optimizer": {"clip": 0}}
    settings = parse_stage("prefer", stage, train).run_settings("base")
    return DataLoaderConfig(settings, 0, {0: list(settings.mix)}, {"pairs": build_folder}, {})


@pytest.fixture(scope="module")
def trl(tmp_path_factory, awkward, tokenizer):
    """A folder with the pairs, a policy that differs from the reference, and TRL's results for each step."""
    if not TRL.is_dir():
        pytest.skip("needs `make readers`")
    folder = tmp_path_factory.mktemp("trl")
    policy = load(awkward["olmo3"])
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    policy.save_pretrained(folder / "policy")
    dataset = build(folder / "data", tokenizer, **pair_source(folder / "pairs.jsonl", ROWS.values()))
    loader = PairLoader(loader_config(dataset.folder))
    rows = [[ROWS[pair.id] for pair in loader.pairs(step)] for step in range(1, STEPS + 1)]
    batches = [[row | {"prompt": f"{row['prompt']} "} for row in batch] for batch in rows]
    request = {"policy": str(folder / "policy"), "reference": str(awkward["olmo3"]), "batches": batches}
    (folder / "request.json").write_text(json.dumps(request))
    program = [sys.executable, TESTS / "readers" / "trl_dpo.py", folder]
    subprocess.run(program, env=os.environ | {"PYTHONPATH": str(TRL), "HF_HUB_OFFLINE": "1"}, check=True)
    return folder, dataset.folder


@pytest.fixture
def errors(trl, pools, awkward, tmp_path):
    """Returns the largest error of a step's loss, and the largest relative error of a parameter shard's gradient."""
    folder, build_folder = trl

    def errors(ranks, fault=None, **settings):
        expected = [dict(np.load(folder / f"step-{step}.npz")) for step in range(1, STEPS + 1)]
        losses = [float(arrays.pop("loss")) for arrays in expected]
        assert all(abs(loss - np.log(2)) > 0.05 for loss in losses), "the policy must differ from the reference"
        parent = open_checkpoint(awkward["olmo3"])
        config = loader_config(build_folder, **settings)
        fields = ("prefer", tmp_path, parent, parent.architecture, False, config, frozenset(), None, {"ancestors": []})
        job = TrainJob(*fields, objective=DpoSpec(5.0, tmp_path / "figures.json"))
        steps = pools[ranks].call("dpo_side:losses_and_grads", job, open_checkpoint(folder / "policy"), expected, fault)
        grads = [(ours, theirs) for _, shards in steps for _, ours, theirs in shards]
        assert sum(len(theirs) for _, theirs in grads) >= STEPS * parent.architecture.parameters
        loss_error = max(abs(ours - theirs) for (ours, _), theirs in zip(steps, losses, strict=True))
        grad_error = max(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in grads)
        print(f"loss error {loss_error:.2g}, gradient error {grad_error:.2g}")
        return loss_error, grad_error

    return errors


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (2, {"micro_batch": 2}),
        *((2, {"parallel": {key: 2}}) for key in ("tensor", "pipeline", "context")),
    ],
    ids=str,
)
def test_loss_and_gradients_match_trl(errors, ranks, settings):
    assert max(errors(ranks, **settings)) < 1e-4


@pytest.mark.parametrize(
    "fault", ["no reference", "constant weights", "weights not divided by lengths", "no end token"]
)
def test_a_wrong_loss_does_not_match(errors, fault):
    assert max(errors(1, fault)) > 1e-2
