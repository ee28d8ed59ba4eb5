"""OLMo-core's config and tensor names, in Hugging Face's terms. OLMo-core itself is not needed."""

import re
from typing import Any, NamedTuple

from megatron_ext.checkpoint.formats.megatron_names import StateKind
from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture
from megatron_ext.config.delta_net import OUTPUT_NORM_EPS
from megatron_ext.config.rope_config import ORIGINAL
from megatron_ext.config.sizes import FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

# OLMo-core's module names, by Hugging Face's.
OUTER_NAMES = {EMBEDDING: "embeddings", HEAD: "lm_head.w_out", FINAL_NORM: "lm_head.norm"}
LAYER_NAMES = {
    "self_attn.q_proj": "attention.w_q",
    "self_attn.k_proj": "attention.w_k",
    "self_attn.v_proj": "attention.w_v",
    "self_attn.o_proj": "attention.w_out",
    "self_attn.q_norm": "attention.q_norm",
    "self_attn.k_norm": "attention.k_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "post_attention_layernorm": "attention_norm",
    "post_feedforward_layernorm": "feed_forward_norm",
    **{f"linear_attn.{name}_proj": f"attention.w_{name}" for name in "qkvabg"},
    "linear_attn.o_proj": "attention.w_out",
    **{f"linear_attn.{name}": f"attention.{name}" for name in ("q_conv1d", "k_conv1d", "v_conv1d", "o_norm")},
    "linear_attn.A_log": "attention.A_log",
    "linear_attn.dt_bias": "attention.dt_bias",
}
PRE_NORM_NAMES = LAYER_NAMES | {"input_layernorm": "attention_norm", "post_attention_layernorm": "feed_forward_norm"}
"""The same for a layer whose norms come before its two branches."""
# Fields that choose a kernel, a storage type or the initial weights, and leave the function as it is.
INERT_FIELDS = {"_CLASS_", "dtype", "backend", "use_flash", "full_precision", "loss_implementation", "freeze_params"}
VERSION_1_FIELDS = ("compile", "dp_config", "tp_config", "ac_config", "float8_config")
"""How the model was run, which OLMo-core 1 kept under `model`."""
INERT_PREFIXES = ("init_", "embedding_init_")


class BlockConfig(NamedTuple):
    """What OLMo-core's config says of one layer."""

    layer_type: str
    sizes: Json
    """Fields of a Hugging Face config."""
    window: int | None = None
    rope: Json | None = None
    """Hugging Face's `rope_parameters`."""


def stored_key(architecture: Architecture, name: str, kind: StateKind) -> str:
    """Returns the key in an OLMo-core checkpoint of the tensor with this Hugging Face name, or of its Adam moment."""
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.+?)(\.weight|)", name):
        layer, module, suffix = match.groups()
        is_pre_norm = "input_layernorm.weight" in architecture.layer_shapes(int(layer))
        parameter = f"blocks.{layer}.{(PRE_NORM_NAMES if is_pre_norm else LAYER_NAMES)[module]}{suffix}"
    else:
        parameter = f"{OUTER_NAMES[name]}.weight"
    return f"model.{parameter}" if kind == "param" else f"optim.state.{parameter}.{kind}"


def check_fields(section: Json, path: str, read: tuple[str, ...], **allowed_values: tuple[Any, ...]) -> None:
    """Refuses any field of a config section that is set, unless it is `read`, inert, or has an allowed value."""
    for key, value in section.items():
        is_handled = key in read or key in INERT_FIELDS or key.startswith(INERT_PREFIXES)
        if not is_handled and value not in allowed_values.get(key, (None, False)):
            raise MidtrainError(f"{path}.{key} is {value!r}, which OLMo 2 and OLMo 3 do not have.")


def read_norm_eps(norm: Json | None, path: str) -> float:
    """Returns the epsilon of a norm, which must be an RMS norm."""
    if not norm or norm.get("name") not in ("rms", "fused_rms"):
        raise MidtrainError(f"{path} is not an RMS norm, as in OLMo 2 and OLMo 3.")
    check_fields(norm, path, ("name", "eps"), elementwise_affine=(True, None))
    return norm.get("eps", 1e-5)


def read_rope(rope: Json) -> Json:
    """Returns Hugging Face's `rope_parameters` for OLMo-core's `rope` section, with OLMo-core's defaults."""
    check_fields(rope, "rope", ("theta", "scaling"), name=("default", "fused"), partial_rotary_factor=(1.0,))
    unscaled = {"rope_type": "default", "rope_theta": rope.get("theta", 500_000)}
    scaling = rope.get("scaling")
    if not scaling:
        return unscaled
    if not scaling.get("_CLASS_", "").endswith("YaRNRoPEScalingConfig"):
        raise MidtrainError(f"rope.scaling is {scaling.get('_CLASS_')}, and only YaRN is read from OLMo-core configs.")
    defaults = {"factor": 8.0, "beta_fast": 32, "beta_slow": 1}
    check_fields(scaling, "rope.scaling", (*defaults, "old_context_len", "type"), attention_rescale_factor=(1.0,))
    yarn = {key: scaling.get(key, default) for key, default in defaults.items()}
    return unscaled | yarn | {"rope_type": "yarn", ORIGINAL: scaling.get("old_context_len", 8192)}


