"""The second pass of the search: which grams of each held-out document are evidence of a copy, in one source.

Documents that share a system prompt or a licence are no copies of each other, and only counts over the whole searched
source show what is shared in that way. A document's own text is what few of that source's documents have.
"""

import functools
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.decontamination.lookup import Lookup
from data_prep.heldout.index import GRAM, PHRASE, HeldOutIndex, load_index
from data_prep.heldout.survey import Survey, run_sizes
from midtrain_common.files import write_bytes

RARE = 20
"""Text is rare if at most this many of the source's documents have it."""
TEMPLATE_SHARE = 0.5
"""Text that over this share of the source's documents have is the source's template."""
STOCK_PROMPT_SHARE = 0.25
"""A prompt that over this share of the documents have is a stock instruction, and no question with many responses."""
MAX_RESPONSES = 1000
"""So is a prompt that more documents than this have."""
MIN_DOCUMENTS_FOR_SHARE = 8
"""A share counts only if it is at least this many documents."""
MIN_OWN_RUN = 12
"""The fewest rare grams in a row that are own text. A shorter run is an edit, a date or a footer."""
MIN_OWN_SHARE = 0.2
"""The least share of a document that such runs must make up."""
MAX_OWNERS = 20
"""The most held-out documents that one gram counts for. It keeps the work linear."""
TEMPLATE = -1
"""The owner of a gram that is part of the source's template."""


@dataclass(frozen=True)
class SourceCounts:
    """The sum of a source's surveys: how many of its documents have each entry of the `HeldOutIndex`."""

    documents: int
    """The number of all of its documents."""
    grams: np.ndarray
    """[distinct grams]"""
    prompts: np.ndarray
    """[prompts]"""
    wordings: np.ndarray
    """[wordings]. Only documents with other symbols than any held-out one count."""

    def exceed_share(self, counts: np.ndarray, share: float) -> np.ndarray:
        """Returns whether each count is over that share of the documents."""
        return (counts > share * self.documents) & (counts >= MIN_DOCUMENTS_FOR_SHARE)


class GramWeights:
    """The grams that count for each held-out document: those of its own text, or all if it has none."""

    def __init__(self, index: HeldOutIndex, counts: SourceCounts) -> None:
        self.names = index.names
        num_held_out = len(index.names)
        self.is_symbolic = counts.wordings[index.wording_ids] > RARE
        """For each held-out document, whether its symbols set it apart and its words do not, as with mazes."""
        is_template = counts.exceed_share(counts.grams, TEMPLATE_SHARE)
        is_body = ~is_template[index.gram_ids] & ~self.is_symbolic[index.gram_owners]
        is_rare = is_body & (counts.grams[index.gram_ids] <= RARE)
        self.has_own_text = has_own_text(index, is_rare, is_body)

        is_counted = np.where(self.has_own_text[index.gram_owners], is_rare, is_body)
        pairs = np.unique(index.gram_ids[is_counted].astype(np.int64) * num_held_out + index.gram_owners[is_counted])
        gram_ids, owners = np.divmod(pairs, num_held_out)
        is_among_first_owners = np.arange(len(gram_ids)) - np.searchsorted(gram_ids, gram_ids) < MAX_OWNERS
        self.totals = np.bincount(owners[is_among_first_owners], minlength=num_held_out)
        """The number of distinct grams that count for each held-out document."""
        occurs = is_among_first_owners & (counts.grams[gram_ids] > 0)
        self.table = Lookup(index.distinct_grams[np.append(gram_ids[occurs], np.flatnonzero(is_template))])
        self.owners = np.append(owners[occurs], np.full(is_template.sum(), TEMPLATE))
        """For each row of `table`, the held-out document that its gram counts for, or `TEMPLATE`."""

        question_grams, question_owners = np.divmod(index.question_grams, num_held_out)
        self.question_words = np.bincount(question_owners, minlength=num_held_out) + GRAM - 1
        """For each held-out document, the number of words that its question's distinct grams span."""
        is_own = np.isin(index.question_grams, pairs[is_among_first_owners]) & self.has_own_text[question_owners]
        self.question_table = Lookup(index.distinct_grams[question_grams[is_own]])
        self.question_owners = question_owners[is_own]
        """For each row of `question_table`, the held-out document whose question has that gram as own text."""

        self.prompt_owners = index.prompts.owners
        max_documents = np.where(index.prompts.is_fragment, RARE, MAX_RESPONSES)
        self.is_stock_prompt = (
            counts.exceed_share(counts.prompts, STOCK_PROMPT_SHARE)
            | (counts.prompts > max_documents)
            | self.is_symbolic[self.prompt_owners]
        )
        """For each held-out prompt, whether it is too common in this source to drop any document."""


def has_own_text(index: HeldOutIndex, is_rare: np.ndarray, is_body: np.ndarray) -> np.ndarray:
    """Returns whether each held-out document has text of its own. One without is a page with many versions.

    Both masks have an entry for each of `index.gram_ids`. A body gram is one that is no part of the template.
    """
    starts_run = (np.diff(index.gram_owners, prepend=-1) != 0) | np.diff(is_rare, prepend=False)
    is_in_own_run = is_rare & (run_sizes(starts_run, weights=~index.opens_with_digit) >= MIN_OWN_RUN)
    own_grams, rare_grams, body_grams = (
        np.bincount(index.gram_owners[mask], minlength=len(index.names)) for mask in (is_in_own_run, is_rare, is_body)
    )
    has_own_runs = (own_grams > 0) & (own_grams >= MIN_OWN_SHARE * body_grams)
    # However short an exchange is beside its system prompt or passage, it is no edit of another exchange.
    return np.where(index.has_prompt, rare_grams > PHRASE - GRAM, has_own_runs)


@dataclass(frozen=True)
class WeighTask:
    """Adds up the surveys of a source's parts, and saves its `GramWeights`."""

    output: Path
    index: Path
    surveys: tuple[Path, ...]
    num_documents: int

    def do(self) -> None:
        index = load_index(self.index)
        counts = SourceCounts(
            self.num_documents,
            grams=np.zeros(len(index.distinct_grams), np.int64),
            prompts=np.zeros(len(index.prompts.owners), np.int64),
            wordings=np.zeros(len(index.first_with_wording), np.int64),
        )
        for survey in map(Survey.load, self.surveys):
            counts.grams[survey.grams] += survey.documents_with_gram
            np.add.at(counts.prompts, survey.prompts[:, 1], 1)
            np.add.at(counts.wordings, index.wording_ids[survey.same_words[:, 1]], 1)
        write_bytes(self.output, pickle.dumps(GramWeights(index, counts)))


@functools.lru_cache(maxsize=1)
def load_weights(path: Path) -> GramWeights:
    """Returns saved weights. A worker keeps them for all of its tasks."""
    return pickle.loads(path.read_bytes())
