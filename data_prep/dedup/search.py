"""Dedup as the builder calls it until it takes up `passes`."""

from collections.abc import Sequence
from pathlib import Path

from data_prep.dedup import passes
from data_prep.dedup.passes import NEAR_REVISION
from data_prep.dedup.signatures import SignatureTask
from data_prep.read.tasks import RunPass

__all__ = ["NEAR_REVISION", "find_duplicates"]


def find_duplicates(
    earlier_sources: Sequence[SignatureTask], source: Sequence[SignatureTask], folder: Path, run_pass: RunPass
) -> list[Path]:
    search = passes.DuplicateSearch(folder, source, earlier_sources)
    passes.find_duplicates([search], run_pass)
    search.remove_scratch()
    return search.drop_lists