def read_window(sliding: Json | None, layer: int, num_layers: int) -> int | None:
    """Returns a layer's attention window from OLMo-core's `sliding_window` section, or None for full attention."""
    if not sliding:
        return None
    if "window_size" in sliding or any(isinstance(entry, bool) for entry in sliding["pattern"]):
        return read_boolean_window(sliding, layer, num_layers)
    read = ("pattern", "force_full_attention_on_first_layer", "force_full_attention_on_last_layer")
    check_fields(sliding, "attention.sliding_window", read)
    first_is_full = sliding.get("force_full_attention_on_first_layer", True)
    last_is_full = sliding.get("force_full_attention_on_last_layer", True)
    if (first_is_full and layer == 0) or (last_is_full and layer == num_layers - 1):
        return None
    position_in_pattern = layer - 1 if first_is_full else layer
    window = sliding["pattern"][position_in_pattern % len(sliding["pattern"])]
    return window if window > 0 else None


def read_boolean_window(sliding: Json, layer: int, num_layers: int) -> int | None:
    """Returns the same from the spelling of May and June 2025, whose `pattern` says which layers slide.

    There `force_first` and `force_last` make a layer slide, and `window_size` does not count the query's own token.
    """
    check_fields(sliding, "attention.sliding_window", ("pattern", "window_size", "force_first", "force_last"))
    first_slides = sliding.get("force_first", True)
    is_forced = (first_slides and layer == 0) or (sliding.get("force_last", True) and layer == num_layers - 1)
    position_in_pattern = layer - 1 if first_slides else layer
    slides = is_forced or sliding["pattern"][position_in_pattern % len(sliding["pattern"])]
    return sliding.get("window_size", 4096) + 1 if slides else None


def read_delta_net(mixer: Json, hidden_size: int) -> Json:
    """Returns the Hugging Face config's fields for OLMo-core's `GatedDeltaNetConfig`, with OLMo-core's defaults."""
    read = ("type", "n_heads", "n_v_heads", "head_dim", "expand_v", "allow_neg_eigval", "conv_size")
    check_fields(mixer, "sequence_mixer", read, norm_eps=(OUTPUT_NORM_EPS,))
    key_dim = mixer.get("head_dim") or hidden_size // mixer["n_heads"]
    return {
        "linear_num_key_heads": mixer["n_heads"],
        "linear_num_value_heads": mixer.get("n_v_heads") or mixer["n_heads"],
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": int(key_dim * mixer.get("expand_v", 2)),
        "linear_conv_kernel_dim": mixer.get("conv_size", 4),
        "linear_allow_neg_eigval": mixer.get("allow_neg_eigval", True),
    }


def block_section(model: Json, layer: int) -> Json:
    """Returns OLMo-core's config of one layer. With a `block_pattern`, `block` holds several by name."""
    if pattern := model.get("block_pattern"):
        return model["block"][pattern[layer % len(pattern)]]
    overrides: Json = model.get("block_overrides") or {}
    return overrides.get(str(layer)) or model["block"]


