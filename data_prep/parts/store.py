"""`data/SOURCE/parts/`: the parts of all versions of a source, and the receipts that say what each was made from.

A task's *key* is a digest of its input and its steps. A part is named by its content instead. So a file that was only
touched gives the same part again, and all that was computed of that part still holds.

A *receipt* is an empty file named `KEY.VALUE.VALUE…`, which gives the result of the task with that key. One listing of
their folder then tells an array's element the results of all tasks, where files with content would each be opened.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from data_prep.parts.part import COLUMNS, SUMMARY
from data_prep.read.formats.rows import BAD_LINE, UNREADABLE_FILE
from data_prep.read.tasks import Task, names_in
from midtrain_common.files import digest, file_digest, read_json_of_folder, remove_folder, sync

STORE = "parts"


class StoredPart(NamedTuple):
    """A finished part's name and counts. They are the values of its receipt."""

    name: str
    documents: int
    tokens: int
    bad_lines: int
    unreadable_files: int
    infills: int = 0
    """This and the next are the counts `anywhere` and `opening` of its `InfillCounter`."""
    opening_infills: int = 0

    @staticmethod
    def of(folder: Path) -> "StoredPart":
        summary = read_json_of_folder(folder / SUMMARY)
        faults = (summary["dropped"].get(reason, 0) for reason in (BAD_LINE, UNREADABLE_FILE))
        return StoredPart(folder.name, summary["documents"], summary["tokens"], *faults, *summary.get("infills", ()))


def digest_of(parts: Sequence[StoredPart]) -> str:
    return digest([part.name for part in parts])


@dataclass(frozen=True)
class PartStore:
    """The folder of a source's parts."""

    folder: Path

    @property
    def scratch(self) -> Path:
        """The folder of what is needed only until a version's parts all exist. It outlasts an error in the input."""
        return self.folder / "scratch"

    @property
    def receipts_folder(self) -> Path:
        return self.folder / "receipts"

    def folder_of_whole(self, parts: Sequence[StoredPart]) -> Path:
        """Returns the folder for what depends on all of these parts."""
        return self.folder / f"whole-{digest_of(parts)}"

    def done_marker(self, key: str) -> Path:
        """Returns the path that exists once a key has a receipt, whose own name is not known beforehand."""
        return self.receipts_folder / key

    def draft(self, key: str) -> Path:
        """Returns the folder in which a task writes its part, which is then renamed."""
        return self.folder / f"draft-{key}"

    def write_receipt(self, key: str, *values: object) -> None:
        self.receipts_folder.mkdir(parents=True, exist_ok=True)
        (self.receipts_folder / ".".join(map(str, [key, *values]))).touch()
        self.done_marker(key).touch()

    def receipts(self) -> dict[str, list[list[str]]]:
        """Returns the values of each key's receipts. It has several if a deleted part came out otherwise later."""
        values_by_key = defaultdict(list)
        for name in sorted(names_in(self.receipts_folder)):
            key, *values = name.split(".")
            if values:
                values_by_key[key].append(values)
        return dict(values_by_key)

    def parts_by_key(self) -> dict[str, StoredPart]:
        """Returns the part that each finished task made: one that still exists, if there is any."""
        receipts = self.receipts()
        names = names_in(self.folder)
        parts = {}
        for key, all_values in receipts.items():
            name, *counts = max(all_values, key=lambda values: values[0] in names)
            # A large file's receipt has one value, the number of its pieces.
            if counts:
                parts[key] = StoredPart(name, *map(int, counts))
        return parts


@dataclass(frozen=True)
class StorePartTask:
    """Runs a task that writes a part, names the part by its content, and writes its receipt."""

    output: Path
    """The part, if an earlier receipt names it, or else the key's `done_marker`."""
    store: PartStore
    key: str
    origin: str
    """Tells the part from others with the same content, such as empty ones."""
    write_draft: Task

    def do(self) -> None:
        draft = self.write_draft.output
        if not draft.is_dir():
            self.write_draft.do()
        # The summary holds a digest of each of the part's other files.
        folder = self.store.folder / digest([self.origin, file_digest(draft / SUMMARY), file_digest(draft / COLUMNS)])
        if folder.is_dir():
            remove_folder(draft)
        else:
            draft.rename(folder)
            sync(self.store.folder)
        self.store.write_receipt(self.key, *StoredPart.of(folder))
