"""Reading and writing checkpoints, a slab of rows at a time, without Megatron."""
