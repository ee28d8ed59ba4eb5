"""The runners, which execute a graph's nodes on this machine or on Slurm. They know no kind of node."""
