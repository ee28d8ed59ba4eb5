"""What Megatron-core lacks: models, RoPE, attention, the loop, checkpoints, conversion and soups.

Only `model/` and `training/` import Megatron, and only ranks import them: it takes seconds to load.
"""
