"""Telling text that was shuffled in phrases from real text, by its seams. It needs no model.

A seam is a pair of neighbouring words that stand together by chance. Each phrase is in order, so the phrases pass the
test of `word_salad`. But every language has pairs of common words that it never puts side by side, such as "the of".
At a seam they meet as often as their frequencies predict. So the ratio of their count to that prediction estimates the
share of pairs that are seams: next to 0 in real text, and about 1/5 among shuffled phrases of five words.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from evals.stats.word_salad import FOLDS, UNSPACED_LETTERS, VIEWS, Units, distinct_clauses, read_units, salad_share

COMMON_WORDS = 100
AVOIDED_SHARE = 0.1
"""The avoided pairs of common words are the rarest ones, up to this share of all such pairs' expected count."""
MARGIN_IN_DEVIATIONS = 3


@dataclass(frozen=True)
class SeamLimit:
    """When text in one kind of script counts as shuffled phrases."""

    max_share: float
    min_expected_pairs: int
    """With fewer, pairs that are merely absent by chance are taken for avoided ones."""


SPACED_LIMIT = SeamLimit(max_share=0.06, min_expected_pairs=150)
UNSPACED_LIMIT = SeamLimit(max_share=0.1, min_expected_pairs=700)
"""In a script without spaces each character is a word, and few pairs of characters are wholly avoided."""


def pair_counts(units: Units) -> np.ndarray:
    """Returns how often each pair of words occurs, [FOLDS, first, second]. The last index stands for all rare words."""
    is_word = units.is_word[units.ids]
    slots = np.flatnonzero(is_word[:-1] & is_word[1:] & (units.clause[:-1] == units.clause[1:]))
    by_frequency = np.argsort(-np.bincount(units.ids[slots], minlength=len(units.is_word)), kind="stable")
    rank = np.minimum(np.argsort(by_frequency), COMMON_WORDS)
    counts = np.zeros((FOLDS, COMMON_WORDS + 1, COMMON_WORDS + 1))
    np.add.at(counts, (units.clause[slots] % FOLDS, rank[units.ids[slots]], rank[units.ids[slots + 1]]), 1)
    return counts


def observed_and_expected(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pair of common words' count, and its count for independent words. `counts` is [first, second]."""
    expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
    return counts[:-1, :-1].ravel(), expected[:-1, :-1].ravel()


def count_avoided_pairs(units: Units) -> tuple[float, float]:
    """Returns how often the avoided pairs occur, and how often they would if words were independent.

    They are chosen from the other folds, so that no pair is counted for being absent by chance.
    """
    counts = pair_counts(units)
    total_observed = 0.0
    total_expected = 0.0
    for fold_counts in counts:
        other_observed, other_expected = observed_and_expected(counts.sum(0) - fold_counts)
        rarest_first = np.argsort(-other_expected / (other_observed + 1), kind="stable")
        num_avoided = 1 + np.searchsorted(np.cumsum(other_expected[rarest_first]), AVOIDED_SHARE * other_expected.sum())
        observed, expected = observed_and_expected(fold_counts)
        total_observed += observed[rarest_first[:num_avoided]].sum()
        total_expected += expected[rarest_first[:num_avoided]].sum()
    return float(total_observed), float(total_expected)


def has_too_many_seams(clauses: list[str], limit: SeamLimit) -> bool:
    observed, expected = count_avoided_pairs(read_units(clauses, VIEWS[0]))
    if expected < limit.min_expected_pairs:
        return False
    seam_share = (observed - MARGIN_IN_DEVIATIONS * math.sqrt(observed)) / expected
    if seam_share <= limit.max_share:
        return False
    # Stretches of plain salad are all seams, and they have a limit of their own.
    plain_salad = salad_share(clauses, VIEWS[0])
    return seam_share - (plain_salad.estimate if plain_salad else 0) > limit.max_share


def is_shuffled_phrases(texts: Iterable[str]) -> bool:
    """Whether the texts are shown to be phrases of a few words each, in no order."""
    unspaced_letter = re.compile(f"[{UNSPACED_LETTERS}]")
    clauses = distinct_clauses(texts)
    unspaced = [clause for clause in clauses if unspaced_letter.search(clause)]
    spaced = [clause for clause in clauses if not unspaced_letter.search(clause)]
    return has_too_many_seams(spaced, SPACED_LIMIT) or has_too_many_seams(unspaced, UNSPACED_LIMIT)
