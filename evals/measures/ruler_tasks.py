"""The prompts of RULER's tasks, with its settings and in our own words. Each can be made at any size."""

import math
import random
import re
import string
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, cycle, islice, product
from typing import Literal

from data_prep.read.passage_questions import PassageQuestion
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.probe_tasks import ADJECTIVES, FILLER, NOUNS, place_among

NOISE = " ".join(FILLER)
NUM_DEPTHS = 40
"""A needle in prose lies at one of this many evenly spaced depths."""
SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[.!?][\"')”]) |(?<=[。\uff01\uff1f])")
WHOLE_WORD_TOKEN = re.compile(r"[Ġ▁]([a-z]{5,12})")
"""How byte-level and SentencePiece vocabularies spell a word after a space."""
FULL_SIZE = 4096
"""Below this length, RULER makes `cwe` smaller."""
MIN_WORDS = 1000
"""A needle's key is two words, so there are at least a million keys."""
CHAIN_LENGTH = 5
NUM_COMMON_WORDS = 10
ZIPF_SUM = math.pi**2 / 6
"""The sum of rank ** -2 over all ranks."""


@dataclass(frozen=True)
class Sample:
    """One question, whose prompt grows with a size: a number of words or lines, by the task."""

    prompt_of: Callable[[int], str]
    answers: Sequence[str]
    min_size: int


@dataclass(frozen=True)
class Needles:
    """The settings of a needle task."""

    haystack: Literal["noise", "text", "needles"]
    key: Literal["words", "uuid"] = "words"
    value: Literal["number", "uuid"] = "number"
    keys: int = 1
    values_per_key: int = 1
    keys_asked: int = 1


NEEDLE_TASKS = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles("text"),
    "niah_single_3": Needles("text", value="uuid"),
    "niah_multikey_1": Needles("text", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", key="uuid", value="uuid"),
    "niah_multivalue": Needles("text", values_per_key=4),
    "niah_multiquery": Needles("text", keys=4, keys_asked=4),
}
NEW_TOKENS = dict.fromkeys(NEEDLE_TASKS, 128) | {"vt": 30, "cwe": 120, "fwe": 50, "qa_1": 32, "qa_2": 32}
"""By task, the room that RULER leaves for the answer."""


def word_list(tokenizer: Tokenizer, lengths: Sequence[int]) -> list[str]:
    """Returns the words of the tokenizer's vocabulary, and after them compounds if it has too few for the lengths."""
    min_words = max(MIN_WORDS, *map(words_needed, lengths))
    tokens = (tokenizer.codec.token(token_id) or "" for token_id in range(tokenizer.size))
    words = dict.fromkeys(match[1] for token in tokens if (match := WHOLE_WORD_TOKEN.fullmatch(token)))
    compounds = ("".join(parts) for size in count(2) for parts in product(ADJECTIVES + NOUNS, repeat=size))
    while len(words) < min_words:
        words[next(compounds)] = None
    return list(words)


def distinct(draw: Callable[[], str]) -> Iterator[str]:
    """Yields what `draw` returns, without repeats."""
    seen = set()
    while True:
        if (value := draw()) not in seen:
            seen.add(value)
            yield value


def random_letters(rng: random.Random, alphabet: str, length: int) -> Iterator[str]:
    return distinct(lambda: "".join(rng.choices(alphabet, k=length)))


def prefixes_of(endless: Iterator[str]) -> Callable[[int], list[str]]:
    """Returns a function that gives the first so many items, which are drawn once."""
    drawn: list[str] = []

    def first(size: int) -> list[str]:
        drawn.extend(islice(endless, max(size - len(drawn), 0)))
        return drawn[:size]

    return first


