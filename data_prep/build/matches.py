"""The documents of a build that match scored text, by position, so that a stage on an earlier build can be told."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.build.splits import Split, source_positions
from data_prep.parts.drop_list import read_findings
from data_prep.shards.dataset import TokenizedDataset, load_arrays
from data_prep.shards.indexed_dataset import Ints
from midtrain_common.errors import NotBuiltYet
from midtrain_common.files import Json, write_arrays

MATCHES = "matches.npz"


def held_out_label(source: str) -> str:
    return f"held-out text of {source}"


def labels_of(finding: Json) -> set[str]:
    """What a dropped document matches. A duplicate matches nothing that is scored."""
    if isinstance(finding["evidence"], str):
        return set()
    return {hit.get("benchmark") or held_out_label(hit["source"]) for hit in finding["evidence"]}


@dataclass(frozen=True)
class Matches:
    """A row for each copy of a document and each thing that it matches."""

    starts: Ints
    ends: Ints
    documents: Ints
    """Equal for the copies that upsampling made of one document."""
    labels: np.ndarray

    @staticmethod
    def of(rows: Iterable[tuple[int, int, int, str]]) -> "Matches":
        *numbers, labels = list(zip(*rows, strict=True)) or [()] * 4
        starts, ends, documents = (np.array(column, np.int64) for column in numbers)
        return Matches(starts, ends, documents, np.array(labels, str))

    def take(self, rows: np.ndarray) -> "Matches":
        return Matches(self.starts[rows], self.ends[rows], self.documents[rows], self.labels[rows])

    def documents_by_label(self) -> dict[str, int]:
        return {str(one): len(np.unique(self.documents[self.labels == one])) for one in np.unique(self.labels)}

    def save(self, path: Path) -> None:
        write_arrays(path, **vars(self))

    @staticmethod
    def load(path: Path) -> "Matches":
        return Matches(**load_arrays(path))


def labelled_documents(files: Iterable[Path]) -> Iterator[tuple[int, str]]:
    for path in files:
        for number, finding in read_findings([path]).items():
            yield from ((number, label) for label in sorted(labels_of(finding)))


def matches_in_source(splits: Sequence[Split]) -> Matches:
    """By position in the source, with nothing taken out."""
    rows, first_starts = [], dict[Path, Ints]()
    for _, split, starts, ends in source_positions(splits):
        if found := list(labelled_documents([*split.other_findings, *split.heldout_copies])):
            names = first_starts.setdefault(split.part.output, starts)
            rows += [(starts[number], ends[number], names[number], label) for number, label in found]
    return Matches.of(rows)


def are_comparable(earlier: TokenizedDataset, own_hash: str) -> bool:
    """Whether the build's documents can be found by position in one with that `own_hash`."""
    return earlier.manifest["own_hash"] == own_hash and earlier.has_source_positions


def scanned_matches_path(earlier: Path, current: Path) -> Path:
    """For a build that cannot be compared with the current one, and so was scanned itself."""
    return earlier / f"matches-{current.name}.npz"


def matches_in(earlier: TokenizedDataset, current: TokenizedDataset) -> Matches:
    """The training documents of an earlier build that the current one has found to match, by their position there."""
    if earlier.folder == current.folder or not (current.folder / MATCHES).is_file():
        return Matches.of([])
    if not are_comparable(earlier, current.manifest["own_hash"]):
        if not (path := scanned_matches_path(earlier.folder, current.folder)).is_file():
            raise NotBuiltYet(f"{earlier.folder} is not checked against the benchmarks. Run `midtrain prepare` first.")
        return Matches.load(path)
    found = Matches.load(current.folder / MATCHES)
    found = Matches(earlier.kept.rank(found.starts), earlier.kept.rank(found.ends), found.documents, found.labels)
    return found.take(found.starts < found.ends)
