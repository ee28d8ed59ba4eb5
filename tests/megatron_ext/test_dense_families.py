"""Qwen 2, Mistral, SmolLM3, Phi-3 and GPT-NeoX against transformers, from their files to their exports."""

import copy
import json
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from data_prep.tokenization.tokenizer import SAMPLE_TEXTS, Tokenizer, TokenizerFile
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.formats.megatron_names import param_mappings
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.write_megatron import write_megatron
from megatron_ext.ops.reference import reference_logits
from midtrain_common.errors import MidtrainError, Stopped
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig, RuntimeConfig
from tests.megatron_ext.test_logits import documents, farthest
from tests.megatron_ext.test_training import LAYOUTS_ON_FOUR, LAYOUTS_ON_TWO, UNEVEN, plain_loop
from tests.support.models import load, logits_alone, read_whole, save_awkward
from tests.support.project import Project
from tests.support.tokenizer_kinds import make_tokenizer

SWITCH = 16
"""The length up to which the Phi-3 models take LongRoPE's short factors."""


def longrope(frequencies):
    factors = {
        "short_factor": [1 + n / 4 for n in range(frequencies)],
        "long_factor": [1.5**n for n in range(frequencies)],
    }
    return {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": SWITCH}


# At a width of 128, ten steps magnify rounding to well over 1e-4. test_sensitive_models.py checks that model.
PHI3 = {"hidden_size": 64, "num_attention_heads": 4}
MODELS = {
    "qwen2": ("qwen2", {}),
    "mistral": ("mistral", {}),
    "smollm3": ("smollm3", {}),
    "phi3": ("phi3", PHI3 | longrope(6) | {"partial_rotary_factor": 0.75, "sliding_window": 24}),
    "gpt_neox": ("gpt_neox", {}),
}
VARIANTS = {
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "smollm3 with a list": ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}),
    "phi3 as Phi-3.5": ("phi3", longrope(8) | {"num_key_value_heads": 8, "sliding_window": 262144}),
    "phi3 unscaled": ("phi3", {"tie_word_embeddings": True}),
    "gpt_neox in sequence": (
        "gpt_neox",
        {"use_parallel_residual": False, "hidden_act": "gelu_fast", "rotary_pct": 1.0, "tie_word_embeddings": True},
    ),
}
LAYOUTS = [*((2, layout) for layout in LAYOUTS_ON_TWO), *((4, layout) for layout in LAYOUTS_ON_FOUR)]
LAYOUTS += [
    (2, {"pipeline": 2, "layers": [3, 1]}),
    (2, {"pipeline": 2, "virtual": 2}),
    (4, {"tensor": 2, "pipeline": 2, "virtual": 2, "layers": [0, 2, 1, 1]}),
]
# Tensor parallelism is where biases and fused tensors can go wrong.
IN_CI = [("gpt_neox", 2, {"tensor": 2}), ("gpt_neox", 2, {"tensor": 2, "sequence": False}), ("qwen2", 2, {"tensor": 2})]
LAYOUT_CASES = [
    pytest.param(name, *layout, marks=pytest.mark.slow if (name, *layout) in IN_CI else pytest.mark.exhaustive)
    for name in MODELS
    for layout in LAYOUTS
]
LAYOUT_CASES.append(pytest.param("gpt_neox", 4, {"tensor": 4}, marks=pytest.mark.exhaustive))


def quick_only(name):
    return [pytest.param(model, marks=() if model == name else pytest.mark.slow) for model in MODELS]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    models = MODELS | VARIANTS
    return {
        name: save_awkward(tmp_path_factory.mktemp(family), family, max_position_embeddings=64, **fields)
        for name, (family, fields) in models.items()
    }


@pytest.fixture(scope="module")
def project_on(bases, pools, tmp_path_factory):
    def new(name, tokens):
        project = Project(tmp_path_factory.mktemp("project"), bases[name], pools)
        return project.change(train={"z_loss": 1e-5}, stages={"anneal": {"tokens": tokens}})

    return new


def mean_distances(folder, model):
    """Returns the mean distance of each tensor in an export from the model's."""
    exported = load(folder).state_dict()
    return {name: (exported[name] - tensor).abs().mean().item() for name, tensor in model.state_dict().items()}


