"""What `plan` says of a stage's micro-batch and layout, on shipped shapes of real models."""

import json

import pytest
from safetensors.numpy import load_file

from megatron_ext.config.architecture import Architecture
from midtrain.graph.estimates import memory_per_gpu
from midtrain.graph.layout_advice import cheapest_layout
from midtrain.graph.memory_budget import MemoryBudget
from midtrain_common.files import read_json, write_json
from midtrain_common.installation import ROOT
from recipes.schema.slurm import Slurm
from recipes.schema.training import StageConfig
from tests.slurm.doctor.test_plan import DryRun, no_cluster  # noqa: F401


def shape(name):
    return Architecture.from_config(json.loads((ROOT / f"recipes/shipped/shapes/{name}.json").read_text()))


def stage(seq_len, sequences):
    return StageConfig(tokens=1, seq_len=seq_len, batch_tokens=seq_len * sequences, lr={"peak": 0})


def test_the_margin_covers_what_an_h200_took():
    """The measurement is that of docs/performance.md."""
    assert MemoryBudget(shape("olmo2-1b"), stage(4096, 32)).with_margin(4, ranks=1) > 53e9


@pytest.mark.parametrize(
    ("name", "seq_len", "nodes", "ranks_per_sequence", "recompute"),
    [("olmo2-1b", 4096, 1, 1, False), ("olmo3-7b", 8192, 16, 2, False)],
)
def test_the_suggested_layout_is_the_least_that_fits(name, seq_len, nodes, ranks_per_sequence, recompute):
    model = shape(name)
    best = cheapest_layout(model, stage(seq_len, 256), Slurm(nodes=nodes, gpus_per_node=8), 80e9)
    assert (best.parallel.ranks_per_sequence, best.recompute) == (ranks_per_sequence, recompute)
    assert memory_per_gpu(model, best, 8 * nodes) < 80e9


def test_recomputation_is_suggested_only_where_nothing_else_fits_and_nothing_where_that_does_not():
    model, one_gpu = shape("olmo2-1b"), Slurm()
    settings = stage(4096, 8)
    needed = MemoryBudget(model, settings).with_margin(1, ranks=1)
    assert [cheapest_layout(model, settings, one_gpu, memory).recompute for memory in (needed, needed - 1)] == [
        False,
        True,
    ]
    assert cheapest_layout(model, settings, one_gpu, 10e9) is None


def test_plan_prints_the_parameters_and_a_cheaper_layout(project):
    project.change(train={"micro_batch": None, "recompute": True}, slurm={"gpus_per_node": 2})
    (entry,) = project.json("plan")["steps"]
    assert entry["parameters"] == sum(tensor.size for tensor in weights_of(project).values())
    stated = {"recompute": True}
    assert entry["layout"] == {"stated": stated, "micro_batch": 2, "gpu_memory": 80e9, "fits": True, "suggested": {}}
    words = " ".join(project.command("plan").split())
    assert f"anneal recompute try data parallel {entry['parameters']:,} 2" in words
    assert "may not fit" in project.change(slurm={"gpu_memory": 1e-6}).command("plan")


def weights_of(project):

    return load_file(f"{project.recipe['base']}/model.safetensors")


@pytest.mark.slow
@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize(("peak_memory", "size"), [(61e9, 8), (84e9, 1)])
def test_a_doctors_measurement_takes_the_place_of_the_estimate(project, peak_memory, size):
    project.change(train={"micro_batch": None, "batch_tokens": 256}, slurm={"gpu_memory": 1e-6})
    DryRun(project).pass_all()
    for path in (project.work / "doctor").glob("*.json"):
        if "trial" in (result := read_json(path)):
            result["trial"] |= {"micro_batch": 2, "peak_memory": peak_memory}
            write_json(path, result)
    (entry,) = project.json("plan")["steps"]
    assert (entry["layout"]["micro_batch"], entry["layout"]["gpu_memory"]) == (size, 85e9)
    assert (entry["measured"]["memory_per_gpu"] > peak_memory) == (size > 2)
    assert f"anneal 1 {peak_memory / 1e9:.0f} " in " ".join(project.command("plan").split())
