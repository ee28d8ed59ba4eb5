"""Finding phrases of which a text has all letters in a row, whatever was done to their case, spacing and punctuation.

Each phrase has an *anchor*: a short run of its letters that starts at a unit. The run of that length at every unit
of a text is looked up among the anchors. Only where one matches is the hash of the whole phrase compared.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.counting import count_holders
from data_prep.decontamination.matchers.hash_table import HashTable, write_table
from data_prep.decontamination.matchers.scanned_texts import ScannedTexts
from data_prep.decontamination.storage import HashPartitions, rows_of, shifted
from data_prep.shards.indexed_dataset import Ints
from data_prep.text.normalize import NormalizedText

ANCHOR_LETTERS = (3, 8, 20)
"""The lengths of anchors. A phrase's anchor has the longest of these that it can."""
RUN = np.dtype([("hash", "<u8"), ("phrase", "<u4"), ("offset", "<u4")])
"""A run of a phrase's letters that could be its anchor. `offset` of its letters come before the run."""
ANCHOR = np.dtype([("check", "<u2"), ("phrase", "<u4"), ("offset", "<u4"), ("letters", "<u4"), ("hash", "<u8")])
"""A row of a table of anchors. `letters` and `hash` are of the whole phrase."""


class PhraseRuns(NamedTuple):
    """Some phrases, numbered from 0, with the runs that could be their anchors."""

    anchors: np.ndarray
    """[phrases] ANCHOR, without their offsets."""
    anchor_letters: np.ndarray
    """[phrases]: the length of each one's anchor, or 0 if it gets none."""
    runs: np.ndarray
    """[runs] RUN"""


def phrase_runs(
    normalized: NormalizedText, is_garbled: np.ndarray | bool = False, is_sought: np.ndarray | bool = True
) -> PhraseRuns:
    """The runs of the phrases in `normalized`. The other arguments are [phrases], or hold for all."""
    first_letters = normalized.text_letter_offsets[:-1]
    lengths = np.diff(normalized.text_letter_offsets)
    # In mojibake, the punctuation before a phrase ends in a letter, so its first unit may not start one.
    first_unit_letters = np.append(np.diff(normalized.starts), 0)[normalized.text_unit_offsets[:-1]]
    skipped = np.where(is_garbled & (lengths - first_unit_letters >= ANCHOR_LETTERS[0]), first_unit_letters, 0)
    letters = np.array([0, *ANCHOR_LETTERS])[np.searchsorted(ANCHOR_LETTERS, lengths - skipped, side="right")]
    letters *= is_sought
    anchors = rows_of(ANCHOR, phrase=np.arange(len(lengths)), letters=lengths, hash=normalized.text_hashes())

    owners = normalized.owner  # [units]
    offsets = normalized.starts[:-1] - first_letters[owners]
    fits = (letters[owners] > 0) & (offsets >= skipped[owners]) & (offsets + letters[owners] <= lengths[owners])
    owners = owners[fits]  # [runs]
    starts = normalized.starts[:-1][fits]
    hashes = normalized.hashes(starts, starts + letters[owners])
    return PhraseRuns(anchors, letters.astype(np.uint8), rows_of(RUN, hash=hashes, phrase=owners, offset=offsets[fits]))


class AnchorIndexer:
    """Gives each phrase an anchor: of its runs, the first that is rarest among those of all phrases."""

    def __init__(self, prefix: Path, scratch: Path, expected_units: int) -> None:
        self._prefix = prefix
        self._runs = HashPartitions(scratch / prefix.name, RUN, expected_units)
        self._anchors = [np.empty(0, ANCHOR)]
        self._anchor_letters = [np.empty(0, np.uint8)]
        self._num_phrases = 0

    def add(self, phrases: PhraseRuns) -> None:
        """Adds the next phrases, and numbers them on from those before."""
        self._anchors.append(shifted(phrases.anchors, phrase=self._num_phrases))
        self._anchor_letters.append(phrases.anchor_letters)
        self._runs.add(shifted(phrases.runs, phrase=self._num_phrases))
        self._num_phrases += len(phrases.anchors)

    def finish(self, max_equal: int | None = None) -> None:
        """Writes the tables. A phrase that was added over `max_equal` times is left out."""
        anchors = np.concatenate(self._anchors)
        anchor_letters = np.concatenate(self._anchor_letters)
        if max_equal:
            anchor_letters[count_holders(anchors["hash"], anchors["phrase"]) > max_equal] = 0
        # A run's rank has its count in the high half, and its offset in the low one.
        best_ranks = np.full(len(anchors), np.iinfo(np.uint64).max, np.uint64)
        best_hashes = np.zeros(len(anchors), np.uint64)
        for runs in self._runs:
            counts = count_holders(runs["hash"], np.arange(len(runs)))
            ranks = counts.astype(np.uint64) << np.uint64(32) | runs["offset"]
            np.minimum.at(best_ranks, runs["phrase"], ranks)
            best_runs = runs[ranks == best_ranks[runs["phrase"]]]
            best_hashes[best_runs["phrase"]] = best_runs["hash"]
        anchors["offset"] = best_ranks.astype(np.uint32)
        for letters in ANCHOR_LETTERS:
            chosen = np.flatnonzero(anchor_letters == letters)
            write_table(Path(f"{self._prefix}-{letters}"), [(best_hashes[chosen], anchors[chosen])], 0, len(chosen))


class Occurrences(NamedTuple):
    """Where phrases stand in a batch. Each field is [occurrences]."""

    phrases: Ints
    text_indices: Ints
    starts: Ints
    """The first letter in the batch."""
    ends: Ints


class Anchors:
    """The tables that an `AnchorIndexer` wrote."""

    def __init__(self, prefix: Path) -> None:
        tables = {letters: HashTable(Path(f"{prefix}-{letters}"), ANCHOR) for letters in ANCHOR_LETTERS}
        self._tables = {letters: table for letters, table in tables.items() if len(table.rows)}

    def find(self, texts: ScannedTexts) -> Iterator[Occurrences]:
        """The occurrences for each length of anchor that has any."""
        normalized = texts.normalized
        text_letter_offsets = normalized.text_letter_offsets
        for letters, table in self._tables.items():
            units, rows = table.find(texts.run_hashes(letters))
            if not len(units):
                continue

            # [matches of an anchor]: the letters that its phrase would have to cover, and in which text.
            text_indices = normalized.text_of_unit(units)
            anchors = table.rows.take(rows)
            starts = normalized.starts[units] - anchors["offset"]
            ends = starts + anchors["letters"]
            in_text = np.flatnonzero(
                (starts >= text_letter_offsets[text_indices]) & (ends <= text_letter_offsets[text_indices + 1])
            )
            whole = in_text[normalized.hashes(starts[in_text], ends[in_text]) == anchors["hash"][in_text]]
            if len(whole):
                yield Occurrences(anchors["phrase"][whole], text_indices[whole], starts[whole], ends[whole])
