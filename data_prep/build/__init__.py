"""The second phase of a build: from parts and their drop lists to shards and a manifest."""
