"""The sizes of a decoder-only transformer, whatever its family."""

from dataclasses import dataclass
from typing import Literal

from midtrain_common.files import Json

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
"""The layer types, as Hugging Face's `layer_types` names them. A linear layer is recurrent, and has no RoPE."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExpertSizes:
    """The experts that stand in the place of each layer's MLP."""

    num_experts: int
    top_k: int
    """How many of them each token goes to."""
    ffn_hidden_size: int
    renormalizes: bool
    """Whether the weights of a token's experts are scaled to sum to 1."""


@dataclass(frozen=True)
class RouterLosses:
    """The routers' auxiliary losses: the keys of `train.router`, with the base's values where a recipe is silent."""

    balance_loss: float
    z_loss: float
    balance_over: Literal["sequence", "batch"]

    def counts_ahead(self, num_micro_batches: int) -> bool:
        """Whether a step of so many micro-batches on each rank needs an extra forward pass, to count the loads."""
        return self.balance_over == "batch" and self.balance_loss > 0 and num_micro_batches > 1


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
