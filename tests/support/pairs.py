"""Preference pairs in the tagged corpus's words. The chosen responses use other words than the rejected ones."""

import random

from tests.support.corpus import words, write_jsonl

TEMPLATES = {"prompt": "{prompt} ", "chosen": "{chosen}", "rejected": "{rejected}"}


def pair_rows(count):
    rng = random.Random(0)

    def some_words(first, fewest, most):
        return words(rng.randrange(first, first + 10) for _ in range(rng.randint(fewest, most)))

    return [
        {
            "id": f"pair{n}",
            "prompt": f"{words([200 + n // 100, 300 + n % 100])} {some_words(400, 1, 10)}",
            "chosen": some_words(500, 1, 18),
            "rejected": some_words(600, 1, 18),
        }
        for n in range(count)
    ]


def pair_source(path, rows, **keys):
    return {"files": str(write_jsonl(path, rows)), **TEMPLATES, **keys}
