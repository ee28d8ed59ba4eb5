"""Starting rank processes, on this machine or under srun."""
