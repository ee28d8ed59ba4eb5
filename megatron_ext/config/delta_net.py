"""The sizes of a Gated DeltaNet layer."""

from dataclasses import dataclass, replace

from megatron_ext.config.sizes import ModelSizes

L2_NORM_EPS = 1e-6
"""What is added to the squared length of a query or a key, before it is scaled to a length of 1."""
OUTPUT_NORM_EPS = 1e-5
"""The epsilon of the norm on each head's output. transformers and vLLM fix it, whatever `rms_norm_eps` is."""


@dataclass(frozen=True)
class DeltaNetSizes:
    """A Gated DeltaNet's heads. Each value head has a recurrent state of [key_dim, value_dim]."""

    key_heads: int
    """Query heads are as many."""
    values_per_key: int
    """The value heads that share one query and key head."""
    key_dim: int
    value_dim: int
    conv_width: int
    """How many tokens the short convolution sees, the current one included."""
    max_beta: float
    """The upper bound of the write strength: 2 where the update may have negative eigenvalues, and otherwise 1."""

    @staticmethod
    def of(sizes: ModelSizes) -> "DeltaNetSizes":
        fields = sizes.family_fields
        return DeltaNetSizes(
            key_heads=fields["linear_num_key_heads"],
            values_per_key=fields["linear_num_value_heads"] // fields["linear_num_key_heads"],
            key_dim=fields["linear_key_head_dim"],
            value_dim=fields["linear_value_head_dim"],
            conv_width=fields["linear_conv_kernel_dim"],
            max_beta=2.0 if fields["linear_allow_neg_eigval"] else 1.0,
        )

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.values_per_key

    @property
    def channels(self) -> int:
        """The features of all queries, keys and values, each of which is convolved by itself."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def split(self, ranks: int) -> "DeltaNetSizes":
        """Returns the share of one of so many ranks."""
        return replace(self, key_heads=self.key_heads // ranks)
