"""The file layouts and tensor names of Megatron's and OLMo-core's checkpoints."""
