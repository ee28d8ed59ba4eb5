"""The held-out documents of all sources, in a form that training text can be searched against.

Texts are compared as `NormalizedText`, whose units are called words here. A gram is a run of `GRAM` words.
"""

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
from data_prep.text import latex
from data_prep.text.characters import fold_case
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText, unit_list

GRAM = 5
"""The number of words in a gram."""
PHRASE = 8
"""The fewest words in a row that two texts do not share by chance.

A prompt with fewer words is short. It matches only at the opening of a document, or as that document's prompt.
"""
MAX_LABEL_WORDS = 2
"""The most words of a label, such as `User:`, that may precede a short prompt at the opening of a document."""
SENTENCE = 3
"""The fewest words of a sentence. A prompt with fewer matches only if it has the opening line to itself."""
SENTENCE_GOES_ON = re.compile(r"[^\S\n]*\w")
LINE_GOES_ON = re.compile(r"[^\w\n]*\w")
INNER_LABEL = re.compile(r"(?<=\n)[#* ]*\w+(?: \w+)?[* ]*[:：]")
"""A label such as `### Input:` between two fields of a prompt."""


@dataclass(frozen=True)
class HeldOutDocument:
    """A held-out document as text. `prompt` is empty if it has none."""

    source: str
    id: str
    text: str
    prompt: str = ""
    question: str = ""
    """The prompt without the instructions that its source puts around every prompt."""


def symbol_hash(text: str) -> int:
    """Returns a hash that is equal for texts which differ only in case and spacing."""
    return xxhash.xxh3_64_intdigest("".join(fold_case(text).split()).encode())


def opening_words(text: str) -> int:
    """Returns the number of words in a text's first 200 characters, which is enough to tell whether it is short."""
    return len(unit_list(text[:200]))


def is_question(line: str) -> bool:
    return line.rstrip().endswith(("?", "？"))


def opening_question(text: str) -> str:
    """Returns a text's first line if it is a question, longer than "Did you know?", and more follows. Else ""."""
    line, _, rest = text.strip().partition("\n")
    return line if rest and is_question(line) and opening_words(line) > SENTENCE else ""


def prompt_of(document: HeldOutDocument) -> str:
    """Returns a document's prompt without escapes and labels, or "" if it has none."""
    return without_labels(unescaped(document.prompt or opening_question(document.text)))


def question_of(document: HeldOutDocument) -> str:
    """Returns `prompt_of` the document, without its source's instructions."""
    return without_labels(unescaped(document.question)) or prompt_of(document)


def prompt_forms(document: HeldOutDocument) -> dict[str, bool]:
    """Returns the texts that would ask the same elsewhere, each with whether it may be only a fragment."""
    prompt = prompt_of(document)
    question = question_of(document)
    # A passage, a hint or a rare instruction may accompany the question here, and not elsewhere.
    first_line = question.partition("\n")[0]
    last_line = question.rpartition("\n")[2]
    last_paragraph = question.rpartition("\n\n")[2]
    forms = dict.fromkeys([last_paragraph, *filter(is_question, (first_line, last_line))], True)
    for text in (INNER_LABEL.sub("", question), question):
        forms[text] = opening_words(text) < PHRASE
    forms[prompt] = False
    # Stock words alone can make a real request, as in "What is the best way to learn Python?".
    is_request = bool(document.prompt) and not points_elsewhere(prompt) and opening_words(prompt) >= SENTENCE
    return {
        text: is_fragment
        for text, is_fragment in forms.items()
        if text and not is_greeting(text) and ((is_request and not is_fragment) or not is_stem(text))
    }


