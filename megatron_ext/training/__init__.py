"""The training loop and what serves it."""

from megatron_ext import patches

patches.apply()
