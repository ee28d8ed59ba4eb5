"""A model's shape, read from its Hugging Face config. A field that we would ignore is refused."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from megatron_ext.config import rope_config
from megatron_ext.config.families import family_of
from megatron_ext.config.families.family import Family
from megatron_ext.config.rope_config import FULL, SLIDING
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
READ = {
    *SIZES,
    *rope_config.CONFIG_KEYS,
    *("model_type", "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings"),
    *("max_position_embeddings", "layer_types", "initializer_range"),
}
INERT = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "use_cache", "architectures"),
    *("transformers_version", "transformers.js_config", "_name_or_path", "_attn_implementation_autoset"),
}
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
}
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    layer_types: tuple[str, ...]
    window: int | None
    """How many tokens a sliding layer sees, the current one included."""
    ropes: dict[str, Json]
    max_length: int = field(compare=False)
    config: Json = field(compare=False, repr=False)
    generation: Json = field(default_factory=dict, compare=False, repr=False)
    """The base's `generation_config.json`, which goes wherever the config does."""

    @staticmethod
    def from_config(given: Json, generation: Json | None = None) -> "Architecture":
        family = family_of(given.get("model_type"))
        config = {**family.defaults, **{key: value for key, value in given.items() if value is not None}}
        refuse_what_we_would_ignore(config, family)
        heads = config["num_attention_heads"]
        made = Architecture(
            family=family,
            vocab=config["vocab_size"],
            hidden=config["hidden_size"],
            ffn=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads", heads),
            head_dim=config.get("head_dim", config["hidden_size"] // heads),
            norm_eps=config["rms_norm_eps"],
            tied=config.get("tie_word_embeddings", False),
            layer_types=read_layer_types(config, family),
            window=config["sliding_window"] if family.full_attention_every else None,
            ropes=rope_config.read_rope(config, family),
            max_length=config["max_position_embeddings"],
            config=given,
            generation=generation or {},
        )
        made._check()
        return made

    def _check(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise MidtrainError("num_key_value_heads must divide num_attention_heads, and a head's size must be even.")
        for rope in self.ropes.values():
            for key in rope.keys() & {"short_factor", "long_factor"}:
                if len(rope[key]) != self.head_dim // 2:
                    raise MidtrainError(f"{key} needs {self.head_dim // 2} numbers, one for each frequency.")

    @property
    def layers(self) -> int:
        return len(self.layer_types)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @property
    def original_length(self) -> int:
        return rope_config.unscaled_length(self.ropes[FULL], self.max_length)

    @property
    def eod(self) -> int | None:
        ids = self.config.get("eos_token_id")
        return next(iter(ids), None) if isinstance(ids, list) else ids

    def window_of(self, layer: int) -> int | None:
        return self.window if self.layer_types[layer] == SLIDING else None

    def with_config(self, **changes: Any) -> "Architecture":
        return Architecture.from_config(self.exported_config() | changes, self.generation)

    def with_rope(self, change: Rope, seq_len: int) -> "Architecture":
        original = change.original_length or self.original_length
        ropes = {
            kind: rope_config.changed(rope, change, original, self.head_dim // 2)
            if kind == FULL or change.layers == "all"
            else rope
            for kind, rope in self.ropes.items()
        }
        limit = max(self.max_length, seq_len, round(original * (change.factor or 1)))
        extended = self.with_config(**rope_config.to_hf_config(ropes), max_position_embeddings=limit)
        if self.generation.get("max_length") == self.max_length:
            # Or `generate` would go on refusing prompts past the old length.
            return replace(extended, generation=self.generation | {"max_length": limit})
        return extended

    def exported_config(self) -> Json:
        """Without `_name_or_path`, the folder that the base was once loaded from."""
        config = {key: value for key, value in self.config.items() if key != "_name_or_path"}
        return {**config, "architectures": [self.family.model_class], **rope_config.to_hf_config(self.ropes)}

    def differences(self, other: "Architecture") -> list[str]:
        pairs = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(self) if f.compare}
        pairs["family"] = (self.family.model_type, other.family.model_type)
        del pairs["ropes"]
        for kind in self.ropes.keys() & other.ropes.keys():
            ours, theirs = self.ropes[kind], other.ropes[kind]
            pairs |= {f"RoPE's {key} in {kind}": (ours.get(key), theirs.get(key)) for key in {**ours, **theirs}}
        return [f"{name}: {a} and {b}" for name, (a, b) in pairs.items() if a != b]

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.ffn, self.hidden),
            "mlp.up_proj": (self.ffn, self.hidden),
            "mlp.down_proj": (self.hidden, self.ffn),
            "post_attention_layernorm": (self.hidden,),
            "post_feedforward_layernorm" if self.family.norm_after else "input_layernorm": (self.hidden,),
        }
        if self.family.qk_norm != "none":
            whole = self.family.qk_norm == "projection"
            shapes["self_attn.q_norm"] = (queries if whole else self.head_dim,)
            shapes["self_attn.k_norm"] = (keys if whole else self.head_dim,)
        return shapes

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under its Hugging Face name. Those names are ours for a model in any format."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab, self.hidden)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in self.layer_shapes().items()}
        return shapes | {FINAL_NORM: (self.hidden,)} | ({} if self.tied else {HEAD: (self.vocab, self.hidden)})

    def flops(self, lengths: np.ndarray) -> float:
        """Forward and backward over documents of these lengths, with no recomputation and no masked product."""
        matrices = sum(math.prod(shape) for shape in self.layer_shapes().values() if len(shape) == 2)
        pairs = 0.0
        for window, layers in Counter(map(self.window_of, range(self.layers))).items():
            seen = lengths.clip(max=window or math.inf).astype(float)
            pairs += layers * float((seen * lengths - seen * seen / 2).sum())
        weights = self.layers * matrices + self.vocab * self.hidden
        return 6 * (weights * float(lengths.sum()) + 2 * pairs * self.heads * self.head_dim)

    def flops_per_token(self, seq_len: int) -> int:
        """As if one document filled the sequence."""
        return round(self.flops(np.array([seq_len])) / seq_len)

    def check_layout(self, parallel: ParallelConfig, seq_len: int) -> None:
        demands = [
            ("tensor", parallel.tensor, self.kv_heads, "the model's key-value heads"),
            ("tensor", parallel.tensor, self.ffn, "the model's feed-forward size"),
            ("pipeline", parallel.pipeline, self.layers, "the model's layers"),
            ("context", parallel.context, self.heads // parallel.tensor, "the query heads of one tensor rank"),
            ("context x tensor", parallel.sequence_shards, seq_len, "seq_len"),
        ]
        for key, ranks, size, what in demands:
            if size % ranks:
                raise MidtrainError(f"parallel.{key} ({ranks}) does not divide {what} ({size}).")


def refuse_what_we_would_ignore(config: Json, family: Family) -> None:
    fixed = {**FIXED, **family.fixed}
    for key, value in config.items():
        if key in fixed and value != fixed[key]:
            raise MidtrainError(f"the config sets {key} to {value!r}, and only {fixed[key]!r} is supported.")
        if key not in {*READ, *INERT, *fixed, *family.inert, *family.defaults}:
            raise MidtrainError(f"the config's field '{key}' would be ignored. If it changes nothing, take it out.")
    if config.get("architectures", [family.model_class]) != [family.model_class]:
        raise MidtrainError(f"the config describes {config['architectures']}, not {family.model_class}.")
    for key in SIZES:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise MidtrainError(f"the config needs {key}, a whole number above zero.")


def read_layer_types(config: Json, family: Family) -> tuple[str, ...]:
    count, every = config["num_hidden_layers"], family.full_attention_every
    kinds = config.get("layer_types") or [SLIDING if every and (n + 1) % every else FULL for n in range(count)]
    allowed = {FULL, SLIDING} if every else {FULL}
    if len(kinds) != count or set(kinds) - allowed:
        raise MidtrainError(f"layer_types must name {' or '.join(sorted(allowed))} for each of {count} layers.")
    return tuple(kinds)
