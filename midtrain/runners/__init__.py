"""Executing the graph's nodes, on this machine or on Slurm."""
