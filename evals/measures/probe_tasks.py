"""Long-context tasks in the manner of RULER, as lines to hide in filler and a question to follow it."""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass

from midtrain_common.files import digest

ADJECTIVES = "red blue green small large quiet brave old young round sharp soft warm cold bright dark".split()  # noqa: SIM905
NOUNS = (  # noqa: SIM905
    "apple river stone cloud horse table window garden candle bridge forest letter engine market pencil castle "
    "basket mirror island ladder anchor barrel button carpet dragon feather guitar hammer jacket kettle lemon magnet "
    "needle orange pillow rabbit saddle tiger valley wagon"
).split()
FILLER = (
    "The road runs along the coast.",
    "A light wind comes from the west.",
    "The shops open at dawn.",
    "Boats rest in the harbour.",
    "Evening falls on the hills.",
)


@dataclass(frozen=True)
class Probe:
    facts: list[tuple[float, str]]
    """Lines, each with its depth: 0 is the start of the prompt, and 1 its end."""
    filler: Iterator[str]
    question: str
    answer: str


def sentences(chance: random.Random) -> Iterator[str]:
    while True:
        yield chance.choice(FILLER)


def needles(count: int, depth: float, layout: random.Random, content: random.Random) -> Probe:
    keys = layout.sample([f"{adjective} {noun}" for adjective in ADJECTIVES for noun in NOUNS], count)
    values = content.sample(range(1_000_000, 10_000_000), count)
    depths = [depth, *(layout.random() for _ in keys[1:])]
    facts = [
        (at, f"The secret number of the {key} is {value}.") for at, key, value in zip(depths, keys, values, strict=True)
    ]
    question = f"Question: What is the secret number of the {keys[0]}?\nAnswer: The secret number of the {keys[0]} is"
    return Probe(facts, sentences(layout), question, f" {values[0]}")


def variable_tracking(depth: float, layout: random.Random, content: random.Random) -> Probe:
    """Two chains of four assignments. The one that is asked for starts at `depth`."""
    names = iter(layout.sample([a + b for a in string.ascii_uppercase for b in string.ascii_uppercase], 8))
    facts, values = [], content.sample(range(10_000, 100_000), 2)
    for start, value in zip((layout.random(), depth), reversed(values), strict=True):
        previous = str(value)
        for link in range(4):
            name = next(names)
            facts.append((start + (1 - start) * link / 4, f"Set {name} = {previous}."))
            previous = name
    question = f"Question: Which number does {previous} hold?\nAnswer: {previous} holds the number"
    return Probe(facts, sentences(layout), question, f" {values[0]}")


def common_words(layout: random.Random, content: random.Random) -> Probe:
    """Of every nine entries, three, two and one are the three common words. The others take turns in the rest."""
    first, second, third, *rare = content.sample(NOUNS, len(NOUNS))

    def entries() -> Iterator[str]:
        while True:
            for at in range(0, len(rare) - 2, 3):
                yield from layout.sample([first, first, first, second, second, third, *rare[at : at + 3]], 9)

    question = "Question: Which words are most common in the list?\nAnswer: The three most common words, in order, are"
    return Probe([], entries(), question, f" {first}, {second}, {third}")


def make_probe(task: str, depth: float, sample: int, variant: int) -> Probe:
    """Variants of one sample differ only in what the answer is."""
    layout, content = (random.Random(digest([task, depth, sample, part])) for part in ("layout", variant))
    if task == "common_words":
        return common_words(layout, content)
    if task == "variable_tracking":
        return variable_tracking(depth, layout, content)
    return needles(1 if task == "needle" else 4, depth, layout, content)
