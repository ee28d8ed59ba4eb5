"""The kinds of measurement that a model is scored on."""