def assert_same_model(folder, model):
    distances = mean_distances(folder, model)
    # Where RoPE leaves a key's bias alone, softmax cancels it. Its gradient is rounding noise, which Adam scales up.
    assert max(distance for name, distance in distances.items() if "_key_value.bias" not in name) < 1e-6
    assert farthest(logits_alone(load(folder), documents(9, 31)), logits_alone(model, documents(9, 31))) < 1e-3


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_packed_documents_match_transformers_on_the_base_and_on_its_export(pools, bases, tmp_path, name):
    packed = documents(1, 7, SWITCH, SWITCH + 1, 31)
    checkpoint = open_checkpoint(bases[name])
    actual = pools[1].call("logits", checkpoint, packed)
    assert farthest(actual, logits_alone(load(bases[name]), packed)) < 1e-4
    reader = open_reader(checkpoint)
    tensors = {key: read_whole(reader, key) for key in reader.shapes}
    assert farthest(reference_logits(checkpoint.architecture, tensors, torch.tensor(packed[-1])), actual[-31:]) < 1e-4
    export(reader, tmp_path / "hf", "fp32", None, {})
    assert farthest(actual, logits_alone(load(tmp_path / "hf"), packed)) < 1e-4
    assert open_checkpoint(tmp_path / "hf").architecture == checkpoint.architecture


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        ("mistral", {"type": "yarn", "factor": 4}),
        ("smollm3", {"type": "yarn", "factor": 4}),
        ("phi3", {"type": "longrope", "factor": 8, "long_factor": [1, 2, 3, 5, 7, 8]}),
        ("gpt_neox", {"type": "yarn", "factor": 4, "theta": 50}),
    ],
)
def test_an_extension_matches_transformers_on_the_export(pools, bases, tmp_path, name, rope):
    checkpoint = open_checkpoint(bases[name])
    reader = open_reader(checkpoint)
    reader.architecture = checkpoint.architecture.with_rope(Rope(**rope), 100)
    export(reader, tmp_path / "hf", "fp32", None, {})
    packed = documents(100, 9)
    actual = pools[1].call("logits", checkpoint, packed, reader.architecture)
    assert farthest(actual, logits_alone(load(tmp_path / "hf"), packed)) < 1e-4
    assert farthest(actual, logits_alone(load(bases[name]), packed)) > 0.01


@pytest.mark.parametrize("name", ["phi3", "gpt_neox"])
def test_fused_tensors_come_back_from_megatron_in_small_pieces(bases, tmp_path, monkeypatch, name):
    monkeypatch.setattr("megatron_ext.checkpoint.reader.SLAB_ELEMENTS", 5000)
    write_megatron(open_reader(open_checkpoint(bases[name])), tmp_path / "megatron", None, {})
    export(open_reader(open_checkpoint(tmp_path / "megatron")), tmp_path / "hf", "fp32", None, {})
    before, after = (load_file(folder / "model.safetensors") for folder in (bases[name], tmp_path / "hf"))
    assert before.keys() == after.keys() and all(torch.equal(before[key], after[key]) for key in before)


def test_the_buffers_in_pythias_files_are_passed_over(tmp_path):
    path = save_awkward(tmp_path, "gpt_neox") / "model.safetensors"
    buffers = {"bias": torch.ones(1, 1, 4, 4), "masked_bias": torch.tensor(-1e9), "rotary_emb.inv_freq": torch.ones(3)}
    save_file(load_file(path) | {f"gpt_neox.layers.0.attention.{key}": value for key, value in buffers.items()}, path)
    assert read_whole(open_reader(open_checkpoint(tmp_path)), "model.layers.0.self_attn.o_proj.bias").shape == (96,)


@pytest.mark.parametrize("name", MODELS)
def test_checkpoints_have_only_stock_megatrons_keys(pools, bases, name):
    architecture = open_checkpoint(bases[name]).architecture
    keys = [mapping.key for mapping in param_mappings(architecture)]
    assert pools[1].call("keys_not_in_stock_megatron", architecture, keys) == set()


