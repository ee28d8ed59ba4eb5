"""`PartList`: the parts of one version of a source."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data_prep.parts.part import Part
from data_prep.parts.store import StoredPart


@dataclass(frozen=True)
class PartList:
    """A source's parts in the order of the input, with their counts, which take no read of any part."""

    parts: list[Part]
    stored: list[StoredPart]
    digest: str
    """Of the parts, in order."""
    folder: Path
    """The folder for what depends on all of the parts. Other parts have another."""

    @cached_property
    def documents(self) -> list[int]:
        return [part.documents for part in self.stored]

    @cached_property
    def tokens(self) -> list[int]:
        return [part.tokens for part in self.stored]