def read_block(model: Json, layer: int) -> BlockConfig:
    """Reads OLMo-core's config of one layer. Newer releases call its `attention` section `sequence_mixer`."""
    block = block_section(model, layer)
    attention = block.get("sequence_mixer") or block["attention"]
    is_recurrent = attention.get("type") == "gated_delta_net" or attention.get("_CLASS_", "").endswith(
        ".GatedDeltaNetConfig"
    )
    if is_recurrent and block.get("name", "default") != "default":
        raise MidtrainError(
            f"its Gated DeltaNet block is {block['name']!r}. Olmo Hybrid's released weights and transformers have "
            "'default', whose norms come before the branches, so no export could compute this model."
        )
    if not is_recurrent and block.get("name") != "reordered_norm":
        raise MidtrainError(f"block.name is {block.get('name')!r}, and OLMo 2 and OLMo 3 have 'reordered_norm'.")
    alphas = dict.fromkeys(("attention_residual_alpha", "feed_forward_residual_alpha"), (1.0, None))
    check_fields(block, "block", ("name", "attention", "sequence_mixer", "layer_norm", "feed_forward"), **alphas)
    feed_forward = block["feed_forward"]
    check_fields(feed_forward, "feed_forward", ("hidden_size",), name=("default",), activation=("silu",))
    eps = read_norm_eps(block.get("layer_norm"), "block.layer_norm")
    sizes = {"intermediate_size": feed_forward["hidden_size"], "rms_norm_eps": eps}
    if is_recurrent:
        return BlockConfig(LINEAR_ATTENTION, sizes | read_delta_net(attention, model["d_model"]))
    read = ("n_heads", "n_kv_heads", "head_dim", "rope", "qk_norm", "sliding_window")
    check_fields(attention, "attention", read, name=("default",), type=("attention",))
    if read_norm_eps(attention.get("qk_norm"), "attention.qk_norm") != eps:
        raise MidtrainError("its norms differ in eps, which a Hugging Face config cannot say.")
    sizes["num_attention_heads"] = attention["n_heads"]
    sizes["num_key_value_heads"] = attention.get("n_kv_heads") or attention["n_heads"]
    if attention.get("head_dim"):
        sizes["head_dim"] = attention["head_dim"]
    window = read_window(attention.get("sliding_window"), layer, model["n_layers"])
    rope = read_rope(attention["rope"]) if attention.get("rope") else None
    return BlockConfig(SLIDING_ATTENTION if window else FULL_ATTENTION, sizes, window, rope)


def common_value[Value](values: list[Value], description: str) -> Value:
    """Returns the value that all layers must share."""
    if any(value != values[0] for value in values):
        raise MidtrainError(f"its layers differ in {description}, which a Hugging Face config cannot say.")
    return values[0]


def common_sizes(blocks: list[BlockConfig]) -> Json:
    """Returns the sizes of all layers together. Recurrent and attention layers each have some of their own."""
    sizes: Json = {}
    for is_recurrent in (False, True):
        if alike := [block.sizes for block in blocks if (block.layer_type == LINEAR_ATTENTION) == is_recurrent]:
            for key, value in common_value(alike, "size").items():
                common_value([sizes.setdefault(key, value), value], "size")
    return sizes


def hugging_face_config(experiment: Json) -> Json:
    """Returns the Hugging Face config of the model in an OLMo-core checkpoint's `config.json`."""
    model = experiment["model"]
    dataset = experiment.get("dataset") or {}
    read = ("d_model", "vocab_size", "n_layers", "block", "block_overrides", "lm_head", "tie_word_embeddings")
    check_fields(model, "model", (*read, "block_pattern", *VERSION_1_FIELDS), name=("default",))
    check_fields(model["lm_head"], "lm_head", ("layer_norm",), name=("default",))
    num_layers = model["n_layers"]
    blocks = [read_block(model, layer) for layer in range(num_layers)]
    sizes = common_sizes(blocks)
    final_norm_eps = read_norm_eps(model["lm_head"].get("layer_norm"), "lm_head.layer_norm")
    common_value([sizes["rms_norm_eps"], final_norm_eps], "norm eps")
    layer_types = [block.layer_type for block in blocks]
    ropes = {
        layer_type: common_value([block.rope for block in blocks if block.layer_type == layer_type], "RoPE")
        for layer_type in layer_types
    }
    # OLMo-core 1 has no train module. There, a data set of several lengths names its longest.
    max_length = (
        experiment.get("train_module", {}).get("max_sequence_length")
        or dataset.get("sequence_length")
        or dataset.get("max_sequence_length")
    )
    if not max_length:
        raise MidtrainError("it gives no train_module.max_sequence_length.")
    tokenizer = dataset.get("tokenizer") or {}
    config = sizes | {
        "model_type": "olmo2",
        "vocab_size": model["vocab_size"],
        "hidden_size": model["d_model"],
        "num_hidden_layers": num_layers,
        "tie_word_embeddings": bool(model.get("tie_word_embeddings")),
        "max_position_embeddings": max_length,
        "rope_parameters": ropes.get(FULL_ATTENTION),
        **{key: tokenizer.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    if LINEAR_ATTENTION in layer_types:
        if SLIDING_ATTENTION in layer_types:
            raise MidtrainError("its attention layers have a sliding window, which Olmo Hybrid's do not.")
        rope = config["rope_parameters"] or {"rope_theta": None}
        return config | {"model_type": "olmo_hybrid", "layer_types": layer_types, "rope_parameters": rope}
    if None in ropes.values():
        raise MidtrainError("it has attention layers without RoPE, which OLMo 2 and OLMo 3 do not have.")
    if SLIDING_ATTENTION in ropes:
        config |= {"model_type": "olmo3", "layer_types": layer_types, "rope_parameters": ropes}
        config["sliding_window"] = common_value([block.window for block in blocks if block.window], "window")
    return config
