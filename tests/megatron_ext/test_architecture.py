import json

import pytest
import transformers

from megatron_ext.checkpoint import export_check
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError
from recipes.schema.rope import Rope
from tests.support.models import FAMILIES

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 8, "num_attention_heads": 32}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_silent_config_means_what_it_means_to_transformers(family):
    spelled_out = json.loads(transformers.AutoConfig.for_model(family, **SIZES).to_json_string())
    ours = Architecture.from_config({"model_type": family, **SIZES})
    theirs = Architecture.from_config(spelled_out)
    assert (ours.differences(theirs), ours.max_length) == ([], theirs.max_length)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mixtral"}, "'mixtral' is not supported"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"clip_qkv": 8.0}, "'clip_qkv' would be ignored"),
        ({"model_type": "llama", "sliding_window": 128}, "'sliding_window' would be ignored"),
        ({"architectures": ["Olmo3ForSequenceClassification"]}, "not Olmo3ForCausalLM"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "which layers"),
    ],
)
def test_what_we_would_ignore_is_refused(changes, words):
    with pytest.raises(MidtrainError, match=words):
        Architecture.from_config({"model_type": "olmo3", **SIZES, **changes})


def test_an_extension_changes_only_its_own_keys_in_both_spellings(awkward):
    base = open_checkpoint(awkward["olmo3"]).architecture
    config = base.with_rope(Rope(type="yarn", factor=4), 64).exported_config()
    changed = {key for key in config if config[key] != base.config.get(key)}
    assert changed == {"rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings"}
    assert config["max_position_embeddings"] == 128
    assert config["rope_parameters"]["sliding_attention"]["rope_type"] == "default"
    for spelling in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        without = Architecture.from_config({key: value for key, value in config.items() if key not in spelling})
        assert without.ropes == config["rope_parameters"]


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_second_extension_counts_from_the_first_length(awkward, kind):
    base = open_checkpoint(awkward["llama"]).architecture
    twice = base.with_rope(Rope(type=kind, factor=2), 64).with_rope(Rope(type="yarn", factor=8), 128)
    assert (twice.ropes, twice.max_length) == (base.with_rope(Rope(type="yarn", factor=8), 128).ropes, 256)


def test_a_transformers_that_scales_sliding_layers_fails_the_export(awkward, tmp_path, monkeypatch):
    real = transformers.AutoConfig.from_pretrained

    def misread(folder):
        config = real(folder)
        config.rope_parameters["sliding_attention"] = config.rope_parameters["full_attention"]
        return config

    weights = open_reader(open_checkpoint(awkward["olmo3"]))
    weights.architecture = weights.architecture.with_rope(Rope(type="yarn", factor=8, original_length=8192), 64)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", misread)
    with pytest.raises(MidtrainError, match=r"rotates layer 0 \(sliding_attention\)"):
        export(weights, tmp_path / "hf", "fp32", None, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "rope", [{"type": "linear", "factor": 8}, {"type": "llama3", "factor": 32}, {"type": "yarn", "factor": 8}]
)
def test_rotations_match_transformers_at_olmos_real_sizes(rope):
    config = {"model_type": "olmo3", **SIZES, "head_dim": 128, "max_position_embeddings": 8192}
    architecture = Architecture.from_config(config).with_rope(Rope(**rope), 65_536)
    theirs = transformers.Olmo3Config(**architecture.exported_config())
    assert export_check.rope_problem(theirs, architecture) is None
