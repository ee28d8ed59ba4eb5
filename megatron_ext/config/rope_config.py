"""RoPE parameters as Hugging Face configs spell them. Training reads the same parameters that the export holds."""

import math
from typing import Final, NotRequired, TypedDict, cast

from megatron_ext.config.sizes import FULL_ATTENTION, SLIDING_ATTENTION
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import KEYS_BY_TYPE, Rope

ORIGINAL: Final = "original_max_position_embeddings"
PARTIAL: Final = "partial_rotary_factor"
"""The share of each head that RoPE rotates, from its start. It is left out of the parameters where it is 1."""
CONFIG_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
"""The fields of a config that describe RoPE: transformers 4 has the first two, and transformers 5 the last."""
SERVING_KEYS = (ORIGINAL, "model_max_length")
"""Fields that an export's config may have for other programs, and that follow from its RoPE."""
SCALING_ALIASES = ("attn_factor", "short_mscale", "long_mscale")
"""The parameters in which vLLM and SGLang take what transformers calls `attention_factor`."""
PER_FREQUENCY_KEYS: Final = ("short_factor", "long_factor")
"""LongRoPE's lists, which hold one factor for each of a head's `rotary_dim / 2` frequencies."""
OPTIONAL_KEYS = ("attention_factor", "beta_fast", "beta_slow")
"""Parameters that transformers has a default for."""
NEUTRAL_VALUES = {PARTIAL: 1.0, "truncate": True}
"""Parameters that are supported only at the value that changes nothing."""


class RopeParameters(TypedDict):
    """The RoPE of one layer type, as in transformers 5's `rope_parameters`. `parameter_names` says which keys apply."""

    rope_type: str
    rope_theta: float
    partial_rotary_factor: NotRequired[float]
    factor: NotRequired[float]
    original_max_position_embeddings: NotRequired[int]
    attention_factor: NotRequired[float]
    beta_fast: NotRequired[float]
    beta_slow: NotRequired[float]
    low_freq_factor: NotRequired[float]
    high_freq_factor: NotRequired[float]
    short_factor: NotRequired[list[float]]
    long_factor: NotRequired[list[float]]


RopeByLayerType = dict[str, RopeParameters]
NO_ROPE: Final[RopeParameters] = {"rope_type": "none", "rope_theta": 1.0}
"""Stands for attention without RoPE, and its theta is never used. transformers has no such type: a family spells it."""
HF_TYPES = [rope_type for rope_type in KEYS_BY_TYPE if rope_type != "none"]


def parameter_names(rope_type: str) -> list[str]:
    """Returns the config parameters of a RoPE type, besides `rope_type` and `rope_theta`.

    They are the keys that a recipe's `rope` takes for that type, without those that only midtrain uses.
    """
    keys = set(KEYS_BY_TYPE[rope_type]) - {"search"}
    if rope_type == "linear":
        # Linear scaling does not depend on it. A recipe gives it only to set the new context length.
        keys.remove("original_length")
    return [ORIGINAL if key == "original_length" else key for key in Rope.model_fields if key in keys]


def stated_parameters(config: Json) -> Json:
    """Returns the RoPE parameters that a config gives for all its layers, in either transformers' spelling."""
    return (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})


def read_shared_rope(config: Json) -> RopeByLayerType:
    """Returns the RoPE of a model whose layers all have full attention."""
    return {FULL_ATTENTION: parse_parameters(stated_parameters(config), config)}


def read_partial_rope(config: Json, fraction: float) -> RopeByLayerType:
    """Returns the RoPE of a model whose layers all rotate this fraction of each head, as its family has read it."""
    parameters = stated_parameters(config)
    for stated in (config.get(PARTIAL), parameters.pop(PARTIAL, None)):
        if stated not in (None, fraction):
            raise MidtrainError(f"the config gives the rotated share of a head as both {fraction} and {stated}.")
    if not 0 < fraction <= 1:
        raise MidtrainError(f"the rotated share of a head must be above 0 and at most 1, and it is {fraction}.")
    rope = parse_parameters(parameters, config)
    if fraction != 1:
        rope[PARTIAL] = fraction
    return {FULL_ATTENTION: rope}


def rotary_dim(rope: RopeParameters, head_dim: int) -> int:
    """Returns how many of a head's elements RoPE rotates."""
    return int(head_dim * rope.get(PARTIAL, 1))


def read_rope_by_layer_type(config: Json) -> RopeByLayerType:
    """Returns the RoPE of full and of sliding layers. transformers 4's `rope_scaling` applies to the full ones."""
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    if parameters and not parameters.keys() & {FULL_ATTENTION, SLIDING_ATTENTION}:
        if parameters.get("rope_type", "default") != "default":
            raise MidtrainError(
                f"rope_parameters does not say which layers it scales, and transformers ignores it. "
                f"Put it under '{FULL_ATTENTION}'."
            )
        parameters = {FULL_ATTENTION: parameters, SLIDING_ATTENTION: parameters}
    return {
        FULL_ATTENTION: parse_parameters(parameters.get(FULL_ATTENTION, {}) | scaling, config),
        SLIDING_ATTENTION: parse_parameters(parameters.get(SLIDING_ATTENTION, {}), config),
    }


