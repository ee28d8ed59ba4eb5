"""The model, built from Megatron-core's parts."""

from megatron_ext import patches

# Here, because some patches must be in place before any module below imports Megatron.
patches.apply()
