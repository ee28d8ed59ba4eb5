"""A family with a feature that no shipped one has is one file in `megatron_ext/config/families`."""

from pathlib import Path

import pytest

from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.config import families
from recipes.schema.training import RuntimeConfig
from tests.megatron_ext.test_training import assert_same_weights, plain_loop
from tests.support.models import save_awkward

EXTRA_FAMILIES = str(Path(__file__).parent / "extra_families")


@pytest.fixture
def ranks_with_qwen2(pools, monkeypatch):
    """Two ranks. They and this process look for families in EXTRA_FAMILIES too."""
    shipped = list(families.__path__)
    monkeypatch.setattr(families, "__path__", [*shipped, EXTRA_FAMILIES])
    pools[2].call("set_families_path", families.__path__)
    yield pools[2]
    pools[2].call("set_families_path", shipped)


def test_qwen2_trains_saves_and_exports_like_transformers(ranks_with_qwen2, project, tmp_path, monkeypatch):
    # transformers gives every Qwen 2 its own byte-level tokenizer class, which cannot read the tests' word tokenizer.
    monkeypatch.setattr("megatron_ext.checkpoint.export_check.tokenizer_problem", lambda folder: None)
    base = save_awkward(tmp_path / "base", "qwen2")
    project.change(base=str(base), train={"parallel": {"tensor": 2}}).run(ranks=2)
    model, curve = plain_loop(project, 4, 1e-5)
    assert "model.layers.0.self_attn.k_proj.bias" in model.state_dict()
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    assert_same_weights(project.stage() / "hf", model, 1e-6)
    runtime = RuntimeConfig(precision="fp32")
    assert " agree with" in ranks_with_qwen2.call("kernel_verdict", open_checkpoint(base).architecture, runtime, None)
