"""The benchmarks that a source is searched for, and the task that scans one part with their index."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.index_passes import IndexBuild
from data_prep.decontamination.indexing import SUMMARY, coverage_in, verify_index
from data_prep.decontamination.item_sets import ItemSet
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import Part, utf8_batches
from data_prep.shards.manifest import BenchmarkCoverage
from data_prep.text.utf8 import Utf8Texts
from midtrain_common.files import Json, digest, file_stamps, read_json_of_folder

VERSION = 9
"""Part of every index's key. Raise it when the index's files or a scan's hits change, so that both are made again."""


@dataclass(frozen=True)
class Benchmarks:
    """The items that a source is scanned for, whose index lies in `folder`."""

    item_sets: tuple[ItemSet, ...]
    embedding_model: str | None
    folder: Path

    @functools.cached_property
    def key(self) -> str:
        """A digest of all that decides the hits of a scan."""
        model_files = {}
        if self.embedding_model and Path(self.embedding_model).is_dir():
            model_files = file_stamps(map(str, sorted(Path(self.embedding_model).iterdir())))
        return digest([VERSION, [item_set.key for item_set in self.item_sets], self.embedding_model, model_files])

    @property
    def index(self) -> Path:
        """The folder of the index. It need not exist."""
        return self.folder / f"index-{self.key}"

    @property
    def indexing(self) -> IndexBuild:
        return IndexBuild(self.item_sets, self.embedding_model, self.index)


def benchmark_coverage(index: Path) -> dict[str, BenchmarkCoverage]:
    """How many of each benchmark's items can be found, and how, by the benchmark's name."""
    return coverage_in(read_json_of_folder(index / SUMMARY))


@functools.lru_cache(maxsize=4)
def tested_detector(index: Path) -> Detector:
    """The detector of an index, after its self-test. A worker keeps it for all of its tasks."""
    detector = Detector(index)
    detector.self_test()
    return detector


@dataclass(frozen=True)
class Scan:
    """The task that scans one part. Its output lists the documents to drop, each with the evidence of its hits."""

    part: Part
    index: Path

    @property
    def output(self) -> Path:
        key = self.index.name.removeprefix("index-")
        return self.part.output.with_name(f"pass-scan-{key}-{self.part.output.name}")

    def do(self) -> None:
        write_drop_list(self.output, self._findings())

    def _findings(self) -> Iterator[Json]:
        detector = tested_detector(self.index)
        for batch in utf8_batches(self.part):
            for index, hits in sorted(detector.scan_batch(Utf8Texts.of(batch.data, batch.offsets)).items()):
                text = batch.text(index)
                evidence = [detector.evidence_of(hit, text) for hit in hits]
                yield {"number": batch.first + index, "reason": "contaminated", "evidence": evidence}


@functools.cache
def verify_once(index: Path, _stamps: str) -> None:
    """All sources of a job share an index. It is read again only if its files have other stamps."""
    verify_index(index)


def verify_indexes_of(scans: Iterable[Scan]) -> None:
    """Verifies the indexes of the scans that are yet to run. A job does so before its workers, which read little."""
    needed: set[Path] = set()
    for scan in scans:
        if scan.index not in needed and not scan.output.exists():
            needed.add(scan.index)
            verify_once(scan.index, digest(file_stamps(map(str, sorted(scan.index.iterdir())))))
