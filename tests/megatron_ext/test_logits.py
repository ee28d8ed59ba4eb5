import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.ops.reference import reference_logits
from recipes.schema.rope import Rope
from tests.support.models import FAMILIES, load, logits_alone, read_whole, save_awkward
from tests.support.shared import ORACLE

ROPES = {
    "raised base": {"theta": 8e6},
    "linear": {"type": "linear", "factor": 4},
    "yarn": {"type": "yarn", "factor": 4},
    "odd yarn": {"type": "yarn", "factor": 3, "attention_factor": 1.4, "original_length": 24, "beta_fast": 3},
    "llama3": {"type": "llama3", "factor": 32},
    "longrope": {
        "type": "longrope",
        "factor": 4,
        "long_factor": [1, 1.2, 1.5, 2, 3, 3.5, 4, 4.2],
        "short_factor": [1.1] * 8,
    },
}


def documents(*lengths):
    return [np.random.default_rng(length).integers(0, 1003, length) for length in lengths]


def farthest(ours, theirs):
    return np.abs(np.asarray(ours) - np.asarray(theirs)).max()


def exported_with(checkpoint, rope, folder):
    weights = open_reader(checkpoint)
    weights.architecture = checkpoint.architecture.with_rope(Rope(**rope), 100)
    export(weights, folder, "fp32", None, {})
    return weights.architecture


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_match_transformers_on_each_alone(pools, awkward, family):
    packed = documents(1, 7, 13, 31)
    checkpoint = open_checkpoint(awkward[family])
    expected = logits_alone(load(awkward[family]), packed)
    assert farthest(pools[1].call("logits", checkpoint, packed), expected) < 1e-4
    tensors = {name: read_whole(open_reader(checkpoint), name) for name in checkpoint.architecture.shapes()}
    assert (
        farthest(reference_logits(checkpoint.architecture, tensors, torch.from_numpy(packed[-1])), expected[-31:])
        < 1e-4
    )


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_other_numbers_of_key_heads(pools, tmp_path, kv_heads):
    save_awkward(tmp_path, "olmo2", num_key_value_heads=kv_heads)
    actual = pools[1].call("logits", open_checkpoint(tmp_path), documents(20))
    assert farthest(actual, logits_alone(load(tmp_path), documents(20))) < 1e-4


@pytest.mark.parametrize("window", [8, 257, 300])
def test_a_window_across_blocks_of_queries(pools, tmp_path, window):
    save_awkward(tmp_path, "olmo3", sliding_window=window, num_hidden_layers=2)
    actual = pools[1].call("logits", open_checkpoint(tmp_path), documents(900))
    assert farthest(actual, logits_alone(load(tmp_path), documents(900))) < 1e-4


@pytest.mark.parametrize(("family", "layers"), [*((family, "full") for family in FAMILIES), ("olmo3", "all")])
@pytest.mark.parametrize("rope", ROPES)
def test_each_rope_matches_transformers_on_the_export(pools, awkward, tmp_path, family, layers, rope):
    checkpoint = open_checkpoint(awkward[family])
    packed = documents(100, 20)
    architecture = exported_with(checkpoint, ROPES[rope] | {"layers": layers}, tmp_path / "hf")
    actual = pools[1].call("logits", checkpoint, packed, architecture)
    assert farthest(actual, logits_alone(load(tmp_path / "hf"), packed)) < 1e-4
    assert farthest(actual, logits_alone(load(awkward[family]), packed)) > 0.01
    assert open_checkpoint(tmp_path / "hf").architecture == architecture


@pytest.mark.parametrize("folder", ["hf", "checkpoint/step8"])
def test_the_oracle(pools, folder):
    checkpoint = open_checkpoint(ORACLE / folder)

    def error(packed, expected, rope=None):
        architecture = checkpoint.architecture.with_rope(Rope(type="yarn", **rope), 64) if rope else None
        actual = pools[1].call("logits", checkpoint, packed, architecture)
        expected = expected.reshape(-1, 1024)[:, : actual.shape[1]]
        return farthest(actual[-len(expected) :], expected)

    batch = np.array(json.loads((ORACLE / "batch.json").read_text())["input_ids"])
    plain, yarn, split = (load_file(ORACLE / f"logits{kind}.safetensors") for kind in ("", "-yarn", "-documents"))
    assert error(list(batch), plain["logits"]) < 1e-4
    assert error(list(yarn["input_ids"]), yarn["logits"], {"factor": 4, "original_length": 16}) < 1e-4
    assert (
        error(
            list(yarn["input_ids"]), yarn["logits_factor8_original8192_last8"], {"factor": 8, "original_length": 8192}
        )
        < 1e-4
    )
    assert error(np.split(split["input_ids"][0], np.cumsum(split["doc_lens"])[:-1]), split["logits"]) < 1e-4
