"""The kinds of measurement that a model is scored on: one `Measure` subclass in each file, found by `kinds.py`."""
