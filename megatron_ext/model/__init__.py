"""The model, built from Megatron-core's parts. Importing this package imports and patches Megatron.

A micro-batch is one packed sequence, in Megatron's `thd` format. Hidden states are [tokens, 1, hidden_size] between
layers, and queries, keys and values are [tokens, heads, head_dim].
"""

from megatron_ext import patches

# Some patches must be in place before any module of this package imports Megatron.
patches.apply()
