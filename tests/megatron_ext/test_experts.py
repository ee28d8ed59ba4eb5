"""Mixtures of experts everywhere but in the training loop, which test_expert_training.py has."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint import reader as reader_module
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.experts import router_losses
from megatron_ext.config.sizes import RouterLosses
from megatron_ext.curves.routing import collapsing_routers, routing_metrics
from megatron_ext.job_specs import CollectivesJob, CosineJob, ScoreJob
from megatron_ext.ops.reference import reference_logits
from midtrain_common.errors import MidtrainError
from recipes.schema.training import ParallelConfig, RouterSettings, RuntimeConfig
from tests.megatron_ext.test_formats import TOKENS, convert
from tests.megatron_ext.test_logits import documents, farthest
from tests.megatron_ext.test_soup import soup
from tests.midtrain.operating.test_along_the_way import along_the_way, evaluated, watched
from tests.slurm.doctor.test_rank_checks import Details, trial_of
from tests.support.experts import MOE_FAMILIES
from tests.support.in_ranks import Quiet
from tests.support.models import load, logits_alone, mean_loss, read_whole, save_awkward
from tests.support.project import Project

OLMOE_1B_7B = {
    "model_type": "olmoe",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "router_aux_loss_coef": 0.01,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "head_dim": 128,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.001,
}
QWEN3_CODER_30B_A3B = QWEN3_30B_A3B | {
    "router_aux_loss_coef": 0.0,
    "qkv_bias": False,
    "use_qk_norm": True,
    "shared_expert_intermediate_size": 0,
}
EXPERTS_ON_TWO = RuntimeConfig(precision="fp32", parallel={"expert": 2})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family: save_awkward(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def project(tmp_path, base, pools):
    return Project(tmp_path / "project", base("qwen3_moe"), pools)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmoe", {}),
        ("qwen3_moe", {}),
        # torch's grouped product refuses rows of this width, and some of these experts get no token.
        ("olmoe", {"intermediate_size": 7, "num_experts": 70, "num_experts_per_tok": 2, "norm_topk_prob": True}),
    ],
    ids=str,
)
def test_packed_documents_match_transformers_and_so_does_the_export(pools, tmp_path, family, changes):
    checkpoint = open_checkpoint(save_awkward(tmp_path / "base", family, **changes))
    packed = documents(1, 7, 13, 31)
    expected = logits_alone(load(checkpoint.path), packed)
    assert farthest(pools[1].call("logits", checkpoint, packed), expected) < 1e-4
    assert farthest(logits_alone(load(convert(checkpoint.path, "hf", tmp_path / "hf")), packed), expected) < 1e-5
    reader = open_reader(checkpoint)
    tensors = {name: read_whole(reader, name) for name in reader.shapes}
    plain = reference_logits(checkpoint.architecture, tensors, torch.from_numpy(packed[-1]))
    assert farthest(plain, expected[-31:]) < 1e-4


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_fused_experts_go_through_megatrons_format_to_one_tensor_each(base, tmp_path, monkeypatch, family):
    monkeypatch.setattr(reader_module, "SLAB_ELEMENTS", 900)
    load(base(family)).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.3.mlp.experts.gate_up_proj" in load_file(tmp_path / "fused/model.safetensors")
    back = convert(convert(tmp_path / "fused", "megatron", tmp_path / "megatron"), "hf", tmp_path / "hf")
    before, after = (load_file(folder / "model.safetensors") for folder in (base(family), back))
    assert "model.layers.3.mlp.experts.11.up_proj.weight" in after
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    config = json.loads((back / "config.json").read_text())
    assert config["num_experts"] == 12 and "num_local_experts" not in config


def test_padding_floods_no_expert(pools, base):
    counts = pools[1].call("tokens_sent_to_experts", open_checkpoint(base("olmoe")), make_batch(documents(4), 64))
    assert sum(counts) == 64 * 3 and min(counts) >= 15


@pytest.mark.parametrize("recompute", [False, pytest.param(["moe"], marks=pytest.mark.slow)], ids=str)
def test_a_job_leaves_no_model_in_the_rank(pools, base, recompute):
    arguments = RuntimeConfig(precision="fp32", recompute=recompute), make_batch(documents(9), 16)
    assert pools[1].call("parameters_left_by_a_step", open_checkpoint(base("olmoe")), *arguments) == 0


def test_a_missing_expert_is_named(tmp_path):
    path = save_awkward(tmp_path, "olmoe") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "2.mlp.experts.7.up" not in name}, path)
    with pytest.raises(MidtrainError, match=r"layers\.2\.mlp\.experts\.7\.up_proj\.weight' is missing"):
        open_reader(open_checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("config", "billions", "active_billions", "losses"),
    [
        (OLMOE_1B_7B, 6.9, 1.3, RouterLosses(0.01, 0.001, "sequence")),
        (QWEN3_30B_A3B, 30.5, 3.4, RouterLosses(0.008, 0, "batch")),
        (QWEN3_CODER_30B_A3B, 30.5, 3.4, RouterLosses(0.008, 0, "batch")),
    ],
    ids=["olmoe", "qwen3_moe", "qwen3_coder"],
)
def test_the_published_sizes_and_losses(config, billions, active_billions, losses):
    model = Architecture.from_config(config)
    assert round(model.parameters / 1e9, 1) == billions
    # The embedding is active, and costs no FLOPs.
    assert round((model.flops_per_token(1) / 6 + model.vocab_size * model.hidden_size) / 1e9, 1) == active_billions
    assert router_losses(model, RouterSettings()) == losses
    assert router_losses(model, RouterSettings(balance_loss=0)) == RouterLosses(0, losses.z_loss, losses.balance_over)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (OLMOE_1B_7B | {"clip_qkv": 8.0}, "clip_qkv"),
        (OLMOE_1B_7B | {"num_experts_per_tok": 65}, "not be above num_experts"),
        (QWEN3_30B_A3B | {"num_experts_per_tok": 1}, "no router learns"),
        (QWEN3_30B_A3B | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (QWEN3_30B_A3B | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        (QWEN3_30B_A3B | {"num_local_experts": 0}, "needs num_experts"),
        (QWEN3_30B_A3B | {"shared_expert_intermediate_size": 64}, "only 0 is supported"),
        (QWEN3_30B_A3B | {"use_qk_norm": False}, "only True is supported"),
        (QWEN3_30B_A3B | {"n_shared_experts": 1}, "would be ignored"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_of_another_function_is_refused(config, words):
    with pytest.raises(MidtrainError, match=words):
        Architecture.from_config(config)


@pytest.mark.parametrize(
    ("is_dense", "train", "words"),
    [
        (False, {"parallel": {"expert": 8}}, r"parallel.expert \(8\) does not divide the model's experts \(12\)"),
        (False, {"parallel": {"tensor": 2, "sequence": False}}, "needs parallel.sequence"),
        (False, {"precision": "fp8"}, "do not run in fp8"),
        (True, {"parallel": {"expert": 2}}, "llama model has no experts"),
        (True, {"router": {"z_loss": 0}}, "router is set"),
    ],
    ids=str,
)
def test_plan_refuses_settings_that_do_not_fit(project, awkward, is_dense, train, words):
    project.change(train=train, **{"base": str(awkward["llama"])} if is_dense else {})
    with pytest.raises(MidtrainError, match=words):
        project.command("plan")


def test_tensor_ranks_need_not_divide_an_expert():
    Architecture.from_config(OLMOE_1B_7B | {"intermediate_size": 1023}).check_layout(ParallelConfig(tensor=2), 4096)


def test_expert_ranks_are_data_parallel_ranks_too(project):
    with pytest.raises(MidtrainError, match="needs a multiple of 4 ranks, and there are 2"):
        project.change(train={"parallel": {"tensor": 2, "expert": 4}}).run(ranks=2)
    with pytest.raises(MidtrainError, match="does not divide among 2 data-parallel"):
        project.change(train={"parallel": {"tensor": 1, "expert": 2}, "micro_batch": 4}).run(ranks=2)


def test_the_load_entropy_runs_from_collapsed_to_even():
    logged = routing_metrics(np.array([[5, 5, 5, 5], [10, 10, 0, 0]], float), np.array([3.0, 0.0]), top_k=2)
    assert logged == {"max_load": [1, 2], "min_load": [1, 0], "load_entropy": [1, 0], "token_entropy": [0.3, 0]}
    assert routing_metrics(np.zeros((2, 4)), np.zeros(2), top_k=2) == {}


def test_a_router_collapses_by_falling_far_or_by_being_low(tmp_path):
    by_step = [[0.95, 0.95, 0.45, 0.9]] * 10 + [[0.8, 0.7, 0.45, 0.9]] * 9 + [[0.8, 0.7, 0.45, 0.1]]
    rows = [{"step": step, "router": {"load_entropy": entropies}} for step, entropies in enumerate(by_step, 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert collapsing_routers(tmp_path) == [
        {"layer": 1, "at_start": 0.95, "now": 0.7},
        {"layer": 2, "at_start": 0.45, "now": 0.45},
    ]


@pytest.mark.slow
def test_status_names_the_layer_whose_router_has_collapsed(project, tmp_path):
    path = save_awkward(tmp_path / "collapsed", "qwen3_moe") / "model.safetensors"
    tensors = load_file(path)
    # All of this layer's logits tie, so every token picks the same experts.
    tensors["model.layers.2.mlp.gate.weight"].zero_()
    save_file(tensors, path, {"format": "pt"})
    project.change(base=str(path.parent), train={"lr": {"peak": 0}}, stages={"anneal": {"tokens": 128}}).run()
    assert project.json("status")["stages"]["anneal"]["collapsing_routers"] == [{"layer": 2, "at_start": 0, "now": 0}]
    shown = project.command("status")
    assert "layer 2's router: load entropy 0.00" in shown and "a router is collapsing" in shown


@pytest.mark.parametrize(
    ("family", "precision", "ranks", "parallel"),
    [
        pytest.param("olmoe", "bf16", 2, {"expert": 2}, marks=pytest.mark.slow),
        *(
            pytest.param(family, precision, ranks, parallel, marks=pytest.mark.exhaustive)
            for family in MOE_FAMILIES
            for precision in ("fp32", "bf16")
            for ranks, parallel in ((1, {}), (2, {"tensor": 2}), (4, {"pipeline": 2, "expert": 2}), (4, {"expert": 4}))
        ),
    ],
    ids=str,
)
def test_the_kernel_check_passes(pools, base, family, precision, ranks, parallel):
    runtime = RuntimeConfig(precision=precision, backend="torch", parallel=parallel)
    verdict = pools[ranks].call("kernel_verdict", open_checkpoint(base(family)).architecture, runtime, None)
    print(verdict)
    assert " agree with" in verdict


@pytest.mark.slow
def test_the_kernel_check_finds_a_token_in_the_wrong_group(pools, base):
    architecture = open_checkpoint(base("qwen3_moe")).architecture
    assert "disagree" in pools[1].call("kernel_verdict", architecture, RuntimeConfig(backend="torch"), "wrong groups")


@pytest.mark.slow
def test_scores_and_gradient_cosines_with_fewer_sequences_on_one_expert_rank(pools, base):
    checkpoint = open_checkpoint(base("olmoe"))
    texts = [documents(5, 17, 30), documents(9, 21, 25)]
    batches = [[make_batch([document], 32) for document in text] for text in texts]
    model = load(base("olmoe"))
    losses = [mean_loss(model, text)[0] for text in texts]
    scores = pools[2].run(ScoreJob(checkpoint, EXPERTS_ON_TWO, batches[0]), Quiet())
    assert sum(each[0].sum() for each in scores) / 49 == pytest.approx(losses[0].item(), abs=1e-4)
    grads = [torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())]) for loss in losses]
    result = pools[2].run(CosineJob(checkpoint, EXPERTS_ON_TWO, *batches), Quiet())
    assert result["cosine"] == pytest.approx(torch.cosine_similarity(*grads, dim=0).item(), abs=1e-4)
    assert result["target_norm"] == pytest.approx(grads[0].norm().item(), abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{"expert": 2}, {"tensor": 2}], ids=str)
def test_scores_along_a_bf16_stage_are_those_of_its_checkpoints(project, parallel):
    watched(project, steps=4, parallel=parallel).change(stages={"anneal": {"precision": "bf16"}}).run(ranks=2)
    # An expert's product rounds by how many tokens it has, and so by which sequences are scored together.
    for live, later in zip(along_the_way(project)[2], evaluated(project, 2, ranks=2), strict=True):
        assert live == pytest.approx(later, abs=1e-6)


@pytest.mark.exhaustive
def test_a_lineage_keeps_its_moments_and_is_souped(project, tmp_path):
    later = {"from": "anneal", "tokens": 256, "mix": {"code": 1}, "parallel": {"expert": 2}}
    project.change(stages={"later": later, "mean": {"soup": ["anneal", "later"]}}).run(ranks=2)
    assert open_reader(open_checkpoint(project.stage("later") / "checkpoints/step-2")).adam_step == 6
    first, second, mean = (load_file(project.stage(name) / "hf/model.safetensors") for name in project.recipe["stages"])
    assert all(torch.equal(mean[name], ((first[name].double() + second[name]) / 2).float()) for name in mean)
    soup(project.stage() / "hf", project.stage("later") / "checkpoints/step-2", "--out", tmp_path / "soup")
    assert (tmp_path / "soup/model.safetensors").read_bytes() == project.exported("mean")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_rehearsal_keeps_the_experts(project, base, monkeypatch, family):
    monkeypatch.chdir(project.folder)
    project.change(base=str(base(family)), train={"parallel": {"expert": 4}}).run("--rehearse")
    stage = Path("runs/rehearsals/work/stages/anneal")
    assert open_checkpoint(stage / "hf").architecture.experts.num_experts == 8
    assert json.loads((stage / "metrics.jsonl").read_text().splitlines()[-1])["balance_loss"] > 0


@pytest.mark.exhaustive
def test_the_doctors_checks_pass(pools, project):
    details = Details()
    pools[2].run(CollectivesJob(EXPERTS_ON_TWO), details)
    pools[2].run(trial_of(project, parallel={"expert": 2}), details)
    assert details[-5:] == ["the expert-parallel group", "load", "steps", "save", "resume"]


@pytest.mark.exhaustive
def test_stock_megatron_and_midtrain_read_each_others_experts(pools, project, tmp_path):
    untied = save_awkward(tmp_path / "base", "qwen3_moe", tie_word_embeddings=False, vocab_size=1024)
    architecture = open_checkpoint(untied).architecture
    project.change(base=str(untied), train={"parallel": {"expert": 2}}).run(ranks=2)
    actual = pools[1].call("load_in_stock_megatron", architecture, str(project.stage() / "checkpoints/step-4"), TOKENS)
    assert farthest(actual, logits_alone(load(project.stage() / "hf"), [TOKENS])) < 1e-4
    saved = str(tmp_path / "iter_0000002")
    logits, _ = pools[2].call("save_as_megatron_lm", architecture, saved, TOKENS, ParallelConfig(expert=2))
    assert open_reader(open_checkpoint(Path(saved), architecture.config)).adam_step == 2
    exported = convert(saved, "hf", tmp_path / "hf", untied / "config.json")
    assert farthest(logits, logits_alone(load(exported), [TOKENS])) < 1e-4