def needle_sample(task: Needles, words: Sequence[str], text: str, rng: random.Random) -> Sample:
    """Returns a sample that asks for the values of some keys. Its size is in lines, or in characters of the text."""
    draws = {
        "words": lambda: f"{rng.choice(words)}-{rng.choice(words)}",
        "number": lambda: str(rng.randrange(10**6, 10**7)),
        "uuid": lambda: str(uuid.UUID(int=rng.getrandbits(128), version=4)),
    }
    keys, values = distinct(draws[task.key]), distinct(draws[task.value])

    def needle(key: str, value: str) -> str:
        return f"A secret {task.value} of {key} is: {value}."

    values_by_key = {key: list(islice(values, task.values_per_key)) for key in islice(keys, task.keys)}
    needles = [needle(key, value) for key, own_values in values_by_key.items() for value in own_values]
    if task.haystack == "text":
        depths = [step / (NUM_DEPTHS - 1) for step in rng.sample(range(NUM_DEPTHS), len(needles))]
    else:
        depths = [rng.random() for _ in needles]
    facts = list(zip(depths, needles, strict=True))
    asked = list(values_by_key)[: task.keys_asked]
    answers = [value for key in asked for value in values_by_key[key]]
    named = asked[0] if len(asked) == 1 else f"{', '.join(asked[:-1])} and {asked[-1]}"
    plural, verb = ("", "is") if len(answers) == 1 else ("s", "are")
    subject = f"secret {task.value}{plural} of {named}"
    lines = prefixes_of(map(needle, keys, values) if task.haystack == "needles" else cycle([NOISE]))

    def prompt_of(size: int) -> str:
        if task.haystack == "text":
            prose = (f"{text} " * math.ceil(size / len(text)))[:size].rstrip()
            haystack = " ".join(place_among(list(filter(None, SENTENCE_END.split(prose))), facts))
        else:
            haystack = "\n".join(place_among(lines(size), facts))
        return (
            f"Secret {task.value}s stand somewhere in the text below. A question on them follows it.\n{haystack}\n"
            f"Question: According to the text, what {verb} the {subject}?\nAnswer: The {subject} {verb}"
        )

    return Sample(prompt_of, answers, min_size=1)


def variable_chain(name_length: int, rng: random.Random) -> Sample:
    """Returns a sample that asks for all variables of a chain of assignments. Its size is in lines of noise."""
    names = list(islice(random_letters(rng, string.ascii_uppercase, name_length), CHAIN_LENGTH))
    value = str(rng.randrange(10**4, 10**5))
    lines = [f"Set {name} = {source}" for name, source in zip(names, [value, *names], strict=False)]
    facts = list(zip(sorted(rng.random() for _ in lines), lines, strict=True))

    def prompt_of(size: int) -> str:
        haystack = "\n".join(place_among([NOISE] * size, facts))
        return (
            f"Some lines of the text below set variables. Follow which value each one gets.\n\n{haystack}\n"
            f"Question: Which variables hold the value {value}?\n"
            f"Answer: The {CHAIN_LENGTH} variables that hold the value {value} are:"
        )

    return Sample(prompt_of, names, min_size=1)


def after_example(example: str, sample: Sample) -> Sample:
    return Sample(lambda size: f"{example}\n\n{sample.prompt_of(size)}", sample.answers, sample.min_size)


def variable_tracking_sample(length: int, rng: random.Random) -> Sample:
    """Returns a chain after a solved one, which takes about 500 tokens at full size."""
    example = variable_chain(3, rng)
    solved = f"{example.prompt_of(12 * min(length, FULL_SIZE) // FULL_SIZE)} {' '.join(example.answers)}"
    return after_example(solved, variable_chain(5, rng))


def numbered(words: Sequence[str]) -> str:
    return " ".join(f"{number}. {word}" for number, word in enumerate(words, 1))


