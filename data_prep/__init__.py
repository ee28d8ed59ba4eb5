"""From text to shards, and from shards to the batch of any step. Needs no torch."""
