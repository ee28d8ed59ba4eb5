"""Olmo Hybrid against transformers, against OLMo-core's own trainer, and across layouts."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.formats.olmo_core import hugging_face_config
from megatron_ext.checkpoint.identify import open_checkpoint, random_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.write_megatron import write_megatron
from megatron_ext.config.architecture import Architecture
from megatron_ext.ops.reference import reference_logits
from midtrain_common.errors import MidtrainError, Stopped
from recipes.loading.loader import SHIPPED
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig, RuntimeConfig
from tests.megatron_ext.test_logits import documents, exported_with, farthest
from tests.megatron_ext.test_training import LAYOUTS_ON_FOUR, LAYOUTS_ON_TWO, plain_loop
from tests.support.hybrid import resume_olmo_core_run, save_awkward_hybrid, unpack_olmo_core_run
from tests.support.models import awkward_config, load, logits_alone, mean_loss, read_whole
from tests.support.project import Project

# Some are shorter than the convolution. Others begin and end inside the delta rule's chunks, and on their edges.
PACKED = documents(1, 2, 61, 64, 150, 3, 31)
SEVEN_B = json.loads((SHIPPED / "shapes" / "olmo-hybrid-7b.json").read_text())
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_awkward_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def olmo_core_run(tmp_path_factory):
    return unpack_olmo_core_run(tmp_path_factory.mktemp("olmo-core"))


@pytest.fixture
def new_project(tmp_path, base, pools):
    numbers = itertools.count()
    return lambda: Project(tmp_path / f"project{next(numbers)}", base, pools)


def assert_same_weights(folder, model):
    exported = load(folder).state_dict()
    assert max((exported[name] - p).abs().mean().item() for name, p in model.named_parameters()) < 1e-6


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"linear_num_value_heads": 4, "linear_allow_neg_eigval": False, "linear_conv_kernel_dim": 3},
        {"rope_parameters": {"rope_theta": None}, "layer_types": ["full_attention", "linear_attention"] * 2},
    ],
    ids=["grouped values", "other gates", "no rope"],
)
def test_packed_documents_and_the_export_match_transformers(pools, tmp_path, changes):
    checkpoint = open_checkpoint(save_awkward_hybrid(tmp_path / "base", **changes))
    expected = logits_alone(load(checkpoint.path), PACKED)
    assert farthest(pools[1].call("logits", checkpoint, PACKED), expected) < 1e-4
    reader = open_reader(checkpoint)
    tensors = {name: read_whole(reader, name) for name in reader.shapes}
    plain = [reference_logits(checkpoint.architecture, tensors, torch.from_numpy(tokens)) for tokens in PACKED]
    assert farthest(torch.cat(plain), expected) < 1e-4
    export(reader, tmp_path / "hf", "fp32", None, {})
    assert farthest(logits_alone(load(tmp_path / "hf"), PACKED), expected) < 1e-4
    # The names of the released files, which vLLM needs.
    names = {
        f"model.layers.1.{name}.weight" for name in ("linear_attn.q_conv1d", "linear_attn.o_norm", "input_layernorm")
    }
    assert names <= load_file(tmp_path / "hf" / "model.safetensors").keys()


@pytest.mark.parametrize("rope", [{"type": "none"}, {"type": "yarn", "factor": 4}], ids=str)
def test_transformers_reads_a_changed_rope_from_the_export(pools, base, tmp_path, rope):
    checkpoint = open_checkpoint(base)
    packed = documents(100, 20)
    architecture = exported_with(checkpoint, rope, tmp_path / "hf")
    actual = pools[1].call("logits", checkpoint, packed, architecture)
    assert farthest(actual, logits_alone(load(tmp_path / "hf"), packed)) < 1e-4
    assert farthest(actual, logits_alone(load(base), packed)) > 0.01
    assert open_checkpoint(tmp_path / "hf").architecture == architecture


def test_an_export_is_refused_if_transformers_would_keep_rope(base, tmp_path, monkeypatch):
    checkpoint = open_checkpoint(base)
    with_rope = checkpoint.architecture.exported_config()
    monkeypatch.setattr("megatron_ext.checkpoint.export.served_config", lambda _: dict(with_rope))
    with pytest.raises(MidtrainError, match="rotates layer 3"):
        exported_with(checkpoint, {"type": "none"}, tmp_path / "hf")


def test_rope_can_be_taken_out_and_only_a_theta_puts_it_back():
    without = Architecture.from_config(SEVEN_B).with_rope(Rope(type="none"), 65_536)
    assert (without.rope_of(3), without.max_length) == (None, 65_536)
    assert without.with_rope(Rope(type="none"), 131_072).max_length == 131_072
    assert without.with_rope(Rope(theta=5e5), 8192) == Architecture.from_config(SEVEN_B)
    for spelling in ({"rope_theta": None}, {"rope_parameters": {"rope_theta": None}}):
        assert Architecture.from_config(SEVEN_B | spelling) == without
    with pytest.raises(MidtrainError, match="no RoPE to change"):
        without.with_rope(Rope(type="yarn", factor=2), 131_072)
    with pytest.raises(ValueError, match="no use for theta"):
        Rope(type="none", theta=5e5)


def test_other_families_keep_their_rope():
    config = awkward_config("olmo2").to_diff_dict()
    with pytest.raises(MidtrainError, match="needs a family that transformers runs without RoPE"):
        Architecture.from_config(config).with_rope(Rope(type="none"), 64)
    with pytest.raises(MidtrainError, match="'none' is not supported"):
        Architecture.from_config(config | {"rope_parameters": {"rope_type": "none"}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": ...}, "has no rope_theta"),
        ({"linear_num_value_heads": 45}, "must divide linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be a whole number"),
        ({"layer_types": ["linear_attention"] * 32}, "must have both"),
        ({"layer_types": ["linear_attention", "sliding_attention"] * 16}, "layer_types must name"),
        ({"linear_use_gate": False}, "would be ignored"),
    ],
)
def test_a_config_that_says_something_else_is_refused(changes, message):
    with pytest.raises(MidtrainError, match=message):
        Architecture.from_config({key: value for key, value in (SEVEN_B | changes).items() if value is not ...})


def test_a_layout_must_divide_the_recurrent_heads():
    architecture = Architecture.from_config(SEVEN_B | {"linear_num_key_heads": 15})
    with pytest.raises(MidtrainError, match=r"does not divide Gated DeltaNet's key heads \(15\)"):
        architecture.check_layout(ParallelConfig(context=2), 8192)


def test_the_7b_has_the_released_tensors_and_only_its_attention_grows_with_length():
    architecture = Architecture.from_config(SEVEN_B)
    assert len(architecture.shapes()) == 523
    growth = architecture.flops_per_token(16_384) - architecture.flops_per_token(8192)
    assert growth == 6 * 8 * 3840 * 8192


def test_a_new_model_forgets_at_the_rates_that_transformers_draws_from():
    reader = open_reader(random_checkpoint(SEVEN_B))
    rates = read_whole(reader, "model.layers.0.linear_attn.A_log").exp()
    steps = torch.nn.functional.softplus(read_whole(reader, "model.layers.0.linear_attn.dt_bias"))
    assert 0 < rates.min() < 1 and 15 < rates.max() < 16
    assert 1e-3 < steps.min() < 2e-3 and 0.09 < steps.max() < 0.1


@pytest.mark.slow
def test_the_decay_rates_are_spared_weight_decay_with_the_biases(project):
    project.change(train={"optimizer": {"no_decay": ["biases"]}}, stages={"anneal": {"tokens": 256}}).run()
    assert_same_weights(project.stage() / "hf", plain_loop(project, 2, 1e-5, spared=("dt_bias", "A_log"))[0])


def test_ten_steps_match_a_plain_loop(project):
    project.change(train={"z_loss": 1e-2, "micro_batch": 4}, stages={"anneal": {"tokens": 1280}}).run()
    model, curve = plain_loop(project, 10, 1e-2)
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    assert_same_weights(project.stage() / "hf", model)


@pytest.mark.parametrize(
    ("run", "ranks", "parallel"),
    [
        ("with_rope", 1, {}),
        pytest.param("without_rope", 2, {"context": 2}, marks=pytest.mark.slow),
        pytest.param("without_rope", 1, {}, marks=exhaustive),
        pytest.param("with_rope", 4, {"tensor": 2, "pipeline": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_olmo_cores_own_curves_from_its_checkpoint_and_moments(project, olmo_core_run, run, ranks, parallel):
    expected = resume_olmo_core_run(project, olmo_core_run, run)
    project.change(train={"parallel": parallel}).run(ranks=ranks)
    curve = [row[key] for row in expected[run] for key in ("cross_entropy", "grad_norm")]
    assert project.curve() == pytest.approx(curve, abs=1e-4)
    for key in ("z_loss", "lr"):
        assert [row[key] for row in project.metrics()] == pytest.approx([row[key] for row in expected[run]], rel=1e-4)
    # The last step's rate is zero, so transformers must find its loss in the export.
    assert mean_loss(load(project.stage() / "hf"), expected["input_ids"])[0].item() == pytest.approx(
        curve[-2], abs=1e-4
    )
    assert open_reader(open_checkpoint(project.stage() / "checkpoints/step-10")).adam_step == 18


def test_conversion_keeps_olmo_cores_weights_and_moments(olmo_core_run, tmp_path):
    theirs = open_reader(open_checkpoint(olmo_core_run / "step8"))
    write_megatron(theirs, tmp_path / "megatron", None, {})
    ours = open_reader(open_checkpoint(tmp_path / "megatron"))
    assert (ours.architecture, ours.adam_step) == (theirs.architecture, 8)
    for name, kind in itertools.product(theirs.shapes, ("param", "exp_avg", "exp_avg_sq")):
        assert torch.equal(read_whole(ours, name, kind), read_whole(theirs, name, kind))


def test_an_olmo_core_config_without_rope(olmo_core_run):
    config = hugging_face_config(json.loads((olmo_core_run / "config-without-rope.json").read_text()))
    with_rope = open_checkpoint(olmo_core_run / "step8").architecture
    assert Architecture.from_config(config) == with_rope.with_rope(Rope(type="none"), 96)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("block.gdn.name", "reordered_norm", "no export could compute"),
        ("block.attn.name", "default", "'reordered_norm'"),
        ("block.gdn.sequence_mixer.norm_eps", 1e-6, "norm_eps is 1e-06"),
        ("block.gdn.sequence_mixer.conv_bias", True, "conv_bias is True"),
        ("block.gdn.feed_forward.hidden_size", 48, "differ in size"),
        ("block_pattern", ["gdn", "attn"], "sliding window"),
    ],
)
def test_an_olmo_core_model_that_transformers_cannot_express_is_refused(olmo_core_run, path, value, message):
    config = json.loads((olmo_core_run / "step8" / "config.json").read_text())
    *parents, key = path.split(".")
    section = config["model"]
    for parent in parents:
        section = section[parent]
    section[key] = value
    with pytest.raises(MidtrainError, match=message):
        hugging_face_config(config)


# Best fit leaves uneven padding, and the documents cross chunks of the delta rule and context-parallel ranks.
UNEVEN = {"seq_len": 96, "batch_tokens": 768, "micro_batch": 2, "packing": "best_fit", "z_loss": 1e-3}
STAGE = {"anneal": {"tokens": 3 * 768, "rope": {"type": "yarn", "factor": 3}}}
LAYOUTS = [
    *((2, layout) for layout in LAYOUTS_ON_TWO),
    *((4, layout) for layout in [*LAYOUTS_ON_FOUR, {"tensor": 4}]),
    (2, {"pipeline": 2, "layers": [3, 1]}),
    (2, {"pipeline": 2, "virtual": 2}),
    (4, {"pipeline": 2, "virtual": 2, "tensor": 2}),
    (4, {"pipeline": 2, "layers": [1, 3], "context": 2}),
]


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory, base, pools):
    project = Project(tmp_path_factory.mktemp("one-rank"), base, pools).change(train=UNEVEN, stages=STAGE)
    project.run()
    return project.curve(), load(project.stage() / "hf")


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(n, marks=pytest.mark.slow if n == 1 else exhaustive, id=str(LAYOUTS[n]))
        for n in range(len(LAYOUTS))
    ],
)
def test_a_layout_matches_one_rank_and_another_resumes_from_it(project, on_one_rank, index):
    (ranks, parallel), (next_ranks, next_parallel) = LAYOUTS[index], LAYOUTS[(index + 2) % len(LAYOUTS)]
    with pytest.raises(Stopped):
        project.change(train=UNEVEN | {"parallel": parallel}, stages=STAGE).run(ranks=ranks, stop_after=2)
    project.recipe["train"] |= {"parallel": next_parallel, "recompute": index % 2 == 1 or ["layernorm", "mlp"]}
    project.run(ranks=next_ranks)
    assert project.curve() == pytest.approx(on_one_rank[0], abs=1e-4)
    assert_same_weights(project.stage() / "hf", on_one_rank[1])


@pytest.mark.parametrize(
    ("ranks", "runtime"),
    [
        (1, {"precision": "bf16"}),
        pytest.param(1, {"precision": "fp32"}, marks=exhaustive),
        *(
            pytest.param(2, {"precision": "fp32", "parallel": {key: 2}, "recompute": True}, marks=exhaustive)
            for key in ("tensor", "pipeline", "context")
        ),
    ],
    ids=str,
)
def test_the_kernel_check_passes_at_the_7bs_head_sizes(pools, ranks, runtime):
    verdict = pools[ranks].call("kernel_verdict", Architecture.from_config(SEVEN_B), RuntimeConfig(**runtime), None)
    assert " agree with" in verdict and "Gated DeltaNet runs" in verdict


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["gated_delta_rule", "short_convolution"])
def test_the_kernel_check_finds_what_crosses_documents_even_in_bf16(pools, operation):
    assert "disagree" in pools[1].call(
        "hybrid_rank_side:verdict_with_a_leak", Architecture.from_config(SEVEN_B), operation
    )


@pytest.mark.parametrize(
    ("fla", "is_used", "reason"),
    [
        ("sound", True, "runs on flash-linear-attention"),
        ("absent", False, "is not installed"),
        ("raises", False, "failed with RuntimeError"),
        ("ignores documents", False, "is off by"),
        ("nan in a gradient", False, "is off by nan"),
    ],
)
def test_fla_is_used_only_where_it_agrees_with_the_plain_path(pools, fla, is_used, reason):
    chose_fla, description = pools[1].call("hybrid_rank_side:choice_of_kernel", fla)
    assert chose_fla == is_used and reason in description
