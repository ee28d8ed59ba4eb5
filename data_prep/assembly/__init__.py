"""From a source's parts and drop lists to its shards and its manifest, in passes."""
