"""What of each held-out document tells a copy of it, in one source.

Documents that share a system prompt or a licence are no copies of each other, and only the source as a whole shows
what is shared in that way.
"""

import functools
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.decontamination.lookup import Lookup
from data_prep.heldout.index import GRAM, PHRASE, HeldOutIndex, load_index
from data_prep.heldout.survey import run_sizes
from midtrain_common.files import write_bytes

RARE = 20
"""Text that more of a source's documents have is not any one document's own."""
TEMPLATE_SHARE = 0.5
"""Text in over this share of a source is its template."""
STOCK_PROMPT_SHARE, MOST_ANSWERS = 0.25, 1000
"""A prompt that more documents have is a stock instruction, and no question with many answers."""
FEWEST_SHARING = 8
"""Documents, for a share to mean anything."""
OWN_RUN, OWN_SHARE = 12, 0.2
"""Words in a row, and their share of a document: less than that is an edit, a date or a footer."""
MOST_OWNERS = 20
"""A gram counts for this many held-out documents at most, which keeps the work linear."""
TEMPLATE = -1


@dataclass(frozen=True)
class Counts:
    """A source's documents: all, and those with each of the index's grams, prompts, and wordings in other symbols."""

    documents: int
    grams: np.ndarray
    prompts: np.ndarray
    wordings: np.ndarray


class Weights:
    """The grams that count for each held-out document: those of its own text, or all if it has none."""

    def __init__(self, index: HeldOutIndex, counts: Counts) -> None:
        gram_counts, prompt_counts = counts.grams, counts.prompts

        def is_in_most(sharing: np.ndarray, share: float) -> np.ndarray:
            return (sharing > share * counts.documents) & (sharing >= FEWEST_SHARING)

        is_template = is_in_most(gram_counts, TEMPLATE_SHARE)
        self.is_symbolic = counts.wordings[index.wordings] > RARE
        """By held-out document: whether, as with mazes or brackets, its symbols and not its words set it apart."""
        is_body = ~is_template[index.kinds] & ~self.is_symbolic[index.owners]
        is_rare = is_body & (gram_counts[index.kinds] <= RARE)
        self.has_own_text = has_own_text(index, is_rare, is_body)
        counted = np.where(self.has_own_text[index.owners], is_rare, is_body)
        count = len(index.names)
        kinds, owners = np.divmod(
            np.unique(index.kinds[counted].astype(np.int64) * count + index.owners[counted]), count
        )
        is_early = np.arange(len(kinds)) - np.searchsorted(kinds, kinds) < MOST_OWNERS
        self.totals = np.bincount(owners[is_early], minlength=count)
        is_met = is_early & (gram_counts[kinds] > 0)
        self.table = Lookup(index.distinct_grams[np.append(kinds[is_met], np.flatnonzero(is_template))])
        self.owners = np.append(owners[is_met], np.full(is_template.sum(), TEMPLATE))
        """For each row of the table."""
        self.names, self.prompt_owners = index.names, [owner for owner, _ in index.prompts.prompts]
        most = np.array([RARE if is_partial else MOST_ANSWERS for _, is_partial in index.prompts.prompts])
        self.is_stock_prompt = is_in_most(prompt_counts, STOCK_PROMPT_SHARE) | (prompt_counts > most)
        self.is_stock_prompt |= self.is_symbolic[self.prompt_owners]


def has_own_text(index: HeldOutIndex, is_rare: np.ndarray, is_body: np.ndarray) -> np.ndarray:
    """By held-out document. One that has none is a page of which the source holds many versions."""
    count = len(index.names)
    opens = (np.diff(index.owners, prepend=-1) != 0) | np.diff(is_rare, prepend=False)
    is_own = is_rare & (run_sizes(opens, ~index.opens_with_digit) >= OWN_RUN)
    own, rare, body = (np.bincount(index.owners[mask], minlength=count) for mask in (is_own, is_rare, is_body))
    # However short an exchange is beside its system prompt or passage, it is no edit of another one.
    return np.where(index.has_prompt, rare > PHRASE - GRAM, (own > 0) & (own >= OWN_SHARE * body))


@dataclass(frozen=True)
class Weigh:
    """Adds up the surveys of a source's parts."""

    output: Path
    index: Path
    surveys: tuple[Path, ...]
    documents: int

    def do(self) -> None:
        index = load_index(self.index)
        sizes = len(index.distinct_grams), len(index.prompts.prompts), len(index.first_with_words)
        grams, prompts, wordings = (np.zeros(size, np.int64) for size in sizes)
        for path in self.surveys:
            with np.load(path) as survey:
                grams[survey["grams"]] += survey["documents_with_gram"]
                np.add.at(prompts, survey["prompts"][:, 1], 1)
                np.add.at(wordings, index.wordings[survey["same_words"][:, 1]], 1)
        write_bytes(self.output, pickle.dumps(Weights(index, Counts(self.documents, grams, prompts, wordings))))


@functools.lru_cache(maxsize=1)
def load_weights(path: Path) -> Weights:
    """A worker keeps them for all of its tasks."""
    return pickle.loads(path.read_bytes())
