"""Attention kernels for CPUs, GPUs and Transformer Engine."""
