"""Starting rank processes, on this machine, under srun or under torchrun."""
