"""What ranks run besides training: scoring, LongRoPE's search and gradient cosines."""
