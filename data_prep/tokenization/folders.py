"""A workdir's folders of tokenizer files. Their checksums lie beside them, since all that they hold is exported."""

from collections.abc import Callable
from pathlib import Path

from midtrain_common.errors import Damaged
from midtrain_common.files import file_digest, new_folder, read_json, remove_folder, write_json


def checksums_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")


def checksums_of(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): file_digest(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def is_whole(folder: Path) -> bool:
    """Whether the folder exists, and is as it was written. Those of the first release have no checksums."""
    path = checksums_path(folder)
    try:
        expected = read_json(path)["files"] if path.is_file() else None
    except Damaged:
        return False
    return folder.is_dir() and (expected is None or expected.items() <= checksums_of(folder).items())


def write_unless_whole(folder: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a new folder, in place of one that is missing or damaged."""
    if is_whole(folder):
        return
    remove_folder(folder)
    with new_folder(folder) as tmp_dir:
        write(tmp_dir)
        write_json(checksums_path(folder), {"files": checksums_of(tmp_dir)})
