"""OLMo-core's config and tensor names, in Hugging Face's terms. OLMo-core itself is not needed."""

import re
from typing import Any

from megatron_ext.checkpoint.formats.megatron_names import Kind
from megatron_ext.config.architecture import EMBEDDING, FINAL_NORM, HEAD
from megatron_ext.config.rope_config import FULL, ORIGINAL, SLIDING
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

NAMES = {EMBEDDING: "embeddings", HEAD: "lm_head.w_out", FINAL_NORM: "lm_head.norm"}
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
}
# Fields that choose a kernel, a storage type or the initial weights, and leave the function as it is.
INERT = {"_CLASS_", "dtype", "backend", "use_flash", "full_precision", "loss_implementation", "freeze_params"}
INERT_PREFIXES = ("init_", "embedding_init_")


def stored_key(name: str, kind: Kind) -> str:
    if found := re.fullmatch(r"model\.layers\.(\d+)\.(.+)\.weight", name):
        own = f"blocks.{found[1]}.{LAYER_NAMES[found[2]]}"
    else:
        own = NAMES[name]
    return f"model.{own}.weight" if kind == "param" else f"optim.state.{own}.weight.{kind}"


def expect(section: Json, where: str, read: tuple[str, ...], **allowed: tuple[Any, ...]) -> None:
    """Refuse any field that is set, and that we neither read nor know to be harmless."""
    for key, value in section.items():
        harmless = key in read or key in INERT or key.startswith(INERT_PREFIXES)
        if not harmless and value not in allowed.get(key, (None, False)):
            raise MidtrainError(f"{where}.{key} is {value!r}, which OLMo 2 and OLMo 3 do not have.")


def norm_eps(norm: Json | None, where: str) -> float:
    if not norm or norm.get("name") not in ("rms", "fused_rms"):
        raise MidtrainError(f"{where} is not an RMS norm, as in OLMo 2 and OLMo 3.")
    expect(norm, where, ("name", "eps"), elementwise_affine=(True, None))
    return norm.get("eps", 1e-5)


def read_rope(rope: Json) -> Json:
    expect(rope, "rope", ("theta", "scaling"), name=("default", "fused"), partial_rotary_factor=(1.0,))
    plain = {"rope_type": "default", "rope_theta": rope.get("theta", 500_000)}
    scaling = rope.get("scaling")
    if not scaling:
        return plain
    if not scaling.get("_CLASS_", "").endswith("YaRNRoPEScalingConfig"):
        raise MidtrainError(f"rope.scaling is {scaling.get('_CLASS_')}, and only YaRN is read from OLMo-core configs.")
    defaults = {"factor": 8.0, "beta_fast": 32, "beta_slow": 1}
    expect(scaling, "rope.scaling", (*defaults, "old_context_len", "type"), attention_rescale_factor=(1.0,))
    given = {key: scaling.get(key, default) for key, default in defaults.items()}
    return plain | given | {"rope_type": "yarn", ORIGINAL: scaling.get("old_context_len", 8192)}


def read_window(sliding: Json | None, layer: int, layers: int) -> int | None:
    if not sliding:
        return None
    first, last = (sliding.get(f"force_full_attention_on_{end}_layer", True) for end in ("first", "last"))
    if (first and layer == 0) or (last and layer == layers - 1):
        return None
    window = sliding["pattern"][(layer - first) % len(sliding["pattern"])]
    return window if window > 0 else None


def read_block(block: Json, layer: int, layers: int) -> tuple[Json, int | None, Json]:
    """A layer's sizes, window and RoPE."""
    if block.get("name") != "reordered_norm":
        raise MidtrainError(f"block.name is {block.get('name')!r}, and OLMo 2 and OLMo 3 have 'reordered_norm'.")
    alphas = dict.fromkeys(("attention_residual_alpha", "feed_forward_residual_alpha"), (1.0, None))
    expect(block, "block", ("name", "attention", "sequence_mixer", "layer_norm", "feed_forward"), **alphas)
    attention, feed_forward = block.get("sequence_mixer") or block["attention"], block["feed_forward"]
    read = ("n_heads", "n_kv_heads", "head_dim", "rope", "qk_norm", "sliding_window")
    expect(attention, "attention", read, name=("default",), type=("attention",))
    expect(feed_forward, "feed_forward", ("hidden_size",), name=("default",), activation=("silu",))
    eps = norm_eps(block.get("layer_norm"), "block.layer_norm")
    if norm_eps(attention.get("qk_norm"), "attention.qk_norm") != eps:
        raise MidtrainError("its norms differ in eps, which a Hugging Face config cannot say.")
    sizes = {
        "intermediate_size": feed_forward["hidden_size"],
        "num_attention_heads": attention["n_heads"],
        "num_key_value_heads": attention.get("n_kv_heads") or attention["n_heads"],
        "rms_norm_eps": eps,
    } | ({"head_dim": attention["head_dim"]} if attention.get("head_dim") else {})
    return sizes, read_window(attention.get("sliding_window"), layer, layers), read_rope(attention["rope"])


def the_one(values: list[Any], what: str) -> Any:
    if any(value != values[0] for value in values):
        raise MidtrainError(f"its layers differ in {what}, which a Hugging Face config cannot say.")
    return values[0]


def hugging_face_config(experiment: Json) -> Json:
    model, dataset = experiment["model"], experiment.get("dataset") or {}
    read = ("d_model", "vocab_size", "n_layers", "block", "block_overrides", "lm_head", "tie_word_embeddings")
    expect(model, "model", read, name=("default",))
    expect(model["lm_head"], "lm_head", ("layer_norm",), name=("default",))
    count, overrides = model["n_layers"], model.get("block_overrides") or {}
    layers = [read_block(overrides.get(str(n), model["block"]), n, count) for n in range(count)]
    sizes = the_one([sizes for sizes, _, _ in layers], "size")
    the_one([sizes["rms_norm_eps"], norm_eps(model["lm_head"].get("layer_norm"), "lm_head.layer_norm")], "norm eps")
    kinds = [SLIDING if window else FULL for _, window, _ in layers]
    ropes = {
        kind: the_one([rope for of, (_, _, rope) in zip(kinds, layers, strict=True) if of == kind], "RoPE")
        for kind in kinds
    }
    length = experiment.get("train_module", {}).get("max_sequence_length") or dataset.get("sequence_length")
    if not length:
        raise MidtrainError("it gives no train_module.max_sequence_length.")
    tokenizer = dataset.get("tokenizer") or {}
    config = sizes | {
        "model_type": "olmo2",
        "vocab_size": model["vocab_size"],
        "hidden_size": model["d_model"],
        "num_hidden_layers": count,
        "tie_word_embeddings": bool(model.get("tie_word_embeddings")),
        "max_position_embeddings": length,
        "rope_parameters": ropes.get(FULL),
        **{key: tokenizer.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    if SLIDING in ropes:
        window = the_one([window for _, window, _ in layers if window], "window")
        config |= {"model_type": "olmo3", "layer_types": kinds, "sliding_window": window, "rope_parameters": ropes}
    return config
