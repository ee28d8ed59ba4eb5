import pytest
import torch

from megatron_ext.checkpoint.identify import open_checkpoint
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig, RuntimeConfig
from tests.support.models import FAMILIES

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def verdict(pool, folder, fault=None, **runtime):
    architecture = open_checkpoint(folder).architecture.with_rope(Rope(type="yarn", factor=4), 64)
    return pool.call("kernel_verdict", architecture, RuntimeConfig(**runtime), fault)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["torch", pytest.param("transformer_engine", marks=ON_GPU)])
def test_sound_kernels_pass(pools, awkward, family, precision, backend):
    assert " agree with" in verdict(pools[1], awkward[family], precision=precision, backend=backend)


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"pipeline": 2}, {"context": 2}], ids=str)
def test_sound_layouts_pass(pools, awkward, parallel):
    assert " agree with" in verdict(pools[2], awkward["olmo3"], parallel=ParallelConfig(**parallel), recompute=True)


@pytest.mark.parametrize("fault", ["wide window", "no mask"])
def test_faulty_kernels_fail_even_in_bf16(pools, awkward, fault):
    assert "disagree" in verdict(pools[1], awkward["olmo3"], fault, backend="torch")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no clipping", "disagrees with plain AdamW: the change of"),
        pytest.param("no skipping", "a skipped step changed", marks=pytest.mark.slow),
        pytest.param("no decay", "the change of param is off", marks=pytest.mark.slow),
        pytest.param("stale weights", "are not the updated main parameters", marks=pytest.mark.slow),
        ("wrong moments", "differ from those that were saved, such as exp_avg_sq"),
    ],
)
def test_one_ranks_faulty_optimizer_or_save_fails_the_check(pools, awkward, tmp_path, fault, words):
    architecture = open_checkpoint(awkward["llama"]).architecture
    assert words in pools[2].call("kernel_side:verdict", architecture, RuntimeConfig(), fault, tmp_path / "scratch")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("window", [None, 200])
def test_bf16_attention_and_its_gradients_match_fp32_even_with_large_scores(pools, awkward, window):
    errors = pools[1].call("attention_errors", open_checkpoint(awkward["llama"]).architecture, [3, 256, 421], window)
    assert len(errors) == 4 and max(errors) < 0.01
