"""The on-disk format of a prepared source, which the builder writes and the loader reads."""