@pytest.mark.parametrize("name", quick_only("gpt_neox"))
def test_ten_steps_match_a_plain_loop(project_on, name):
    project = project_on(name, 1280).change(train={"z_loss": 1e-2, "micro_batch": 2})
    project.run()
    model, curve = plain_loop(project, 10, 1e-2, spared=("embed_tokens", "embed_in"))
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    assert_same_model(project.stage() / "hf", model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("no_decay", "spared", "recompute"),
    [("norms", "norm", True), ("biases", ".bias", ["layernorm", "mlp", "core_attn"])],
)
def test_biases_and_layer_norms_can_be_spared_weight_decay_also_under_recomputation(
    project_on, no_decay, spared, recompute
):
    project = project_on("gpt_neox", 512).change(train={"optimizer": {"no_decay": [no_decay]}, "recompute": recompute})
    project.run()
    assert_same_model(project.stage() / "hf", plain_loop(project, 4, 1e-5, spared=(spared,))[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_seeds_are_scored_and_averaged_and_the_recipe_is_rehearsed(project_on, monkeypatch, name):
    project = project_on(name, 256).change(data={"holdout_tokens": 200}, evals={"web": {"loss": "web"}})
    project.change(stages={"anneal": {"seeds": [1, 2]}, "merged": {"soup": ["anneal"]}}).run()
    first, second = (load(project.stage(f"anneal-seed{seed}") / "hf") for seed in (1, 2))
    first.load_state_dict({key: (value + second.state_dict()[key]) / 2 for key, value in first.state_dict().items()})
    assert max(mean_distances(project.stage("merged") / "hf", first).values()) < 1e-7
    monkeypatch.chdir(project.folder)
    project.run("--rehearse")
    (rehearsed,) = project.folder.glob("**/rehearsals/*/stages/merged/hf")
    assert load(rehearsed).config.model_type == name


@pytest.mark.parametrize("is_qwens", [True, False])
def test_only_a_qwen2_with_a_foreign_tokenizer_is_exported_with_code(bases, tmp_path, is_qwens):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", "byte_level")
    if is_qwens:
        bpe = json.loads(tokenizer.file.path.read_text())["model"]
        qwens = transformers.Qwen2Tokenizer(vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"])))
        qwens.save_pretrained(tmp_path / "qwens")
        tokenizer = Tokenizer(TokenizerFile(tmp_path / "qwens/tokenizer.json"))
    (saved := tmp_path / "saved").mkdir()
    tokenizer.save(saved)
    export(open_reader(open_checkpoint(bases["qwen2"])), tmp_path / "hf", "fp32", saved, {})
    assert bool(list((tmp_path / "hf").glob("*.py"))) != is_qwens
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        for trusted in (None, True):
            theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=trusted)
            assert theirs(list(SAMPLE_TEXTS))["input_ids"] == [
                ids[:-1] for ids in tokenizer.encode_documents(SAMPLE_TEXTS)
            ]


def test_a_pretrained_gpt_neox_needs_its_precision_and_z_loss_stated(project_on, bases):
    project = project_on("gpt_neox", 512)
    del project.recipe["train"]["precision"], project.recipe["train"]["z_loss"]
    with pytest.raises(MidtrainError, match=r"state precision and z_loss .* Safe: precision: fp32, z_loss: 0\."):
        project.run()
    project.change(base=str(bases["mistral"]), evals={"web": {"loss": "web"}})
    with pytest.raises(MidtrainError, match="state precision for a gpt_neox model"):
        project.command("eval", bases["gpt_neox"])
    del project.recipe["evals"]
    project.recipe |= {"base": {"init": str(bases["gpt_neox"])}, "tokenizer": str(bases["gpt_neox"])}
    assert project.json("plan")["steps"]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", quick_only("gpt_neox"))
def test_the_kernel_check_passes(pools, bases, name, precision):
    runtime = RuntimeConfig(precision=precision, backend="torch")
    assert " agree with" in pools[1].call("kernel_verdict", open_checkpoint(bases[name]).architecture, runtime, None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"pipeline": 2}, {"context": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_kernel_check_passes_in_each_layout(pools, bases, name, parallel):
    runtime = RuntimeConfig(precision="fp32", parallel=ParallelConfig(**parallel))
    assert " agree with" in pools[2].call("kernel_verdict", open_checkpoint(bases[name]).architecture, runtime, None)


@pytest.fixture(scope="module")
def on_one_rank(project_on):
    """A function that gives a model's curve and weights after four steps on one rank."""

    @cache
    def train(name):
        (project := project_on(name, 2048).change(train=UNEVEN)).run()
        return project.curve(), load(project.stage() / "hf")

    return train


@pytest.fixture(scope="module")
def after_one_step(project_on):
    """A function that gives a project whose run stopped after one step on two ranks, of this kind of parallelism."""

    @cache
    def begin(name, kind):
        project = project_on(name, 2048).change(train=UNEVEN | {"parallel": {kind: 2}, "micro_batch": 2})
        with pytest.raises(Stopped):
            project.run(ranks=2, stop_after=1)
        return project

    return begin


@pytest.mark.parametrize(("name", "ranks", "parallel"), LAYOUT_CASES, ids=str)
def test_a_layout_resumes_another_and_matches_one_rank(on_one_rank, after_one_step, tmp_path, name, ranks, parallel):
    project = copy.copy(after_one_step(name, "pipeline" if "tensor" in parallel else "tensor"))
    project.work = shutil.copytree(project.work, tmp_path / "work", symlinks=True)
    project.recipe = project.recipe | {
        "workdir": str(project.work),
        "train": project.recipe["train"] | {"parallel": parallel},
    }
    first_step = project.metrics()
    project.run(ranks=ranks)
    curve, model = on_one_rank(name)
    assert project.metrics()[:1] == first_step
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    assert_same_model(project.stage() / "hf", model)
