"""The last pass of the search: listing a source's copies of held-out documents.

Excerpts count as copies, and so do other responses to a held-out prompt.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.heldout.index import HeldOutIndex, load_index
from data_prep.heldout.lookup import Lookup
from data_prep.heldout.prompts import EDITED, NEAR, REWORDED, WHOLE
from data_prep.heldout.sketch import sketch_blocks
from data_prep.heldout.survey import Survey
from data_prep.heldout.weights import TEMPLATE, GramWeights, load_weights, run_sizes
from data_prep.heldout.words import GRAM, PHRASE, SearchedText, selected_batches
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import Part
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import Json

REASON = "heldout_copy"
LONG_OVERLAP = 25
"""The number of shared grams from which the lower share is enough. Short texts of one pattern share half by chance."""
MIN_SHARE_IF_LONG = 0.5
MIN_SHARE_IF_SHORT = 0.75
PASSAGE_GRAMS = 100
"""A run of this many of a held-out document's own grams is a match, however long both texts are."""
MAX_PASSAGE_GAP = 10
"""The most words from one gram of such a run to the next."""
MIN_QUESTION_SHARE = 0.75
"""The share of a held-out question's words that an edited copy of it keeps."""
MIN_QUESTION_WORDS = 16
"""The fewest words that it keeps. Shorter questions are left to `PromptMatcher`, which looks at what was edited."""
MAX_QUESTION_GAP = 20
"""The most words from one gram of an edited question to the next."""
GRAMS_PER_PHRASE = 8
"""A text is compared with a held-out document if they share a phrase for every so many grams that a match needs."""


class HeldOutMatch(NamedTuple):
    """A searched document, the held-out document that it matches, and how. Both are given by number."""

    document: int
    held_out: int
    method: str


def edited_questions(normalized: NormalizedText, weights: GramWeights) -> Iterator[HeldOutMatch]:
    """Yields the texts that hold most of a held-out question. A match's `document` is an index in the batch.

    It counts the words that matching grams cover, since one edit breaks `GRAM` grams but uncovers only one word.
    """
    gram_starts, grams = normalized.grams(GRAM)
    hit_grams, hit_rows = weights.question_table.find(grams)
    hit_texts = normalized.text_of_unit(gram_starts[hit_grams])
    # Each row counts once in a text. All of these are [hits], by held-out document and then by word.
    _, counted = np.unique(hit_texts * len(weights.question_owners) + hit_rows, return_index=True)
    counted = counted[np.lexsort((hit_grams[counted], weights.question_owners[hit_rows[counted]]))]
    text = hit_texts[counted]
    held_out = weights.question_owners[hit_rows[counted]]
    gaps = np.diff(gram_starts[hit_grams[counted]], prepend=0)
    starts_run = (np.diff(held_out, prepend=-1) != 0) | (np.diff(text, prepend=-1) != 0) | (gaps > MAX_QUESTION_GAP)
    covered_words = run_sizes(starts_run, weights=np.where(starts_run, GRAM, np.minimum(gaps, GRAM)))
    min_words = np.maximum(MIN_QUESTION_SHARE * weights.question_words[held_out], MIN_QUESTION_WORDS)
    for hit in np.flatnonzero(starts_run & (covered_words >= min_words)):
        yield HeldOutMatch(int(text[hit]), int(held_out[hit]), "same_prompt")


def near_copies(normalized: NormalizedText, weights: GramWeights) -> Iterator[HeldOutMatch]:
    """Yields the texts that share much with a held-out document. A match's `document` is an index in the batch."""
    num_held_out = len(weights.totals)
    num_texts = len(normalized.text_unit_offsets) - 1
    gram_starts, grams = normalized.grams(GRAM)
    # A hit is a gram of a text that has a row in the table.
    hit_grams, hit_rows = weights.table.find(grams)
    hit_texts = normalized.text_of_unit(gram_starts[hit_grams])
    is_template = weights.owners[hit_rows] == TEMPLATE
    text_sizes = np.bincount(normalized.text_of_unit(gram_starts), minlength=num_texts)
    text_sizes -= np.bincount(hit_texts[is_template], minlength=num_texts)

    # Each row counts once in a text, and a template's not at all. A pair is a text and a held-out document.
    _, counted = np.unique(hit_texts * len(weights.owners) + hit_rows, return_index=True)
    counted = counted[~is_template[counted]]
    hit_pairs = hit_texts[counted] * num_held_out + weights.owners[hit_rows[counted]]
    hit_words = gram_starts[hit_grams[counted]]
    order = np.lexsort((hit_words, hit_pairs))
    hit_pairs = hit_pairs[order]
    hit_words = hit_words[order]
    pairs, first_hits, shared_grams = np.unique(hit_pairs, return_index=True, return_counts=True)
    starts_run = (np.diff(hit_pairs, prepend=-1) != 0) | (np.diff(hit_words, prepend=0) > MAX_PASSAGE_GAP)
    longest_run = np.maximum.reduceat(run_sizes(starts_run), first_hits)

    text, held_out = np.divmod(pairs, num_held_out)
    has_own_text = weights.has_own_text[held_out]
    min_share = np.where(shared_grams >= LONG_OVERLAP, MIN_SHARE_IF_LONG, MIN_SHARE_IF_SHORT)
    contains_held_out = shared_grams >= min_share * weights.totals[held_out]
    consists_of_held_out = shared_grams >= min_share * text_sizes[text]
    is_match_by_method = {
        # What has no text of its own, such as a bare licence, is contained in many documents that are no copies of it.
        "near_copy": contains_held_out & (has_own_text | consists_of_held_out) & (shared_grams > PHRASE - GRAM),
        "excerpt": consists_of_held_out & has_own_text & (shared_grams >= PHRASE),
        "passage": has_own_text & (longest_run >= PASSAGE_GRAMS),
    }
    for method, is_match in is_match_by_method.items():
        for text_index, held_out_number in zip(text[is_match].tolist(), held_out[is_match].tolist(), strict=True):
            yield HeldOutMatch(text_index, held_out_number, method)


