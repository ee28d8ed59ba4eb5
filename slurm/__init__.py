"""sbatch scripts, submission, requeueing and the queue. It knows jobs, and nothing of what they do."""
