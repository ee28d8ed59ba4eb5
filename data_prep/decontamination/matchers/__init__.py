"""The ways to find a statement in a text. Each matcher has an indexer, which writes the arrays that it maps."""
