"""The config of an export, spelled so that each reader either computes the model as it was trained, or fails.

Readers take RoPE from different fields. tests/megatron_ext/test_readers.py runs their code on every case here.
"""

import math

from megatron_ext.config.architecture import Architecture
from megatron_ext.config.rope_config import (
    ORIGINAL,
    PER_FREQUENCY_KEYS,
    attention_scaling,
    scaling_aliases,
    scaling_by_formula,
)
from megatron_ext.config.sizes import FULL_ATTENTION, SLIDING_ATTENTION
from midtrain_common.files import Json

TRANSFORMERS_4 = "transformers 4.57"
EARLY_TRANSFORMERS_5 = "transformers 5.0 to 5.12"
TRANSFORMERS_5 = "transformers 5.13 and later"
OLD_VLLM = "vLLM 0.19, with transformers 4.57"
VLLM = "vLLM 0.36"
SGLANG = "SGLang 1.0"
READERS = (TRANSFORMERS_4, EARLY_TRANSFORMERS_5, TRANSFORMERS_5, OLD_VLLM, VLLM, SGLANG)
TESTED_FAMILIES = (
    *("gpt_neox", "llama", "mistral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "smollm3"),
    *("olmoe", "qwen3_moe", "olmo_hybrid"),
)

YES = "Yes."
FAILS = "No, and it stops with an error."
UNCHECKED = "Not checked: it has no implementation of this family."
MISREADS = "NO, AND IT GIVES NO ERROR: it scales the sliding-window layers too."
NULL_STOPS_EARLY_5 = ("yarn", "llama3")
"""The RoPE types for which transformers 5.0 to 5.12, alone of all readers, go by the config's own original length."""
IGNORE_HEAD_DIM = {
    "olmo_hybrid": [OLD_VLLM, VLLM],
    "olmo2": [OLD_VLLM, SGLANG],
    "olmo3": [OLD_VLLM, SGLANG],
    "qwen2": [OLD_VLLM],
}
"""The readers that take a head's size from `hidden_size`. The weights of a model with other heads do not fit them."""


def needs_rope_by_layer_type(architecture: Architecture) -> bool:
    """Whether sliding layers are scaled or have a theta of their own, which only nested `rope_parameters` can say."""
    unscaled = {"rope_type": "default", "rope_theta": architecture.ropes[FULL_ATTENTION]["rope_theta"]}
    return architecture.ropes.get(SLIDING_ATTENTION, unscaled) != unscaled


def server_length(architecture: Architecture) -> int:
    """Returns how many positions vLLM has RoPE for. Its table for YaRN ends at the length that it scales to."""
    rope = architecture.ropes[FULL_ATTENTION]
    if rope["rope_type"] != "yarn":
        return architecture.max_length
    return min(architecture.max_length, math.ceil(rope[ORIGINAL] * rope["factor"]))


def attention_scaling_fields(architecture: Architecture) -> Json:
    """Returns the parameters that state the full layers' attention scaling, if some reader would assume another."""
    rope = architecture.ropes[FULL_ATTENTION]
    assumed = [scaling_by_formula(rope)]
    if rope["rope_type"] == "longrope":
        # Only transformers 5 goes by `factor`. The others take the ratio of the two lengths for it.
        by_lengths = rope.copy()
        by_lengths["factor"] = max(architecture.max_length / rope[ORIGINAL], 1)
        assumed.append(scaling_by_formula(by_lengths))
    if all(math.isclose(scaling, attention_scaling(rope)) for scaling in assumed):
        return {}
    return {"attention_factor": attention_scaling(rope), **scaling_aliases(rope)}


def fits_old_phi3(architecture: Architecture) -> bool:
    """Whether a Phi-3's LongRoPE follows from its two lists and two lengths, which is all that transformers 4 takes."""
    rope = architecture.ropes[FULL_ATTENTION]
    return "attention_factor" not in rope and rope["factor"] == architecture.max_length / rope[ORIGINAL]


def served_config(architecture: Architecture) -> Json:
    """Returns an export's config.json. `Architecture.from_config` reads the same model back from it."""
    config = architecture.exported_config()
    if needs_rope_by_layer_type(architecture):
        # A reader that knows only one theta then has none, and fails.
        return config | {"rope_theta": None, "rope_scaling": None}
    rope = architecture.ropes[FULL_ATTENTION]
    if config["rope_scaling"]:
        config["rope_scaling"] |= attention_scaling_fields(architecture)
    if rope["rope_type"] == "longrope":
        # transformers 4 looks for it only here, and without it never uses the long factors.
        config[ORIGINAL] = rope[ORIGINAL]
    if rope["rope_type"] == "linear" and architecture.spec.model_type == "olmo2":
        # The only scaling that transformers 4 takes for this family, in the only spelling.
        config["rope_scaling"] = {"type": "linear", "factor": float(rope["factor"])}
    if rope["rope_type"] == "longrope" and architecture.spec.model_type == "phi3" and fits_old_phi3(architecture):
        config["rope_scaling"] = {"type": "longrope", **{key: rope[key] for key in PER_FREQUENCY_KEYS}}
    if server_length(architecture) < architecture.max_length:
        # vLLM refuses a longer text by this field, where it would read past its table. SGLang obeys it too.
        config["model_max_length"] = server_length(architecture)
    if SLIDING_ATTENTION in architecture.ropes:
        if rope["rope_theta"] == architecture.spec.config_defaults["rope_theta"]:
            del config["rope_parameters"]
        else:
            # transformers 5 needs the nested parameters, or it gives sliding layers the default theta. Readers that
            # would fail on them pass over them if there is a `rope_scaling`.
            config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}
        if rope["rope_type"] in NULL_STOPS_EARLY_5:
            # transformers 5.0 to 5.12 would scale the sliding layers too, without a word.
            config[ORIGINAL] = None
    return config


