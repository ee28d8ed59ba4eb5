"""A tiny model with the features of a real one, for the kernel check and for rehearsals."""

from collections.abc import Callable, Sequence

from megatron_ext.config import rope_config
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.rope_config import ORIGINAL, PER_FREQUENCY_KEYS
from midtrain_common.files import Json

HIDDEN_SIZE = 64


def resample_factors(factors: Sequence[float], rotary_dim: int) -> list[float]:
    """Returns LongRoPE's factors for another head size: `rotary_dim / 2` of them, at even intervals."""
    num_frequencies = rotary_dim // 2
    return [factors[index * len(factors) // num_frequencies] for index in range(num_frequencies)]


def miniature_config(
    real: Architecture,
    *,
    ffn_hidden_size: int,
    head_dim: int,
    num_heads: int,
    num_kv_heads: int,
    layer_types: Sequence[str],
    sliding_window: int,
    scale_length: Callable[[int], int] = lambda length: length,
) -> Json:
    """Returns the Hugging Face config of a model with these sizes and the family, tying and RoPE of `real`.

    The caller adds `vocab_size`. `sliding_window` applies only if `real` has one. `scale_length` maps each of the real
    model's context lengths to the miniature's.
    """
    ropes = {layer_type: rope.copy() for layer_type, rope in real.ropes.items()}
    for rope in ropes.values():
        for key in PER_FREQUENCY_KEYS:
            if key in rope:
                rope[key] = resample_factors(rope[key], rope_config.rotary_dim(rope, head_dim))
        if ORIGINAL in rope:
            rope[ORIGINAL] = scale_length(rope[ORIGINAL])
    config = {
        "model_type": real.spec.model_type,
        "tie_word_embeddings": real.tied_embeddings,
        real.spec.norm_eps_field: real.norm_eps,
        **real.family_fields,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": ffn_hidden_size,
        "head_dim": head_dim,
        "num_hidden_layers": len(layer_types),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
    }
    if real.sliding_window:
        config |= {"sliding_window": sliding_window, "layer_types": list(layer_types)}
    config |= real.spec.miniature_fields(real, config)
    config = {key: value for key, value in config.items() if key not in real.spec.foreign_fields}
    return config | real.spec.rope_fields(ropes) | {"max_position_embeddings": scale_length(real.max_length)}
