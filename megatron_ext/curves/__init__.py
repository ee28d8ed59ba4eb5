"""What a stage shows of itself while it trains: scores along the way, spikes, divergence and its slowest rank.

The ranks write these files and commands read them, so importing this package loads neither torch nor Megatron.
"""
