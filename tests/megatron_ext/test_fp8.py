"""FP8 on the torch back end: its products against rounding by hand in float64, and whole models against bf16."""

import numpy as np
import pytest
import torch

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.ops import fp8
from midtrain_common.errors import Stopped
from recipes.schema.training import RuntimeConfig
from tests.megatron_ext.test_kernel_check import verdict
from tests.support.models import save_awkward

# The bits of the mantissa, the least exponent of a normal number, and the largest value.
E4M3 = (3, -6, 448)
E5M2 = (2, -14, 57344)
slow = pytest.mark.slow


def rounded(array, mantissa_bits, least_exponent, largest):
    """Returns what FP8 keeps of an array under the largest power of two that fits. It uses none of torch's casts."""
    scale = 2 ** np.floor(np.log2(largest / np.abs(array).max()))
    exponents = np.maximum(np.frexp(array * scale)[1] - 1, least_exponent)
    spacing = 2.0 ** (exponents - mantissa_bits)
    return np.round(array * scale / spacing) * spacing / scale


def random_matrix(seed, shape, size):
    generator = torch.Generator().manual_seed(seed)
    return (size * torch.randn(shape, generator=generator)).bfloat16().double().numpy()


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["column", "row"])
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ((32, 48, 64), {}),
        ((22, 36, 50), {}),
        ((22, 36, 50), {"tensor": 2}),
        pytest.param((64, 32, 96), {"tensor": 2}, marks=slow),
        pytest.param((64, 32, 96), {"tensor": 2, "sequence": False}, marks=slow),
    ],
    ids=str,
)
def test_the_three_products_are_those_of_the_rounded_matrices(pools, awkward, kind, sizes, layout):
    tokens, in_features, out_features = sizes
    inputs = random_matrix(0, (tokens, in_features), 1e3)
    weight = random_matrix(1, (out_features, in_features), 1e-2)
    grad = random_matrix(2, (tokens, out_features), 1e-7)
    runtime = RuntimeConfig(precision="fp8", parallel=layout)
    arguments = (open_checkpoint(awkward["llama"]).architecture, runtime, kind, inputs, weight, grad)
    output, grad_inputs, main_grad = pools[runtime.parallel.ranks].call("fp8_side:products", *arguments)
    inputs, weight, grad = rounded(inputs, *E4M3), rounded(weight, *E4M3), rounded(grad, *E5M2)
    # Two are then rounded to bf16. Leaving one matrix unrounded would be off by 0.025 or more.
    assert error(output, inputs @ weight.T) < 4e-3
    assert error(grad_inputs, grad @ weight) < 4e-3
    assert error(main_grad, 2 * grad.T @ inputs) < (1e-3 if torch.cuda.is_available() else 1e-5)


@pytest.mark.parametrize("shape", [(1, 5), (22, 36), (32, 48)])
def test_every_product_passes_torchs_rules_for_cuda(shape):
    """torch applies them to tensors on the meta device."""
    tokens, features = shape
    inputs, weight, grad = (torch.empty(size, device="meta") for size in (shape, (7, features), (tokens, 7)))
    fp8_inputs, fp8_weight = fp8.cast(inputs), fp8.cast(weight)
    fp8_grad, transposed_grad = fp8.cast_grad(grad)
    for left, right, result in [
        (fp8_inputs, fp8_weight, grad),
        (fp8_grad, fp8.cast_transposed(weight, fp8_weight.scale), inputs),
        (transposed_grad, fp8.cast_transposed(inputs, fp8_inputs.scale), weight),
    ]:
        assert fp8.product(left, right, result.shape, torch.float32).stride() == result.stride()
    with pytest.raises(RuntimeError, match="col_major"):
        torch._scaled_mm(fp8_inputs.values, fp8_weight.values.T.contiguous(), fp8_inputs.scale, fp8_weight.scale)


@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_zeros_stay_zeros_and_what_is_not_finite_shows(value):
    matrix = torch.zeros(16, 16)
    matrix[3, 5] = value
    total = fp8.product(fp8.cast_grad(matrix)[0], fp8.cast(torch.ones(16, 16)), (16, 16), torch.float32).sum()
    assert total == 0 if value == 0 else total.isnan()


