"""The search's files. Each name covers the code, so that no other version's file is ever read."""

import functools
import mmap
import pickle
from pathlib import Path
from typing import Any

import xxhash

from data_prep.parts.part import Part
from data_prep.shards.checksums import SUM_BYTES
from midtrain_common.errors import Damaged
from midtrain_common.files import digest, file_digest, new_file

SOURCES = ("heldout/*.py", "text/*.py", "parts/prompts.py", "decontamination/stems.py")
ALIGNMENT = 64
SIZE_BYTES = 8


@functools.cache
def code_key() -> str:
    package = Path(__file__).parents[1]
    return digest([file_digest(path) for pattern in SOURCES for path in sorted(package.glob(pattern))])[:8]


def index_path(folder: Path, content_key: str) -> Path:
    return folder / f"heldout-{code_key()}-{content_key}.index"


def other_indexes(index: Path) -> list[Path]:
    """Returns the other indexes that this code has saved in the same folder, from the newest on."""
    others = [path for path in index.parent.glob(index_path(index.parent, "*").name) if path != index]
    return sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def survey_path(part: Part, index: Path) -> Path:
    return part.output.with_name(f"shared-{index.stem.removeprefix('heldout-')}-{part.output.name}.npz")


def sketch_path(part: Part) -> Path:
    return part.output.with_name(f"sketch-{code_key()}-{part.output.name}.npz")


def save_mapped(path: Path, value: object) -> None:
    """Saves an object so that its arrays are mapped when it is loaded, and all workers of a node share one copy.

    The file has the arrays' bytes, a pickle of all else with the arrays' places, that pickle's size, and a checksum.
    """
    buffers: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    with new_file(path) as tmp_path, tmp_path.open("w+b") as file:
        places = []
        for buffer in buffers:
            file.write(bytes(-file.tell() % ALIGNMENT))
            places.append((file.tell(), file.write(buffer.raw())))
        file.write(file.write(pickle.dumps((places, skeleton))).to_bytes(SIZE_BYTES))
        file.flush()
        with mmap.mmap(file.fileno(), 0) as content:
            file.write(xxhash.xxh3_64_digest(memoryview(content)))


def load_mapped(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            # A private mapping is shared until it is written to, and gives arrays of the type that kernels expect.
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except ValueError:
        raise Damaged.rebuildable(path) from None
    content, checksum = content[:-SUM_BYTES], content[-SUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise Damaged.rebuildable(path)
    places, skeleton = pickle.loads(content[-SIZE_BYTES - int.from_bytes(content[-SIZE_BYTES:]) : -SIZE_BYTES])
    return pickle.loads(skeleton, buffers=[content[start : start + size] for start, size in places])
