"""sbatch scripts, the queue and requeueing. This package knows jobs by name, and nothing of what they do."""
