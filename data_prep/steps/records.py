"""Records of the files and folders that a source step has used, by which a later change to them is noticed."""

import stat
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import digest, file_digest, read_json, write_json

Use = Literal["read", "listed", "followed", "library", "written", "opened to append"]
"""How a step used a path: it read the file, listed the folder, followed the link, imported the package, or wrote it.
A file that is opened to append is written only once it has grown."""
WRITING_USES = ("written", "opened to append")
State = str | list[str] | None
"""A file's digest, a folder's names or a link's target. None if there is nothing to read."""
Change = tuple[str, Use, State]
"""A recorded path's name and use, with its present state. For a folder, the names that came or went."""
STEP_FOLDER = "{step}"
"""Stands in a recorded name for the folder of the step's code."""
LARGEST_HASHED = 1 << 30
"""A file of more bytes is known by its size and time, as a source's own files are."""


class InputChanged(MidtrainError):
    """One build would be made from two versions of an input."""


def stamp_of(path: Path) -> list[int] | None:
    """The path's mode, size, mtime and ctime, or None if it does not exist. An unchanged stamp spares a hash."""
    with suppress_unless_passing(OSError, ValueError):
        status = path.stat()
        return [status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def pending_log(path: Path) -> Path | None:
    """The log beside an SQLite database, if it holds anything. A commit may stand there alone for a long time."""
    log = Path(f"{path}-wal")
    stamp = stamp_of(log)
    return log if stamp and stamp[1] else None


def state_of(path: Path, use: Use) -> State:
    """What a step that uses the path in that way would see now."""
    if use == "followed":
        return str(path.readlink()) if path.is_symlink() else None
    if not (stamp := stamp_of(path)):
        return None
    mode, size, modified, _ = stamp
    with suppress_unless_passing(OSError):
        if use == "listed":
            return sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__")
        if not stat.S_ISREG(mode):
            return "no file"
        content = file_digest(path) if size <= LARGEST_HASHED else f"{size} bytes at {modified}"
        return f"{content} and {state_of(log, use)}" if (log := pending_log(path)) else content
    return None


@dataclass(frozen=True)
class InputRecord:
    """One use of one path, with the path's stamp and state at the time."""

    name: str
    use: Use
    stamp: list[int] | None = None
    state: State = None


@dataclass(frozen=True)
class InputRecords:
    """A step's records: a folder with a small file for each, so that tasks on any machine can add to it."""

    folder: Path
    step_folder: Path | None = None
    """The folder of a `python` step's code."""
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """For files that are read from a copy, as in a Slurm job, the path of the copy."""

    def add(self, path: Path, use: Use) -> None:
        """Records a use. Raises InputChanged if an earlier task recorded it, and the path has changed since."""
        name = self._name_of(path.absolute() if use in WRITING_USES else path)
        file = self._file(name, use)
        if file.is_file():
            # Another task may be adding to the file, and records that only when its call ends.
            appending = self._file(self._name_of(path.absolute()), "opened to append")
            if self._change(InputRecord(**read_json(file))) and not appending.is_file():
                raise InputChanged(f"{path} changed while the source was being built. Run the command again.")
        elif use in WRITING_USES:
            write_json(file, asdict(InputRecord(name, use)))
        elif not self._is_output(name):
            actual = self._path_of(name)
            write_json(file, asdict(InputRecord(name, use, stamp_of(actual), state_of(actual, use))))

    def changes(self) -> list[Change]:
        """All that differs now from the records."""
        records = (InputRecord(**read_json(file)) for file in sorted(self.folder.glob("[!.]*.json")))
        return [change for record in records if (change := self._change(record))]

    def _name_of(self, path: Path) -> str:
        """The path as it is recorded: relative where it can be, so that a copied project answers for its own files."""
        if path.is_absolute() and self.step_folder and path.is_relative_to(self.step_folder):
            return str(STEP_FOLDER / path.relative_to(self.step_folder))
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _path_of(self, name: str) -> Path:
        """The absolute path that a recorded name stands for in this process."""
        if self.step_folder and Path(name).is_relative_to(STEP_FOLDER):
            path = self.step_folder / Path(name).relative_to(STEP_FOLDER)
        else:
            path = Path(name).absolute()
        return self.copies.get(path, path)

    def _file(self, name: str, use: Use) -> Path:
        return self.folder / f"{digest([name, use])}.json"

    def _is_output(self, name: str) -> bool:
        """Whether the step writes the path or made a folder above it. A log or a cache is no input."""
        path = self._path_of(name)
        return any(self._file(self._name_of(written), "written").is_file() for written in (path, *path.parents))

    def _change(self, record: InputRecord) -> Change | None:
        """How the path differs from its record, if it does."""
        path = self._path_of(record.name)
        is_untouched = record.use in ("read", "library") and stamp_of(path) == record.stamp and not pending_log(path)
        if record.use in WRITING_USES or is_untouched or self._is_output(record.name):
            return None
        # The library is in another machine's or container's Python, and cannot be seen from here.
        if record.use == "library" and not path.parent.parent.is_dir():
            return None
        state = state_of(path, record.use)
        if record.use == "listed" and state is not None and record.state is not None:
            differing = {*state} ^ {*record.state}
            inputs = sorted(entry for entry in differing if not self._is_output(str(Path(record.name, entry))))
            return (record.name, record.use, inputs) if inputs else None
        return None if state == record.state else (record.name, record.use, state)
