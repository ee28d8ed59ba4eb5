"""Conversations in the word tokenizer's words, and a chat template whose marks are such words."""

import random

from tests.support.corpus import words

USER, ASSISTANT, END = 1, 2, 1002
TEMPLATE = (
    "{% for message in messages %}{{ 'w2 ' if message.role == 'assistant' else 'w1 ' }}{{ message.content + ' ' }}"
    "{{ '<|pad|> ' if message.role == 'assistant' else '' }}{% endfor %}{{ 'w2 ' if add_generation_prompt else '' }}"
)


def drawn_turns(seed, count, length=5):
    """Lists of ids for `count` messages, of which the user has the first."""
    rng = random.Random(seed)
    return [[rng.randrange(400, 800) for _ in range(length)] for _ in range(count)]


def as_record(name, turns):
    roles = ("user", "assistant")
    return {"id": name, "messages": [{"role": roles[at % 2], "content": words(ids)} for at, ids in enumerate(turns)]}


def rendered(turns):
    """The ids that `TEMPLATE` gives, and whether each is the assistant's."""
    ids, is_trained = [], []
    for at, turn in enumerate(turns):
        ids += [ASSISTANT, *turn, END] if at % 2 else [USER, *turn]
        is_trained += [False, *[True] * (len(turn) + 1)] if at % 2 else [False] * (len(turn) + 1)
    return ids, is_trained