def parse_parameters(parameters: Json, config: Json) -> RopeParameters:
    """Returns one layer type's parameters, completed from the model's `config`. Unknown ones are refused."""
    rope = {key: value for key, value in parameters.items() if value is not None and NEUTRAL_VALUES.get(key) != value}
    legacy_type = rope.pop("type", "default")
    rope_type = rope.setdefault("rope_type", legacy_type)
    if rope_type not in HF_TYPES:
        raise MidtrainError(f"RoPE type {rope_type!r} is not supported. Supported: {', '.join(HF_TYPES)}.")
    names = parameter_names(rope_type)
    rope["rope_theta"] = float(rope.get("rope_theta") or config["rope_theta"])
    aliases = {key: rope.pop(key) for key in SCALING_ALIASES if key in rope}
    if ORIGINAL in names:
        rope.setdefault(ORIGINAL, config.get(ORIGINAL, config["max_position_embeddings"]))
        if config.get(ORIGINAL, rope[ORIGINAL]) != rope[ORIGINAL]:
            raise MidtrainError(f"the config gives {ORIGINAL} as both {config[ORIGINAL]} and {rope[ORIGINAL]}.")
        rope.setdefault("factor", config["max_position_embeddings"] / rope[ORIGINAL])
    if unknown := rope.keys() - {"rope_type", "rope_theta", *names}:
        raise MidtrainError(f"RoPE type '{rope_type}' with {', '.join(sorted(unknown))} is not supported.")
    if missing := set(names) - {*OPTIONAL_KEYS, *rope}:
        raise MidtrainError(f"RoPE type '{rope_type}' lacks {', '.join(sorted(missing))}.")
    return without_aliases(cast(RopeParameters, rope), aliases)


def attention_scaling(rope: RopeParameters) -> float:
    """Returns the factor that cosines and sines are multiplied by, which Megatron calls `mscale`."""
    if "attention_factor" in rope:
        return rope["attention_factor"]
    match rope["rope_type"]:
        case "yarn":
            return 1 + 0.1 * math.log(rope["factor"])
        case "longrope":
            return math.sqrt(1 + math.log(rope["factor"]) / math.log(rope[ORIGINAL]))
    return 1.0


def scaling_by_formula(rope: RopeParameters) -> float:
    """Returns what `attention_scaling` would be without an explicit `attention_factor`."""
    implicit = rope.copy()
    implicit.pop("attention_factor", None)
    return attention_scaling(implicit)


def scaling_aliases(rope: RopeParameters) -> dict[str, float]:
    """Returns `attention_scaling` in the parameters that vLLM and SGLang read it from."""
    match rope["rope_type"]:
        case "yarn":
            return {"attn_factor": attention_scaling(rope) / scaling_by_formula(rope)}
        case "longrope":
            return dict.fromkeys(("short_mscale", "long_mscale"), attention_scaling(rope))
    return {}


def without_aliases(rope: RopeParameters, aliases: Json) -> RopeParameters:
    """Returns the parameters as they were before an export added `aliases`. One that says something else is refused."""
    expected = scaling_aliases(rope) if aliases else {}
    for key, value in aliases.items():
        if key not in expected or not math.isclose(value, expected[key]):
            raise MidtrainError(
                f"RoPE's {key} is {value}, which servers apply and transformers ignores. Say it with attention_factor."
            )
    if aliases and math.isclose(attention_scaling(rope), scaling_by_formula(rope)):
        rope.pop("attention_factor", None)
    return rope


def to_hf_config(ropes: RopeByLayerType) -> Json:
    """Returns a config's RoPE fields in both spellings. `serving.py` adapts them to the programs that read exports."""
    full = ropes[FULL_ATTENTION]
    scaling = {key: value for key, value in full.items() if key not in ("rope_theta", PARTIAL)}
    return {
        "rope_theta": full["rope_theta"],
        "rope_scaling": None if full["rope_type"] == "default" else scaling,
        "rope_parameters": ropes if SLIDING_ATTENTION in ropes else full,
    }


def unscaled_length(rope: RopeParameters, max_length: int) -> int:
    """Returns the context length that the model was trained at before any RoPE scaling."""
    return rope.get(ORIGINAL) or round(max_length / rope.get("factor", 1))


def apply_change(rope: RopeParameters, change: Rope, original_length: int, head_dim: int) -> RopeParameters:
    """Returns the parameters after a stage's `rope`. It replaces any earlier scaling, and keeps the rotated share."""
    if change.type == "none":
        raise MidtrainError("rope.type 'none' needs a family that transformers runs without RoPE: olmo_hybrid.")
    num_frequencies = rotary_dim(rope, head_dim) // 2
    values = change.model_dump() | {ORIGINAL: original_length}
    values["short_factor"] = change.short_factor or [1.0] * num_frequencies
    # Until LongRoPE's search has run, any list of the right length will do.
    values["long_factor"] = change.long_factor or [change.factor] * num_frequencies
    scaling = {name: values[name] for name in parameter_names(change.type) if values[name] is not None}
    if PARTIAL in rope:
        scaling[PARTIAL] = rope[PARTIAL]
    return cast(RopeParameters, {"rope_type": change.type, "rope_theta": change.theta or rope["rope_theta"], **scaling})
