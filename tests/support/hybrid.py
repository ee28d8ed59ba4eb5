"""Tiny Olmo Hybrid models: an awkward one from transformers, and a checkpoint from OLMo-core's trainer."""

import json
import tarfile

import numpy as np
import torch

from data_prep.shards.indexed_dataset import ShardWriter
from tests.support.corpus import write_word_tokenizer
from tests.support.models import load, save_awkward
from tests.support.shared import TESTS

AWKWARD = {
    "num_key_value_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}


def save_sensitive_hybrid(folder, **changes):
    """Its heads forget at rates from within a token to hardly at all, so that a wrong state shows.

    Its recurrent branches outweigh the embedding, and it magnifies rounding: see test_sensitive_models.py.
    """
    model = load(save_awkward(folder, "olmo_hybrid", **AWKWARD | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):
                parameter.add_(torch.linspace(-9, 0, len(parameter)))
    model.save_pretrained(folder)
    return folder


def save_awkward_hybrid(folder, **changes):
    """The same with recurrent branches that are weaker than the embedding, so that two runs in fp32 stay together."""
    model = load(save_sensitive_hybrid(folder, **changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("embed_tokens.weight"):
                parameter.mul_(6)
            if name.endswith("linear_attn.o_proj.weight"):
                parameter.mul_(0.2)
    model.save_pretrained(folder)
    return folder


def unpack_olmo_core_run(folder, name="tiny"):
    """Unpacks one of the archives that tests/fixtures/make_olmo_hybrid.py made."""
    with tarfile.open(TESTS / "fixtures" / f"olmo-hybrid-{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def resume_olmo_core_run(project, folder, run):
    """Sets a project to take the ten steps of an unpacked run. Returns what OLMo-core recorded."""
    expected = json.loads((folder / "expected.json").read_text())
    writer = ShardWriter(project.folder / "batch", np.dtype("uint16"))
    for ids in expected["input_ids"]:
        writer.add(ids)
    writer.close()
    write_word_tokenizer(project.folder / "tokenizer", words=100)
    project.recipe["sources"] = {"batch": {"indexed": str(project.folder / "batch"), "max_epochs": 10}}
    project.change(
        base=str(folder / "step8"),
        tokenizer=str(project.folder / "tokenizer"),
        train={"seq_len": 96, "batch_tokens": 384, "micro_batch": 2},
        stages={"anneal": {"tokens": 3840, "mix": {"batch": 1}, "optimizer": {"skip_step": True}}},
    )
    if run == "without_rope":
        project.change(stages={"anneal": {"rope": {"type": "none"}}})
    return expected
