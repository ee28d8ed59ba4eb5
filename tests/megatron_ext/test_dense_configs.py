"""The configs of the dense families beyond Llama: those that their authors published, and those that are refused."""

import json

import pytest
import torch
import transformers

from megatron_ext.checkpoint.export_check import rope_problem, shape_problem
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.miniature import miniature_config
from megatron_ext.config.serving import FAILS, READERS, SGLANG, reader_verdicts, served_config
from megatron_ext.config.sizes import FULL_ATTENTION
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import SHIPPED
from recipes.schema.rope import Rope

DENSE = ["qwen2", "mistral", "smollm3", "phi3", "gpt_neox"]
SIZES = {
    "vocab_size": 99,
    "hidden_size": 512,
    "intermediate_size": 8,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
}


def model(family, vocab, hidden, ffn, layers, heads, **fields):
    """A config with the fields that every published one has."""
    usual = {"hidden_act": "silu", "initializer_range": 0.02, "use_cache": True, "torch_dtype": "bfloat16"}
    sizes = dict(zip(SIZES, (vocab, hidden, ffn, layers, heads), strict=True))
    return {"model_type": family, "bos_token_id": 1, "eos_token_id": 2, **usual, **sizes, **fields}


PHI35 = json.loads((SHIPPED / "shapes/phi35-mini.json").read_text()) | {
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    **{"attention_bias": False, "attention_dropout": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "pad_token_id": 32000},
}
PHI4_MINI = PHI35 | {
    **{"vocab_size": 200064, "num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True},
    **{"partial_rotary_factor": 0.75, "full_attn_mod": 1, "interpolate_factor": 1},
    **{"lm_head_bias": False, "mlp_bias": False},
}
NEOX = {"layer_norm_eps": 1e-5, "rotary_emb_base": 10000, "rotary_pct": 0.25, "tie_word_embeddings": False}
QWEN = {"num_key_value_heads": 2, "rope_theta": 1e6, "tie_word_embeddings": True, "max_window_layers": 24}
QWEN |= {"sliding_window": 32768, "use_sliding_window": False, "use_mrope": False}
SMOLLM3 = {"rope_theta": 5e6, "no_rope_layers": [1, 1, 1, 0] * 9, "no_rope_layer_interval": 4, "pretraining_tp": 2}
SMOLLM3 |= {"layer_types": [FULL_ATTENTION] * 36, "max_window_layers": 28, "mlp_bias": False, "attention_bias": False}
SMOLLM3 |= {"sliding_window": None, "use_sliding_window": False, "rope_scaling": None}
NEOX_20B = NEOX | {"hidden_act": "gelu_fast", "attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}
# Each model's config, and its window.
PUBLISHED = {
    "Qwen2.5-0.5B": (model("qwen2", 151936, 896, 4864, 24, 14, **QWEN), None),
    "Mistral-7B-v0.1": (model("mistral", 32000, 4096, 14336, 32, 32, sliding_window=4096), 4096),
    "Mistral-Nemo": (model("mistral", 131072, 5120, 14336, 40, 32, head_dim=128, sliding_window=None), None),
    "SmolLM3-3B": (model("smollm3", 128256, 2048, 11008, 36, 16, **SMOLLM3), None),
    "Phi-3.5-mini": (PHI35, 262144),
    "Phi-4-mini": (PHI4_MINI, 262144),
    "Pythia-70M": (model("gpt_neox", 50304, 512, 2048, 6, 8, **NEOX, hidden_act="gelu"), None),
    "GPT-NeoX-20B": (model("gpt_neox", 50432, 6144, 24576, 44, 64, **NEOX_20B), None),
}


def in_transformers(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_and_its_export_have_the_tensors_and_rotations_of_transformers(name, tmp_path):
    config, window = PUBLISHED[name]
    architecture = Architecture.from_config(config)
    assert {architecture.window_of(layer) for layer in range(architecture.num_layers)} == {window}
    served = served_config(architecture)
    assert "auto_map" not in served and Architecture.from_config(served) == architecture
    assert FAILS not in reader_verdicts(architecture).values()
    for spelling in (config, served):
        theirs = in_transformers(spelling, tmp_path)
        assert getattr(theirs, "sliding_window", None) == window
        assert shape_problem(theirs, architecture) is None
        assert rope_problem(theirs, architecture) is None


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_miniature_keeps_the_family_and_is_a_model_to_transformers(name, tmp_path):
    real = Architecture.from_config(PUBLISHED[name][0])
    sizes = {"ffn_hidden_size": 8, "head_dim": 16, "num_heads": 8, "num_kv_heads": 2, "sliding_window": 4}
    config = miniature_config(real, layer_types=real.layer_types[:2], **sizes) | {"vocab_size": 99}
    small = Architecture.from_config(config)
    assert small.sliding_window == (real.sliding_window and 4)
    assert [small.rope_key(layer) for layer in (0, 1)] == [real.rope_key(layer) for layer in (0, 3)]
    theirs = in_transformers(served_config(small), tmp_path)
    assert theirs.model_type == real.spec.model_type and shape_problem(theirs, small) is None
    assert transformers.AutoModelForCausalLM.from_config(theirs)(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize("family", DENSE)
def test_a_silent_config_means_what_it_means_to_transformers(family):
    spelled_out = json.loads(transformers.AutoConfig.for_model(family, **SIZES).to_json_string())
    ours = Architecture.from_config({"model_type": family, **SIZES})
    theirs = Architecture.from_config(spelled_out)
    assert (ours.differences(theirs), ours.max_length) == ([], theirs.max_length)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "smollm3"])
def test_null_key_value_heads_are_as_many_as_the_query_heads(family):
    config = {**SIZES, "num_attention_heads": 64, "num_key_value_heads": None}
    theirs = transformers.AutoConfig.for_model(family, **config)
    assert Architecture.from_config({"model_type": family, **config}).num_kv_heads == theirs.num_key_value_heads


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen2", {"dual_chunk_attention_config": {}}, "would be ignored"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("mistral", {"layer_types": [FULL_ATTENTION] * 8}, "'layer_types' would be ignored"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("smollm3", {"sliding_window": 8}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [3, 7]}, "for each of 8 layers"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("phi3", {"head_dim": 8}, "add up to hidden_size"),
        ("phi3", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "cannot have RoPE type 'linear'"),
        ("phi3", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "'longrope' lacks long_factor"),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.25}}, "both 0.25 and"),
        ("phi3", {"rope_scaling": PHI35["rope_scaling"]}, "needs 8 numbers"),
        ("phi3", {"rope_scaling": PHI35["rope_scaling"] | {"original_max_position_embeddings": 8}}, "both 4096 and 8"),
        ("gpt_neox", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("gpt_neox", {"attention_bias": False}, "attention_bias"),
        ("gpt_neox", {"hidden_dropout": 0.1}, "hidden_dropout"),
        ("gpt_neox", {"num_key_value_heads": 2}, "as many key-value heads"),
        ("gpt_neox", {"rms_norm_eps": 1e-6}, "'rms_norm_eps' would be ignored"),
        ("gpt_neox", {"rope_theta": 5e5}, "would take 10000"),
        ("gpt_neox", {"rotary_pct": 0.5, "partial_rotary_factor": 0.25}, "would take 0.5"),
        ("gpt_neox", {"rotary_pct": 0.2}, "rotate 3 of"),
        ("gpt_neox", {"rotary_pct": 0}, "above 0"),
    ],
)
def test_what_would_be_ignored_or_read_in_two_ways_is_refused(family, changes, words):
    with pytest.raises(MidtrainError, match=words):
        Architecture.from_config({"model_type": family, **SIZES, **changes})


def test_phi3_takes_the_old_name_of_longrope():
    older = PHI35 | {"rope_scaling": PHI35["rope_scaling"] | {"type": "su"}}
    assert Architecture.from_config(older) == Architecture.from_config(PHI35)


def test_a_further_extension_of_phi_keeps_its_short_factors_and_must_be_longrope():
    phi = Architecture.from_config(PHI35)
    longer = phi.with_rope(Rope(type="longrope", factor=64), 8192)
    assert longer.ropes[FULL_ATTENTION]["short_factor"] == PHI35["rope_scaling"]["short_factor"]
    assert (longer.original_length, longer.max_length) == (4096, 262144)
    with pytest.raises(MidtrainError, match="cannot have RoPE type 'yarn'"):
        phi.with_rope(Rope(type="yarn", factor=64), 8192)


def test_the_card_says_that_sglang_has_no_window_for_mistral():
    verdicts = reader_verdicts(Architecture.from_config(PUBLISHED["Mistral-7B-v0.1"][0]))
    assert [reader for reader in READERS if "ONLY UP TO 4,096" in verdicts[reader]] == [SGLANG]
