"""`Architecture`: one model's family, sizes and RoPE, read from its Hugging Face config."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from megatron_ext.config import rope_config
from megatron_ext.config.families import spec_for
from megatron_ext.config.families.base import ModelSpec
from megatron_ext.config.pipeline import layer_counts
from megatron_ext.config.rope_config import RopeByLayerType, RopeParameters
from megatron_ext.config.sizes import FULL_ATTENTION, ExpertSizes, ModelSizes, Shape
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.rope import Rope
from recipes.schema.training import ParallelConfig

# The Hugging Face names of the tensors outside the layers.
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
FINAL_NORM_BIAS = "model.norm.bias"


def layer_prefix(layer: int) -> str:
    """Returns how the Hugging Face names of a layer's tensors start."""
    return f"model.layers.{layer}."


@dataclass(frozen=True)
class Architecture(ModelSizes):
    """A model without its weights. Two that compare equal compute the same function of their weights."""

    spec: ModelSpec
    ropes: RopeByLayerType
    max_length: int = field(compare=False)
    """The config's `max_position_embeddings`."""
    config: Json = field(compare=False, repr=False)
    """The Hugging Face config as it was given, with no defaults filled in."""
    generation: Json = field(default_factory=dict, compare=False, repr=False)
    """The base's `generation_config.json`, which goes wherever the config does."""

    @staticmethod
    def from_config(config: Json, generation: Json | None = None) -> "Architecture":
        """Reads a Hugging Face config. A field that training would ignore is refused."""
        spec = spec_for(config.get("model_type"))
        complete = spec.with_defaults(config)
        spec.check_config(complete)
        num_heads = complete["num_attention_heads"]
        architecture = Architecture(
            spec=spec,
            vocab_size=complete["vocab_size"],
            hidden_size=complete["hidden_size"],
            ffn_hidden_size=complete["intermediate_size"],
            num_heads=num_heads,
            num_kv_heads=complete.get("num_key_value_heads") or num_heads,
            head_dim=complete.get("head_dim", complete["hidden_size"] // num_heads),
            norm_eps=complete[spec.norm_eps_field],
            tied_embeddings=complete.get("tie_word_embeddings", False),
            layer_types=spec.read_layer_types(complete),
            sliding_window=spec.read_sliding_window(complete),
            family_fields=spec.read_family_fields(complete),
            ropes=spec.read_ropes(complete),
            max_length=complete["max_position_embeddings"],
            config=config,
            generation=generation or {},
        )
        architecture._check_heads()
        return architecture

    def _check_heads(self) -> None:
        if self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise MidtrainError("num_key_value_heads must divide num_attention_heads, and a head's size must be even.")
        for rope in self.ropes.values():
            rotary_dim = rope_config.rotary_dim(rope, self.head_dim)
            if rotary_dim % 2 or not rotary_dim:
                raise MidtrainError(f"RoPE would rotate {rotary_dim} of a head's elements, and it needs whole pairs.")
            for key in rope_config.PER_FREQUENCY_KEYS:
                if key in rope and len(rope[key]) != rotary_dim // 2:
                    raise MidtrainError(f"{key} needs {rotary_dim // 2} numbers, one for each frequency.")

    @property
    def parameters(self) -> int:
        """The number of parameters. A tied matrix counts once."""
        return sum(map(math.prod, self.shapes().values()))

    @property
    def experts(self) -> ExpertSizes | None:
        """The experts of each layer, or None for a dense model."""
        return self.spec.expert_sizes(self)

    @property
    def original_length(self) -> int:
        """The context length that the model was trained at before any RoPE scaling."""
        return rope_config.unscaled_length(self.ropes[FULL_ATTENTION], self.max_length)

    @property
    def eod(self) -> int | None:
        """The config's end-of-text token id, or the first if it lists several."""
        eos_token_id = self.config.get("eos_token_id")
        return next(iter(eos_token_id), None) if isinstance(eos_token_id, list) else eos_token_id

    def rope_key(self, layer: int) -> str | None:
        """Returns under which key of `ropes` a layer's RoPE is, or None if it has none.

        In a family with one RoPE for all layers, that is FULL_ATTENTION also for a sliding layer.
        """
        if layer not in self.attention_layers or not self.spec.has_rope(self, layer):
            return None
        key = self.layer_types[layer] if self.layer_types[layer] in self.ropes else FULL_ATTENTION
        return None if self.ropes[key] == rope_config.NO_ROPE else key

    def rope_of(self, layer: int) -> RopeParameters | None:
        """Returns the RoPE of a layer, counted from 0, or None if it has none."""
        key = self.rope_key(layer)
        return self.ropes[key] if key else None

    def with_config(self, **changes: Any) -> "Architecture":
        """Returns this model with some fields of its Hugging Face config replaced."""
        return Architecture.from_config(self.exported_config() | changes, self.generation)

    def with_rope(self, change: Rope, seq_len: int) -> "Architecture":
        """Returns this model after a stage's `rope`, with a context length that holds `seq_len` and the extension."""
        original_length = change.original_length or self.original_length
        ropes = dict(self.ropes)
        for layer_type, rope in self.ropes.items():
            if layer_type == FULL_ATTENTION or change.layers == "all":
                ropes[layer_type] = self.spec.change_rope(rope, change, original_length, self.head_dim)
        max_length = max(self.max_length, seq_len, round(original_length * (change.factor or 1)))
        extended = self.with_config(**self.spec.rope_fields(ropes), max_position_embeddings=max_length)
        if self.generation.get("max_length") == self.max_length:
            # Otherwise `generate` would go on refusing prompts past the old length.
            return replace(extended, generation=self.generation | {"max_length": max_length})
        return extended

    def exported_config(self) -> Json:
        """Returns the Hugging Face config that a checkpoint records, and that `served_config` starts from."""
        return self.spec.write_config(self.config, self.ropes)

    def differences(self, other: "Architecture") -> list[str]:
        """Returns a `name: ours and theirs` phrase for each thing in which the two models differ."""
        pairs: dict[str, tuple[object, object]] = {"family": (self.spec.model_type, other.spec.model_type)}
        for size in fields(ModelSizes):
            pairs[size.name] = (getattr(self, size.name), getattr(other, size.name))
        for layer_type in sorted(self.ropes.keys() & other.ropes.keys()):
            ours = self.ropes[layer_type]
            theirs = other.ropes[layer_type]
            for key in {**ours, **theirs}:
                pairs[f"RoPE's {key} in {layer_type}"] = (ours.get(key), theirs.get(key))
        return [f"{name}: {first} and {second}" for name, (first, second) in pairs.items() if first != second]

    def spec_of(self, layer: int) -> ModelSpec:
        """Returns the spec that describes a layer, counted from 0."""
        return self.spec.for_layer_type(self.layer_types[layer])

    def layer_shapes(self, layer: int) -> dict[str, Shape]:
        """Returns the shape of each tensor of a layer, by its Hugging Face name after `model.layers.N.`."""
        params = self.spec_of(layer).layer_params(self)
        return {name: shape for param in params for name, shape in param.hf_shapes.items()}

    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of every tensor, by its Hugging Face name. midtrain uses those names for every format.

        A family whose own files rename or fuse tensors goes by Llama's names too: see `ModelSpec.stored_name`.
        """
        shapes: dict[str, Shape] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for layer in range(self.num_layers):
            shapes |= {layer_prefix(layer) + name: shape for name, shape in self.layer_shapes(layer).items()}
        shapes[FINAL_NORM] = (self.hidden_size,)
        if self.spec.normalization == "LayerNorm":
            shapes[FINAL_NORM_BIAS] = (self.hidden_size,)
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab_size, self.hidden_size)
        return shapes

    def flops(self, lengths: np.ndarray) -> float:
        """Returns the model FLOPs of a forward and backward pass over documents of these lengths.

        Recomputation does not count, and neither do query-key pairs that the causal mask or the window hides.
        """
        matrix_elements = self.vocab_size * self.hidden_size
        for layer_type, num_layers in Counter(self.layer_types).items():
            matrix_elements += num_layers * self._products_per_token(self.layer_types.index(layer_type))
        attended_pairs = 0.0
        for window, num_layers in Counter(map(self.window_of, self.attention_layers)).items():
            reach = lengths.clip(max=window or math.inf).astype(float)
            attended_pairs += num_layers * float((reach * lengths - reach * reach / 2).sum())
        return 6 * (matrix_elements * float(lengths.sum()) + 2 * attended_pairs * self.num_heads * self.head_dim)

    def _products_per_token(self, layer: int) -> int:
        """Returns the multiply-adds of one token in a layer's forward pass, besides those of softmax attention."""
        weights = sum(math.prod(shape) for shape in self.layer_shapes(layer).values() if len(shape) == 2)
        if experts := self.experts:
            weights -= (experts.num_experts - experts.top_k) * 3 * experts.ffn_hidden_size * self.hidden_size
        # The delta rule reads its state with the key, writes to it, and reads it with the query.
        return weights + 3 * self.spec_of(layer).recurrent_state_size(self)

    def flops_per_token(self, seq_len: int) -> int:
        """Returns the model FLOPs per token when one document fills the sequence."""
        return round(self.flops(np.array([seq_len])) / seq_len)

    def check_layout(self, parallel: ParallelConfig, seq_len: int) -> None:
        """Refuses a parallel layout that does not divide this model or the sequence."""
        layer_counts(parallel, self.num_layers)
        ffn_shards = 1 if self.experts else parallel.tensor
        requirements = [
            ("tensor", parallel.tensor, self.num_kv_heads, "the model's key-value heads"),
            ("tensor", ffn_shards, self.ffn_hidden_size, "the model's feed-forward size"),
            ("context", parallel.context, self.num_heads // parallel.tensor, "the query heads of one tensor rank"),
            ("context x tensor", parallel.sequence_shards, seq_len, "seq_len"),
            *self.spec.layout_requirements(self, parallel),
        ]
        for key, ranks, size, description in requirements:
            if size % ranks:
                raise MidtrainError(f"parallel.{key} ({ranks}) does not divide {description} ({size}).")


def soup_architecture(ingredients: Sequence[tuple[str, Architecture]]) -> Architecture:
    """Returns the architecture of a soup: that of the ingredient with the longest context.

    Each ingredient comes with its name, for the error that is raised if they differ in anything else.
    """
    first_name, first = ingredients[0]
    for name, other in ingredients[1:]:
        if differences := first.differences(other):
            raise MidtrainError(f"{first_name} and {name} cannot be averaged. They differ in {'; '.join(differences)}.")
    return max((architecture for _, architecture in ingredients), key=lambda architecture: architecture.max_length)
