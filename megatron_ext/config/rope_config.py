"""RoPE as Hugging Face configs spell it. Training reads the same parameters that the export holds."""

from megatron_ext.config.families.family import Family
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope

ORIGINAL = "original_max_position_embeddings"
FULL, SLIDING = "full_attention", "sliding_attention"
CONFIG_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", ORIGINAL),
    "llama3": ("factor", ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", ORIGINAL, "short_factor", "long_factor"),
}
OPTIONAL = {"yarn": ("attention_factor", "beta_fast", "beta_slow"), "longrope": ("attention_factor",)}
NEUTRAL = {"partial_rotary_factor": 1.0, "truncate": True}


def read_rope(config: Json, family: Family) -> dict[str, Json]:
    """Parameters by layer type, from transformers 4's spelling, 5's, or both."""
    given, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not family.full_attention_every:
        return {FULL: normalized(given | scaling, config)}
    if given and not given.keys() & {FULL, SLIDING}:
        if given.get("rope_type", "default") != "default":
            raise MidtrainError(
                f"rope_parameters does not say which layers it scales, and transformers ignores it. "
                f"Put it under '{FULL}'."
            )
        given = {FULL: given, SLIDING: given}
    return {
        FULL: normalized(given.get(FULL, {}) | scaling, config),
        SLIDING: normalized(given.get(SLIDING, {}), config),
    }


def normalized(given: Json, config: Json) -> Json:
    rope: Json = {key: value for key, value in given.items() if value is not None and NEUTRAL.get(key) != value}
    kind = rope["rope_type"] = rope.get("rope_type", rope.pop("type", "default"))
    if kind not in REQUIRED:
        raise MidtrainError(f"RoPE type {kind!r} is not supported. Supported: {', '.join(REQUIRED)}.")
    rope["rope_theta"] = float(rope.get("rope_theta") or config["rope_theta"])
    if ORIGINAL in REQUIRED[kind]:
        rope.setdefault(ORIGINAL, config["max_position_embeddings"])
        rope.setdefault("factor", config["max_position_embeddings"] / rope[ORIGINAL])
    if unknown := rope.keys() - {"rope_type", "rope_theta", *REQUIRED[kind], *OPTIONAL.get(kind, ())}:
        raise MidtrainError(f"RoPE type '{kind}' with {', '.join(sorted(unknown))} is not supported.")
    if missing := set(REQUIRED[kind]) - rope.keys():
        raise MidtrainError(f"RoPE type '{kind}' lacks {', '.join(sorted(missing))}.")
    return rope


def to_hf_config(ropes: dict[str, Json]) -> Json:
    """Both spellings, since transformers 4 would read a config with only the newer one as unscaled."""
    full = ropes[FULL]
    scaling = {key: value for key, value in full.items() if key != "rope_theta"}
    return {
        "rope_theta": full["rope_theta"],
        "rope_scaling": None if full["rope_type"] == "default" else scaling,
        "rope_parameters": ropes if SLIDING in ropes else full,
    }


def unscaled_length(rope: Json, max_length: int) -> int:
    """The length that the frequencies had been trained at before any scaling."""
    return rope.get(ORIGINAL) or round(max_length / rope.get("factor", 1))


def changed(rope: Json, change: Rope, original_length: int, pairs: int) -> Json:
    values = change.model_dump() | {ORIGINAL: original_length}
    values["short_factor"] = change.short_factor or [1.0] * pairs
    # Until the search has run, any list of the right length will do.
    values["long_factor"] = change.long_factor or [change.factor] * pairs
    keys = (*REQUIRED[change.type], *OPTIONAL.get(change.type, ()))
    made = {"rope_type": change.type, "rope_theta": change.theta or rope["rope_theta"]}
    return made | {key: values[key] for key in keys if values[key] is not None}
