"""The second pass of the search: which grams of each held-out document are evidence of a copy, in one source.

Documents that share a system prompt or a licence are no copies of each other, and only counts over the whole searched
source show what is shared in that way. A document's own text is what few of that source's documents have.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.heldout.files import load_mapped, save_mapped
from data_prep.heldout.index import HeldOutIndex, load_index
from data_prep.heldout.lookup import Lookup
from data_prep.heldout.prompts import LIKENESSES, NEAR, REWORDED, WHOLE
from data_prep.heldout.survey import Survey
from data_prep.heldout.words import GRAM, PHRASE
from data_prep.shards.dataset import load_arrays
from data_prep.shards.indexed_dataset import Ints
from midtrain_common.files import write_arrays

RARE = 20
"""Text is rare if at most this many of the source's documents have it."""
TEMPLATE_SHARE = 0.5
"""Text that over this share of the source's documents have is the source's template."""
STOCK_PROMPT_SHARE = 0.25
"""A prompt that over this share of the documents have is a stock instruction, and no question with many responses."""
MAX_RESPONSES = 1000
"""So is a prompt that more documents than this have."""
MAX_LOOKALIKES = 3
"""A short question is a pattern if a source has more rewordings of it, or more other documents with its phrases."""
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


def run_sizes(starts_run: np.ndarray, weights: np.ndarray | None = None) -> Ints:
    """Returns, for each element, the length or total weight of its run. `starts_run` marks each run's first element."""
    run_ids = np.cumsum(starts_run)
    return np.bincount(run_ids, weights)[run_ids].astype(np.int64)


@dataclass(frozen=True)
class SourceCounts:
    """The sum of a source's surveys: how many of its documents have each entry of the `HeldOutIndex`."""

    grams: Ints
    """[distinct grams]"""
    prompts: Ints
    """[prompts * LIKENESSES]"""
    wordings: Ints
    """[wordings]. Only documents with other symbols than any held-out one count."""
    rewordings: np.ndarray
    """[n, 2] uint64: a prompt and the hash of a rewording of it, for up to MAX_LOOKALIKES + 1 of each."""

    @staticmethod
    def sum(index: HeldOutIndex, terms: Iterable[dict[str, np.ndarray]]) -> "SourceCounts":
        """Adds up terms in the form of `sparse`."""
        sizes = {"grams": len(index.gram_table), "wordings": len(index.wording_table)}
        sizes["prompts"] = len(index.prompts.owners) * LIKENESSES
        totals = {name: np.zeros(size, np.int64) for name, size in sizes.items()}
        rewordings = np.empty((0, 2), np.uint64)
        for term in terms:
            for name, total in totals.items():
                np.add.at(total, term[name], term[f"{name}_counts"])
            if len(term["rewordings"]):
                rewordings = np.unique(np.concatenate([rewordings, term["rewordings"]]), axis=0)
                rewordings = rewordings[
                    np.arange(len(rewordings)) - np.searchsorted(rewordings[:, 0], rewordings[:, 0]) <= MAX_LOOKALIKES
                ]
        return SourceCounts(**totals, rewordings=rewordings)

    def sparse(self) -> dict[str, np.ndarray]:
        """The entries that are not 0, and their counts."""
        arrays = {"rewordings": self.rewordings}
        for name, total in {"grams": self.grams, "prompts": self.prompts, "wordings": self.wordings}.items():
            arrays |= {name: np.flatnonzero(total), f"{name}_counts": total[total != 0]}
        return arrays


def survey_terms(index: HeldOutIndex, surveys: Iterable[Path]) -> Iterator[dict[str, np.ndarray]]:
    """Yields each survey as a term of `SourceCounts.sum`."""
    for survey in map(Survey.load, surveys):
        found = survey.in_terms_of(index)
        _, prompts, likeness = found.prompts.T
        # A formula may be found both as a short prompt and as a long one.
        _, distinct_prompts, distinct_likeness = np.unique(found.prompts, axis=0).T
        wordings = index.wording_ids[found.same_words[:, 1]]
        is_reworded = likeness == REWORDED
        yield {
            "grams": found.grams,
            "grams_counts": survey.documents_with_gram,
            "prompts": distinct_prompts * LIKENESSES + distinct_likeness,
            "prompts_counts": np.ones_like(distinct_prompts),
            "wordings": wordings,
            "wordings_counts": np.ones_like(wordings),
            "rewordings": np.column_stack([prompts[is_reworded].astype(np.uint64), survey.prompts[is_reworded, 3]]),
        }


def exceed_share(counts: Ints, share: float, num_documents: int) -> np.ndarray:
    """Returns whether each count is over that share of a source's documents."""
    return (counts > share * num_documents) & (counts >= MIN_DOCUMENTS_FOR_SHARE)


