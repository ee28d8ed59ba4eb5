"""Log-probabilities of packed responses, and the gradient with a weight for each token, against transformers."""

import numpy as np
import pytest
import torch

from data_prep.loader.responses import Response
from megatron_ext.checkpoint.identify import open_checkpoint
from recipes.schema.training import RuntimeConfig
from tests.support.models import load

RANDOM = np.random.default_rng(0)
# They fill three sequences, so that one of two data-parallel ranks gets padding.
RESPONSES = [Response(RANDOM.integers(1003, size=n), p) for n, p in [(9, 1), (32, 20), (14, 13), (21, 5), (7, 3)]]
WEIGHTS = [RANDOM.normal(size=response.length) for response in RESPONSES]


def autograd_reference(folder):
    model = load(folder)
    log_probs = []
    for response in RESPONSES:
        ids = torch.as_tensor(response.tokens)
        by_token = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        log_probs.append(by_token[response.prompt_length - 1 :])
    (-torch.cat(log_probs) @ torch.tensor(np.concatenate(WEIGHTS)).float()).backward()
    grads = {name: param.grad.numpy() for name, param in model.named_parameters()}
    return [each.detach().numpy() for each in log_probs], grads


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("olmo3", 1, {"micro_batch": 2}),
        slow("olmo3", 2, {}),
        slow("olmo3", 2, {"parallel": {"tensor": 2}, "recompute": True}),
        slow("olmo3", 2, {"parallel": {"context": 2}, "micro_batch": 2}),
        slow("llama", 2, {"parallel": {"pipeline": 2}}),
        slow("llama", 2, {"parallel": {"pipeline": 2, "virtual": 2}}),
    ],
    ids=str,
)
def test_log_probs_and_weighted_gradients_match_transformers(pools, awkward, family, ranks, settings):
    expected_log_probs, expected_grads = autograd_reference(awkward[family])
    checkpoint = open_checkpoint(awkward[family])
    arguments = (checkpoint, RuntimeConfig(precision="fp32", **settings), RESPONSES, WEIGHTS, expected_grads)
    log_probs_by_rank, grads = pools[ranks].call("weighted_side:log_probs_and_grads", *arguments)
    for log_probs in log_probs_by_rank:
        for actual, expected in zip(log_probs, expected_log_probs, strict=True):
            assert actual == pytest.approx(expected, abs=1e-4)
    assert sum(len(expected) for _, _, expected in grads) >= checkpoint.architecture.parameters
    for name, actual, expected in grads:
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected), name