def reader_verdicts(architecture: Architecture) -> dict[str, str]:
    """Returns, for the model card, whether each reader computes the model from `served_config` as it was trained."""
    family = architecture.spec.model_type
    if family not in TESTED_FAMILIES:
        return {"The transformers that midtrain ran with": YES}
    rope = architecture.ropes[FULL_ATTENTION]
    rope_type = rope["rope_type"]
    verdicts = dict.fromkeys(READERS, YES)
    if rope_type == "longrope":
        length = f"{rope[ORIGINAL]:,}"
        verdicts[OLD_VLLM] = verdicts[VLLM] = (
            f"Yes, for texts of up to {length} tokens by default. With a larger --max-model-len, only for longer "
            "texts: short ones then get LongRoPE's long factors too."
        )
        verdicts[SGLANG] = (
            f"Yes, for a text served alone in one pass. A whole batch gets LongRoPE's long factors once a position in "
            f"it is past {length}."
        )
    if server_length(architecture) < architecture.max_length:
        verdicts |= dict.fromkeys((OLD_VLLM, VLLM, SGLANG), f"Yes, up to {server_length(architecture):,} tokens.")
    window = architecture.sliding_window
    if family in ("mistral", "phi3") and window and window < server_length(architecture):
        verdicts[SGLANG] = f"ONLY UP TO {window:,} TOKENS, AND PAST THAT IT GIVES NO ERROR: it applies no window."
    failing = []
    if family == "olmo_hybrid":
        verdicts[EARLY_TRANSFORMERS_5] = "Yes in 5.12. A release that lacks this family stops with an error."
        verdicts[SGLANG] = UNCHECKED
        failing.append(TRANSFORMERS_4)
    if family == "phi3" and rope_type == "longrope" and not fits_old_phi3(architecture):
        failing += [TRANSFORMERS_4, OLD_VLLM]
    if family == "olmo2" and rope_type != "default" and (rope_type != "linear" or rope["factor"] == 1):
        failing += [TRANSFORMERS_4, OLD_VLLM]
    if architecture.num_heads * architecture.head_dim != architecture.hidden_size:
        failing += IGNORE_HEAD_DIM.get(family, [])
    if needs_rope_by_layer_type(architecture):
        failing += [TRANSFORMERS_4, EARLY_TRANSFORMERS_5, OLD_VLLM, SGLANG]
    elif SLIDING_ATTENTION in architecture.ropes and rope_type != "default":
        verdicts[EARLY_TRANSFORMERS_5] = FAILS if rope_type in NULL_STOPS_EARLY_5 else MISREADS
    return verdicts | dict.fromkeys(failing, FAILS)
