"""Finding benchmark items in training text."""
