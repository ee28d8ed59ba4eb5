"""The first look at a source: which held-out text stands in it, and in how many of its documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.heldout.index import GRAM, PHRASE, PromptMatcher, load_index, symbol_hash, word_hashes
from data_prep.parts.part import PROMPT_SPANS, Part, in_text_batches
from data_prep.shards.indexed_dataset import Ints, narrowed
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import write_arrays

LONGEST_SHORT_PROMPT = 120
"""Characters, with its labels."""
PROMPTS_AT_ONCE = 10_000


def run_sizes(opens: np.ndarray, weights: np.ndarray | None = None) -> Ints:
    """For each element, the size of the run that it is in. `opens` marks the first of each run."""
    runs = np.cumsum(opens)
    return np.bincount(runs, weights)[runs].astype(np.int64)


@dataclass(frozen=True)
class Survey:
    """One part against the held-out documents."""

    part: Part
    index: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"pass-survey-{self.index.stem}-{self.part.output.name}.npz")

    def _short_prompts(self, matcher: PromptMatcher) -> Iterator[tuple[int, int]]:
        """Pairs of a document and a short held-out prompt that is its own too, as after a system prompt."""
        if not len(matcher.short) or not (path := self.part.output / PROMPT_SPANS).is_file():
            return
        starts, ends = np.load(path).T
        is_wanted = (ends > starts) & (ends - starts <= LONGEST_SHORT_PROMPT)
        texts = enumerate(self.part.texts() if is_wanted.any() else ())
        prompts = ((number, text[starts[number] : ends[number]]) for number, text in texts if is_wanted[number])
        while batch := list(islice(prompts, PROMPTS_AT_ONCE)):
            yield from ((batch[at][0], prompt) for at, prompt in matcher.find_short([text for _, text in batch]))

    def do(self) -> None:
        index, done = load_index(self.index), 0
        kinds, suspects = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        copies, same_words, prompts = list[tuple[int, int]](), list[tuple[int, int]](), set[tuple[int, int]]()
        for texts in in_text_batches(map(unescaped, self.part.texts())):
            units = NormalizedText(texts)
            first, grams = units.grams(GRAM)
            asked, kind = index.gram_table.find(grams)
            in_phrase = run_sizes(np.diff(first[asked], prepend=-2) != 1) > PHRASE - GRAM
            pairs = np.unique(units.owner_of(first[asked[in_phrase]]) * len(index.distinct_grams) + kind[in_phrase])
            text, kind = np.divmod(pairs, max(len(index.distinct_grams), 1))
            kinds.append(narrowed(kind))
            suspects.append(done + np.unique(text))
            for number, wording in np.transpose(index.wording_table.find(word_hashes(units))).tolist():
                if (held_out := index.by_symbols.get(symbol_hash(texts[number]))) is not None:
                    copies.append((done + number, held_out))
                else:
                    same_words.append((done + number, index.first_with_words[wording]))
            prompts |= {(done + text, prompt) for text, prompt in index.prompts.find(texts, units, first, grams)}
            done += len(texts)
        prompts.update(self._short_prompts(index.prompts))
        met, documents = np.unique(np.concatenate(kinds), return_counts=True)
        write_arrays(
            self.output,
            grams=narrowed(met),
            documents_with_gram=narrowed(documents),
            suspects=np.concatenate(suspects),
            copies=np.array(copies, np.int64).reshape(-1, 2),
            same_words=np.array(same_words, np.int64).reshape(-1, 2),
            prompts=np.array(sorted(prompts), np.int64).reshape(-1, 2),
        )
