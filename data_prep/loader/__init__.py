"""The online data loader: the batch of any training step, from prepared shards."""
