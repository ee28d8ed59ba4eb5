import pytest
import torch

from megatron_ext.checkpoint.identify import open_checkpoint
from tests.megatron_ext.test_training import plain_loop
from tests.support.models import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("window", [None, 300, 2500])
@pytest.mark.parametrize("lengths", [[1, 7, 500, 2100, 3, 2048, 2048, 2700, 40], [4096, 4096], [5, 90]], ids=str)
def test_the_fast_attention_and_its_gradients_match_the_plain_one(pools, awkward, lengths, window):
    errors = pools[1].call("attention_errors", open_checkpoint(awkward["llama"]).architecture, lengths, window)
    assert len(errors) == 4 and max(errors) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_never_waits_inside_a_step(pools, awkward, family):
    queued, reading = pools[1].call("waits_in_a_step", open_checkpoint(awkward[family]).architecture)
    assert queued is None and "synchronizing" in reading


def test_a_bf16_run_follows_transformers_and_logs_its_utilization(project):
    project.change(train={"precision": "bf16", "peak_tflops": 100}).run()
    assert project.curve() == pytest.approx(plain_loop(project, 4, 1e-5)[1], rel=0.03)
    for row in project.metrics():
        assert row["mfu"] == pytest.approx(row["flops"] * row["tokens_per_second"] / 128 / 100e12)