def sharing_enough(part: Part, has_gram: np.ndarray, weights: GramWeights) -> Iterator[Ints]:
    """Yields the documents whose sketch has enough phrases of one held-out document for a match to be likely.

    `has_gram` [distinct grams] says which grams the part's survey found.
    """
    rows = np.flatnonzero(has_gram[weights.phrase_grams].all(axis=1))
    if not len(rows):
        return
    table = Lookup(weights.phrase_signatures[rows])
    needed_by_held_out = np.minimum(MIN_SHARE_IF_LONG * weights.totals, PASSAGE_GRAMS)
    needed_by_question = np.where(weights.has_own_question, MIN_SHARE_IF_LONG * weights.question_words, np.inf)
    needed = np.minimum(needed_by_held_out, needed_by_question)
    for block in sketch_blocks(part):
        texts, _, hit_rows = table.find_windows(block.symbols, block.offsets, PHRASE)
        pairs, phrases = np.unique(texts * len(needed) + weights.phrase_owners[rows[hit_rows]], return_counts=True)
        text, held_out = np.divmod(pairs, len(needed))
        # How much of a text is the source's template is not known until it is read.
        needed_by_text = 0 if weights.has_template else MIN_SHARE_IF_LONG * (np.diff(block.offsets)[text] - GRAM)
        yield block.first + text[phrases * GRAMS_PER_PHRASE >= np.minimum(needed[held_out], needed_by_text)]


@dataclass(frozen=True)
class ListCopiesTask:
    """Writes one part's drop list of copies of held-out documents. It reads only the few texts that may be one."""

    output: Path
    part: Part
    survey: Path
    index: Path
    weights: Path

    def _matches(self, index: HeldOutIndex, weights: GramWeights) -> Iterator[HeldOutMatch]:
        found = Survey.load(self.survey).in_terms_of(index)
        for number, held_out in found.copies.tolist():
            yield HeldOutMatch(number, held_out, "copy")
        for number, held_out in found.same_words.tolist():
            if not weights.is_symbolic[held_out]:
                yield HeldOutMatch(number, held_out, "copy")

        numbers, prompts, likeness = found.prompts.T
        is_evidence = weights.is_evidence[prompts, likeness]
        has_gram = np.zeros(len(index.gram_table), bool)
        has_gram[found.grams] = True
        suspects = [numbers[is_evidence & (likeness == NEAR)], *sharing_enough(self.part, has_gram, weights)]
        yield from self._near_copies(np.unique(np.concatenate(suspects)), weights)
        for kind in (WHOLE, EDITED, REWORDED):
            for number, prompt, _ in found.prompts[is_evidence & (likeness == kind)].tolist():
                yield HeldOutMatch(number, int(index.prompts.owners[prompt]), "same_prompt")

    def _near_copies(self, suspects: Ints, weights: GramWeights) -> Iterator[HeldOutMatch]:
        for numbers, texts in selected_batches(self.part, suspects):
            searched = SearchedText(texts)
            # A hyphen at the end of a line may belong to the word, so such a text is also compared as it is written.
            as_written = NormalizedText(searched.decoded.selected(searched.joined))
            for normalized, own_numbers in ((searched.normalized, numbers), (as_written, numbers[searched.joined])):
                for match in chain(near_copies(normalized, weights), edited_questions(normalized, weights)):
                    yield match._replace(document=int(own_numbers[match.document]))

    def do(self) -> None:
        index = load_index(self.index)
        # A document's evidence is its first match in each source.
        evidence: dict[int, dict[str, Json]] = {}
        for match in self._matches(index, load_weights(self.weights)):
            source, document_id = index.names[match.held_out]
            hit = {"source": source, "document": document_id, "method": match.method}
            evidence.setdefault(match.document, {}).setdefault(source, hit)
        rows = (
            {"number": number, "reason": REASON, "evidence": list(evidence[number].values())}
            for number in sorted(evidence)
        )
        write_drop_list(self.output, rows)
