"""The folders that assembly's tasks write, each with a digest of its files.

A stopped build goes on from them, maybe days later. Damage to them would otherwise enter the build under new checksums.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from midtrain_common.errors import Damaged
from midtrain_common.files import file_digest, json_bytes, new_folder, read_json_of_folder

DIGESTS = "digests.json"


@contextmanager
def new_summed_folder(path: Path) -> Iterator[Path]:
    """`new_folder`, which also records the digests."""
    with new_folder(path) as folder:
        yield folder
        digests = {file.name: file_digest(file) for file in sorted(folder.iterdir())}
        (folder / DIGESTS).write_bytes(json_bytes({"files": digests}))


def verified(path: Path) -> Path:
    """Returns the path of a file in such a folder, and raises `Damaged` unless the file is as it was written."""
    if not path.is_file() or file_digest(path) != read_json_of_folder(path.parent / DIGESTS)["files"].get(path.name):
        raise Damaged.rebuildable(path, path.parent)
    return path
