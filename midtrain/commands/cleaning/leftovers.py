"""`Leftovers`: the list of what `clean` may delete. It refuses links, and what a recipe names."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

DIGEST = "[0-9a-f]{16}"
INDEX_KEY = f"(?:[0-9a-f]{{8}}-)?{DIGEST}"
"""What names an index of scored text: a digest of its content, after one of the code for held-out text."""
DRAFT = re.compile(r"\..+\.partial")
"""The name of a file or folder while it is written or deleted."""


def entries(folder: Path, pattern: str | re.Pattern[str] = ".*") -> list[Path]:
    """Returns what a folder holds under names that match, sorted. One that is absent holds nothing."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))


def folders_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder, r"[^.].*") if path.is_dir()]


def files_in(path: Path) -> Iterator[os.stat_result]:
    """Yields the status of a file, or of each file below a folder. No link is followed."""
    is_folder = path.is_dir() and not path.is_symlink()
    for file in (folder / name for folder, _, names in path.walk() for name in names) if is_folder else [path]:
        # A job may be running while leftovers are only listed.
        with suppress(FileNotFoundError):
            yield file.lstat()


@dataclass
class Leftovers:
    """What nothing needs in one workdir, in an order in which it can be deleted."""

    root: Path
    named: Collection[Path]
    """What recipes name in the workdir, such as a base under `restarted/`. It stays, with all in and around it."""
    kinds: dict[Path, str] = field(default_factory=dict)
    """What each path is, such as `build`."""
    remarks: list[str] = field(default_factory=list)
    """A sentence on each thing that is kept for a reason which the user may want to remove."""
    _is_behind_a_link: dict[Path, bool] = field(default_factory=dict)

    def is_named(self, path: Path) -> bool:
        # An `indexed` source names a shard by its prefix.
        prefix = path.with_name(path.name.partition(".")[0] or path.name)
        return any(named.is_relative_to(path) or path.is_relative_to(named) or named == prefix for named in self.named)

    def is_behind_a_link(self, folder: Path) -> bool:
        """Returns whether the way from the workdir into a folder leads through a link. Each link gets a remark."""
        if folder != self.root and folder not in self._is_behind_a_link:
            is_link = not self.is_behind_a_link(folder.parent) and folder.is_symlink()
            if is_link:
                self.remarks.append(f"{folder} is a link, and nothing behind it is deleted.")
            self._is_behind_a_link[folder] = is_link or self.is_behind_a_link(folder.parent)
        return self._is_behind_a_link.get(folder, False)

    def add(self, kind: str, paths: Iterable[Path]) -> None:
        for path in paths:
            if not (self.is_behind_a_link(path.parent) or path.is_symlink() or self.is_named(path)):
                self.kinds.setdefault(path, kind)

    def add_drafts(self, *folders: Path) -> None:
        """Adds what killed tasks have left directly in these folders."""
        self.add("draft", (path for folder in folders for path in entries(folder, DRAFT)))

    def sizes(self) -> dict[Path, int]:
        """Returns the bytes that deleting each path frees. A file with hard links counts with the last of them."""
        links_seen: dict[tuple[int, int], int] = {}
        sizes = dict.fromkeys(self.kinds, 0)
        for path in self.kinds:
            for status in files_in(path):
                inode = (status.st_dev, status.st_ino)
                if status.st_nlink > 1:
                    links_seen[inode] = links_seen.get(inode, 0) + 1
                if links_seen.get(inode, 1) == status.st_nlink:
                    sizes[path] += status.st_size
        return sizes
