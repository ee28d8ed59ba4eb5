"""The last pass of the search: listing a source's copies of held-out documents.

Excerpts count as copies, and so do other responses to a held-out prompt.
"""

import inspect
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.lookup import Lookup
from data_prep.heldout.index import GRAM, PHRASE, HeldOutDocument, HeldOutIndex
from data_prep.heldout.survey import Survey, SurveyTask, run_sizes
from data_prep.heldout.weights import TEMPLATE, GramWeights, WeighTask, load_weights
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import Part, in_text_batches
from data_prep.read.tasks import RunPass
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import NormalizedText
from midtrain_common.files import Json, digest, file_digest, write_bytes

VERSION = 5
"""Part of every build's key. Raise it when the matching changes."""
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
"""The fewest words that it keeps. In a shorter question, one other word makes another question."""
MAX_QUESTION_GAP = 20
"""The most words from one gram of an edited question to the next."""


class HeldOutMatch(NamedTuple):
    """A searched document, the held-out document that it matches, and how. Both are given by number."""

    document: int
    held_out: int
    method: str


def saved_index(documents: Sequence[HeldOutDocument], folder: Path) -> Path:
    """Returns the path of the pickled `HeldOutIndex` of these documents, and builds it if it is missing.

    The name covers the code of the pickled classes, so that no other version's index or weights are ever loaded.
    """
    code = [(cls.__module__, file_digest(Path(inspect.getfile(cls)))) for cls in (HeldOutIndex, GramWeights, Lookup)]
    path = folder / f"heldout-{digest([VERSION, code, list(map(astuple, documents))])}.pickle"
    if not path.is_file():
        write_bytes(path, pickle.dumps(HeldOutIndex(documents)))
    return path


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
    num_held_out = len(weights.names)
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


@dataclass(frozen=True)
class ListCopiesTask:
    """Writes one part's drop list of copies of held-out documents. It compares only what the part's survey marked."""

    part: Part
    survey: Path
    weights: Path

    @property
    def output(self) -> Path:
        return self.part.output.with_name(f"{self.weights.stem}-{self.part.output.name}")

    def _matches(self, weights: GramWeights) -> Iterator[HeldOutMatch]:
        survey = Survey.load(self.survey)
        for number, held_out in survey.copies.tolist():
            yield HeldOutMatch(number, held_out, "copy")
        for number, held_out in survey.same_words.tolist():
            if not weights.is_symbolic[held_out]:
                yield HeldOutMatch(number, held_out, "copy")
        yield from self._near_copies(survey.suspects.tolist(), weights)
        for number, prompt in survey.prompts.tolist():
            if not weights.is_stock_prompt[prompt]:
                yield HeldOutMatch(number, weights.prompt_owners[prompt], "same_prompt")

    def _near_copies(self, suspects: list[int], weights: GramWeights) -> Iterator[HeldOutMatch]:
        suspect_set = set(suspects)
        texts = islice(self.part.texts(), max(suspects, default=-1) + 1)
        batch_start = 0
        for batch in in_text_batches(unescaped(text) for number, text in enumerate(texts) if number in suspect_set):
            normalized = NormalizedText(batch)
            for match in chain(near_copies(normalized, weights), edited_questions(normalized, weights)):
                yield match._replace(document=suspects[batch_start + match.document])
            batch_start += len(batch)

    def do(self) -> None:
        weights = load_weights(self.weights)
        # A document's evidence is its first match in each source.
        evidence: dict[int, dict[str, Json]] = {}
        for match in self._matches(weights):
            source, document_id = weights.names[match.held_out]
            hit = {"source": source, "document": document_id, "method": match.method}
            evidence.setdefault(match.document, {}).setdefault(source, hit)
        rows = (
            {"number": number, "reason": REASON, "evidence": list(evidence[number].values())}
            for number in sorted(evidence)
        )
        write_drop_list(self.output, rows)


def find_copies(parts: Sequence[Part], index: Path, num_documents: int, run_pass: RunPass) -> list[Path]:
    """Returns a drop list for each part of a source of `num_documents`. Every part's `SurveyTask` must be done."""
    surveys = [SurveyTask(part, index).output for part in parts]
    weights = parts[0].output.with_name(f"pass-{index.name}")
    run_pass([WeighTask(weights, index, tuple(surveys), num_documents)], "counting shared text")
    tasks = [ListCopiesTask(part, survey, weights) for part, survey in zip(parts, surveys, strict=True)]
    run_pass(tasks, "listing copies of held-out text")
    return [task.output for task in tasks]
