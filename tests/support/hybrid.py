"""Tiny Olmo Hybrid models: an awkward one from transformers, and a checkpoint from OLMo-core's trainer."""

import tarfile

import torch

from tests.support.models import load, save_awkward
from tests.support.shared import TESTS

AWKWARD = {
    "num_key_value_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}


def save_awkward_hybrid(folder, **changes):
    """Its heads forget at rates from within a token to hardly at all, so that a wrong state shows.

    The recurrent branches are weaker than the embedding. The norm on a head's output magnifies rounding where that is
    near zero, and with stronger ones, transformers' own two delta rules give gradient norms 3e-3 apart in ten steps.
    """
    model = load(save_awkward(folder, "olmo_hybrid", **AWKWARD | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):
                parameter.add_(torch.linspace(-9, 0, len(parameter)))
            if name.endswith("embed_tokens.weight"):
                parameter.mul_(6)
            if name.endswith("linear_attn.o_proj.weight"):
                parameter.mul_(0.2)
    model.save_pretrained(folder)
    return folder


def unpack_olmo_core_run(folder):
    """Unpacks what tests/fixtures/make_olmo_hybrid.py made."""
    with tarfile.open(TESTS / "fixtures" / "olmo-hybrid-tiny.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
