"""A function for the `python` source step that turns any source into word salad, for the screens' recipes."""

import random


def shuffle_words(text: str, _fields: dict) -> str:
    """Returns the document's words in a random order."""
    words = text.split()
    random.Random(0).shuffle(words)
    return " ".join(words)
