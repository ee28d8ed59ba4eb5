"""Digests of input files' bytes, which tell a moved or touched file from a changed one.

Most sources need none: their files are tokenized again and the documents compared. That fails where started stages
read documents that older code made, since today's code makes others of the same bytes.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from data_prep.read.inputs import InputFile
from data_prep.read.tasks import RunPass
from midtrain_common.files import Json, digest, file_digest, read_json, update_json, write_json


@dataclass(frozen=True)
class DigestFile:
    file: InputFile
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / f"file-{digest(astuple(self.file))}.json"

    def do(self) -> None:
        """A remote or built-in file is not fetched for this. Its version stands for its bytes."""
        path = Path(self.file.url)
        write_json(self.output, {"digest": file_digest(path) if path.is_file() else self.file.version})


@dataclass(frozen=True)
class InputContents:
    folder: Path
    files: Sequence[InputFile]
    settings: str
    """A digest of all else that decides the source's documents."""

    @property
    def _record(self) -> Path:
        """Files of other formats or sizes have no record, and so are not read."""
        layout = [(file.suffix, file.compression, file.size) for file in self.files]
        return self.folder / f"source-{digest([self.settings, layout])}.json"

    @property
    def _tasks(self) -> list[DigestFile]:
        return [DigestFile(file, self.folder) for file in self.files]

    def _digests(self) -> list[str | None]:
        return [read_json(task.output)["digest"] if task.output.is_file() else None for task in self._tasks]

    def record(self, caches: Json, run_pass: RunPass) -> None:
        run_pass(self._tasks, "hashing")
        update_json(self._record, {"digests": self._digests(), "caches": caches})

    def recorded_caches(self, may_write: bool) -> Json | None:
        """What `record` was given for files with the same bytes. Only a writer reads files that are new to it."""
        if not self._record.is_file():
            return None
        for task in self._tasks:
            if may_write and not task.output.is_file():
                task.do()
        recorded = read_json(self._record)
        return recorded["caches"] if recorded["digests"] == self._digests() else None