class GramWeights:
    """The grams that count for each held-out document: those of its own text, or all if it has none."""

    def __init__(self, index: HeldOutIndex, counts: SourceCounts, num_documents: int) -> None:
        num_held_out = len(index.names)
        self.is_symbolic = counts.wordings[index.wording_ids] > RARE
        """For each held-out document, whether its symbols set it apart and its words do not, as with mazes."""
        is_template = exceed_share(counts.grams, TEMPLATE_SHARE, num_documents)
        self.has_template = bool(is_template.any())
        is_body = ~is_template[index.gram_ids] & ~self.is_symbolic[index.gram_owners]
        is_rare = is_body & (counts.grams[index.gram_ids] <= RARE)
        self.has_own_text = has_own_text(index, is_rare, is_body)

        is_counted = np.where(self.has_own_text[index.gram_owners], is_rare, is_body)
        keys = index.gram_ids[is_counted].astype(np.int64) * num_held_out + index.gram_owners[is_counted]
        pairs, pair_ids = np.unique(keys, return_inverse=True)
        gram_ids, owners = np.divmod(pairs, num_held_out)
        is_among_first_owners = np.arange(len(gram_ids)) - np.searchsorted(gram_ids, gram_ids) < MAX_OWNERS
        self.totals = np.bincount(owners[is_among_first_owners], minlength=num_held_out)
        """The number of distinct grams that count for each held-out document."""
        occurs = is_among_first_owners & (counts.grams[gram_ids] > 0)
        self.table = Lookup(index.distinct_grams[np.append(gram_ids[occurs], np.flatnonzero(is_template))])
        self.owners = np.append(owners[occurs], np.full(is_template.sum(), TEMPLATE))
        """For each row of `table`, the held-out document that its gram counts for, or `TEMPLATE`."""

        is_counted[is_counted] = occurs[pair_ids]
        phrase_grams = index.phrase_starts[:, None] + np.arange(PHRASE - GRAM + 1)
        has_occurred = (counts.grams > 0)[index.gram_ids]
        phrases = np.flatnonzero(is_counted[phrase_grams].any(axis=1) & has_occurred[phrase_grams].all(axis=1))
        self.phrase_grams = index.gram_ids[phrase_grams[phrases]]
        """[phrases, grams]: the grams of each phrase that the source may have, and that has a gram which counts."""
        self.phrase_signatures = index.phrase_signatures[phrases]
        self.phrase_owners = index.gram_owners[index.phrase_starts[phrases]]

        question_grams, question_owners = np.divmod(index.question_grams, num_held_out)
        self.question_words = np.bincount(question_owners, minlength=num_held_out) + GRAM - 1
        """For each held-out document, the number of words that its question's distinct grams span."""
        is_own = np.isin(index.question_grams, pairs[is_among_first_owners]) & self.has_own_text[question_owners]
        self.question_table = Lookup(index.distinct_grams[question_grams[is_own]])
        self.question_owners = question_owners[is_own]
        """For each row of `question_table`, the held-out document whose question has that gram as own text."""
        self.has_own_question = np.bincount(self.question_owners, minlength=num_held_out) > 0

        prompts = index.prompts
        documents = counts.prompts.reshape(-1, LIKENESSES)
        max_documents = np.where(prompts.is_fragment, RARE, MAX_RESPONSES)
        is_stock = exceed_share(documents, STOCK_PROMPT_SHARE, num_documents) | (documents > max_documents[:, None])
        self.is_evidence = ~is_stock & ~is_stock[:, [WHOLE]] & ~self.is_symbolic[prompts.owners, None]
        """[prompts, LIKENESSES]: whether it is rare enough in this source to have a held-out prompt in that way."""
        # In a pattern that the source fills in many times, one other word makes another question.
        commonest_gram = np.zeros(num_held_out, np.int64)
        np.maximum.at(commonest_gram, question_owners, counts.grams[question_grams])
        others_with_gram = commonest_gram[prompts.owners] - documents.sum(axis=1)
        num_rewordings = np.bincount(counts.rewordings[:, 0].astype(np.int64), minlength=len(documents))
        self.is_evidence[:, REWORDED] &= np.maximum(others_with_gram, num_rewordings) <= MAX_LOOKALIKES
        self.is_evidence[:, NEAR] &= self.has_own_question[prompts.owners]


def has_own_text(index: HeldOutIndex, is_rare: np.ndarray, is_body: np.ndarray) -> np.ndarray:
    """Returns whether each held-out document has text of its own. One without is a page with many versions.

    Both masks have an entry for each of `index.gram_ids`. A body gram is one that is no part of the template.
    """
    starts_run = (np.diff(index.gram_owners, prepend=-1) != 0) | np.diff(is_rare, prepend=False)
    is_in_own_run = is_rare & (run_sizes(starts_run, weights=~index.opens_with_digit) >= MIN_OWN_RUN)
    own_grams, rare_grams, body_grams, common_grams, worded_grams = (
        np.bincount(index.gram_owners[mask], minlength=len(index.names))
        for mask in (is_in_own_run, is_rare, is_body, ~is_rare, ~index.opens_with_digit)
    )
    has_own_runs = (own_grams > 0) & (own_grams >= MIN_OWN_SHARE * body_grams)
    # A sentence may be too short for such a run. If all of it is rare, it is no edit of anything.
    is_own_sentence = (common_grams == 0) & (worded_grams > PHRASE - GRAM)
    # However short an exchange is beside its system prompt or passage, it is no edit of another exchange.
    return np.where(index.has_prompt, rare_grams > PHRASE - GRAM, has_own_runs | is_own_sentence)


@dataclass(frozen=True)
class SumTask:
    """Adds up the surveys of some of a source's parts."""

    output: Path
    index: Path
    surveys: tuple[Path, ...]

    def do(self) -> None:
        index = load_index(self.index)
        write_arrays(self.output, **SourceCounts.sum(index, survey_terms(index, self.surveys)).sparse())


@dataclass(frozen=True)
class WeighTask:
    """Adds up a source's `surveys`, or else the `sums` of them, and saves its `GramWeights`."""

    output: Path
    index: Path
    surveys: tuple[Path, ...]
    sums: tuple[Path, ...]
    num_documents: int

    def do(self) -> None:
        index = load_index(self.index)
        counts = SourceCounts.sum(
            index, map(load_arrays, self.sums) if self.sums else survey_terms(index, self.surveys)
        )
        save_mapped(self.output, GramWeights(index, counts, self.num_documents))


@functools.lru_cache(maxsize=1)
def load_weights(path: Path) -> GramWeights:
    """Returns saved weights. A worker keeps them for all of its tasks."""
    return load_mapped(path)
