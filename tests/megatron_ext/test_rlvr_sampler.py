"""The sampler against whole forward passes of the model's own folder, with no cache and no padding."""

import numpy as np
import pytest
import torch

from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.config.serving import TESTED_FAMILIES
from recipes.schema.rlvr import Rlvr
from recipes.schema.training import RuntimeConfig
from tests.support.corpus import EOD, words
from tests.support.hybrid import save_awkward_hybrid
from tests.support.models import load, save_awkward

TOKENS = 1003
REQUESTS = [([5], [1, 2, 3]), (list(range(100, 117)), [4, 5]), ([9, 8, 7, 6], [6, 7, 8])]
STOP_IDS = tuple(range(50))
MAX_NEW_TOKENS = 12


@torch.no_grad()
def check_sample(model, prompt, seed, sample, has_ended):
    """Each token must lie at its uniform draw in the model's distribution, but for rounding."""
    tokens, log_probs, is_truncated = sample
    probs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1, :TOKENS].double().softmax(-1).numpy()
    drawn = (range(len(tokens)), tokens)
    uniforms = np.random.default_rng(seed).random(len(tokens))
    assert np.all(np.abs(probs.cumsum(1)[drawn] - probs[drawn] / 2 - uniforms) < probs[drawn] / 2 + 1e-5)
    assert log_probs == pytest.approx(np.log(probs[drawn]), abs=2e-4)
    assert not any(has_ended(tokens[:length]) for length in range(1, len(tokens)))
    assert has_ended(tokens) != is_truncated
    assert len(tokens) == MAX_NEW_TOKENS or not is_truncated


def check_samples(pool, folder, has_ended, stop_ids=(), until=(), **settings):
    design = Rlvr(data="any", max_new_tokens=MAX_NEW_TOKENS, until=list(until), sampler={"batch_size": 6})
    runtime = RuntimeConfig(precision="fp32", **settings)
    arguments = (open_checkpoint(folder), runtime, folder / "tokenizer.json", design, REQUESTS, stop_ids)
    model = load(folder)
    for groups in pool.call("rlvr_side:samples", *arguments):
        for (prompt, seeds), group in zip(REQUESTS, groups, strict=True):
            for seed, sample in zip(seeds, group, strict=True):
                check_sample(model, prompt, seed, sample, has_ended)
        assert {sample.is_truncated for group in groups for sample in group} == {False, True}


def marked(mark, *values):
    return pytest.param(*values, marks=getattr(pytest.mark, mark))


@pytest.mark.parametrize(
    ("family", "ranks", "parallel"),
    [
        marked("slow", "olmo3", 1, {}),
        marked("slow", "olmo3", 2, {"tensor": 2}),
        marked("slow", "llama", 2, {"pipeline": 2, "virtual": 2}),
        marked("slow", "olmoe", 2, {"expert": 2}),
        marked("exhaustive", "qwen3_moe", 2, {"tensor": 2}),
        marked("exhaustive", "olmo_hybrid", 2, {"tensor": 2}),
        marked("exhaustive", "olmo3", 2, {"context": 2}),
        *(marked("slow" if family == "olmo_hybrid" else "exhaustive", family, 2, {}) for family in TESTED_FAMILIES),
    ],
    ids=str,
)
def test_samples_are_the_models_own_and_never_padding(pools, tmp_path, family, ranks, parallel):
    # A third of the model's rows have no token.
    if family == "olmo_hybrid":
        folder = save_awkward_hybrid(tmp_path, vocab_size=1500)
    else:
        folder = save_awkward(tmp_path, family, vocab_size=1500)
    check_samples(pools[ranks], folder, lambda tokens: tokens[-1] in (EOD, *STOP_IDS), STOP_IDS, parallel=parallel)


def test_it_stops_where_the_export_would_and_at_until(pools, tmp_path):
    folder = save_awkward(tmp_path, "llama", num_hidden_layers=1)
    stop_ids = [EOD, *range(500, 540)]
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {stop_ids}, "stop_strings": "w12"}}')

    def has_ended(tokens):
        return tokens[-1] in stop_ids or "w12" in words(tokens) or "4 w" in words(tokens)

    check_samples(pools[1], folder, has_ended, until=["4 w"])