@pytest.mark.parametrize(
    "backend", [pytest.param("aot_eager", marks=slow), pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_the_casts_compile_whole_and_keep_their_bits_and_strides(backend):
    def casts(matrix):
        forward = fp8.cast(matrix)
        return forward, fp8.cast_transposed(matrix, forward.scale), *fp8.cast_grad(matrix)

    matrix = torch.from_numpy(random_matrix(0, (22, 48), 3)).bfloat16()
    compiled = torch.compile(casts, backend=backend, fullgraph=True, dynamic=False)
    for actual, expected in zip(compiled(matrix), casts(matrix), strict=True):
        assert actual.scale == expected.scale and actual.values.stride() == expected.values.stride()
        assert torch.equal(actual.values.float(), expected.values.float())


@pytest.mark.parametrize(("recompute", "passes"), [(False, 3), pytest.param(True, 4, marks=slow)])
def test_each_layer_has_four_fp8_matrices_and_the_head_and_scoring_have_none(pools, awkward, recompute, passes):
    base = open_checkpoint(awkward["olmo3"])
    runtime = RuntimeConfig(precision="fp8", recompute=recompute)
    counts = pools[1].call("fp8_side:count_products", base, runtime, make_batch([list(range(20))], 24))
    assert counts == (base.architecture.num_layers * 4 * passes, 0)


@pytest.mark.parametrize(
    ("family", "runtime"),
    [
        pytest.param("olmo3", {}, marks=slow),
        pytest.param("olmo3", {"parallel": {"tensor": 2}, "recompute": True}, marks=slow),
        pytest.param("qwen3", {"parallel": {"tensor": 2, "sequence": False}}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", {"parallel": {"context": 2}}, marks=pytest.mark.exhaustive),
        pytest.param("llama", {"parallel": {"pipeline": 2}}, marks=slow),
    ],
    ids=str,
)
def test_the_kernel_check_passes(pools, awkward, family, runtime):
    pool = pools[RuntimeConfig(**runtime).parallel.ranks]
    message = verdict(pool, awkward[family], precision="fp8", **runtime)
    assert " agree with" in message and "The FP8 products are within 0.06" in message


@pytest.mark.parametrize("fault", ["stale weight scale", pytest.param("lost tokens", marks=slow)])
def test_the_kernel_check_finds_a_faulty_product(pools, awkward, fault):
    architecture = open_checkpoint(awkward["olmo3"]).architecture
    message = pools[1].call("kernel_side:verdict", architecture, RuntimeConfig(precision="fp8"), fault, None)
    assert "The FP8 products disagree" in message


@pytest.mark.parametrize(("family", "recompute"), [("qwen2", ["layernorm", "mlp"]), ("gpt_neox", True)], ids=str)
@slow
def test_a_whole_models_gradient_points_the_way_of_bf16s_in_every_parameter(pools, tmp_path, family, recompute):
    """These families have biases. A gradient that is lost, or added twice by DDP's hook, is off by its whole size."""
    base = open_checkpoint(save_awkward(tmp_path, family, num_hidden_layers=1))
    batch = make_batch([list(range(60))], 60)
    fp8_grads, bf16_grads = (
        pools[2].call(
            "fp8_side:grads", base, RuntimeConfig(precision=name, recompute=recompute, parallel={"tensor": 2}), batch
        )
        for name in ("fp8", "bf16")
    )
    assert all(0 < error(*pair) < 0.5 for pair in zip(fp8_grads, bf16_grads, strict=True))


def test_a_gpu_without_fp8_is_refused(pools):
    assert "compute capability 8.9" in pools[1].call("fp8_side:refusal_on", (8, 0))
    assert pools[1].call("fp8_side:refusal_on", (9, 0)) is None


@slow
def test_a_run_follows_bf16_and_resumes_bit_for_bit(new_project):
    bf16, unbroken, resumed = (
        new_project().change(
            train={"precision": precision, "micro_batch": 2, "batch_tokens": 256}, stages={"anneal": {"tokens": 2048}}
        )
        for precision in ("bf16", "fp8", "fp8")
    )
    bf16.run()
    unbroken.run(ranks=2)
    with pytest.raises(Stopped):
        resumed.run(ranks=2, stop_after=3)
    resumed.run(ranks=2)
    losses, bf16_losses = unbroken.curve()[::2], bf16.curve()[::2]
    assert losses == pytest.approx(bf16_losses, rel=0.01) and losses != pytest.approx(bf16_losses, rel=1e-4)
    assert resumed.curve() == unbroken.curve() and resumed.exported() == unbroken.exported()
