"""What a branch takes from the run that it starts from: a kept checkpoint, and its place in each source."""