class PromptMatcher:
    """Finds held-out prompts that occur whole in a text. The `prompt_forms` of all documents are numbered through."""

    def __init__(self, documents: Sequence[HeldOutDocument]) -> None:
        self.owners: list[int] = []
        """For each prompt, the number of its held-out document."""
        self.is_fragment: list[bool] = []
        texts = []
        num_commands = []
        for number, document in enumerate(documents):
            for text, is_fragment in prompt_forms(document).items():
                self.owners.append(number)
                self.is_fragment.append(is_fragment)
                texts.append(text)
                num_commands.append(0 if is_fragment else len(latex.COMMAND.findall(document.prompt)))
        normalized = NormalizedText(texts)
        num_words = np.diff(normalized.text_unit_offsets)
        self.num_letters = np.diff(normalized.text_letter_offsets)
        self.hashes = normalized.text_hashes()
        # Only the first of equal prompts is looked for, so that one which a thousand documents share is found once.
        is_first = np.isin(np.arange(len(texts)), np.unique(self.hashes, return_index=True)[1])
        self.short_prompts = np.flatnonzero(is_first & (num_words > 0) & (num_words < PHRASE))
        self.short_table = Lookup(self.hashes[self.short_prompts])

        # A long prompt is looked for by its anchor: the gram of it that the fewest other prompts have.
        gram_starts, grams = normalized.grams(GRAM)
        gram_prompts = normalized.text_of_unit(gram_starts)
        _, gram_ids, gram_counts = np.unique(grams, return_inverse=True, return_counts=True)
        rarest_first = np.lexsort((gram_counts[gram_ids], gram_prompts))
        anchors = rarest_first[np.unique(gram_prompts[rarest_first], return_index=True)[1]]
        # LaTeX's commands are no words, but they do tell a formula from a phrase that texts share by chance.
        is_long = num_words + np.array(num_commands, np.int64) >= PHRASE
        anchors = anchors[(is_first & is_long)[gram_prompts[anchors]]]
        self.long_prompts = gram_prompts[anchors]
        self.anchor_table = Lookup(grams[anchors])
        self.anchor_offsets = (
            normalized.starts[gram_starts[anchors]] - normalized.text_letter_offsets[self.long_prompts]
        )
        """How many letters of each long prompt precede its anchor."""

    def find(
        self, texts: Sequence[str], normalized: NormalizedText, gram_starts: Ints, grams: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """Yields pairs of a text's index and a prompt in it. The last two arguments are `normalized.grams(GRAM)`."""
        hit_grams, hit_rows = self.anchor_table.find(grams)
        hit_texts = normalized.text_of_unit(gram_starts[hit_grams])
        hit_prompts = self.long_prompts[hit_rows]
        starts = normalized.starts[gram_starts[hit_grams]] - self.anchor_offsets[hit_rows]
        ends = starts + self.num_letters[hit_prompts]
        text_edges = normalized.text_letter_offsets
        inside = np.flatnonzero((starts >= text_edges[hit_texts]) & (ends <= text_edges[hit_texts + 1]))
        for hit in inside[normalized.hashes(starts[inside], ends[inside]) == self.hashes[hit_prompts[inside]]].tolist():
            index = int(hit_texts[hit])
            _, end_character = normalized.span(index, starts[hit], ends[hit])
            last_word_goes_on = texts[index][end_character : end_character + 1].isalnum()
            if not last_word_goes_on:
                yield index, int(hit_prompts[hit])
        if len(self.short_prompts):
            yield from self._find_openings(texts, normalized)

    def find_short(self, prompts: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yields pairs of an index in `prompts` and a short held-out prompt with the same words."""
        normalized = NormalizedText([without_labels(unescaped(prompt)) for prompt in prompts])
        indices, rows = self.short_table.find(normalized.text_hashes())
        return zip(indices.tolist(), self.short_prompts[rows].tolist(), strict=True)

    def _find_openings(self, texts: Sequence[str], normalized: NormalizedText) -> Iterator[tuple[int, int]]:
        """Yields pairs of a text's index and a short prompt that the text opens with, perhaps after a label."""
        for label_words in range(MAX_LABEL_WORDS + 1):
            for prompt_words in range(1, PHRASE):
                goes_on = SENTENCE_GOES_ON if prompt_words >= SENTENCE else LINE_GOES_ON
                long_enough = np.flatnonzero(np.diff(normalized.text_unit_offsets) >= label_words + prompt_words)
                first_words = normalized.text_unit_offsets[long_enough] + label_words
                starts = normalized.starts[first_words]
                ends = normalized.starts[first_words + prompt_words]
                for hit, row in zip(*self.short_table.find(normalized.hashes(starts, ends)), strict=True):
                    index = int(long_enough[hit])
                    start_character, end_character = normalized.span(index, starts[hit], ends[hit])
                    follows_only_labels = not re.search(r"\w", without_labels(texts[index][:start_character]))
                    if follows_only_labels and not goes_on.match(texts[index], end_character):
                        yield index, int(self.short_prompts[row])


class HeldOutIndex:
    """Lookup tables of the held-out documents' whole texts, grams and prompts. Documents are numbered as given."""

    def __init__(self, documents: Sequence[HeldOutDocument]) -> None:
        self.names = [(document.source, document.id) for document in documents]
        self.has_prompt = np.array([bool(document.prompt) for document in documents])
        self.by_symbols: dict[int, int] = {}
        """A document's number by its `symbol_hash`."""
        wordings = []
        gram_owners = []
        gram_hashes = []
        opens_with_digit = []
        batch_start = 0
        for texts in in_text_batches(unescaped(document.text) for document in documents):
            normalized = NormalizedText(texts)
            gram_starts, grams = normalized.grams(GRAM)
            first_characters = normalized.codes[normalized.places[normalized.starts[gram_starts]]]
            self.by_symbols |= {symbol_hash(text): batch_start + index for index, text in enumerate(texts)}
            wordings.append(normalized.text_hashes())
            gram_owners.append(batch_start + normalized.text_of_unit(gram_starts))
            gram_hashes.append(grams)
            opens_with_digit.append((first_characters >= ord("0")) & (first_characters <= ord("9")))
            batch_start += len(texts)

        # A wording is a text without its case, width, spacing and punctuation. `wording_ids` has shape [documents].
        distinct_wordings, self.first_with_wording, self.wording_ids = np.unique(
            np.concatenate(wordings), return_index=True, return_inverse=True
        )
        self.wording_table = Lookup(distinct_wordings)
        self.distinct_grams, gram_ids = np.unique(np.concatenate(gram_hashes), return_inverse=True)
        self.gram_table = Lookup(self.distinct_grams)
        # These three have an entry for every gram of every document, in the order of the text.
        self.gram_owners = narrowed(np.concatenate(gram_owners))
        self.gram_ids = narrowed(gram_ids)
        self.opens_with_digit = np.concatenate(opens_with_digit)
        self.prompts = PromptMatcher(documents)
        self.question_grams = self._question_grams(documents)
        """The distinct grams of each document's question, as sorted keys: gram id * documents + document."""

    def _question_grams(self, documents: Sequence[HeldOutDocument]) -> Ints:
        questions = ("" if is_stem(question) else question for question in map(question_of, documents))
        keys = []
        batch_start = 0
        for texts in in_text_batches(questions):
            normalized = NormalizedText(texts)
            gram_starts, grams = normalized.grams(GRAM)
            hit_grams, gram_ids = self.gram_table.find(grams)
            owners = batch_start + normalized.text_of_unit(gram_starts[hit_grams])
            keys.append(gram_ids.astype(np.int64) * len(documents) + owners)
            batch_start += len(texts)
        return np.unique(np.concatenate(keys))


@functools.lru_cache(maxsize=1)
def load_index(path: Path) -> HeldOutIndex:
    """Returns a saved index. A worker keeps it for all of its tasks."""
    return pickle.loads(path.read_bytes())
