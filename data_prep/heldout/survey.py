"""The first pass of the search: which held-out text occurs in a part, and in how many of its documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from data_prep.heldout.index import GRAM, PHRASE, PromptMatcher, load_index, symbol_hash
from data_prep.parts.part import PROMPT_SPANS, Part, in_text_batches
from data_prep.shards.dataset import load_arrays
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import write_arrays

MAX_SHORT_PROMPT_CHARACTERS = 120
"""A document's prompt that is longer, with its labels, is not compared with the short held-out prompts."""
PROMPTS_AT_ONCE = 10_000


def run_sizes(starts_run: np.ndarray, weights: np.ndarray | None = None) -> Ints:
    """Returns, for each element, the length or total weight of its run. `starts_run` marks each run's first element."""
    run_ids = np.cumsum(starts_run)
    return np.bincount(run_ids, weights)[run_ids].astype(np.int64)


@dataclass(frozen=True)
class Survey:
    """What one part shares with the held-out documents. Documents are given by their number in the part."""

    grams: Ints
    """The ids of the index's grams that occur in a shared phrase."""
    documents_with_gram: Ints
    """For each of those, the number of documents that have it."""
    suspects: Ints
    """The documents that share a phrase with a held-out document, sorted."""
    copies: Ints
    """Pairs [n, 2] of a document and a held-out document that differ only in case and spacing."""
    same_words: Ints
    """Pairs [n, 2] of a document and a held-out document that have the same words, but other symbols."""
    prompts: Ints
    """Pairs [n, 2] of a document and a held-out prompt that occurs in it."""

    @staticmethod
    def load(path: Path) -> "Survey":
        return Survey(**load_arrays(path))


@dataclass(frozen=True)
class SurveyTask:
    """Reads all of one part's text, and writes its `Survey`."""

    part: Part
    index: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"pass-survey-{self.index.stem}-{self.part.output.name}.npz")

    def _short_prompts(self, matcher: PromptMatcher) -> Iterator[tuple[int, int]]:
        """Yields pairs of a document and a short held-out prompt that is its prompt too, as after a system prompt."""
        spans_path = self.part.output / PROMPT_SPANS
        if not len(matcher.short_prompts) or not spans_path.is_file():
            return
        starts, ends = np.load(spans_path).T
        is_short = (ends > starts) & (ends - starts <= MAX_SHORT_PROMPT_CHARACTERS)
        if not is_short.any():
            return
        numbered_prompts = (
            (number, text[starts[number] : ends[number]])
            for number, text in enumerate(self.part.texts())
            if is_short[number]
        )
        for batch in batched(numbered_prompts, PROMPTS_AT_ONCE):
            numbers, prompts = zip(*batch, strict=True)
            for index, held_out_prompt in matcher.find_short(prompts):
                yield numbers[index], held_out_prompt

    def do(self) -> None:
        index = load_index(self.index)
        num_grams = max(len(index.distinct_grams), 1)
        shared_grams = [np.empty(0, np.int64)]
        suspects = [np.empty(0, np.int64)]
        copies: list[tuple[int, int]] = []
        same_words: list[tuple[int, int]] = []
        prompts = set(self._short_prompts(index.prompts))
        batch_start = 0
        for texts in in_text_batches(map(unescaped, self.part.texts())):
            normalized = NormalizedText(texts)
            gram_starts, grams = normalized.grams(GRAM)
            hit_grams, hit_ids = index.gram_table.find(grams)
            hit_words = gram_starts[hit_grams]
            in_phrase = run_sizes(np.diff(hit_words, prepend=-2) != 1) > PHRASE - GRAM
            # A gram counts once in a text.
            pairs = np.unique(normalized.text_of_unit(hit_words[in_phrase]) * num_grams + hit_ids[in_phrase])
            text_indices, gram_ids = np.divmod(pairs, num_grams)
            shared_grams.append(narrowed(gram_ids))
            suspects.append(batch_start + np.unique(text_indices))
            for text_index, wording in np.transpose(index.wording_table.find(normalized.text_hashes())).tolist():
                held_out = index.by_symbols.get(symbol_hash(texts[text_index]))
                if held_out is None:
                    same_words.append((batch_start + text_index, index.first_with_wording[wording]))
                else:
                    copies.append((batch_start + text_index, held_out))
            for text_index, prompt in index.prompts.find(texts, normalized, gram_starts, grams):
                prompts.add((batch_start + text_index, prompt))
            batch_start += len(texts)
        distinct_ids, documents_with_gram = np.unique(np.concatenate(shared_grams), return_counts=True)
        survey = Survey(
            grams=narrowed(distinct_ids),
            documents_with_gram=narrowed(documents_with_gram),
            suspects=np.concatenate(suspects),
            copies=np.array(copies, np.int64).reshape(-1, 2),
            same_words=np.array(same_words, np.int64).reshape(-1, 2),
            prompts=np.array(sorted(prompts), np.int64).reshape(-1, 2),
        )
        write_arrays(self.output, **vars(survey))
