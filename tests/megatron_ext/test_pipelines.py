"""Uneven and virtual pipeline stages: how layers are split, and that every result is that of one rank."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.families import model_types
from megatron_ext.config.pipeline import chunks_of_rank, layer_counts
from megatron_ext.job_specs import KernelCheckJob
from midtrain.cli import open_workspace
from midtrain.graph.estimates import memory_per_gpu, recomputed_share, stage_state_memory
from midtrain.runners.doctor.job import trial_job
from midtrain_common.errors import MidtrainError, Stopped
from recipes.schema.training import ParallelConfig, RuntimeConfig, StageConfig
from tests.support.in_ranks import Quiet
from tests.support.models import awkward_config, save_awkward
from tests.support.project import Project

UNEVEN = {"pipeline": 2}
VIRTUAL = {"pipeline": 2, "virtual": 2}
# Seven layers divide among none of these.
LAYOUTS = [
    (2, UNEVEN),
    (2, UNEVEN | {"layers": [1, 6]}),
    (2, VIRTUAL),
    (2, {"pipeline": 2, "virtual": 3, "layers": [0, 2, 1, 3, 1, 0]}),
    (4, UNEVEN),
    (4, VIRTUAL),
    (4, VIRTUAL | {"tensor": 2}),
    (4, VIRTUAL | {"context": 2}),
    (4, {"pipeline": 4}),
    (4, {"pipeline": 4, "virtual": 2, "layers": [1, 1, 1, 1, 1, 1, 1, 0]}),
]
TRAIN = {"batch_tokens": 256, "packing": "best_fit", "z_loss": 1e-3, "eval_every": "2 steps", "save_every": "3 steps"}


@pytest.mark.parametrize(
    ("layout", "num_layers", "expected"),
    [
        (UNEVEN, 3, [2, 1]),
        ({"pipeline": 4}, 32, [8, 8, 8, 8]),
        ({"pipeline": 4}, 30, [7, 8, 8, 7]),
        (VIRTUAL, 7, [2, 2, 2, 1]),
        (UNEVEN | {"layers": [1, 2]}, 3, [1, 2]),
    ],
    ids=str,
)
def test_the_ranks_of_the_head_and_the_embedding_get_the_fewest_layers(layout, num_layers, expected):
    assert layer_counts(ParallelConfig(**layout), num_layers) == expected


@given(st.integers(2, 8), st.integers(1, 4), st.integers(0, 60))
def test_the_default_split_holds_each_layer_once_and_evenly(pipeline, virtual, spare):
    layout = ParallelConfig(pipeline=pipeline, virtual=virtual)
    num_layers = layout.stages + spare
    by_rank = [[n for chunk in chunks_of_rank(layout, num_layers, rank) for n in chunk] for rank in range(pipeline)]
    assert sorted(layer for layers in by_rank for layer in layers) == list(range(num_layers))
    assert max(map(len, by_rank)) - len(by_rank[-1]) <= 1 and len(by_rank[-1]) == min(map(len, by_rank))


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"parallel": {"virtual": 2}}, "virtual needs pipeline above 1"),
        ({"parallel": {"pipeline": 8}}, r"pipeline \(8\) is more than the model's layers \(4\)"),
        ({"parallel": VIRTUAL | {"layers": [2, 2]}}, "layers needs 4 numbers"),
        ({"parallel": UNEVEN | {"layers": [2, 3]}}, "adds up to 5, and the model has 4"),
        ({"parallel": UNEVEN | {"layers": [0, 4]}}, "only the first and the last of virtual stages"),
        ({"parallel": VIRTUAL, "batch_tokens": 96}, "groups of 2, and each of 1 data-parallel ranks has 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layout_that_does_not_fit_is_refused(project, train, words):
    with pytest.raises(MidtrainError, match=words):
        project.change(train=train).run(ranks=2)


def score_step_3(project, ranks=1):
    scored = json.loads(project.command("eval", "anneal@step-3", "--json", ranks=ranks))
    return list(scored["anneal@step-3"]["heldout_loss"].values())


def results(project):
    rows = map(json.loads, (project.stage() / "evals.jsonl").read_text().splitlines())
    return project.curve() + [loss for row in rows for loss in row["heldout_loss"].values()]


@pytest.fixture(scope="module")
def projects(tmp_path_factory, pools):
    """Returns a new project, and a finished one on one rank to compare it with."""
    finished = {}

    def new(base):
        project = Project(tmp_path_factory.mktemp("project"), base, pools)
        return project.change(train=TRAIN, data={"holdout_tokens": 100}, stages={"anneal": {"tokens": 1024}})

    def pair(family, num_layers):
        if (key := (family, num_layers)) not in finished:
            finished[key] = new(save_awkward(tmp_path_factory.mktemp("base"), family, num_hidden_layers=num_layers))
            finished[key].run()
        return new(finished[key].recipe["base"]), finished[key]

    return pair


def assert_same_results(project, scores, single):
    found, expected = results(project) + scores, results(single) + score_step_3(single)
    print(f"largest difference: {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == pytest.approx(expected, abs=1e-4)


def test_three_layers_on_two_stages_match_one_rank(projects):
    project, single = projects("llama", 3)
    project.change(train={"parallel": UNEVEN}).run(ranks=2)
    assert_same_results(project, score_step_3(project, 2), single)


def check_resuming(projects, family, ranks, layout):
    """The layout takes over from one rank and hands back, so it reads and writes a checkpoint with Adam's moments."""
    project, single = projects(family, 7)
    with pytest.raises(Stopped):
        project.run(stop_after=1)
    with pytest.raises(Stopped):
        project.change(train={"parallel": layout}).run(ranks=ranks, stop_after=3)
    scores = score_step_3(project, ranks)
    assert "resuming from step 3" in project.change(train={"parallel": None}).run()
    assert_same_results(project, scores, single)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [("llama", *LAYOUTS[3]), pytest.param("olmo3", 4, VIRTUAL, marks=pytest.mark.slow)],
    ids=str,
)
def test_virtual_stages_train_score_and_resume_as_one_rank_does(projects, family, ranks, layout):
    check_resuming(projects, family, ranks, layout)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS, ids=str)
