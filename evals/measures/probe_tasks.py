"""The texts of the long-context probes, in the manner of RULER: facts to hide in filler, a question and its answer."""

import random
import string
from collections.abc import Iterable, Iterator, Sequence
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
    """The parts of one probe, before they are fitted to a length."""

    facts: list[tuple[float, str]]
    """(depth, line) pairs. Depth 0 is the start of the prompt, and 1 its end."""
    filler: Iterator[str]
    """An endless supply of lines to put around the facts."""
    question: str
    answer: str


def place_among(filler: Sequence[str], facts: Iterable[tuple[float, str]]) -> list[str]:
    """Returns the filler's lines with each fact at its depth, from 0 before the first line to 1 after the last."""
    placed_lines = [
        *((index + 0.5, line) for index, line in enumerate(filler)),
        *((depth * len(filler), line) for depth, line in facts),
    ]
    return [line for _, line in sorted(placed_lines, key=lambda pair: pair[0])]


def filler_sentences(rng: random.Random) -> Iterator[str]:
    while True:
        yield rng.choice(FILLER)


def needles(count: int, depth: float, layout_rng: random.Random, answer_rng: random.Random) -> Probe:
    """Returns a probe with `count` secret numbers. The one that is asked for lies at `depth`."""
    keys = layout_rng.sample([f"{adjective} {noun}" for adjective in ADJECTIVES for noun in NOUNS], count)
    values = answer_rng.sample(range(1_000_000, 10_000_000), count)
    depths = [depth, *(layout_rng.random() for _ in keys[1:])]
    lines = [f"The secret number of the {key} is {value}." for key, value in zip(keys, values, strict=True)]
    question = f"Question: What is the secret number of the {keys[0]}?\nAnswer: The secret number of the {keys[0]} is"
    return Probe(list(zip(depths, lines, strict=True)), filler_sentences(layout_rng), question, f" {values[0]}")


def variable_tracking(depth: float, layout_rng: random.Random, answer_rng: random.Random) -> Probe:
    """Returns a probe with two chains of four assignments. The chain that is asked for starts at `depth`."""
    names = iter(layout_rng.sample([a + b for a in string.ascii_uppercase for b in string.ascii_uppercase], 8))
    answer, distractor = answer_rng.sample(range(10_000, 100_000), 2)
    facts = []
    for chain_start, value in ((layout_rng.random(), distractor), (depth, answer)):
        previous = str(value)
        for link in range(4):
            name = next(names)
            facts.append((chain_start + (1 - chain_start) * link / 4, f"Set {name} = {previous}."))
            previous = name
    question = f"Question: Which number does {previous} hold?\nAnswer: {previous} holds the number"
    return Probe(facts, filler_sentences(layout_rng), question, f" {answer}")


def common_words(layout_rng: random.Random, answer_rng: random.Random) -> Probe:
    """Returns a probe that asks for the three commonest words of a list.

    Of every nine entries, those words take three, two and one. The other nouns take turns in the remaining three.
    """
    first, second, third, *rare = answer_rng.sample(NOUNS, len(NOUNS))

    def entries() -> Iterator[str]:
        while True:
            for start in range(0, len(rare) - 2, 3):
                yield from layout_rng.sample([first, first, first, second, second, third, *rare[start : start + 3]], 9)

    question = "Question: Which words are most common in the list?\nAnswer: The three most common words, in order, are"
    return Probe([], entries(), question, f" {first}, {second}, {third}")


def make_probe(task: str, depth: float, sample: int, variant: int) -> Probe:
    """Returns a probe that depends only on the arguments. Variants of one sample differ only in their answer."""
    layout_rng = random.Random(digest([task, depth, sample, "layout"]))
    answer_rng = random.Random(digest([task, depth, sample, variant]))
    if task == "common_words":
        return common_words(layout_rng, answer_rng)
    if task == "variable_tracking":
        return variable_tracking(depth, layout_rng, answer_rng)
    return needles(1 if task == "needle" else 4, depth, layout_rng, answer_rng)