def word_counting(words: Sequence[str], common_repeats: int, rare_repeats: int, seed: float) -> Sample:
    """Returns a sample that asks for the first ten of `words`, which its list has most often. Its size is in words."""
    common = words[:NUM_COMMON_WORDS]

    def prompt_of(size: int) -> str:
        entries = [*common] * common_repeats + [*words[NUM_COMMON_WORDS:size]] * rare_repeats
        random.Random(seed).shuffle(entries)
        return (
            f"The numbered list below has some words many times, and the others only rarely.\n{numbered(entries)}\n"
            f"Question: Which {NUM_COMMON_WORDS} words does the list have most often?\n"
            f"Answer: The {NUM_COMMON_WORDS} words that it has most often are:"
        )

    return Sample(prompt_of, common, min_size=2 * NUM_COMMON_WORDS)


def words_needed(length: int) -> int:
    """Returns enough words for `cwe`, whose entries take at least three tokens each, and for its example."""
    return 100 + (length // 3 if length < FULL_SIZE else length // 9)


def common_words_sample(length: int, words: Sequence[str], rng: random.Random) -> Sample:
    """Returns a list of words after a solved one, with which it shares no word."""
    example_size, example_repeats, repeats = (20, (3, 1), (6, 1)) if length < FULL_SIZE else (40, (10, 3), (30, 3))
    drawn = rng.sample(words, words_needed(length))
    example = word_counting(drawn[:example_size], *example_repeats, rng.random())
    solved = f"{example.prompt_of(example_size)} {numbered(example.answers)}"
    return after_example(solved, word_counting(drawn[example_size:], *repeats, rng.random()))


def frequent_words_sample(length: int, rng: random.Random) -> Sample:
    """Returns made-up words with Zipf's frequencies, of which the first is a row of dots. Its size is in words."""
    vocabulary = ["...", *islice(random_letters(rng, string.ascii_lowercase, 6), max(length // 50 - 2, 4))]
    seed = rng.random()

    def prompt_of(size: int) -> str:
        entries = [word for rank, word in enumerate(vocabulary, 1) for _ in range(int(size / rank**2 / ZIPF_SUM))]
        random.Random(seed).shuffle(entries)
        return (
            f"The text below is made of code words and dots. Count how often each code word occurs.\n"
            f"{' '.join(entries)}\n"
            "Question: Leaving the dots aside, which three code words occur most often? Name only the words.\n"
            "Answer: The three code words that occur most often are:"
        )

    # From this size on, the third word is more frequent than the fourth.
    return Sample(prompt_of, vocabulary[1:4], min_size=80)


class Library:
    """The passages of a set of questions, which stand around each question's own."""

    def __init__(self, questions: Sequence[PassageQuestion]) -> None:
        self.passages = list(dict.fromkeys(passage for question in questions for passage in question.passages))
        self.by_article: dict[str, dict[str, None]] = {}
        for question in questions:
            if question.article:
                self.by_article.setdefault(question.article, {}).update(dict.fromkeys(question.passages))

    def others(self, question: PassageQuestion, rng: random.Random) -> list[str]:
        """Returns the passages that are not the question's, shuffled, with those of its article first."""
        related = self.by_article.get(question.article, {})
        near = [passage for passage in related if passage not in question.passages]
        far = [passage for passage in self.passages if passage not in related and passage not in question.passages]
        rng.shuffle(near)
        rng.shuffle(far)
        return near + far


def question_sample(question: PassageQuestion, library: Library, rng: random.Random) -> Sample:
    """Returns a question after its passages and others. Its size is in the others' characters, so one is cut."""
    seed = rng.random()
    facts = [(rng.random(), passage) for passage in question.passages]
    others = cache(lambda: library.others(question, random.Random(seed)))

    def prompt_of(size: int) -> str:
        filler = []
        for passage in cycle(others() if size else []):
            filler.append(passage[:size].rstrip())
            if (size := size - len(passage)) <= 0:
                break
        random.Random(seed).shuffle(filler)
        documents = (f"Document {number}:\n{text}" for number, text in enumerate(place_among(filler, facts), 1))
        instruction = "Use the documents to answer the question, and write nothing but the answer."
        return "\n\n".join([instruction, *documents, instruction, f"Question: {question.question}\nAnswer:"])

    return Sample(prompt_of, question.answers, min_size=0)