@pytest.mark.parametrize("family", ["llama", "olmo3"])
def test_every_layout(projects, family, ranks, layout):
    check_resuming(projects, family, ranks, layout)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "layout"), [LAYOUTS[3], LAYOUTS[6]], ids=str)
# test_hybrid.py has these layouts for Olmo Hybrid.
@pytest.mark.parametrize("family", sorted(set(model_types()) - {"llama", "olmo3", "olmo_hybrid"}))
def test_every_family(projects, family, ranks, layout):
    check_resuming(projects, family, ranks, layout)


def test_the_kernel_check_runs_in_a_layout_with_stated_layers(pools):
    architecture = Architecture.from_config(awkward_config("olmo3", num_hidden_layers=7).to_diff_dict())
    runtime = RuntimeConfig(precision="fp32", parallel=LAYOUTS[3][1], recompute=["core_attn", "mlp"])
    assert "agree with" in pools[2].run(KernelCheckJob(architecture, runtime), Quiet())


@pytest.mark.slow
def test_the_doctors_trial_runs_on_virtual_stages(new_project, pools):
    project = new_project("llama").change(train={"parallel": VIRTUAL | {"layers": [1, 2, 1, 0]}, "recompute": ["mlp"]})
    job = trial_job(open_workspace(str(project.path), []), "anneal", 2, project.folder / "trial")
    assert pools[2].run(job, Quiet())["tokens_per_second_per_rank"] > 0


@pytest.mark.slow
def test_a_rehearsal_leaves_out_the_stages_and_megatrons_settings(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    megatron = {"overlap_p2p_comm": False}
    project.change(train={"parallel": VIRTUAL | {"layers": [1, 1, 1, 1]}, "megatron": megatron, "recompute": ["mlp"]})
    project.change(stages={"anneal": {"parallel": {"layers": [0, 2, 1, 1]}}}).run("--rehearse")
    assert list(project.folder.rglob("stages/anneal/hf/model.safetensors"))


def stage_settings(**changes):
    return StageConfig(seq_len=4096, batch_tokens=4096 * 64, tokens=10**9, lr={"peak": 1e-4}, **changes)


def test_the_estimate_follows_the_split_and_the_recomputation():
    model = Architecture.from_config(awkward_config("qwen3", num_hidden_layers=7).to_diff_dict())
    for layout in (UNEVEN, VIRTUAL, UNEVEN | {"layers": [1, 6]}):
        state = sum(stage_state_memory(model, stage_settings(parallel=layout), 2, rank) for rank in range(2))
        assert state == 18 * (model.parameters - model.hidden_size)

    def memory(**changes):
        return memory_per_gpu(model, stage_settings(**changes), 2)

    assert memory(parallel=UNEVEN) < memory(parallel=UNEVEN | {"layers": [6, 1]})
    block = {"recompute": True, "megatron": {"recompute_method": "block", "recompute_num_layers": 5}}
    choices = [{}, {"recompute": ["mlp"]}, {"recompute": ["mlp", "layernorm"]}, block, {"recompute": True}]
    sizes = [memory(**choice) for choice in choices]
    assert sizes == sorted(set(sizes), reverse=True)
    shares = [recomputed_share(model, stage_settings(**choice)) for choice in choices]
    in_mlps = 6 * 7 * 3 * 48 * 72 / model.flops_per_token(4096)
    assert shares == pytest.approx([0, in_mlps, in_mlps, 5 / 7, 1])
