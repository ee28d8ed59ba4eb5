"""The held-out documents of all sources, in a form that training text can be searched against."""

import functools
import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from data_prep.decontamination.lookup import Lookup
from data_prep.decontamination.stems import is_stem, points_elsewhere
from data_prep.parts.part import in_text_batches
from data_prep.parts.prompts import is_greeting, without_labels
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText, unit_list

GRAM = 5
"""Words. They are counted as for dedup."""
PHRASE = 8
"""Words. A shorter run is shared by chance. A shorter prompt must open a document, or be its prompt too."""
LABEL_WORDS = 2
"""That may stand before such a prompt."""
SENTENCE = 3
"""Words. A shorter prompt must have the opening line to itself."""
GOES_ON = re.compile(r"[^\S\n]*\w")
LINE_GOES_ON = re.compile(r"[^\w\n]*\w")


@dataclass(frozen=True)
class HeldOutDocument:
    source: str
    id: str
    text: str
    prompt: str = ""
    question: str = ""
    """The prompt without the instructions that its source puts around it."""


def word_hashes(units: NormalizedText) -> np.ndarray:
    """By text. They are equal for texts that differ only in case, width, spacing and punctuation."""
    return units.hashes(units.text_letters[:-1], units.text_letters[1:])


def symbol_hash(text: str) -> int:
    """Equal for texts that differ only in case and spacing."""
    return xxhash.xxh3_64_intdigest("".join(text.casefold().split()).encode())


def is_question(line: str) -> bool:
    return line.rstrip().endswith(("?", "？"))


def opening_question(text: str) -> str:
    """Where nothing marks a prompt: the first line, if it asks more than "Did you know?" and more follows."""
    line, _, rest = text.strip().partition("\n")
    return line if rest and is_question(line) and len(unit_list(line[:200])) > SENTENCE else ""


def prompt_forms(document: HeldOutDocument) -> dict[str, bool]:
    """The texts that would ask the same elsewhere, each with whether it may be only a piece of what is asked."""
    prompt = without_labels(unescaped(document.prompt or opening_question(document.text)))
    question = without_labels(unescaped(document.question)) or prompt
    # A passage, a hint or a rare instruction may stand beside the question here, and not elsewhere.
    outer_lines = question.partition("\n")[0], question.rpartition("\n")[2]
    forms = dict.fromkeys([question.rpartition("\n\n")[2], *filter(is_question, outer_lines)], True)
    forms |= {question: len(unit_list(question[:200])) < PHRASE, prompt: False}
    # Stock words alone can make a real request, as in "What is the best way to learn Python?".
    is_request = bool(document.prompt) and not points_elsewhere(prompt) and len(unit_list(prompt[:200])) >= SENTENCE
    return {
        text: is_piece
        for text, is_piece in forms.items()
        if text and not is_greeting(text) and ((is_request and not is_piece) or not is_stem(text))
    }


