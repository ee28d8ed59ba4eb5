"""Digests of input files' bytes, which tell a moved or touched file from a changed one.

Most sources need none: their files are tokenized again, and the documents are compared. That fails where started stages
read documents that older code made, since today's code makes other documents of the same bytes.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from data_prep.read.inputs import InputFile
from data_prep.read.tasks import RunPass
from data_prep.shards.manifest import CacheNames
from midtrain_common.files import digest, file_digest, read_json, update_json, write_json

CONTENTS = "contents"
"""The folder of these records, in a source's folder."""


@dataclass(frozen=True)
class DigestFileTask:
    """Hashes one input file. A remote or built-in file is not fetched for this: its version stands for its bytes."""

    file: InputFile
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / f"file-{digest(astuple(self.file))}.json"

    def do(self) -> None:
        path = Path(self.file.url)
        write_json(self.output, {"digest": file_digest(path) if path.is_file() else self.file.version})


@dataclass(frozen=True)
class InputContents:
    """Remembers which parts were made of a source's input bytes, wherever the files now are."""

    folder: Path
    files: Sequence[InputFile]
    settings: str
    """A digest of all else that decides the source's documents."""

    @property
    def _record_path(self) -> Path:
        """Named by the files' formats and sizes, so that files which differ in those are never read."""
        layout = [(file.suffix, file.compression, file.size) for file in self.files]
        return self.folder / f"source-{digest([self.settings, layout])}.json"

    @property
    def _tasks(self) -> list[DigestFileTask]:
        return [DigestFileTask(file, self.folder) for file in self.files]

    def _digests(self) -> list[str | None]:
        return [read_json(task.output)["digest"] if task.output.is_file() else None for task in self._tasks]

    def record(self, caches: CacheNames, run_pass: RunPass) -> None:
        """Hashes the files, and records that `caches` were made of them."""
        run_pass(self._tasks, "hashing")
        update_json(self._record_path, {"digests": self._digests(), "caches": caches.to_json()})

    def recorded_caches(self, may_write: bool) -> CacheNames | None:
        """Returns what `record` was given for files with the same bytes. Only a writer hashes files that are new."""
        if not self._record_path.is_file():
            return None
        for task in self._tasks:
            if may_write and not task.output.is_file():
                task.do()
        record = read_json(self._record_path)
        return CacheNames(**record["caches"]) if record["digests"] == self._digests() else None
