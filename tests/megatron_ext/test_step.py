"""One training step, taken inside the shared ranks without a recipe: its loss, its gradient and its update."""

import numpy as np
import pytest

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.throughput import throughput
from recipes.schema.training import ParallelConfig, TrainConfig
from tests.support.models import load, mean_loss

DOCUMENTS = [list(range(5, 25)), list(range(900, 909))]
TEXT = make_batch(DOCUMENTS, 32)
PADDING = make_batch([], 32)


def autograd_grads(folder, scale):
    """Returns the gradient of transformers' mean loss with z-loss, times `scale`."""
    model = load(folder)
    (scale * mean_loss(model, DOCUMENTS, 1e-2)[1]).backward()
    return {name: param.grad.numpy() for name, param in model.named_parameters()}


def grad_pairs(pools, folder, scale, scaled_by, **layout):
    layout = ParallelConfig(**layout)
    arguments = (open_checkpoint(folder), TEXT, layout, scale, scaled_by, autograd_grads(folder, scale))
    return pools[layout.ranks].call("grads_of_scaled_loss", *arguments)


@pytest.mark.parametrize(
    ("family", "scale", "scaled_by", "layout"),
    [
        ("olmo3", 0.5, "head", {}),
        ("olmo3", 3, "megatron", {}),
        ("olmo3", 3, "head", {"tensor": 2}),
        # Llama's head is tied to its embedding here.
        ("llama", 3, "head", {}),
        ("llama", 0.5, "megatron", {"pipeline": 2}),
    ],
    ids=str,
)
def test_a_scaled_loss_scales_every_gradient(pools, awkward, family, scale, scaled_by, layout):
    pairs = grad_pairs(pools, awkward[family], scale, scaled_by, **layout)
    assert sum(len(expected) for _, expected in pairs) >= open_checkpoint(awkward[family]).architecture.parameters
    for actual, expected in pairs:
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def test_a_loss_scaled_by_one_keeps_every_bit(pools, awkward):
    scaled = grad_pairs(pools, awkward["olmo3"], 1.0, "head")
    plain = grad_pairs(pools, awkward["olmo3"], 1.0, None)
    assert all(np.array_equal(first[0], second[0]) for first, second in zip(scaled, plain, strict=True))


def test_an_unscaled_loss_reads_no_value_back_from_the_device(pools, awkward):
    assert pools[1].call("scalars_read_in_backward", open_checkpoint(awkward["olmo3"]), TEXT) == 0


def test_padding_changes_neither_a_step_nor_the_steps_after_it(pools, awkward):
    base = open_checkpoint(awkward["olmo3"])
    plain = pools[1].call("take_steps", base, [[TEXT]] * 3)
    first, empty, *rest = pools[1].call("take_steps", base, [[PADDING, TEXT], [PADDING] * 2, [TEXT], [TEXT]])
    assert [empty[key] for key in ("loss", "z_loss", "grad_norm", "loss_by_source", "skipped")] == [0, 0, 0, {}, True]
    for key in ("loss", "z_loss", "grad_norm"):
        assert [step[key] for step in (first, *rest)] == pytest.approx([step[key] for step in plain], rel=1e-4)


@pytest.mark.parametrize(
    ("gpu_name", "setting", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", None, 989.4),
        ("NVIDIA H100 PCIe", None, 756),
        ("NVIDIA H200", None, 989.4),
        ("NVIDIA A100-SXM4-80GB", None, 312),
        ("NVIDIA GB200", None, 2500),
        ("NVIDIA B200", None, 2250),
        ("NVIDIA H200", 500, 500),
        ("Tesla T4", 65, 65),
        ("Tesla T4", None, None),
    ],
)
def test_a_known_card_needs_no_setting(gpu_name, setting, peak):
    config = TrainConfig(seq_len=32, batch_tokens=128, lr={"peak": 0}, peak_tflops=setting)
    expected = {"tokens_per_second": 64, "tflops": 50}
    if peak:
        expected["mfu"] = 50 / peak
    assert throughput(config, 100e12, 2.0, gpu_name) == pytest.approx(expected)