class PromptMatcher:
    """Finds held-out prompts that stand whole in a text."""

    def __init__(self, documents: Sequence[HeldOutDocument]) -> None:
        self.prompts: list[tuple[int, bool]] = []
        """For each, its document, and whether it is only a piece of that one's prompt."""
        texts = []
        for number, document in enumerate(documents):
            for text, is_piece in prompt_forms(document).items():
                self.prompts.append((number, is_piece))
                texts.append(text)
        units = NormalizedText(texts)
        starts, ends, words = units.text_letters[:-1], units.text_letters[1:], np.diff(units.text_units)
        self.letters, self.hashes = ends - starts, units.hashes(starts, ends)
        # One of each text is enough, and a prompt that a thousand documents share is then not met a thousand times.
        is_first = np.isin(np.arange(len(texts)), np.unique(self.hashes, return_index=True)[1])
        self.short = np.flatnonzero(is_first & (words > 0) & (words < PHRASE))
        self.short_table = Lookup(self.hashes[self.short])
        # A long prompt is looked for by its gram that the fewest others have.
        first, grams = units.grams(GRAM)
        owner = units.owner_of(first)
        _, kind, counts = np.unique(grams, return_inverse=True, return_counts=True)
        order = np.lexsort((counts[kind], owner))
        rarest = order[np.unique(owner[order], return_index=True)[1]]
        rarest = rarest[(is_first & (words >= PHRASE))[owner[rarest]]]
        self.long, self.long_table = owner[rarest], Lookup(grams[rarest])
        self.anchor_offsets = units.starts[first[rarest]] - starts[self.long]

    def find(
        self, texts: Sequence[str], units: NormalizedText, first: Ints, grams: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """Pairs of a text and a prompt in it. `first` and `grams` are those of `units`."""
        asked, row = self.long_table.find(grams)
        text, prompt = units.owner_of(first[asked]), self.long[row]
        start = units.starts[first[asked]] - self.anchor_offsets[row]
        end = start + self.letters[prompt]
        fits = np.flatnonzero((start >= units.text_letters[text]) & (end <= units.text_letters[text + 1]))
        for at in fits[units.hashes(start[fits], end[fits]) == self.hashes[prompt[fits]]].tolist():
            if not texts[text[at]][units.span(text[at], start[at], end[at])[1] :][:1].isalnum():
                yield int(text[at]), int(prompt[at])
        yield from self._openings(texts, units) if len(self.short) else ()

    def find_short(self, prompts: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Pairs of one of these prompts and a short held-out one with the same words."""
        asked, row = self.short_table.find(
            word_hashes(NormalizedText([without_labels(unescaped(one)) for one in prompts]))
        )
        return zip(asked.tolist(), self.short[row].tolist(), strict=True)

    def _openings(self, texts: Sequence[str], units: NormalizedText) -> Iterator[tuple[int, int]]:
        for skipped in range(LABEL_WORDS + 1):
            for words in range(1, PHRASE):
                text = np.flatnonzero(np.diff(units.text_units) >= skipped + words)
                start, end = (units.starts[units.text_units[text] + skipped + more] for more in (0, words))
                for at, row in zip(*self.short_table.find(units.hashes(start, end)), strict=True):
                    own, (begins, ends) = texts[text[at]], units.span(text[at], start[at], end[at])
                    goes_on = GOES_ON if words >= SENTENCE else LINE_GOES_ON
                    if not goes_on.match(own, ends) and not re.search(r"\w", without_labels(own[:begins])):
                        yield int(text[at]), int(self.short[row])


class HeldOutIndex:
    def __init__(self, documents: Sequence[HeldOutDocument]) -> None:
        self.names = [(document.source, document.id) for document in documents]
        self.has_prompt = np.array([bool(document.prompt) for document in documents])
        self.by_symbols: dict[int, int] = {}
        words, owners, grams, opens_with_digit, done = [], [], [], [], 0
        for texts in in_text_batches(unescaped(document.text) for document in documents):
            units = NormalizedText(texts)
            first, hashes = units.grams(GRAM)
            opening = units.codes[units.places[units.starts[first]]]
            words.append(word_hashes(units))
            self.by_symbols |= {symbol_hash(text): done + number for number, text in enumerate(texts)}
            owners.append(done + units.owner_of(first))
            grams.append(hashes)
            opens_with_digit.append((opening >= ord("0")) & (opening <= ord("9")))
            done += len(texts)
        distinct, self.first_with_words, self.wordings = np.unique(
            np.concatenate(words), return_index=True, return_inverse=True
        )
        self.wording_table = Lookup(distinct)
        self.distinct_grams, kinds = np.unique(np.concatenate(grams), return_inverse=True)
        self.gram_table = Lookup(self.distinct_grams)
        # For every gram of every document, in the order of the text: which document, and which distinct gram.
        self.owners, self.kinds = narrowed(np.concatenate(owners)), narrowed(kinds)
        self.opens_with_digit = np.concatenate(opens_with_digit)
        self.prompts = PromptMatcher(documents)


@functools.lru_cache(maxsize=1)
def load_index(path: Path) -> HeldOutIndex:
    """A worker keeps it for all of its tasks."""
    return pickle.loads(path.read_bytes())
