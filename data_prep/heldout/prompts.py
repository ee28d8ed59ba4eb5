"""Finding held-out prompts in texts: whole, or after a small edit."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from data_prep.decontamination.edits import changed_words, keeps_numbers_and_operators
from data_prep.decontamination.stems import is_stem
from data_prep.heldout.documents import SENTENCE, HeldOutDocument, prompt_forms, question_of
from data_prep.heldout.lookup import Lookup, window_keys
from data_prep.heldout.probes import SEED, ProbeHits, Probes
from data_prep.heldout.words import GRAM, PHRASE, SearchedText
from data_prep.parts.prompts import without_labels
from data_prep.shards.indexed_dataset import Ints
from data_prep.text import latex
from data_prep.text.normalize import NormalizedText, unit_list
from data_prep.text.utf8 import Utf8Texts

# How like a held-out prompt a stretch of a text is.
WHOLE = 0
"""It has all of the prompt's letters."""
EDITED = 1
"""It is the same short question, with a typo or a word put in."""
REWORDED = 2
"""It is that with a word replaced or left out."""
NEAR = 3
"""It is nearly a stretch of a long question, which makes the text worth comparing with all of that."""
LIKENESSES = 4

PROBE_WORDS = 21
"""A prompt is looked for by a probe of at most this many of its words."""
MAX_EDITS = 3
MAX_PROBES_OF_SEED = 20
"""A seed that more prompts have is used only by those that have none rarer. It keeps the work linear."""
MIN_KEPT_SHARE = 0.75
"""The share of a short question's words that an edit of it keeps."""
MIN_TYPO_LIKENESS = 0.75
"""Words whose letters are this much alike, by `difflib`, are spellings of one word."""
SENTENCE_GOES_ON = re.compile(r"[^\S\n]*\w")
LINE_GOES_ON = re.compile(r"[^\w\n]*\w")
INNER_HYPHEN = re.compile(r"(?<=[^\W\d]{2})[-‐](?=[^\W\d]{2})")
HYPHEN_BEFORE_SPACE = re.compile(r"(?<=[^\W\d]{2})[-\xad‐]\s+(?=[^\W\d]{2})")
MAX_HYPHENATED_CHARACTERS = 400
"""In a longer prompt, a word that is joined on one side only is one edit among few."""
INNER_WORD = re.compile(r"(?<=[\w,] )\w+")
VARIABLE = re.compile(r"(?<!['’])\b[b-z]\b")
Found = tuple[int, int, int, int]
"""A text's index, a prompt's key, the likeness, and for an edited prompt the hash of its new wording or else 0."""


def likeness_of(question: str, edited: str) -> int | None:
    """Returns how like a question a text is that is a few edits from it. With other numbers or names, it is not."""
    if not keeps_numbers_and_operators(question, edited):
        return None
    words = unit_list(question)
    capitalized = [word for word in INNER_WORD.findall(question) if word[0].isupper() and word != "I"]
    names = set(unit_list(" ".join(capitalized + VARIABLE.findall(question))))
    lost_words = 0
    for old, new in changed_words(words, unit_list(edited)):
        if difflib.SequenceMatcher(None, "".join(old), "".join(new)).ratio() < MIN_TYPO_LIKENESS:
            if names.intersection(old):
                return None
            lost_words += len(old)
    if lost_words > (1 - MIN_KEPT_SHARE) * len(words):
        return None
    return REWORDED if lost_words else EDITED


def hyphenations(prompt: str) -> list[str]:
    """Returns a prompt, and for a short one the other words that it may have where a line ends at a hyphen.

    A word is joined there, though the hyphen may belong to it, as in "well-known". The prompt or its copy may be so.
    """
    if len(prompt) > MAX_HYPHENATED_CHARACTERS:
        return [prompt]
    parted = [f"{prompt[: end.start()]} {prompt[end.end() :]}" for end in HYPHEN_BEFORE_SPACE.finditer(prompt)]
    return list(dict.fromkeys([prompt, INNER_HYPHEN.sub("", prompt), *parted]))


