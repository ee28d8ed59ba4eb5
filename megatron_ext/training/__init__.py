"""The training loop, its optimizer step, checkpointing and callbacks. Importing this package patches Megatron."""

from megatron_ext import patches

# Some patches must be in place before any module of this package imports Megatron.
patches.apply()
