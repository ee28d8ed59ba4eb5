"""The sizes of a decoder-only transformer, whatever its family."""

from dataclasses import dataclass

from midtrain_common.files import Json

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
"""The layer types, as Hugging Face's `layer_types` names them. A linear layer is recurrent, and has no RoPE."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ModelSizes:
    """The numbers of a Hugging Face config, from which a `ModelSpec` derives shapes and layers."""

    vocab_size: int
    """Rows of the embedding, without the padding that midtrain adds for alignment."""
    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    """Query heads."""
    num_kv_heads: int
    """Key-value heads: Megatron's `num_query_groups`."""
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    """Whether the output layer shares the embedding's weight."""
    layer_types: tuple[str, ...]
    """FULL_ATTENTION, SLIDING_ATTENTION or LINEAR_ATTENTION, for each layer."""
    sliding_window: int | None
    """How many tokens a sliding layer attends to, the current one included. None if the family has no such layers."""
    family_fields: Json
    """The config fields that only this family has, such as a number of experts. Its `config_defaults` declare them."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)

    @property
    def attention_layers(self) -> list[int]:
        """The layers, counted from 0, that have softmax attention."""
        return [layer for layer, layer_type in enumerate(self.layer_types) if layer_type != LINEAR_ATTENTION]

    def window_of(self, layer: int) -> int | None:
        """Returns the attention window of a layer, counted from 0, or None if it has full attention."""
        return self.sliding_window if self.layer_types[layer] == SLIDING_ATTENTION else None
