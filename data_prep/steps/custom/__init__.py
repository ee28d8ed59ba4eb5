"""The code of a `python` step: running it, and knowing what it imports and reads."""
