"""A source step that makes useless data: the same words, in no order."""

import random


def shuffle_words(text: str, _fields: dict) -> str:
    words = text.split()
    random.Random(0).shuffle(words)
    return " ".join(words)
