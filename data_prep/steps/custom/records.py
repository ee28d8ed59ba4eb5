"""Records of the files and folders that a step has looked at, by which a later change to them is noticed."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, file_digest, read_json, write_json

Use = Literal["read", "listed", "followed", "library", "written"]
STEP_FOLDER = "{step}"
LARGEST_HASHED = 1 << 30
"""A larger file is known by its size and time, as a source's own files are."""


class InputChanged(MidtrainError):
    """One build would be made from two versions of an input."""


def stamp_of(path: Path) -> list[int] | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return [found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def state_of(path: Path, use: Use) -> Any:
    """A listed folder's names, a followed link's target, a file's digest, or None if there is nothing to read."""
    if use == "followed":
        return str(path.readlink()) if path.is_symlink() else None
    if not (stamp := stamp_of(path)):
        return None
    mode, size, modified, _ = stamp
    try:
        if use == "listed":
            return sorted(one.name for one in path.iterdir() if one.name != "__pycache__")
        if not stat.S_ISREG(mode):
            return "no file"
        return file_digest(path) if size <= LARGEST_HASHED else f"{size} bytes at {modified}"
    except OSError:
        return None


@dataclass(frozen=True)
class Records:
    """A folder with a small file for each input, so that tasks on any machine can add to it."""

    folder: Path
    step_folder: Path | None = None
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """Files that are read from a copy, as in a Slurm job."""

    def name_of(self, path: Path) -> str:
        """Relative where it can be, so that a copied project answers for its own files."""
        if path.is_absolute() and self.step_folder and path.is_relative_to(self.step_folder):
            return str(STEP_FOLDER / path.relative_to(self.step_folder))
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def path_of(self, name: str) -> Path:
        is_beside = self.step_folder and Path(name).is_relative_to(STEP_FOLDER)
        path = Path(self.step_folder or "", *Path(name).parts[1:]) if is_beside else Path(name).absolute()
        return self.copies.get(path, path)

    def _file(self, name: str, use: Use) -> Path:
        return self.folder / f"{digest([name, use])}.json"

    def _is_output(self, name: str) -> bool:
        """What the step writes itself, such as a log or a cache, is no input."""
        path = self.path_of(name)
        return any(self._file(self.name_of(one), "written").is_file() for one in (path, *path.parents))

    def add(self, path: Path, use: Use) -> None:
        name = self.name_of(path.absolute() if use == "written" else path)
        if (file := self._file(name, use)).is_file():
            if self._change(read_json(file)):
                raise InputChanged(f"{path} changed while the source was being built. Run the command again.")
        elif use == "written":
            write_json(file, {"name": name, "use": use})
        elif not self._is_output(name):
            stamp = stamp_of(actual := self.path_of(name))
            write_json(file, {"name": name, "use": use, "stamp": stamp, "state": state_of(actual, use)})

    def _change(self, record: Json) -> list | None:
        """What is different from the record."""
        name, use = record["name"], record["use"]
        path = self.path_of(name)
        if (
            use == "written"
            or (use in ("read", "library") and stamp_of(path) == record["stamp"])
            or self._is_output(name)
        ):
            return None
        # The library is in another machine's or container's Python, and cannot be seen from here.
        if use == "library" and not path.parent.parent.is_dir():
            return None
        now, then = state_of(path, use), record["state"]
        if use == "listed" and now is not None and then is not None:
            now = sorted(one for one in {*now} ^ {*then} if not self._is_output(str(Path(name, one))))
            then = []
        return None if now == then else [name, use, now]

    def all(self) -> list[Json]:
        return [read_json(file) for file in sorted(self.folder.glob("[!.]*.json"))]

    def changes(self) -> list[list]:
        return [change for record in self.all() if (change := self._change(record))]
