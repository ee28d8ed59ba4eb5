"""Where a source's documents match scored text, by token position.

A stage that began before a benchmark was added still reads its earlier build. These positions tell it which documents
to skip, and which it has already trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_prep.shards.dataset import TokenizedDataset, load_arrays
from data_prep.shards.indexed_dataset import Ints
from data_prep.shards.manifest import MATCHES
from midtrain_common.errors import NotBuiltYet
from midtrain_common.files import write_arrays


@dataclass(frozen=True)
class Matches:
    """Columns with a row for each copy of a document and each label that it matches."""

    starts: Ints
    """The token position at which the document starts."""
    ends: Ints
    documents: Ints
    """A number that tells documents apart. It is equal for the copies that upsampling made of one."""
    labels: np.ndarray
    """The name of a benchmark, or a `held_out_label`."""

    @staticmethod
    def of(rows: Sequence[tuple[int, int, int, str]]) -> "Matches":
        starts, ends, documents = (np.array([row[column] for row in rows], np.int64) for column in range(3))
        return Matches(starts, ends, documents, np.array([label for *_, label in rows], str))

    def take(self, rows: np.ndarray) -> "Matches":
        return Matches(self.starts[rows], self.ends[rows], self.documents[rows], self.labels[rows])

    def documents_by_label(self) -> dict[str, int]:
        """Returns the number of distinct documents that match each label."""
        return {str(label): len(np.unique(self.documents[self.labels == label])) for label in np.unique(self.labels)}

    def save(self, path: Path) -> None:
        write_arrays(path, **vars(self))

    @staticmethod
    def load(path: Path) -> "Matches":
        return Matches(**load_arrays(path))


def are_comparable(earlier: TokenizedDataset, own_hash: str) -> bool:
    """Returns whether a build shares its source positions with the builds that have this `own_hash`."""
    return earlier.manifest.own_hash == own_hash and earlier.has_source_positions


def scanned_matches_path(earlier: Path, current: Path) -> Path:
    """Returns where a build keeps its matches if it is not comparable with the current one, and so was scanned."""
    return earlier / f"matches-{current.name}.npz"


def matches_in(earlier: TokenizedDataset, current: TokenizedDataset) -> Matches:
    """Returns the matches of the current build that an earlier one trains on, by position among its training tokens."""
    if earlier.folder == current.folder or not (current.folder / MATCHES).is_file():
        return Matches.of([])
    if not are_comparable(earlier, current.manifest.own_hash):
        path = scanned_matches_path(earlier.folder, current.folder)
        if not path.is_file():
            raise NotBuiltYet(f"{earlier.folder} is not checked against the benchmarks. Run `midtrain prepare` first.")
        return Matches.load(path)
    matches = Matches.load(current.folder / MATCHES)
    matches = replace(matches, starts=earlier.kept.rank(matches.starts), ends=earlier.kept.rank(matches.ends))
    # A document that the earlier build dropped too has no tokens there.
    return matches.take(matches.starts < matches.ends)