def probe_of(seed_counts: Ints, num_words: int) -> tuple[int, int, int, list[int]]:
    """Returns a prompt's probe: its first and end word, its most edits, and the first words of its seeds.

    `seed_counts` says, for the seed that starts at each word, how often all prompts have it.
    """
    size = min(num_words, PROBE_WORDS)
    sums = np.cumsum([0, *np.log(seed_counts).round(3)])
    seeds_in_probe = size - SEED + 1
    first = int(np.argmin((sums[seeds_in_probe:] - sums[:-seeds_in_probe]).round(3)))
    max_edits = min(size // SEED - 1, MAX_EDITS)
    # So many edits leave one of these seeds whole, since they do not overlap.
    spread = {first + (size - SEED) * index // max(max_edits, 1) for index in range(max_edits + 1)}
    seeds = {seed for seed in spread if seed_counts[seed] <= MAX_PROBES_OF_SEED}
    if seeds != spread:
        seeds.add(first + int(np.argmin(seed_counts[first : first + seeds_in_probe])))
    return first, first + size, max(max_edits, 1), sorted(seeds)


class PromptMatcher:
    """Finds held-out prompts in texts. The `prompt_forms` of all documents are numbered through."""

    def __init__(self, documents: Sequence[HeldOutDocument]) -> None:
        rows = []
        for number, document in enumerate(documents):
            forms = prompt_forms(document)
            question = question_of(document) if forms else ""
            for text, is_fragment in forms.items():
                # LaTeX's commands are no words, but they do tell a formula from a phrase that texts share by chance.
                commands = 0 if is_fragment else len(latex.COMMAND.findall(document.prompt))
                is_question = text == question and not is_stem(text)
                for spelling in hyphenations(text):
                    rows.append((spelling, number, is_fragment, is_question, commands))
        texts, owners, fragments, questions, num_commands = zip(*rows, strict=True) if rows else [()] * 5
        self.owners = np.array(owners, np.int64)
        """For each prompt, the number of its held-out document."""
        self.is_fragment = np.array(fragments, bool)
        self.is_question = np.array(questions, bool)
        """Whether it is its document's whole question, without its source's instructions."""
        searched = SearchedText(Utf8Texts.encoded(texts), is_decoded=True)
        self.texts = searched.utf8
        self.num_words = np.diff(searched.offsets)
        self.num_letters = np.diff(searched.normalized.text_letter_offsets)
        self.hashes = searched.wordings

        # Only the first of equal prompts is looked for, so that one which a thousand documents share is found once.
        is_short = (self.num_words > 0) & (self.num_words < PHRASE)
        self.short_prompts = np.flatnonzero(is_short)[np.unique(self.hashes[is_short], return_index=True)[1]]
        self.short_table = Lookup(self.hashes[self.short_prompts])
        is_long = (self.num_words >= GRAM) & (self.num_words + np.array(num_commands, np.int64) >= PHRASE)
        word_keys = self.hashes[is_long] + self.num_words[is_long].astype(np.uint64)
        long_prompts = np.flatnonzero(is_long)[np.unique(word_keys, return_index=True)[1]]
        self.keys = np.zeros(len(texts), np.uint64)
        """For each long prompt, a hash of all that decides where it is found. A short one is known by `hashes`."""
        self._make_probes(searched, long_prompts)
        self.by_key = Lookup(np.append(self.hashes[self.short_prompts], self.keys[long_prompts]))
        self.prompts_by_key = np.append(self.short_prompts, long_prompts)
        """For each row of `by_key`, its prompt."""

    def _make_probes(self, searched: SearchedText, long_prompts: Ints) -> None:
        from data_prep.heldout import kernels

        offsets = searched.offsets
        _, seed_ids, counts = np.unique(window_keys(searched.words, SEED), return_inverse=True, return_counts=True)
        seed_counts = counts[seed_ids]
        rows = []
        for prompt in long_prompts.tolist():
            start, end = offsets[prompt : prompt + 2].tolist()
            probe = first, last, max_edits, seeds = probe_of(seed_counts[start : end - SEED + 1], end - start)
            description = repr((self.texts.text(prompt), bool(self.is_question[prompt]), probe))
            self.keys[prompt] = xxhash.xxh3_64_intdigest(description.encode(errors="surrogatepass"))
            rows += [(prompt, max_edits, start + first, start + seed, start + last) for seed in seeds]
        table = np.array(rows, np.int64).reshape(-1, 5)
        self.seed_prompts = table[:, 0].copy()
        self.probes = Probes(searched.words, table[:, 2:].copy(), table[:, 1].copy())
        self.seed_letters = searched.normalized.starts[table[:, 3]] - searched.normalized.starts[offsets[table[:, 0]]]
        """For each seed, how many letters of its prompt precede it."""
        self._digits = NormalizedText(["0123456789"]).gram_hashes(1)[0].copy()
        self._digit_sums = kernels.sums_of_members(searched.words, table[:, 2].copy(), table[:, 4].copy(), self._digits)

    def find_long(self, searched: SearchedText) -> Iterator[Found]:
        """Yields the long prompts in the texts, each once in a text."""
        from data_prep.heldout import kernels

        hits = self.probes.find(searched.words, searched.offsets)
        # Of a pattern that is filled in with numbers, most texts are a few edits from many prompts.
        digit_sums = kernels.sums_of_members(searched.words, hits.starts, hits.ends, self._digits)
        prompts = self.seed_prompts[hits.seeds]
        normalized = searched.normalized
        starts = normalized.starts[hits.seed_starts] - self.seed_letters[hits.seeds]
        ends = starts + self.num_letters[prompts]
        edges = normalized.text_letter_offsets
        is_whole = (starts >= edges[hits.texts]) & (ends <= edges[hits.texts + 1])
        is_whole[is_whole] = normalized.hashes(starts[is_whole], ends[is_whole]) == self.hashes[prompts[is_whole]]
        may_be_edited = self.is_question[prompts] & (digit_sums == self._digit_sums[hits.seeds])

        hits_by_pair = defaultdict(list)
        for hit in np.flatnonzero(is_whole | (may_be_edited & (self.num_words[prompts] >= PHRASE))).tolist():
            hits_by_pair[int(hits.texts[hit]), int(prompts[hit])].append(hit)
        for (index, prompt), pair_hits in hits_by_pair.items():
            whole_ends = {int(ends[hit]) for hit in pair_hits if is_whole[hit]}
            if any(not searched.goes_on_after(index, end) for end in whole_ends):
                yield index, int(self.keys[prompt]), WHOLE, 0
            elif not whole_ends:
                yield from self._find_edited(searched, hits, pair_hits, prompt)

    def _find_edited(self, searched: SearchedText, hits: ProbeHits, near: list[int], prompt: int) -> Iterator[Found]:
        """Yields what the hits `near`, which are of one prompt in one text, amount to."""
        index = int(hits.texts[near[0]])
        if self.num_words[prompt] <= PROBE_WORDS:
            for start, end in sorted({(int(hits.starts[hit]), int(hits.ends[hit])) for hit in near}):
                edited = searched.words_as_written(index, start, end)
                if likeness := likeness_of(self.texts.text(prompt), edited):
                    wording = xxhash.xxh3_64_intdigest("".join(unit_list(edited)).encode())
                    yield index, int(self.keys[prompt]), likeness, wording
                    return
        if self.num_words[prompt] >= SEED * (MAX_EDITS + 1):
            yield index, int(self.keys[prompt]), NEAR, 0

    def find_openings(self, searched: SearchedText) -> Iterator[Found]:
        """Yields the short prompts that the texts open with, perhaps after a label."""
        openings = searched.openings
        starts = searched.normalized.starts
        for hit in self.short_table.find(openings.hashes)[0]:
            index, first, end = (int(column[hit]) for column in openings[:3])
            text = searched.text(index)
            start_character, end_character = searched.span(index, starts[first], starts[end])
            goes_on = SENTENCE_GOES_ON if end - first >= SENTENCE else LINE_GOES_ON
            follows_only_labels = not re.search(r"\w", without_labels(text[:start_character]))
            if follows_only_labels and not goes_on.match(text, end_character):
                yield index, int(openings.hashes[hit]), WHOLE, 0
